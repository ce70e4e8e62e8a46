"""Converts 8-bit RGB to YUV 4:2:0."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stages.kernels._checks import BYTES, Plane, address, check_plane, describe
from stages.kernels._table import native
from streamkit import InputError


def rgb_to_yuv(gbr: Sequence[Plane], weights: NDArray[np.float32], yuv: Sequence[Plane]) -> None:
    """Fill the planes Y, U and V from those of G, B and R, whose size must be even.

    Args:
        weights: A row for each of Y, U and V: the weights of G, B and R, and then an offset. The
            sum is rounded down.
    """
    height, width = gbr[0].shape
    is_even = not (height % 2 or width % 2)
    if not (is_even and all(p.dtype == BYTES and p.shape == (height, width) for p in gbr)):
        raise InputError(f"cannot convert RGB planes of {describe(gbr[0])} to YUV 4:2:0")
    for plane, pitch in zip(yuv, (1, 2, 2), strict=True):
        check_plane("a target's plane", plane, (height // pitch, width // pitch), output=True)
    weights = np.ascontiguousarray(weights, np.float32).reshape(3, 4)
    if (kernel := native("to_yuv")) is None:
        return _with_numpy(gbr, weights, yuv)
    g, b, r = map(address, gbr)
    is_packed = (g - r, b - r) == (1, 2) and {p.strides for p in gbr} == {(gbr[0].strides[0], 3)}
    if not is_packed:
        gbr = [plane if plane.strides[1] == 1 else plane.copy() for plane in gbr]
    planes = [field for plane in (*gbr, *yuv) for field in (address(plane), plane.strides[0])]
    return kernel([[*planes, address(weights), width, height, 3 if is_packed else 1]])


def _with_numpy(gbr: Sequence[Plane], weights: NDArray[np.float32], yuv: Sequence[Plane]) -> None:
    full = [plane.astype(np.float32) for plane in gbr]
    pairs = [plane[0::2] + plane[1::2] for plane in full]
    means = [(plane[:, 0::2] + plane[:, 1::2]) * np.float32(0.25) for plane in pairs]
    for target, (g, b, r), row in zip(yuv, (full, means, means), weights, strict=True):
        target[...] = (g * row[0] + b * row[1] + r * row[2] + row[3]).clip(0, 255)
