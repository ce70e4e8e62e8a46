"""One read of a source from its start, which takes the frames that a sampler chooses."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import av

from stages._errors import DecodeError, TruncatedError
from stages.items._frame_run import ComingRun
from stages.media._open_video import OpenVideo
from stages.media._packet_feed import PacketFeed
from stages.media.codec._damage import Damage, DamagePolicy, no_frame_error
from stages.media.codec._decoder import Decoder
from stages.media.codec._frames import FrameOptions
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._planned import Decoded
from stages.media.demux._demuxer import Demuxer, PacketSource
from stages.media.demux._gop import SequentialTail
from stages.media.demux._inspector import CodedFrame
from stages.media.demux._scanner import Scanner
from stages.media.demux._seeking import Seeker
from stages.media.demux._timeline import Timeline
from stages.media.io._access import Access
from stages.media.plan._cores import frame_threads, least_packets
from stages.media.plan._sampling import Sampler, Sampling
from stages.media.plan._tasks import DecodeTask, joined, plan

Work = DecodeTask | SequentialTail

_MOST_JOINED_BYTES = 4_000_000


@dataclass(frozen=True, kw_only=True)
class ReadSetup:
    """What stays the same each time that a source is opened.

    Attributes:
        access: The way to the source, or else its packets, if they have been read already.
        stream: The number of the video stream, or None for the main one.
        stopping: Is asked before each packet. If it says yes, the read raises `Interrupted`.
        on_unwanted: Is told how many frames the sampler has left out. Any thread may call it.
        on_open: Is given the container once its timeline exists, before any packet is read.
    """

    access: Access | PacketFeed
    stream: int | None
    pixels: PixelOptions
    stopping: Callable[[], bool] = field(default=lambda: False)
    on_unwanted: Callable[[int], None] = field(default=lambda frames: None)
    on_open: Callable[[Demuxer, Timeline], None] | None = None


class ForwardRead:
    """Opens the source, and hands out its work in order. Every call blocks.

    One thread at a time may ask for work. Meanwhile others may `decode` what it has handed out.

    Args:
        timeline_for: Makes the timeline once the source is open. After a reconnection, that goes
            on from the last one.

    Attributes:
        lost_at_start: The frames before the first entry point, which cannot be decoded.
    """

    def __init__(
        self,
        setup: ReadSetup,
        sampler: Sampler,
        timeline_for: Callable[[PacketSource], Timeline] | None = None,
    ) -> None:
        self.sampler = sampler
        self._setup = setup
        self._lock = threading.Lock()  # Closing would free what a stuck read is still using.
        self._known_cut: TruncatedError | None = None
        access, unwanted = setup.access, setup.on_unwanted
        demuxer: PacketSource = (
            Demuxer(access, setup.stream, setup.stopping) if isinstance(access, Access) else access
        )
        video = self._video = OpenVideo(demuxer, setup.pixels, timeline_for, unwanted, unwanted)
        self.demuxer, self.scanner, sampling = demuxer, video.scanner, sampler.sampling
        if isinstance(demuxer, Demuxer) and setup.on_open is not None:
            setup.on_open(demuxer, self.timeline)
        # A scan reads a GOP ahead. That holds back frames that trickle in, so unless some are not
        # wanted, a stream is scanned only for as long as its sender is ahead.
        trickles = sampling == Sampling() and not (demuxer.is_local or demuxer.can_seek)
        if trickles and isinstance(access, Access) and (upload := access.upload):
            self.scanner.may_read_ahead = upload.is_ahead
            trickles = access.options.live or not upload.is_ahead()
        if not (demuxer.is_paced or trickles):
            video.find_start()
        sampler.slack = demuxer.facts.slack
        self.coding = video.coding
        # Of the parts of a split video, only the first counts these.
        self.lost_at_start = Damage("lost", frames=0 if sampling.part_start else self.scanner.lost)
        needs_indices = bool(sampling.part_start) or sampling.indices is not None
        self._seeker: Seeker | None = None
        # A seek would pass over the sound that a tap is waiting for.
        if isinstance(demuxer, Demuxer) and demuxer.can_seek and demuxer.tap is None:
            self._seeker = Seeker(cast("Scanner[Demuxer]", self.scanner), keep_count=needs_indices)
        if sampling.count is not None and sampler.picks is None:
            try:
                sampler.spread_over(self._count_candidates())
            except BaseException:
                self.close()
                raise

    @property
    def timeline(self) -> Timeline:
        return self.scanner.timeline

    @property
    def is_one_packet(self) -> bool:
        return self.demuxer.ended and self.demuxer.position == 1

    def next_work(self, cores: int = 1, frame_bytes: float = math.inf) -> Work | None:
        """Return the next work that has a wanted frame, for a decoder with this many cores.

        Args:
            frame_bytes: What each frame will take while it waits. Small ones allow longer tasks.
        """
        with self._lock:
            work = self._next_work(cores, frame_bytes)
        if isinstance(work, SequentialTail):
            return replace(work, read=partial(_locked, self._lock, work.read))
        return work

    def decode(
        self,
        decoder: Decoder,
        work: Work,
        threads: int,
        packets: Iterator[CodedFrame | None] | None = None,
    ) -> Iterator[Decoded | ComingRun]:
        """Give the wanted frames of `work`.

        Args:
            packets: The packets of a tail, if another thread reads them ahead.
        """
        if isinstance(work, DecodeTask):
            yield from decoder.decode(work, threads)
            return
        sampler, on_unwanted = self.sampler, self._setup.on_unwanted
        decoding = decoder.start_tail(work, packets or iter(work.read, None), threads)

        def wants(index: int | None, time: float, is_key: bool) -> bool:
            if not (is_wanted := sampler.takes(index, time, is_key)) and not decoding.is_broken:
                on_unwanted(1)
            return is_wanted

        if self.coding.is_camera and sampler.sampling.keyframes and not sampler.sampling.indices:
            steps = decoding.keyframes(wants, lambda: on_unwanted(1))
        else:
            steps = decoding.frames(wants)
        for step in steps:
            yield step
            del step
            if sampler.is_done:
                return

    def decode_all(self, decoder: Decoder, cores: int = 1) -> Iterator[Decoded | ComingRun]:
        """Do all the work on the caller's thread."""
        while (work := self.next_work(cores)) is not None:
            yield from self.decode(decoder, work, frame_threads(cores))

    def check_end(self, policy: DamagePolicy) -> None:
        """After the last frame, raise or report whatever ended the source badly."""
        if not self.demuxer.reaches_the_end:
            return
        cut, self._known_cut = self._known_cut, None
        if not self.sampler.is_done or policy.cut is not None:
            cut = self.demuxer.check_end()
            if frames := self.demuxer.frames_in_holes():
                policy.apply(Damage("missing", frames=frames))
        elif cut is None:
            return
        try:
            self._require_frames(cut, policy.cause)
            if cut is not None:
                policy.apply_to_end(cut)
            elif policy.cut is not None and not self.coding.is_camera:
                policy.apply_to_end(policy.cut.as_error(self.coding.shown))
        finally:
            del cut  # The traceback would otherwise tie the error into a cycle.

    def close(self) -> None:
        with self._lock:
            self._video.close()

    def _next_work(self, cores: int, frame_bytes: float) -> Work | None:
        scanner, sampler = self.scanner, self.sampler
        least = least_packets(cores, self.coding.facts.pixels, frame_bytes, scanner.packets_left)
        takes_all = sampler.sampling.takes_all
        while not (scanner.done or sampler.is_done):
            if scanner.is_regular:
                self._seek()
            if (task := self._next_task()) is None:
                return scanner.tail()
            while (
                task.wanted
                and len(task.packets) < least
                and task.nbytes < _MOST_JOINED_BYTES
                and takes_all
                and not (sampler.is_done or task.needs_new_decoder)
                and (more := self._next_task()) is not None
            ):
                task = joined(task, more)
            if task.wanted:
                return task
        return None

    def _next_task(self) -> DecodeTask | None:
        sampler = self.sampler
        if (gop := self.scanner.next_gop(by_keyframes=sampler.sampling.keyframes)) is None:
            return None
        positions = sampler.choose(gop.indices, gop.times, gop.keyframes)
        if unwanted := len(gop.times) - len(positions):
            self._setup.on_unwanted(unwanted)
        return plan(gop, positions, self.demuxer.facts)

    def _seek(self) -> None:
        index, time = self.scanner.timeline.index, self.scanner.timeline.time
        if time is None or self._seeker is None:
            return
        goal = self.sampler.goal(index, time)
        if goal.time is not None:
            self._seeker.towards_time(goal.time)
        elif goal.frame is not None:
            self._seeker.towards_index(goal.frame)
        if index is not None and (reached := self.scanner.timeline.index) is not None:
            self.sampler.pass_over(reached - index, time)

    def _count_candidates(self) -> int:
        """Return how many frames `count` chooses among, by a first pass if nothing lists them."""
        sampling, shown = self.sampler.sampling, self.coding.shown
        if self.coding.is_camera:
            raise DecodeError(f"cannot spread `count` frames over {shown}: it is live")
        takes_any = replace(sampling, count=None) == Sampling()
        table = self._seeker.table if self._seeker is not None and takes_any else None
        if table is not None:
            self.scanner.peek_first_pts()  # This shows whether each packet is a frame.
        if table is not None and (listed := table.frame_count()) is not None:
            return listed
        counter = Sampler(sampling)
        counter.only_count()
        setup = replace(self._setup, on_unwanted=lambda _: None, on_open=None)
        options = FrameOptions(source=shown, pixels=setup.pixels)
        cause: av.FFmpegError | None = None
        with closing(ForwardRead(setup, counter)) as first:
            with closing(Decoder(first.coding, options, stops_at_damage=False)) as decoder:
                for step in first.decode_all(decoder):
                    if isinstance(step, Damage):
                        cause = step.error or cause
            if not counter.is_done:
                self._known_cut = first.demuxer.check_end()
                first._require_frames(self._known_cut, cause)
        return counter.seen

    def _require_frames(self, cut: TruncatedError | None, cause: av.FFmpegError | None) -> None:
        if self.scanner.timeline.time is None or (cause and self.demuxer.position == 1):
            raise cut or no_frame_error(self.coding.shown, cause)


def _locked(lock: "threading.Lock", read: Callable[[], CodedFrame | None]) -> CodedFrame | None:
    with lock:
        return read()
