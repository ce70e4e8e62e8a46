"""For a video that kills the process that reads it. Ray would try its task again for ever."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ray import cloudpickle

from stages._errors import DecodeError
from stages.corpus._worker import Outcome
from stages.decode._stage import Decode
from streamkit import Failure

Read = Callable[[Decode], Iterator[Outcome]]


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
