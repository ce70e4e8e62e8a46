"""Deals a stored video's work out to its decoders, and keeps their frames in order.

A decoder works in turns of some milliseconds, so that it shares the thread budget with other
stages. The rules for cores and memory are the pure functions of `stages.media.plan._cores`.
"""

import math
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
from stages.media.codec._planned import Decoded, Run
from stages.media.plan import _cores
from stages.media.plan._tasks import DecodeTask

# A decoder works until its room is full, and starts again only once half of that is free.
FULL, LOW_WATER = 1.0, 0.5
# A decoder whose frames must wait for earlier ones takes turns of this many seconds.
_WAITING_TURN = 0.05

Item = Frame | ResizedFrame | Damage


class Output:
    """What came of one piece of work. Its lane appends, and the event loop takes.

    Attributes:
        added: How many items have been appended so far. `frames` leaves out the damage.
    """

    def __init__(self, packets: int) -> None:
        self.items: deque[Item] = deque()
        self.packets_left = packets
        self.added = self.frames = self.bytes_in = self.bytes_out = 0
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
        self.steps: Iterator[Decoded | Run] = iter(())
        self.is_on_tail = False
        self.cores = 1

    def close(self) -> None:
        self.steps = iter(())
        self.decoder.close()


class Schedule:
    """`turn` and `finish` run on the lanes' threads, and the rest on the event loop.

    Attributes:
        outputs: One for each piece of work that was begun, in the video's order. Other threads
            change it, so iterate only over its `copy()`, which is atomic even without the GIL.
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
        self._halted = self._has_failed = self._has_head_start = False
        self._frames_before_head = 0
        self._fusion = session.fusion
        # The turn that makes this many frames ends at once, so that the first result comes soon.
        self._first_batch = 1 if self._fusion is None else self._fusion.batch_size
        # Once a frame has been made, its own size takes the place of this guess.
        self._frame_bytes = max(1, read.coding.facts.pixels * 3 // 2)
        if self._fusion is not None and not session.settings.keep_frame:
            self._frame_bytes = self._fusion.resize.frame_bytes or self._frame_bytes

    @property
    def is_finished(self) -> bool:
        # A lane adds the output before it removes the work, so these are read in this order.
        return self._prefetcher.planned_all and not self._prefetcher.work and not self.outputs

    @property
    def has_news(self) -> bool:
        """Whether there is anything for the event loop to emit, or to conclude."""
        return not self.outputs or bool(self.outputs[0].items) or self.outputs[0].done

    @property
    def needs_another_lane(self) -> bool:
        has_more = self._prefetcher.work or not self._prefetcher.planned_all
        if self._halted or (self._has_head_start and self._first_batch):
            return False
        return len(self._lanes) < self._division.decoders and bool(has_more)

    def add_lane(self) -> Lane:
        now = self._context.device.now
        self._lanes.append(
            Lane(self._session.new_decoder(self._read, lambda _: now(), in_runs=True))
        )
        return self._lanes[-1]

    def has_work(self, lane: Lane, *, below: float) -> bool:
        """Whether `lane` has something to decode, and less than this share of its room is taken."""
        return self._room_for(lane, below) > 0

    def turn(self, lane: Lane) -> None:
        """Decode until the lane has no room or no work, or its time is up."""
        device = self._context.device
        self._pace = _cores.pace_for(device.threads, sources_on(device))
        started = time.monotonic()
        while (room := self._room_for(lane, FULL)) > 0:
            if (output := lane.output) is None:
                cores = lane.cores
                self._begin(lane)
                if lane.cores > cores or self.needs_another_lane or self._prefetcher.has_run_low:
                    return  # The event loop has to act on that.
            elif self._decode(lane, output, room, started):
                return

    def remove_head(self) -> None:
        """Go on to the next output, once the first is done and empty. Raise any error of that."""
        self._frames_before_head += self.outputs[0].frames
        self.outputs.popleft().raise_error()

    def halt(self) -> None:
        self._halted = self._prefetcher.halted = True

    def lanes_with_gaps(self) -> list[Lane]:
        """Return the lanes whose remaining frames come before some that are decoded already."""
        outputs = self.outputs.copy()
        while outputs and not outputs.pop().items:
            pass
        return [lane for lane in self._lanes if lane.output in outputs]

    def finish(self, lane: Lane) -> None:
        """Decode the rest of the lane's work, for as long as the run is being drained."""
        while lane.output is not None and self._context.draining:
            self._decode(lane, lane.output, 1, -math.inf)

    def discard(self) -> int:
        """Drop all that is waiting, and return how many frames that was."""
        items = [item for output in self.outputs.copy() for item in output.items.copy()]
        self.outputs.clear()
        self._prefetcher.work.clear()
        return sum(not isinstance(item, Damage) for item in items)

    def _room_for(self, lane: Lane, level: float) -> float:
        """Return about how many frames `lane` may add now."""
        output, outputs, division = lane.output, tuple(self.outputs.copy()), self._division
        prefetcher = self._prefetcher
        if self._halted or self._context.stopping:
            return 0
        if output is None:
            if self._has_failed or not prefetcher.has_work or len(outputs) >= 2 * division.decoders:
                return 0
            if sum([not each.done for each in outputs]) >= division.decoders:
                return 0
            ready = len(outputs[0].items) if outputs else 0
            if _cores.is_behind(self._pace, ready, ready * self._frame_bytes, level):
                return 0  # Further work would only take memory.
        elif lane.is_on_tail and prefetcher.is_starved and not prefetcher.has_packets:
            return 0
        held = [each.bytes_in - each.bytes_out for each in outputs]
        if (spare := division.spare_bytes - sum(held)) > 0:
            return spare / self._frame_bytes / division.decoders
        if outputs[:1] == (output,):  # All the others are waiting for this one.
            outputs, held = outputs[:1], held[:1]
        frames = sum([len(each.items) for each in outputs])
        return _cores.read_ahead_room(self._pace, frames, sum(held), self._frame_bytes, level)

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
                head_start = self._head_start(work)
                self._has_head_start = head_start > lane.cores
                threads = _cores.frame_threads(max(lane.cores, head_start))
                lane.steps = self._read.decode(lane.decoder, work, threads, prefetcher.packets())
                lane.output = output
            self.outputs.append(output)
            prefetcher.work.popleft()
            prefetcher.open_packets = _cores.open_packets(
                self._division.decoders, prefetcher.packets_left, self._frame_bytes
            )

    def _divide(self, work: Work) -> _cores.Division:
        cores = self._share()
        if not isinstance(work, DecodeTask):
            return _cores.Division(1, 1 if self._read.is_one_packet else cores, 0)
        packets, nbytes = len(work.packets), work.nbytes + len(work.wanted) * self._frame_bytes
        begun = sum(max(0, each.packets_left) for each in self.outputs.copy() if not each.done)
        others = begun + self._prefetcher.packets_left - packets
        return _cores.divide(cores, packets, nbytes, others, len(self._lanes))

    def _head_start(self, work: Work) -> int:
        """Return the cores for work that has the whole of the first batch, and 1 for any other."""
        is_first = not (self.outputs or self._frames_before_head)
        if not (
            is_first and isinstance(work, DecodeTask) and len(work.wanted) >= self._first_batch
        ):
            return 1
        return _cores.head_start(self._share(), self._read.coding.facts.pixels, self._first_batch)

    def _share(self) -> int:
        device = self._context.device
        return _cores.share_of(device.threads, sources_on(device))

    def _decode(self, lane: Lane, output: Output, room: float, started: float) -> bool:
        """Take at least one step of the lane's work. Return whether the turn is over."""
        try:
            for step in lane.steps:
                if step is None and lane.is_on_tail and self._prefetcher.is_starved:
                    return False
                before = output.added
                goes_on = self._add(output, step if isinstance(step, list) else [step])
                del step
                if not goes_on:
                    break
                room -= output.added - before
                if self._halted or self._is_time_up(output, started):
                    return True
                if room <= 0:
                    return False
        except Exception as error:
            output.error, self._has_failed = error, True
        is_over = self._is_time_up(output, started)
        lane.output, lane.steps, output.done = None, iter(()), True
        return is_over or self._is_head(output)

    def _add(self, output: Output, steps: Run) -> bool:
        """Put steps into `output`. Return False at damage that ends the read."""
        fusion = self._fusion if self._is_head(output) else None
        output.packets_left -= len(steps)
        for step in steps:
            output.added += step is not None
            if isinstance(step, Damage):
                output.items.append(step)
                if step.kind == "broken" and self._session.policy.raises:
                    self._has_failed = True
                    return False
            elif step is not None:
                if fusion is not None and type(step) is ResizedFrame:
                    fusion.add(step, self._frames_before_head + output.frames)
                self._frame_bytes = step.nbytes
                output.frames += 1
                output.bytes_in += step.nbytes
                output.items.append(step)
        return True

    def _is_head(self, output: Output) -> bool:
        return next(iter(self.outputs.copy()), None) is output

    def _is_time_up(self, output: Output, started: float) -> bool:
        """A turn's end wakes the event loop, which only the head's frames are any use to."""
        seconds = self._pace.seconds
        if not self._is_head(output):
            seconds = max(seconds, _WAITING_TURN)
        elif self._first_batch and self._frames_before_head + output.frames >= self._first_batch:
            self._first_batch = 0
            return True
        return time.monotonic() >= started + seconds
