"""Compares each frame's luma, made small, with the recent past of its own source."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stages.items._frame import Frame
from stages.items._picture import Picture
from stages.items._pixel_format import YUV420
from stages.kernels._checks import Plane

_CELLS = 64  # along the picture's longer side
_SAMPLES = 4  # along each side of a cell. Their mean takes out most of a sensor's noise.
# The seconds in which the background takes on most of a change. They are fewer than a usual GOP
# lasts, so a verdict hardly depends on whether the frames of an idle GOP were seen.
_MEMORY = 0.5


@dataclass(frozen=True, kw_only=True)
class MotionOptions:
    """See `Motion`."""

    threshold: float
    area: float
    hold: float
    mask: NDArray[np.bool_] | None


class MotionDetector:
    """Is shown one source's frames in order.

    Attributes:
        is_moving: The verdict on the latest frame.
    """

    _background: NDArray[np.float32]

    def __init__(self, options: MotionOptions) -> None:
        self.is_moving = False
        self._options = options
        self._scene: tuple[int, ...] = ()
        self._time = self._moved_at = -math.inf
        self._watched: NDArray[np.bool_] | None = None
        self._cells = self._least_cells = 1

    def mark(self, frame: Frame) -> Frame:
        """Return `frame` with the verdict and its score in its values."""
        small, time = _small_luma(frame), frame.info.time
        changed = 0
        if self._is_new_scene(frame):
            self._start(frame, small)
        else:
            change = small - self._background
            if (changed := self._changed_cells(change)) >= self._least_cells:
                self._moved_at = time
            # Frames that a user has made may all have the same time.
            self._background += change * -math.expm1(-(time - self._time or 0.04) / _MEMORY)
        self._time = time
        self.is_moving = time - self._moved_at <= self._options.hold
        return frame.with_values(moving=self.is_moving, moving_area=changed / self._cells)

    def differs(self, frame: Frame) -> bool:
        """Whether `frame` shows motion or another scene. The frame is not remembered."""
        if self._is_new_scene(frame):
            return True
        return self._changed_cells(_small_luma(frame) - self._background) >= self._least_cells

    def _is_new_scene(self, frame: Frame) -> bool:
        return _scene_of(frame) != self._scene or frame.info.time < self._time

    def _changed_cells(self, change: NDArray[np.float32]) -> int:
        changed = np.abs(change) > self._options.threshold
        if self._watched is not None:
            changed &= self._watched
        return int(np.count_nonzero(changed))

    def _start(self, frame: Frame, small: NDArray[np.float32]) -> None:
        self._scene, self._background, self._moved_at = _scene_of(frame), small, -math.inf
        self._cells = small.size
        if (mask := self._options.mask) is not None:
            self._watched = _cells_of(mask, small.shape)
            self._cells = int(np.count_nonzero(self._watched))
        self._least_cells = max(1, math.ceil(self._options.area * self._cells))


def _scene_of(frame: Frame) -> tuple[int, ...]:
    return frame.info.connection, frame.width, frame.height


def _small_luma(frame: Frame) -> NDArray[np.float32]:
    """Return the mean of some evenly spread pixels in each cell, so the size hardly matters."""
    size = frame.height, frame.width
    cell = max(1.0, max(size) / _CELLS)
    rows, columns = (max(1, round(side / cell)) for side in size)
    ys = _centres(rows * _SAMPLES, frame.height)
    xs = _centres(columns * _SAMPLES, frame.width)
    samples = _luma_at(frame, ys, xs).reshape(rows, _SAMPLES, -1)
    by_rows = samples.sum(axis=1, dtype=np.uint16)
    sums = sum(by_rows[:, n::_SAMPLES] for n in range(_SAMPLES))
    return np.asarray(sums / _SAMPLES**2, np.float32)


def _luma_at(frame: Frame, ys: NDArray[np.intp], xs: NDArray[np.intp]) -> Plane:
    """Return those rows and columns of `frame.y`, without converting the rest of the picture."""
    own = frame._format
    if own == YUV420:
        return frame.y[ys].take(xs, axis=1)
    picture = Picture(frame._planes, own, frame.color_matrix, frame.color_range)
    first, *chroma = picture.separate_planes
    planes = [first[ys].take(xs, axis=1)]
    planes += [plane[ys // own.pitch_y].take(xs // own.pitch_x, axis=1) for plane in chroma]
    sampled = own._replace(pitch_x=1, pitch_y=1) if chroma else own
    return picture._replace(planes=tuple(planes), format=sampled).tone_mapped().luma(YUV420)


def _centres(parts: int, length: int) -> NDArray[np.intp]:
    return (2 * np.arange(parts) + 1) * length // (2 * parts)


def _cells_of(mask: NDArray[np.bool_], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """A cell is watched if any part of it is, so that no thin region is lost."""
    for axis, cells in enumerate(shape):
        mask = np.logical_or.reduceat(mask, np.arange(cells) * mask.shape[axis] // cells, axis)
    return mask
