"""The live counters behind `StageStats`."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Literal

from streamkit.observe._stats import StageStats
from streamkit.observe._tracks import BUDGET_WAIT, Span

_BUCKETS_FOR_EACH_DOUBLING = 8
_SHORTEST = 1e-6
# A fast stream is sampled, so that the clock is read about this often.
_SECONDS_BETWEEN = 0.005
_MOST_TIMED = 1024
Outcome = Literal["consumed", "filtered", "dropped", "failed", "discarded"]
Wait = Literal["starved", "blocked"]


class Latencies:
    """Frames are known by their count: the n-th to enter is taken to be the n-th to leave.

    Attributes:
        due: The count of entered frames at which `entered` is to be called.
        timed: The count, time and weight of each sample that has not left.
    """

    def __init__(self) -> None:
        self.due = 1
        self.timed: deque[tuple[int, float, int]] = deque()
        self.buckets: Counter[int] = Counter()
        self._stride = 1
        self._last = 0, -math.inf

    def entered(self, count: int, now: float) -> None:
        before, then = self._last
        # Frames come in bursts, so the stride grows slowly. It falls at once.
        if now - then < _SECONDS_BETWEEN:
            self._stride += 1 + self._stride // 8
        else:
            self._stride = max(1, int(self._stride * _SECONDS_BETWEEN / (now - then)))
        self._last, self.due = (count, now), count + self._stride
        if len(self.timed) < _MOST_TIMED:
            self.timed.append((count, now, count - before))

    def left(self, count: int, now: float) -> None:
        while self.timed and self.timed[0][0] <= count:
            _, since, weight = self.timed.popleft()
            doublings = math.log2(max(now - since, _SHORTEST) / _SHORTEST)
            self.buckets[round(doublings * _BUCKETS_FOR_EACH_DOUBLING)] += weight

    def percentile(self, share: float) -> float | None:
        rest = share * self.buckets.total()
        for bucket in sorted(self.buckets):
            if (rest := rest - self.buckets[bucket]) <= 0:
                return _SHORTEST * math.pow(2, bucket / _BUCKETS_FOR_EACH_DOUBLING)
        return None


class Ledger:
    """One stage's frames and time. Only the event loop's thread writes to it."""

    def __init__(
        self, name: str, clock: Callable[[], float], spans: deque[Span] | None = None
    ) -> None:
        self.name = name
        self.inputs: tuple[str, ...] = ()
        self.source: str | None = None
        self.queue_depth = self.peak_queue_depth = self.memory = self.peak_memory = 0
        self.latencies = Latencies()
        self._spans = spans
        self.entered = 0
        self.emitted = 0
        self.abandoned = 0
        self.fused = 0
        self.why_not_fused: str | None = None
        self.health: dict[str, dict[str, float]] = {}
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

    def times(self) -> tuple[float, float, float]:
        """Return the clock's time, and the seconds so far that were busy and blocked."""
        self.switch(self._load, self._wait)
        return self._clock(), self._busy, self._waits["blocked"]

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
            source=self.source,
            fused=self.fused,
            why_not_fused=self.why_not_fused,
        )
