"""Runs the same stages on one video after another."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stages.corpus._rows import Rows, rows_of
from stages.corpus._videos import Stages, checked_stages
from stages.decode._stage import Decode
from stages.infer._models import keep_sessions
from streamkit import Device, Failure, Stage, StageContext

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

    def read(self, video: Decode) -> Iterator[Outcome]:
        """Give the video's rows, and then what went wrong. An error of a stage is raised."""
        failures: list[Failure] = []
        pipeline = video.configure(on_error=failures.append) | self._stages | _ToRows()
        with pipeline.open_blocking(self._device) as run:
            for lot in run:
                yield from lot.rows
                del lot
        yield from failures
        for stage in run.stats().stages:
            lost = stage.failed + stage.dropped
            if lost and not any(failure.stage == stage.name for failure in failures):
                yield Loss(stage.name, lost)


@dataclass
class _Lot:
    rows: list[Rows] = field(default_factory=list)
    nbytes: int = 0


class _ToRows(Stage[Any, _Lot]):
    def default_name(self) -> str:
        return "rows"

    async def work(self, context: StageContext[Any, _Lot]) -> None:
        lot = _Lot()
        async for item in context:
            lot.rows += rows_of(item)
            # What does not tell its size may be large.
            lot.nbytes += max(getattr(item, "nbytes", _LOT_BYTES // 4), _LOT_BYTES // _LOT_ITEMS)
            if lot.nbytes >= _LOT_BYTES:
                await context.emit(lot)
                lot = _Lot()
        await context.emit(lot)
