"""From a decoded picture in any format to upright 8-bit 4:2:0 planes."""

import av
import numpy as np
from av.video.reformatter import ColorRange as Levels
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from stages._color import ColorMatrix, ColorRange
from stages.kernels._checks import Plane

# By FFmpeg's AVColorSpace. All else, untagged video included, is BT.601.
_MATRICES: dict[int, ColorMatrix] = {
    1: "bt709",
    4: "fcc",
    7: "smpte240m",
    9: "bt2020",
    10: "bt2020",
}
_AS_THEY_ARE = ("yuv420p", "yuvj420p", "nv12")


class PlaneReader:
    """Serves one decoder. The usual formats are viewed where they lie, with no copy."""

    def __init__(self, matrix: ColorMatrix | None, levels: ColorRange | None) -> None:
        self._matrix = matrix
        self._levels = levels
        self._reformatter = VideoReformatter()

    def read(self, picture: av.VideoFrame) -> tuple[list[Plane], ColorMatrix, ColorRange]:
        name = picture.format.name
        turns = round(picture.rotation / 90) % 4
        matrix = self._matrix or _MATRICES.get(picture.colorspace, "bt601")
        levels = self._levels or _range_of(name, picture.color_range)
        source = picture.planes
        if name not in _AS_THEY_ARE or source[0].line_size < 0:
            if picture.format.is_rgb or picture.format.has_palette:
                matrix, levels = "bt601", "full"
            target = "nv12" if name in ("yuv420p", "yuvj420p") else "yuv420p"
            source = self._convert(picture, target, levels).planes
        planes = []
        for place, plane in enumerate(source):
            width = plane.width * (2 if place and len(source) == 2 else 1)
            view = np.ndarray((plane.height, width), np.uint8, plane, 0, (plane.line_size, 1))  # type: ignore[arg-type]
            planes.append(view)
        if turns:
            if len(planes) == 2:
                planes[1:] = planes[1][:, 0::2], planes[1][:, 1::2]
            planes = [np.rot90(plane, turns).copy() for plane in planes]
        for view in planes:
            view.flags.writeable = False
        return planes, matrix, levels

    def _convert(self, picture: av.VideoFrame, target: str, levels: ColorRange) -> av.VideoFrame:
        # The same matrix and range on both sides leave YUV values alone, and say how RGB is coded.
        kept = Levels.JPEG if levels == "full" else Levels.MPEG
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


def _range_of(format_name: str, tag: int) -> ColorRange:
    if format_name.startswith(("yuvj", "gray", "ya", "mono")):  # as libswscale takes them
        return "full"
    return "full" if tag == Levels.JPEG else "limited"
