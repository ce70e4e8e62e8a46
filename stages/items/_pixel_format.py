"""What the planes of a picture hold."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from stages.items._color import BLACK, ColorRange
from stages.kernels._checks import BYTES, WORDS, AnyPlane


class ToneMapping(Protocol):
    """A hashable, picklable value that turns an HDR `Picture` into SDR."""

    def __call__(self, picture: Any) -> Any: ...

    def __hash__(self) -> int: ...


class PixelFormat(NamedTuple):
    """Describes a first plane with a sample for each pixel, and the two that go with it.

    Those two are called chroma, and may be interleaved in one array. In "yuv" the planes are Y, U
    and V. In "rgb" they are G, B and R, as in FFmpeg. In "gray" there is only the first.

    Attributes:
        bits: The depth. Above 8, a sample is the low bits of a uint16.
        pitch_x: How many pixels across share a chroma sample, 1 or 2. `pitch_y` is that down.
        tone_mapping: The planes are still HDR, and this must be applied before anyone sees them.
            It is put off so that a resize can come first.
    """

    model: Literal["yuv", "rgb", "gray"] = "yuv"
    bits: int = 8
    pitch_x: int = 2
    pitch_y: int = 2
    tone_mapping: ToneMapping | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return BYTES if self.bits == 8 else WORDS

    @property
    def is_420(self) -> bool:
        return self.pitch_x == self.pitch_y == 2

    @property
    def name(self) -> str:
        """FFmpeg's name for the format, with each plane in an array of its own."""
        family = {"rgb": "gbrp", "gray": "gray"}.get(self.model)
        family = family or f"yuv{_SUBSAMPLINGS[self.pitch_x, self.pitch_y]}p"
        return family if self.bits == 8 else f"{family}{self.bits}le"

    def unit(self, color_range: ColorRange) -> float:
        """Return how many steps of a sample make one step of an 8-bit one."""
        is_full = color_range == "full" or self.model == "rgb"
        return ((1 << self.bits) - 1) / 255 if is_full else 1 << self.bits - 8

    def black(self, color_range: ColorRange) -> tuple[int, int]:
        """Return the samples of a black pixel: in the first plane, and in the other two."""
        shift = self.bits - 8
        return (0, 0) if self.model == "rgb" else (BLACK[color_range] << shift, 128 << shift)

    def cut(
        self, planes: Sequence[AnyPlane], left: int, top: int, width: int, height: int
    ) -> list[AnyPlane]:
        """Return views of a rectangle. Chroma starts at the sample that its first pixel has."""
        across, down, lanes = self.pitch_x, self.pitch_y, 2 if len(planes) == 2 else 1
        rows = slice(top // down, top // down - (-height // down))
        columns = slice(left // across * lanes, (left // across - (-width // across)) * lanes)
        first = planes[0][top : top + height, left : left + width]
        return [first, *(plane[rows, columns] for plane in planes[1:])]


_SUBSAMPLINGS = {(2, 2): "420", (2, 1): "422", (1, 2): "440", (1, 1): "444"}

YUV420 = PixelFormat()
"""8-bit 4:2:0, which is NV12 if its chroma is interleaved."""
YUV444 = PixelFormat(pitch_x=1, pitch_y=1)


def rgb_format(bits: int) -> PixelFormat:
    return PixelFormat("rgb", bits, 1, 1)
