"""Copying and pickling of items. numpy alone would make read-only arrays writable again."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """Return a read-only view."""
    view = array.view()
    view.flags.writeable = False
    return view


class Copyable:
    """A base for items that keep their arrays in attributes, alone or in a tuple or a dict."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> Any:
        return for_pickling(vars(self))


def for_pickling(value: Any) -> Any:
    """Return a stand-in that `pickle` and `copy.deepcopy` turn into a copy of `value`.

    Each array of the copy is dense, holds only its own elements, and is read-only if the original
    was.
    """
    # An array in a card's memory passes isinstance, but it is the device's to copy.
    if issubclass(type(value), np.ndarray):
        return _PickledArray(value)
    if type(value) is tuple:
        return tuple(map(for_pickling, value))
    if type(value) is dict:
        return {key: for_pickling(member) for key, member in value.items()}
    return value


class _PickledArray:
    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._array, self._array.flags.writeable)


def _restored(array: NDArray[Any], writable: bool) -> NDArray[Any]:
    # numpy's deep copy of a broadcast plane is in column order, which the kernels do not take.
    array = np.asanyarray(array, order="C")
    return array if writable else frozen(array)
