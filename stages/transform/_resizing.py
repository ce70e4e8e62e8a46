"""Turns a `ResizeSpec` and frames into jobs for the resize kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from stages.items._color import BLACK, ColorRange
from stages.items._frame import Frame
from stages.items._info import FrameInfo, Geometry, moved
from stages.items._resized_frame import ResizedFrame
from stages.kernels._checks import Plane
from stages.kernels._resize import PlaneJob
from stages.kernels._taps import Taps, make_taps
from stages.transform._geometry import Placement, pixel_aspect_of, place, resize_geometry
from stages.transform._specs import ResizeSpec


class _AxisFilter(NamedTuple):
    """The taps for one axis, and the part of the target that they fill."""

    luma: Taps
    luma_range: slice
    chroma: Taps
    chroma_range: slice


def spec_for(spec: ResizeSpec, frame: Frame) -> ResizeSpec:
    """Return the spec with the size and the window that this frame gets."""
    return spec.for_picture(frame.width, frame.height, pixel_aspect_of(frame.info))


def resize_step(spec: ResizeSpec, frame: Frame) -> Geometry:
    """Return what the resize adds to the frame's geometry."""
    return resize_geometry(spec, frame.width, frame.height, pixel_aspect_of(frame.info))


def resized_info(spec: ResizeSpec, frame: Frame | ResizedFrame) -> FrameInfo:
    if isinstance(frame, ResizedFrame):
        return frame.info
    return moved(frame.info, resize_step(spec, frame))


def frame_jobs(
    spec: ResizeSpec, frame: Frame, y: Plane, uv: Plane, top: int = 0
) -> tuple[PlaneJob, PlaneJob]:
    """Return the jobs that put the picture into `y` and `uv`. They write no padding.

    Args:
        top: The row of the target that the planes begin at.
    """
    across, down = _filters(spec, frame.width, frame.height, pixel_aspect_of(frame.info))
    if (down.luma.count, across.luma.count) != y.shape:
        pairs = slice(2 * across.chroma_range.start, 2 * across.chroma_range.stop)
        first_chroma = down.chroma_range.start - (top if spec.full_chroma else top // 2)
        y = y[down.luma_range.start - top :, across.luma_range][: down.luma.count]
        uv = uv[first_chroma:, pairs][: down.chroma.count]
    return (
        PlaneJob([frame.y], y, across.luma, down.luma, pairs=False),
        PlaneJob(frame._chroma, uv, across.chroma, down.chroma, pairs=True),
    )


def prepare_batch(
    spec: ResizeSpec, frames: Sequence[Frame | ResizedFrame], y: Plane, uv: Plane
) -> list[PlaneJob]:
    """Write the padding and the frames that are resized already, and return the remaining jobs."""
    jobs: list[PlaneJob] = []
    for frame, luma, chroma in zip(frames, y, uv, strict=True):
        if isinstance(frame, ResizedFrame):
            luma[:], chroma[:] = frame.y, frame.uv
            continue
        luma_job, chroma_job = frame_jobs(spec, frame, luma, chroma)
        if luma_job.target.size < luma.size:
            fill_black(luma, chroma, frame.color_range)
        jobs += luma_job, chroma_job
    return jobs


def fill_black(y: Plane, uv: Plane, color_range: ColorRange) -> None:
    y[:], uv[:] = BLACK[color_range], 128


@functools.lru_cache(maxsize=64)
def _filters(
    spec: ResizeSpec, width: int, height: int, aspect: float
) -> tuple[_AxisFilter, _AxisFilter]:
    across, down = place(spec, width, height, aspect)
    return (
        _axis_filter(spec, across, width, spec.width),
        _axis_filter(spec, down, height, spec.height),
    )


def _axis_filter(spec: ResizeSpec, placement: Placement, source: int, target: int) -> _AxisFilter:
    first, size, scaled, offset, flipped = placement
    start, stop = max(offset, 0), min(offset + scaled, target)
    step, kind = size / scaled, (spec.interpolation, spec.antialias)

    def taps(low: int, high: int, source_pitch: int, target_pitch: int) -> Taps:
        """Fill samples `low` to `high` of a plane. A pitch is the pixels that a sample covers."""
        lead = offset + scaled - high * target_pitch if flipped else low * target_pitch - offset
        begin, end = first // source_pitch, -(-(first + size) // source_pitch)
        edge = (lead * step + first % source_pitch) / source_pitch
        made = make_taps(end - begin, high - low, step * target_pitch / source_pitch, edge, *kind)
        made = made.within(begin, -(-source // source_pitch))
        return made.reversed() if flipped else made

    luma = taps(start, stop, 1, 1)
    if spec.full_chroma:
        return _AxisFilter(luma, slice(start, stop), taps(start, stop, 2, 1), slice(start, stop))
    # A chroma pair that straddles the picture's edge belongs to the picture.
    low, high = start // 2, (stop + 1) // 2
    return _AxisFilter(luma, slice(start, stop), taps(low, high, 2, 2), slice(low, high))
