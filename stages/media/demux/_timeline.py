"""Gives each frame its index and its time."""

import math
from fractions import Fraction

from stages.media.demux._streams import StreamFacts

# The ffmpeg program also takes a gap of over this many seconds in a broadcast for a new clock.
LONGEST_GAP = 10


class Timeline:
    """Is shown the frames' timestamps in display order, and turns them into times.

    Times are seconds from the first frame, and never decrease. A frame whose timestamp is missing
    or goes back comes one frame period after the one before. So does a frame that leaps ahead on
    a clock that may jump. The arithmetic is in integers, so each time is the nearest float to the
    exact value.

    Args:
        start: The time of the first frame, which is not 0 after a reconnection.
        index: The index of the first frame.

    Attributes:
        index: The number of frames before the next, or None once that is unknown.
        time: The time of the latest frame, or None before the first.
        has_gaps: Some frame has come well over a frame period after the one before.
        lost_count: Frames may be missing from a file that was cut, so no index is given any more.
    """

    def __init__(self, facts: StreamFacts, start: float = 0.0, index: int | None = 0) -> None:
        self.index = self.first_index = index
        self.time: float | None = None
        self.has_gaps = self.lost_count = self._has_jumped = False
        self._rate = math.lcm(facts.time_base.denominator, facts.period.denominator)
        self._tick = int(facts.time_base * self._rate)
        self._period = int(facts.period * self._rate)
        self._longest_gap = LONGEST_GAP * self._rate if facts.clock_may_jump else math.inf
        self.start = start
        self._origin: int | None = None
        self._latest = -self._period

    @property
    def origin(self) -> float | None:
        """What the source's present clock read, in seconds, at the first frame."""
        return None if self._origin is None else self._origin / self._rate

    def place(self, pts: int | None, *, near_a_cut: bool = False) -> tuple[int | None, float]:
        """Return the index and the time of the next frame.

        Args:
            near_a_cut: The frames that are shown before this one may have been cut off the file.
                If its time leaves room for one, then it and all after it have no index.
        """
        ticks = self._latest + self._period
        if pts is not None:
            clock, origin = pts * self._tick, self._origin
            if origin is not None and 0 <= clock - origin - self._latest <= self._longest_gap:
                ticks = clock - origin
            else:
                self._origin = clock - ticks
        if self._has_jumped:
            self._has_jumped = False
        elif 2 * (ticks - self._latest) > 3 * self._period:
            self.has_gaps = True
            self.lost_count = self.lost_count or near_a_cut
        self._latest, index = ticks, self.index
        if index is not None:
            self.index = index + 1
        time = self.time = self.start + ticks / self._rate
        return (None if self.lost_count else index), time

    def jump_to(self, index: int | None) -> None:
        """After a seek in either direction on the same clock, go on from the frame at `index`."""
        self.index, self._latest, self.lost_count = index, -self._period, False
        self._has_jumped = True

    def time_at(self, clock: Fraction) -> float | None:
        """Return the time at which the present clock, which all streams share, reads `clock` s."""
        if self._origin is None:
            return None
        ticks, origin = clock.numerator * self._rate, self._origin * clock.denominator
        return self.start + (ticks - origin) / (self._rate * clock.denominator)

    def pts_before(self, time: float) -> int | None:
        """Return a timestamp at or just before `time`, if the clock runs on as it has."""
        if self._origin is None:
            return None
        ticks = math.floor(Fraction(time - self.start) * self._rate) + self._origin
        return min(ticks // self._tick, 1 << 62)  # FFmpeg's timestamps have 64 bits.
