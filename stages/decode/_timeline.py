"""Gives frames their times, and picks the ones that were asked for."""

import math
from fractions import Fraction


class Timeline:
    """Turns timestamps into seconds from the first frame, which never decrease.

    A frame whose timestamp is missing or goes back comes one frame period after the last.
    """

    def __init__(self, time_base: Fraction, period: Fraction) -> None:
        self._time_base = time_base
        self._period = period
        self._origin: int | Fraction | None = None  # the timestamp that stands for time 0
        self._last = -period

    def place(self, timestamp: int | None) -> Fraction:
        time = None
        if timestamp is not None and self._origin is not None:
            time = (timestamp - self._origin) * self._time_base
        if time is None or time < self._last:
            time = self._last + self._period
            if timestamp is not None:
                origin = timestamp - time / self._time_base
                self._origin = origin.numerator if origin.denominator == 1 else origin
        self._last = time
        return time


class Sampler:
    """Selects `start <= time < end`, and with `fps` the first frame at or after each tick."""

    def __init__(self, fps: float | None, start: float | None, end: float | None) -> None:
        self._fps = None if fps is None else _exact(fps)
        self._start = self._due = _exact(start or 0)
        self._end = None if end is None else _exact(end)

    def is_past(self, time: Fraction) -> bool:
        return self._end is not None and time >= self._end

    def takes(self, time: Fraction) -> bool:
        if self._due and time < self._due:
            return False
        if self._fps is not None:
            ticks = math.floor((time - self._start) * self._fps) + 1
            self._due = self._start + ticks / self._fps
        return True


def _exact(number: float) -> Fraction:
    """Read 0.1 as 1/10 and 30000 / 1001 as that ratio, so that a frame on a tick is on it."""
    given = Fraction(float(number))
    return given.limit_denominator(10**7) or given
