"""Encodes frames for a live stream: at once, and with a keyframe each second. This blocks."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import av
from av.codec.context import Flags
from av.video.frame import PictureType

from stages.items._frame import Frame
from stages.items._packet import Packet, StreamInfo
from stages.sinks._encoding import CLOCK, FrameClock, Pictures
from streamkit import InputError

_USUAL_RATE = Fraction(25)  # This only guides the encoder. Each frame has its own time.
_LOW_DELAY = {"preset": "veryfast", "tune": "zerolatency", "forced-idr": "1"}


class LiveEncoder:
    """The `first` frame sets the size and the colours."""

    def __init__(self, codec: str, options: Mapping[str, str], first: Frame, threads: int) -> None:
        self._clock = FrameClock()
        self._next_keyframe = 0
        encoder: Any = av.CodecContext.create(codec, "w")
        self._encoder = encoder
        self._pictures = Pictures(encoder, first, keeps_aspect=True)
        encoder.options = {**(_LOW_DELAY if codec in ("libx264", "libx265") else {}), **options}
        encoder.framerate, encoder.max_b_frames, encoder.thread_count = _USUAL_RATE, 0, threads
        encoder.flags |= Flags.global_header
        try:
            encoder.open()
        except (av.FFmpegError, ValueError) as error:
            raise InputError(f"StreamSink cannot start {codec}: {error}") from error
        self.stream = StreamInfo(
            kind="video",
            codec=encoder.codec.canonical_name,
            time_base=Fraction(1, CLOCK),
            rate=_USUAL_RATE,
            extradata=encoder.extradata or b"",
            format="yuv420p",
            width=encoder.width,
            height=encoder.height,
            reorder_depth=encoder.reorder_depth,
        )
        self._streams = (self.stream,)
        self._source = first.info.source

    def encode(self, frame: Frame | None) -> list[Packet]:
        """Return the packets that are ready, or with None all that the encoder still holds."""
        picture = None
        if frame is not None:
            picture = self._pictures.of(frame, pts := self._clock.pts_of(frame))
            if pts >= self._next_keyframe:
                picture.pict_type, self._next_keyframe = PictureType.I, pts + CLOCK
        return [
            Packet(
                source=self._source,
                stream=self.stream,
                streams=self._streams,
                data=bytes(packet),
                pts=packet.pts,
                dts=packet.dts,
                duration=self._clock.gap,
                is_keyframe=packet.is_keyframe,
                time=packet.pts / CLOCK,
                wall_time=0.0,
            )
            for packet in self._encoder.encode(picture)
        ]

    def start_gop(self) -> None:
        """Make the next frame a keyframe."""
        self._next_keyframe = 0
