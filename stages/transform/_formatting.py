"""Carries out a `FormatSpec`: colour conversion, normalisation and quantisation."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.items._color import ColorMatrix, ColorRange
from stages.items._copying import frozen
from stages.items._picture import Picture, level_table
from stages.items._pixel_format import YUV420, PixelFormat
from stages.kernels._checks import Plane
from stages.kernels._format import (
    ColourTable,
    FormatJob,
    format_planes,
    stored_value,
)
from stages.transform._specs import FormatSpec
from streamkit import ArgumentError

# A mean above this was meant for levels of 0 to 255.
_LARGEST_MEAN = 16


def format_picture(
    spec: FormatSpec, picture: Picture, row: NDArray[Any], lines: Sequence[tuple[int, int]] = ()
) -> None:
    """Fill `row` with the tensor of a picture in any format. See `untint_bars` for `lines`."""
    y, uv, full_chroma = picture.for_kernels()
    colours = colour_table(spec, picture.matrix, picture.color_range, picture.format)
    planar = spec.layout == "nchw"
    format_planes(FormatJob([y], [uv], [colours], row[None], full_chroma), planar=planar)
    if not full_chroma:
        untint_bars(lines, y, colours, row, planar=planar)


@functools.lru_cache(maxsize=64)
def colour_table(
    spec: FormatSpec, matrix: ColorMatrix, color_range: ColorRange, source: PixelFormat = YUV420
) -> ColourTable:
    """Return the kernel's coefficients, as `FormatJob` describes them."""
    if max(spec.mean_and_std[0]) > _LARGEST_MEAN:
        raise ArgumentError(
            f"Format: pixels are from 0 to 1 before mean and std, so a mean of "
            f"{max(spec.mean_and_std[0]):g} cannot be right; divide both by 255"
        )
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


def untint_bars(
    lines: Sequence[tuple[int, int]],
    y: Plane,
    colours: ColourTable,
    row: NDArray[Any],
    *,
    planar: bool,
) -> None:
    """Remove the tint from a line of a letterbox's bar that shares its chroma with the picture.

    `lines` are from `lines_beside_picture`. A line whose luma varies is no bar's.
    """
    for axis, line in lines:
        if line >= y.shape[axis] or np.ptp(luma := y.take(line, axis)):
            continue
        planes = (row if planar else row.transpose(2, 0, 1)).swapaxes(1, 1 + axis)
        outer = line + 1 if line % 2 else line - 1  # The bar's next line has chroma of its own.
        if 0 <= outer < y.shape[axis] and (y.take(outer, axis) == luma[0]).all():
            planes[:, line] = planes[:, outer]
        else:
            # It is an array, since numpy 1 would widen a scalar to float64.
            gray = np.clip((luma[:1].astype(np.float32) - colours[0, 0]) * colours[0, 1], 0, 255)
            planes[: len(colours), line] = [stored_value(gray, colour) for colour in colours]
