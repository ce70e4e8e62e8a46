"""The queued resize, which takes each frame's geometry as it comes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from stages._arguments import MAX_SIDE, integer, one_of
from stages._color import BLACK
from stages._frame import Frame, FrameBatch
from stages._info import Geometry, moved
from stages.kernels._checks import Plane, chroma_shape
from stages.kernels._resize import PlaneJob, resize_planes
from stages.kernels._taps import Interpolation, Taps, make_taps
from streamkit import DeviceQueue

Fit = Literal["stretch", "letterbox", "crop"]


class _Axis(NamedTuple):
    """Where the picture lands along one axis of the target, and the taps that put it there."""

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
    core: int
    channel_id: int | None

    @classmethod
    def checked(
        cls,
        owner: str,
        width: int,
        height: int,
        fit: Fit,
        interpolation: Interpolation,
        antialias: bool,
        core: int,
        channel_id: int | None,
    ) -> "ResizeOperator":
        return cls(
            integer(owner, "width", width, most=MAX_SIDE),
            integer(owner, "height", height, most=MAX_SIDE),
            one_of(owner, "fit", fit, ("stretch", "letterbox", "crop")),
            one_of(owner, "interpolation", interpolation, ("bilinear", "bicubic")),
            one_of(owner, "antialias", antialias, (True, False)),
            one_of(owner, "core", core, (1, 4, 8)),
            one_of(owner, "channel_id", channel_id, (None, 0, 1, 2, 3)),
        )

    async def run(
        self, queue: DeviceQueue, frames: Sequence[Frame], into: Sequence[Plane] = ()
    ) -> FrameBatch:
        """Resize `frames`, which are on the device, in one launch: `into` Y and UV if given."""
        sizes = [_shape_of(frame) for frame in frames]
        for size in set(sizes):
            queue.device.profile.check_resize(size[:2], (self.width, self.height))
        count, chroma = len(frames), chroma_shape(self.height, self.width)
        shapes = (count, self.height, self.width), (count, *chroma)
        y, uv = into or await queue.device.empty(*((shape, np.uint8) for shape in shapes))
        await queue.run(
            self._kernel,
            frames,
            y,
            uv,
            writes=(y, uv),
            kernel="Resize",
            cores=self.core,
            channel=self.channel_id,
        )
        infos = [
            moved(f.info, _geometry(self, *size)) for f, size in zip(frames, sizes, strict=True)
        ]
        matrices, ranges = [f.color_matrix for f in frames], [f.color_range for f in frames]
        return FrameBatch(y, uv, infos, matrices, ranges)

    def _kernel(self, frames: Sequence[Frame], y: Plane, uv: Plane) -> None:
        jobs = []
        for frame, luma, chroma in zip(frames, y, uv, strict=True):
            across, down = _axes(self, *_shape_of(frame))
            if (down.luma.count, across.luma.count) != luma.shape:
                luma[:], chroma[:] = BLACK[frame.color_range], 128
                pairs = slice(2 * across.chroma_range.start, 2 * across.chroma_range.stop)
                luma = luma[down.luma_range, across.luma_range]
                chroma = chroma[down.chroma_range, pairs]
            jobs.append(PlaneJob((frame.y,), luma, across.luma, down.luma, pairs=False))
            jobs.append(PlaneJob(frame._chroma, chroma, across.chroma, down.chroma, pairs=True))
        resize_planes(jobs)


def _shape_of(frame: Frame) -> tuple[int, int, float]:
    """Return the size, and the pixels' aspect. Once resized, pixels are taken to be square."""
    aspect, geometry = frame.info.pixel_aspect, frame.info.geometry
    if aspect != 1 and (geometry.scale_x, geometry.scale_y) != (1, 1):
        aspect = 1.0
    return frame.width, frame.height, aspect


def _scaled(op: ResizeOperator, width: int, height: int, aspect: float) -> tuple[int, int]:
    """Return the size of the whole picture on the target, before any padding or cropping."""
    if op.fit == "stretch":
        return op.width, op.height
    ratio = Fraction(aspect).limit_denominator(1 << 20) or Fraction(1)
    width, height = width * ratio.numerator, height * ratio.denominator
    width_is_tighter = op.width * height <= op.height * width
    if width_is_tighter == (op.fit == "letterbox"):
        return op.width, _scale(height, op.width, width)
    return _scale(width, op.height, height), op.height


def _offset(scaled: int, target: int) -> int:
    return (target - scaled) // 2 if scaled <= target else -((scaled - target) // 2)


@functools.lru_cache(maxsize=64)
def _geometry(op: ResizeOperator, width: int, height: int, aspect: float) -> Geometry:
    across, down = _scaled(op, width, height, aspect)
    offsets = _offset(across, op.width), _offset(down, op.height)
    return Geometry(across / width, down / height, *offsets)


@functools.lru_cache(maxsize=64)
def _axes(op: ResizeOperator, width: int, height: int, aspect: float) -> tuple[_Axis, _Axis]:
    across, down = _scaled(op, width, height, aspect)
    return _axis(op, width, across, op.width), _axis(op, height, down, op.height)


def _scale(side: int, times: int, over: int) -> int:
    """Return side * times / over, rounded half up, and at least 1."""
    return max(1, (2 * side * times + over) // (2 * over))


def _axis(op: ResizeOperator, size: int, scaled: int, target: int) -> _Axis:
    """Scale `size` pixels to `scaled`, and centre them on `target`, padding or cropping."""
    offset = _offset(scaled, target)
    start, stop = max(offset, 0), min(offset + scaled, target)
    step, kind = size / scaled, (op.interpolation, op.antialias)
    luma = make_taps(size, stop - start, step, (start - offset) * step, *kind)
    # A chroma pair that straddles the picture's edge belongs to the picture.
    low, high = start // 2, (stop + 1) // 2
    chroma = make_taps((size + 1) // 2, high - low, step, (low - offset / 2) * step, *kind)
    return _Axis(luma, slice(start, stop), chroma, slice(low, high))
