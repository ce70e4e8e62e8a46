"""Argument checks whose messages name the stage, the argument and what is allowed."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any, Literal, TypeVar

import numpy as np

from stages._limits import MAX_TENSOR_BYTES
from streamkit import ArgumentError
from streamkit.tensor import Quant, align_up, fpga_channels

T = TypeVar("T")
Align = int | Literal["fpga"]

MAX_SIDE = 32768


def integer(owner: str, name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, bool) and hasattr(value, "__index__") and least <= value <= most:
        return operator.index(value)
    rule = f">= {least}" if most == math.inf else f"from {least} to {most}"
    raise ArgumentError(f"{owner}: {name} must be an integer {rule}, not {value!r}")


def seconds(owner: str, name: str, value: Any) -> None:
    if value is not None and not (is_number(value) and value >= 0):
        advice = '; write "01:30" as 90' if isinstance(value, str) else ""
        raise ArgumentError(
            f"{owner}: {name} must be a number of seconds >= 0, not {value!r}{advice}"
        )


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


Rgb = tuple[int, int, int]


def rgb_colour(owner: str, name: str, given: object) -> Rgb:
    listed = given.tolist() if isinstance(given, np.ndarray) else given
    levels = listed if isinstance(listed, list | tuple) else ()
    if len(levels) != 3 or not all(
        isinstance(n, int | np.integer) and 0 <= n < 256 for n in levels
    ):
        raise ArgumentError(
            f"{owner}: {name} must be (red, green, blue), each an integer from 0 to 255, "
            f"not {given!r:.80}"
        )
    return int(levels[0]), int(levels[1]), int(levels[2])
