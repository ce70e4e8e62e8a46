"""Memory for resized frames, which is used again once no view of it is alive."""

import weakref
from collections import deque

import numpy as np

from stages.kernels._checks import Plane, address


class FrameBuffer:
    """Memory for one resized frame.

    Attributes:
        padded_for: Stands for the compiled resize whose letterbox padding the memory still holds.
    """

    __slots__ = ("address", "memory", "padded_for", "read_only")

    def __init__(self, nbytes: int) -> None:
        self.memory = np.empty(nbytes, np.uint8)
        self.address = address(self.memory)
        self.read_only = self.memory.data.toreadonly()
        self.padded_for: object = None


class FramePool:
    """Any thread may take and lend buffers. Each comes back on the thread that drops its views."""

    def __init__(self) -> None:
        self._spare: deque[FrameBuffer] = deque()
        # A weak reference calls back only while something keeps it alive.
        self._loans: dict[FrameBuffer, object] = {}

    def take(self, nbytes: int) -> FrameBuffer:
        """Return a buffer of this size. Spare ones of another size are let go on the way."""
        try:
            while (buffer := self._spare.pop()).memory.size != nbytes:
                del self._loans[buffer]
        except IndexError:
            return FrameBuffer(nbytes)
        return buffer

    def lend(self, buffer: FrameBuffer) -> Plane:
        """Return the memory, read-only. The buffer is spare again when all its views are gone."""
        # numpy makes every view of `root` refer to it, because its own base is not an array.
        root, spare = np.frombuffer(buffer.read_only, np.uint8), self._spare
        self._loans[buffer] = weakref.ref(root, lambda _: spare.append(buffer))
        return root
