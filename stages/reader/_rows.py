"""The result of one call, which the decoding threads write into."""

import threading
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages._arguments import check_size
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.items._tensor_batch import TensorBatch
from stages.transform._renderer import Renderer
from stages.transform._specs import Transform
from streamkit import InputError


class Rows:
    """Has a row for each frame that was asked for. Any thread may `write`.

    Args:
        renderers: Idle ones for `transform`. They are used, and new ones are left there.

    Attributes:
        wanted_at: The rows that each index was asked for in.
    """

    def __init__(
        self, owner: str, count: int, transform: Transform, renderers: list[Renderer]
    ) -> None:
        self.wanted_at: dict[int, list[int]] = defaultdict(list)
        self._owner = owner
        self._count = count
        self._transform = transform
        self._renderers = renderers
        self._infos: dict[int, FrameInfo] = {}
        self._array: NDArray[Any] | None = None
        self._lock = threading.Lock()

    def write(self, index: int, frame: Frame) -> None:
        array, (row, *repeats) = self._array_for(frame), self.wanted_at[index]
        try:
            renderer = self._renderers.pop()
        except IndexError:
            renderer = Renderer(self._transform)
        info = self._infos[row] = renderer.render(frame, array[row])
        self._renderers.append(renderer)
        for repeat in repeats:
            array[repeat], self._infos[repeat] = array[row], info

    def batch(self) -> TensorBatch:
        assert self._array is not None
        return self._transform.batch(self._array, [self._infos[n] for n in range(self._count)])

    def allocate(self, width: int, height: int) -> NDArray[Any]:
        """Make the array for source frames of this size."""
        shape, dtype = self._transform.row_shape(width, height), self._transform.dtype
        check_size(self._owner, self._count, int(np.prod(shape)) * dtype.itemsize)
        self._array = np.empty((self._count, *shape), dtype)
        self._size = width, height
        return self._array

    def _array_for(self, frame: Frame) -> NDArray[Any]:
        size = frame.width, frame.height
        with self._lock:
            array = self.allocate(*size) if self._array is None else self._array
        if size != self._size and self._transform.resize is None:
            sizes = " and ".join(
                f"{width}x{height}" for width, height in sorted([size, self._size])
            )
            raise InputError(
                f"{self._owner}: {frame.info.source!r} changes its size, and frames of {sizes} "
                "cannot share an array; read them apart, or give transform=Resize(...)"
            )
        return array
