"""Converts NV12 to normalised tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages.kernels._checks import Plane, address, check_dense, check_plane, describe
from stages.kernels._table import native
from streamkit import InputError

_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(np.uint8): 2}


class FormatJob(NamedTuple):
    """One frame. `colours` has a float32 row (black, y, u, v, scale, bias) for each channel:

    clamp((Y - black) * y + ((U - 128) * u + (V - 128) * v), 0, 255) * scale + bias
    """

    y: Plane
    uv: Plane
    colours: NDArray[np.float32]
    target: NDArray[Any]


def format_frames(jobs: Sequence[FormatJob], *, planar: bool) -> None:
    """Fill each target, CHW if `planar` and else HWC. Lanes beyond the channels become zero."""
    rows = [_checked_fields(job, planar) for job in jobs]
    if (kernel := native("format")) is not None:
        kernel(rows)
        return
    for y, uv, colours, target in jobs:
        planes = target if planar else target.transpose(2, 0, 1)
        planes[len(colours) :] = 0
        chroma = uv.astype(np.float32) - np.float32(128)
        for plane, (black, ky, ku, kv, scale, bias) in zip(planes, colours, strict=False):
            shared = (chroma[:, 0::2] * ku + chroma[:, 1::2] * kv).repeat(2, 0).repeat(2, 1)
            value = (y.astype(np.float32) - black) * ky + shared[: y.shape[0], : y.shape[1]]
            value = value.clip(0, 255) * scale + bias
            with np.errstate(over="ignore"):
                plane[...] = np.rint(value) if target.dtype == np.uint8 else value


def _checked_fields(job: FormatJob, planar: bool) -> list[int]:
    y, uv, colours, target = job
    check_dense("the target", target, output=True)
    check_dense("the colour table", colours)
    if target.ndim != 3 or target.dtype not in _TYPES:
        raise InputError(f"the target must be 3-D float32, float16 or uint8: {describe(target)}")
    lanes, height, width = target.shape if planar else target.transpose(2, 0, 1).shape
    if colours.dtype != np.float32 or colours.shape[1:] != (6,) or len(colours) > lanes:
        raise InputError(f"a colour table of {describe(colours)} does not fit {lanes} lanes")
    check_plane("the Y plane", y, (height, width))
    check_plane("the UV plane", uv, ((height + 1) // 2, width + width % 2))
    planes = [address(y), y.strides[0], address(uv), uv.strides[0]]
    shape = [width, height, len(colours), lanes, planar, _TYPES[target.dtype]]
    return [*planes, address(colours), address(target), *shape]
