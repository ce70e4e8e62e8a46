"""The size that each processor gives the frames. A pixel's own shape plays no part in any."""

import math
from dataclasses import dataclass
from typing import NamedTuple

_MOST_ASPECT, _MOST_SMOLVLM_SIDE = 200, 4096


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class FixedSize:
    size: Size

    def of(self, picture: Size, frames: int) -> Size:
        return self.size


@dataclass(frozen=True)
class ShortestEdge:
    """Keeps the picture's shape. `longest`, if there is one, wins over `shortest`."""

    shortest: int
    longest: int | None

    def of(self, picture: Size, frames: int) -> Size:
        (short, long), wanted = sorted(picture), float(self.shortest)
        if self.longest is not None and long / short * wanted > self.longest:
            wanted = self.longest * short / long
        if round(wanted) == short:
            return picture
        sides = round(wanted), int(wanted * long / short)
        return Size(*sides) if picture.width <= picture.height else Size(*sides[::-1])


@dataclass(frozen=True)
class LongestEdge:
    """SmolVLM's rule: it keeps the picture's shape, and rounds the shorter side up to even."""

    longest: int

    def of(self, picture: Size, frames: int) -> Size:
        long, shape = min(self.longest, _MOST_SMOLVLM_SIDE), picture.width / picture.height
        short = int(long / shape if shape >= 1 else long * shape)
        sides = long, max(1, short + short % 2)
        return Size(*sides) if shape >= 1 else Size(*sides[::-1])


@dataclass(frozen=True, kw_only=True)
class PixelBudget:
    """Qwen's rule: both sides are multiples of `factor`, and the area lies between two limits.

    Attributes:
        is_for_video: The limits are for all the frames together, not for each as in Qwen2-VL.
        temporal: The frames in a patch.
        tokens: The `max_video_tokens` of a processor that has `cap_pixels_per_frame`.
    """

    least: int
    most: int
    factor: int
    is_for_video: bool
    temporal: int
    tokens: int | None

    def of(self, picture: Size, frames: int) -> Size:
        factor, most, sharers = self.factor, self._capped(frames), 1
        if self.is_for_video:
            sharers = math.ceil(frames / self.temporal) * self.temporal
            if min(picture) < factor:
                picture = Size(*(int(side * (factor / min(picture))) for side in picture))
        if max(picture) / min(picture) > _MOST_ASPECT:
            raise ValueError(f"one side of its frames is over {_MOST_ASPECT} times the other")
        pixels = sharers * math.prod(picture)
        sides = [round(side / factor) * factor for side in picture]
        if sharers * math.prod(sides) > most:
            shrink = math.sqrt(pixels / most)
            sides = [max(1, math.floor(side / shrink / factor)) * factor for side in picture]
        elif sharers * math.prod(sides) < self.least:
            growth = math.sqrt(self.least / pixels)
            sides = [math.ceil(side * growth / factor) * factor for side in picture]
        return Size(*sides)

    def _capped(self, frames: int) -> int:
        if self.tokens is None:
            return self.most
        pixels, floor = self.tokens * self.factor**2, int(self.least * 1.05)
        if self.is_for_video:
            return frames * max(min(pixels, self.most // frames), floor)
        return max(min(self.most, int(pixels * 0.9) * self.temporal // frames), floor)


Sizing = FixedSize | ShortestEdge | LongestEdge | PixelBudget
