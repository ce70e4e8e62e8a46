"""Carries out a `FormatSpec`: colour conversion, normalisation and quantisation."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.items._color import ColorMatrix, ColorRange
from stages.items._copying import frozen
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._info import FrameInfo
from stages.items._picture import Picture, level_table
from stages.items._pixel_format import YUV420, PixelFormat
from stages.items._resized_frame import ResizedFrame, ResizedLayout
from stages.kernels._checks import AnyPlane, Plane, address, describe
from stages.kernels._format import (
    ColourTable,
    FormatJob,
    PackedFormat,
    format_planes,
    stored_value,
)
from stages.kernels._table import native
from stages.transform._geometry import lines_beside_picture
from stages.transform._specs import FormatSpec
from streamkit import InputError

_FORMAT_OF = operator.attrgetter("_format")


def format_frames(
    spec: FormatSpec, frames: FrameBatch | Sequence[Frame], target: NDArray[Any]
) -> None:
    """Fill each row of `target` with the tensor of one frame."""
    infos: Sequence[FrameInfo]
    y: AnyPlane | Sequence[AnyPlane]
    uv: AnyPlane | Sequence[AnyPlane]
    planar = spec.layout == "nchw"
    if isinstance(frames, FrameBatch) and not frames._frames:
        infos, full_chroma = frames.infos, frames.subsampling == "4:4:4"
        tags = list(zip(frames.color_matrices, frames.color_ranges, strict=True))
        y, uv = frames.y, frames.uv
    else:
        singles = list(frames)
        if not all(map(YUV420.__eq__, map(_FORMAT_OF, singles))):
            for frame, row in zip(singles, target, strict=True):
                format_picture(spec, frame._picture(), row, lines_beside_picture(frame.info))
            return
        infos, full_chroma = [frame.info for frame in singles], False
        tags = [(frame.color_matrix, frame.color_range) for frame in singles]
        y, uv = tuple(frame.y for frame in singles), tuple(frame.uv for frame in singles)
    tables = {tag: colour_table(spec, *tag) for tag in set(tags)}
    colours = [tables[tag] for tag in tags]
    format_planes(FormatJob(y, uv, colours, target, full_chroma), planar=planar)
    if full_chroma:
        return
    previous, lines = None, []
    for n, info in enumerate(infos):
        if (position := (info.geometry, info.region, info.width, info.height)) != previous:
            previous, lines = position, lines_beside_picture(info)
        if lines:
            blacken_padding(lines, y[n], colours[n], target[n], planar=planar)


def format_picture(
    spec: FormatSpec, picture: Picture, row: NDArray[Any], lines: Sequence[tuple[int, int]] = ()
) -> None:
    """Fill `row` with the tensor of a picture in any format. See `blacken_padding` for `lines`."""
    y, uv, full_chroma = picture.for_kernels()
    colours = colour_table(spec, picture.matrix, picture.color_range, picture.format)
    planar = spec.layout == "nchw"
    format_planes(FormatJob([y], [uv], [colours], row[None], full_chroma), planar=planar)
    if not full_chroma:
        blacken_padding(lines, y, colours, row, planar=planar)


def format_resized(
    spec: FormatSpec, batches: Sequence[tuple[Sequence[ResizedFrame], NDArray[Any]]]
) -> None:
    """Fill the array of each batch with its frames' tensors, all in one call of the kernel."""
    kernel, planar, calls, layout = native("format"), spec.layout == "nchw", [], None
    for frames, target in batches:
        at, step = address(target), target.nbytes // len(frames)
        for n, frame in enumerate(frames):
            if frame.layout is not layout or not n:
                layout = frame.layout
                packed, shape = _packed_format(spec, layout)
                check_target(target, (len(frames), *shape), spec.storage, target.flags.carray)
            if kernel is None:
                format_planes(resized_job(spec, layout, frame.memory, target[n]), planar=planar)
            else:
                calls.append(packed.fields(frame.memory, at + n * step))
    if kernel is not None:
        kernel(calls)
    for frames, target in batches:
        for n, frame in enumerate(frames):
            if frame.layout.padding_lines:
                blacken_resized(spec, frame.layout, frame.memory, target[n])


def resized_job(
    spec: FormatSpec, layout: ResizedLayout, memory: Plane, row: NDArray[Any]
) -> FormatJob:
    """Return the job that formats the one resized frame in `memory`."""
    y, uv = layout.planes(memory)
    colours = colour_table(spec, layout.color_matrix, layout.color_range)
    above, below = layout.top, layout.height - layout.bottom
    return FormatJob([y], [uv], [colours], row[None], layout.full_chroma, above, below)


def blacken_resized(
    spec: FormatSpec, layout: ResizedLayout, memory: Plane, row: NDArray[Any]
) -> None:
    """Do `blacken_padding` for a resized frame, which stores only some of its rows."""
    y, _ = layout.planes(memory)
    lines = [(axis, line if axis else line - layout.top) for axis, line in layout.padding_lines]
    colours, planar = (
        colour_table(spec, layout.color_matrix, layout.color_range),
        spec.layout == "nchw",
    )
    stored = slice(layout.top, layout.bottom)
    blacken_padding(lines, y, colours, row[:, stored] if planar else row[stored], planar=planar)


def check_target(
    target: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any], is_usable: bool
) -> None:
    if target.shape != shape or target.dtype != dtype or not is_usable:
        raise InputError(
            f"the row must be a writable, contiguous {dtype} array of shape {shape}, "
            f"not {describe(target)}"
        )


@functools.lru_cache(maxsize=64)
def _packed_format(spec: FormatSpec, layout: ResizedLayout) -> tuple[PackedFormat, tuple[int, ...]]:
    """Check the call for such frames once, on memory that is never touched."""
    memory = np.empty(layout.nbytes, np.uint8)
    row = np.empty(spec.row_shape(layout.width, layout.height), spec.storage)
    job = resized_job(spec, layout, memory, row)
    return PackedFormat(job, memory, planar=spec.layout == "nchw"), row.shape


@functools.lru_cache(maxsize=64)
def colour_table(
    spec: FormatSpec, matrix: ColorMatrix, color_range: ColorRange, source: PixelFormat = YUV420
) -> ColourTable:
    """Return the kernel's coefficients, as `FormatJob` describes them."""
    # A level of this becomes 1 in the tensor, before any mean and std.
    one = {"uint8": 1, "uint16": 1 / 257}.get(spec.dtype, 255)
    table = level_table(spec.color, matrix, color_range, source)
    table[:, 4:6] = [
        (1 / (one * std), (0 - mean) / std) for mean, std in zip(*spec.mean_and_std, strict=True)
    ]
    if (quant := spec.quant) is not None:
        for column, values in enumerate((quant.scale, quant.zero_point, *quant.clamp_range), 6):
            table[:, column] = values
    return frozen(table)


def blacken_padding(
    lines: Sequence[tuple[int, int]],
    y: Plane,
    colours: ColourTable,
    row: NDArray[Any],
    *,
    planar: bool,
) -> None:
    """Remove the tint from letterbox padding that shares its chroma with the picture.

    `lines` are from `lines_beside_picture`. A line whose luma is not black is not padding.
    """
    for axis, line in lines:
        if line < y.shape[axis] and (y.take(line, axis) == colours[0, 0]).all():
            planes = row if planar else row.transpose(2, 0, 1)
            black = [[stored_value(np.float32(0), colour)] for colour in colours]
            planes.swapaxes(1, 1 + axis)[: len(black), line] = black
