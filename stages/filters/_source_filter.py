"""Puts a stretch of one source's frames through a graph, and says what became of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import av

from stages.filters._graph import (
    TICKS_PER_SECOND,
    FilterGraph,
    marked_as_interlaced,
    pixel_aspect_in,
)
from stages.filters._syntax import NEEDS_RATE, FilterText
from stages.items._frame import Frame
from stages.items._info import FrameInfo, Geometry, with_values
from stages.media.codec._av_frames import PRIMARIES, TRANSFERS, picture_of
from stages.media.codec._field_order import FieldOrder
from stages.media.codec._pictures import UPRIGHT, PictureSpec, PixelOptions, PlaneReader
from stages.media.demux._streams import Crop
from stages.transform._geometry import pixel_aspect_of

_FRAMES_AT_ONCE = 4  # A filter may make frames without end, so they are taken a few at a time.


class Progress(NamedTuple):
    """What one step gave.

    Attributes:
        consumed: How many input frames have just had their first result.
        filtered: How many the graph has just let go of, with no result.
        has_more: More results may be ready.
    """

    frames: list[Frame]
    consumed: int
    filtered: int
    has_more: bool


@dataclass(frozen=True, eq=False)
class _Tag:
    """Travels with a picture as its `opaque`, and dies when FFmpeg frees the last copy of that."""

    number: int
    info: FrameInfo
    freed: list[int]

    def __del__(self) -> None:
        self.freed.append(self.number)


class SourceFilter:
    """Serves frames that are like the first and go forward in time. Only `takes` does not block."""

    def __init__(self, filters: Sequence[FilterText], max_pixels: int, first: Frame) -> None:
        self._filters = filters
        self._max_pixels = max(max_pixels, first.width * first.height)
        self._graph: FilterGraph | None = None
        self._kind, self._size = _kind_of(first), (first.width, first.height)
        self.shown = f"{first.width}x{first.height} {first._format.name}"
        self._latest = first.info
        self._reader = PlaneReader()
        self._field_order = FieldOrder()
        self._fed = 0
        self._unsettled: dict[int, FrameInfo] = {}  # The inputs with no outcome yet, by number.
        self._freed: list[int] = []
        self._aspects: dict[tuple[int, int], float] = {}

    def takes(self, frame: Frame) -> bool:
        return _kind_of(frame) == self._kind and frame.info.time >= self._latest.time

    def feed(self, frame: Frame) -> Progress:
        picture = picture_of(frame, TICKS_PER_SECOND)
        # The next frame's time is not known yet, so a frame is taken to last as long as the last.
        picture.duration = _ticks(frame.info) - _ticks(self._latest)
        picture.opaque = _Tag(self._fed, frame.info, self._freed)
        if self._graph is None:
            self._graph = self._new_graph(picture, pixel_aspect_of(frame.info))
        if frame.info.interlaced:
            picture = marked_as_interlaced(picture, frame.info.bottom_field_first)
        self._graph.push(picture)
        self._unsettled[self._fed] = self._latest = frame.info
        self._fed += 1
        del picture
        return self.take()

    def end(self) -> Progress:
        """End the input. Once no more results are ready, every frame has had its outcome."""
        if self._graph is not None:
            self._graph.push(None)
        return self.take()

    def take(self) -> Progress:
        """Return the next results."""
        frames: list[Frame] = []
        before, graph = len(self._unsettled), self._graph
        while graph and len(frames) < _FRAMES_AT_ONCE and (picture := graph.pull()) is not None:
            frames.append(self._to_frame(picture, self._settle_origin(picture)))
        consumed, has_more = before - len(self._unsettled), len(frames) == _FRAMES_AT_ONCE
        while self._freed and not has_more:
            self._unsettled.pop(self._freed.pop(), None)
        if graph and graph.has_ended:
            self._unsettled.clear()
        return Progress(frames, consumed, before - consumed - len(self._unsettled), has_more)

    def _new_graph(self, like: av.VideoFrame, pixel_aspect: float) -> FilterGraph:
        try:
            return FilterGraph(self._filters, like, pixel_aspect, self._max_pixels)
        except av.FFmpegError:
            FilterGraph(
                self._filters, like, pixel_aspect
            )  # This raises if the size is not the cause.
            raise self._too_large() from None

    def _too_large(self) -> ValueError:
        return ValueError(
            f"a filter would make pictures over the limit of {self._max_pixels:,} pixels; "
            "max_pixels raises that"
        )

    def _settle_origin(self, picture: av.VideoFrame) -> FrameInfo:
        """Return the info of the input that a result was made from, which now has its outcome."""
        tag, picture.opaque = picture.opaque, None
        if isinstance(tag, _Tag):
            self._unsettled.pop(tag.number, None)
            return tag.info
        # Filters that join pictures, such as hstack, keep the time but not the tag.
        for number, info in self._unsettled.items():
            if _time_of(picture, info) == info.time:
                return self._unsettled.pop(number)
        return replace(self._latest, index=None)

    def _to_frame(self, picture: av.VideoFrame, origin: FrameInfo) -> Frame:
        if picture.width * picture.height > self._max_pixels:  # A size may change by the frame.
            raise self._too_large()
        spec = PictureSpec.of(picture, PixelOptions(), Crop(), UPRIGHT)
        planes, size = self._reader.read(picture, spec), (picture.width, picture.height)
        info = replace(
            origin,
            time=_time_of(picture, origin),
            interlaced=picture.interlaced_frame,
            bottom_field_first=self._field_order.is_bottom_first(picture),
            color_transfer=TRANSFERS.get(picture.color_trc),
            color_primaries=PRIMARIES.get(picture.color_primaries),
        )
        if metadata := picture.metadata:
            info = with_values(info, {name: _value_of(text) for name, text in metadata.items()})
        is_part = origin.geometry != Geometry() or size != (origin.width, origin.height)
        if size != self._size or not is_part:
            # Nothing says where a filter has moved a pixel to, so its result is a new source frame.
            if size not in self._aspects:
                self._aspects = {size: pixel_aspect_in(picture, origin.pixel_aspect)}
            info = replace(
                info,
                width=picture.width,
                height=picture.height,
                pixel_aspect=self._aspects[size],
                region=None,
                geometry=Geometry(),
                frame=None,
            )
            if origin.frame is not None:
                twin = Frame._from_planes(planes, spec.matrix, spec.levels, info, spec.format)
                info = replace(info, frame=twin)
        return Frame._from_planes(planes, spec.matrix, spec.levels, info, spec.format)


def _kind_of(frame: Frame) -> tuple[object, ...]:
    """Return all that must stay the same for the life of a graph."""
    tags, info = (frame._format, frame.color_matrix, frame.color_range), frame.info
    return frame.width, frame.height, *tags, pixel_aspect_of(info), info.connection


def _value_of(text: str) -> float | str:
    """FFmpeg's metadata is all text, and nearly all of that is numbers."""
    try:
        return float(text)
    except ValueError:
        return text


def _ticks(info: FrameInfo) -> int:
    return round(info.time * TICKS_PER_SECOND)


def _time_of(picture: av.VideoFrame, origin: FrameInfo) -> float:
    """Return a result's time, which is exactly its origin's if the filters have not changed it."""
    if picture.pts is None or not (base := picture.time_base):
        return origin.time
    if abs(picture.pts) >= 2**61:  # FFmpeg's arithmetic gives this when it divides by a rate of 0.
        raise ValueError(f"a filter {NEEDS_RATE}")
    time = Fraction(picture.pts * base.numerator, base.denominator)
    return origin.time if time * TICKS_PER_SECOND == _ticks(origin) else float(time)
