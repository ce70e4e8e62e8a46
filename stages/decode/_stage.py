"""The decoder as a source."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Never, final

from stages._arguments import is_number, one_of, seconds
from stages._color import BLACK, MATRICES, ColorMatrix, ColorRange
from stages._frame import Frame
from stages._info import FrameInfo
from stages.decode._planes import PlaneReader
from stages.decode._reader import VideoReader, without_password
from stages.decode._timeline import Sampler
from streamkit import ArgumentError, Producer, StageContext


@final
class Decode(Producer[Frame]):
    """Decodes a video to upright NV12 frames.

    Args:
        source: A path, or a URL that FFmpeg can open.
        name: The source's name; by default the path, or the URL without its password.
        fps: Take the first frame at or after each tick of this rate, counted from `start`. No
            frame is repeated. Frames that are passed over count as filtered.
        start: Take no frame before this many seconds from the first.
        end: Take no frame from this time on.
        keep_frame: Keep each frame in `info.frame`, for drawing and cropping later.
        color_matrix: Use this in place of the video's tag. Untagged video is "bt601".
        color_range: Use this in place of the video's tag. Untagged video is "limited".
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        name: str | None = None,
        fps: float | None = None,
        start: float | None = None,
        end: float | None = None,
        keep_frame: bool = False,
        color_matrix: ColorMatrix | None = None,
        color_range: ColorRange | None = None,
    ) -> None:
        location = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
        if not location or "\0" in location:
            raise ArgumentError(f"Decode: source must be a path or a URL, not {source!r:.80}")
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentError(f"Decode: name must be a non-empty string, not {name!r}")
        if fps is not None and not (is_number(fps) and fps > 0):
            raise ArgumentError(f"Decode: fps must be a number above 0, not {fps!r}")
        seconds("Decode", "start", start)
        seconds("Decode", "end", end)
        if end is not None and end < (start or 0):
            raise ArgumentError(f"Decode: end ({end}) must not be before start ({start})")
        self._location = location
        self._name = name or without_password(location)
        self._sampling = fps, start, end
        self._keep_frame = keep_frame
        self._matrix = one_of("Decode", "color_matrix", color_matrix, (None, *MATRICES))
        self._levels = one_of("Decode", "color_range", color_range, (None, *BLACK))

    def default_name(self) -> str:
        return self._name

    async def work(self, context: StageContext[Never, Frame]) -> None:
        await context.emit_from(self._frames(context))

    def _frames(self, context: StageContext[Never, Frame]) -> Iterator[Frame]:
        reader, sampler = VideoReader(self._location), Sampler(*self._sampling)
        planes_of = PlaneReader(self._matrix, self._levels).read
        source, now = context.source, context.device.now
        try:
            for index, (picture, time) in enumerate(reader.pictures()):
                if context.stopping:
                    context.count("discarded")
                    return
                if (past := sampler.is_past(time)) or not sampler.takes(time):
                    context.count("filtered")
                    if past:
                        return
                    continue
                planes, matrix, levels = planes_of(picture)
                height, width = planes[0].shape
                info = FrameInfo(
                    source=source,
                    time=float(time),
                    index=index,
                    arrived=now(),
                    width=width,
                    height=height,
                )
                if self._keep_frame:  # a twin, since a frame in its own info would be a cycle
                    info = replace(info, frame=Frame._from_planes(planes, matrix, levels, info))
                yield Frame._from_planes(planes, matrix, levels, info)
        finally:
            reader.close()
