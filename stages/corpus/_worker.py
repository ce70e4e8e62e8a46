"""Runs the same stages on one video after another."""

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from anyio.from_thread import start_blocking_portal

from stages.corpus._rows import Rows, rows_of
from stages.corpus._videos import Stages, checked_stages
from stages.decode._stage import Decode
from stages.infer._models import keep_sessions
from streamkit import Device, Failure, InputError, Run, Stage

# Passing results from the loop's thread costs as much as a small frame does, so they go in lots.
_LOT_BYTES, _LOT_ITEMS = 4_000_000, 32
# Ray holds a block's worth of results, by default 128 MiB, and lets go of them all at once.
_SPARE_BYTES = 160_000_000


@dataclass(frozen=True)
class Loss:
    """Frames that a stage's own policy let fail or dropped."""

    stage: str
    frames: int


Outcome = Rows | Failure | Loss


class Worker:
    """Loads each model once. Each video has a run of its own, so none depends on an earlier one."""

    def __init__(self, owner: str, stages: Stages, threads: int) -> None:
        self._stages = checked_stages(owner, stages if isinstance(stages, Stage) else stages())
        self._device = Device(threads=threads, spare_memory=_SPARE_BYTES)
        keep_sessions(self._device)
        self._exit = ExitStack()
        self._portal = self._exit.enter_context(start_blocking_portal(name="streamkit-loop"))

    def close(self) -> None:
        self._exit.close()

    def read(self, video: Decode) -> Generator[Outcome, None, None]:
        """Give the video's rows, and then what went wrong. An error of a stage is raised."""
        failures: list[Failure] = []
        pipeline = video.configure(on_error=failures.append) | self._stages
        with self._portal.wrap_async_context_manager(pipeline.open(self._device)) as run:
            ended = False
            while not ended:
                lot, ended = self._portal.call(self._next_lot, run, video.name)
                yield from lot
                lot.clear()
        yield from failures
        for stage in run.stats().stages:
            lost = stage.failed + stage.dropped
            if lost and not any(failure.stage == stage.name for failure in failures):
                yield Loss(stage.name, lost)

    async def _next_lot(self, run: Run[Any], name: str) -> tuple[list[Rows], bool]:
        """Return some rows, and whether they are the last."""
        lot: list[Rows] = []
        nbytes = 0
        async for item in run:
            try:
                lot += rows_of(item)
            except InputError as error:
                error.add_note(f"after {self._stages.name!r}, on {name!r}")
                raise
            # What does not tell its size may be large.
            nbytes += max(getattr(item, "nbytes", _LOT_BYTES // 4), _LOT_BYTES // _LOT_ITEMS)
            if nbytes >= _LOT_BYTES:
                return lot, False
        return lot, True
