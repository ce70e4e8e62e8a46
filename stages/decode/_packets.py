"""The decoder as a stage that takes packets."""

from collections.abc import Callable, Iterable
from typing import Literal, final

from stages._arguments import integer, one_of
from stages.decode._idle import IdleSources
from stages.decode._settings import FrameSettings
from stages.decode._source_decoder import SourceDecoder
from stages.items._color import ColorMatrix, ColorRange
from stages.items._frame import Frame
from stages.items._packet import Packet
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE, Background
from stages.media.plan._sampling import Sampling
from stages.motion._stage import Motion
from streamkit import ArgumentError, Stage, StageContext


@final
class DecodePackets(Stage[Packet, Frame]):
    """Decodes what `Demux` emits to the frames that `Decode` would give.

    Sound goes no further, except to a `VideoSink`. Each source has a decoder of its own, so this
    may follow a `Merge`. It never makes a live source wait: for a slow pipeline it drops frames,
    and if decoding itself is too slow, whole GOPs. The arguments that are not listed here are those
    of `Decode`, and apply to each source.

    It drops GOPs once it is 4 s behind, and passes over the rest of a GOP that lacks a packet. A
    file waits for the pipeline and would hold up the cameras behind it, so give files a stage of
    their own. For files alone `Decode` is faster, since it seeks and decodes GOPs side by side.
    Once `end`, `times` or `indices` want no more, the stage ends as `Take` does; after a `Merge` it
    counts that source's further packets as filtered.

    Args:
        motion: Mark the frames as this `Motion` would, and decode only keyframes while nothing
            moves. When one of them shows a change, the GOP before it is decoded after all.
        backlog: The frames that each live source keeps for a slow pipeline.

    With motion:
        An event starts at the same frame as with everything decoded, and its end may differ by a
        frame or two. The frames that are passed over count as filtered, and keep their indices.

        - A `ClipSink`'s `lag` must be longer than a GOP and the model's delay together.
        - Motion that begins and ends between two keyframes, and leaves no trace, is missed.
        - While it catches up, the decoder waits for the pipeline as long as it stays at twice real
          time. Then it drops frames, but never an event's first.
        - If a camera falls silent, the packets in hand are decoded within 6 s.
        - A stream with gradual refresh is all decoded. So is a GOP of over 1,024 frames or 32 MB.
        - It saves most when only a `Merge` stands after `Demux`, since the packets then travel a
          GOP at a time.
    """

    def __init__(
        self,
        *,
        fps: float | None = None,
        start: float | None = None,
        end: float | None = None,
        every: int | None = None,
        times: Iterable[float] | None = None,
        indices: Iterable[int] | None = None,
        keyframes: bool = False,
        motion: Motion | None = None,
        keep_frame: bool = False,
        color_matrix: ColorMatrix | None = None,
        color_range: ColorRange | None = None,
        deblock: bool = True,
        tone_map: bool = True,
        background: Background | None = WHITE,
        on_damage: Literal["raise", "skip"] | None = None,
        backlog: int = 4,
    ) -> None:
        owner = "DecodePackets"
        if not isinstance(motion, Motion | None):
            raise ArgumentError(f"{owner}: motion must be a Motion(...), not {motion!r}")
        if motion is not None and keyframes:
            raise ArgumentError(f"{owner}: motion and keyframes do not go together; give one")
        ways = {"fps": fps, "every": every, "times": times, "indices": indices}
        try:
            sampling = Sampling.checked(start, end, keyframes, **ways)
        except ArgumentError as error:
            raise ArgumentError(owner + str(error).removeprefix("Decode")) from None
        self._motion = motion
        self._settings = FrameSettings(
            sampling=sampling,
            pixels=PixelOptions.checked(
                owner, color_matrix, color_range, deblock, tone_map, background
            ),
            keep_frame=keep_frame,
            on_damage=one_of(owner, "on_damage", on_damage, (None, "raise", "skip")),
            backlog=integer(owner, "backlog", backlog),
        )

    async def work(self, context: StageContext[Packet, Frame]) -> None:
        idle = IdleSources()
        if self._motion is not None:
            context.offer(idle)

        def start(source: str, wake: Callable[[], None]) -> SourceDecoder:
            detector = None if self._motion is None else self._motion._new_detector(source)
            return SourceDecoder(self._settings, detector, idle, context, wake)

        await context.map_sources(start)
