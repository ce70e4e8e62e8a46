"""An FFmpeg filter graph as a stage."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, final

import av

from stages._arguments import integer
from stages.filters._graph import GraphError
from stages.filters._source_filter import Progress, SourceFilter
from stages.filters._syntax import parse_graph
from stages.items._frame import Frame
from stages.media.demux._refusals import MAX_PIXELS
from streamkit import ArgumentError, InputError, Stage, StageContext


@final
class VideoFilter(Stage[Frame, Frame]):
    """Runs an FFmpeg filter graph on each source's frames, at their own depth and subsampling.

    Each source has a graph of its own. That is flushed at the source's end, and is flushed and
    built again when the frames change their size or format, reconnect, or go back in time.

    A result has the time that the filters gave it, and the index of the frame that it was made
    from. A frame of which no result is made counts as filtered. What the filters note on a frame is
    in its `info.values`, by names such as "lavfi.scd.score": a float, or else text.

    A filter that changes the size makes a new source frame, since nothing says where it moved each
    pixel. So `info.geometry` leads back to the filter's result.

    Args:
        graph: As for ffmpeg's -vf, with one input and one output, such as "bwdif". This text must
            be trusted: filters can read and write files, and reach the network.
        max_pixels: No filter may make a larger picture. By default, the largest that is decoded.

    Raises:
        ArgumentError: The syntax is bad, or a filter is unknown, or one that needs a frame rate has
            no "fps" before it. Bad options and labels are found at the first frame.
    """

    def __init__(self, graph: str, *, max_pixels: int = MAX_PIXELS) -> None:
        if not isinstance(graph, str) or "\0" in graph:
            raise ArgumentError(f"VideoFilter: graph must be text such as 'bwdif', not {graph!r}")
        try:
            self._filters = parse_graph(graph)
        except ValueError as error:
            raise _bad_graph(graph, error) from None
        self._text = graph
        self._max_pixels = integer("VideoFilter", "max_pixels", max_pixels)

    async def work(self, context: StageContext[Frame, Frame]) -> None:
        run = _FilterRun(
            context, self._text, partial(SourceFilter, self._filters, self._max_pixels)
        )
        try:
            await context.each(run.take, source_ended=run.end_source)
        finally:
            run.discard()


def _bad_graph(text: str, reason: Exception) -> ArgumentError:
    return ArgumentError(f"VideoFilter: bad graph {text!r}: {reason}")


class _FilterRun:
    """The graphs of one run, and the count of the frames that each holds."""

    def __init__(
        self, context: StageContext[Frame, Frame], text: str, start: Callable[[Frame], SourceFilter]
    ) -> None:
        self._context = context
        self._text = text
        self._start = start
        self._graphs: dict[str, SourceFilter] = {}
        self._held: Counter[str] = Counter()
        context.queue.defer(self._graphs.clear)

    async def take(self, frame: Frame) -> None:
        if not isinstance(frame, Frame):
            raise InputError(f"VideoFilter: needs a Frame, not {type(frame).__name__}")
        source = self._context.source
        if source in self._graphs and not self._graphs[source].takes(frame):
            await self.end_source(source, None)
        if source not in self._graphs:
            self._settle(source, "failed", self._held[source])
            self._graphs[source] = self._start(frame)
        progress = await self._step(source, SourceFilter.feed, frame)
        self._held[source] += self._context.hold()
        await self._pass_on(source, progress)

    async def end_source(self, source: str, error: BaseException | None) -> None:
        if source in self._graphs:
            await self._pass_on(source, await self._step(source, SourceFilter.end))
            await self._context.queue.run(self._graphs.__delitem__, source)
        self._settle(source, "failed", self._held[source])
        self._held.pop(source, None)

    def discard(self) -> None:
        self._context.settle("discarded", self._held.total())

    async def _pass_on(self, source: str, progress: Progress) -> None:
        while True:
            self._settle(source, "consumed", progress.consumed)
            self._settle(source, "filtered", progress.filtered)
            while progress.frames:
                await self._context.emit(progress.frames.pop(0))
            if not progress.has_more:
                return
            progress = await self._step(source, SourceFilter.take)

    async def _step(self, source: str, step: Callable[..., Progress], *arguments: Any) -> Progress:
        """A graph whose step fails or times out is given up, with the frames that it holds."""
        graph = self._graphs.pop(source)
        try:
            progress = await self._context.queue.run(step, graph, *arguments, threads=1)
        except GraphError as error:
            raise _bad_graph(self._text, error) from None
        except (av.FFmpegError, ValueError) as error:
            raise InputError(
                f"VideoFilter: {self._text!r} fails on the {graph.shown} frames of {source!r}: "
                f"{getattr(error, 'strerror', None) or error}"
            ) from None
        self._graphs[source] = graph
        return progress

    def _settle(
        self, source: str, outcome: Literal["consumed", "filtered", "failed"], frames: int
    ) -> None:
        self._held[source] -= frames
        self._context.settle(outcome, frames)
