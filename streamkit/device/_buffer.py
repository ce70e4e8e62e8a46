"""Device memory as stages see it."""

import math
from collections.abc import Sequence
from typing import Any, cast, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamkit._errors import ArgumentError, UsageError
from streamkit.device._host import Bytes
from streamkit.device.simulated._array import DeviceArray
from streamkit.device.simulated._block import Block
from streamkit.device.simulated._owner import by


@final
class DeviceBuffer:
    """A block of device memory, aligned and not cleared. `Device.allocate` makes one.

    It is freed when it and all its views are gone, or by `free`.
    """

    def __init__(self, memory: Bytes, block: Block | None = None, alignment: int = 1) -> None:
        self._memory: Bytes | None = memory
        self._block = block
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
        view = self._live("view")[offset:end].view(dtype).reshape(shape)
        if (block := self._block) is None:
            return view
        block.check_live(by("the view"))
        if offset % self._alignment:
            rule = f"an offset of {offset}, not a multiple of {self._alignment}"
            raise block.misaligned(by("the view"), rule)
        return cast(NDArray[Any], DeviceArray(block, view))

    def flush(self) -> None:
        """Make what the host wrote visible to the device."""
        self._live("flush")
        if self._block is not None:
            self._block.flush()

    def invalidate(self) -> None:
        """Make what the device wrote visible to the host."""
        self._live("invalidate")
        if self._block is not None:
            self._block.invalidate()

    def free(self) -> None:
        """Give the memory back now. Its views must not be used again."""
        self._live("free")
        if self._block is None:
            self._memory = None
        else:
            self._block.free()

    def _live(self, action: str) -> Bytes:
        if self._memory is None:
            raise UsageError(f"DeviceBuffer.{action}: the buffer has been freed")
        return self._memory
