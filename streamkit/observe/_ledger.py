"""The live counters behind `StageStats`."""

from collections.abc import Callable
from typing import Literal

from streamkit.observe._stats import StageStats

Outcome = Literal["consumed", "filtered", "dropped", "failed", "discarded"]
Wait = Literal["starved", "blocked"]


class Ledger:
    """One stage's frames and time. Only the event loop's thread writes to it."""

    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self.name = name
        self.entered = 0
        self.emitted = 0
        self.abandoned = 0
        self.outcomes: dict[Outcome, int] = dict.fromkeys(
            ("consumed", "filtered", "dropped", "failed", "discarded"), 0
        )
        self._clock = clock
        self._since: float | None = clock()
        self._busy = 0.0
        self._waits: dict[Wait, float] = {"starved": 0.0, "blocked": 0.0}
        self._wait: Wait = "starved"
        self._load = 0.0

    @property
    def in_flight(self) -> int:
        return self.entered - sum(self.outcomes.values())

    def switch(self, load: float, wait: Wait = "starved") -> None:
        """From now on, count the share `load` of the time as busy and the rest as `wait`."""
        if self._since is not None:
            now = self._clock()
            passed, self._since = now - self._since, now
            self._busy += passed * self._load
            self._waits[self._wait] += passed * (1 - self._load)
            self._load, self._wait = load, wait

    def stop_clock(self) -> None:
        self.switch(0.0)
        self._since = None

    def absorb(self, other: "Ledger") -> None:
        self.entered += other.entered
        self.emitted += other.emitted
        self.abandoned += other.abandoned
        self._busy += other._busy
        for outcome, frames in other.outcomes.items():
            self.outcomes[outcome] += frames
        for wait, seconds in other._waits.items():
            self._waits[wait] += seconds

    def snapshot(self) -> StageStats:
        self.switch(self._load, self._wait)
        outcomes, waits = self.outcomes, self._waits
        alive = self._busy + waits["starved"] + waits["blocked"]
        return StageStats(
            name=self.name,
            entered=self.entered,
            consumed=outcomes["consumed"],
            filtered=outcomes["filtered"],
            dropped=outcomes["dropped"],
            failed=outcomes["failed"],
            discarded=outcomes["discarded"],
            emitted=self.emitted,
            rate=outcomes["consumed"] / alive if alive else 0.0,
            busy=self._busy,
            starved=waits["starved"],
            blocked=waits["blocked"],
            abandoned=self.abandoned,
        )
