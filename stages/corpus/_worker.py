"""Runs the same stages on one video after another."""

from collections.abc import Iterator
from dataclasses import dataclass

from stages.corpus._rows import Rows, rows_of
from stages.corpus._videos import Stages, checked_stages
from stages.decode._stage import Decode
from stages.infer._models import keep_sessions
from streamkit import Device, Failure, InputError, Stage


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
        self._device = Device(threads=threads)
        keep_sessions(self._device)

    def read(self, video: Decode) -> Iterator[Outcome]:
        """Give the video's rows, and then what went wrong. An error of a stage is raised."""
        failures: list[Failure] = []
        pipeline = video.configure(on_error=failures.append) | self._stages
        with pipeline.open_blocking(self._device) as run:
            for item in run:
                try:
                    rows = list(rows_of(item))
                except InputError as error:
                    error.add_note(f"after {self._stages.name!r}, on {video.name!r}")
                    raise
                yield from rows
                del item, rows
        yield from failures
        for stage in run.stats().stages:
            lost = stage.failed + stage.dropped
            if lost and not any(failure.stage == stage.name for failure in failures):
                yield Loss(stage.name, lost)
