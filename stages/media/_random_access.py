"""An open video, of which any frames can be read, in any order and from any thread."""

import bisect
import itertools
import logging
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple, TypeVar

from stages._errors import DecodeError, TruncatedError
from stages.items._frame_run import FrameRun
from stages.items._packet import StreamInfo
from stages.media._describing import VideoDescriber
from stages.media._open_video import OpenVideo
from stages.media._payload import Payload
from stages.media._source_sound import SoundClock, SoundStamper
from stages.media._tail_reader import TailReader
from stages.media._video_info import (
    VideoInfo,
    declared_duration,
    describe_header,
    describe_pictures,
)
from stages.media.codec._damage import Damage
from stages.media.codec._decoder import Decoder
from stages.media.codec._frames import FrameOptions
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._resampler import Samples
from stages.media.codec._sound import SoundFormat, SoundReader
from stages.media.demux._demuxer import Demuxer, Interrupted
from stages.media.demux._gop import Gop
from stages.media.demux._index import FrameIndex
from stages.media.demux._scanner import Scanner
from stages.media.io._access import Access
from stages.media.plan import _cores
from stages.media.plan._tasks import DecodeTask, plan

_log = logging.getLogger("streamkit")

Deliver = Callable[[list[int], FrameRun], None]
"""Is given each run with the indices of its frames, on the thread that decoded it."""
_DeliverOrFail = Callable[[list[int], FrameRun | DecodeError], None]
Job = TypeVar("Job")
_ENOUGH_FOR_A_PICTURE = 2  # packets, which may be the two fields of a keyframe


class NoSuchFrame(Exception):
    """The video ends before the frame whose index is the only argument."""


class _GopRequest(NamedTuple):
    """The wanted frames of one GOP, or with no `task` those of the tail."""

    indices: list[int]
    task: DecodeTask | None
    may_go_on: bool


class RandomAccess:
    """Opens the source. Every call blocks.

    A call raises if its answer depends on a part that is damaged or missing, unless the options
    say to skip damage.

    Args:
        stopping: Is asked between packets. If it says yes, the call raises `Interrupted`.
    """

    def __init__(
        self,
        access: Access,
        stream: int | None,
        pixels: PixelOptions,
        name: str,
        stopping: Callable[[], bool],
    ) -> None:
        self.access, self.pixels = access, pixels
        self._stream, self._stopping = stream, stopping
        self._options = FrameOptions(source=name, pixels=pixels)
        self._index_lock, self._tail_lock, self._pool_lock = (threading.Lock() for _ in range(3))
        self._idle_decoders: list[Decoder] = []
        self._has_warned = self._has_been_read = False
        self._raises = access.options.raises_at_damage(is_camera=False)
        self._reopen = partial(_scanner_of_new, access, stream, stopping)
        with ExitStack() as stack:
            video = stack.enter_context(closing(_open(access, stream, pixels, stopping)))
            self.coding, self._header = video.coding, describe_header(video.demuxer)
            self.stores_pts = video.demuxer.quirks.stores_pts
            self._declared_duration = declared_duration(video.demuxer)
            self._index = FrameIndex(video.scanner, self._reopen)
            stack.pop_all()
        new_decoder = partial(Decoder, self.coding, self._options, stops_at_damage=False)
        # Looking up a time runs ahead of the frames that are then read, so each has a decoder.
        self._tail, self._tail_frames = (TailReader(self._reopen, new_decoder) for _ in range(2))
        self._info: VideoInfo | None = None
        self._sound = SoundReader(access, stopping, can_seek=not self.coding.facts.clock_may_jump)

    @property
    def cut(self) -> TruncatedError | None:
        """How the video ends too soon, if that has been found."""
        return self._index.cut or self._tail.cut

    @property
    def is_listed(self) -> bool:
        """Whether the container's table gives the number of frames."""
        return self._index.listed_frames is not None

    def frame_count(self) -> int:
        """Count the frames, by the container's table, by a scan, or for a tail by decoding."""
        count = self._frames_there()
        if (cut := self.cut) is not None:
            if self._raises:
                raise TruncatedError(f"{cut}; on_damage='skip' accepts what is there")
            if not self._has_warned:
                self._has_warned = True
                _log.warning("%s", cut)
        return count

    def info(self) -> VideoInfo:
        if self._info is None:
            exact: dict[str, Any] = {"frame_count": self.frame_count(), "duration": self.duration()}
            fields = self._header | self.first_picture() | exact
            count, fps = exact["frame_count"], fields["fps"]
            # The header's rate is the more exact, if it is right.
            if count > 1 and not self.is_listed:
                seconds = self.measured_duration(fields["start_time"])
                fields["fps"] = fps if abs(seconds * fps - count) < 0.5 else count / seconds
            self._info = VideoInfo(**fields)
        return self._info

    def first_picture(self) -> dict[str, Any]:
        """Return the fields of `VideoInfo` that the first picture decides."""
        scanner = self._reopen()
        try:
            return describe_pictures(scanner, self.coding, self._options)
        finally:
            scanner.demuxer.close()

    def duration(self) -> float:
        """Return the time at which the last frame ends."""
        count = self.frame_count()
        if self._declared_duration and self.is_listed:
            return self._declared_duration
        last = self.time_of(count - 1) if count else None
        return 0.0 if last is None else self.end_after(last)

    def end_after(self, last_time: float) -> float:
        """Return when the last frame ends. Only the header can say if that is after a pause."""
        declared = None if self.cut else self._declared_duration
        return max(last_time + float(self.coding.facts.period), declared or 0.0)

    def measured_duration(self, start_time: float) -> float:
        """Return the seconds from the first timestamp to the end of the last packet.

        This is what torchcodec measures, to the last bit, since processors choose frames by it.
        """
        count, facts, length = self.frame_count(), self.coding.facts, None
        with self._index_lock:
            if count and (gop := self._index.gop_at_index(count - 1)) is not None:
                length = gop.packets[gop.positions.index(len(gop.times) - 1)].duration
        tick = Fraction(facts.time_base)
        first, last = round(start_time / tick), round((self.time_of(count - 1) or 0) / tick)
        end = first + last + max(1, length or round(facts.period / tick))
        return end * tick.numerator / tick.denominator - first * tick.numerator / tick.denominator

    def time_of(self, frame: int) -> float | None:
        """Return the time of the frame with this index, or None if there is no such frame."""
        index = self._index
        with self._index_lock:
            if (gop := index.gop_at_index(frame)) is not None:
                return gop.times[frame - (gop.first_index or 0)]
        if not index.has_tail:
            return None
        position = frame - index.scanned_frames
        tail = self._tail
        with self._tail_lock:
            tail.explore(until=lambda: position < len(tail.times))
            return tail.times[position] if position < len(tail.times) else None

    def first_from(self, seconds: float) -> int:
        """Return the index of the first frame at or after a time, or else the number of frames."""
        index = self._index
        with self._index_lock:
            if (gop := index.gop_from_time(seconds)) is not None:
                return (gop.first_index or 0) + bisect.bisect_left(gop.times, seconds)
        if not index.has_tail:
            return self._frames_there()
        tail = self._tail
        with self._tail_lock:
            tail.explore(until=lambda: bool(tail.times) and tail.times[-1] >= seconds)
            return index.scanned_frames + bisect.bisect_left(tail.times, seconds)

    def gop_at(self, frame: int) -> Gop | None:
        """Return the GOP of the frame with this index, unless that is in a sequential tail."""
        with self._index_lock:
            return self._index.gop_at_index(frame)

    def keyframe_times(self) -> list[float]:
        count, times, index = self.frame_count(), list[float](), 0
        while index < count and (gop := self.gop_at(index)) is not None:
            times += itertools.compress(gop.times, gop.keyframes)
            index += len(gop.times)
        with self._tail_lock:
            return times + self._tail.keyframe_times

    def describe(self, gop: Gop | None) -> StreamInfo:
        """Describe the video's packets to a muxer, as they are in this GOP or else at the start."""
        with self._index_lock:
            demuxer = self._index.demuxer
            packets = [] if gop is None else gop.packets[:_ENOUGH_FOR_A_PICTURE]
            return VideoDescriber(demuxer, self.coding.template, packets).info

    def with_pixels(self, pixels: PixelOptions) -> "RandomAccess":
        """Open the video again, to decode it in another way."""
        name = self._options.source
        return RandomAccess(self.access, self._stream, pixels, name, self._stopping)

    def sound_packets(self, start: float) -> Generator[Payload, None, None]:
        """Give the packets of the sound with their times, from somewhat before `start` on."""
        if self.sound_format() is None:
            return
        clock = SoundClock(self._origins)
        with closing(self._sound.packets(start + self._origins(0)[0])) as packets:
            stamper = None
            for packet in packets:
                stamper = stamper or SoundStamper(packet.stream)
                yield from map(clock.placed, stamper.of(packet))

    def sound_format(self) -> SoundFormat | None:
        """Return the sound's own format, or None if there is no sound."""
        rate, channels = self._header["audio_rate"], self._header["audio_channels"]
        if rate is None:
            return None
        # Sound that starts late in a broadcast has not been seen at the opening.
        return SoundFormat(rate, channels) if rate and channels else self._sound.first_format()

    def sound_end(self) -> float:
        """Return the time at which the sound ends."""
        own = self.sound_format()
        return 0.0 if own is None else self._sound.end(own, self._origins(math.inf))

    def read_sound(self, start: float, out: Samples, rate: int) -> None:
        """Put the sound from the time `start` on into `out`, a (channels, samples) of zeros."""
        own, origins = self.sound_format(), self._origins(start + out.shape[1] / rate)
        assert own is not None
        if not self._sound.read(own, origins, start, out, rate):
            self.frame_count()  # This tells silence from a file that is cut.

    def read(
        self, indices: Iterable[int], deliver: Deliver, cores: int, *, may_leave_out: bool = False
    ) -> None:
        """Decode the frames with these ascending indices, spreading their GOPs over `cores`.

        Args:
            may_leave_out: Where damage is skipped, a frame that it has cost is no error.
        """

        def checked(own: list[int], run: FrameRun | DecodeError) -> None:
            if isinstance(run, DecodeError):
                if self._raises or not may_leave_out:
                    raise run
                _log.warning("%s", run)
                return
            if self._raises and not run.infos.has_all_indices:
                self.frame_count()  # Frames that are shown before these may have been cut off.
            deliver(own, run)

        jobs, cores = (
            self._jobs(iter(indices)),
            _cores.share_of(cores, 1, self.coding.facts.pixels),
        )
        first = list(itertools.islice(jobs, min(cores, _cores.MOST_DECODERS)))
        share = _cores.share_of(cores, len(first))

        def work(job: _GopRequest, has_failed: Callable[[], bool]) -> None:
            if job.task is None:
                self._read_tail(job.indices, checked)
            else:
                self._read_gop(job, job.task, checked, share, has_failed)

        workers = len(first)
        spread(work, itertools.chain((first.pop(0) for _ in range(workers)), jobs), workers)

    def close(self) -> None:
        """Free everything but the `Access`. No call may be under way."""
        while self._idle_decoders:
            self._idle_decoders.pop().close()
        for each in (self._index, self._tail, self._tail_frames, self.coding.template):
            each.close()

    def _frames_there(self) -> int:
        with self._index_lock:
            if (listed := self._index.listed_frames) is not None:
                return listed
            self._index.complete()
        if self._index.has_tail:
            with self._tail_lock:
                self._tail.explore(until=lambda: False)
        return self._index.scanned_frames + len(self._tail.times)

    def _origins(self, until: float) -> list[float]:
        """Return what each of the source's clocks up to that time read at the first frame."""
        may_jump = self.coding.facts.clock_may_jump
        self.first_from(until if may_jump else 0.0)  # This finds the clocks.
        return [*self._index.origins, *self._tail.origins][: None if may_jump else 1] or [0.0]

    def _jobs(self, indices: Iterator[int]) -> Iterator[_GopRequest]:
        index, wanted = self._index, next(indices, None)
        while wanted is not None:
            with self._index_lock:
                gop: Gop | None = index.gop_at_index(wanted)
            if gop is None:
                if not index.has_tail:
                    raise NoSuchFrame(wanted)
                yield _GopRequest([wanted, *indices], None, may_go_on=True)
                return
            first, own = gop.first_index or 0, []
            while wanted is not None and wanted < first + len(gop.times):
                own.append(wanted)
                wanted = next(indices, None)
            task = plan(gop, [each - first for each in own], self.coding.facts)
            # Leaving the decoder ready to read on costs a few frames. A strided clip is often the
            # only read of an opening, so that is spared them.
            is_likely = self._has_been_read or own[-1] - own[0] < len(own)
            self._has_been_read |= wanted is None
            yield _GopRequest(own, task, may_go_on=wanted is None and is_likely)

    def _read_gop(
        self,
        job: _GopRequest,
        task: DecodeTask,
        deliver: _DeliverOrFail,
        cores: int,
        has_failed: Callable[[], bool],
    ) -> None:
        threads = _cores.frame_threads(_cores.cores_for(task.wanted[-1][0] + 1, cores))
        indices, cut = iter(job.indices), None
        with self._decoder_for(task) as decoder:
            for step in decoder.decode(task, threads, may_go_on=job.may_go_on):
                if isinstance(step, FrameRun):
                    deliver(list(itertools.islice(indices, len(step))), step)
                elif isinstance(step, Damage) and step.kind == "cut" and step.error is not None:
                    cut = step  # The last packet gave no frame, but that may not be a wanted one.
                elif isinstance(step, Damage) and (self._raises or step.frames):
                    deliver([next(indices)], (cut or step).as_error(self.coding.shown))
                if has_failed() or self._stopping():
                    raise Interrupted
                del step

    def _read_tail(self, indices: list[int], deliver: _DeliverOrFail) -> None:
        for index in indices:
            position = index - self._index.scanned_frames
            with self._tail_lock:
                frame = self._tail_frames.frame(position, may_be_patched=not self._raises)
            if frame is None:
                raise NoSuchFrame(index)
            deliver([index], frame)

    @contextmanager
    def _decoder_for(self, task: DecodeTask) -> Iterator[Decoder]:
        with self._pool_lock:
            idle = self._idle_decoders
            decoder = max(idle, key=lambda each: each.can_go_on_with(task), default=None)
            if decoder is None:
                decoder = Decoder(self.coding, self._options, stops_at_damage=self._raises)
            else:
                idle.remove(decoder)
        try:
            yield decoder
        finally:
            with self._pool_lock:
                idle.append(decoder)


def _open(
    access: Access, stream: int | None, pixels: PixelOptions, stopping: Callable[[], bool]
) -> OpenVideo[Demuxer]:
    demuxer = Demuxer(access, stream, stopping)
    if demuxer.is_camera:
        demuxer.close()
        raise DecodeError(
            f"{access.options.owner} cannot read {access.shown}: it is live; use Decode"
        )
    video = OpenVideo(demuxer, pixels)
    video.find_start()
    return video


def _scanner_of_new(
    access: Access, stream: int | None, stopping: Callable[[], bool]
) -> Scanner[Demuxer]:
    """Open the video again for its packets alone. The decoders of the first opening serve."""
    video = _open(access, stream, PixelOptions(), stopping)
    video.template.close()
    return video.scanner


def spread(
    work: Callable[[Job, Callable[[], bool]], None], jobs: Iterator[Job], threads: int
) -> None:
    """Call `work(job, has_failed)` for each job, on the caller's thread and `threads - 1` more.

    Jobs are drawn one at a time, so only those in hand take memory. The first error is raised
    once all the threads have ended; `work` should poll `has_failed`, and give up if so.
    """
    lock, errors = threading.Lock(), list[BaseException]()

    def serve() -> None:
        try:
            while not errors:
                with lock:
                    job = next(jobs, None)
                if job is None:
                    return
                work(job, lambda: bool(errors))
                del job
        except BaseException as error:
            errors.append(error)

    others: list[threading.Thread] = []
    try:
        for _ in range(threads - 1):
            thread = threading.Thread(target=serve, name="streamkit-reader", daemon=True)
            thread.start()
            others.append(thread)
        serve()
        for thread in others:
            thread.join()
    except BaseException as error:  # Ctrl-C came while it waited, or no thread could be started.
        errors.insert(0, error)
        for thread in others:
            thread.join()
    try:
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # The traceback would otherwise tie the error into a cycle.
