"""Descriptions of a resize and a format conversion. They can be hashed, compared and pickled."""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages._arguments import (
    MAX_SIDE,
    Align,
    Rgb,
    aligned,
    alignment,
    integer,
    is_number,
    one_of,
    quantisation,
    rgb_colour,
)
from stages.items._frame_batch import Subsampling
from stages.items._info import FrameInfo
from stages.items._tensor_batch import Layout, TensorBatch
from stages.kernels._checks import chroma_shape
from stages.kernels._taps import Filter, Interpolation
from stages.transform._cropping import RandomCrop, Rectangle
from stages.transform._sizing import Sizing
from streamkit import ArgumentError, UsageError
from streamkit.tensor import Quant

BLACK_RGB = 0, 0, 0
Fit = Literal["stretch", "letterbox", "crop"]
Color = Literal["rgb", "bgr", "gray"]


@dataclass(frozen=True, slots=True)
class ResizeSpec:
    """The arguments of `Resize` that decide the pixels.

    A spec with a `sizing` or a `crop` depends on the picture. Only what `for_picture` makes of it
    can be carried out.

    Attributes:
        sizing: The rule for a size that follows the picture. `width` and `height` are then 0.
        crop: Chooses the `window` for each size of picture.
        window: The part of the picture that is resized, as if the rest had been cut off.
        flip_x: Mirror the result from left to right. `flip_y` turns it upside down.
        scaled: The size that the picture gets before it is cropped, in place of a `fit`.
        repeats_chroma: Give the result that resizing FFmpeg's RGB would. It says whether that RGB
            repeats each chroma sample across, and down, or else interpolates them.
        antialias_chroma: If false, `antialias` is for the luma alone, which saves a third.
    """

    width: int
    height: int
    fit: Fit = "stretch"
    crop_fraction: float = 1.0
    interpolation: Filter = "bilinear"
    antialias: bool = True
    full_chroma: bool = False
    sizing: Sizing | None = None
    crop: RandomCrop | None = None
    window: Rectangle | None = None
    flip_x: bool = False
    flip_y: bool = False
    scaled: tuple[int, int] | None = None
    repeats_chroma: tuple[bool, bool] | None = None
    bar_color: Rgb = BLACK_RGB
    antialias_chroma: bool = True

    @classmethod
    def checked(
        cls,
        owner: str,
        width: int | None,
        height: int | None,
        *,
        shortest_edge: int | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        multiple: int | None = None,
        fit: Fit = "stretch",
        crop_fraction: float = 1.0,
        interpolation: Interpolation,
        antialias: bool,
        full_chroma: bool = False,
        bar_color: Sequence[int] = BLACK_RGB,
    ) -> "ResizeSpec":
        """Make a spec from a user's arguments, or raise an `ArgumentError` that names `owner`."""
        if not (is_number(crop_fraction) and 0.01 <= crop_fraction <= 1):
            raise ArgumentError(
                f"{owner}: crop_fraction must be from 0.01 to 1, not {crop_fraction!r}"
            )
        if fit == "letterbox" and crop_fraction != 1:
            raise ArgumentError(f"{owner}: crop_fraction does not go with fit='letterbox'")
        rule = shortest_edge, multiple, min_pixels, max_pixels
        if all(value is None for value in rule):
            if width is None or height is None or -1 in (width, height):
                raise ArgumentError(
                    f"{owner}: needs a width and a height, as in {owner}(320, 180), not {width!r} "
                    f"and {height!r}"
                    + "; to keep the shape, give shortest_edge="
                    * (owner == "Resize")
                )
            sizing = None
            width = integer(owner, "width", width, most=MAX_SIDE)
            height = integer(owner, "height", height, most=MAX_SIDE)
        elif width is None and height is None:
            sizing, width, height = Sizing.checked(owner, *rule), 0, 0
        else:
            raise ArgumentError(
                f"{owner}: give either a width and a height, or a size that follows the picture "
                "(shortest_edge, min_pixels, max_pixels, multiple), not both"
            )
        return cls(
            width,
            height,
            one_of(owner, "fit", fit, ("stretch", "letterbox", "crop")),
            float(crop_fraction),
            one_of(owner, "interpolation", interpolation, ("bilinear", "bicubic", "nearest")),
            one_of(owner, "antialias", antialias, (True, False)),
            one_of(owner, "full_chroma", full_chroma, (True, False)),
            sizing,
            bar_color=rgb_colour(owner, "bar_color", bar_color),
        )

    def for_picture(self, width: int, height: int, aspect: float = 1.0) -> "ResizeSpec":
        """Return the spec with the size and the window that this picture gets.

        A spec that does not depend on the picture returns itself.

        Args:
            aspect: The width of the picture's pixels over their height.

        Raises:
            InputError: A side of the target would be too long.
        """
        if self.sizing is None and self.crop is None:
            return self
        return _for_picture(self, width, height, aspect)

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


class ResizeOffer(NamedTuple):
    """What a `Resize` offers to the decoders before it. They may then emit resized `FrameRun`s."""

    spec: ResizeSpec
    batch_size: int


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
            dtype=str(one_of(owner, "dtype", dtype, ("float32", "float16", "uint8", "uint16"))),
            mean=_per_channel(owner, "mean", mean, channels),
            std=_per_channel(owner, "std", std, channels),
            align=alignment(owner, align),
            quant=None if quant is None else quantisation(owner, quant),
        )
        if quant is not None and spec.dtype != "float32":
            raise ArgumentError(f"{owner}: quant decides the type, so it cannot go with {dtype!r}")
        if spec.normalises and spec.dtype in ("uint8", "uint16"):
            raise ArgumentError(f"{owner}: mean and std need a float dtype, not {spec.dtype!r}")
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
class FlipSpec:
    """The arguments of `RandomFlip`."""

    probability: float
    is_vertical: bool


# A flip alone must change no value, and "nearest" keeps RGB and 4:4:4 as they are.
_OWN_SIZE = ResizeSpec(0, 0, interpolation="nearest", sizing=Sizing(square_pixels=False))


@dataclass(frozen=True, slots=True)
class RenderSpec:
    """A resize and then a format conversion. Without a `format` it makes no tensors.

    Attributes:
        flips: These have no effect until `drawn` has folded them into the resize.
    """

    resize: ResizeSpec | None
    format: FormatSpec | None
    flips: tuple[FlipSpec, ...] = ()

    @property
    def is_random(self) -> bool:
        return bool(self.flips) or (self.resize is not None and self.resize.crop is not None)

    def drawn(self, chance: random.Random) -> "RenderSpec":
        """Return the transform for one clip, with its crop and its flips decided."""
        resize = self.resize
        if resize is not None and resize.crop is not None:
            resize = replace(resize, crop=replace(resize.crop, seed=chance.getrandbits(64)))
        for flip in self.flips:
            if chance.random() < flip.probability:
                resize = resize or _OWN_SIZE
                if flip.is_vertical:
                    resize = replace(resize, flip_y=not resize.flip_y)
                else:
                    resize = replace(resize, flip_x=not resize.flip_x)
        return RenderSpec(resize, self.format)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the tensors."""
        return self.require_format().storage

    def row_shape(self, width: int, height: int, aspect: float = 1.0) -> tuple[int, int, int]:
        """Return the shape of the tensor for one source frame of this size and pixel aspect."""
        if self.resize is not None:
            resize = self.resize.for_picture(width, height, aspect)
            width, height = resize.width, resize.height
        return self.require_format().row_shape(width, height)

    def batch(self, array: NDArray[Any], infos: Sequence[FrameInfo]) -> TensorBatch:
        """Wrap rendered rows, with the infos that `Renderer.render` returned for them."""
        spec = self.require_format()
        return TensorBatch._of(array, infos, spec.layout, spec.channels, spec.quant)

    def require_format(self) -> FormatSpec:
        if self.format is None:
            raise UsageError("this transform has no format, so it makes no tensors")
        return self.format


@functools.lru_cache(maxsize=64)
def _for_picture(spec: ResizeSpec, width: int, height: int, aspect: float) -> ResizeSpec:
    if spec.crop is not None:
        spec = replace(spec, crop=None, window=spec.crop.window_on(width, height, aspect))
    if spec.sizing is not None:
        across, down = spec.sizing.size_for(width, height, aspect)
        spec = replace(spec, sizing=None, width=across, height=down)
    return spec


def _per_channel(owner: str, name: str, given: Any, channels: int) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = list(given) if isinstance(given, Sequence | np.ndarray) else [given] * channels
    if len(values) != channels or not all(map(is_number, values)):
        raise ArgumentError(
            f"{owner}: {name} must be one finite number, or {channels} of them, not {given!r}"
        )
    return tuple(map(float, values))
