"""Turns a `ResizeSpec` and frames into jobs for the resize kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stages._arguments import Rgb
from stages.items._color import ColorMatrix, ColorRange
from stages.items._frame import Frame
from stages.items._info import Geometry
from stages.items._picture import Picture
from stages.items._pixel_format import YUV420, YUV444, PixelFormat, rgb_format
from stages.kernels._checks import AnyPlane
from stages.kernels._resize import PlaneJob, resize_planes
from stages.kernels._taps import Taps, make_taps
from stages.transform._geometry import Placement, pixel_aspect_of, place, resize_geometry
from stages.transform._hdr import sdr_bits
from stages.transform._specs import ResizeSpec
from streamkit.tensor import align_up


class _AxisFilter(NamedTuple):
    """The taps for one axis, and the part of the target that they fill.

    Attributes:
        pitch: How many of the target's pixels share a chroma sample.
    """

    luma: Taps
    luma_range: slice
    chroma: Taps
    chroma_range: slice
    pitch: int


def spec_for(spec: ResizeSpec, frame: Frame) -> ResizeSpec:
    """Return the spec with the size and the window that this frame gets."""
    return spec.for_picture(frame.width, frame.height, pixel_aspect_of(frame.info))


def resize_step(spec: ResizeSpec, frame: Frame) -> Geometry:
    """Return what the resize adds to the frame's geometry."""
    return resize_geometry(spec, frame.width, frame.height, pixel_aspect_of(frame.info))


def plain_format(spec: ResizeSpec) -> PixelFormat:
    """Return the format of the `y` and `uv` of the resize's batches."""
    return YUV444 if spec.full_chroma else YUV420


def resized_format(spec: ResizeSpec, source: PixelFormat) -> PixelFormat:
    """Return the format that the resize makes of `source`.

    The depth is always kept. Chroma becomes 4:2:0, unless `full_chroma` says otherwise or that
    would mix the values which "nearest" is to copy.
    """
    is_full = spec.full_chroma or (spec.interpolation == "nearest" and not source.is_420)
    pitch = 1 if is_full else 2
    if source.tone_mapping is not None:
        return PixelFormat("yuv", sdr_bits(source), pitch, pitch)
    if source.model == "rgb" and is_full:
        return rgb_format(source.bits)
    return PixelFormat("yuv", source.bits, pitch, pitch)


def needs_conversion(source: PixelFormat) -> bool:
    """Whether such a frame takes more than the `frame_jobs` to resize."""
    return source.model != "yuv" or source.tone_mapping is not None


def resize_batch(
    spec: ResizeSpec,
    frames: Sequence[Frame],
    y: Sequence[AnyPlane] | AnyPlane,
    uv: Sequence[AnyPlane] | AnyPlane,
) -> None:
    """Fill whole planes in the `resized_format` with frames of any sizes, and with their padding.

    This is the host's form of the kernel "Resize". `y` and `uv` have a plane for each frame.
    """
    jobs: list[PlaneJob] = []
    for frame, luma, chroma in zip(frames, y, uv, strict=True):
        if needs_conversion(frame._format):
            _resize_and_convert(spec, frame, luma, chroma)
            continue
        jobs += frame_jobs(spec, frame, luma, chroma)
        if jobs[-2].target is not luma:
            result, tags = (
                resized_format(spec, frame._format),
                (frame.color_matrix, frame.color_range),
            )
            fill_bars(luma, chroma, bar_samples(spec.bar_color, result, *tags))
    resize_planes(jobs)


def _resize_and_convert(spec: ResizeSpec, frame: Frame, y: AnyPlane, uv: AnyPlane) -> None:
    """The frame's own planes are resized first, so the conversion costs only the target's size."""
    source, result = frame._format, resized_format(spec, frame._format)
    across, down = _filters(spec, frame.width, frame.height, pixel_aspect_of(frame.info), source)
    shapes = (down.luma.count, across.luma.count), (down.chroma.count, 2 * across.chroma.count)
    planes = [np.empty(shape, source.dtype) for shape in shapes[: len(frame._planes)]]
    jobs = [PlaneJob(frame._planes[:1], planes[0], across.luma, down.luma, False, source.bits)]
    if chroma := frame._planes[1:]:
        jobs.append(PlaneJob(chroma, planes[1], across.chroma, down.chroma, True, source.bits))
    resize_planes(jobs)

    # A picture that begins at an odd place is extended to the whole of its first chroma sample.
    above, left = (axis.luma_range.start % result.pitch_x for axis in (down, across))
    if above or left:
        planes[0] = np.pad(planes[0], ((above, 0), (left, 0)), "edge")
        if source.model == "rgb":
            pairs = planes[1].reshape(len(planes[1]), -1, 2)
            pairs = np.pad(pairs, ((above, 0), (left, 0), (0, 0)), "edge")
            planes[1] = pairs.reshape(len(pairs), -1)
    resized = source._replace(pitch_x=across.pitch, pitch_y=down.pitch)
    if source.model == "gray":
        resized = source
    picture = Picture(tuple(planes), resized, frame.color_matrix, frame.color_range).tone_mapped()
    luma, pairs = (picture if picture.format == result else picture.as_yuv(result)).planes

    if shapes[0] != y.shape:
        fill_bars(y, uv, bar_samples(spec.bar_color, result, frame.color_matrix, frame.color_range))
    y[down.luma_range, across.luma_range] = luma[above:, left:]
    top, first = (axis.luma_range.start // result.pitch_x for axis in (down, across))
    uv[top:, 2 * first :][: pairs.shape[0], : pairs.shape[1]] = pairs


def frame_jobs(
    spec: ResizeSpec, frame: Frame, y: AnyPlane, uv: AnyPlane, top: int = 0
) -> tuple[PlaneJob, PlaneJob]:
    """Return the jobs that put a YUV picture into `y` and `uv`. They write no padding.

    Args:
        y: With `uv`, in the `resized_format`.
        top: The row of the target that the planes begin at.
    """
    source, planes = frame._format, frame._planes
    across, down = _filters(spec, frame.width, frame.height, pixel_aspect_of(frame.info), source)
    if (down.luma.count, across.luma.count) != y.shape:
        pairs = slice(2 * across.chroma_range.start, 2 * across.chroma_range.stop)
        y = y[down.luma_range.start - top :, across.luma_range][: down.luma.count]
        uv = uv[down.chroma_range.start - top // down.pitch :, pairs][: down.chroma.count]
    return (
        PlaneJob(planes[:1], y, across.luma, down.luma, pairs=False, depth=source.bits),
        PlaneJob(planes[1:], uv, across.chroma, down.chroma, pairs=True, depth=source.bits),
    )


def fill_bars(y: AnyPlane, uv: AnyPlane, samples: tuple[int, int, int]) -> None:
    y[:] = samples[0]
    if samples[1] == samples[2]:
        uv[:] = samples[1]
    else:
        uv[..., ::2], uv[..., 1::2] = samples[1:]


@functools.lru_cache(maxsize=64)
def bar_samples(
    colour: Rgb, pixel_format: PixelFormat, matrix: ColorMatrix, color_range: ColorRange
) -> tuple[int, int, int]:
    """Return the colour's sample for the first plane, and its pair for the second."""
    if pixel_format.model == "rgb":
        red, green, blue = (round(n * (2**pixel_format.bits - 1) / 255) for n in colour)
        return green, blue, red
    picture = Picture.of_rgb(np.full((2, 2, 3), colour, np.uint8), matrix, color_range)
    luma, pairs = picture.as_yuv(pixel_format).planes
    return int(luma[0, 0]), int(pairs[0, 0]), int(pairs[0, 1])


@functools.lru_cache(maxsize=64)
def _filters(
    spec: ResizeSpec, width: int, height: int, aspect: float, source: PixelFormat
) -> tuple[_AxisFilter, _AxisFilter]:
    across, down = place(spec, width, height, aspect)
    # RGB can be subsampled only once it is YUV.
    pitch = 1 if source.model == "rgb" else resized_format(spec, source).pitch_x
    filters = (
        _axis_filter(spec, across, width, spec.width, (source.pitch_x, pitch)),
        _axis_filter(spec, down, height, spec.height, (source.pitch_y, pitch)),
    )
    if spec.repeats_chroma is None:
        return filters
    axes = filters, (across, down), (source.pitch_x, source.pitch_y), spec.repeats_chroma
    first, second = map(_as_for_rgb, *axes)
    return first, second


def _as_for_rgb(axis: _AxisFilter, placement: Placement, pitch: int, repeats: bool) -> _AxisFilter:
    """Give full chroma the taps that it would have had by way of FFmpeg's RGB."""
    luma, pairs = axis.luma, (placement.size + 1) // 2
    if pitch == 1:
        return axis
    if not repeats:
        step = pairs / placement.scaled
        taps = make_taps(pairs, luma.count, step, -placement.offset * step, "bilinear", True)
        return axis._replace(chroma=taps)
    # A chroma sample weighs as much as the two luma samples that it lies under.
    count, width = luma.count, min(luma.taps // 2 + 1, pairs)
    places = (luma.first + luma.starts[:count, None] + np.arange(luma.taps)) // 2
    starts = np.minimum(places[:, 0], pairs - width)
    weights = np.zeros((len(luma.weights), align_up(width, 8)), np.int16)
    where = np.arange(count)[:, None], places - starts[:, None]
    np.add.at(weights, where, luma.weights[:count, : luma.taps])
    first, offsets = int(starts.min()), np.zeros_like(luma.starts)
    offsets[:count] = starts - first
    span = int(offsets.max()) + width
    return axis._replace(chroma=Taps(pairs, count, width, first, span, offsets, weights))


@functools.lru_cache(maxsize=1024)  # Crops have many more sizes than widths and heights.
def _axis_filter(
    spec: ResizeSpec, placement: Placement, source: int, target: int, pitches: tuple[int, int]
) -> _AxisFilter:
    """`pitches` are those of the source's chroma and of the target's."""
    first, size, scaled, offset, flipped = placement
    start, stop = max(offset, 0), min(offset + scaled, target)
    step = size / scaled

    def taps(low: int, high: int, source_pitch: int, target_pitch: int, widens: bool) -> Taps:
        """Fill samples `low` to `high` of a plane. A pitch is the pixels that a sample covers."""
        lead = offset + scaled - high * target_pitch if flipped else low * target_pitch - offset
        begin, end = first // source_pitch, -(-(first + size) // source_pitch)
        edge = (lead * step + first % source_pitch) / source_pitch
        kind = spec.interpolation, spec.antialias and widens
        made = make_taps(end - begin, high - low, step * target_pitch / source_pitch, edge, *kind)
        made = made.within(begin, -(-source // source_pitch))
        return made.reversed() if flipped else made

    # A chroma pair that straddles the picture's edge belongs to the picture.
    luma, pitch = taps(start, stop, 1, 1, True), pitches[1]
    low, high = start // pitch, -(-stop // pitch)
    # In RGB, whose pitch is 1, these planes are part of the luma too.
    chroma = taps(low, high, *pitches, spec.antialias_chroma or pitches[0] == 1)
    return _AxisFilter(luma, slice(start, stop), chroma, slice(low, high), pitch)
