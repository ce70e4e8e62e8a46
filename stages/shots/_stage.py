"""Finding shots as a stage."""

from typing import final

from stages._arguments import is_number
from stages.items._frame import Frame
from stages.items._frame_run import FrameRun
from stages.items._info import FrameInfo
from stages.items._shot import Shot
from stages.shots._finder import ShotFinder
from stages.shots._measures import THUMBNAIL
from stages.transform._renderer import Renderer
from stages.transform._specs import RenderSpec, ResizeOffer
from streamkit import ArgumentError, InputError, Stage, StageContext

# Frames are measured once this many wait, or this many bytes. A live source's do not wait.
_LOT_FRAMES, _LOT_BYTES = 64, 6_000_000


@final
class Shots(Stage[Frame, Shot]):
    """Emits a `Shot` for each stretch between cuts, fades and dissolves. It needs no model.

    Each frame of a source is in exactly one shot, so a fade or a dissolve is divided in its middle.
    Black or white that lasts a second is a shot of its own. A flash, a change of the light and a
    fast pan begin none. A source starts afresh when it reconnects or goes back in time.

    A shot comes out 56 frames after its end, or a little later for a stored video. Straight after
    a decoder, the frames are shrunk as they are decoded.

    A flash, a dropout or an insert may last a quarter of a second, and a dissolve about 64 frames.
    While the camera moves, that is about 32, and the middle may be missed by a few frames. A wipe
    begins no shot, nor does a jump cut that leaves most of the picture as it was. Two frames are
    compared by the correlation of their detail, at the shift that fits best. A shot is no single
    frame's result, so in a `Fork` each branch must end in a sink or a `Reduce`.

    Args:
        threshold: How different two scenes must be, from 0 to 1. A lower one also finds cuts
            between similar views, and is more easily fooled by what moves.
    """

    def __init__(self, *, threshold: float = 0.6) -> None:
        if not (is_number(threshold) and 0 < threshold < 1):
            raise ArgumentError(f"Shots: threshold must be between 0 and 1, not {threshold!r}")
        self._threshold = float(threshold)

    async def work(self, context: StageContext[Frame, Shot]) -> None:
        context.offer(ResizeOffer(THUMBNAIL, _LOT_FRAMES))
        tracks: dict[str, _ShotTrack] = {}

        async def measure(track: _ShotTrack, *, ends: bool) -> None:
            for shot in await context.queue.run(track.measure, track.take(), ends, threads=1):
                await context.emit(shot, of_earlier=True)

        async def end_source(source: str, error: BaseException | None) -> None:
            if (track := tracks.pop(source, None)) is not None:
                await measure(track, ends=True)

        async def take(item: Frame | FrameRun) -> None:
            if isinstance(item, FrameRun):
                context.count_fused(len(item))
                first, last = item.infos[0], item.infos[-1]
            elif isinstance(item, Frame):
                first = last = item.info
            else:
                raise InputError(f"Shots: needs a Frame, not {type(item).__name__}")
            source = context.source
            if source in tracks and not tracks[source].goes_on_with(first):
                await end_source(source, None)
            if (track := tracks.get(source)) is None:
                track = tracks[source] = _ShotTrack(first.source, self._threshold)
            if track.add(item, last):
                await measure(track, ends=False)

        await context.each(take, source_ended=end_source)


class _ShotTrack:
    """One source's frames that wait to be measured. Only `measure` blocks."""

    def __init__(self, source: str, threshold: float) -> None:
        self._finder = ShotFinder(source, threshold)
        self._renderer = Renderer(RenderSpec(THUMBNAIL, None))
        self._waiting: list[Frame | FrameRun] = []
        self._count = self._nbytes = 0
        self._latest = source, 0, 0.0

    def goes_on_with(self, info: FrameInfo) -> bool:
        source, connection, time = self._latest
        return (info.source, info.connection) == (source, connection) and info.time >= time

    def add(self, item: Frame | FrameRun, last: FrameInfo) -> bool:
        """Return whether it is time to measure."""
        self._waiting.append(item)
        self._latest = last.source, last.connection, last.time
        self._count += len(item) if isinstance(item, FrameRun) else 1
        self._nbytes += item.nbytes
        is_live = last.wall_time is not None
        return is_live or self._count >= _LOT_FRAMES or self._nbytes >= _LOT_BYTES

    def take(self) -> list[Frame | FrameRun]:
        items, self._waiting, self._count, self._nbytes = self._waiting, [], 0, 0
        return items

    def measure(self, items: list[Frame | FrameRun], ends: bool) -> list[Shot]:
        resize = self._renderer.resize
        runs = [resize(FrameRun.of(item)) if isinstance(item, Frame) else item for item in items]
        return self._finder.add(runs, are_last=ends)
