"""Device memory as stages see it."""

import math
from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamkit._errors import ArgumentError, UsageError
from streamkit.device._host import Bytes, HostBackend


@final
class DeviceBuffer:
    """A block of device memory, not cleared, aligned to 64 bytes. `Device.allocate` makes one.

    The memory is reused only when the buffer is freed or dropped and no view of it is alive.
    """

    def __init__(self, backend: HostBackend, memory: Bytes) -> None:
        self._backend = backend
        self._memory: Bytes | None = memory
        self._nbytes = memory.nbytes

    @property
    def nbytes(self) -> int:
        """The size that was asked for."""
        return self._nbytes

    def view(self, shape: Sequence[int], dtype: DTypeLike, *, offset: int = 0) -> NDArray[Any]:
        """Return a contiguous array over the bytes from `offset` on."""
        end = offset + math.prod(shape) * np.dtype(dtype).itemsize
        if not 0 <= offset <= end <= self._nbytes:
            raise ArgumentError(
                f"DeviceBuffer.view: {tuple(shape)} of {np.dtype(dtype)} at offset {offset} "
                f"does not fit in {self._nbytes} bytes"
            )
        return self._live("view")[offset:end].view(dtype).reshape(shape)

    def flush(self) -> None:
        """Make what the host wrote visible to the device."""
        self._backend.flush(self._live("flush"))

    def invalidate(self) -> None:
        """Make what the device wrote visible to the host."""
        self._backend.invalidate(self._live("invalidate"))

    def free(self) -> None:
        """Give up the buffer. Views that exist stay valid."""
        self._live("free")
        self._memory = None

    def _live(self, action: str) -> Bytes:
        if self._memory is None:
            raise UsageError(f"DeviceBuffer.{action}: the buffer has been freed")
        return self._memory
