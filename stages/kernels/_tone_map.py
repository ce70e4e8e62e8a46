"""Takes a picture through linear light to other colours, with curves that are given as tables."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages.kernels._checks import AnyPlane, address, check_plane, chroma_shape, describe, type_of
from stages.kernels._table import native
from streamkit import InputError

Floats = NDArray[np.float32]

TABLE_SIZE = 2**14
# Light finds its entry by the top bits of its float32, so each of 32 octaves has 512 entries.
_DROPPED_BITS = 14
_FIRST_ENTRY = (127 - 24) << 23 - _DROPPED_BITS  # This is 2**-24, and the tables end at 2**8.
_ROWS_AT_ONCE = 64  # This bounds the memory that numpy works in.


def signal_of_entries() -> NDArray[np.float64]:
    """Return the signal, from 0 to 1, that each entry of `ToneCurves.to_linear` stands for."""
    return np.linspace(0, 1, TABLE_SIZE)


def light_of_entries() -> NDArray[np.float64]:
    """Return the light that each entry of the other tables stands for.

    The first entry also serves all light below it, and the last all light above it.
    """
    bits = (_FIRST_ENTRY + np.arange(TABLE_SIZE, dtype=np.int32)) << _DROPPED_BITS
    return (bits | 1 << _DROPPED_BITS - 1).view(np.float32).astype(np.float64)


@dataclass(frozen=True, eq=False)
class ToneCurves:
    """The steps that each pixel takes, in order. Each table has `TABLE_SIZE` entries.

    Attributes:
        to_signal: 3x4. Takes (Y, U, V, 1) to R'G'B' in 0..1.
        to_linear: The table that takes each of those to linear light.
        luminance: The three weights that give the luminance of that light.
        display_gain: The table of a gain for all channels, by that luminance.
        primaries: 3x3. Takes the light to the target's primaries.
        tone_gain: The table of a second gain, by the largest channel after the first.
        from_linear: The table that takes each channel to the target's R'G'B'.
        to_samples: 3x4. Takes (R', G', B', 1) to the target's Y, U and V.
    """

    to_signal: NDArray[np.float64]
    to_linear: NDArray[np.float64]
    luminance: NDArray[np.float64]
    display_gain: NDArray[np.float64]
    primaries: NDArray[np.float64]
    tone_gain: NDArray[np.float64]
    from_linear: NDArray[np.float64]
    to_samples: NDArray[np.float64]

    @functools.cached_property
    def packed(self) -> Floats:
        """The C structure `curves`. Its first matrix gives table entries, once truncated."""
        to_entry = self.to_signal * (TABLE_SIZE - 1) + (0, 0, 0, 0.5)
        matrices = to_entry, self.luminance, self.primaries, self.to_samples
        tables = self.to_linear, self.display_gain, self.tone_gain, self.from_linear
        shapes = [part.shape for part in (*matrices, *tables)]
        if shapes != [(3, 4), (3,), (3, 3), (3, 4), *[(TABLE_SIZE,)] * 4]:
            raise InputError(f"tone curves cannot have the shapes {shapes}")
        packed = np.concatenate([part.ravel() for part in (*matrices, *tables)], dtype=np.float32)
        packed.flags.writeable = False
        return packed


class ToneMapJob(NamedTuple):
    """One picture, and the planes of the same size that receive it.

    Unless chroma is full, a 2x2 block of pixels shares it, and gets the mean of four results.

    Attributes:
        chroma: One interleaved plane or two separate ones, of the type of `y`: uint8 or uint16.
        target_y: uint8 or uint16, whichever the source is. No target may overlap a source.
        target_uv: Interleaved, of the type of `target_y`.
    """

    y: AnyPlane
    chroma: Sequence[AnyPlane]
    curves: ToneCurves
    target_y: AnyPlane
    target_uv: AnyPlane
    full_chroma: bool = False


def tone_map_planes(job: ToneMapJob) -> None:
    fields = _checked_fields(job)
    if (kernel := native("tone_map")) is not None:
        kernel([fields])
        return
    (u, v), pitch = _separate(job.chroma), 1 if job.full_chroma else 2
    most = np.iinfo(job.target_y.dtype).max
    for top in range(0, len(job.y), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        chroma_rows = slice(rows.start // pitch, rows.stop // pitch)
        height, width = job.y[rows].shape
        planes = [job.y[rows], u[chroma_rows], v[chroma_rows]]
        if not job.full_chroma:
            planes[0] = np.pad(planes[0], ((0, height % 2), (0, width % 2)), "edge")
            planes[1:] = [plane.repeat(2, 0).repeat(2, 1) for plane in planes[1:]]
        luma, *chroma = _map_pixels([plane.astype(np.float32) for plane in planes], job.curves)
        job.target_y[rows] = np.rint(luma[:height, :width].clip(0, most))
        for lane, plane in enumerate(chroma):
            if not job.full_chroma:
                plane = plane[0::2] + plane[1::2]
                plane = (plane[:, 0::2] + plane[:, 1::2]) * np.float32(0.25)
            job.target_uv[chroma_rows, lane::2] = np.rint(plane.clip(0, most))


def _map_pixels(samples: list[Floats], curves: ToneCurves) -> list[Floats]:
    to_entry, luminance, primaries, to_samples, tables = np.split(curves.packed, [12, 15, 24, 36])
    to_linear, display_gain, tone_gain, from_linear = tables.reshape(4, TABLE_SIZE)
    places = [_dot(row, samples) + row[3] for row in to_entry.reshape(3, 4)]
    light = [to_linear[place.clip(0, TABLE_SIZE - 1).astype(np.int32)] for place in places]
    gain = _by_light(display_gain, _dot(luminance, light))
    light = [_dot(row, light) * gain for row in primaries.reshape(3, 3)]
    gain = _by_light(tone_gain, np.maximum(np.maximum(light[0], light[1]), light[2]))
    signal = [_by_light(from_linear, channel * gain) for channel in light]
    return [_dot(row, signal) + row[3] for row in to_samples.reshape(3, 4)]


def _dot(weights: Floats, channels: list[Floats]) -> Floats:
    total: Floats = channels[0] * weights[0] + channels[1] * weights[1] + channels[2] * weights[2]
    return total


def _by_light(table: Floats, light: Floats) -> Floats:
    # The bits of a negative float are a negative integer, so such light gets the first entry.
    return table.take((light.view(np.int32) >> _DROPPED_BITS) - _FIRST_ENTRY, mode="clip")


def _separate(chroma: Sequence[AnyPlane]) -> Sequence[AnyPlane]:
    return chroma if len(chroma) == 2 else (chroma[0][:, 0::2], chroma[0][:, 1::2])


def _checked_fields(job: ToneMapJob) -> list[int]:
    y, chroma, curves, target_y, target_uv, full_chroma = job
    if y.ndim != 2 or not y.size or len(chroma) not in (1, 2):
        raise InputError(f"cannot tone-map {describe(y)} with {len(chroma)} chroma planes")
    height, width = y.shape
    rows, row = chroma_shape(height, width, full_chroma)
    source, target = type_of(y), type_of(target_y)
    check_plane("the Y plane", y, (height, width), dtype=source)
    for plane in chroma:
        check_plane("a chroma plane", plane, (rows, row // len(chroma)), dtype=source)
    check_plane("the target's Y plane", target_y, (height, width), output=True, dtype=target)
    check_plane("the target's UV plane", target_uv, (rows, row), output=True, dtype=target)
    fields: list[int] = []
    for plane in (y, *_separate(chroma), target_y, target_uv):
        fields += address(plane), plane.strides[0]
    kinds = len(chroma) == 1, full_chroma, source.itemsize, target.itemsize
    return [*fields, address(curves.packed), width, height, *kinds]
