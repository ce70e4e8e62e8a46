"""Turns whatever a model returns into arrays by name."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages._errors import ModelError
from stages.items._any_array import describe_array, is_array

Outputs = dict[str, NDArray[Any]]


def named_outputs(value: Any, frames: int) -> Outputs:
    """Name the arrays that a model returned for a batch of `frames`."""
    if isinstance(value, tuple) and not hasattr(value, "_asdict"):
        value = {f"output_{key}": member for key, member in _members(value).items()}
    elif not isinstance(value, tuple | Mapping):
        value = {"output": value}
    outputs: Outputs = {}
    for key, member in _members(value).items():
        for name, array in _arrays(str(key), member, frames):
            if outputs.setdefault(name, array) is not array:
                raise ModelError(f"two of the model's outputs would both be named {name!r}")
    return outputs


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))


def _arrays(name: str, value: Any, frames: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each member of a tuple or a dict, such as each layer's states, is an output of its own."""
    if value is None:
        return
    if not isinstance(value, tuple | Mapping):
        yield name, _array(value)
        return
    if not (isinstance(value, tuple) and _looks_like_rows(value, frames)):
        for key, member in _members(value).items():
            yield from _arrays(f"{name}_{key}", member, frames)
        return
    if not all(map(np.isscalar, value)):
        raise ModelError(
            f"Infer: the tuple {name!r} may hold an entry for each frame, or several outputs; "
            "return a list for the first, or a dict for the second"
        )
    yield name, np.asarray(value)


def _looks_like_rows(value: tuple[Any, ...], frames: int) -> bool:
    """Whether a tuple has an entry for each frame, and its members do not."""
    if len(value) != frames:
        return False
    if any(isinstance(member, Mapping) for member in value):
        return True
    arrays = (array for member in value for _, array in _arrays("", member, frames))
    shapes = {array.shape for array in arrays}
    return len(shapes) == 1 and shapes.pop()[:1] != (frames,)


def _array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # numpy has no bfloat16 and no float8. Each of their values is also a float32.
        if str(value.dtype).startswith(("torch.bfloat", "torch.float8")):
            value = value.float()
    elif is_array(value) and not isinstance(value, np.ndarray) and hasattr(value, "get"):
        value = _fetched(value)
    elif isinstance(value, list) and not all(isinstance(row, int | float | str) for row in value):
        rows = np.empty(len(value), object)  # such as a different number of boxes for each frame
        for n, row in enumerate(value):
            rows[n] = row
        return rows
    return np.asarray(value)


def _fetched(array: Any) -> Any:
    """Copy a device's array to the host, by the method that pyopencl and CuPy share."""
    try:
        return array.get()
    except AssertionError as error:  # This is how pyopencl refuses an array with gaps.
        raise ModelError(
            f"cannot copy the model's {describe_array(array)} to the host: {error}"
        ) from error
