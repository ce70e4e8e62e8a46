"""Descriptions of a resize and a format conversion. They can be hashed, compared and pickled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stages._arguments import (
    MAX_SIDE,
    Align,
    aligned,
    alignment,
    integer,
    is_number,
    one_of,
    quantisation,
)
from stages.items._frame_batch import Subsampling
from stages.items._info import FrameInfo
from stages.items._tensor_batch import Layout, TensorBatch
from stages.kernels._checks import chroma_shape
from stages.kernels._taps import Interpolation
from streamkit import ArgumentError, UsageError
from streamkit.tensor import Quant

Fit = Literal["stretch", "letterbox", "crop"]
Color = Literal["rgb", "bgr", "gray"]


@dataclass(frozen=True, slots=True)
class ResizeSpec:
    """The arguments of `Resize` that decide the pixels."""

    width: int
    height: int
    fit: Fit = "stretch"
    crop_fraction: float = 1.0
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    full_chroma: bool = False

    @classmethod
    def checked(
        cls,
        owner: str,
        width: int,
        height: int,
        *,
        fit: Fit = "stretch",
        crop_fraction: float = 1.0,
        interpolation: Interpolation,
        antialias: bool,
        full_chroma: bool = False,
    ) -> "ResizeSpec":
        """Make a spec from a user's arguments, or raise an `ArgumentError` that names `owner`."""
        if not (is_number(crop_fraction) and 0.01 <= crop_fraction <= 1):
            raise ArgumentError(
                f"{owner}: crop_fraction must be from 0.01 to 1, not {crop_fraction!r}"
            )
        if fit == "letterbox" and crop_fraction != 1:
            raise ArgumentError(f"{owner}: crop_fraction does not go with fit='letterbox'")
        return cls(
            integer(owner, "width", width, most=MAX_SIDE),
            integer(owner, "height", height, most=MAX_SIDE),
            one_of(owner, "fit", fit, ("stretch", "letterbox", "crop")),
            float(crop_fraction),
            one_of(owner, "interpolation", interpolation, ("bilinear", "bicubic")),
            one_of(owner, "antialias", antialias, (True, False)),
            one_of(owner, "full_chroma", full_chroma, (True, False)),
        )

    @property
    def subsampling(self) -> Subsampling:
        return "4:4:4" if self.full_chroma else "4:2:0"

    @property
    def luma_shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def chroma_shape(self) -> tuple[int, int]:
        return chroma_shape(self.height, self.width, self.full_chroma)

    @property
    def frame_bytes(self) -> int:
        """The size of one resized frame."""
        return self.width * self.height + math.prod(self.chroma_shape)


@dataclass(frozen=True, slots=True, kw_only=True)
class FormatSpec:
    """The arguments of `Format` that decide the values. `mean` and `std` go by channel."""

    color: Color = "rgb"
    layout: Layout = "nhwc"
    dtype: str = "float32"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    align: Align = 1
    quant: Quant | None = None

    @classmethod
    def checked(
        cls,
        owner: str,
        *,
        color: Color,
        layout: Layout,
        dtype: str,
        mean: float | Sequence[float] | None,
        std: float | Sequence[float] | None,
        align: Align,
        quant: Quant | None,
    ) -> "FormatSpec":
        """Make a spec from a user's arguments, or raise an `ArgumentError` that names `owner`."""
        channels = 1 if one_of(owner, "color", color, ("rgb", "bgr", "gray")) == "gray" else 3
        spec = cls(
            color=color,
            layout=one_of(owner, "layout", layout, ("nhwc", "nchw")),
            dtype=str(one_of(owner, "dtype", dtype, ("float32", "float16", "uint8"))),
            mean=_per_channel(owner, "mean", mean, channels),
            std=_per_channel(owner, "std", std, channels),
            align=alignment(owner, align),
            quant=None if quant is None else quantisation(owner, quant),
        )
        if quant is not None and spec.dtype != "float32":
            raise ArgumentError(f"{owner}: quant decides the type, so it cannot go with {dtype!r}")
        if spec.normalises and spec.dtype == "uint8":
            raise ArgumentError(f"{owner}: mean and std need a float dtype, not 'uint8'")
        if spec.std is not None and min(spec.std) <= 0:
            raise ArgumentError(f"{owner}: std must be above 0, not {std!r}")
        return spec

    @property
    def channels(self) -> int:
        """The channels that hold data in a frame's tensor."""
        return 1 if self.color == "gray" else 3

    @property
    def normalises(self) -> bool:
        return self.mean is not None or self.std is not None

    @property
    def mean_and_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Both, with 0 and 1 standing in for those that were not given."""
        return self.mean or (0.0,) * self.channels, self.std or (1.0,) * self.channels

    @property
    def storage(self) -> np.dtype[Any]:
        """The type of the array, which a quantisation decides if there is one."""
        return np.dtype(self.dtype) if self.quant is None else self.quant.storage

    def row_shape(self, width: int, height: int) -> tuple[int, int, int]:
        """Return the shape of the tensor for one picture of this size, with channel padding."""
        lanes = aligned(self.channels, self.align)
        return (lanes, height, width) if self.layout == "nchw" else (height, width, lanes)

    def row_bytes(self, width: int, height: int) -> int:
        return math.prod(self.row_shape(width, height)) * self.storage.itemsize


@dataclass(frozen=True, slots=True)
class Transform:
    """A resize and then a format conversion. Without a `format` it makes no tensors."""

    resize: ResizeSpec | None
    format: FormatSpec | None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the tensors."""
        return self.require_format().storage

    def row_shape(self, width: int, height: int) -> tuple[int, int, int]:
        """Return the shape of the tensor for one source frame of this size."""
        if self.resize is not None:
            width, height = self.resize.width, self.resize.height
        return self.require_format().row_shape(width, height)

    def batch(self, array: NDArray[Any], infos: Sequence[FrameInfo]) -> TensorBatch:
        """Wrap rendered rows, with the infos that `Renderer.render` returned for them."""
        spec = self.require_format()
        return TensorBatch(
            array, infos, layout=spec.layout, channels=spec.channels, quant=spec.quant
        )

    def require_format(self) -> FormatSpec:
        if self.format is None:
            raise UsageError("this transform has no format, so it makes no tensors")
        return self.format


def _per_channel(owner: str, name: str, given: Any, channels: int) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = list(given) if isinstance(given, Sequence | np.ndarray) else [given] * channels
    if len(values) != channels or not all(map(is_number, values)):
        raise ArgumentError(
            f"{owner}: {name} must be one finite number, or {channels} of them, not {given!r}"
        )
    return tuple(map(float, values))
