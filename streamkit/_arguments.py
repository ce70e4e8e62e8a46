"""Argument checks whose messages name the caller, the argument and the rule."""

import math
from numbers import Integral, Real

from streamkit._errors import ArgumentError


def whole(owner: str, name: str, value: object, least: int = 1) -> int:
    if type(value) is int and value >= least:  # the usual case, without the slow ABC check
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{owner}: {name} must be an integer >= {least}, not {value!r}")
    return int(value)


def positive(owner: str, name: str, value: object, *, or_zero: bool = False) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        rule = ">= 0" if or_zero else "> 0"
        raise ArgumentError(f"{owner}: {name} must be a finite number {rule}, not {value!r}")
    return number


def function(owner: str, name: str, value: object) -> None:
    if not callable(value):
        raise ArgumentError(f"{owner}: {name} must be callable, not {value!r}")


def without_text(value: object) -> str:
    """Show an argument of the wrong kind. If it may hold a URL's password, show only its type."""
    return f"a {type(value).__name__}" if "://" in (shown := repr(value)) else shown
