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
from stages.items._frame_run import FrameRun
from stages.items._info import Infos
from stages.media._random_access import RandomAccess
from stages.transform._geometry import pixel_aspect_of
from stages.transform._renderer import Renderer
from streamkit import ArgumentError, InputError

_INDEX, _ROW = operator.itemgetter(0), operator.itemgetter(1)


class ResultRows:
    """Has a row for each frame that was asked for.

    Args:
        channels_first: Exchange the first two axes of `array`, which makes NCHW into (C, N, H, W).

    Attributes:
        array: The result, once it has been read.
    """

    array: NDArray[Any]

    def __init__(
        self,
        video: RandomAccess,
        count: int,
        renderer: Renderer,
        *,
        channels_first: bool = False,
    ) -> None:
        self._video = video
        self._owner = video.access.options.owner
        self._count = count
        self._renderer = renderer
        self._transform = renderer.transform
        self._channels_first = channels_first
        self._wanted_at: dict[int, list[int]] = {}
        self._infos: dict[int, Infos] = {}  # by the row of the first
        self._by_row: NDArray[Any] | None = None
        self._lock = threading.Lock()

    @property
    def infos(self) -> Infos:
        return Infos.joined([self._infos[row] for row in sorted(self._infos)])

    def read(
        self, wanted: Iterable[tuple[int, int]], cores: int, *, may_leave_out: bool = False
    ) -> None:
        """Fill the rows. `wanted` has the index and the row of each, by ascending index.

        Args:
            may_leave_out: As for `RandomAccess.read`. The rows after such a frame move up.
        """

        def indices() -> Iterator[int]:
            for index, pairs in itertools.groupby(wanted, _INDEX):
                self._wanted_at[index] = list(map(_ROW, pairs))
                yield index

        self._video.read(indices(), self._write, cores, may_leave_out=may_leave_out)
        if self._by_row is None:
            self._count, info = 0, self._video.first_picture()
            self._allocate(info["width"], info["height"], info["pixel_aspect"])
        elif sum(map(len, self._infos.values())) < self._count:
            place = 0
            for row, infos in sorted(self._infos.items()):
                self.array[place : place + len(infos)] = self.array[row : row + len(infos)]
                place += len(infos)
            self.array = self.array[:place]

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

    def _write(self, indices: list[int], run: FrameRun) -> None:
        """Any thread may call this."""
        by_row, places = self._rows_for(run), list(map(self._wanted_at.pop, indices))
        first, count = places[0][0], len(places)
        if places == [[row] for row in range(first, first + count)]:
            self._infos[first] = self._renderer.render(run, by_row[first : first + count])
            return
        for n, (row, *repeats) in enumerate(places):
            self._infos[row] = self._renderer.render(run[n : n + 1], by_row[row : row + 1])
            for repeat in repeats:
                by_row[repeat], self._infos[repeat] = by_row[row], self._infos[row]

    def _rows_for(self, run: FrameRun) -> NDArray[Any]:
        picture = *run.stack.size, pixel_aspect_of(run.infos.like)
        with self._lock:
            by_row = self._allocate(*picture) if self._by_row is None else self._by_row
        if picture != self._picture and self._transform.row_shape(*picture) != by_row.shape[1:]:
            sizes = " and ".join(f"{w}x{h}" for w, h, _ in sorted([picture, self._picture]))
            raise InputError(
                f"{self._owner}: {run.infos.like.source!r} changes its size, and frames of {sizes} "
                "cannot share an array; read them apart, or give transform=Resize(width, height)"
            )
        return by_row
