"""Turns the launches of `Resize`, `Format` and `Concat` into jobs for `kernels.cl`.

Nothing here depends on a driver, so a CUDA back end can use it too. Each `..._grids` function takes
the arguments of the stage's host kernel, with arrays that are in device memory and can be sliced.
It returns None for what the device's kernel does not cover. That includes arrays of a wrong shape,
which would be read out of bounds here, and for which the host's kernel has the errors.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.items._color import BLACK
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._tensor_batch import TensorBatch
from stages.kernels._checks import Plane, chroma_shape
from stages.kernels._taps import Taps
from stages.opencl._grid import Grid, Job, View, grids
from stages.resize._operator import resize_batch
from stages.tensors._concat import concat_batches
from stages.tensors._format import format_batch
from stages.transform._formatting import colour_table
from stages.transform._geometry import lines_beside_picture
from stages.transform._resizing import frame_jobs
from stages.transform._specs import FormatSpec, ResizeSpec
from streamkit import Launch

# Gives the buffer that an array is in, and the offset in bytes of its first element.
Locate = Callable[[NDArray[Any]], tuple[Hashable, int]]

KERNEL_NAMES = "Resize", "Format", "Concat"

_NEUTRAL_CHROMA = 128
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
    locate: Locate, spec: ResizeSpec, frames: Sequence[Frame], y: Plane, uv: Plane
) -> list[Grid] | None:
    jobs = []
    for frame, luma, chroma in zip(frames, y, uv, strict=True):
        if not _is_nv12(frame):
            return None
        parts = zip(frame_jobs(spec, frame, luma, chroma), (luma, chroma), strict=True)
        for part, plane in parts:
            lanes = 1 + part.pairs
            fill = _NEUTRAL_CHROMA if part.pairs else BLACK[frame.color_range]
            top, left = divmod(locate(part.target)[1] - locate(plane)[1], plane.strides[0])
            fields = fill, *_axis(part.x, left // lanes), *_axis(part.y, top)
            sources = [
                view
                for source in part.sources
                for view in _components(locate, source, lanes // len(part.sources))
            ]
            jobs += [
                Job(views, plane.shape[1] // lanes, plane.shape[0], fields)
                for views in zip(sources, _components(locate, plane, lanes), strict=True)
            ]
    return list(grids("resize_planes", jobs))


def format_grids(
    locate: Locate, spec: FormatSpec, frames: FrameBatch | Sequence[Frame], out: TensorBatch
) -> list[Grid] | None:
    if isinstance(frames, FrameBatch):
        if not frames.y.shape[0] == frames.uv.shape[0] == len(frames):
            return None
        is_full = frames.subsampling == "4:4:4"
        tags = zip(frames.color_matrices, frames.color_ranges, strict=True)
        pictures = list(zip(frames.y, frames.uv, tags, strict=True))
    elif not all(map(_is_nv12, frames)):
        return None
    else:
        is_full = False
        pictures = [(f.y, f.uv, (f.color_matrix, f.color_range)) for f in frames]
    lanes, kind = _lanes(out), _TYPES[out.array.dtype.name]
    jobs = []
    for (y, uv, tag), info, target in zip(pictures, out.infos, _rows(locate, out), strict=True):
        if not _are_planes(y, uv, out.height, out.width, is_full):
            return None
        (luma,), (u, v) = _components(locate, y, 1), _components(locate, uv, 2)
        lines = [] if is_full else lines_beside_picture(info)
        rows, columns = ([*(n for on, n in lines if on == axis), -1, -1][:2] for axis in (0, 1))
        colours = colour_table(spec, *tag)
        fields: list[Any] = [int(not is_full), colours, len(colours), lanes, kind, *rows, *columns]
        views = luma, u._replace(z_step=v.offset - u.offset), target
        jobs.append(Job(views, out.width, out.height, fields))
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
        Job((source, _from_channel(target, first)), out.width, out.height, (count, size))
        for sources, first, count in parts
        for source, target in zip(sources, targets, strict=True)
    ]
    return list(grids("concat_channels", jobs))


def _is_nv12(frame: Frame) -> bool:
    return _are_planes(frame.y, frame.uv, frame.height, frame.width, False)


def _are_planes(y: Plane, uv: Plane, height: int, width: int, is_full: bool) -> bool:
    shapes = (height, width), chroma_shape(height, width, is_full)
    return (y.shape, uv.shape) == shapes and y.dtype == uv.dtype == np.uint8


def _lanes(batch: TensorBatch) -> int:
    return batch.shape[batch.layout.index("c")]


def _without_lanes(batch: TensorBatch) -> tuple[object, ...]:
    """Return all that the inputs and the output of a concat must have in common."""
    return batch.layout, batch.array.dtype, len(batch.array), batch.height, batch.width


def _axis(taps: Taps, lead: int) -> tuple[int | NDArray[Any], ...]:
    """Return the structure `axis`."""
    return taps.starts, taps.weights, taps.weights.shape[1], taps.taps, taps.first, lead, taps.count


def _components(locate: Locate, plane: Plane, count: int) -> list[View]:
    """Return a view of each of the `count` components that alternate along a plane's rows."""
    (buffer, offset), (y_step, x_step) = locate(plane), plane.strides
    return [View(buffer, offset + n * x_step, count * x_step, y_step) for n in range(count)]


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
