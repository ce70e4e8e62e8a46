"""What happens during a run, for the app that watches it."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from streamkit.device._loop import Signal

_KEPT = 256


@dataclass(frozen=True, slots=True)
class RunEvent:
    """One thing that happened. It holds text only, so that it keeps no frame alive.

    Attributes:
        kind: "source_started" and "source_ended"; "failed" for every error, whatever the
            policy did with it; "abandoned" for a call left to a daemon thread; "missed" when the
            watcher fell more than 256 events behind; "drain_timed_out" when `Run.drain` had to
            stop the stages. Stages add kinds of their own.
        stage: The stage's name in the statistics.
        source: The source's name, where the event is about one.
        message: The details, for people.
        time: When it happened, on the device's clock.
        wall_time: When it happened, in seconds since 1970, as `time.time` gives.
    """

    kind: str
    stage: str
    source: str | None
    message: str
    time: float
    wall_time: float = field(default=0.0, compare=False)


class EventLog:
    """The latest events. Watchers read at their own pace and never hold the run up."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.kept: deque[RunEvent] = deque(maxlen=_KEPT)
        self.total = 0
        self.ended = False
        self.changed = Signal()
        self._clock = clock

    def add(self, kind: str, stage: str, source: str | None, message: str = "") -> None:
        self.kept.append(RunEvent(kind, stage, source, message, self._clock(), time.time()))
        self.total += 1
        self.changed.set()

    def end(self) -> None:
        self.ended = True
        self.changed.set()


class Watcher:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._next = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RunEvent:
        log = self._log
        while self._next == log.total:
            if log.ended:
                raise StopAsyncIteration
            await log.changed.wait()
        oldest = log.total - len(log.kept)
        if self._next < oldest:
            missed, self._next = oldest - self._next, oldest
            first = log.kept[0]
            return RunEvent("missed", "", None, f"{missed} events", first.time, first.wall_time)
        self._next += 1
        return log.kept[self._next - 1 - oldest]
