"""The queued resize, which takes each frame's geometry as it comes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from stages._arguments import MAX_SIDE, integer, one_of
from stages._color import BLACK
from stages._frame import Frame, FrameBatch, chroma_shape
from stages._info import Geometry, moved
from stages.kernels._checks import Plane
from stages.kernels._resize import PlaneJob, resize_planes
from stages.kernels._taps import Interpolation, Taps, make_taps
from streamkit import Device, DeviceQueue

Fit = Literal["stretch", "letterbox", "crop"]


class _Axis(NamedTuple):
    """Where the picture lands along one axis of the target, and the taps that put it there."""

    scale: float
    offset: int
    luma: Taps
    luma_range: slice
    chroma: Taps
    chroma_range: slice


@dataclass(frozen=True)
class ResizeOperator:
    width: int
    height: int
    fit: Fit
    interpolation: Interpolation
    antialias: bool

    @classmethod
    def checked(
        cls,
        owner: str,
        width: int,
        height: int,
        fit: Fit,
        interpolation: Interpolation,
        antialias: bool,
    ) -> "ResizeOperator":
        return cls(
            integer(owner, "width", width, most=MAX_SIDE),
            integer(owner, "height", height, most=MAX_SIDE),
            one_of(owner, "fit", fit, ("stretch", "letterbox", "crop")),
            one_of(owner, "interpolation", interpolation, ("bilinear", "bicubic")),
            one_of(owner, "antialias", antialias, (True, False)),
        )

    async def run(
        self,
        device: Device,
        queue: DeviceQueue,
        frames: Sequence[Frame],
        into: tuple[Plane, Plane] | None = None,
    ) -> FrameBatch:
        """Resize `frames` in one launch, into new device memory or the given Y and UV."""
        if into is None:
            count, chroma = len(frames), chroma_shape(self.height, self.width)
            luma_bytes = count * self.height * self.width
            buffer = await device.allocate(luma_bytes + count * chroma[0] * chroma[1])
            into = (
                buffer.view((count, self.height, self.width), np.uint8),
                buffer.view((count, *chroma), np.uint8, offset=luma_bytes),
            )
        return await queue.run(self._kernel, frames, *into)

    def _kernel(self, frames: Sequence[Frame], y: Plane, uv: Plane) -> FrameBatch:
        jobs, infos = [], []
        for frame, luma, chroma in zip(frames, y, uv, strict=True):
            across, down, geometry = _plan(self, frame.width, frame.height)
            if (down.luma.count, across.luma.count) != luma.shape:
                luma[:], chroma[:] = BLACK[frame.color_range], 128
                pairs = slice(2 * across.chroma_range.start, 2 * across.chroma_range.stop)
                luma = luma[down.luma_range, across.luma_range]
                chroma = chroma[down.chroma_range, pairs]
            jobs.append(PlaneJob((frame.y,), luma, across.luma, down.luma, pairs=False))
            jobs.append(PlaneJob(frame._chroma, chroma, across.chroma, down.chroma, pairs=True))
            infos.append(moved(frame.info, geometry))
        resize_planes(jobs)
        matrices, ranges = [f.color_matrix for f in frames], [f.color_range for f in frames]
        return FrameBatch(y, uv, infos, matrices, ranges)


@functools.lru_cache(maxsize=64)
def _plan(op: ResizeOperator, width: int, height: int) -> tuple[_Axis, _Axis, Geometry]:
    scaled = op.width, op.height
    if op.fit != "stretch":
        width_is_tighter = op.width * height <= op.height * width
        if width_is_tighter == (op.fit == "letterbox"):
            scaled = op.width, _scale(height, op.width, width)
        else:
            scaled = _scale(width, op.height, height), op.height
    across, down = _axis(op, width, scaled[0], op.width), _axis(op, height, scaled[1], op.height)
    return across, down, Geometry(across.scale, down.scale, across.offset, down.offset)


def _scale(side: int, times: int, over: int) -> int:
    """Return side * times / over, rounded half up, and at least 1."""
    return max(1, (2 * side * times + over) // (2 * over))


def _axis(op: ResizeOperator, size: int, scaled: int, target: int) -> _Axis:
    """Scale `size` pixels to `scaled`, and centre them on `target`, padding or cropping."""
    offset = (target - scaled) // 2 if scaled <= target else -((scaled - target) // 2)
    start, stop = max(offset, 0), min(offset + scaled, target)
    step, kind = size / scaled, (op.interpolation, op.antialias)
    luma = make_taps(size, stop - start, step, (start - offset) * step, *kind)
    # A chroma pair that straddles the picture's edge belongs to the picture.
    low, high = start // 2, (stop + 1) // 2
    chroma = make_taps((size + 1) // 2, high - low, step, (low - offset / 2) * step, *kind)
    return _Axis(scaled / size, offset, luma, slice(start, stop), chroma, slice(low, high))
