"""A frame's pixels in any format, and the conversions between formats."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stages.items._color import ColorMatrix, ColorRange, conversion
from stages.items._copying import frozen
from stages.items._pixel_format import YUV420, PixelFormat, rgb_format
from stages.kernels._checks import AnyPlane, chroma_shape
from stages.kernels._format import (
    COLUMNS,
    GENERAL_COLUMNS,
    ColourTable,
    FormatJob,
    format_planes,
    interleave_chroma,
)
from stages.kernels._to_yuv import rgb_to_yuv


class Picture(NamedTuple):
    """Planes, with all that is needed to read them.

    The conversions ignore `format.tone_mapping`, so call `tone_mapped` first.

    Attributes:
        matrix: With `color_range`, how the planes are coded. For RGB, how they would be as YUV.
    """

    planes: tuple[AnyPlane, ...]
    format: PixelFormat
    matrix: ColorMatrix
    color_range: ColorRange

    @classmethod
    def of_rgb(cls, rgb: AnyPlane, matrix: ColorMatrix, color_range: ColorRange) -> "Picture":
        """Copy an (H, W, 3) array of uint8 or uint16."""
        planes = tuple(frozen(rgb[:, :, channel].copy()) for channel in (1, 2, 0))
        return cls(planes, rgb_format(8 * rgb.itemsize), matrix, color_range)

    @property
    def separate_planes(self) -> tuple[AnyPlane, ...]:
        """The planes, with interleaved chroma as two views."""
        if len(self.planes) != 2:
            return self.planes
        first, pairs = self.planes
        return first, pairs[:, 0::2], pairs[:, 1::2]

    def tone_mapped(self) -> "Picture":
        return self if (mapping := self.format.tone_mapping) is None else mapping(self)

    def to_rgb(self, bits: int = 8, *, planar: bool = False) -> AnyPlane:
        """Return a new array with 8 or 16 bits a sample: (H, W, 3), or if `planar` (3, H, W)."""
        first, pairs, full_chroma = self.for_kernels()
        shape = (3, *first.shape) if planar else (*first.shape, 3)
        rgb = np.empty(shape, rgb_format(bits).dtype)
        colours = level_table("rgb", self.matrix, self.color_range, self.format)
        colours[:, 4] = (2**bits - 1) // 255
        format_planes(FormatJob([first], [pairs], [colours], rgb[None], full_chroma), planar=planar)
        return rgb

    def for_kernels(self) -> tuple[AnyPlane, AnyPlane, bool]:
        """Return the first plane, interleaved chroma, and whether that is 4:4:4 and not 4:2:0."""
        first, own = self.planes[0], self.format
        if own.model == "gray":
            return first, self.chroma(own), False
        if len(self.planes) == 2 and own.pitch_x == own.pitch_y:
            return first, self.planes[1], not own.is_420
        pitch = 2 if own.is_420 else 1
        return first, interleaved(*self._at_pitch(self.separate_planes[1:], pitch)), pitch == 1

    def as_yuv(self, target: PixelFormat) -> "Picture":
        """Return the picture in a 4:2:0 or 4:4:4 format, with interleaved chroma."""
        if target == YUV420 and self.suits_to_yuv420:
            height, width = self.planes[0].shape
            y = np.empty((height, width), np.uint8)
            u, v = np.empty((2, height // 2, width // 2), np.uint8)
            self.to_yuv420((y, u, v))
            planes = frozen(y), interleaved(u, v)
        else:
            planes = self.luma(target), self.chroma(target)
        return Picture(planes, target, self.matrix, self.color_range)

    @property
    def suits_to_yuv420(self) -> bool:
        height, width = self.planes[0].shape
        return self.format[:2] == ("rgb", 8) and not (height % 2 or width % 2)

    def to_yuv420(self, planes: Sequence[AnyPlane]) -> None:
        """Fill Y, U and V with what `luma` and `chroma` would give, many times as fast."""
        rgb_to_yuv(self.separate_planes, _to_yuv(self.matrix, self.color_range), planes)

    def luma(self, target: PixelFormat) -> AnyPlane:
        """Return the read-only Y plane of `as_yuv`."""
        own, color_range = self.format, self.color_range
        gain = target.unit(color_range) / own.unit(color_range)
        if own.model == "rgb":
            weights = _from_gbr(self.matrix, color_range)[0] * gain
            return frozen(_mix(self.separate_planes, weights, target.black(color_range)[0], target))
        if own.bits == target.bits:
            return self.planes[0]
        return frozen(_mix(self.planes[:1], [gain], 0, target))

    def chroma(self, target: PixelFormat) -> AnyPlane:
        """Return the read-only UV plane of `as_yuv`."""
        own, color_range, pitch = self.format, self.color_range, target.pitch_x
        gain, centre = target.unit(color_range) / own.unit(color_range), 128 << target.bits - 8
        if own.model == "gray":
            height, width = self.planes[0].shape
            shape = chroma_shape(height, width, pitch == 1)
            return np.broadcast_to(np.full(shape[1], centre, target.dtype), shape)
        if own[:4] == ("yuv", target.bits, pitch, pitch):
            return self.planes[1] if len(self.planes) == 2 else interleaved(*self.planes[1:])
        if own.model == "rgb":
            planes = self._at_pitch(self.separate_planes, pitch)
            rows = _from_gbr(self.matrix, color_range)[1:] * gain
            return interleaved(*(_mix(planes, weights, centre, target) for weights in rows))
        offset = centre - own.black(color_range)[1] * gain
        planes = self._at_pitch(self.separate_planes[1:], pitch)
        return interleaved(*(_mix([plane], [gain], offset, target) for plane in planes))

    def _at_pitch(self, planes: Sequence[AnyPlane], pitch: int) -> list[AnyPlane]:
        """Repeat or average chroma planes until `pitch` pixels share a sample on each axis."""
        own, size = self.format, self.planes[0].shape
        for axis, own_pitch in enumerate((own.pitch_y, own.pitch_x)):
            if own_pitch > pitch:
                planes = [plane.repeat(2, axis)[: size[0], : size[1]] for plane in planes]
            elif own_pitch < pitch:
                planes = [_halved(plane, axis) for plane in planes]
        return list(planes)


def level_table(
    color: str, matrix: ColorMatrix, color_range: ColorRange, source: PixelFormat
) -> ColourTable:
    """Return a new table for the format kernel, which takes such samples to levels of 0..255.

    The columns after the first four are the caller's to fill.
    """
    if source.model != "rgb":
        gains = np.array(conversion(color, matrix, color_range))[:, 1:]
    elif color == "gray":
        gains = _from_gbr(matrix, "full")[:1]
    else:
        gains = np.eye(3)[["gbr".index(letter) for letter in color]]
    is_general = source.model == "rgb" or source.bits > 8
    table = np.zeros((len(gains), GENERAL_COLUMNS if is_general else COLUMNS), np.float32)
    table[:, 0], table[:, COLUMNS:] = source.black(color_range)
    table[:, 1:4] = gains / source.unit(color_range)
    return table


@functools.cache
def _from_gbr(matrix: ColorMatrix, color_range: ColorRange) -> AnyPlane:
    """Return the weights of G, B and R in each of Y, U and V."""
    return frozen(np.linalg.inv(np.array(conversion("gbr", matrix, color_range))[:, 1:]))


@functools.cache
def _to_yuv(matrix: ColorMatrix, color_range: ColorRange) -> AnyPlane:
    offsets = np.array([YUV420.black(color_range)[0], 128, 128]) + 0.5
    return frozen(np.column_stack([_from_gbr(matrix, color_range), offsets]).astype(np.float32))


def _mix(
    planes: Sequence[AnyPlane], weights: Sequence[float] | AnyPlane, offset: float, to: PixelFormat
) -> AnyPlane:
    """Return the weighted sum of `planes` plus `offset`, rounded to samples of the format `to`."""
    total = np.multiply(planes[0], np.float32(weights[0]), dtype=np.float32)
    for plane, weight in zip(planes[1:], weights[1:], strict=True):
        total += np.multiply(plane, np.float32(weight), dtype=np.float32)
    total += np.float32(offset + 0.5)
    return total.clip(0, 2**to.bits - 1, out=total).astype(to.dtype)


def _halved(plane: AnyPlane, axis: int) -> AnyPlane:
    """Average each pair of lines, as float32. An odd last line stands alone, so nothing shifts."""
    lines = plane.swapaxes(0, axis)
    means, second = lines[0::2].astype(np.float32), lines[1::2]
    means[: len(second)] += second
    means[: len(second)] *= np.float32(0.5)
    return means.swapaxes(0, axis)


def interleaved(u: AnyPlane, v: AnyPlane) -> AnyPlane:
    """Return a new read-only plane of U, V, U, V."""
    pairs = np.empty((u.shape[0], 2 * u.shape[1]), u.dtype)
    interleave_chroma(u, v, pairs)
    return frozen(pairs)
