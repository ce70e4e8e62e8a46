"""Single pictures to RGB and back, for drawing on them."""

import numpy as np

from stages.items._color import ColorMatrix, ColorRange, conversion
from stages.kernels._checks import Plane
from stages.kernels._format import COLUMNS, FormatJob, format_planes


def to_rgb(y: Plane, uv: Plane, matrix: ColorMatrix, color_range: ColorRange) -> Plane:
    colours = np.zeros((3, COLUMNS), np.float32)
    colours[:, :4], colours[:, 4] = conversion("rgb", matrix, color_range), 1
    rgb = np.empty((*y.shape, 3), np.uint8)
    format_planes(FormatJob([y], [uv], [colours], rgb[None]), planar=False)
    return rgb


def from_rgb(rgb: Plane, matrix: ColorMatrix, color_range: ColorRange) -> tuple[Plane, Plane]:
    table = np.array(conversion("rgb", matrix, color_range))
    inverse = np.linalg.inv(table[:, 1:]).astype(np.float32)
    values = np.pad(rgb, [(0, len(rgb) % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge").astype(
        np.float32
    )
    blocks = (values[::2, ::2] + values[::2, 1::2] + values[1::2, ::2] + values[1::2, 1::2]) / 4
    # einsum is used because a matrix product would start the threads of a BLAS library.
    y = np.einsum("hwc,c", values[: len(rgb), : rgb.shape[1]], inverse[0]) + table[0, 0]
    uv = np.einsum("hwc,kc->hwk", blocks, inverse[1:]).reshape(len(blocks), -1) + 128
    return np.rint(y).clip(0, 255).astype(np.uint8), np.rint(uv).clip(0, 255).astype(np.uint8)
