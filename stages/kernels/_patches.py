"""Converts NV12 to a vision transformer's rows of normalised patches."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages.kernels._checks import Plane, address, check_dense, check_plane, chroma_shape, describe
from stages.kernels._format import COLUMNS, ColourTable, FormatJob, format_planes
from stages.kernels._table import native
from streamkit import InputError


class PatchJob(NamedTuple):
    """One picture, and the patches that it shares with its neighbours in time.

    Attributes:
        colours: As in `FormatJob`, for three channels that are not quantised.
        target: (patches, 3, frames, side, side). The patches go in square groups. The groups are in
            reading order, and so are the patches within each.
        frame: The place on the target's third axis to fill.
        merge: The patches to a side of a group.
    """

    y: Plane
    uv: Plane
    colours: ColourTable
    target: NDArray[np.float32]
    frame: int
    merge: int
    full_chroma: bool


def write_patches(job: PatchJob) -> None:
    """The values are those of `format_planes`, bit for bit."""
    fields = _checked_fields(job)
    if (kernel := native("patches")) is not None:
        kernel([fields])
        return
    (height, width), side, merge = job.y.shape, job.target.shape[-1], job.merge
    planes = np.empty((1, 3, height, width), np.float32)
    format_planes(FormatJob([job.y], [job.uv], [job.colours], planes, job.full_chroma), planar=True)
    cut = planes.reshape(3, -1, merge, side, width // (merge * side), merge, side)
    job.target[:, :, job.frame] = cut.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, side, side)


def _checked_fields(job: PatchJob) -> list[int]:
    y, uv, colours, target, frame, merge, full_chroma = job
    check_dense("the target", target, output=True)
    check_dense("the colour table", colours)
    if colours.dtype != np.float32 or colours.shape != (3, COLUMNS) or colours[:, 6].any():
        raise InputError(f"patches need three unquantised colours, not {describe(colours)}")
    if target.dtype != np.float32 or target.ndim != 5 or y.ndim != 2:
        raise InputError(f"patches need a 2-D plane and 5-D float32, not {describe(target)}")
    (height, width), (_, _, frames, _, side) = y.shape, target.shape
    check_plane("the Y plane", y, (height, width))
    check_plane("the UV plane", uv, chroma_shape(height, width, full_chroma))
    if (
        merge < 1
        or height % (merge * side)
        or width % (merge * side)
        or target.shape != (y.size // side**2, 3, frames, side, side)
        or not 0 <= frame < frames
    ):
        raise InputError(
            f"a picture of {width}x{height} in groups of {merge} does not fill frame {frame} of "
            f"{describe(target)}"
        )
    planes = address(y), y.strides[0], address(uv), uv.strides[0]
    tables = address(colours), address(target[0, 0, frame])
    return [*planes, *tables, width, height, side, merge, frames * side**2, full_chroma]
