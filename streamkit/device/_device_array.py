"""What the host holds in place of an array that is in device memory."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from streamkit.device._allocation import Allocation
from streamkit.device._arrays import frozen, map_arrays
from streamkit.device._owner import attributed
from streamkit.device._profile import Profile
from streamkit.device.backends._protocol import overrides
from streamkit.tensor import align_up

_METADATA = frozenset({"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"})
_VIEWS = frozenset({"view", "transpose", "swapaxes", "squeeze"})
_BASIC = (int, np.integer, slice, EllipsisType, type(None))


class DeviceArray(NDArrayOperatorsMixin):
    """Stands in for an array in device memory. Any use of its values is checked as a host access.

    The shape, the dtype and views are free to use. A `DeviceArray` passes
    `isinstance(..., numpy.ndarray)`, so that one stage serves every profile. It is not a real
    subclass, because numpy would read a subclass's memory without calling any method.

    Attributes:
        shadow: The same view of the allocation's shadow. It has the layout, but not the values.
    """

    __slots__ = ("allocation", "shadow")

    def __init__(self, allocation: Allocation, shadow: NDArray[Any]) -> None:
        self.allocation = allocation
        self.shadow = shadow

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __repr__(self) -> str:
        return f"<{self.shadow.dtype} {self.shadow.shape} in {self.allocation.name}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeviceArray":
        twin, view = deepcopy(self.allocation, memo), self.shadow
        shadow = np.ndarray(view.shape, view.dtype, twin.shadow, self.offset(), view.strides)
        return DeviceArray(twin, shadow)

    def __len__(self) -> int:
        return len(self.shadow)

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self.shadow, name)
        if name in _VIEWS:
            return lambda *args: DeviceArray(self.allocation, getattr(self.shadow, name)(*args))
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return self.transpose() if name == "T" else getattr(self._read(), name)

    def __getitem__(self, key: Any) -> Any:
        if all(isinstance(part, _BASIC) for part in _parts(key)):
            part = self.shadow[key]
            if isinstance(part, np.ndarray):
                return DeviceArray(self.allocation, part)
            return DeviceArray(self.allocation, self.shadow[(*_parts(key), ...)])._read()[()]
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
        reshaped = self.shadow.reshape(*shape)
        if np.may_share_memory(reshaped, self.shadow):
            return DeviceArray(self.allocation, reshaped)
        return self._read().reshape(*shape)

    def __dlpack__(self, **options: Any) -> Any:
        return self._with_dlpack(self.export()).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        self.allocation.check_live(attributed("the export"))
        return self._with_dlpack(self.native_view()).__dlpack_device__()

    def offset(self) -> int:
        """Return where the first element is in the allocation, in bytes."""
        return int(self.shadow.ctypes.data - self.allocation.address) if self.shadow.size else 0

    def span(self) -> tuple[int, int]:
        """Return the offset of the lowest byte, and the offset after the highest."""
        view, offset = self.shadow, self.offset()
        reaches = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return offset + low, offset + high + view.itemsize

    def view_of(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        """Return the same view of `data`, which is as long as the allocation."""
        return np.ndarray(self.shape, self.dtype, data, self.offset(), self.strides)

    def native_view(self) -> Any:
        """Return the back end's array, unchecked. It is valid while the allocation lives."""
        view, allocation = self.shadow, self.allocation
        return allocation.backend.view(
            allocation.memory, view.shape, view.dtype, self.offset(), view.strides
        )

    def export(self) -> Any:
        """Return the back end's array for another library. The memory stays while that lives."""
        self.allocation.check_use(attributed("the export"), self.shadow, False, None)
        native = self.native_view()
        with suppress(TypeError):  # Some types allow no weak reference.
            weakref.finalize(native, id, self.allocation).atexit = False
        return native

    def _with_dlpack(self, native: Any) -> Any:
        if not hasattr(native, "__dlpack__"):
            name = self.allocation.backend.profile.name
            raise BufferError(f"the arrays of the {name!r} device have no DLPack; download them")
        return native

    def _read(self) -> NDArray[Any]:
        action = attributed("the host's read")
        self.allocation.use_on_host(action, self.shadow, writes=False)
        self.allocation.backend._check_host_read(action, self)
        values: NDArray[Any] = frozen(self._mapped())
        return values

    def _write(self) -> NDArray[Any]:
        self.allocation.use_on_host(attributed("the host's write"), self.shadow, writes=True)
        return self._mapped() if self.shadow.flags.writeable else frozen(self._mapped())

    def _mapped(self) -> NDArray[Any]:
        """Return the host's view of mapped memory."""
        values, allocation = np.asarray(self.native_view()), self.allocation
        if overrides(allocation.backend, "free"):
            return np.asarray(_Holder(values, allocation))
        return values


class _Holder:
    """The base of a numpy array over mapped memory, which keeps that memory from being freed."""

    def __init__(self, values: NDArray[Any], allocation: Allocation) -> None:
        self.__array_interface__ = values.__array_interface__
        self._held = values, allocation


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def on_device(array: object) -> bool:
    return type(array) is DeviceArray


def stored_shape(profile: Profile, shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Return the shape to store an array in, with any padding."""
    if not _is_plane(len(shape), dtype):
        return tuple(shape)
    rows, row = profile.height_alignment, profile.row_alignment
    return (*shape[:-2], align_up(shape[-2], rows), align_up(shape[-1], row))


def check_alignment(action: str, array: DeviceArray, channels_too: bool) -> None:
    """Fail if a kernel on the array's device could not take it."""
    view, allocation = array.shadow, array.allocation
    profile = allocation.backend.profile
    rows = profile.row_alignment
    if _is_plane(view.ndim, view.dtype) and view.shape[-2] > 1 and view.strides[-2] % rows:
        rule = f"rows {view.strides[-2]} bytes apart, not a multiple of {rows}"
        raise allocation.misaligned(action, rule, "Allocate it with Device.empty, which pads rows")
    if channels_too and view.ndim == 4 and view.size:
        padded = profile.aligned_channels(view.shape[3])
        if padded != view.shape[3]:
            rule = f"{view.shape[3]} channels on its last axis, which must be padded to {padded}"
            fix = "Pad the channels where the tensor is made, or launch with reformats=True"
            raise allocation.misaligned(action, rule, fix)


def _is_plane(ndim: int, dtype: np.dtype[Any]) -> bool:
    return ndim in (2, 3) and dtype == np.uint8
