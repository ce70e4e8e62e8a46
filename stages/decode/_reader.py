"""One opening of a source, from its first packet to the verdict on its end. Every call blocks."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Never

import av

from stages._errors import DecodeError, TruncatedError
from stages.decode._account import Account, describe
from stages.decode._codec import Codec
from stages.decode._decoder import SegmentDecoder
from stages.decode._demuxer import Demuxer, Packet
from stages.decode._frames import FrameMaker
from stages.decode._planner import Planner, Rest, Segment
from stages.decode._sampling import Sampling
from stages.decode._selector import Selector
from stages.decode._sequence import SequenceDecoder
from stages.decode._settings import Settings
from stages.items._frame import Frame
from stages.media.io._access import Access
from stages.resize._operator import ResizeOperator
from streamkit import StageContext

# Frame threads run dry at the end of each segment, so they are given long ones.
THREADED_SEGMENT = 240


class Reader:
    """Holds what the decoders of a source share.

    Attributes:
        lock: Guards the demuxer and the planner.
        arrive: Is given a frame's time, and returns its `arrived`.
    """

    demuxer: Demuxer
    planner: Planner
    account: Account

    def __init__(
        self, access: Access, settings: Settings, context: StageContext[Never, Frame]
    ) -> None:
        self.settings = settings
        self.context = context
        self.selector = Selector(settings.sampling)
        self.lock = threading.RLock()
        self.is_open = self.is_live = False
        now = context.device.now
        self.arrive: Callable[[float], float] = lambda _: now()
        self.shown = access.shown
        self._access = access
        self._placed: float | None = None
        self._cut: TruncatedError | None = None  # found while its frames were counted

    @property
    def is_remote(self) -> bool:
        """Whether it is on a network or a capture device, and so may come back after a failure."""
        return self._access.is_remote

    def open(self, start: Callable[[], float] = float) -> None:
        """Open the source from its beginning. Its first frame will have the time `start()`."""
        self._open(start)
        sampling = self.settings.sampling
        if sampling.count is None or self.selector.sampler.places is not None:
            return
        if self.demuxer.is_camera:
            raise DecodeError(f"cannot spread `count` frames over {self.demuxer.shown}: it is live")
        total = self.planner.total if replace(sampling, count=None) == Sampling() else None
        if total is None:
            self.account = self.planner.account = Account.quiet()
            for _ in self.frames(1):
                pass
            total = self.selector.sampler.seen
            if not (self.selector.sampler.is_done or self.context.stopping):
                self._cut = self._shortfall()
                self._require_frames(self._cut)
            self.close()
            self.selector = Selector(sampling)
            self._open(start, again=True)
        self.selector.sampler.spread_over(total)

    def next(self, least: int) -> Segment | Rest | None:
        with self.lock:
            planned = self.planner.next(least) if self.is_open else None
        if isinstance(planned, Rest):
            planned.packets = self._locked(planned.packets)
        return planned

    def frames(self, threads: int) -> Iterator[Frame]:
        """Decode all of it on the caller's thread. Then `finish` tells how it ended."""
        decoder = Decoder(self)
        try:
            least = THREADED_SEGMENT if threads > 1 and not self.demuxer.is_remote else 0
            while not self.context.stopping and (planned := self.next(least)) is not None:
                for frame in decoder.frames(planned, threads):
                    if self.context.stopping:
                        self.account.count("discarded", int(frame is not None))
                        return
                    if frame is not None:
                        yield frame
                        del frame
        finally:
            decoder.close()

    def finish(self) -> None:
        """After the last frame: raise what ended the source badly, or report it."""
        demuxer, account = self.demuxer, self.account
        if self.context.stopping:
            return
        damage, self._cut = self._cut, None
        if not self.selector.sampler.is_done or account.last_is_damaged:
            damage = self._shortfall()
        elif damage is None:
            return
        self._require_frames(damage)
        if damage is None and account.last_is_damaged and not demuxer.is_camera:
            damage = TruncatedError(f"{demuxer.shown} is cut short: its last frame is incomplete")
        if damage is not None and account.raises:
            try:
                raise damage
            finally:
                del damage  # or the traceback would tie it, and this reader, into a cycle
        if damage is not None:
            account.mention(str(damage), always=True)

    def close(self) -> None:
        with self.lock:
            if self.is_open:
                self.is_open = False
                self.demuxer.close()

    def new_codec(self, threads: int) -> av.VideoCodecContext:
        with self.lock:
            return self.demuxer.new_decoder(threads)

    def _require_frames(self, shortfall: TruncatedError | None) -> None:
        cause = self.account.cause
        if self.selector.time == self._placed or (cause and self.demuxer.position == 1):
            why = "" if cause is None else f": {describe(cause)}"
            raise shortfall or DecodeError(f"cannot decode {self.shown}: it gave no frame{why}")

    def _shortfall(self) -> TruncatedError | None:
        """At the end of the packets: raise a failure to read, and return a lack of them."""
        demuxer = self.demuxer
        failure, demuxer.failure = demuxer.failure, None
        with self.lock:
            shortfall = demuxer.shortfall() if self.is_open and demuxer.ended else None
        if failure is None:
            return shortfall
        bad_data = isinstance(failure.__cause__, av.InvalidDataError | FileNotFoundError)
        if demuxer.is_camera or not bad_data:
            raise failure
        return shortfall or TruncatedError(f"{failure}, before its end")

    def _open(self, start: Callable[[], float], *, again: bool = False) -> None:
        settings, context = self.settings, self.context
        demuxer = self.demuxer = Demuxer(self._access, settings)
        self.is_open = True
        self.is_live = demuxer.is_camera if (live := settings.opening.live) is None else live
        policy = settings.on_damage or ("skip" if demuxer.is_camera else "raise")
        self.account = Account(
            demuxer.shown, context.count, context.report, raises=policy == "raise"
        )
        self._placed = self.selector.time
        self.selector.timeline = demuxer.timeline(start())
        self.planner = Planner(demuxer, self.selector, self.account)
        # Planning reads a GOP ahead. That holds back frames that trickle in, for no gain unless
        # some are not wanted.
        if not demuxer.is_camera and (demuxer.is_local or settings.sampling != Sampling()):
            lost = self.planner.begin()
            if not (again or settings.sampling.part_start):  # or they have been counted
                self.account.count("failed", lost)

    def _locked(
        self, packets: Iterator[tuple[Packet, int | None]]
    ) -> Iterator[tuple[Packet, int | None]]:
        while True:
            with self.lock:
                found = next(packets, None) if self.is_open else None
            if found is None:
                return
            yield found


class Decoder:
    """Decodes what a reader plans, on one thread at a time."""

    def __init__(self, reader: Reader, resize: ResizeOperator | None = None) -> None:
        self._reader = reader
        self._codec = Codec(reader.new_codec)
        self._maker = FrameMaker(
            reader.demuxer,
            self._codec,
            reader.settings,
            reader.context.source,
            reader.arrive,
            resize,
        )

    def frames(self, planned: Segment | Rest, threads: int) -> Iterator[Frame | None]:
        """Give its wanted frames, and None in between, so that the caller can stop anywhere."""
        reader = self._reader
        parts = reader.demuxer, self._codec, self._maker, reader.account
        if isinstance(planned, Rest):
            self._restart(threads, planned.first)
            sequence = SequenceDecoder(planned, *parts, reader.selector)
            yield from sequence.frames(threaded=threads > 1)
            return
        for each in (threads, 1) if threads > 1 else (1,):
            if planned.wanted:
                self._restart(each, planned.ranks.start)
                yield from SegmentDecoder(planned, *parts).frames(threaded=each > 1)

    def close(self) -> None:
        self._codec.close()

    def _restart(self, threads: int, rank: int) -> None:
        entries = self._reader.demuxer.entry_points
        if entries.sets_changed:
            self._codec.close()
        needs_first = rank and entries.needs_first_packet
        self._codec.restart(threads, self._reader.planner.first_packet if needs_first else None)
        self._maker.look_again()
