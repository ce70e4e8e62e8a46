"""What the sinks that encode frames share: the encoder's settings, and the pictures for it."""

import contextlib
import difflib
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from stages.items._color import ColorMatrix
from stages.items._frame import Frame
from stages.items._picture import Picture
from stages.items._pixel_format import YUV420
from streamkit import ArgumentError

CLOCK = 90_000  # ticks in a second
_TAGS: dict[ColorMatrix, int] = {
    "bt709": 1,
    "fcc": 4,
    "bt601": 6,
    "smpte240m": 7,
    "ycgco": 8,
    "bt2020": 9,
}


def checked_options(sink: str, codec: str, options: Mapping[str, object] | None) -> dict[str, str]:
    """Return the encoder's `options` as text. Refuse an unknown `codec` or option."""
    encoder: Any = None
    with contextlib.suppress(ValueError):
        encoder = av.CodecContext.create(codec, "w")
    if encoder is None or encoder.type != "video":
        raise ArgumentError(f"{sink}: codec must be a video encoder of FFmpeg's, not {codec!r}")
    texts = {str(key): str(value) for key, value in (options or {}).items()}
    supported = encoder.supported_options
    known = {option.name for option in (*supported.generic, *supported.private)}
    if (key := min(texts.keys() - known, default=None)) is not None:
        advice = "".join(f"; did you mean {m!r}?" for m in difflib.get_close_matches(key, known, 1))
        raise ArgumentError(f"{sink}: {codec} has no option {key!r}{advice}")
    return texts


class Pictures:
    """Sets `encoder` up for a first frame, and converts every frame to that one's size and colours.

    Args:
        keeps_aspect: The output can say that pixels are not square. Otherwise they are made so.
    """

    def __init__(self, encoder: Any, first: Frame, *, keeps_aspect: bool) -> None:
        info, width = first.info, first.width
        aspect = (
            info.pixel_aspect if (info.geometry.scale_x, info.geometry.scale_y) == (1, 1) else 1
        )
        if not keeps_aspect:
            width, aspect = max(1, round(width * aspect)), 1
        self._size = width + width % 2, first.height + first.height % 2
        self._colors = first.color_matrix, first.color_range
        self._reformatter = VideoReformatter()
        encoder.width, encoder.height = self._size
        encoder.sample_aspect_ratio = Fraction(aspect).limit_denominator(9999)
        encoder.pix_fmt = "yuv420p"
        encoder.time_base = Fraction(1, CLOCK)
        encoder.colorspace = _TAGS[first.color_matrix]
        encoder.color_range = 2 if first.color_range == "full" else 1
        encoder.color_trc = ColorTrc[(info.color_transfer or "unspecified").upper()]
        encoder.color_primaries = ColorPrimaries[(info.color_primaries or "unspecified").upper()]

    def of(self, frame: Frame, pts: int) -> av.VideoFrame:
        pixels = frame._picture()
        if (frame.color_matrix, frame.color_range) != self._colors:
            pixels = Picture.of_rgb(pixels.to_rgb(), *self._colors)
        y, uv = pixels.as_yuv(YUV420).planes
        y = np.pad(y, [(0, side % 2) for side in y.shape], "edge")
        flat = np.concatenate([y.ravel(), uv[:, 0::2].ravel(), uv[:, 1::2].ravel()])
        picture = av.VideoFrame.from_ndarray(flat.reshape(-1, y.shape[1]), format="yuv420p")
        if (picture.width, picture.height) != self._size:
            picture = self._reformatter.reformat(picture, *self._size, threads=1)
        picture.time_base, picture.pts = Fraction(1, CLOCK), pts
        return picture


class FrameClock:
    """Gives one source's frames a rising pts from 0, even if the source's time starts again.

    Attributes:
        gap: The ticks between the last two frames, leaving out the pause before a new start.
    """

    def __init__(self) -> None:
        self.gap = CLOCK // 25
        self._pts = -1
        # The source last started at this time, and that frame got this pts.
        self._start_time, self._start_pts = 0.0, 0
        self._latest_time = self._latest_arrival = 0.0

    def pts_of(self, frame: Frame) -> int:
        time, arrived = frame.info.time, frame.info.arrived
        if self._pts < 0:
            self._start_time = self._latest_time = time
            self._pts, self._latest_arrival = 0, arrived
            return 0
        # A frame that a stage has merely put out of order was decoded before those it follows.
        pause = arrived - self._latest_arrival
        starts_again = time < self._latest_time and (pause > 0 or time <= self._start_time)
        if starts_again:
            self._start_time = self._latest_time = time
            self._start_pts = self._pts + max(self.gap, round(pause * CLOCK))
        # Matroska counts in milliseconds, and no two frames may share one.
        earliest = self._pts + CLOCK // 1000
        pts = max(earliest, self._start_pts + round((time - self._start_time) * CLOCK))
        if not (time or arrived) and frame.info.index is None:  # It was made with no info.
            pts = self._pts + self.gap
        if not starts_again:
            self.gap = pts - self._pts
        self._pts = pts
        self._latest_time = max(self._latest_time, time)
        self._latest_arrival = max(self._latest_arrival, arrived)
        return pts
