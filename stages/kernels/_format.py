"""Converts a luma plane and an interleaved chroma plane to normalised tensors."""

import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages.kernels._checks import (
    BYTES,
    AnyPlane,
    address,
    check_dense,
    check_plane,
    chroma_shape,
    describe,
    type_of,
)
from stages.kernels._library import repeated
from stages.kernels._table import native
from streamkit import InputError

ColourTable = NDArray[np.float32]
COLUMNS = 10
GENERAL_COLUMNS = 11
_TYPES = {"float32": 0, "float16": 1, "uint8": 2, "int8": 2, "uint16": 3, "int16": 3}
_TYPE_CODES = {np.dtype(name): code for name, code in _TYPES.items()}
_Y, _UV, _TARGET = 0, 2, 5  # The places of these addresses in the C structure `job`.


class FormatJob(NamedTuple):
    """A batch of frames, and the array that receives their tensors.

    Each frame's `colours` has a float32 row for each channel. A row is the C structure `colour`,
    and its columns are applied in this order:

    black, y, u, v: clamp((Y - black) * y + ((U - 128) * u + (V - 128) * v), 0, 255)
    scale, bias: times scale, plus bias
    step, zero, low, high: unless step is 0, round(clamp(that / step, low, high)) + zero

    The kernels take black and y from the first row, since all channels share them.

    Those `COLUMNS` serve 8-bit YUV. A table of `GENERAL_COLUMNS` also serves uint16 planes and RGB.
    Its last column is `centre`, which replaces 128, and each of its channels has its own y. Black
    and centre come from the first row. For example:

    10-bit limited YUV: black 64, centre 512, and a quarter of the 8-bit y, u and v
    G, B and R planes as Y, U and V: black 0, centre 0, and 255 / (2**depth - 1) as the one gain
        of y, u and v that is the channel's own

    Levels are in 0..255 at any depth, and keep their fractions. An integer target that is not
    quantised gets them rounded, so a scale of 257 fills uint16, and gives 16-bit samples exactly.
    The frames of a job may differ in their planes' type and their tables' width.

    The target has `above` and `below` more rows than the frames, and those become black. It is
    dense, except that the channels of a single planar frame may lie any distance apart.
    """

    y: Iterable[AnyPlane]
    uv: Iterable[AnyPlane]
    colours: Sequence[ColourTable]
    target: NDArray[Any]
    full_chroma: bool = False
    above: int = 0
    below: int = 0


def format_planes(job: FormatJob, *, planar: bool) -> None:
    """Fill the target, NCHW if `planar` and else NHWC. Lanes beyond the channels become zero."""
    rows = _checked_fields(job, planar)
    if (kernel := native("format")) is not None:
        kernel(rows)
        return
    for y, uv, colours, target in zip(*job[:4], strict=True):
        planes = target if planar else target.transpose(2, 0, 1)
        planes[len(colours) :] = 0
        is_general = colours.shape[1] == GENERAL_COLUMNS
        chroma = uv.astype(np.float32) - (colours[0, -1] if is_general else np.float32(128))
        for plane, colour in zip(planes, colours, strict=False):
            black, (ku, kv) = colours[0, 0], colour[2:4]
            ky = colour[1] if is_general else colours[0, 1]
            shared = chroma[:, 0::2] * ku + chroma[:, 1::2] * kv
            if not job.full_chroma:
                shared = shared.repeat(2, 0).repeat(2, 1)[: y.shape[0], : y.shape[1]]
            value = (y.astype(np.float32) - black) * ky + shared
            value = np.pad(value, ((job.above, job.below), (0, 0)))
            with np.errstate(over="ignore"):
                value = stored_value(value.clip(0, 255), colour)
                plane[...] = value if target.dtype.kind == "f" else np.rint(value)


class PreparedFormat:
    """A checked call for one frame, which can be repeated on other memory with no checks."""

    def __init__(self, job: FormatJob, *, planar: bool) -> None:
        (fields,) = _checked_fields(job, planar)
        self._colours = job.colours  # The fields point into this.
        self._fields = array.array("q", fields)

    def table(
        self, y: Sequence[int], uv: Sequence[int], targets: Sequence[int]
    ) -> "array.array[int]":
        """Return the kernel's structures for the frames and the rows at these addresses.

        The caller must see that each has the shape, strides and dtype of the job's, and that they
        and this object stay alive until the kernel has run.
        """
        return repeated(self._fields, len(targets), ((_Y, y), (_UV, uv), (_TARGET, targets)))


def stored_value(level: Any, colour: NDArray[np.float32]) -> Any:
    """Return what one channel stores for float32 levels in 0..255."""
    scale, bias, step, zero, low, high = colour[4:COLUMNS]
    value = level * scale + bias
    return np.rint(np.clip(value / step, low, high)) + zero if step else value


def _checked_fields(job: FormatJob, planar: bool) -> list[tuple[int, ...]]:
    target = job.target
    is_spread = planar and target.ndim == 4 and _has_separate_planes(target)
    check_dense("the target", target[0, 0] if is_spread else target, output=True)
    if target.ndim != 4 or target.dtype not in _TYPE_CODES or len(target) != len(job.colours):
        raise InputError(
            f"the target must be 4-D, with a row for each frame, of {', '.join(_TYPES)}: "
            f"{describe(target)}"
        )
    _, lanes, height, width = target.shape if planar else target.transpose(0, 3, 1, 2).shape
    plane_stride = target.strides[1] if is_spread else height * width * target.itemsize
    if min(job.above, job.below) < 0 or (height := height - job.above - job.below) < 1:
        raise InputError(f"{job.above} and {job.below} black rows do not fit {describe(target)}")
    size, chroma = (height, width), chroma_shape(height, width, job.full_chroma)
    kind = lanes, planar, _TYPE_CODES[target.dtype], job.full_chroma
    black_rows = job.above, job.below
    at, step = address(target), target.nbytes // len(target)
    rows: list[tuple[int, ...]] = []
    checked, table = None, 0
    for y, uv, colours in zip(job.y, job.uv, job.colours, strict=True):
        if colours is not checked:
            check_dense("the colour table", colours)
            if (
                colours.dtype != np.float32
                or colours.shape[1:] not in ((COLUMNS,), (GENERAL_COLUMNS,))
                or len(colours) > lanes
            ):
                raise InputError(
                    f"a colour table of {describe(colours)} does not fit {lanes} lanes"
                )
            checked, table = colours, address(colours)
        channels, columns = colours.shape
        dtype = BYTES if columns == COLUMNS else type_of(y)
        check_plane("the Y plane", y, size, dtype=dtype)
        check_plane("the UV plane", uv, chroma, dtype=dtype)
        planes = address(y), y.strides[0], address(uv), uv.strides[0]
        sizes = width, height, channels
        rows.append(
            (*planes, table, at, *sizes, *kind, plane_stride, *black_rows, columns, y.itemsize)
        )
        at += step
    return rows


def _has_separate_planes(target: NDArray[Any]) -> bool:
    """Whether `target` is one planar frame whose channels are aligned, and do not overlap."""
    if len(target) != 1 or not target.size:
        return False
    return bool(target.flags.aligned and target.strides[1] >= target[0, 0].nbytes)


def interleave_chroma(u: AnyPlane, v: AnyPlane, uv: AnyPlane) -> None:
    """Fill the dense plane `uv` with U, V, U, V. All three are uint8, or all are uint16."""
    # numpy has vector loops for whole pairs, but none for writing every second sample.
    pairs = uv.view("<u2" if uv.itemsize == 1 else "<u4")
    pairs[...] = v
    pairs <<= 8 * uv.itemsize
    pairs |= u
