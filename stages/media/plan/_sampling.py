"""Picks the frames that were asked for."""

import bisect
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from stages._arguments import integer, is_number, one_of, positive, seconds
from stages._errors import ArgumentError

# Rates beyond these choose the same frames as these do, and would overflow the arithmetic.
_SLOWEST, _FASTEST = 1e-12, 1e9


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The arguments of `Decode` that choose frames.

    Attributes:
        part_start: In a part of a split video, the frames before this time are an earlier part's.
            They are chosen as in a whole read, and then left out. `count` does not go with it.
    """

    start: float = 0.0
    end: float = math.inf
    fps: float | None = None
    every: int | None = None
    count: int | None = None
    times: tuple[float, ...] | None = None
    indices: tuple[int, ...] | None = None
    keyframes: bool = False
    part_start: float = 0.0

    @classmethod
    def checked(cls, start: Any, end: Any, keyframes: bool, **ways: Any) -> "Sampling":
        seconds("Decode", "start", start)
        seconds("Decode", "end", end)
        if end is not None and end < (start or 0):
            raise ArgumentError(f"Decode: end ({end}) must not be before start ({start})")
        ways = {name: value for name, value in ways.items() if value is not None}
        if len(ways) > 1:
            raise ArgumentError(f"Decode: {' and '.join(ways)} do not go together; give one")
        for name, value in ways.items():
            if name == "fps":
                ways[name] = min(max(positive("Decode", name, value), _SLOWEST), _FASTEST)
            if name in ("every", "count"):
                ways[name] = integer("Decode", name, value)
            if name == "times":
                times: list[Any] = list(value) if isinstance(value, Iterable) else [None]
                if not all(is_number(time) and time >= 0 for time in times):
                    raise ArgumentError(f"Decode: times must be seconds >= 0, not {value!r:.80}")
                ways[name] = tuple(sorted(map(_snapped, times)))
            if name == "indices":
                if not isinstance(value, Iterable):
                    raise ArgumentError(f"Decode: indices must be a list, not {value!r:.80}")
                ways[name] = tuple(sorted({integer("Decode", name, n, least=0) for n in value}))
        return cls(
            start=_snapped(start or 0),
            end=math.inf if end is None else _snapped(end),
            keyframes=one_of("Decode", "keyframes", keyframes, (True, False)),
            **ways,
        )

    @property
    def may_end_early(self) -> bool:
        """Whether the last wanted frame may be known to be so before the source ends."""
        return self.end < math.inf or self.times is not None or self.indices is not None

    @functools.cached_property
    def takes_all(self) -> bool:
        """Whether it takes every frame between `start` and `end`."""
        return self == Sampling(start=self.start, end=self.end, part_start=self.part_start)


class Goal(NamedTuple):
    """The next frame that may be wanted, by its time or else by its index."""

    time: float | None = None
    frame: int | None = None


class Sampler:
    """Is shown the frames in order, and says which to take. A seek may pass over the others.

    Attributes:
        slack: A frame this many seconds before a time counts as being at that time.
        seen: How many frames so far were in range, and were keyframes if those are asked for.
        picks: For `count`, the values of `seen` at which to take a frame, once they are known.
    """

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.slack = 0.0
        self.seen = 0
        self.picks: deque[int] | None = None
        self._indices = deque(sampling.indices or ())
        self._fps = None if sampling.fps is None else _exact(sampling.fps)
        self._start = _exact(sampling.start)
        self._due = math.inf  # No frame before this time is wanted.
        self._advance(math.inf if sampling.indices == () else self._first_due())

    @property
    def is_done(self) -> bool:
        return self._due == math.inf

    def spread_over(self, total: int) -> None:
        """Choose `count` of `total` frames: the first, the last, and evenly between."""
        assert self.sampling.count is not None
        gaps = min(self.sampling.count, total) - 1
        spread = [(2 * n * (total - 1) + gaps) // (2 * gaps) for n in range(gaps + 1) if gaps]
        self.picks = deque(spread or [(total - 1) // 2])
        if not total:
            self._due = math.inf

    def only_count(self) -> None:
        """See every frame that `count` could choose, and take none."""
        self.picks = deque()

    def takes(self, index: int | None, time: float, is_key: bool) -> bool:
        time += self.slack
        return self._chooses(index, time, is_key) and time >= self.sampling.part_start

    def choose(
        self, indices: Sequence[int | None], times: Sequence[float], keyframes: Sequence[bool]
    ) -> Sequence[int]:
        """Return the places of the frames that `takes` would take of these, whose times rise."""
        sampling, slack = self.sampling, self.slack
        first = max(self._due, sampling.part_start)
        if (
            sampling.takes_all
            and times
            and first <= times[0] + slack <= times[-1] + slack < sampling.end
        ):
            self.seen += len(times)
            return range(len(times))
        return list(
            itertools.compress(itertools.count(), map(self.takes, indices, times, keyframes))
        )

    def goal(self, next_index: int | None, latest_time: float) -> Goal:
        """Say how far a seek may go from here."""
        sampling, time = self.sampling, latest_time + self.slack
        if time < self._due:
            return Goal(time=self._due - self.slack)
        if self._indices:
            return Goal(frame=self._indices[0])
        if sampling.keyframes or not self.seen:
            return Goal()
        if time < sampling.part_start:
            return Goal(time=sampling.part_start - self.slack)
        unwanted = self.picks[0] - self.seen if self.picks else -self.seen % (sampling.every or 1)
        return Goal(frame=next_index + unwanted) if unwanted and next_index is not None else Goal()

    def pass_over(self, frames: int, latest_time: float) -> None:
        """A seek towards the `goal` has passed over this many frames after `latest_time`."""
        if latest_time + self.slack >= self._due:
            self.seen += frames

    def _first_due(self) -> float:
        """A part starts at the last tick before it, whose frame may be its own or not."""
        sampling = self.sampling
        begin = max(sampling.start, sampling.part_start)
        if sampling.times is not None:
            times = [time for time in sampling.times if time >= sampling.start] or [math.inf]
            return times[max(0, bisect.bisect_right(times, begin) - 1)]
        if self._fps is not None and begin > sampling.start:
            tick = math.floor((Fraction(begin) - self._start) * self._fps)
            return float(self._start + max(0, tick) / self._fps)
        return begin if sampling.every is None else sampling.start

    def _chooses(self, index: int | None, time: float, is_key: bool) -> bool:
        sampling = self.sampling
        if time >= sampling.end:
            self._due = math.inf
        is_left = time >= self._due and (is_key or not sampling.keyframes)
        if sampling.indices is not None:
            return self._is_listed(index) and is_left
        if not is_left:
            return False
        self.seen += 1
        if self._fps is not None:
            self._advance(self._tick_after(time, self._fps))
        elif (times := sampling.times) is not None:
            after = bisect.bisect_right(times, time)
            self._advance(times[after] if after < len(times) else math.inf)
        elif sampling.every is not None:
            return (self.seen - 1) % sampling.every == 0
        elif sampling.count is not None:
            if not self.picks or self.picks[0] >= self.seen:
                return False
            self.picks.popleft()
            if not self.picks:
                self._due = math.inf
        return True

    def _is_listed(self, index: int | None) -> bool:
        passed = None
        while index is not None and self._indices and self._indices[0] <= index:
            passed = self._indices.popleft()
        if not self._indices:
            self._due = math.inf
        return passed is not None and passed == index

    def _tick_after(self, time: float, fps: Fraction) -> float:
        tick = max(0, math.floor((time - self.sampling.start) * fps) - 1)
        for _ in range(4):  # That is enough, unless ticks are closer than floats can tell.
            if (due := float(self._start + tick / fps)) > time:
                break
            tick += 1
        return due

    def _advance(self, due: float) -> None:
        self._due = due if due < self.sampling.end else math.inf


def _exact(number: float) -> Fraction:
    """Read 0.1 as 1/10 and 30000 / 1001 as that ratio, so that a frame on a tick is on it."""
    given = Fraction(float(number))
    near = given.limit_denominator(10**7)
    return near if abs(near - given) <= given * 1e-12 else given


def _snapped(time: float) -> float:
    """Take 3 * 0.1 for 0.3."""
    return float(_exact(time))
