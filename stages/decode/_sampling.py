"""Picks the frames that were asked for."""

import bisect
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from stages._arguments import integer, is_number, one_of, positive, seconds
from streamkit import ArgumentError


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
                ways[name] = positive("Decode", name, value)
            if name in ("every", "count"):
                ways[name] = integer("Decode", name, value)
            if name == "times":
                times: list[Any] = list(value) if isinstance(value, Iterable) else [None]
                if not all(is_number(time) and time >= 0 for time in times):
                    raise ArgumentError(f"Decode: times must be seconds >= 0, not {value!r:.80}")
                ways[name] = tuple(sorted(map(_snapped, times)))
        return cls(
            start=_snapped(start or 0),
            end=math.inf if end is None else _snapped(end),
            keyframes=one_of("Decode", "keyframes", keyframes, (True, False)),
            **ways,
        )

    @property
    def takes_all(self) -> bool:
        """Whether it takes every frame between `start` and `end`."""
        return self == Sampling(start=self.start, end=self.end, part_start=self.part_start)


class Sampler:
    """Is shown the frames in order. A seek may pass over those that are not due.

    Attributes:
        due: No frame before this time is wanted. It is infinite when none is.
        seen: The frames so far that are in range, and keyframes if those are asked for.
    """

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.due = math.inf
        self.seen = 0
        self.places: deque[int] | None = None  # for `count`, the values of `seen` to take
        self._fps = None if sampling.fps is None else _exact(sampling.fps)
        self._start = _exact(sampling.start)
        self._advance(self._first_due())

    @property
    def is_done(self) -> bool:
        return self.due == math.inf

    @property
    def unwanted(self) -> int:
        """How many frames are known to come before the next that is wanted."""
        if self.sampling.keyframes or not self.seen:
            return 0
        return (
            self.places[0] - self.seen if self.places else -self.seen % (self.sampling.every or 1)
        )

    def spread_over(self, total: int) -> None:
        """Choose `count` of `total` frames: the first, the last, and evenly between."""
        assert self.sampling.count is not None
        gaps = min(self.sampling.count, total) - 1
        spread = [(2 * n * (total - 1) + gaps) // (2 * gaps) for n in range(gaps + 1) if gaps]
        self.places = deque(spread or [(total - 1) // 2])
        if not total:
            self.due = math.inf

    def takes(self, time: float, is_key: bool) -> bool:
        return self._chooses(time, is_key) and time >= self.sampling.part_start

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

    def _chooses(self, time: float, is_key: bool) -> bool:
        sampling = self.sampling
        if time >= sampling.end:
            self.due = math.inf
        if time < self.due or (sampling.keyframes and not is_key):
            return False
        self.seen += 1
        if self._fps is not None:
            tick = max(0, math.floor((time - sampling.start) * self._fps) - 1)
            for _ in range(4):  # unless ticks are closer than floats can tell
                if (due := float(self._start + tick / self._fps)) > time:
                    break
                tick += 1
            self._advance(due)
        elif (times := sampling.times) is not None:
            place = bisect.bisect_right(times, time)
            self._advance(times[place] if place < len(times) else math.inf)
        elif sampling.every is not None:
            return (self.seen - 1) % sampling.every == 0
        elif sampling.count is not None:
            if self.places is None or self.places[0] >= self.seen:
                return False
            self.places.popleft()
            if not self.places:
                self.due = math.inf
        return True

    def _advance(self, due: float) -> None:
        self.due = due if due < self.sampling.end else math.inf


def _exact(number: float) -> Fraction:
    """Read 0.1 as 1/10 and 30000 / 1001 as that ratio, so that a frame on a tick is on it."""
    given = Fraction(float(number))
    near = given.limit_denominator(10**7)
    return near if abs(near - given) <= given * 1e-12 else given


def _snapped(time: float) -> float:
    """Take 3 * 0.1 for 0.3."""
    return float(_exact(time))
