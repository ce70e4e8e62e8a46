"""Gives frames their times."""

import math
from fractions import Fraction

# In a broadcast or a camera's stream, the ffmpeg program takes a longer gap for a new clock too.
LONGEST_GAP = 10


class Timeline:
    """Turns timestamps into seconds from the first frame, which never decrease.

    A frame whose timestamp is missing or goes back comes one frame period after the last, as does
    one that leaps ahead where the clock `may_jump`. It counts in integers, so that each time is
    the float nearest to the exact value.
    """

    def __init__(
        self, time_base: Fraction, period: Fraction, *, may_jump: bool, start: float = 0.0
    ) -> None:
        self._rate = math.lcm(time_base.denominator, period.denominator)
        self._tick = int(time_base * self._rate)
        self._period = int(period * self._rate)
        self._longest = LONGEST_GAP * self._rate if may_jump else math.inf
        self._start = start
        self._origin: int | None = None  # what the clock read at time 0
        self._last = -self._period

    def place(self, stamp: int | None) -> float:
        time = self._last + self._period
        if stamp is not None:
            clock = stamp * self._tick
            if self._origin is not None and 0 <= clock - self._origin - self._last <= self._longest:
                time = clock - self._origin
            else:
                self._origin = clock - time
        self._last = time
        return self._start + time / self._rate

    def stamp_before(self, time: float) -> int | None:
        """Return a timestamp at or just before `time`, if the clock runs on as it has."""
        if self._origin is None:
            return None
        return (math.floor(Fraction(time - self._start) * self._rate) + self._origin) // self._tick
