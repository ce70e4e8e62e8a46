"""The facts of a video."""

from contextlib import closing
from typing import Unpack

from stages._arguments import one_of
from stages.media._random_access import RandomAccess
from stages.media._video_info import VideoInfo, describe_video
from stages.media.codec._pictures import PixelOptions
from stages.media.io._interrupts import interruptibly
from stages.media.io._source import VideoSource
from stages.reader._arguments import OpenArguments, ReaderSource
from stages.reader._handle import Handle


def probe(
    source: VideoSource,
    *,
    exact: bool = False,
    stream: int | None = None,
    **arguments: Unpack[OpenArguments],
) -> VideoInfo:
    """Return the facts of the video that `Decode(source)` would read. It blocks.

    For H.264 and HEVC in an MP4 it decodes no picture, and for others the first. Without `exact`,
    `frame_count` is that of an MP4's table, if the file is whole and each packet is a frame, or 1
    for an image. `fps` is then the header's and not the average, and some containers give only the
    `duration` of all their streams together.

    Args:
        source: Anything that `Decode` takes, except an async stream. A one-shot stream is used up.
        exact: Count the frames, and measure the duration, where the header does not list them.
            That reads the whole video, and decodes it if its packets do not tell. Otherwise
            `frame_count` may be None, and `duration` is what the header says.
        stream: Which of the video streams, from 0.
        arguments: `on_damage`, `allow`, `verify`, `open_timeout`, `read_timeout`, `transport`,
            `format`, `options` and `spool_bytes`, as in `Decode`.

    Raises:
        DecodeError: It cannot be opened, or has no frame; or it is live, and `exact` is true.
        TruncatedError: With `exact`, it is cut short. `on_damage="skip"` counts what is there.
    """
    one_of("probe", "exact", exact, (True, False))
    opening = ReaderSource.checked("probe", source, stream, arguments, rereads=exact)
    if exact:
        handle = Handle(opening, PixelOptions(), opening.source.name, takes_streams=True)
        with closing(handle):
            return handle.call(RandomAccess.info)
    with closing(opening.access()) as access:
        return interruptibly(lambda: describe_video(access, opening.stream))
