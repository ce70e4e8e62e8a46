"""Converts NV12 to normalised tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages.kernels._checks import Plane, address, check_dense, check_plane, chroma_shape, describe
from stages.kernels._table import native
from streamkit import InputError

COLUMNS = 10
_TYPES = {"float32": 0, "float16": 1, "uint8": 2, "int8": 2, "uint16": 3, "int16": 3}
_TYPE_CODES = {np.dtype(name): code for name, code in _TYPES.items()}


class FormatJob(NamedTuple):
    """A batch. Each frame's `colours` has a float32 row for each channel, the C structure `colour`:

    black, y, u, v: clamp((Y - black) * y + ((U - 128) * u + (V - 128) * v), 0, 255)
    scale, bias: times scale, plus bias
    step, zero, low, high: unless step is 0, round(clamp(that / step, low, high)) + zero

    The first channel's black and y serve all. `addresses` spares the checks on planes that the
    caller made itself: each is that of a dense Y of the target's size, with its UV right after.
    """

    y: Iterable[Plane]
    uv: Iterable[Plane]
    colours: Sequence[NDArray[np.float32]]
    target: NDArray[Any]
    full_chroma: bool = False
    addresses: Sequence[int] = ()


def format_frames(job: FormatJob, *, planar: bool) -> None:
    """Fill the target, NCHW if `planar` and else NHWC. Lanes beyond the channels become zero."""
    rows = _checked_fields(job, planar)
    if (kernel := native("format")) is not None:
        kernel(rows)
        return
    for y, uv, colours, target in zip(*job[:4], strict=True):
        planes = target if planar else target.transpose(2, 0, 1)
        planes[len(colours) :] = 0
        chroma = uv.astype(np.float32) - np.float32(128)
        for plane, colour in zip(planes, colours, strict=False):
            (black, ky), (ku, kv) = colours[0, :2], colour[2:4]
            shared = chroma[:, 0::2] * ku + chroma[:, 1::2] * kv
            if not job.full_chroma:
                shared = shared.repeat(2, 0).repeat(2, 1)[: y.shape[0], : y.shape[1]]
            value = (y.astype(np.float32) - black) * ky + shared
            with np.errstate(over="ignore"):
                value = finish(value.clip(0, 255), colour)
                plane[...] = value if target.dtype.kind == "f" else np.rint(value)


def finish(level: Any, colour: NDArray[np.float32]) -> Any:
    """Take float32 levels in 0..255 to what one channel stores."""
    scale, bias, step, zero, low, high = colour[4:]
    value = level * scale + bias
    return np.rint(np.clip(value / step, low, high)) + zero if step else value


def _checked_fields(job: FormatJob, planar: bool) -> list[tuple[int, ...]]:
    target = job.target
    check_dense("the target", target, output=True)
    if target.ndim != 4 or target.dtype not in _TYPE_CODES or len(target) != len(job.colours):
        raise InputError(
            f"the target must be 4-D, with a row for each frame, of {', '.join(_TYPES)}: "
            f"{describe(target)}"
        )
    _, lanes, height, width = target.shape if planar else target.transpose(0, 3, 1, 2).shape
    size, chroma = (height, width), chroma_shape(height, width, job.full_chroma)
    kind = lanes, planar, _TYPE_CODES[target.dtype], job.full_chroma
    at, step = address(target), target.nbytes // len(target)
    rows: list[tuple[int, ...]] = []
    checked, table = None, 0
    for n, (y, uv, colours) in enumerate(zip(job.y, job.uv, job.colours, strict=True)):
        if colours is not checked:
            check_dense("the colour table", colours)
            if (
                colours.dtype != np.float32
                or colours.shape[1:] != (COLUMNS,)
                or len(colours) > lanes
            ):
                raise InputError(
                    f"a colour table of {describe(colours)} does not fit {lanes} lanes"
                )
            checked, table = colours, address(colours)
        if job.addresses:
            planes = job.addresses[n], width, job.addresses[n] + height * width, chroma[1]
        else:
            check_plane("the Y plane", y, size)
            check_plane("the UV plane", uv, chroma)
            planes = address(y), y.strides[0], address(uv), uv.strides[0]
        rows.append((*planes, table, at, width, height, len(colours), *kind))
        at += step
    return rows
