"""The shape and type of a tensor, and how it lies in memory."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit._arguments import whole
from streamkit._errors import ArgumentError

_NAMES = (
    *("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64"),
)


def type_name(owner: str, dtype: object, allowed: Sequence[str] = _NAMES) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    if name not in allowed:
        raise ArgumentError(f"{owner}: dtype must be one of {', '.join(allowed)}, not {dtype!r}")
    return name


def bits_of(name: str) -> int:
    return int(name.lstrip("uintfloa"))


def storage_of(name: str) -> np.dtype[Any]:
    """numpy has no 4-bit types, so an array holds each such value in a byte."""
    return np.dtype(name.replace("int4", "int8"))


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A dense tensor's shape and type. In "int4" and "uint4", every row starts on a fresh byte."""

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: Sequence[int], dtype: object) -> None:
        if not isinstance(shape, Sequence) or not shape:
            raise ArgumentError(f"TensorSpec: shape must have at least one axis, not {shape!r}")
        sizes = tuple(whole("TensorSpec", "each size", size, least=0) for size in shape)
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", type_name("TensorSpec", dtype))

    @property
    def bits(self) -> int:
        """The width of one element."""
        return bits_of(self.dtype)

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next on each axis; 0 on the last for 4-bit types."""
        return (*self._extents()[1:], self.bits // 8)

    @property
    def nbytes(self) -> int:
        return self._extents()[0]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}] ({self.nbytes:,} bytes)"

    def _extents(self) -> list[int]:
        """Return the bytes of the whole tensor, of one slice of it, and so on down to one row."""
        row = (self.shape[-1] * self.bits + 7) // 8
        return list(itertools.accumulate(self.shape[-2::-1], operator.mul, initial=row))[::-1]
