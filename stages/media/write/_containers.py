"""What each kind of file or stream can hold. A track that it cannot hold is converted."""

import functools
import io
from dataclasses import dataclass

import av

from stages.items._packet import Packet, StreamInfo
from stages.media.write._muxer import Muxer

_MP4_VIDEO = ("h264", "hevc", "av1", "vp9", "mpeg4", "mpeg2video", "mpeg1video", "mjpeg")
_MOV_VIDEO = ("h264", "hevc", "mpeg4", "mpeg2video", "mjpeg", "prores", "png")
_MPEG_SOUND = ("aac", "mp3", "mp2", "ac3", "eac3", "alac")
_G711_AND_G722 = ("pcm_alaw", "pcm_mulaw", "adpcm_g722")
# RTP cannot divide a packet of Opus, and this is the most that FFmpeg sends in one.
_RTP_PAYLOAD = 1460


@dataclass(frozen=True)
class Container:
    """A kind of output.

    Attributes:
        name: What messages call it.
        format: FFmpeg's name for it.
        video_codecs: Those whose packets may be copied into it. So are `sound_codecs`.
        video_encoders: The first is the usual one. The others serve lossless formats that it lacks.
        sound_encoder: None if it has no sound.
    """

    name: str
    format: str
    video_codecs: tuple[str, ...]
    sound_codecs: tuple[str, ...]
    video_encoders: tuple[str, ...] = ("libx264",)
    sound_encoder: str | None = "aac"

    @property
    def is_mp4(self) -> bool:
        """MP4 and MOV alone have an edit list, a rotation and a pixel aspect that all heed."""
        return self.format in ("mp4", "mov")

    def keeps_aspect(self, codec: str) -> bool:
        """PyAV can tell only an MP4 that pixels are not square. Elsewhere the codec has to."""
        return self.is_mp4 or codec in ("h264", "hevc")

    def holds(self, stream: StreamInfo) -> bool:
        """Whether packets of this stream can be copied, and will be played rightly."""
        if stream.kind == "video":
            is_upright = self.is_mp4 or not _is_turned(stream)
            is_shaped = self.keeps_aspect(stream.codec) or stream.pixel_aspect in (None, 1)
            return stream.codec in self.video_codecs and is_upright and is_shaped
        if stream.codec not in self.sound_codecs or not stream.rate:
            return False
        if self.format == "rtsp":
            return stream.codec != "opus" or stream.layout in ("mono", "stereo")
        return _is_accepted(self.format, stream)

    def holds_packet(self, sound: Packet) -> bool:
        is_long = sound.stream.codec == "opus" and sound.nbytes > _RTP_PAYLOAD
        return not (self.format == "rtsp" and is_long)


MP4 = Container("MP4", "mp4", _MP4_VIDEO, (*_MPEG_SOUND, "opus", "flac"), ("libx264", "libx264rgb"))
FILES = {
    "mp4": MP4,
    "mov": Container("MOV", "mov", _MOV_VIDEO, _MPEG_SOUND, MP4.video_encoders),
    "mkv": Container(
        "Matroska",
        "matroska",
        (*_MP4_VIDEO, "vp8", "prores", "ffv1"),
        (*MP4.sound_codecs, "vorbis", "dts", "pcm_s16le", "pcm_s24le"),
        (*MP4.video_encoders, "ffv1"),
    ),
    "webm": Container(
        "WebM", "webm", ("vp8", "vp9", "av1"), ("opus", "vorbis"), ("libvpx-vp9",), "libopus"
    ),
    "gif": Container("GIF", "gif", (), (), ("gif",), None),
}
"""By the ending of a file's name."""
HLS = Container("HLS", "mpegts", ("h264", "hevc"), ("aac", "mp3"))
RTSP = Container(
    "RTSP", "rtsp", ("h264", "hevc"), ("aac", "opus", "mp3", "mp2", "pcm_s16be", *_G711_AND_G722)
)


def _is_turned(video: StreamInfo) -> bool:
    if video.display_matrix is None:
        return False
    a, b, _, _, d, *_ = video.display_matrix
    return abs(b) > abs(a) or a < 0 or d < 0


@functools.lru_cache(256)
def _is_accepted(format: str, sound: StreamInfo) -> bool:
    """Sound that FFmpeg refuses must not cost the video, so it is tried in a file of its own."""
    try:
        Muxer(io.BytesIO(), format, {}, (sound,), 0).close()
    except (av.FFmpegError, ValueError):
        return False
    return True
