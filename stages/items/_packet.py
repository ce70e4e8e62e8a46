"""One piece of coded video or sound, and the description of its stream."""

import io
import struct
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, final

import av
from av.container import OutputContainer
from av.packet import PacketSideData, packet_sidedata_type_from_literal


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class StreamInfo:
    """What a decoder or a muxer needs to know of a stream. Names and numbers are FFmpeg's.

    Attributes:
        codec: Such as "h264" or "aac".
        time_base: The seconds that one unit of a packet's `pts`, `dts` and `duration` stands for.
        extradata: The codec's headers, in the form that goes with the packets' bytes.
        format: The pixel format or the sample format, if it is known.
        width: As coded, before any rotation. So is `height`. Both are 0 for sound.
        rate: The usual frames in a second of video, or the samples in a second of sound.
        pixel_aspect: The width of a pixel over its height, if the stream gives it.
        display_matrix: The nine integers with which the container turns the picture, if it does.
        reorder_depth: How many frames a decoder holds back. It is 0 without B-frames.
        color: The tags for the range, the matrix, the primaries and the transfer.
        layout: The sound's channels, such as "stereo".
        frame_size: The samples in one packet of sound, or 0 if that varies or is unknown.
    """

    kind: Literal["video", "audio"]
    codec: str
    time_base: Fraction
    rate: Fraction
    extradata: bytes = field(default=b"", repr=False)
    format: str | None = None
    width: int = 0
    height: int = 0
    pixel_aspect: Fraction | None = None
    display_matrix: tuple[int, ...] | None = None
    reorder_depth: int = 0
    color: tuple[int, int, int, int] = (0, 2, 2, 2)
    layout: str | None = None
    frame_size: int = 0

    def add_to(self, container: OutputContainer) -> Any:
        """Add a stream to a PyAV container that takes these packets as they are, and return it.

        Raises:
            ValueError: The container cannot hold this codec.
        """
        # PyAV opens an encoder for every stream that has parameters, except a copy of another.
        with av.open(io.BytesIO(), "w", format="null") as holder:
            template: Any = holder.add_stream(self.codec, time_base=self.time_base)
            stream = container.add_stream_from_template(template, opaque=True)
        self._describe_to(stream.codec_context)
        if self.kind == "video":
            stream.codec_context.framerate = self.rate
            stream.set_display_matrix(self.display_matrix)
        return stream

    def _describe_to(self, context: Any) -> None:
        context.extradata = self.extradata or None
        if self.kind == "audio":
            context.sample_rate, context.layout = int(self.rate), self.layout
            if self.format is not None:
                context.format = self.format
            return
        context.width, context.height = self.width, self.height
        context.reorder_depth = self.reorder_depth
        context.color_range, context.colorspace = self.color[:2]
        context.color_primaries, context.color_trc = self.color[2:]
        if self.format is not None:
            context.pix_fmt = self.format
        if self.pixel_aspect is not None:
            context.sample_aspect_ratio = self.pixel_aspect


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class Packet:
    """One coded frame, or a piece of sound, as `Demux` emits it.

    RTSP's first `pts` and `dts` may be None. AVI and raw streams do not store when each frame is
    shown, so there `time` follows the order of storage. For H.264 and HEVC, `stream` changes at a
    keyframe with new parameters. `data` has the bytes, `kind` is "video" or "audio", and
    `is_keyframe` marks where decoding can start.

    Attributes:
        source: The source's name.
        stream: The stream that it belongs to. A new value means that the parameters have changed.
        streams: The video stream, and then the sound if there is any.
        pts: The container's own, like `dts` and `duration`. They start anew with each connection.
        time: Seconds from the source's first frame, as in `FrameInfo`. Sound is on the same
            timeline, which runs on across reconnections. With B-frames it does not always rise.
        wall_time: Unix seconds on this machine's clock, as in `FrameInfo`. For a stored video, it
            is `time` after the moment when the stored video was opened.
        sender_time: Unix seconds on the camera's clock, once RTCP has given that.
        connection: 0 at first, and one more after each reconnection or loop.
        number: How many packets of its stream came before it by this connection.
        follows_gap: Whole GOPs were dropped just before this keyframe.
        is_corrupt: The container knows that the packet is damaged.
        is_discard: An edit list hides its frame, though later frames may refer to it.
        side_data: FFmpeg's side data, as pairs of a name and bytes.
    """

    _made_by = "Demux, in place of Decode"

    source: str
    stream: StreamInfo = field(repr=False)
    streams: tuple[StreamInfo, ...] = field(repr=False)
    data: bytes = field(repr=False)
    pts: int | None
    dts: int | None
    duration: int = 0
    is_keyframe: bool
    time: float
    wall_time: float
    sender_time: float | None = None
    connection: int = 0
    number: int = 0
    follows_gap: bool = False
    is_corrupt: bool = False
    is_discard: bool = False
    side_data: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)
    # `DecodePackets` reads these two: the connection's facts, and how a stored video has ended.
    _opening: Any = field(default=None, repr=False, compare=False)
    _ending: Literal["whole", "cut"] | None = field(default=None, repr=False, compare=False)

    @property
    def kind(self) -> Literal["video", "audio"]:
        return self.stream.kind

    @property
    def nbytes(self) -> int:
        return len(self.data)

    @property
    def _is_live(self) -> bool:
        return self._opening is not None and self._opening.is_live

    def to_av(self) -> Any:
        """Return a copy as a PyAV packet. To mux it, set its `stream`."""
        packet = av_packet(self.data, self.is_keyframe, self.side_data)
        packet.pts, packet.dts, packet.duration = self.pts, self.dts, self.duration
        packet.time_base = self.stream.time_base
        if self.is_corrupt:
            packet.is_corrupt = True
        return packet


def codes_alike(one: StreamInfo, other: StreamInfo) -> bool:
    """A video's rate is only a guess, which is made again at each connection."""
    if one is other:
        return True
    rate = other.rate if one.kind == "video" else one.rate
    return replace(one, rate=rate, time_base=other.time_base) == other


def av_packet(data: bytes, is_keyframe: bool, side_data: tuple[tuple[str, bytes], ...]) -> Any:
    packet: Any = av.Packet(len(data))
    packet.update(data)
    packet.is_keyframe = is_keyframe
    for name, each in side_data:
        add_side_data(packet, name, each)
    return packet


def add_side_data(packet: Any, name: Any, data: bytes) -> None:
    make: Any = PacketSideData
    side_data = make(packet_sidedata_type_from_literal(name), len(data))
    side_data.update(data)
    packet.set_sidedata(side_data, True)


MATRIX = struct.Struct("=9i")
