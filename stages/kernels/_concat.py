"""Joins tensors along their channels."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from stages.kernels._checks import address, check_dense, describe
from stages.kernels._table import native
from streamkit import InputError


def concat_channels(
    sources: Sequence[tuple[NDArray[Any], int]], target: NDArray[Any], *, planar: bool
) -> None:
    """Pack the first `channels` of each (array, channels) into `target`, and zero the others."""
    axis = 1 if planar else 3
    check_dense("the target", target, output=True)
    used = sum(channels for _, channels in sources)
    if target.ndim != 4 or not 0 < used <= target.shape[axis]:
        raise InputError(f"{used} channels do not fit a target of {describe(target)}")
    for array, channels in sources:
        alike = array.ndim == 4 and all(
            array.shape[n] == target.shape[n] for n in range(4) if n != axis
        )
        if not alike or array.dtype != target.dtype or not 0 < channels <= array.shape[axis]:
            raise InputError(f"{channels} channels of {describe(array)} do not fit the target")

    # numpy copies whole planes as fast as memory allows, and takes any strides. So C is used only
    # for dense NHWC arrays.
    dense = not planar and all(array.flags.c_contiguous for array, _ in sources)
    if dense and (kernel := native("concat")) is not None:
        size, pixels = target.itemsize, target.size // target.shape[3]
        tensors = [(target, used), *sources]
        kernel(
            [(address(a), channels * size, a.shape[3] * size, pixels) for a, channels in tensors]
        )
        return
    lanes, start = target.swapaxes(0, axis), 0
    for array, channels in sources:
        lanes[start : start + channels] = array.swapaxes(0, axis)[:channels]
        start += channels
    lanes[start:] = 0
