"""The work of a `Resize`, done by the decoder before it.

A picture is then read while it is still in the processor's cache, and only its small form waits
for its turn. That is what lets several decoders run ahead in little memory.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from stages.items._color import ColorRange
from stages.kernels._checks import Plane, address
from stages.kernels._resize import Repeater, resize_planes
from stages.resize._operator import ResizeOperator


class _Block:
    """Memory for one frame. It keeps its padding, and knows for which pictures that is."""

    __slots__ = ("address", "array", "padded_for", "readable")

    def __init__(self, nbytes: int) -> None:
        self.array = np.empty(nbytes, np.uint8)
        self.address, self.readable = address(self.array), self.array.data.toreadonly()
        self.padded_for: object = None


class ResizeAhead:
    """Serves one decoder. A block is used again once no view of it is alive."""

    def __init__(self, op: ResizeOperator) -> None:
        self.op = op
        self._luma_bytes, self._chroma_shape = op.width * op.height, op.chroma_shape
        self._nbytes = op.frame_bytes
        self._spare: deque[_Block] = deque()
        self._loans: dict[_Block, object] = {}
        self.latest = 0  # the address of the last result
        self._kind: tuple[Any, ...] = ()
        self._pads = True
        self._repeater: Repeater | None = None

    def resize(self, planes: Sequence[Plane], aspect: float, levels: ColorRange) -> list[Plane]:
        """Resize any planes, and learn how to `repeat` that."""
        block = self._spare.pop() if self._spare else _Block(self._nbytes)
        jobs = self.op.jobs(planes, aspect, levels, *self._split(block.array))
        resize_planes(jobs)
        self._kind = block.padded_for = (planes[0].shape, len(planes), aspect, levels)
        self._pads = jobs[0].target.size < self._luma_bytes
        self._repeater = Repeater.of(jobs, block.address)
        return self._lend(block)

    def repeat(self, planes: Sequence[tuple[int, int]]) -> list[Plane] | None:
        """Resize planes of the last ones' shapes, by their addresses and strides, if it can."""
        if self._repeater is None:
            return None
        block = self._spare.pop() if self._spare else _Block(self._nbytes)
        if self._pads and block.padded_for != self._kind:
            self._spare.append(block)
            return None
        block.padded_for = self._kind
        self._repeater.run(planes, block.address)
        return self._lend(block)

    def _lend(self, block: _Block) -> list[Plane]:
        # numpy makes every view of `root` refer to it, because its own base is not an array.
        root, spare = np.frombuffer(block.readable, np.uint8), self._spare
        self._loans[block] = weakref.ref(root, lambda _: spare.append(block))
        self.latest = block.address
        return self._split(root)

    def _split(self, flat: Plane) -> list[Plane]:
        luma, chroma = flat[: self._luma_bytes], flat[self._luma_bytes :]
        return [luma.reshape(self.op.height, self.op.width), chroma.reshape(self._chroma_shape)]
