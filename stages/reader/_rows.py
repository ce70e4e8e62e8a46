"""The result of one call, which the decoding threads write into."""

import itertools
import math
import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages._arguments import check_size
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.media._random_access import RandomAccess
from stages.transform._geometry import pixel_aspect_of
from stages.transform._renderer import Renderer
from stages.transform._specs import Transform
from streamkit import InputError


class Rows:
    """Has a row for each frame that was asked for.

    Args:
        renderers: Idle ones for `transform`. They are used, and new ones are left there.
        channels_first: Exchange the first two axes of `array`, which makes NCHW into (C, N, H, W).

    Attributes:
        array: The result, once a frame has been read or `allocate` has been called.
    """

    array: NDArray[Any]

    def __init__(
        self,
        owner: str,
        count: int,
        transform: Transform,
        renderers: list[Renderer],
        *,
        channels_first: bool = False,
    ) -> None:
        self._owner = owner
        self._count = count
        self._transform = transform
        self._renderers = renderers
        self._channels_first = channels_first
        self._wanted_at: dict[int, list[int]] = {}
        self._infos: dict[int, FrameInfo] = {}
        self._by_row: NDArray[Any] | None = None
        self._lock = threading.Lock()

    @property
    def infos(self) -> list[FrameInfo]:
        return [self._infos[row] for row in range(self._count)]

    def read(self, video: RandomAccess, wanted: Iterable[tuple[int, int]], cores: int) -> None:
        """Fill the rows. `wanted` has the index and the row of each, by ascending index."""

        def indices() -> Iterator[int]:
            for index, pairs in itertools.groupby(wanted, operator.itemgetter(0)):
                self._wanted_at[index] = [row for _, row in pairs]
                yield index

        video.read(indices(), self._write, cores)

    def allocate(self, width: int, height: int, aspect: float) -> NDArray[Any]:
        """Make the array for source frames of this size, and return a view that goes by row."""
        shape, dtype = self._transform.row_shape(width, height, aspect), self._transform.dtype
        check_size(self._owner, self._count, math.prod(shape) * dtype.itemsize)
        self._picture = width, height, aspect
        if self._channels_first:
            self.array = np.empty((shape[0], self._count, *shape[1:]), dtype)
            self._by_row = self.array.swapaxes(0, 1)
        else:
            self._by_row = self.array = np.empty((self._count, *shape), dtype)
        return self._by_row

    def _write(self, index: int, frame: Frame) -> None:
        """Any thread may call this."""
        by_row, (row, *repeats) = self._rows_for(frame), self._wanted_at[index]
        try:
            renderer = self._renderers.pop()
        except IndexError:
            renderer = Renderer(self._transform)
        info = self._infos[row] = renderer.render(frame, by_row[row])
        self._renderers.append(renderer)
        for repeat in repeats:
            by_row[repeat], self._infos[repeat] = by_row[row], info

    def _rows_for(self, frame: Frame) -> NDArray[Any]:
        picture = frame.width, frame.height, pixel_aspect_of(frame.info)
        with self._lock:
            by_row = self.allocate(*picture) if self._by_row is None else self._by_row
        if picture != self._picture and self._transform.row_shape(*picture) != by_row.shape[1:]:
            sizes = " and ".join(f"{w}x{h}" for w, h, _ in sorted([picture, self._picture]))
            raise InputError(
                f"{self._owner}: {frame.info.source!r} changes its size, and frames of {sizes} "
                "cannot share an array; read them apart, or give transform=Resize(width, height)"
            )
        return by_row
