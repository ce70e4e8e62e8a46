"""The live counters behind `StageStats`."""

from collections import deque
from collections.abc import Callable
from typing import Literal

from streamkit.observe._latency import Latencies
from streamkit.observe._stats import StageStats
from streamkit.observe._tracks import BUDGET_WAIT, Span

Outcome = Literal["consumed", "filtered", "dropped", "failed", "discarded"]
Wait = Literal["starved", "blocked"]


class Ledger:
    """One stage's frames and time. Only the event loop's thread writes to it."""

    def __init__(
        self, name: str, clock: Callable[[], float], spans: deque[Span] | None = None
    ) -> None:
        self.name = name
        self.inputs: tuple[str, ...] = ()
        self.queue_depth = self.peak_queue_depth = self.memory = self.peak_memory = 0
        self.latencies = Latencies()
        self._spans = spans
        self.entered = 0
        self.emitted = 0
        self.abandoned = 0
        self.fused = 0
        self.why_not_fused: str | None = None
        self.outcomes: dict[Outcome, int] = dict.fromkeys(
            ("consumed", "filtered", "dropped", "failed", "discarded"), 0
        )
        self._clock = clock
        self._since: float | None = clock()
        self._busy = 0.0
        self._waits: dict[Wait, float] = {"starved": 0.0, "blocked": 0.0}
        self._wait: Wait = "starved"
        self._load = self._background_load = 0.0

    @property
    def in_flight(self) -> int:
        return self.entered - sum(self.outcomes.values())

    def time_arrival(self) -> None:
        self.latencies.entered(self.entered, self._clock())

    def time_outcomes(self) -> None:
        if (settled := sum(self.outcomes.values())) >= self.latencies.timed[0][0]:
            self.latencies.left(settled, self._clock())

    def switch(self, load: float, wait: Wait = "starved") -> None:
        """From now on, count the share `load` of the time as busy and the rest as `wait`."""
        if self._since is not None:
            now, so_far = self._clock(), max(self._load, self._background_load)
            if self._spans is not None and now > self._since:
                self._record_spans(self._spans, self._since, now, so_far)
            passed, self._since = now - self._since, now
            self._busy += passed * so_far
            self._waits[self._wait] += passed * (1 - so_far)
            self._load, self._wait = load, wait

    def set_background_load(self, load: float) -> None:
        """From now on, count at least this share as busy, since the stage is reading ahead."""
        self.switch(self._load, self._wait)
        self._background_load = load

    def count_as_blocked(self, seconds: float) -> None:
        """Correct time that has passed as busy. Or a stage would be blamed for another's work."""
        self.switch(self._load, self._wait)
        seconds = max(0.0, min(seconds, self._busy))
        self._busy -= seconds
        self._waits["blocked"] += seconds
        if self._spans is not None and self._since is not None and seconds:
            self._spans.append((self.name, None, BUDGET_WAIT, self._since - seconds, self._since))

    def _record_spans(self, spans: deque[Span], start: float, end: float, load: float) -> None:
        """While only some of a stage's calls are at work, that share of the time is busy."""
        turn = end if load >= 1 else start + (end - start) * load
        if turn > start:
            spans.append((self.name, None, "busy", start, turn))
        if end > turn:
            spans.append((self.name, None, self._wait, turn, end))

    def stop_clock(self) -> None:
        self.switch(0.0)
        self._since = None

    def absorb(self, other: "Ledger") -> None:
        self.entered += other.entered
        self.emitted += other.emitted
        self.abandoned += other.abandoned
        self.fused += other.fused
        self._busy += other._busy
        self.latencies.buckets += other.latencies.buckets
        self.peak_queue_depth = max(self.peak_queue_depth, other.peak_queue_depth)
        self.peak_memory = max(self.peak_memory, other.peak_memory)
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
            queue_depth=self.queue_depth,
            peak_queue_depth=self.peak_queue_depth,
            latency_p50=self.latencies.percentile(0.5),
            latency_p95=self.latencies.percentile(0.95),
            latency_p99=self.latencies.percentile(0.99),
            memory=self.memory,
            peak_memory=self.peak_memory,
            inputs=self.inputs,
            fused=self.fused,
            why_not_fused=self.why_not_fused,
        )
