"""Lets a batch hold a back end's own array, such as pyopencl's or CuPy's, in place of numpy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.kernels._checks import describe


def is_array(value: object) -> bool:
    """Whether `value` has a shape and one of numpy's dtypes, as a back end's arrays must."""
    has_shape = hasattr(value, "shape") and hasattr(value, "ndim")
    return has_shape and isinstance(getattr(value, "dtype", None), np.dtype)


def describe_array(value: Any) -> str:
    if isinstance(value, np.ndarray) or not is_array(value):
        return describe(value)
    return f"{_type_name(value)} of {value.dtype} and shape {value.shape}"


def to_numpy(array: Any, dtype: Any, copy: bool | None) -> NDArray[Any]:
    """Do the work of a batch's `__array__`."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"the batch holds a {_type_name(array)}; copy that to the host first")
    if copy is False and dtype not in (None, array.dtype):
        raise ValueError(f"{array.dtype} cannot become {dtype} without a copy")
    return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))


def with_dlpack(array: Any) -> Any:
    """Return `array`, or raise the error that DLPack prescribes for what cannot be shared."""
    if not hasattr(array, "__dlpack__"):
        raise BufferError(f"a {_type_name(array)} has no DLPack; copy it to the host first")
    return array


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
