"""Decodes the packets of one source for `DecodePackets`, on a thread of its own."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from stages.decode._budget import decoding_on, sources_on
from stages.decode._idle import IdleDecoding, IdleSources
from stages.decode._session import Item, Session, Step, frames_in
from stages.decode._settings import FrameSettings
from stages.items._backlog import Backlog, Outcome
from stages.items._frame import Frame
from stages.items._packet import Packet
from stages.media._forward import ForwardRead
from stages.media._packet_feed import PacketFeed
from stages.media._payload import Payload
from stages.media._recorder_lag import RecorderLag
from stages.media._source_sound import SoundFeed, SoundIsWanted
from stages.media.codec._decoder import Decoder
from stages.media.demux._demuxer import Interrupted
from stages.media.demux._timeline import Timeline
from stages.media.plan._cores import frame_threads, live_cores, share_of
from stages.motion._detector import MotionDetector
from streamkit import InputError, StageContext

# A decoder that is this many seconds behind its camera passes over whole GOPs.
_MOST_LAG = 4.0
# An idle camera that is silent for this many seconds may never send the next keyframe.
_LONGEST_SILENCE = 3.0
# This much of a stored video waits for the decoder.
_MOST_PACKETS, _MOST_BYTES = 64, 4_000_000
# A live decoder holds no more packets than this. Any others without an outcome showed no frame.
_MOST_HELD = 2048
# A stored video is decoded this far ahead of the pipeline, in frames or runs.
_AHEAD_ITEMS, _AHEAD_BYTES = 16, 12_000_000
# While it catches up, a camera waits for the pipeline only as long as it stays this much faster
# than real time.
_CATCH_UP = 2.0


class SourceDecoder:
    """A worker for `StageContext.map_sources`. The thread of `run` reads with `ForwardRead`."""

    def __init__(
        self,
        settings: FrameSettings,
        detector: MotionDetector | None,
        idle: IdleSources,
        context: StageContext[Packet, Frame],
        wake: Callable[[], None],
    ) -> None:
        self.is_live = self.is_busy = False
        self._settings = settings
        self._source = ""
        self._detector = detector
        self._idle = idle
        self._context = context
        self._wake = wake
        self._session = Session(settings, context, self._count, lambda: self._is_halted)
        if detector is None:  # That needs whole frames.
            self._session.fuse()
        dropped = partial(self._count, "dropped")
        self._packets = Backlog[Packet](dropped, seconds=_MOST_LAG)
        self._frames = Backlog[Item](dropped, items=settings.backlog, nbytes=math.inf)
        self._catching_up: tuple[float, float | None] | None = None  # since when, and what time
        self._outcomes: Counter[Outcome] = Counter()
        self._unsettled = 0
        self._counting = threading.Lock()
        self._is_halted = self._was_moving = False
        self._next_index: int | None = 0
        self._wall_time = -math.inf
        self._recorder: RecorderLag | None = None
        self._sound = SoundFeed() if context.may_be_offered(SoundIsWanted) else None
        if self._sound is not None:
            context.share(self._sound)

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
        if self.is_live and self._recorder is None:
            self._recorder = self._context.shared(RecorderLag)
        with self._counting:
            self._unsettled += 1
        if packet.kind != "video":
            if self._sound is not None:
                self._sound.is_live = self.is_live
                self._sound.put(Payload.of(packet))
            self._count("consumed", 1)
            return
        is_idle = self.is_live and self._source in self._idle
        packets.put(packet, may_drop=self.is_live, quietly=is_idle)
        self.is_busy |= packet.is_keyframe or not is_idle

    def take(self) -> Any:
        is_over = self._packets.closed.is_set()
        if self._recorder is not None and self._recorder.holds_frames and not is_over:
            return None  # The next frame wakes the stage again.
        frame = self._frames.take()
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
        while self._frames.take() is not None:  # The runtime counts these as discarded.
            pass

    # The rest runs on the decoder's thread.

    def run(self) -> None:
        latest: Packet | None = None
        try:
            with decoding_on(self._context.device):
                packet = self._next_packet()
                while packet is not None and not self._session.sampler.is_done:
                    if packet.number and not packet.is_keyframe:  # Its keyframe was dropped.
                        self._count("dropped", 1)
                        packet = self._next_packet()
                        continue
                    feed = PacketFeed(packet, self._next_packet)
                    self._decode(feed, latest)
                    latest = feed.latest
                    if not self._session.sampler.is_done:
                        packet = feed.following or self._next_packet()
        except Interrupted:
            pass
        finally:
            self.is_busy = False

    def _decode(self, feed: PacketFeed, before: Packet | None) -> None:
        """Decode one unbroken stretch of packets. `before` is the last of the stretch before."""
        session, device, is_live = self._session, self._context.device, feed.opening.is_live
        timeline = self._timeline_for(feed, before)
        feed.is_paced |= self._detector is not None
        with closing(session.open(feed.latest.source, feed, None, lambda _: timeline)) as read:
            cores = share_of(device.threads, sources_on(device))
            if feed.is_paced:
                cores = live_cores(device.threads, read.coding.facts.pixels)
            stamp = partial(self._stamp, feed) if is_live else None
            by_motion = None
            if self._detector is not None:
                by_motion = partial(self._by_motion, self._detector, read, cores)
            with closing(session.decode_in_order(read, stamp, cores, by_motion)) as items:
                for item in items:
                    (self._pass_on_live if is_live else self._pass_on_stored)(item)
                    self._wake()
                    del item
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

    def _by_motion(
        self, detector: MotionDetector, read: ForwardRead, cores: int, decoder: Decoder
    ) -> Iterator[Step]:
        idle = self._idle

        def catch_up() -> None:
            self._catching_up = time.monotonic(), None

        return IdleDecoding(
            read,
            decoder,
            frame_threads(cores),
            detector,
            on_unwanted=partial(self._count, "filtered"),
            on_idle=lambda is_idle: (idle.add if is_idle else idle.discard)(self._source),
            on_wake=catch_up,
        ).frames()

    def _pass_on_stored(self, item: Item) -> None:
        if len(self._frames) >= (most := max(2, min(_AHEAD_ITEMS, _AHEAD_BYTES // item.nbytes))):
            self._wait_for_fewer_than(most // 2 + 1, None)
        self._frames.put(item, may_drop=False)

    def _pass_on_live(self, item: Item) -> None:
        """The oldest frames make room for the new one, but never an event's first frame."""
        if self._catching_up is not None and isinstance(item, Frame):
            since, first = self._catching_up
            self._catching_up = since, (first := item.info.time if first is None else first)
            left = since + (item.info.time - first) / _CATCH_UP - time.monotonic()
            if left > 0 and len(self._frames) >= self._settings.backlog:
                self._wait_for_fewer_than(self._settings.backlog, left)
        was_moving = self._was_moving
        self._was_moving = self._detector is not None and self._detector.is_moving
        self._frames.put(item, spare=self._was_moving and not was_moving)

    def _wait_for_fewer_than(self, count: int, timeout: float | None) -> None:
        self._note_waiting(True)
        self._frames.wait_for_fewer_than(count, timeout)
        self._note_waiting(False)

    def _stamp(self, feed: PacketFeed, shown_at: float) -> dict[str, Any]:
        packet = feed.latest
        self._wall_time = max(self._wall_time, packet.wall_time + (shown_at - packet.time))
        sent = packet.sender_time
        return {
            "wall_time": self._wall_time,
            "sender_time": None if sent is None else sent + (shown_at - packet.time),
            "connection": packet.connection,
        }

    def _next_packet(self) -> Packet | None:
        """An idle source's silence is a `TimeoutError`, for `IdleDecoding` to catch."""
        packets = self._packets
        if not len(packets):
            self._catching_up = None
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
