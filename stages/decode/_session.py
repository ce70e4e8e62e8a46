"""Joins the media core to a stage, for one source of `Decode` or `DecodePackets`."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

from stages.decode._settings import FrameSettings
from stages.items._frame import Frame
from stages.items._frame_run import ComingRun, FrameRun
from stages.media._forward import ForwardRead, ReadSetup
from stages.media._packet_feed import PacketFeed
from stages.media.codec._damage import Damage, DamagePolicy
from stages.media.codec._decoder import Decoder
from stages.media.codec._frames import FrameOptions
from stages.media.codec._planned import Decoded
from stages.media.demux._demuxer import Demuxer, Interrupted, PacketSource
from stages.media.demux._timeline import Timeline
from stages.media.io._access import Access
from stages.media.io._options import raises_at_damage
from stages.media.plan._sampling import Sampler
from stages.transform._renderer import Renderer, RunJoiner
from stages.transform._specs import RenderSpec, ResizeOffer
from streamkit import InputError, StageContext

Item = Frame | FrameRun
"""What a decoder emits: a frame, or a run that it has resized for the `Resize` that comes next."""
Step = Item | Damage | None

# A run that is being joined ends after this many steps that add nothing, so that a stop is quick.
_MOST_EMPTY_STEPS = 8


class Session:
    """Opens the source, and opens it again after a reconnection. Its methods block.

    Args:
        count: Is told what has become of frames that are not emitted. Any thread may call it.
        stopping: If this says yes, reading raises `Interrupted`.

    Attributes:
        read: The latest opening, which may have been closed.
        policy: What to do about the damage in that opening.
        offer: That of the `Resize` whose work the decoders do.
    """

    policy: DamagePolicy

    def __init__(
        self,
        settings: FrameSettings,
        context: StageContext[Any, Frame],
        count: Callable[[Literal["filtered", "failed"], int], None],
        stopping: Callable[[], bool],
    ) -> None:
        self.settings = settings
        self.context = context
        self.sampler = Sampler(settings.sampling)
        self.read: ForwardRead | None = None
        self.offer: ResizeOffer | None = None
        self._count = count
        self._stopping = stopping
        self._renderer: Renderer | None = None

    def open(
        self,
        source: str,
        access: Access | PacketFeed,
        stream: int | None,
        timeline_for: Callable[[PacketSource], Timeline],
        on_open: Callable[[Demuxer, Timeline], None] | None = None,
    ) -> ForwardRead:
        """`source` is the name for the frames' infos."""
        self._source = source
        setup = ReadSetup(
            access=access,
            stream=stream,
            pixels=self.settings.pixels,
            stopping=self._stopping,
            on_unwanted=partial(self._count, "filtered"),
            on_open=on_open,
        )
        read = self.read = ForwardRead(setup, self.sampler, timeline_for)
        self.policy = DamagePolicy(
            access.shown,
            partial(self._count, "failed"),
            partial(self.context.report, "damaged"),
            raises=raises_at_damage(self.settings.on_damage, is_camera=read.coding.is_camera),
        )
        self.policy.apply(read.lost_at_start)
        return read

    def fuse(self) -> None:
        """Take over the work that the next stage offers. Call this on the event loop."""
        if (offer := self.context.take_offer(ResizeOffer)) is not None:
            self.offer, self._renderer = offer, Renderer(RenderSpec(offer.spec, None))

    def new_decoder(
        self, read: ForwardRead, stamp: Callable[[float], dict[str, Any]] | None = None
    ) -> Decoder:
        options = FrameOptions(
            source=self._source,
            pixels=self.settings.pixels,
            clock=self.context.device.now,
            stamp=stamp,
            keep_frame=self.settings.keep_frame,
        )
        return Decoder(read.coding, options, stops_at_damage=self.policy.raises)

    def decode_in_order(
        self,
        read: ForwardRead,
        stamp: Callable[[float], dict[str, Any]] | None,
        cores: int,
        steps_of: Callable[[Decoder], Iterable[Step]] | None = None,
    ) -> Generator[Item, None, None]:
        """Decode a whole opening on the caller's thread. Live sources and packets come this way.

        Args:
            steps_of: Decodes in its own way, in place of taking the work as it comes.
        """
        with closing(self.new_decoder(read, stamp)) as decoder:
            steps = (
                steps_of(decoder) if steps_of else self.items_of(read.decode_all(decoder, cores))
            )
            for step in steps:
                if isinstance(step, Damage):
                    self.policy.apply(step)
                elif step is not None:
                    yield step
                if self._stopping():
                    raise Interrupted
                del step
            read.check_end(self.policy)

    def items_of(
        self, steps: Iterable[Decoded | ComingRun], ends: Sequence[int] = ()
    ) -> Iterator[Step]:
        """Resize each run while it is still in the cache, or else take it apart into frames.

        Args:
            ends: Rising counts of frames. Those up to the next of these may wait for each other in
                a long run. After the last, none waits.
        """
        if self._renderer is None:
            return _as_frames(steps)
        return _resized(steps, self._renderer, ends)

    def close(self) -> None:
        if self.read is not None:
            self.read.close()


def _as_frames(steps: Iterable[Decoded | ComingRun]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, ComingRun):
            continue
        items = deque[Step](step.frames() if isinstance(step, FrameRun) else [step])
        del step  # Only `items` keeps a picture while this waits.
        while items:
            yield items.popleft()


def _resized(
    steps: Iterable[Decoded | ComingRun], renderer: Renderer, ends: Sequence[int]
) -> Iterator[Step]:
    """The caller may stop at any step, so no resized frame is left in `joiner` at one."""
    joiner, empty_steps = RunJoiner(renderer), 0

    def take() -> Iterator[FrameRun]:
        nonlocal empty_steps
        if joiner.count:
            empty_steps = 0
            yield joiner.take()

    def most() -> int:
        for end in ends:
            if end > joiner.taken:
                return end - joiner.taken
        return 0

    def add(piece: FrameRun) -> Iterator[Step]:
        try:
            while not joiner.add(piece, most()):
                yield from take()
        except (InputError, MemoryError):
            yield from take()
            yield from _as_frames([piece])  # `Resize` meets the error, under its own policy.

    try:
        for step in steps:
            if isinstance(step, FrameRun):
                for piece in renderer.pieces(step):
                    yield from add(piece)
                del step, piece  # They keep the decoder's pictures.
            elif isinstance(step, ComingRun):
                while most() and not joiner.add_coming(step, most()):
                    yield from take()
            elif step is None and joiner.count and empty_steps < _MOST_EMPTY_STEPS:
                empty_steps += 1
            else:
                yield from take()
                yield step
            if not joiner.room:
                yield from take()
    except Exception:  # The frames before it come first.
        yield from take()
        raise
    yield from take()


def frames_in(item: Item) -> int:
    return item.stack.count if isinstance(item, FrameRun) else 1
