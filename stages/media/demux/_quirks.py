"""How containers differ. No other module compares a container's name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """What a container stores, and which of that can be trusted.

    Attributes:
        index: "samples" lists every packet, and "cues" lists keyframes by their time.
        declares: The length in its header, against which a cut shows. A "duration" is that of
            all streams together, so sound may be what lasts to its end.
        stores_pts: Otherwise it has only decoding timestamps.
        seeks_by_bytes: Its clock may jump or be missing, so only an offset says where a packet is.
        is_playlist: Its packets come a segment at a time.
        is_text: FFmpeg takes files named *.txt, *.nfo, *.bin and so on for text art, to be drawn.
        may_turn: It can hold a display matrix, and a crop.
        video_may_move: A broadcast can go on in a stream with another id.
    """

    index: Literal["samples", "cues"] | None = None
    declares: Literal["samples", "frames", "duration"] | None = None
    stores_pts: bool = True
    seeks_by_bytes: bool = False
    is_playlist: bool = False
    is_text: bool = False
    may_turn: bool = False
    video_may_move: bool = False


_TABLE = {
    "mov": Quirks(index="samples", declares="samples", may_turn=True),
    "matroska": Quirks(index="cues", declares="duration", may_turn=True),
    "avi": Quirks(declares="frames", stores_pts=False),
    "ivf": Quirks(declares="frames"),
    "mpegts": Quirks(seeks_by_bytes=True, video_may_move=True),
    **dict.fromkeys(("flv", "mxf", "asf"), Quirks(declares="duration")),
    **dict.fromkeys(("hls", "dash"), Quirks(declares="duration", is_playlist=True)),
    **dict.fromkeys(("mpeg", "h264", "hevc", "mpegvideo", "m4v"), Quirks(seeks_by_bytes=True)),
    **dict.fromkeys(("tty", "bin", "xbin", "adf", "idf"), Quirks(is_text=True)),
}


def quirks_of(format_name: str) -> Quirks:
    """Look up a container by FFmpeg's name for it, such as "matroska,webm"."""
    return _TABLE.get(format_name.split(",")[0], Quirks())
