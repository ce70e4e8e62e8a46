"""What the host holds in place of an array that is in device memory."""

from collections.abc import Iterator
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from streamkit.device._arrays import frozen, map_arrays
from streamkit.device.simulated._allocation import Allocation

_METADATA = frozenset({"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"})
_VIEWS = frozenset({"view", "transpose", "swapaxes", "squeeze"})
_BASIC = (int, np.integer, slice, EllipsisType, type(None))


class DeviceArray(NDArrayOperatorsMixin):
    """Stands in for an array in device memory. Any use of its values is checked as a host access.

    The shape, the dtype and views are free to use. A `DeviceArray` passes
    `isinstance(..., numpy.ndarray)`, so that one stage serves every profile. It is not a real
    subclass, because numpy would read a subclass's memory without calling any method.
    """

    __slots__ = ("allocation", "memory")

    def __init__(self, allocation: Allocation, memory: NDArray[Any]) -> None:
        self.allocation = allocation
        self.memory = memory

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __repr__(self) -> str:
        return f"<{self.memory.dtype} {self.memory.shape} in {self.allocation.name}>"

    def __len__(self) -> int:
        return len(self.memory)

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self.memory, name)
        if name in _VIEWS:
            return lambda *args: DeviceArray(self.allocation, getattr(self.memory, name)(*args))
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return self.transpose() if name == "T" else getattr(self._read(), name)

    def __getitem__(self, key: Any) -> Any:
        if all(isinstance(part, _BASIC) for part in _parts(key)):
            part = self.memory[key]
            if isinstance(part, np.ndarray):
                return DeviceArray(self.allocation, part)
            return DeviceArray(self.allocation, self.memory[(*_parts(key), ...)])._read()[()]
        return self._read()[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        values = map_arrays(values, np.asarray)
        self._write()[key] = values

    def __bool__(self) -> bool:
        return bool(self._read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        values = np.asarray(self._read(), dtype)
        return values.copy() if copy else values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
        given = named.get("out", ())
        inputs = map_arrays(inputs, np.asarray)
        if given:
            named["out"] = tuple(a._write() if type(a) is DeviceArray else a for a in given)
        result = getattr(ufunc, method)(*inputs, **named)
        return given[0] if len(given) == 1 else given or result

    def fill(self, value: Any) -> None:
        self._write().fill(value)

    def reshape(self, *shape: Any) -> Any:
        reshaped = self.memory.reshape(*shape)
        if np.may_share_memory(reshaped, self.memory):
            return DeviceArray(self.allocation, reshaped)
        return self._read().reshape(*shape)

    def _read(self) -> NDArray[Any]:
        self.allocation.use_on_host(self.memory, writes=False)
        values: NDArray[Any] = frozen(self.memory)
        return values

    def _write(self) -> NDArray[Any]:
        self.allocation.use_on_host(self.memory, writes=True)
        return self.memory


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def on_device(array: object) -> bool:
    return type(array) is DeviceArray
