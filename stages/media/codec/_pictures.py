"""From a decoded picture in any format to upright planes that hold all that it does."""

import ctypes
import struct
import sys
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorRange as Levels
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from numpy.typing import DTypeLike

from stages._arguments import one_of, rgb_colour
from stages.items._color import BLACK, MATRICES, ColorMatrix, ColorRange
from stages.items._picture import Picture
from stages.items._pixel_format import PixelFormat
from stages.kernels._checks import AnyPlane
from stages.kernels._resize import PlaneJob, resize_planes
from stages.kernels._taps import make_taps
from stages.media.codec._storage import Storage, is_gray, storage_of
from stages.media.codec._transparency import Background, format_over_background, over_background
from stages.media.demux._streams import Crop
from stages.transform._hdr import SDR_MATRIX, SDR_RANGE, ToSdr
from stages.transform._tone_map import HdrTransfer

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
_TYPES: dict[int, DTypeLike] = {1: np.dtype(np.uint8), 2: np.dtype(np.uint16)}  # by their size
_UNSPECIFIED = 2
_ALPHA_IN_PALETTE = 3 if sys.byteorder == "little" else 0
# By FFmpeg's AVColorTransferCharacteristic.
_HDR_TRANSFERS: dict[int, HdrTransfer] = {16: "pq", 18: "hlg"}


Orientation = tuple[bool, bool, bool]
"""Whether to transpose a picture, then to flip it from left to right, and from top to bottom."""
UPRIGHT: Orientation = (False, False, False)


@dataclass(frozen=True, kw_only=True)
class PixelOptions:
    """The arguments that decide a frame's pixels. See `Decode` for the meaning of each.

    With none of them, pictures keep their stored values.
    """

    color_matrix: ColorMatrix | None = None
    color_range: ColorRange | None = None
    deblock: bool = True
    tone_map: bool = False
    background: Background | None = None

    @classmethod
    def checked(
        cls,
        owner: str,
        color_matrix: ColorMatrix | None,
        color_range: ColorRange | None,
        deblock: bool,
        tone_map: bool,
        background: Background | None,
    ) -> "PixelOptions":
        return cls(
            color_matrix=one_of(owner, "color_matrix", color_matrix, (None, *MATRICES)),
            color_range=one_of(owner, "color_range", color_range, (None, *BLACK)),
            deblock=one_of(owner, "deblock", deblock, (True, False)),
            tone_map=one_of(owner, "tone_map", tone_map, (True, False)),
            background=None if background is None else rgb_colour(owner, "background", background),
        )


@dataclass(frozen=True)
class PictureSpec:
    """How to read the pictures of a stretch of video.

    Attributes:
        format: With `matrix` and `levels`, that of the planes that come out.
        storage: How the decoder holds them.
        decoded: Describes the decoder's picture, before any background. It has no planes.
        background: What to lay the pictures over, if they have alpha.
        crop: What the container says to cut off, before they are turned.
        transpose, flip_x, flip_y: What makes them upright, in that order.
    """

    format: PixelFormat
    matrix: ColorMatrix
    levels: ColorRange
    storage: Storage
    decoded: Picture
    background: Background | None
    crop: Crop | None
    transpose: bool
    flip_x: bool
    flip_y: bool

    @classmethod
    def of(
        cls, picture: av.VideoFrame, options: PixelOptions, crop: Crop, orientation: Orientation
    ) -> "PictureSpec":
        """Raise ValueError for a colour model that is not supported."""
        storage = storage_of(picture.format.name, wants_alpha=options.background is not None)
        _, result, matrix, levels = decoded = _described(picture, storage.format, options)
        if storage.has_alpha:
            result, matrix, levels = format_over_background(result), "bt601", "full"
        if orientation[0]:
            result = result._replace(pitch_x=result.pitch_y, pitch_y=result.pitch_x)
        fits = crop.left + crop.right < picture.width and crop.top + crop.bottom < picture.height
        return cls(
            result,
            matrix,
            levels,
            storage,
            decoded,
            options.background if storage.has_alpha else None,
            crop if fits and any(crop) else None,
            *orientation,
        )

    @property
    def turns(self) -> bool:
        return self.transpose or self.flip_x or self.flip_y

    @property
    def is_as_decoded(self) -> bool:
        """Whether the planes that come out are the decoder's own."""
        is_rearranged = self.storage.convert_to or self.storage.growth != (1, 1)
        return not (is_rearranged or self.background or self.turns or self.crop)

    @property
    def is_tone_mapped(self) -> bool:
        return self.decoded.format.tone_mapping is not None

    def upright_size(self, picture: av.VideoFrame) -> tuple[int, int]:
        top, bottom, left, right = self.crop or Crop()
        width, height = picture.width - left - right, picture.height - top - bottom
        return (height, width) if self.transpose else (width, height)


def _described(picture: av.VideoFrame, planar: PixelFormat, options: PixelOptions) -> Picture:
    """Return the format and the colour tags that a frame of this picture has."""
    matrix, tag = options.color_matrix, picture.colorspace
    levels = options.color_range or _range_of(picture.format.name, picture.color_range)
    if planar.model == "rgb":
        matrix, levels = "bt601", "full"
    if matrix is None and tag in _NOT_MATRICES:
        raise ValueError(
            f"its colours are in {_NOT_MATRICES[tag]}, which is not supported; "
            "color_matrix= reads them as another"
        )
    if tag in _BY_PRIMARIES:
        tag = picture.color_primaries if picture.color_primaries in (1, 9) else 0
    if not options.tone_map or (transfer := _HDR_TRANSFERS.get(picture.color_trc)) is None:
        return Picture((), planar, matrix or _MATRICES.get(tag, "bt601"), levels)
    matrix = matrix or ("bt2020" if tag == _UNSPECIFIED else _MATRICES.get(tag, "bt601"))
    hdr = planar._replace(tone_mapping=ToSdr(transfer, matrix, levels, picture.color_primaries))
    return Picture((), hdr, SDR_MATRIX, SDR_RANGE)


class PlaneReader:
    """Serves one decoder. Planar formats are viewed where they lie, with no copy."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def read(self, picture: av.VideoFrame, spec: PictureSpec) -> list[AnyPlane]:
        """Return read-only planes in `spec.format`."""
        own, convert_to, growth, has_alpha = spec.storage
        source = (picture if convert_to is None else self._convert(picture, convert_to)).planes
        size, planes = 1 if own.bits == 8 else 2, []
        for place, plane in enumerate(source if has_alpha else source[:3]):
            shape = plane.height, plane.width * (2 if place and len(source) == 2 else 1)
            memory, step = plane, plane.line_size
            if step < 0:
                memory, step = _top_down(plane, shape[1] * size), shape[1] * size
            planes.append(np.ndarray(shape, _TYPES[size], memory, 0, (step, size)))  # type: ignore[arg-type, unused-ignore]
        if growth != (1, 1):
            shape = -(-picture.height // own.pitch_y), -(-picture.width // own.pitch_x)
            planes[1:] = [_enlarged(plane, shape, growth) for plane in planes[1:]]
        if spec.background is not None:
            colours = spec.decoded._replace(planes=tuple(planes[:3]))
            planes, own = over_background(colours, planes[3], spec.background), spec.format
        if (crop := spec.crop) is not None:
            kept = picture.width - crop.left - crop.right, picture.height - crop.top - crop.bottom
            planes = own.cut(planes, crop.left, crop.top, *kept)
        if spec.turns:
            if len(planes) == 2:
                planes[1:] = planes[1][:, 0::2], planes[1][:, 1::2]
            rows, columns = (slice(None, None, -1 if f else 1) for f in (spec.flip_y, spec.flip_x))
            planes = [(p.T if spec.transpose else p)[rows, columns].copy() for p in planes]
        for view in planes:
            view.flags.writeable = False
        return planes

    def is_opaque(self, picture: av.VideoFrame) -> bool:
        """Whether a picture whose format has alpha leaves it unused, as most do."""
        name = picture.format.name
        own, convert_to, *_ = storage_of(name, wants_alpha=True)
        if name == "pal8" and set(bytes(picture.planes[1])[_ALPHA_IN_PALETTE::4]) == {255}:
            return True
        kind, opaque = np.dtype(np.uint8 if own.bits == 8 else np.uint16), 2**own.bits - 1
        if name in ("rgba", "bgra"):  # Alpha is the highest byte of each pixel.
            kind, opaque = np.dtype("<u4"), 0xFF000000
        elif convert_to is not None:
            picture = self._convert(picture, convert_to)
        plane: Any = picture.planes[-1]
        step = abs(plane.line_size)
        memory = plane if plane.line_size > 0 else _top_down(plane, step)
        alpha = np.ndarray((plane.height, plane.width), kind, memory, 0, (step, kind.itemsize))
        return bool(alpha.min() >= opaque)

    def _convert(self, picture: av.VideoFrame, target: str) -> av.VideoFrame:
        # The same matrix and range on both sides leave the values alone.
        kept = Levels.MPEG if target.startswith("yuv") else Levels.JPEG
        return self._reformatter.reformat(
            picture,
            format=target,
            src_colorspace=Colorspace.ITU601,
            dst_colorspace=Colorspace.ITU601,
            src_color_range=kept,
            dst_color_range=kept,
            interpolation=Interpolation.POINT | Interpolation.ACCURATE_RND,
            threads=1,
        )


def _enlarged(plane: AnyPlane, shape: tuple[int, int], growth: tuple[int, int]) -> AnyPlane:
    down, across = (
        make_taps(size, count, 1 / factor, 0, "bilinear", False)
        for size, count, factor in zip(plane.shape, shape, growth, strict=True)
    )
    target = np.empty(shape, np.uint8)
    resize_planes([PlaneJob([plane], target, across, down, pairs=False)])
    return target


def _top_down(plane: Any, row_bytes: int) -> Any:
    """Copy a plane whose rows are stored from the bottom up, which PyAV offers no view of."""
    rows = (plane.buffer_ptr + n * plane.line_size for n in range(plane.height))
    return b"".join([ctypes.string_at(row, row_bytes) for row in rows])


def _range_of(format_name: str, tag: int) -> ColorRange:
    if format_name.startswith("yuvj") or (is_gray(format_name) and tag != Levels.MPEG):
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
