"""Turns the launches of `Resize`, `Format` and `Concat` into jobs for `kernels.cl`.

Nothing here depends on a driver, so a CUDA back end can use it too. Each `..._grids` function takes
the arguments of the stage's host kernel, with arrays that are in device memory and can be sliced.
It returns None for what the device's kernel does not cover. That includes arrays of a wrong shape,
which would be read out of bounds here, and for which the host's kernel has the errors.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.items._color import ColorMatrix, ColorRange
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._picture import Picture
from stages.items._pixel_format import PixelFormat
from stages.items._tensor_batch import TensorBatch
from stages.kernels._checks import AnyPlane
from stages.kernels._format import COLUMNS, ColourTable
from stages.kernels._taps import Taps
from stages.opencl._grid import Grid, GridJob, View, grids
from stages.tensors._concat import concat_batches
from stages.tensors._format import format_batch
from stages.transform._formatting import colour_table
from stages.transform._geometry import lines_beside_picture
from stages.transform._resizing import bar_samples, frame_jobs, resize_batch, resized_format
from stages.transform._specs import FormatSpec, ResizeSpec
from streamkit import Launch

# Gives the buffer that an array is in, and the offset in bytes of its first element.
Locate = Callable[[NDArray[Any]], tuple[Hashable, int]]
# One plane for each frame, which may be the rows of one array.
Planes = Sequence[AnyPlane] | AnyPlane

KERNEL_NAMES = "Resize", "Format", "Concat"

_TYPES = {"float32": 0, "float16": 1, "uint8": 2, "int8": 2, "uint16": 3, "int16": 3}


def grids_for(launch: Launch, locate: Locate, *, divides_exactly: bool) -> list[Grid] | None:
    """Return what to run on the device for `launch`, or None if the host must do it.

    The launch's function decides, since any stage may give its kernel one of `KERNEL_NAMES`.

    Args:
        divides_exactly: Whether the device rounds quotients as the CPU does, for quantising.
    """
    if launch.fn is resize_batch:
        return resize_grids(locate, *launch.args)
    if launch.fn is format_batch and (divides_exactly or launch.args[0].quant is None):
        return format_grids(locate, *launch.args)
    if launch.fn is concat_batches:
        return concat_grids(locate, *launch.args)
    return None


def resize_grids(
    locate: Locate, spec: ResizeSpec, frames: Sequence[Frame], y: Planes, uv: Planes
) -> list[Grid] | None:
    jobs = []
    for frame, luma, chroma in zip(frames, y, uv, strict=True):
        own, result = frame._format, resized_format(spec, frame._format)
        is_converted = own.model != result.model or own.tone_mapping is not None
        if is_converted or not _are_planes(frame._planes, own, frame.height, frame.width):
            return None
        parts = frame_jobs(spec, frame, luma, chroma)
        first, *pair = bar_samples(spec.bar_color, result, frame.color_matrix, frame.color_range)
        for part, plane, fills in zip(parts, (luma, chroma), ([first], pair), strict=True):
            lanes = 1 + part.pairs
            top, left = divmod(locate(part.target)[1] - locate(plane)[1], plane.strides[0])
            left //= lanes * plane.dtype.itemsize
            axes = *_axis(part.x, left), *_axis(part.y, top)
            sources, targets = (
                _components(locate, each, lanes) for each in (part.sources, [plane])
            )
            jobs += [
                GridJob(
                    (source, target),
                    plane.shape[1] // lanes,
                    plane.shape[0],
                    (own.bits, fill, *axes),
                )
                for source, target, fill in zip(sources, targets, fills, strict=True)
            ]
    return list(grids("resize_planes", jobs))


def format_grids(
    locate: Locate, spec: FormatSpec, frames: FrameBatch | Sequence[Frame], out: TensorBatch
) -> list[Grid] | None:
    pictures = _pictures(frames)
    if len(pictures) != len(out):
        return None
    lanes, kind = _lanes(out), _TYPES[out.array.dtype.name]
    jobs = []
    for picture, info, target in zip(pictures, out.infos, _rows(locate, out), strict=True):
        planes, own, matrix, color_range = picture
        if own.tone_mapping is not None or not _are_planes(planes, own, out.height, out.width):
            return None
        chroma = _components(locate, planes[1:], 2) or [View(None)] * 2
        views = *_components(locate, planes[:1], 1), *chroma, target
        lines = lines_beside_picture(info) if own.is_420 or own.model == "gray" else []
        rows, columns = ([*(n for on, n in lines if on == axis), -1, -1][:2] for axis in (0, 1))
        colours = _general_colours(spec, matrix, color_range, own)
        sampling = own.bits, own.pitch_x - 1, own.pitch_y - 1
        fields: list[Any] = [*sampling, colours, len(colours), lanes, kind, *rows, *columns]
        jobs.append(GridJob(views, out.width, out.height, fields))
    return list(grids("format_planes", jobs))


def concat_grids(
    locate: Locate, batches: Sequence[TensorBatch], out: TensorBatch
) -> list[Grid] | None:
    size, targets = out.array.dtype.itemsize, _rows(locate, out)
    parts: list[tuple[list[View], int, int]] = []
    start = 0
    for batch in batches:
        channels = range(start, start + batch.channels)
        is_alike = _without_lanes(batch) == _without_lanes(out) and _lanes(batch) >= len(channels)
        if not is_alike or batch.quant != (out.quant and out.quant.select(channels)):
            return None
        parts.append((_rows(locate, batch), start, batch.channels))
        start += batch.channels
    if padding := _lanes(out) - start:
        parts.append(([View(None)] * len(out), start, padding))
    views = [view for sources, _, _ in parts for view in sources]
    if size not in (1, 2, 4, 8) or any(np.mod([view[1:] for view in views + targets], size).flat):
        return None
    jobs = [
        GridJob((source, _from_channel(target, first)), out.width, out.height, (count, size))
        for sources, first, count in parts
        for source, target in zip(sources, targets, strict=True)
    ]
    return list(grids("concat_channels", jobs))


def _pictures(frames: FrameBatch | Sequence[Frame]) -> list[Picture]:
    """Return the planes as they are stored. A frame's `y` and `uv` would be made on the host."""
    if not isinstance(frames, FrameBatch):
        return [Picture(f._planes, f._format, f.color_matrix, f.color_range) for f in frames]
    stacks = frames._stacks
    if any(plane.shape[0] != stack.count for stack in stacks for plane in stack.planes):
        return []
    rows = [(tuple(p[n] for p in s.planes), s.format) for s in stacks for n in range(s.count)]
    tags = zip(frames.color_matrices, frames.color_ranges, strict=True)
    return [Picture(*row, *own) for row, own in zip(rows, tags, strict=False)]


def _are_planes(planes: Sequence[AnyPlane], own: PixelFormat, height: int, width: int) -> bool:
    """Whether these are the planes of a picture of this format and size."""
    rows, columns = -(-height // own.pitch_y), -(-width // own.pitch_x)
    chroma = [(rows, 2 * columns)] if len(planes) == 2 else [(rows, columns)] * 2
    shapes = [(height, width), *([] if own.model == "gray" else chroma)]
    return [(plane.shape, plane.dtype) for plane in planes] == [(s, own.dtype) for s in shapes]


@functools.lru_cache(maxsize=64)
def _general_colours(
    spec: FormatSpec, matrix: ColorMatrix, color_range: ColorRange, own: PixelFormat
) -> ColourTable:
    """Return the host's colour table, with the column `centre` even for 8-bit YUV."""
    table = colour_table(spec, matrix, color_range, own)
    centre = np.full(len(table), own.black(color_range)[1], np.float32)
    return np.column_stack([table[:, :COLUMNS], centre])


def _lanes(batch: TensorBatch) -> int:
    return batch.shape[batch.layout.index("c")]


def _without_lanes(batch: TensorBatch) -> tuple[object, ...]:
    """Return all that the inputs and the output of a concat must have in common."""
    return batch.layout, batch.array.dtype, len(batch.array), batch.height, batch.width


def _axis(taps: Taps, lead: int) -> tuple[int | NDArray[Any], ...]:
    """Return the structure `axis`."""
    return taps.starts, taps.weights, taps.weights.shape[1], taps.taps, taps.first, lead, taps.count


def _components(locate: Locate, planes: Sequence[AnyPlane], count: int) -> list[View]:
    """Return views of `count` components, which have a plane each or alternate along one's rows."""
    views = []
    for plane in planes:
        (buffer, offset), (y_step, x_step) = locate(plane), plane.strides
        lanes = count // len(planes)
        views += [View(buffer, offset + n * x_step, lanes * x_step, y_step) for n in range(lanes)]
    return views


def _rows(locate: Locate, batch: TensorBatch) -> list[View]:
    """Return a view of each tensor, with the channels along z."""
    buffer, offset = locate(batch.array)
    step = dict(zip(batch.layout, batch.array.strides, strict=True))
    return [
        View(buffer, offset + n * step["n"], step["w"], step["h"], step["c"])
        for n in range(len(batch))
    ]


def _from_channel(tensor: View, channel: int) -> View:
    return tensor._replace(offset=tensor.offset + channel * tensor.z_step)
