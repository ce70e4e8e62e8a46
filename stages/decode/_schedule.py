"""Deals a recording's work out to its decoders, and keeps their frames in order.

A decoder works in turns of some milliseconds, so that it shares the thread budget with other
stages. The rules for cores and memory are the pure functions of `stages.media.plan._cores`.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator

from stages.decode._budget import sources_on
from stages.decode._prefetch import Prefetcher
from stages.decode._session import Session
from stages.items._frame import Frame
from stages.items._resized_frame import ResizedFrame
from stages.media._forward import ForwardRead, Work
from stages.media.codec._damage import Damage
from stages.media.codec._decoder import Decoder
from stages.media.codec._planned import Decoded
from stages.media.plan import _cores
from stages.media.plan._tasks import DecodeTask

# A decoder works until its room is full, and starts again only once half of that is free.
FULL, LOW_WATER = 1.0, 0.5
# The first turns are short, so that the first frames come soon. Each is twice as long as the last.
_FIRST_TURN = 0.002

Item = Frame | ResizedFrame | Damage


class Output:
    """What came of one piece of work. Its lane appends, and the event loop takes."""

    def __init__(self, packets: int) -> None:
        self.items: deque[Item] = deque()
        self.packets_left = packets
        self.frames = self.bytes_in = self.bytes_out = 0
        self.done = False
        self.error: Exception | None = None

    def take(self) -> Item:
        item = self.items.popleft()
        if not isinstance(item, Damage):
            self.bytes_out += item.nbytes
        return item

    def raise_error(self) -> None:
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None  # The traceback would otherwise tie it into a cycle.


class Lane:
    """A decoder, and the work that it has in hand."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.output: Output | None = None
        self.steps: Iterator[Decoded] = iter(())
        self.is_on_tail = False
        self.cores = 1

    def close(self) -> None:
        self.steps = iter(())
        self.decoder.close()


class Schedule:
    """`turn` and `finish` run on the lanes' threads, and the rest on the event loop.

    Attributes:
        outputs: One for each piece of work that was begun, in the video's order.
    """

    def __init__(self, session: Session, read: ForwardRead, prefetcher: Prefetcher) -> None:
        self.outputs: deque[Output] = deque()
        self._session = session
        self._context = session.context
        self._read = read
        self._prefetcher = prefetcher
        self._lanes: list[Lane] = []
        self._lock = threading.Lock()  # It keeps `outputs` in the order of the work.
        self._division = _cores.Division(decoders=1, cores=1, spare_bytes=0)
        self._pace = _cores.pace_for(1, 1)
        self._turn_seconds = _FIRST_TURN
        self._halted = self._has_failed = False
        self._frames_before_head = 0
        self._fusion = session.fusion
        # Once a frame has been made, its own size takes the place of this guess.
        self._frame_bytes = max(1, read.coding.facts.pixels * 3 // 2)
        if self._fusion is not None and not session.settings.keep_frame:
            self._frame_bytes = self._fusion.resize.frame_bytes or self._frame_bytes

    @property
    def is_finished(self) -> bool:
        # A lane adds the output before it removes the work, so these are read in this order.
        return self._prefetcher.planned_all and not self._prefetcher.work and not self.outputs

    @property
    def needs_another_lane(self) -> bool:
        has_more = self._prefetcher.work or not self._prefetcher.planned_all
        return len(self._lanes) < self._division.decoders and bool(has_more) and not self._halted

    def add_lane(self) -> Lane:
        now = self._context.device.now
        self._lanes.append(Lane(self._session.new_decoder(self._read, lambda _: now())))
        return self._lanes[-1]

    def has_work(self, lane: Lane, *, below: float) -> bool:
        """Whether `lane` has something to decode, and less than this share of its room is taken."""
        return self._room_for(lane, below) > 0

    def turn(self, lane: Lane) -> None:
        """Decode until the lane has no room or no work, or its time is up."""
        device = self._context.device
        self._pace = pace = _cores.pace_for(device.threads, sources_on(device))
        seconds = min(self._turn_seconds, pace.seconds)
        until = time.monotonic() + seconds
        while (room := self._room_for(lane, FULL)) > 0 and time.monotonic() < until:
            if lane.output is not None:
                self._decode(lane, lane.output, room, until)
                self._turn_seconds = min(2 * seconds, pace.seconds)
                continue
            cores = lane.cores
            self._begin(lane)
            if lane.cores > cores or self.needs_another_lane or self._prefetcher.has_run_low:
                return  # The event loop has to act on that.

    def remove_head(self) -> None:
        """Go on to the next output, once the first is done and empty. Raise any error of that."""
        self._frames_before_head += self.outputs[0].frames
        self.outputs.popleft().raise_error()

    def halt(self) -> None:
        self._halted = self._prefetcher.halted = True

    def lanes_with_gaps(self) -> list[Lane]:
        """Return the lanes whose remaining frames come before some that are decoded already."""
        outputs = list(self.outputs)
        while outputs and not outputs.pop().items:
            pass
        return [lane for lane in self._lanes if lane.output in outputs]

    def finish(self, lane: Lane) -> None:
        """Decode the rest of the lane's work, for as long as the run is being drained."""
        while lane.output is not None and self._context.draining:
            self._decode(lane, lane.output, 1, 0)

    def discard(self) -> int:
        """Drop all that is waiting, and return how many frames that was."""
        items = [item for output in tuple(self.outputs) for item in tuple(output.items)]
        self.outputs.clear()
        self._prefetcher.work.clear()
        return sum(not isinstance(item, Damage) for item in items)

    def _room_for(self, lane: Lane, level: float) -> float:
        """Return about how many frames `lane` may add now."""
        output, outputs, division = lane.output, tuple(self.outputs), self._division
        prefetcher = self._prefetcher
        if self._halted or self._context.stopping:
            return 0
        if output is None:
            if self._has_failed or not prefetcher.has_work or len(outputs) >= 2 * division.decoders:
                return 0
            if sum([not each.done for each in outputs]) >= division.decoders:
                return 0
            if outputs and len(outputs[0].items) >= self._pace.frames_ahead * level:
                return 0  # The consumer is behind, so further work would only take memory.
        elif lane.is_on_tail and prefetcher.is_starved and not prefetcher.has_packets:
            return 0
        spare = division.spare_bytes - sum([each.bytes_in - each.bytes_out for each in outputs])
        if spare > 0:
            return spare / self._frame_bytes / division.decoders
        if outputs[:1] == (output,):  # All the others are waiting for this one.
            outputs = outputs[:1]
        frames = sum([len(each.items) for each in outputs])
        nbytes = sum([each.bytes_in - each.bytes_out for each in outputs])
        return _cores.read_ahead_room(self._pace, frames, nbytes, self._frame_bytes, level)

    def _begin(self, lane: Lane) -> None:
        prefetcher = self._prefetcher
        with self._lock:
            if not self.has_work(lane, below=FULL) or (work := prefetcher.peek()) is None:
                return
            output = Output(len(work.packets) if isinstance(work, DecodeTask) else 0)
            if isinstance(work, Exception):
                output.error, output.done = work, True
            else:
                self._division = division = self._divide(work)
                prefetcher.decoders, prefetcher.cores = division.decoders, division.cores
                lane.cores, lane.is_on_tail = division.cores, not isinstance(work, DecodeTask)
                threads = _cores.frame_threads(lane.cores)
                lane.steps = self._read.decode(lane.decoder, work, threads, prefetcher.packets())
                lane.output = output
            self.outputs.append(output)
            prefetcher.work.popleft()

    def _divide(self, work: Work) -> _cores.Division:
        device = self._context.device
        cores = _cores.share_of(device.threads, sources_on(device))
        if not isinstance(work, DecodeTask):
            return _cores.Division(1, 1 if self._read.is_one_packet else cores, 0)
        packets, nbytes = len(work.packets), work.nbytes + len(work.wanted) * self._frame_bytes
        begun = sum(max(0, each.packets_left) for each in tuple(self.outputs) if not each.done)
        others = begun + self._prefetcher.packets_left - packets
        return _cores.divide(cores, packets, nbytes, others, len(self._lanes))

    def _decode(self, lane: Lane, output: Output, room: float, until: float) -> None:
        """Take at least one step of the lane's work."""
        prefetcher, fusion, outputs = self._prefetcher, self._fusion, self.outputs
        try:
            for step in lane.steps:
                output.packets_left -= 1
                if step is None:
                    if lane.is_on_tail and prefetcher.is_starved:
                        return
                elif isinstance(step, Damage):
                    output.items.append(step)
                    room -= 1
                    if step.kind == "broken" and self._session.policy.raises:
                        self._has_failed = True
                        break
                else:
                    self._frame_bytes = nbytes = step.nbytes
                    if fusion is not None and type(step) is ResizedFrame and outputs[0] is output:
                        fusion.add(step, self._frames_before_head + output.frames)
                    output.frames += 1
                    output.bytes_in += nbytes
                    output.items.append(step)
                    room -= 1
                del step
                if room <= 0 or self._halted or time.monotonic() >= until:
                    return
        except Exception as error:
            output.error, self._has_failed = error, True
        lane.output, lane.steps, output.done = None, iter(()), True
