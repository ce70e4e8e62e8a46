"""Chooses a container's video stream, and gathers what the header says of it."""

import contextlib
import io
import re
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition

from stages.media.demux._quirks import Quirks
from stages.media.io._signatures import ebml_element

_CLOCK_MAY_JUMP = 0x200  # AVFMT_TS_DISCONT
_INTERLACED = (2, 3, 4, 5)  # values of AVFieldOrder
# A muxer that writes to a pipe cannot go back to its header, and leaves a huge length there.
_PLACEHOLDER_LENGTH = 1 << 30
_CLOCK_TIME = re.compile(r"(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?)")
# Containers round times to milliseconds, cameras jitter, and callers round them to float32.
_MOST_SLACK = 0.002
# Matroska's ids for the crop's top, bottom, left and right, and its element for a width of 32767.
_MATROSKA_CROP = 0x54BB, 0x54AA, 0x54CC, 0x54DD
_MARKER_SIDE, _MARKER, _MOST_VIDEO_ELEMENTS = 0x7FFF, b"\xb0\x82\x7f\xff\xba", 12


class Crop(NamedTuple):
    """The pixels to cut from each edge of a decoded picture."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0


@dataclass(frozen=True, kw_only=True)
class StreamFacts:
    """What the header says of the video stream. The pictures themselves may say otherwise.

    Attributes:
        pixels: The width times the height.
        period: The usual seconds from one frame to the next.
        slack: A frame within this many seconds of a time counts as being at that time.
        duration: The seconds that the whole container lasts, or 0 if that is unknown.
        pixel_aspect: The container's, if it overrules that of the pictures.
        reorders: Frames may be shown in another order than they are stored.
        clock_may_jump: A long gap in the timestamps means a new clock, and not a pause.
        has_side_alpha: The packets' side data is a second video, of alpha, as in WebM.
    """

    codec: str
    extradata: bytes
    pixels: int
    time_base: Fraction
    period: Fraction
    slack: float
    duration: float
    pixel_aspect: float | None
    crop: Crop
    reorders: bool
    interlaced: bool
    clock_may_jump: bool
    has_side_alpha: bool = False


def facts_of(stream: av.VideoStream, quirks: Quirks, *, is_camera: bool) -> StreamFacts:
    container, codec = stream.container, stream.codec_context
    assert isinstance(container, InputContainer)
    rate = ratio(stream.guessed_rate or stream.average_rate)
    # With so few packets to go by, FFmpeg takes H.264's rate of fields, or that of the clock.
    if is_camera and (own := ratio(codec.framerate)) and (rate == 2 * own or not 0 < rate <= 1000):
        rate = own
    period = 1 / rate if 0 < rate <= 1000 else Fraction(1, 25)
    # FFmpeg guesses a rate of thousands both for high-speed video and for uneven timestamps.
    real_rate = (ratio(stream.average_rate) or rate) if rate > 1000 else 1 / period
    aspect = ratio(stream.sample_aspect_ratio)
    is_unfinished = quirks.declares == "frames" and not declared_frames(stream)
    return StreamFacts(
        codec=codec.codec.canonical_name,
        extradata=codec.extradata or b"",
        pixels=codec.width * codec.height,
        time_base=ratio(stream.time_base) or period,
        period=period,
        slack=min(_MOST_SLACK, float(1 / (4 * real_rate))),
        duration=0.0 if is_unfinished else (container.duration or 0) / av.time_base,
        pixel_aspect=None if aspect == ratio(codec.sample_aspect_ratio) else float(aspect),
        crop=_declared_crop(stream) if quirks.may_turn else Crop(),
        reorders=bool(codec.has_b_frames),
        interlaced=codec.field_order in _INTERLACED,
        clock_may_jump=is_camera or bool(container.format.flags & _CLOCK_MAY_JUMP),
        has_side_alpha=any(
            (key.lower(), value) == ("alpha_mode", "1") for key, value in stream.metadata.items()
        ),
    )


def choose_stream(streams: list[av.VideoStream], number: int | None) -> av.VideoStream:
    """Return the stream with this `number` among `streams`, or by default the main one.

    Raises:
        ValueError: There is none. The message says why.
    """
    if number is not None:
        if number >= len(streams):
            raise ValueError(
                f"stream={number} is asked for, and it has {len(streams)} video streams"
            )
        return streams[number]
    videos = [stream for stream in streams if not stream.disposition & Disposition.attached_pic]
    if not videos:
        raise ValueError("it has no video stream, only cover art, which stream=0 reads")
    tiles = [s for s in videos if s.disposition & Disposition.dependent and s.frames == 1]
    best = max((s for s in videos if s not in tiles), key=_preference, default=None)
    # Beside the tiles of a photo there may be a thumbnail, which is no substitute for it.
    if best is None or (tiles and _is_still(best) and not best.disposition & Disposition.default):
        raise ValueError(
            f"its picture is stored as {len(tiles)} tiles, and joining them is not supported; "
            "stream= reads a single tile"
        )
    return best


def choose_sound(container: InputContainer) -> av.AudioStream | None:
    """Return the main sound as the ffmpeg program chooses it: the default, or the most channels."""
    return max(
        (stream for stream in container.streams.audio if stream.codec_context is not None),
        key=lambda s: (bool(s.disposition & Disposition.default), s.codec_context.channels),
        default=None,
    )


def declared_frames(stream: av.VideoStream) -> int:
    """Return the number of frames that the header gives, or 0 if it gives none."""
    return stream.frames if 0 < stream.frames < _PLACEHOLDER_LENGTH else 0


def unlisted_frames(stream: av.VideoStream) -> int:
    """Return how many of an MP4's frames FFmpeg has left out of its table, at damage to that.

    An edit list leaves frames out too, but then the table still reaches the stream's end.
    """
    entries, frames = stream.index_entries, declared_frames(stream)
    if not 0 < (listed := len(entries)) < frames or entries[listed - 1].is_discard:
        return 0
    span, duration = entries[listed - 1].timestamp - entries[0].timestamp, stream.duration or 0
    # The frames that are left out must account for the time that is missing.
    is_short = abs(span / max(1, listed - 1) * frames - duration) < 0.5 * (duration - span)
    return frames - listed if is_short and frames - listed > 1 else 0


def own_duration(stream: av.VideoStream) -> float | None:
    """Return the seconds that this one stream lasts, if the header says so."""
    tick = ratio(stream.time_base)
    # Matroska has no such field, but muxers leave the time of the stream's end in a tag.
    tag = _CLOCK_TIME.fullmatch(stream.metadata.get("DURATION", ""))
    if not stream.duration and tag is not None:
        end = 3600 * int(tag[1]) + 60 * int(tag[2]) + Fraction(tag[3])
        return max(0.0, float(end - (stream.start_time or 0) * tick)) or None
    return float(stream.duration * tick) if stream.duration else None


def ratio(value: Any) -> Fraction:
    """Convert a rational of PyAV's. Version 19 has its own type, and 18 gives None if unset."""
    return Fraction(value.numerator, value.denominator) if value else Fraction(0)


def _preference(stream: av.VideoStream) -> tuple[bool, int]:
    """Prefer what moves, and then as the ffmpeg program does: the default, or else the largest."""
    codec = stream.codec_context
    pixels = 0 if codec is None else codec.width * codec.height
    is_default = bool(stream.disposition & Disposition.default)
    return not _is_still(stream), pixels + 5_000_000 * is_default


def _is_still(stream: av.VideoStream) -> bool:
    if stream.frames == 1 or stream.disposition & Disposition.still_image:
        return True
    seconds, rate = own_duration(stream), ratio(stream.guessed_rate)
    return not stream.frames and seconds is not None and 0 < seconds * rate < 1.5


def _declared_crop(stream: av.VideoStream) -> Crop:
    if (side_data := getattr(stream.codec_context, "coded_side_data", None)) is not None:
        data = side_data.get("frame_cropping")
        return Crop() if data is None else Crop(*struct.unpack_from("<4I", data))
    # PyAV 18 does not show it, but hands it on to a muxer, which writes it after the size.
    file, edges = io.BytesIO(), dict.fromkeys(_MATROSKA_CROP, 0)
    with (
        contextlib.suppress(av.FFmpegError, ValueError),
        av.open(file, "w", format="matroska", options={"write_crc32": "0"}) as muxer,
    ):
        copy = muxer.add_stream_from_template(stream, opaque=True).codec_context
        copy.width, copy.height = _MARKER_SIDE, _MARKER_SIDE
        muxer.start_encoding()
    header = file.getvalue()
    at = header.find(_MARKER)
    for _ in range(_MOST_VIDEO_ELEMENTS if at >= 0 else 0):
        kind, start, size = ebml_element(header, at)
        if kind in edges:
            edges[kind] = int.from_bytes(header[start : start + size])
        at = start + size
    return Crop(*edges.values())
