"""4-bit values, two to a byte."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamkit._arguments import whole
from streamkit._errors import ArgumentError


def pack4(array: ArrayLike) -> NDArray[np.uint8]:
    """Pack integers along the last axis, the first of each pair in the low nibble.

    A row of odd length ends with a high nibble of 0. Values are masked to four bits, not clamped.
    """
    values = np.asarray(array)
    if values.dtype.kind not in "iu" or not values.ndim:
        raise ArgumentError(f"pack4: needs an array of integers, not {values.dtype} {values.shape}")
    nibbles = values.astype(np.uint8) & np.uint8(15)
    packed = nibbles[..., 0::2].copy()
    packed[..., : values.shape[-1] // 2] |= nibbles[..., 1::2] << np.uint8(4)
    return packed


def unpack4(packed: NDArray[np.uint8], length: int, *, signed: bool) -> NDArray[Any]:
    """Undo `pack4`, giving rows of `length` values: int8 if `signed`, and else uint8."""
    row = (whole("unpack4", "length", length, least=0) + 1) // 2
    if not isinstance(packed, np.ndarray) or packed.dtype != np.uint8:
        raise ArgumentError(f"unpack4: needs a uint8 array, not {packed!r:.60}")
    if packed.shape[-1:] != (row,):
        raise ArgumentError(f"unpack4: {length} values take {row} bytes a row, not {packed.shape}")
    values = np.empty((*packed.shape[:-1], length), np.uint8)
    values[..., 0::2] = packed << np.uint8(4)
    values[..., 1::2] = packed[..., : length // 2]
    return values.view(np.int8 if signed else np.uint8) >> 4
