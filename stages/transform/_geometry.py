"""Where a resized picture lands on its target. These are pure functions of sizes."""

import functools
from typing import NamedTuple

from stages.items._info import FrameInfo, Geometry
from stages.transform._sizing import exact_aspect
from stages.transform._specs import ResizeSpec


class Placement(NamedTuple):
    """Along one axis, the `size` source pixels from `first` on become `scaled` pixels at `offset`.

    A negative offset crops the picture, and a positive one leaves padding.
    """

    first: int
    size: int
    scaled: int
    offset: int
    flipped: bool

    @property
    def mapping(self) -> tuple[float, float]:
        """The scale and the offset that take a source coordinate to the target."""
        scale = self.scaled / self.size
        if self.flipped:
            return -scale, self.offset + self.scaled + self.first * scale
        return scale, self.offset - self.first * scale


def pixel_aspect_of(info: FrameInfo) -> float:
    """Return the shape of a frame's pixels now. Once resized, they are taken to be square."""
    return info.pixel_aspect if info.geometry.scale_x == info.geometry.scale_y == 1 else 1.0


def place(spec: ResizeSpec, width: int, height: int, aspect: float) -> tuple[Placement, Placement]:
    """Return the horizontal and the vertical placement of a picture, centred on the target."""
    left, top, width, height = spec.window or (0, 0, width, height)
    across, down = _scaled_size(spec, width, height, aspect)
    return (
        _centred(left, width, across, spec.width, spec.flip_x),
        _centred(top, height, down, spec.height, spec.flip_y),
    )


@functools.lru_cache(maxsize=64)
def resize_geometry(spec: ResizeSpec, width: int, height: int, aspect: float) -> Geometry:
    """Return the step that takes a point of such a picture to the target."""
    across, down = place(spec, width, height, aspect)
    (scale_x, offset_x), (scale_y, offset_y) = across.mapping, down.mapping
    return Geometry(scale_x, scale_y, offset_x, offset_y)


def lines_beside_picture(info: FrameInfo) -> list[tuple[int, int]]:
    """Return (axis, index) of each row and column outside the picture that shares its chroma.

    In 4:2:0 there is one wherever the picture begins or ends at an odd position.
    """
    left, top, right, bottom = info.region or (0, 0, info.width, info.height)
    geometry, lines = info.geometry, []
    for axis, low, high, scale, offset in (
        (0, top, bottom, geometry.scale_y, geometry.offset_y),
        (1, left, right, geometry.scale_x, geometry.offset_x),
    ):
        start, stop = sorted((round(low * scale + offset), round(high * scale + offset)))
        lines += [
            (axis, n) for edge, n in ((start, start - 1), (stop, stop)) if edge % 2 and n >= 0
        ]
    return lines


def _scaled_size(spec: ResizeSpec, width: int, height: int, aspect: float) -> tuple[int, int]:
    """Return the size of the whole picture on the target, before any padding or cropping."""
    if spec.scaled is not None:
        return spec.scaled
    across, down = round(spec.width / spec.crop_fraction), round(spec.height / spec.crop_fraction)
    if spec.fit == "stretch":
        return across, down
    ratio = exact_aspect(aspect)
    width, height = width * ratio.numerator, height * ratio.denominator
    is_wider_than_target = across * height <= down * width
    if spec.fit == "crop":
        # The longer side is rounded down, as torchvision and Hugging Face do.
        if is_wider_than_target:
            return width * down // height, down
        return across, height * across // width
    if is_wider_than_target:
        return across, _scale_side(height, across, width)
    return _scale_side(width, down, height), down


def _scale_side(side: int, numerator: int, denominator: int) -> int:
    """Return side * numerator / denominator, rounded half up, and at least 1."""
    return max(1, (2 * side * numerator + denominator) // (2 * denominator))


def _centred(first: int, size: int, scaled: int, target: int, flipped: bool) -> Placement:
    offset = (target - scaled) // 2 if scaled <= target else -((scaled - target) // 2)
    return Placement(first, size, scaled, target - scaled - offset if flipped else offset, flipped)
