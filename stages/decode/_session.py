"""Joins the media core to a stage's context, for one run of `Decode`."""

from collections.abc import Callable
from typing import Any, Never

from stages.decode._settings import Settings
from stages.items._frame import Frame
from stages.media._forward import ForwardRead, ReadSetup
from stages.media.codec._damage import DamagePolicy
from stages.media.codec._decoder import Decoder
from stages.media.codec._frames import FrameOptions
from stages.media.demux._demuxer import Demuxer
from stages.media.demux._timeline import Timeline
from stages.media.io._access import Access
from stages.media.plan._sampling import Sampler
from stages.transform._renderer import Renderer
from stages.transform._specs import ResizeOffer, Transform
from streamkit import StageContext


class Session:
    """Opens the source, and opens it again after a reconnection. Its methods block.

    Attributes:
        read: The latest opening, which may have been closed.
        policy: What to do about the damage in that opening.
        offer: That of the `Resize` whose work the decoders do, with `renderer`.
    """

    policy: DamagePolicy

    def __init__(
        self, access: Access, settings: Settings, context: StageContext[Never, Frame]
    ) -> None:
        self.access = access
        self.settings = settings
        self.context = context
        self.sampler = Sampler(settings.sampling)
        self.read: ForwardRead | None = None
        self.offer: ResizeOffer | None = None
        self.renderer: Renderer | None = None

    def open(self, timeline_for: Callable[[Demuxer], Timeline] | None = None) -> ForwardRead:
        settings, context = self.settings, self.context
        setup = ReadSetup(
            access=self.access,
            stream=settings.stream,
            pixels=settings.pixels,
            stopping=lambda: context.stopping,
            on_unwanted=lambda frames: context.count("filtered", frames),
        )
        read = self.read = ForwardRead(setup, self.sampler, timeline_for)
        self.policy = DamagePolicy(
            self.access.shown,
            lambda frames: context.count("failed", frames),
            lambda message: context.report("damaged", message),
            raises=settings.opening.raises_at_damage(is_camera=read.coding.is_camera),
        )
        self.policy.apply(read.lost_at_start)
        return read

    def fuse(self) -> None:
        """Take over the work that the next stages offer. Call this on the event loop."""
        if (offer := self.context.take_offer(ResizeOffer)) is not None:
            self.offer, self.renderer = offer, Renderer(Transform(offer.spec, None))

    def new_decoder(
        self,
        read: ForwardRead,
        arrive: Callable[[float], float],
        stamp: Callable[[float], dict[str, Any]] | None = None,
    ) -> Decoder:
        options = FrameOptions(
            source=self.context.source,
            pixels=self.settings.pixels,
            arrive=arrive,
            stamp=stamp,
            keep_frame=self.settings.keep_frame,
        )
        return Decoder(read.coding, options, stops_at_damage=self.policy.raises)

    def close(self) -> None:
        if self.read is not None:
            self.read.close()
