"""The result of one call, which the decoding threads write into."""

import itertools
import math
import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages._limits import MAX_FRAMES_BYTES, beyond_limit
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.media._random_access import RandomAccess
from stages.transform._geometry import pixel_aspect_of
from stages.transform._renderer import Renderer
from stages.transform._specs import Transform
from streamkit import ArgumentError, InputError


class Rows:
    """Has a row for each frame that was asked for.

    Args:
        renderers: Idle ones for `transform`. They are used, and new ones are left there.
        channels_first: Exchange the first two axes of `array`, which makes NCHW into (C, N, H, W).

    Attributes:
        array: The result, once it has been read.
    """

    array: NDArray[Any]

    def __init__(
        self,
        video: RandomAccess,
        count: int,
        transform: Transform,
        renderers: list[Renderer],
        *,
        channels_first: bool = False,
    ) -> None:
        self._video = video
        self._owner = video.access.options.owner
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
        return [self._infos[row] for row in sorted(self._infos)]

    def read(
        self, wanted: Iterable[tuple[int, int]], cores: int, *, may_leave_out: bool = False
    ) -> None:
        """Fill the rows. `wanted` has the index and the row of each, by ascending index.

        Args:
            may_leave_out: As for `RandomAccess.read`. The rows after such a frame move up.
        """

        def indices() -> Iterator[int]:
            for index, pairs in itertools.groupby(wanted, operator.itemgetter(0)):
                self._wanted_at[index] = [row for _, row in pairs]
                yield index

        self._video.read(indices(), self._write, cores, may_leave_out=may_leave_out)
        if self._by_row is None:
            self._count, info = 0, self._video.first_picture()
            self._allocate(info["width"], info["height"], info["pixel_aspect"])
        elif len(self._infos) < self._count:
            for place, row in enumerate(sorted(self._infos)):
                self.array[place] = self.array[row]
            self.array = self.array[: len(self._infos)]

    def _allocate(self, width: int, height: int, aspect: float) -> NDArray[Any]:
        """Make the array for source frames of this size, and return a view that goes by row."""
        shape, dtype = self._transform.row_shape(width, height, aspect), self._transform.dtype
        nbytes, access = self._count * math.prod(shape) * dtype.itemsize, self._video.access
        limit = access.options.max_bytes or MAX_FRAMES_BYTES
        if excess := beyond_limit(nbytes, limit, "read fewer at a time, or give a Resize"):
            raise ArgumentError(f"{self._owner}: {self._count:,} frames of {access.shown} {excess}")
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
            by_row = self._allocate(*picture) if self._by_row is None else self._by_row
        if picture != self._picture and self._transform.row_shape(*picture) != by_row.shape[1:]:
            sizes = " and ".join(f"{w}x{h}" for w, h, _ in sorted([picture, self._picture]))
            raise InputError(
                f"{self._owner}: {frame.info.source!r} changes its size, and frames of {sizes} "
                "cannot share an array; read them apart, or give transform=Resize(width, height)"
            )
        return by_row
