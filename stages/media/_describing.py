"""Describes the streams of a source as plain values."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
from av.sidedata.sidedata import SideDataContainer

from stages.items._packet import MATRIX, StreamInfo
from stages.media.codec._codec import CodecTemplate
from stages.media.demux._demuxer import Demuxer, Packet
from stages.media.demux._nal import NalSyntax
from stages.media.demux._streams import ratio

# A camera is not read for long enough that FFmpeg would find this out by decoding.
_AAC_FRAME_SIZE = 1024


def describe_sound(stream: av.AudioStream) -> StreamInfo:
    context = stream.codec_context
    codec = context.codec.canonical_name
    return StreamInfo(
        kind="audio",
        codec=codec,
        time_base=ratio(stream.time_base),
        rate=Fraction(context.sample_rate),
        extradata=context.extradata or b"",
        format=context.format.name if context.format else None,
        layout=context.layout.name,
        frame_size=context.frame_size or (_AAC_FRAME_SIZE if codec == "aac" else 0),
    )


class VideoDescriber:
    """Keeps the description of one connection's video true.

    Args:
        first: The stream's first packets.

    Attributes:
        info: The description, as of the latest keyframe.
        is_intra_only: Every packet is a keyframe, whether or not it is flagged as one.
        decoder: The name of the decoder for what `bytes_of` gives.
        settings: The attributes which that decoder needs, and which `info` does not have.
    """

    def __init__(self, demuxer: Demuxer, template: CodecTemplate, first: Sequence[Packet]) -> None:
        self._template = template
        context, facts = demuxer.stream.codec_context, demuxer.facts
        self.facts, self.decoder = facts, context.name
        # Decoding a picture takes milliseconds, so it is done once at most.
        first_picture = functools.cache(lambda: self._first_picture(first))
        aspect = ratio(demuxer.stream.sample_aspect_ratio) or ratio(context.sample_aspect_ratio)
        self.info = StreamInfo(
            kind="video",
            codec=facts.codec,
            time_base=facts.time_base,
            rate=1 / facts.period,
            extradata=facts.extradata,
            format=context.pix_fmt,
            width=context.width,
            height=context.height,
            pixel_aspect=aspect or None,
            display_matrix=_display_matrix(demuxer, first_picture),
            reorder_depth=context.reorder_depth,
            color=(
                context.color_range,
                context.colorspace,
                context.color_primaries,
                context.color_trc,
            ),
        )
        self.settings: tuple[tuple[str, Any], ...] = (
            ("codec_tag", context.codec_tag),
            ("bits_per_coded_sample", context.bits_per_coded_sample),
            ("field_order", context.field_order),
            ("sample_aspect_ratio", ratio(context.sample_aspect_ratio)),
        )
        is_nal = facts.codec in ("h264", "hevc")
        self._nal = NalSyntax(facts.codec, facts.extradata) if is_nal else None
        self._parameter_sets: list[bytes] = []
        self._unwrapping: tuple[av.VideoCodecContext, av.VideoCodecContext] | None = None
        if facts.codec == "wrapped_avframe":
            self._start_unwrapping()
        self.is_intra_only = self.info.codec in ("rawvideo", "mjpeg")
        # FFmpeg describes the latest pictures that it has seen, or none, and not the first.
        if is_nal and (picture := first_picture()) is not None:
            self.info = replace(self.info, width=picture.width, height=picture.height)

    def bytes_of(self, packet: Packet) -> bytes:
        if self._unwrapping is None:
            return bytes(packet)
        decoder, encoder = self._unwrapping
        (picture,) = decoder.decode(packet)
        picture.pts = None
        return bytes(encoder.encode(picture)[0])

    def has_changed_at(self, keyframe: Packet) -> bool:
        """Whether `keyframe` brings other parameter sets. If so, `info` now describes those."""
        before = self.info
        extradata: bytes | None
        if keyframe.has_sidedata("new_extradata"):
            extradata = bytes(keyframe.get_sidedata("new_extradata"))
        elif (extradata := self._new_parameter_sets(keyframe)) is None:
            return False
        if (picture := self._first_picture([keyframe])) is not None:
            size: dict[str, Any] = {"width": picture.width, "height": picture.height}
            self.info = replace(before, extradata=extradata, format=picture.format.name, **size)
        return self.info != before

    def _new_parameter_sets(self, keyframe: Packet) -> bytes | None:
        """If the keyframe has other ones than the last, return the extradata to go with it."""
        if (nal := self._nal) is None:
            return None
        kinds = (*nal.parameter_sets, 32) if self.info.codec == "hevc" else nal.parameter_sets
        try:
            units = [bytes(u) for kind, u in nal.head(memoryview(keyframe)) if kind in kinds]
        except IndexError:
            return None  # The packet is damaged, which its decoder will report.
        units = [unit.rstrip(b"\0") for unit in units]
        if not units or units == self._parameter_sets:
            return None
        is_first, self._parameter_sets = not self._parameter_sets, units
        if is_first and self.info.width and all(unit in self.info.extradata for unit in units):
            return None
        if nal.prefix or not nal.has_parameter_sets(memoryview(keyframe)):
            return self.info.extradata
        return b"".join(b"\0\0\0\1" + unit for unit in units)

    def _first_picture(self, packets: Sequence[Packet]) -> av.VideoFrame | None:
        context = self._template.new_context(1)
        for packet in (*packets, None):
            with contextlib.suppress(av.FFmpegError):
                if pictures := context.decode(packet):
                    return pictures[0]
        return None

    def _start_unwrapping(self) -> None:
        """Some capture devices give pointers to pictures. Their pixels become raw video."""
        encoder: Any = av.CodecContext.create("rawvideo", "w")
        encoder.width, encoder.height = self.info.width, self.info.height
        encoder.pix_fmt, encoder.time_base = self.info.format, self.info.time_base
        self._unwrapping = self._template.new_context(1), encoder
        self.info = replace(self.info, codec="rawvideo")
        self.facts = replace(self.facts, codec="rawvideo")
        self.decoder, self.settings = "rawvideo", ()


def _display_matrix(
    demuxer: Demuxer, first_picture: Callable[[], av.VideoFrame | None]
) -> tuple[int, ...] | None:
    if not demuxer.quirks.may_turn:
        return None
    data = None
    if (side_data := getattr(demuxer.stream.codec_context, "coded_side_data", None)) is not None:
        data = side_data.get("display_matrix")
    elif (picture := first_picture()) is not None:  # PyAV 18 shows it only there.
        data = SideDataContainer(picture).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    return None if data is None else MATRIX.unpack_from(bytes(data))
