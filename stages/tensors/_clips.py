"""Each source's tensors as clips."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import integer, one_of
from stages._limits import check_size
from stages.items._clip_batch import CLIP_LAYOUTS, ClipBatch, ClipLayout, clip_info
from stages.items._info import FrameInfo
from stages.items._tensor_batch import TensorBatch
from stages.tensors._base import checked_batch
from streamkit import Stage, StageContext

_Outcome = Literal["consumed", "filtered", "discarded"]


@final
class Clips(Stage[TensorBatch, ClipBatch]):
    """Stacks every `size` consecutive tensors of one source into a clip, for a video model.

    A clip is never short, and never mixes sources, tiles or sizes. Frames that end in no clip count
    as filtered. Each clip's info has its `span`, and so has the info of its result from `Infer`.

    A new clip also begins where time goes back. Frames count as discarded if the run stops before
    their clip is whole.

    Args:
        size: The frames in a clip.
        step: The frames from the start of one clip to that of the next; by default `size`.
        layout: "ntchw" as transformers takes it, "ncthw" as torchvision does, or "nthwc". By
            default, each frame keeps the layout that it has.
        batch_size: The clips in a batch, which are all of one source. Its last batch may be short.
    """

    def __init__(
        self,
        size: int,
        *,
        step: int | None = None,
        layout: ClipLayout | None = None,
        batch_size: int = 1,
    ) -> None:
        self._size = integer("Clips", "size", size, most=1 << 31)
        self._step = self._size if step is None else integer("Clips", "step", step)
        self._layout = one_of("Clips", "layout", layout, (None, *CLIP_LAYOUTS))
        self._batch_size = integer("Clips", "batch_size", batch_size)

    async def work(self, context: StageContext[TensorBatch, ClipBatch]) -> None:
        # A source has several tracks if its frames were cut into tiles, or come from many videos.
        sources: dict[str, dict[object, _ClipSource]] = defaultdict(dict)
        unsettled = 0

        def settle(outcome: _Outcome, frames: int) -> None:
            nonlocal unsettled
            frames = min(frames, unsettled)
            unsettled -= frames
            context.settle(outcome, frames)

        async def emit(track: _ClipSource) -> None:
            if track.clips:
                clips, track.clips = track.clips, []
                frames, track.clipped = track.clipped, 0
                layout = self._layout or track.layout
                batch = await context.queue.run(_stacked, clips, layout, threads=1)
                del clips
                settle("consumed", frames)
                await context.emit(batch)

        async def finish(track: _ClipSource) -> None:
            await emit(track)
            settle("filtered", track.waiting)

        async def take(item: TensorBatch) -> None:
            nonlocal unsettled
            batch = checked_batch("Clips", item)
            check_size("Clips", self._size, batch.array[:1].nbytes)
            unsettled += context.hold()
            tracks = sources[context.source]
            for frame in _frames_of(batch):
                key = frame.info.source, frame.info.region
                if (track := tracks.get(key)) is None or not track.goes_on_with(frame):
                    if track is not None:
                        await finish(track)
                    track = tracks[key] = _ClipSource(self._size, self._step, frame, batch)
                if not track.add(frame):
                    settle("filtered", 1)
                if len(track.clips) == self._batch_size:
                    await emit(track)

        async def end_source(source: str, error: BaseException | None) -> None:
            for track in sources.pop(source, {}).values():
                await finish(track)

        try:
            await context.each(take, source_ended=end_source)
        finally:
            settle("discarded", unsettled)


class _ClipFrame(NamedTuple):
    planes: NDArray[Any]  # a (C, H, W) view, whatever the batch's layout
    info: FrameInfo


def _frames_of(batch: TensorBatch) -> Iterator[_ClipFrame]:
    return map(_ClipFrame, batch._as_nchw(), batch.infos)


class _ClipSource:
    """A run of frames that may share a clip.

    Attributes:
        clips: Those that are complete, and wait for their batch.
        clipped: How many frames are in those clips, and in no earlier one.
        waiting: How many frames wait for their first clip to be complete.
    """

    def __init__(self, size: int, step: int, first: _ClipFrame, batch: TensorBatch) -> None:
        self.layout: ClipLayout = "ntchw" if batch.layout == "nchw" else "nthwc"
        self.clips: list[tuple[_ClipFrame, ...]] = []
        self.clipped = self.waiting = self._count = 0
        self._size, self._step = size, step
        self._recent: deque[_ClipFrame] = deque(maxlen=size)
        self._kind = first.planes.shape, first.planes.dtype
        self._time = first.info.time

    def goes_on_with(self, frame: _ClipFrame) -> bool:
        """Time goes back only when a video starts again."""
        is_alike = (frame.planes.shape, frame.planes.dtype) == self._kind
        return is_alike and frame.info.time >= self._time

    def add(self, frame: _ClipFrame) -> bool:
        """Return False if the frame falls in the gap between two clips."""
        self._time = frame.info.time
        self._count += 1
        if (self._count - 1) % self._step >= self._size:
            return False
        self._recent.append(frame)
        self.waiting += 1
        if self._count >= self._size and (self._count - self._size) % self._step == 0:
            self.clips.append(tuple(self._recent))
            self.clipped, self.waiting = self.clipped + self.waiting, 0
            for _ in range(min(self._step, self._size)):
                self._recent.popleft()
        return True


def _stacked(clips: list[tuple[_ClipFrame, ...]], layout: ClipLayout) -> ClipBatch:
    first = clips[0][0].planes
    check_size("Clips", len(clips) * len(clips[0]), first.nbytes)
    sizes = dict(zip("ntchw", (len(clips), len(clips[0]), *first.shape), strict=True))
    array = np.empty([sizes[axis] for axis in layout], first.dtype)
    for target, clip in zip(array.transpose(*map(layout.index, "ntchw")), clips, strict=True):
        for planes, frame in zip(target, clip, strict=True):
            planes[...] = frame.planes
    infos = [clip_info([frame.info for frame in clip]) for clip in clips]
    return ClipBatch(array, infos, layout=layout)
