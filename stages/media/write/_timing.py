"""When each frame is shown in the video that is written, and what rate that makes."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from stages.items._info import FrameInfo

USUAL_RATE = Fraction(25)
_MILLISECOND = 0.001  # Matroska and FLV round times to it.


def has_time(info: FrameInfo | None) -> bool:
    """A frame that was made with no info has only zeros. So may one at which a time starts."""
    return info is not None and bool(info.time or info.arrived or info.index is not None)


def exact_rate(fps: float) -> Fraction:
    """Return the rate that is meant, such as 30000/1001 for 29.97."""
    ntsc = Fraction(round(fps * 1.001) * 1000, 1001)
    if abs(fps - ntsc) < min(0.005, abs(fps - round(fps)) / 2):
        return ntsc
    return Fraction(fps).limit_denominator(100_000 if fps < 1 else 1001)


def even_rate(times: Sequence[float]) -> Fraction | None:
    """Return the simplest rate that explains these rising times from 0, if any does."""
    if len(times) < 2:
        return None
    mean = (len(times) - 1) / times[-1]
    rates = [Fraction(round(mean)), Fraction(round(mean * 1.001) * 1000, 1001), exact_rate(mean)]
    numbers, shown = np.arange(len(times)), np.asarray(times)
    misses = [float(abs(shown - numbers / float(rate)).max()) if rate else 1 for rate in rates]
    best = int(misses[1] < misses[0])
    # Times that were rounded are a little off the true rate, and nearer to some odd one.
    if misses[best] > (1e-6 if misses[2] < 1e-6 and len(times) > 2 else _MILLISECOND):
        best = 2
    return rates[best] if misses[best] <= _MILLISECOND else None


class FrameClock:
    """Gives one source's frames rising times from 0, even if the source's time starts again.

    Args:
        rate: Show the frames at this rate, whatever their own times.

    Attributes:
        time: When the latest frame is shown.
        gap: The seconds between the last two frames, leaving out the pause before a new start.
        shift: What is added to the source's times at present, if they are kept.
    """

    def __init__(self, rate: Fraction | None = None) -> None:
        self.rate = rate
        self.time = self.shift = 0.0
        self.gap = float(1 / (rate or USUAL_RATE))
        self._count, self._had_time = 0, False
        self._start_time = self._latest_time = self._latest_arrival = 0.0

    def place(self, info: FrameInfo | None) -> float:
        """Return when the next frame is shown."""
        time, arrived = (0.0, 0.0) if info is None else (info.time, info.arrived)
        if not self._count:
            self.shift, self._latest_arrival = -time, arrived
            self._start_time = self._latest_time = time
        elif self.rate is not None:
            self.time = float(self._count / self.rate)
        elif not (has_time(info) or self._had_time):
            self.time += self.gap
        else:
            self._follow(time, arrived)
        self._count, self._had_time = self._count + 1, has_time(info)
        return self.time

    def _follow(self, time: float, arrived: float) -> None:
        # A frame that a stage has merely put out of order was decoded before those it follows.
        pause = arrived - self._latest_arrival
        starts_again = time < self._latest_time and (pause > 0 or time <= self._start_time)
        if starts_again:
            self._start_time = self._latest_time = time
            self.shift = self.time + max(self.gap, pause) - time
        # No two frames may share a millisecond.
        before, self.time = self.time, max(self.time + _MILLISECOND, time + self.shift)
        if not starts_again:
            self.gap = self.time - before
        self._latest_time = max(self._latest_time, time)
        self._latest_arrival = max(self._latest_arrival, arrived)
