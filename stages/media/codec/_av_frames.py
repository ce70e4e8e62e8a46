"""Between a `Frame` and a picture of PyAV's, at the frame's own depth and subsampling."""

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

from stages._errors import InputError
from stages.items._color import ColorMatrix
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.media.codec._pictures import PictureSpec, PixelOptions, PlaneReader, orientation_of
from stages.media.codec._storage import has_alpha
from stages.media.codec._transparency import WHITE
from stages.media.demux._streams import Crop

# These are FFmpeg's AVColorSpace.
_RGB_TAG, _NO_TAG = 0, 2
_MATRIX_TAGS: dict[ColorMatrix, int] = {
    "bt709": 1,
    "fcc": 4,
    "bt601": 6,
    "smpte240m": 7,
    "ycgco": 8,
    "bt2020": 9,
}
TRANSFERS, PRIMARIES = (
    {tag.value: tag.name.lower() for tag in tags if tag.name != "UNSPECIFIED"}
    for tags in (ColorTrc, ColorPrimaries)
)


def frame_of(picture: av.VideoFrame, info: FrameInfo | None, source: str, tone_map: bool) -> Frame:
    if not isinstance(picture, av.VideoFrame) or not picture.width * picture.height:
        raise InputError(f"Frame.from_av: needs an av.VideoFrame, not {picture!r:.80}")
    reader, options = PlaneReader(), PixelOptions(tone_map=tone_map)
    try:
        if has_alpha(picture.format.name) and not reader.is_opaque(picture):
            options = replace(options, background=WHITE)
        spec = PictureSpec.of(picture, options, Crop(), orientation_of(picture))
        planes = reader.read(picture, spec)
    except (ValueError, av.FFmpegError) as error:
        raise InputError(f"Frame.from_av: cannot take {picture.format.name}: {error}") from None
    width, height = spec.upright_size(picture)
    info = info or FrameInfo(
        source=source,
        time=picture.time or 0.0 if picture.time_base else 0.0,
        width=width,
        height=height,
        interlaced=picture.interlaced_frame,
        color_transfer="bt709" if spec.is_tone_mapped else TRANSFERS.get(picture.color_trc),
        color_primaries="bt709" if spec.is_tone_mapped else PRIMARIES.get(picture.color_primaries),
    )
    return Frame._from_planes(planes, spec.matrix, spec.levels, info, spec.format)


def picture_of(frame: Frame, ticks_a_second: int) -> av.VideoFrame:
    """Copy the frame's own planes, since whoever gets the picture may write to it."""
    pixels, info = frame._picture(), frame.info
    picture = av.VideoFrame(frame.width, frame.height, pixels.format.name)
    for plane, samples in zip(picture.planes, pixels.separate_planes, strict=True):
        # Some filters read a row's padding, which would otherwise be whatever the memory held.
        rows = np.frombuffer(plane, samples.dtype).reshape(plane.height, -1)  # type: ignore[call-overload, unused-ignore]
        rows[:, : plane.width], rows[:, plane.width :] = samples, 0
    is_rgb = pixels.format.model == "rgb"
    picture.colorspace = _RGB_TAG if is_rgb else _MATRIX_TAGS[pixels.matrix]
    is_full = is_rgb or pixels.color_range == "full"
    picture.color_range = ColorRange.JPEG if is_full else ColorRange.MPEG
    picture.color_trc = getattr(ColorTrc, (info.color_transfer or "").upper(), _NO_TAG)
    picture.color_primaries = getattr(ColorPrimaries, (info.color_primaries or "").upper(), _NO_TAG)
    picture.pts, picture.time_base = round(info.time * ticks_a_second), Fraction(1, ticks_a_second)
    return picture
