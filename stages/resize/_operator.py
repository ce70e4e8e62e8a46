"""The queued resize, which takes each frame's geometry as it comes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from stages._arguments import MAX_SIDE, integer, is_number, one_of
from stages.items._color import BLACK, ColorRange
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch, Subsampling
from stages.items._info import Geometry, moved
from stages.kernels._checks import Plane, chroma_shape
from stages.kernels._resize import PlaneJob, resize_planes
from stages.kernels._taps import Interpolation, Taps, make_taps
from streamkit import ArgumentError, DeviceQueue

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
    cores: int
    channel: int | None
    full_chroma: bool
    crop_fraction: float

    @classmethod
    def checked(
        cls,
        owner: str,
        width: int,
        height: int,
        fit: Fit,
        interpolation: Interpolation,
        antialias: bool,
        cores: int,
        channel: int | None,
        full_chroma: bool = False,
        crop_fraction: float = 1.0,
    ) -> "ResizeOperator":
        if not (is_number(crop_fraction) and 0.01 <= crop_fraction <= 1):
            raise ArgumentError(
                f"{owner}: crop_fraction must be from 0.01 to 1, not {crop_fraction!r}"
            )
        if fit == "letterbox" and crop_fraction != 1:
            raise ArgumentError(f"{owner}: crop_fraction does not go with fit='letterbox'")
        return cls(
            integer(owner, "width", width, most=MAX_SIDE),
            integer(owner, "height", height, most=MAX_SIDE),
            one_of(owner, "fit", fit, ("stretch", "letterbox", "crop")),
            one_of(owner, "interpolation", interpolation, ("bilinear", "bicubic")),
            one_of(owner, "antialias", antialias, (True, False)),
            integer(owner, "cores", cores),
            None if channel is None else integer(owner, "channel", channel, least=0),
            one_of(owner, "full_chroma", full_chroma, (True, False)),
            float(crop_fraction),
        )

    async def run(
        self, queue: DeviceQueue, frames: Sequence[Frame], into: Sequence[Plane] = ()
    ) -> FrameBatch:
        """Resize `frames`, which are on the device, in one launch: `into` Y and UV if given."""
        subsampling: Subsampling = "4:4:4" if self.full_chroma else "4:2:0"
        if all(frame._resized_at for frame in frames):
            return FrameBatch._of_resized(frames, subsampling)
        for size in {(frame.width, frame.height) for frame in frames}:
            queue.device.profile.check_resize(size, (self.width, self.height))
        shapes = (len(frames), self.height, self.width), (len(frames), *self.chroma_shape)
        y, uv = into or await queue.device.empty(*((shape, np.uint8) for shape in shapes))
        await queue.run(
            self._kernel,
            frames,
            y,
            uv,
            writes=(y, uv),
            kernel="Resize",
            cores=self.cores,
            channel=self.channel,
        )
        infos = [
            f.info if f._resized_at else moved(f.info, geometry(self, *_shape_of(f)))
            for f in frames
        ]
        matrices, ranges = [f.color_matrix for f in frames], [f.color_range for f in frames]
        return FrameBatch(y, uv, infos, matrices, ranges, subsampling=subsampling)

    @property
    def chroma_shape(self) -> tuple[int, int]:
        return chroma_shape(self.height, self.width, self.full_chroma)

    @property
    def frame_bytes(self) -> int:
        return self.width * self.height + math.prod(self.chroma_shape)

    def jobs(
        self, planes: Sequence[Plane], aspect: float, levels: ColorRange, y: Plane, uv: Plane
    ) -> list[PlaneJob]:
        """Fill in any padding of `y` and `uv`, and return the jobs that put the picture there."""
        height, width = planes[0].shape
        across, down = _axes(self, width, height, aspect)
        if (down.luma.count, across.luma.count) != y.shape:
            y[:], uv[:] = BLACK[levels], 128
            pairs = slice(2 * across.chroma_range.start, 2 * across.chroma_range.stop)
            y, uv = y[down.luma_range, across.luma_range], uv[down.chroma_range, pairs]
        return [
            PlaneJob(planes[:1], y, across.luma, down.luma, pairs=False),
            PlaneJob(planes[1:], uv, across.chroma, down.chroma, pairs=True),
        ]

    def _kernel(self, frames: Sequence[Frame], y: Plane, uv: Plane) -> None:
        jobs = []
        for frame, luma, chroma in zip(frames, y, uv, strict=True):
            if frame._resized_at:
                luma[:], chroma[:] = frame.y, frame._chroma[0]
            else:
                planes = frame.y, *frame._chroma
                jobs += self.jobs(planes, _shape_of(frame)[2], frame.color_range, luma, chroma)
        resize_planes(jobs)


def _shape_of(frame: Frame) -> tuple[int, int, float]:
    """Return the size, and the pixels' aspect. Once resized, pixels are taken to be square."""
    aspect, so_far = frame.info.pixel_aspect, frame.info.geometry
    if aspect != 1 and (so_far.scale_x, so_far.scale_y) != (1, 1):
        aspect = 1.0
    return frame.width, frame.height, aspect


def _scaled(op: ResizeOperator, width: int, height: int, aspect: float) -> tuple[int, int]:
    """Return the size of the whole picture on the target, before any padding or cropping."""
    across, down = round(op.width / op.crop_fraction), round(op.height / op.crop_fraction)
    if op.fit == "stretch":
        return across, down
    ratio = Fraction(aspect).limit_denominator(1 << 20) or Fraction(1)
    width, height = width * ratio.numerator, height * ratio.denominator
    width_is_tighter = across * height <= down * width
    if op.fit == "crop":  # rounded down, as by torchvision and Hugging Face
        return (
            (width * down // height, down)
            if width_is_tighter
            else (across, height * across // width)
        )
    if width_is_tighter:
        return across, _scale(height, across, width)
    return _scale(width, down, height), down


def _offset(scaled: int, target: int) -> int:
    return (target - scaled) // 2 if scaled <= target else -((scaled - target) // 2)


@functools.lru_cache(maxsize=64)
def geometry(op: ResizeOperator, width: int, height: int, aspect: float) -> Geometry:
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
    if op.full_chroma:
        edge = (start - offset) * step / 2
        chroma = make_taps((size + 1) // 2, stop - start, step / 2, edge, *kind)
        return _Axis(luma, slice(start, stop), chroma, slice(start, stop))
    # A chroma pair that straddles the picture's edge belongs to the picture.
    low, high = start // 2, (stop + 1) // 2
    chroma = make_taps((size + 1) // 2, high - low, step, (low - offset / 2) * step, *kind)
    return _Axis(luma, slice(start, stop), chroma, slice(low, high))
