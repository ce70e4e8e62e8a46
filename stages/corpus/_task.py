"""What one Ray task does: a few videos, in order, to tables."""

import functools
import multiprocessing
import os
import tempfile
import time
import traceback
import uuid
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from stages._errors import DecodeError
from stages.corpus._rows import Rows
from stages.corpus._tables import FIXED, failure_table, tables_of
from stages.corpus._videos import opened
from stages.corpus._worker import Loss, Outcome, Worker
from stages.decode._stage import Decode
from streamkit import Failure

# Ray keeps a process for task after task, whichever dataset they are of.
_jobs: OrderedDict[str, "DatasetJob"] = OrderedDict()
_MOST_JOBS = 2
# One death is usual: machines are taken away, and memory runs short.
_SUSPICIOUS_DEATHS = 2
# Ray starts a task again at once, while the memory may still be short.
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 8.0
Read = Callable[[Decode], Iterator[Outcome]]


@dataclass
class DatasetJob:
    """What all the tasks of a dataset share. Each process has a copy, and a worker in it.

    Attributes:
        stages: Pickled.
        key: Unlike Ray's numbers for tasks, no other cluster on a machine has the same.
        samples: Videos from across the list. A task that has only failures finds the other
            columns by them, since most readers of Parquet expect one schema in all files.
    """

    stages: bytes
    filesystem: Any
    samples: list[Decode]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    _worker: Worker | None = field(default=None, init=False)

    def read(self, threads: int, video: Decode) -> Iterator[Outcome]:
        if self._worker is None:
            self._worker = Worker("read_videos", cloudpickle.loads(self.stages), threads)
        with ExitStack() as stack:
            try:
                reachable = stack.enter_context(opened(video, self.filesystem))
            except DecodeError as error:
                yield Failure(f"Decode({video.name})", video.name, None, error)
            else:
                yield from self._worker.read(reachable)


def run_task(shared: "ray.ObjectRef[DatasetJob]", videos: list[Decode]) -> Iterator[Any]:
    """Give the tables of `videos`, and then one of the failures."""
    job, context = _job_of(shared), ray.get_runtime_context()
    threads = max(1, int(context.get_assigned_resources().get("CPU", 1)))
    read: Read = functools.partial(job.read, threads)
    marker = Path(tempfile.gettempdir(), f"streamkit-{job.key}-{context.get_task_id()}")
    errors: list[tuple[str, str]] = []
    schema = None
    with ExitStack() as stack:
        deaths = stack.enter_context(counting_deaths(marker))
        if deaths:
            time.sleep(min(_FIRST_WAIT * 2 ** (deaths - 1), _LONGEST_WAIT))
        if deaths >= _SUSPICIOUS_DEATHS:
            quarantine = Quarantine(functools.partial(replace(job).read, threads))
            read = stack.enter_context(closing(quarantine)).read
        for video in videos:
            for table in tables_of(video.name, _rows(read, video, errors)):
                schema = schema or table.schema
                yield table
        if errors:
            yield failure_table(errors, schema or _schema_of(read, job.samples))


def _job_of(shared: "ray.ObjectRef[DatasetJob]") -> DatasetJob:
    key = shared.hex()
    job: DatasetJob = _jobs.pop(key) if key in _jobs else ray.get(shared)
    _jobs[key] = job
    if len(_jobs) > _MOST_JOBS:
        _jobs.popitem(last=False)
    return job


def _rows(read: Read, video: Decode, errors: list[tuple[str, str]]) -> Generator[Rows, None, None]:
    start = video._settings.sampling.part_start
    place = f", in the part from {start:g} s" if start else ""
    for outcome in read(video):
        if isinstance(outcome, Rows):
            yield outcome
        elif isinstance(outcome, Loss):
            errors.append((video.name, f"frames lost in {outcome.stage}: {outcome.frames}{place}"))
        else:
            errors.append((video.name, f"{type(outcome.error).__name__}: {outcome.error}{place}"))


def _schema_of(read: Read, samples: list[Decode]) -> Any:
    for video in samples:
        with closing(_rows(read, video, [])) as pieces:
            for rows in pieces:
                return next(tables_of(video.name, [rows])).schema
    return FIXED


@contextmanager
def counting_deaths(marker: Path) -> Iterator[int]:
    """Give the number of processes on this machine that have died inside this block."""
    deaths = 0
    with suppress(OSError), marker.open("ab") as file:  # a full disk is no reason to fail
        deaths = file.tell()
        file.write(b".")
    try:
        yield deaths
    finally:
        with suppress(OSError):
            marker.unlink()


class Quarantine:
    """Reads in a child process, whose death is then the failure of one video."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._child: Any = None
        self._pipe: Any = None

    def read(self, video: Decode) -> Iterator[Outcome]:
        try:
            if self._child is None:
                self._start()
            self._pipe.send_bytes(cloudpickle.dumps(video))
            while (answer := cloudpickle.loads(self._pipe.recv_bytes())) is not None:
                if isinstance(answer, str):
                    raise RuntimeError(f"the stages failed on {video.name!r}:\n{answer}")
                yield answer
        except (EOFError, ConnectionError):
            self._child.join()
            status, self._child = self._child.exitcode or 0, None
            self._pipe.close()
            how = f"of signal {-status}" if status < 0 else f"with status {status}"
            error = DecodeError(f"the process that read {video.name!r} died {how}")
            yield Failure(f"Decode({video.name})", video.name, None, error)
        except GeneratorExit:
            self.close()  # it is still sending this video
            raise

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        with far_end:
            self._child = context.Process(target=_serve, args=(far_end,), daemon=True)
            self._child.start()
        self._pipe.send_bytes(cloudpickle.dumps(self._read))


def _serve(pipe: "Connection[Any, Any]") -> None:
    try:
        read: Read = cloudpickle.loads(pipe.recv_bytes())
        while True:
            for outcome in read(cloudpickle.loads(pipe.recv_bytes())):
                pipe.send_bytes(cloudpickle.dumps(outcome))
            pipe.send_bytes(cloudpickle.dumps(None))
    except Exception:
        with suppress(OSError):
            pipe.send_bytes(cloudpickle.dumps(traceback.format_exc()))
    os._exit(0)  # without waiting for a model's threads
