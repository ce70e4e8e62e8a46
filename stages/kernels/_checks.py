"""The checks that an array must pass before a C kernel is given its address."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit import InputError

Plane = NDArray[np.uint8]
# A plane of uint8, or a deep one: uint16 with values of 9 to 16 bits in the low bits.
AnyPlane = NDArray[Any]
BYTES, WORDS = np.dtype(np.uint8), np.dtype(np.uint16)


def chroma_shape(height: int, width: int, is_full: bool = False) -> tuple[int, int]:
    """Return the shape of a picture's interleaved chroma, in 4:2:0 or, if `is_full`, in 4:4:4."""
    return (height, 2 * width) if is_full else ((height + 1) // 2, width + width % 2)


def sample_type(depth: int) -> np.dtype[Any]:
    """Return the type of a plane whose samples have `depth` bits."""
    if not 8 <= depth <= 16:
        raise InputError(f"a plane must have from 8 to 16 bits a sample, not {depth}")
    return BYTES if depth == 8 else WORDS


def type_of(plane: object) -> np.dtype[Any]:
    """Return the type to check a plane against, where either type of sample will do."""
    return WORDS if isinstance(plane, np.ndarray) and plane.dtype == WORDS else BYTES


def check_plane(
    name: str,
    plane: object,
    shape: tuple[int, int],
    *,
    output: bool = False,
    dtype: np.dtype[Any] = BYTES,
) -> None:
    """Require samples of this shape, adjacent within each row. Rows may be any distance apart."""
    if not isinstance(plane, np.ndarray) or plane.dtype != dtype or plane.shape != shape:
        raise InputError(f"{name} must be a {dtype} array of shape {shape}, not {describe(plane)}")
    size = dtype.itemsize
    if shape[1] > 1 and plane.strides[1] != size:
        raise InputError(f"{name} must have contiguous rows, but its strides are {plane.strides}")
    if size > 1 and not plane.flags.aligned:
        raise InputError(f"{name} must have its samples at even addresses")
    if output and (
        not plane.flags.writeable or (shape[0] > 1 and abs(plane.strides[0]) < shape[1] * size)
    ):
        raise InputError(f"{name} must be writable, with rows that do not overlap")


def check_dense(name: str, array: NDArray[Any], *, output: bool = False) -> None:
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned and array.size and not array.dtype.hasobject):
        raise InputError(f"{name} must be a contiguous, non-empty array, not {describe(array)}")
    if output and not flags.writeable:
        raise InputError(f"{name} must be writable")


def describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {value.shape}"
    return type(value).__name__


def address(array: NDArray[Any]) -> int:
    """numpy's ABI puts the address straight after the object's header. `ctypes.data` is slow."""
    if type(array) is np.ndarray:
        return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value
    return array.ctypes.data
