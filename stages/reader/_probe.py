"""The facts of a video."""

from contextlib import closing
from typing import Unpack

from stages._arguments import one_of
from stages.media._probing import describe_video
from stages.media._random_access import RandomAccess
from stages.media._video_info import VideoInfo
from stages.media.codec._pictures import PixelOptions
from stages.media.io._source import VideoSource
from stages.reader._arguments import OpenArguments, Opening


def probe(
    source: VideoSource,
    *,
    exact: bool = False,
    stream: int | None = None,
    **arguments: Unpack[OpenArguments],
) -> VideoInfo:
    """Return the facts of the video that `Decode(source)` would read. It blocks.

    Args:
        source: Anything that `Decode` takes, except an async stream. A one-shot stream is used up.
        exact: Count the frames, and measure the duration, where the header does not list them.
            That reads the whole video, and decodes it if its packets do not tell. Otherwise
            `frame_count` may be None, and `duration` is what the header says.
        stream: Which of the video streams, from 0.
        arguments: `allow`, `verify`, `open_timeout`, `read_timeout`, `transport`, `format` and
            `options`, as in `Decode`.

    Raises:
        DecodeError: It cannot be opened, or has no frame; or it is live, and `exact` is true.
    """
    one_of("probe", "exact", exact, (True, False))
    opening = Opening.checked("probe", source, stream, arguments, rereads=exact)
    with closing(opening.access()) as access:
        if not exact:
            return describe_video(access, opening.stream)
        name = opening.source.name
        with closing(RandomAccess(access, opening.stream, PixelOptions(), name, bool)) as video:
            return video.info()
