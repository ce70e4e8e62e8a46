"""Describes a video with as little reading and decoding as its header allows."""

from contextlib import closing, suppress

from stages.media._open_video import OpenVideo
from stages.media._video_info import VideoInfo, describe_header, describe_pictures
from stages.media.codec._frames import FrameOptions
from stages.media.codec._pictures import PixelOptions
from stages.media.demux._demuxer import Demuxer
from stages.media.demux._sample_table import SampleTable
from stages.media.demux._scanner import Scanner
from stages.media.demux._streams import choose_sound
from stages.media.io._access import Access
from stages.media.io._raw_bytes import RawBytes

_HALF_RATE = 24_000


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
