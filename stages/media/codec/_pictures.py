"""From a decoded picture in any format to upright 8-bit 4:2:0 planes."""

import struct
from dataclasses import dataclass

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorRange as Levels
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from stages._arguments import one_of
from stages.items._color import BLACK, MATRICES, ColorMatrix, ColorRange
from stages.kernels._checks import Plane
from stages.media.demux._streams import Crop

# By FFmpeg's AVColorSpace. Any other, untagged video included, is BT.601.
_MATRICES: dict[int, ColorMatrix] = {
    1: "bt709",
    4: "fcc",
    7: "smpte240m",
    8: "ycgco",
    9: "bt2020",
    10: "bt2020",
}
_BY_PRIMARIES = (12, 13)
_NOT_MATRICES = {11: "Y'D'zD'x", 14: "ICtCp", 15: "IPT-C2", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
_AS_THEY_ARE = ("yuv420p", "yuvj420p", "nv12")


Orientation = tuple[bool, bool, bool]
"""Whether to transpose a picture, then to flip it from left to right, and from top to bottom."""
UPRIGHT: Orientation = (False, False, False)


@dataclass(frozen=True, kw_only=True)
class PixelOptions:
    """The arguments that decide a frame's pixels. See `Decode` for the meaning of each."""

    color_matrix: ColorMatrix | None = None
    color_range: ColorRange | None = None
    deblock: bool = True

    @classmethod
    def checked(
        cls,
        owner: str,
        color_matrix: ColorMatrix | None,
        color_range: ColorRange | None,
        deblock: bool,
    ) -> "PixelOptions":
        return cls(
            color_matrix=one_of(owner, "color_matrix", color_matrix, (None, *MATRICES)),
            color_range=one_of(owner, "color_range", color_range, (None, *BLACK)),
            deblock=one_of(owner, "deblock", deblock, (True, False)),
        )


@dataclass(frozen=True)
class PictureSpec:
    """How to read the pictures of a stretch of video.

    Attributes:
        convert: They are in another pixel format.
        crop: What the container says to cut off, before they are turned.
        transpose, flip_x, flip_y: What makes them upright, in that order.
    """

    matrix: ColorMatrix
    levels: ColorRange
    convert: bool
    crop: Crop | None
    transpose: bool
    flip_x: bool
    flip_y: bool

    @classmethod
    def of(
        cls, picture: av.VideoFrame, options: PixelOptions, crop: Crop, orientation: Orientation
    ) -> "PictureSpec":
        """Raise ValueError for a colour model that is not supported."""
        form, tag = picture.format, picture.colorspace
        matrix, levels = options.color_matrix, options.color_range
        fits = crop.left + crop.right < picture.width and crop.top + crop.bottom < picture.height
        if form.is_rgb or form.has_palette or form.name.startswith("xyz"):
            matrix, levels = "bt601", "full"
        if matrix is None and tag in _NOT_MATRICES:
            raise ValueError(
                f"its colours are in {_NOT_MATRICES[tag]}, which is not supported; "
                "color_matrix= reads them as another"
            )
        if tag in _BY_PRIMARIES:
            tag = picture.color_primaries if picture.color_primaries in (1, 9) else 0
        return cls(
            matrix or _MATRICES.get(tag, "bt601"),
            levels or _range_of(form.name, picture.color_range),
            form.name not in _AS_THEY_ARE,
            crop if fits and any(crop) else None,
            *orientation,
        )

    @property
    def turns(self) -> bool:
        return self.transpose or self.flip_x or self.flip_y

    def upright_size(self, picture: av.VideoFrame) -> tuple[int, int]:
        top, bottom, left, right = self.crop or Crop()
        width, height = picture.width - left - right, picture.height - top - bottom
        return (height, width) if self.transpose else (width, height)


class PlaneReader:
    """Serves one decoder. The usual formats are viewed where they lie, with no copy."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def read(self, picture: av.VideoFrame, spec: PictureSpec) -> list[Plane]:
        source = picture.planes
        if spec.convert or source[0].line_size < 0:
            target = "nv12" if picture.format.name in ("yuv420p", "yuvj420p") else "yuv420p"
            source = self._convert(picture, target, spec.levels).planes
        planes = []
        for place, plane in enumerate(source):
            width = plane.width * (2 if place and len(source) == 2 else 1)
            view = np.ndarray((plane.height, width), np.uint8, plane, 0, (plane.line_size, 1))  # type: ignore[arg-type, unused-ignore]
            planes.append(view)
        if spec.crop is not None:
            planes = _cropped(planes, spec.crop)
        if spec.turns:
            if len(planes) == 2:
                planes[1:] = planes[1][:, 0::2], planes[1][:, 1::2]
            rows, columns = (slice(None, None, -1 if f else 1) for f in (spec.flip_y, spec.flip_x))
            planes = [(p.T if spec.transpose else p)[rows, columns].copy() for p in planes]
        for view in planes:
            view.flags.writeable = False
        return planes

    def _convert(self, picture: av.VideoFrame, target: str, levels: ColorRange) -> av.VideoFrame:
        # The same matrix and range on both sides leave YUV values alone, and say how RGB is coded.
        # libswscale takes all gray for full range.
        kept = Levels.JPEG if levels == "full" or _is_gray(picture.format.name) else Levels.MPEG
        return self._reformatter.reformat(
            picture,
            format=target,
            src_colorspace=Colorspace.ITU601,
            dst_colorspace=Colorspace.ITU601,
            src_color_range=kept,
            dst_color_range=kept,
            interpolation=Interpolation.BILINEAR | Interpolation.ACCURATE_RND,
            threads=1,
        )


def _cropped(planes: list[Plane], crop: Crop) -> list[Plane]:
    """Cut luma exactly. Chroma starts at the pair that the first pixel belongs to."""
    luma = planes[0][crop.top : -crop.bottom or None, crop.left : -crop.right or None]
    (height, width), lanes = luma.shape, 2 if len(planes) == 2 else 1
    top, left = crop.top // 2, crop.left // 2 * lanes
    rows, columns = (
        slice(top, top + (height + 1) // 2),
        slice(left, left + (width + 1) // 2 * lanes),
    )
    return [luma, *(plane[rows, columns] for plane in planes[1:])]


def _is_gray(format_name: str) -> bool:
    return format_name.startswith(("gray", "ya", "mono"))


def _range_of(format_name: str, tag: int) -> ColorRange:
    if format_name.startswith("yuvj") or (_is_gray(format_name) and tag != Levels.MPEG):
        return "full"
    return "full" if tag == Levels.JPEG else "limited"


def orientation_of(picture: av.VideoFrame) -> Orientation:
    """Round the display matrix, which takes (x, y) to (ax + cy, bx + dy), to quarter turns."""
    # picture.side_data would tie the picture into a cycle, and picture.rotation omits mirroring.
    matrix = SideDataContainer(picture).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
