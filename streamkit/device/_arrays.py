"""Finds and replaces the arrays inside an item."""

from collections.abc import Callable
from typing import Any

import numpy as np


def map_arrays(item: Any, fn: Callable[[Any], Any], also: tuple[type, ...] = ()) -> Any:
    """Return `item` with `fn(array)` for each array in it.

    This looks inside tuples, lists and dicts, and asks objects that have `map_arrays`.

    Args:
        also: Types that count as arrays, besides numpy's.
    """
    if isinstance(item, np.ndarray) or type(item) in also:
        return fn(item)
    if type(item) in (tuple, list):
        return type(item)([map_arrays(member, fn, also) for member in item])
    if type(item) is dict:
        return {key: map_arrays(value, fn, also) for key, value in item.items()}
    method = None if isinstance(item, type) else getattr(item, "map_arrays", None)
    return method(fn) if callable(method) else item


def arrays_in(item: Any, also: tuple[type, ...] = ()) -> list[Any]:
    """Return the arrays that `map_arrays` finds in `item`."""
    found: list[Any] = []

    def note(array: Any) -> Any:
        found.append(array)
        return array

    map_arrays(item, note, also)
    return found


def can_upload(array: Any) -> bool:
    """Whether `array` is one that devices hold. Lone values and objects stay on the host."""
    return bool(array.size and array.ndim and array.dtype.kind in "biufc")


def frozen(array: Any) -> Any:
    """Return a read-only view of `array`."""
    view = array.view()
    view.flags.writeable = False
    return view
