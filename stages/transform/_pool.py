"""Memory for resized frames, which is used again once no view of it is alive."""

import weakref
from collections import deque

import numpy as np

from stages.kernels._checks import Plane, address
from stages.transform._specs import ResizeSpec


class FrameBuffer:
    """Memory for one resized frame: dense luma, and chroma right after it.

    Attributes:
        padded_for: The compiled resize whose letterbox padding the memory still holds, if any.
    """

    __slots__ = ("address", "padded_for", "read_only", "uv", "y")

    def __init__(self, spec: ResizeSpec) -> None:
        memory = np.empty(spec.frame_bytes, np.uint8)
        luma_bytes = spec.width * spec.height
        self.y = memory[:luma_bytes].reshape(spec.luma_shape)
        self.uv = memory[luma_bytes:].reshape(spec.chroma_shape)
        self.address = address(memory)
        self.read_only = memory.data.toreadonly()
        self.padded_for: object = None


class FramePool:
    """One thread takes and lends buffers. Each comes back on the thread that drops its views."""

    def __init__(self, spec: ResizeSpec) -> None:
        self._spec = spec
        self._spare: deque[FrameBuffer] = deque()
        # A weak reference calls back only while something keeps it alive.
        self._loans: dict[FrameBuffer, object] = {}

    def take(self) -> FrameBuffer:
        return self._spare.pop() if self._spare else FrameBuffer(self._spec)

    def lend(self, buffer: FrameBuffer) -> tuple[Plane, Plane]:
        """Return read-only Y and UV. The buffer is spare again when all their views are gone."""
        # numpy makes every view of `root` refer to it, because its own base is not an array.
        root, spare, y = np.frombuffer(buffer.read_only, np.uint8), self._spare, buffer.y
        self._loans[buffer] = weakref.ref(root, lambda _: spare.append(buffer))
        return root[: y.size].reshape(y.shape), root[y.size :].reshape(buffer.uv.shape)
