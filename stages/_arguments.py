"""Argument checks whose messages name the stage, the argument and what is allowed."""

import ctypes
import functools
import math
import operator
import os
import sys
from collections.abc import Collection
from numbers import Real
from typing import Any, Literal, TypeVar

from streamkit import ArgumentError
from streamkit.tensor import Quant, align_up, fpga_channels

T = TypeVar("T")
Align = int | Literal["fpga"]

MAX_SIDE = 32768
MAX_TENSOR_BYTES = 8 << 30  # The limit is for one frame's tensor, not for a batch.


def integer(owner: str, name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, bool) and hasattr(value, "__index__") and least <= value <= most:
        return operator.index(value)
    rule = f">= {least}" if most == math.inf else f"from {least} to {most}"
    raise ArgumentError(f"{owner}: {name} must be an integer {rule}, not {value!r}")


def seconds(owner: str, name: str, value: Any) -> None:
    if value is not None and not (is_number(value) and value >= 0):
        raise ArgumentError(f"{owner}: {name} must be a number of seconds >= 0, not {value!r}")


def positive(owner: str, name: str, value: Any) -> float:
    if not (is_number(value) and value > 0):
        raise ArgumentError(f"{owner}: {name} must be a number above 0, not {value!r}")
    return float(value)


def is_number(value: object) -> bool:
    """Whether `value` is a real number that a float can hold."""
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


def one_of(owner: str, name: str, value: T, allowed: Collection[Any]) -> T:
    if value not in tuple(allowed):
        choices = ", ".join(map(repr, allowed))
        raise ArgumentError(f"{owner}: {name} must be one of {choices}, not {value!r}")
    return value


def alignment(owner: str, align: Align) -> Align:
    if isinstance(align, str) and align != "fpga":
        raise ArgumentError(f"{owner}: align must be an integer >= 1 or 'fpga', not {align!r}")
    return align if align == "fpga" else integer(owner, "align", align, most=MAX_TENSOR_BYTES)


def quantisation(owner: str, quant: object) -> Quant:
    if not isinstance(quant, Quant):
        raise ArgumentError(f"{owner}: quant must be a streamkit.tensor.Quant, not {quant!r}")
    return quant


def aligned(channels: int, align: Align) -> int:
    return fpga_channels(channels) if align == "fpga" else align_up(channels, align)


def check_size(owner: str, frames: int, frame_bytes: int) -> None:
    """Refuse a batch that is too large for host memory, before any of it is allocated."""
    if frame_bytes > MAX_TENSOR_BYTES:
        raise ArgumentError(
            f"{owner}: one frame's tensor would take {frame_bytes:,} bytes, and the limit is "
            f"{MAX_TENSOR_BYTES >> 30} GiB; use a smaller size, a narrower dtype or less padding"
        )
    if frames * frame_bytes > machine_memory():
        raise ArgumentError(
            f"{owner}: a batch of {frames:,} would take {frames * frame_bytes:,} bytes, and "
            f"this machine's memory is {machine_memory():,}; use a smaller batch_size or size"
        )


def gather_limit(batch_size: int, frame_bytes: int) -> int:
    """Return `batch_size`, or the first smaller count that `check_size` refuses.

    A huge `batch_size` is a fair way to ask for a whole short video, so it is no error by itself.
    A stage that gathers only this many fails as soon as a batch cannot fit.
    """
    return min(batch_size, machine_memory() // frame_bytes + 1)


@functools.cache
def machine_memory() -> int:
    """Return the bytes of physical memory, or a number beyond any if the system does not tell."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX starts with its own size.
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        nbytes = status[1]
    else:
        try:
            nbytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (OSError, ValueError):
            nbytes = 0
    return nbytes if nbytes > 0 else 1 << 62
