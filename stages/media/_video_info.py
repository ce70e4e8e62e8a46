"""The facts of a video, from its header and its first picture."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, final

import av

from stages._advice import advising
from stages.media._open_video import OpenVideo
from stages.media.codec._codec import Codec
from stages.media.codec._damage import no_frame_error
from stages.media.codec._decoder import Coding
from stages.media.codec._frames import FrameOptions, RunMaker
from stages.media.codec._pictures import PixelOptions
from stages.media.demux._demuxer import Demuxer, Packet
from stages.media.demux._sample_table import SampleTable
from stages.media.demux._scanner import Scanner
from stages.media.demux._streams import choose_sound, own_duration, ratio
from stages.media.io._access import Access
from stages.media.io._raw_bytes import RawBytes

_HALF_RATE = 24_000


@final
@advising(
    {
        "average_fps frame_rate avg_frame_rate": "that is fps",
        "num_frames nb_frames": "that is frame_count",
        "duration_seconds": "that is duration",
    }
)
@dataclass(frozen=True, slots=True, kw_only=True)
class VideoInfo:
    """The facts of the video stream that `Decode` would read.

    Attributes:
        stream: Its number among the video streams, as `stream=` takes it.
        width: That of the first frame, upright and cropped. So is `height`.
        pixel_aspect: The width of its pixels over their height.
        duration: The seconds from the first frame to the end of the last, or None if unknown.
        fps: The frames a second. Where the rate varies, it is an average or the usual rate.
        frame_count: The number of frames that a whole read gives, or None if nothing lists them.
        codec: FFmpeg's name for it, such as "h264".
        pixel_format: FFmpeg's name for how the pictures are coded, such as "yuv420p10le".
        hdr: The transfer is PQ or HLG.
        start_time: What the container's clock reads at the first frame, in seconds.
        audio_rate: The sound's samples a second, or None if there is no sound.
        audio_channels: Its channels, or 0.
    """

    stream: int
    width: int
    height: int
    pixel_aspect: float
    duration: float | None
    fps: float
    frame_count: int | None
    codec: str
    pixel_format: str
    hdr: bool
    start_time: float
    audio_rate: int | None
    audio_channels: int

    @property
    def has_audio(self) -> bool:
        """Whether the source has sound."""
        return self.audio_rate is not None


def declared_duration(demuxer: Demuxer) -> float | None:
    """Return the seconds that the header gives for the video stream itself, if it can be right."""
    facts = demuxer.facts
    return own_duration(demuxer.stream) if facts.duration and not facts.clock_may_jump else None


def describe_header(demuxer: Demuxer) -> dict[str, Any]:
    """Return the fields of `VideoInfo` that take no packet to know."""
    stream, facts, streams = demuxer.stream, demuxer.facts, demuxer.input.container.streams
    # Only a table of all the packets gives a true average.
    average = ratio(stream.average_rate) if demuxer.quirks.index == "samples" else 0
    sound_stream = choose_sound(demuxer.input.container)
    sound = None if sound_stream is None else sound_stream.codec_context
    return {
        "stream": [each.index for each in streams.video].index(stream.index),
        "duration": (own_duration(stream) or facts.duration) if facts.duration else None,
        "fps": float(average or 1 / facts.period),
        "codec": facts.codec,
        "audio_rate": sound.sample_rate if sound else None,
        "audio_channels": sound.channels if sound else 0,
    }


def describe_pictures(
    scanner: Scanner[Demuxer], coding: Coding, options: FrameOptions
) -> dict[str, Any]:
    """Return the fields of `VideoInfo` that the first picture decides. This uses up `scanner`."""
    first_pts = (
        scanner.peek_first_pts() if scanner.is_regular else scanner.demuxer.stream.start_time
    )
    with closing(Codec(coding.template)) as codec:
        picture = _empty_picture(scanner, codec) or _first_picture(scanner, codec)
        # These are the facts of the video, which is HDR whatever is done to its frames.
        as_stored = replace(
            options, pixels=replace(options.pixels, tone_map=False, background=None)
        )
        info = RunMaker(coding.shown, coding.facts, codec, as_stored).describe(picture)
    return {
        "width": info.width,
        "height": info.height,
        "pixel_aspect": info.pixel_aspect,
        "hdr": info.hdr,
        "pixel_format": picture.format.name,
        "start_time": float((first_pts or 0) * coding.facts.time_base),
    }


def _empty_picture(scanner: Scanner[Demuxer], codec: Codec) -> av.VideoFrame | None:
    """Give an H.264 or HEVC decoder only the headers of the first picture.

    What comes out has no pixels worth having, but it has the size, format, tags and rotation.
    """
    if (nal := scanner.inspector.nal) is None or scanner.first_packet is None:
        return None
    headers: Packet = av.Packet(nal.headers_only(memoryview(scanner.first_packet)))
    headers.is_keyframe = True
    codec.restart(1, None)
    codec.context.options |= {"ec": "0", "skip_loop_filter": "all"}  # Conceal nothing.
    pictures = (codec.decode(headers, 0) or []) + (codec.flush() or [])
    if not pictures:
        codec.close()
    return pictures[0] if pictures else None


def _first_picture(scanner: Scanner[Demuxer], codec: Codec) -> av.VideoFrame:
    codec.restart(1, None)
    demuxer, is_entry, pictures = scanner.demuxer, scanner.is_regular, None
    tail = scanner.tail()
    while not pictures and (frame := tail.read()) is not None:
        pictures = codec.decode(frame.packet, 0)
        if is_entry and not pictures:  # It needs no other packet, so the decoder need not wait.
            pictures, is_entry = codec.flush(), False
            codec.context.flush_buffers()
    if pictures := pictures or codec.flush():
        return pictures[0]
    raise demuxer.check_end() or no_frame_error(demuxer.shown, codec.error)


def describe_video(access: Access, stream: int | None) -> VideoInfo:
    pixels = PixelOptions(deblock=False)
    with closing(OpenVideo(_open(access, stream), pixels)) as video:
        video.find_start()
        fields = describe_header(video.demuxer)
        fields["frame_count"] = _listed_frames(video.scanner)
        options = FrameOptions(source=access.shown, pixels=pixels)
        return VideoInfo(**fields | describe_pictures(video.scanner, video.coding, options))


def _open(access: Access, stream: int | None) -> Demuxer:
    """Keep FFmpeg from decoding a picture, where the header and `describe_pictures` suffice."""
    is_mp4 = False
    # On a network, a further request would cost more than the decoding that it saves.
    if not access.is_remote:
        with closing(RawBytes(access)) as raw, suppress(OSError):  # Opening it will explain that.
            is_mp4 = raw.read_at(4, 4) == b"ftyp"
    if is_mp4:
        demuxer = Demuxer(access, stream, header_only=True)
        sound = choose_sound(demuxer.input.container)
        # HE-AAC may declare half its rate, and tell the truth only in its packets.
        if demuxer.facts.codec in ("h264", "hevc") and (
            sound is None or sound.codec_context.sample_rate > _HALF_RATE
        ):
            return demuxer
        demuxer.close()
    return Demuxer(access, stream)


def _listed_frames(scanner: Scanner[Demuxer]) -> int | None:
    demuxer = scanner.demuxer
    if not scanner.is_regular:
        return None
    scanner.peek_first_pts()  # This shows whether each packet is a frame, or there is only one.
    if demuxer.ended and demuxer.position == 1 and demuxer.check_end() is None:
        return 1
    table = SampleTable.of(scanner)
    return table.frame_count() if table is not None and table.is_all_there else None
