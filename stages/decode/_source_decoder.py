"""Decodes the packets of one source for `DecodePackets`, on a thread of its own."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from stages.decode._budget import decoding_on, sources_on
from stages.decode._frame_backlog import FrameBacklog
from stages.decode._fusion import Item, frames_in, items_of
from stages.decode._gop_backlog import GopBacklog, IdleSources
from stages.decode._idle import IdleDecoding
from stages.items._frame import Frame
from stages.items._packet import Packet
from stages.media._forward import ForwardRead, ReadSetup
from stages.media._packet_feed import PacketFeed
from stages.media.codec._damage import Damage, DamagePolicy
from stages.media.codec._decoder import Decoder
from stages.media.codec._frames import FrameOptions
from stages.media.codec._pictures import PixelOptions
from stages.media.demux._demuxer import Interrupted
from stages.media.demux._timeline import Timeline
from stages.media.plan._cores import frame_threads, live_cores, share_of
from stages.media.plan._sampling import Sampler, Sampling
from stages.motion._detector import MotionDetector
from stages.transform._renderer import Renderer
from streamkit import InputError, StageContext

Outcome = Literal["consumed", "filtered", "dropped", "failed", "discarded"]

# A decoder that is this many seconds behind its camera passes over whole GOPs.
_MOST_LAG = 4.0
# An idle camera that is silent for this many seconds may never send the next keyframe.
_LONGEST_SILENCE = 3.0
# This much of a stored video waits for the decoder.
_MOST_PACKETS, _MOST_BYTES = 64, 4_000_000
# A live decoder holds no more packets than this. Any others without an outcome showed no frame.
_MOST_HELD = 2048


@dataclass(frozen=True, kw_only=True)
class PacketSettings:
    """The arguments of `DecodePackets`, once they are checked."""

    sampling: Sampling
    pixels: PixelOptions
    keep_frame: bool
    on_damage: str | None
    backlog: int


class SourceDecoder:
    """A worker for `StageContext.map_sources`. The thread of `run` reads with `ForwardRead`."""

    def __init__(
        self,
        settings: PacketSettings,
        detector: MotionDetector | None,
        idle: IdleSources,
        renderer: Renderer | None,
        context: StageContext[Packet, Frame],
        wake: Callable[[], None],
    ) -> None:
        self.is_live = self.is_busy = False
        self._settings = settings
        self._detector = detector
        self._idle = idle
        self._source = ""
        self._renderer = renderer
        self._context = context
        self._wake = wake
        self._sampler = Sampler(settings.sampling)
        self._packets = GopBacklog(_MOST_LAG, lambda gop: self._count("dropped", len(gop)))
        self._frames = FrameBacklog(settings.backlog, self._note_waiting)
        self._outcomes: Counter[Outcome] = Counter()
        self._unsettled = 0
        self._counting = threading.Lock()
        self._is_halted = self._was_moving = False
        self._next_index: int | None = 0
        self._wall_time = -math.inf

    # The event loop calls these.

    @property
    def is_full(self) -> bool:
        packets = self._packets
        is_over = len(packets) >= _MOST_PACKETS or packets.nbytes >= _MOST_BYTES
        return is_over and not (self.is_live or self._is_halted)

    def put(self, packet: Packet) -> None:
        if not isinstance(packet, Packet) or packet._opening is None:
            raise InputError(f"DecodePackets: needs packets from Demux, not {packet!r:.80}")
        self.is_live, self._source, packets = packet._opening.is_live, packet.source, self._packets
        with self._counting:
            self._unsettled += 1
        if packet.kind != "video":
            self._count("consumed", 1)
            return
        is_idle = self.is_live and packet.source in self._idle
        packets.put(packet, may_drop=self.is_live, quietly=is_idle)
        self.is_busy |= packet.is_keyframe or not is_idle

    def take(self) -> Frame | None:
        frame: Frame | None = self._frames.take()
        if frame is not None:
            self._count("consumed", frames_in(frame))
        return frame

    def take_outcomes(self) -> Counter[Outcome]:
        with self._counting:
            outcomes, self._outcomes = self._outcomes, Counter()
        return outcomes

    def end(self) -> None:
        self._packets.close()

    def halt(self) -> None:
        self._is_halted = True
        self._packets.close()
        self._frames.close()

    # The rest runs on the decoder's thread.

    def run(self) -> None:
        latest: Packet | None = None
        try:
            with decoding_on(self._context.device):
                packet = self._next_packet()
                while packet is not None and not self._sampler.is_done:
                    if packet.number and not packet.is_keyframe:  # Its keyframe was dropped.
                        self._count("dropped", 1)
                        packet = self._next_packet()
                        continue
                    feed = PacketFeed(packet, self._next_packet)
                    self._decode(feed, latest)
                    latest = feed.latest
                    if not self._sampler.is_done:
                        packet = feed.following or self._next_packet()
        except Interrupted:
            pass
        finally:
            self.is_busy = False

    def _decode(self, feed: PacketFeed, before: Packet | None) -> None:
        """Decode one unbroken run of packets. `before` is the last packet of the run before."""
        settings, context, opening = self._settings, self._context, feed.opening
        timeline = self._timeline_for(feed, before)
        setup = ReadSetup(
            access=feed,
            stream=None,
            pixels=settings.pixels,
            on_unwanted=partial(self._count, "filtered"),
        )
        feed.is_paced |= self._detector is not None
        on_damage = settings.on_damage or ("skip" if opening.is_camera else "raise")
        policy = DamagePolicy(
            opening.shown,
            partial(self._count, "failed"),
            lambda message: context.report("damaged", message),
            raises=on_damage == "raise",
        )
        options = FrameOptions(
            source=feed.latest.source,
            pixels=settings.pixels,
            arrive=lambda _: context.device.now(),
            stamp=partial(self._stamp, feed) if opening.is_live else None,
            keep_frame=settings.keep_frame,
        )
        with (
            closing(ForwardRead(setup, self._sampler, lambda _: timeline)) as read,
            closing(Decoder(read.coding, options, stops_at_damage=policy.raises)) as decoder,
        ):
            policy.apply(read.lost_at_start)
            for step in self._steps(read, decoder, feed.latest):
                if isinstance(step, Damage):
                    policy.apply(step)
                elif step is not None:
                    self._pass_on(step, opening.is_live)
                if self._is_halted:
                    raise Interrupted
                del step
            if feed.latest._ending == "whole":
                read.check_end(policy)
        self._next_index = timeline.index

    def _timeline_for(self, feed: PacketFeed, before: Packet | None) -> Timeline:
        """After a gap, the packets that are missing count as one frame each."""
        first, index = feed.latest, self._next_index
        if not first.number:
            return Timeline(feed.facts, feed.opening.start, index)
        is_same = before is not None and before.connection == first.connection
        missing = first.number - (before.number + 1 if before is not None and is_same else 0)
        is_known = index is not None and missing >= 0
        timeline = Timeline(feed.facts, first.time, (index or 0) + missing if is_known else None)

        def skip(frames: int) -> None:
            self._count("dropped", frames)
            if timeline.index is not None:
                timeline.index += frames

        feed.join_late(skip)
        return timeline

    def _steps(
        self, read: ForwardRead, decoder: Decoder, first: Packet
    ) -> Iterator[Item | Damage | None]:
        device, idle = self._context.device, self._idle
        cores = share_of(device.threads, sources_on(device))
        if first._opening.is_live or self._detector is not None:
            cores = live_cores(device.threads, read.coding.facts.pixels)
        if self._detector is None:
            return items_of(read.decode_all(decoder, cores), self._renderer)
        return IdleDecoding(
            read,
            decoder,
            frame_threads(cores),
            self._detector,
            on_unwanted=partial(self._count, "filtered"),
            on_idle=lambda is_idle: (idle.add if is_idle else idle.discard)(first.source),
            on_wake=partial(self._frames.catch_up, True),
        ).frames()

    def _pass_on(self, frame: Any, is_live: bool) -> None:
        if is_live:
            was_moving = self._was_moving
            self._was_moving = self._detector is not None and self._detector.is_moving
            starts_event = self._was_moving and not was_moving
            self._count("dropped", self._frames.put_live(frame, starts_event=starts_event))
        else:
            self._frames.put(frame)
        self._wake()

    def _stamp(self, feed: PacketFeed, time: float) -> dict[str, Any]:
        packet = feed.latest
        self._wall_time = max(self._wall_time, packet.wall_time + (time - packet.time))
        sent = packet.sender_time
        return {
            "wall_time": self._wall_time,
            "sender_time": None if sent is None else sent + (time - packet.time),
            "connection": packet.connection,
        }

    def _next_packet(self) -> Packet | None:
        """An idle source's silence is a `TimeoutError`, for `IdleDecoding` to catch."""
        packets = self._packets
        if not len(packets):
            self._frames.catch_up(False)
            self._note_waiting(True)
            try:
                is_idle = self.is_live and self._source in self._idle
                packets.wait(_LONGEST_SILENCE if is_idle else math.inf)
            finally:
                self._note_waiting(False)
        if self._is_halted:
            raise Interrupted
        was_full, packet = self.is_full, packets.take()
        if was_full or len(packets) == _MOST_PACKETS // 2:
            self._wake()
        if self.is_live and self._unsettled - len(packets) > _MOST_HELD + self._settings.backlog:
            self._count("filtered", 1)
        return packet

    def _note_waiting(self, is_waiting: bool) -> None:
        self.is_busy = not is_waiting
        if is_waiting:
            self._wake()

    def _count(self, outcome: Outcome, packets: int) -> None:
        if packets:
            with self._counting:
                self._outcomes[outcome] += packets
                self._unsettled -= packets
