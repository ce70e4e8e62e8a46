"""Device memory as stages see it."""

import math
from collections.abc import Sequence
from typing import Any, cast, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamkit._errors import ArgumentError, UsageError
from streamkit.device._allocation import Allocation
from streamkit.device._device_array import DeviceArray
from streamkit.device._host_pool import Bytes
from streamkit.device._owner import attributed


@final
class DeviceBuffer:
    """A block of device memory, aligned and not cleared. `Device.allocate` makes one.

    The memory is freed by `free`, or when the buffer and all its views are gone.
    """

    def __init__(
        self, memory: Bytes, allocation: Allocation | None = None, alignment: int = 1
    ) -> None:
        self._memory: Bytes | None = memory
        self._allocation = allocation
        self._alignment = alignment
        self._nbytes = memory.nbytes

    @property
    def nbytes(self) -> int:
        """The size that was asked for."""
        return self._nbytes

    def view(self, shape: Sequence[int], dtype: DTypeLike, *, offset: int = 0) -> NDArray[Any]:
        """Return a contiguous array over the bytes from `offset` on.

        If the device has its own memory, this is a stand-in that only a launch can look into.
        """
        end = offset + math.prod(shape) * np.dtype(dtype).itemsize
        if not 0 <= offset <= end <= self._nbytes:
            raise ArgumentError(
                f"DeviceBuffer.view: {tuple(shape)} of {np.dtype(dtype)} at offset {offset} "
                f"does not fit in {self._nbytes} bytes"
            )
        view = self._live_memory("view")[offset:end].view(dtype).reshape(shape)
        if (allocation := self._allocation) is None:
            return view
        allocation.check_live(attributed("the view"))
        if offset % self._alignment:
            rule = f"an offset of {offset}, not a multiple of {self._alignment}"
            fix = "Round the offset up with tensor.align_up, or use Device.empty"
            raise allocation.misaligned(attributed("the view"), rule, fix)
        return cast(NDArray[Any], DeviceArray(allocation, view))

    def flush(self) -> None:
        """Make what the host wrote visible to the device."""
        self._live_memory("flush")
        if self._allocation is not None:
            self._allocation.flush()

    def invalidate(self) -> None:
        """Make what the device wrote visible to the host."""
        self._live_memory("invalidate")
        if self._allocation is not None:
            self._allocation.invalidate()

    def free(self) -> None:
        """Give the memory back now. The buffer's views must not be used again."""
        self._live_memory("free")
        if self._allocation is None:
            self._memory = None
        else:
            self._allocation.free()

    def _live_memory(self, action: str) -> Bytes:
        if self._memory is None:
            raise UsageError(f"DeviceBuffer.{action}: the buffer has been freed")
        return self._memory
