"""How a profile wants arrays laid out in its memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamkit.device._device_array import DeviceArray
from streamkit.device._profile import Profile
from streamkit.tensor import align_up


def stored_shape(profile: Profile, shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Return the shape to store an array in, with any padding."""
    if not _is_plane(len(shape), dtype):
        return tuple(shape)
    rows, row = profile.height_alignment, profile.row_alignment
    return (*shape[:-2], align_up(shape[-2], rows), align_up(shape[-1], row))


def check_alignment(action: str, array: DeviceArray, channels_too: bool) -> None:
    """Fail if a kernel on the array's device could not take it."""
    view, allocation = array.shadow, array.allocation
    profile = allocation.backend.profile
    rows = profile.row_alignment
    if _is_plane(view.ndim, view.dtype) and view.shape[-2] > 1 and view.strides[-2] % rows:
        rule = f"rows {view.strides[-2]} bytes apart, not a multiple of {rows}"
        raise allocation.misaligned(action, rule, "Allocate it with Device.empty, which pads rows")
    if channels_too and view.ndim == 4 and view.size:
        padded = profile.aligned_channels(view.shape[3])
        if padded != view.shape[3]:
            rule = f"{view.shape[3]} channels on its last axis, which must be padded to {padded}"
            fix = "Pad the channels where the tensor is made, or launch with reformats=True"
            raise allocation.misaligned(action, rule, fix)


def _is_plane(ndim: int, dtype: np.dtype[Any]) -> bool:
    return ndim in (2, 3) and dtype == np.uint8
