"""Takes what users give as pictures and sound: frames, arrays and tensors, one or many."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stages.items._any_array import describe_array
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._info import FrameInfo
from stages.items._tensor_batch import TensorBatch
from stages.media.codec._resampler import Samples
from stages.media.write._encoding import Encoding
from stages.media.write._video_encoder import Still
from streamkit import InputError

Layout = Literal["nhwc", "nchw"]

# A resize or a model may overshoot by this much. Floats further out are on another scale.
_OVERSHOOT = 0.25
_MOST_CHANNELS = 8
# Full scale is 1. Mixes exceed that, but floats this large are integers that were never scaled.
_LOUDEST = 16


def stills_of(encoding: Encoding, given: Any, layout: Layout | None = None) -> Iterator[Still]:
    owner = encoding.owner
    if isinstance(given, Frame):
        yield Still.of_frame(given)
    elif isinstance(given, TensorBatch):
        if given.quant is not None:
            raise InputError(f"{owner} takes no quantised tensors; put Dequantize before it")
        pictures = np.asarray(given).transpose([given.layout.index(axis) for axis in "nhwc"])
        for picture, info in zip(pictures[..., : given.channels], given.infos, strict=True):
            yield _still(encoding, picture, info)
    elif hasattr(given, "__array__") or hasattr(given, "__array_interface__"):
        if isinstance(given, FrameBatch):
            yield from map(Still.of_frame, given)
            return
        for picture in _as_nhwc(owner, _to_numpy(given), layout):
            yield _still(encoding, picture, None)
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes):
        for each in given:
            yield from stills_of(encoding, each, layout)
    else:
        raise InputError(f"{owner} takes frames, arrays or tensors, not {type(given).__name__}")


def samples_of(owner: str, given: Any) -> Samples:
    """Return float32 of shape (channels, samples)."""
    array = np.atleast_2d(_to_numpy(given))
    if array.ndim != 2 or not 0 < len(array) <= _MOST_CHANNELS:
        raise InputError(
            f"{owner}: sound must be (channels, samples) with up to {_MOST_CHANNELS} channels, or "
            f"(samples,), not {describe_array(array)}; transpose (samples, channels)"
        )
    if array.dtype == np.int16:
        return np.multiply(array, 1 / 32768, dtype=np.float32)
    if array.dtype.kind != "f" or (array.size and not abs(array).max() <= _LOUDEST):
        raise InputError(f"{owner}: sound must be floats from -1 to 1, or int16")
    return array.astype(np.float32, copy=False)


def _to_numpy(given: Any) -> NDArray[Any]:
    if hasattr(given, "detach"):  # A torch tensor may be on a GPU, or of a type that numpy lacks.
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() else given
    return np.asarray(given)


def _as_nhwc(owner: str, array: NDArray[Any], layout: Layout | None) -> NDArray[Any]:
    if array.ndim == 2:
        return array[None, :, :, None]
    if array.ndim in (3, 4):
        many = array[None] if array.ndim == 3 else array
        if many.shape[3] in (1, 3) and layout != "nchw":
            return many
        if many.shape[1] in (1, 3) and layout != "nhwc":
            return many.transpose(0, 2, 3, 1)
    shapes = {"nhwc": "(H, W, C)", "nchw": "(C, H, W)", None: "(H, W, C) or (C, H, W)"}[layout]
    raise InputError(
        f"{owner}: a picture must be (H, W), or {shapes} with 3 channels of RGB or 1 of gray, and "
        f"several may be stacked in front; not {describe_array(array)}"
    )


def _still(encoding: Encoding, picture: NDArray[Any], info: FrameInfo | None) -> Still:
    """`picture` is (H, W, C)."""
    kind = picture.dtype.kind
    is_known = kind == "f" or (kind == "u" and picture.itemsize <= 2)
    if not (is_known and picture.size and picture.shape[2] in (1, 3)):
        raise InputError(
            f"{encoding.owner}: a picture must be RGB or gray, in uint8, uint16 or floats, "
            f"not {describe_array(picture)}"
        )
    if kind == "u":
        return Still.of_array(picture.astype(picture.dtype.newbyteorder("="), copy=False), info)
    low, high = picture.min(), picture.max()
    if not (low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):
        raise InputError(
            f"{encoding.owner}: floats must be from 0 to 1, and these are from {low:g} to "
            f"{high:g}; scale them, or undo any mean and std"
        )
    is_deep = (encoding.pixel_format or "").endswith(("le", "be")) or (
        info is not None and info.hdr
    )
    dtype, top = (np.uint16, 65535) if is_deep else (np.uint8, 255)
    levels = np.multiply(picture, top, dtype=np.float32)
    levels += 0.5
    return Still.of_array(levels.clip(0, top, out=levels).astype(dtype), info)
