"""Deals a stored video's work out to its decoders, and keeps their frames in order.

A decoder works in time slices, so that it shares the thread budget with other stages. The rules for
cores and memory are the pure functions of `stages.media.plan._cores`.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator

from stages.decode._budget import sources_on
from stages.decode._prefetch import Prefetcher
from stages.decode._session import Item, Session, Step, frames_in
from stages.media._forward import ForwardRead, Work
from stages.media.codec._damage import Damage
from stages.media.codec._decoder import Decoder
from stages.media.plan import _cores
from stages.media.plan._tasks import DecodeTask

# A decoder works until its room is full, and starts again only once half of that is free.
FULL, LOW_WATER = 1.0, 0.5
# So it does where there is memory to spare, with a room of at most this many frames.
_ROOM_FRAMES = 64
# A decoder gives up its place in the thread budget after this long. That wakes the event loop, and
# with cold caches it costs about a millisecond of a core.
_SLICE_SECONDS = 0.1


class TaskOutput:
    """What came of one piece of work. Its decoder appends, and the event loop takes.

    Each count has one writer, so no lock is needed.
    """

    def __init__(self, packets: int) -> None:
        self.items: deque[tuple[Item | Damage, int, int]] = deque()  # with their frames and bytes
        self.packets_left = packets
        self.frames_in = self.frames_out = self.bytes_in = self.bytes_out = 0
        self.done = False
        self.error: Exception | None = None

    def take(self) -> Item | Damage:
        item, frames, nbytes = self.items.popleft()
        self.frames_out += frames
        self.bytes_out += nbytes
        return item

    def raise_error(self) -> None:
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None  # The traceback would otherwise tie it into a cycle.


class DecoderState:
    """A decoder, and the work that it has in hand."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.output: TaskOutput | None = None
        self.steps: Iterator[Step] = iter(())
        self.is_on_tail = False
        self.cores = 1

    def close(self) -> None:
        self.steps = iter(())
        self.decoder.close()


class Schedule:
    """`run_slice` and `finish` run on the decoders' threads, and the rest on the event loop.

    Attributes:
        outputs: One for each piece of work that was begun, in the video's order. Other threads
            change it, so iterate only over its `copy()`, which is atomic even without the GIL.
    """

    def __init__(self, session: Session, read: ForwardRead, prefetcher: Prefetcher) -> None:
        self.outputs: deque[TaskOutput] = deque()
        self._session = session
        self._context = session.context
        self._read = read
        self._prefetcher = prefetcher
        self._decoders: list[DecoderState] = []
        self._lock = threading.Lock()  # It keeps `outputs` in the order of the work.
        self._division = _cores.Division(decoders=1, cores=1, spare_bytes=0)
        self._frames_ahead, self._share = _cores.frames_ahead(1, 1, 0), 1
        self._halted = self._has_failed = False
        offer = session.offer
        # The slice that makes this many frames ends at once, so that the first result comes soon.
        self._first_batch = 1 if offer is None else offer.batch_size
        # Once a frame has been made, its own size takes the place of this guess.
        self._frame_bytes = max(1, read.coding.facts.pixels * 3 // 2)
        if offer is not None and not session.settings.keep_frame:
            self._frame_bytes = offer.spec.frame_bytes or self._frame_bytes

    @property
    def is_finished(self) -> bool:
        # A decoder adds the output before it removes the work, so these are read in this order.
        return self._prefetcher.planned_all and not self._prefetcher.work and not self.outputs

    @property
    def has_news(self) -> bool:
        """Whether there is anything for the event loop to emit, or to conclude."""
        return not self.outputs or bool(self.outputs[0].items) or self.outputs[0].done

    @property
    def needs_another_decoder(self) -> bool:
        if self._halted or len(self._decoders) >= self._division.decoders:
            return False
        return bool(self._prefetcher.work) or not self._prefetcher.planned_all

    def add_decoder(self) -> DecoderState:
        self._decoders.append(DecoderState(self._session.new_decoder(self._read)))
        return self._decoders[-1]

    def has_work(self, state: DecoderState, *, below: float) -> bool:
        """Whether the decoder has work, and less than this share of its room is taken."""
        return self._room_for(state, below) > 0

    def run_slice(self, state: DecoderState) -> None:
        """Decode until there is no room or no work, or the time is up."""
        device = self._context.device
        load = device.threads, sources_on(device), self._read.coding.facts.pixels
        self._frames_ahead, self._share = _cores.frames_ahead(*load), _cores.share_of(*load)
        deadline = time.monotonic() + _SLICE_SECONDS
        while (room := self._room_for(state, FULL)) > 0:
            if (output := state.output) is None:
                cores = state.cores
                self._begin(state)
                if (
                    state.cores > cores
                    or self.needs_another_decoder
                    or self._prefetcher.has_run_low
                ):
                    return  # The event loop has to act on that.
            elif self._decode(state, output, room, deadline):
                return

    def remove_head(self) -> None:
        """Go on to the next output, once the first is done and empty. Raise any error of that."""
        self._first_batch = 0
        self.outputs.popleft().raise_error()

    def halt(self) -> None:
        self._halted = self._prefetcher.halted = True

    def decoders_with_gaps(self) -> list[DecoderState]:
        """Return those whose remaining frames come before some that are decoded already."""
        outputs = self.outputs.copy()
        while outputs and not outputs.pop().items:
            pass
        return [state for state in self._decoders if state.output in outputs]

    def finish(self, state: DecoderState) -> None:
        """Decode the rest of the decoder's work, for as long as the run is being drained."""
        while state.output is not None and self._context.draining:
            self._decode(state, state.output, 1, -math.inf)

    def discard(self) -> int:
        """Drop all that is waiting, and return how many frames that was."""
        frames = sum(output.frames_in - output.frames_out for output in self.outputs.copy())
        self.outputs.clear()
        self._prefetcher.work.clear()
        return frames

    def _room_for(self, state: DecoderState, level: float) -> float:
        """Return about how many frames the decoder may add now."""
        output, outputs, division = state.output, tuple(self.outputs.copy()), self._division
        prefetcher = self._prefetcher
        if self._halted or self._context.stopping:
            return 0
        if output is None:
            if self._has_failed or not prefetcher.has_work:
                return 0
            if division.decoders > 1 and len(outputs) >= 2 * division.decoders:
                return 0
            if sum([not each.done for each in outputs]) >= division.decoders:
                return 0
            ready = outputs[0].frames_in - outputs[0].frames_out if outputs else 0
            if _cores.is_behind(self._frames_ahead, ready, ready * self._frame_bytes, level):
                return 0  # Further work would only take memory.
        elif state.is_on_tail and prefetcher.is_starved and not prefetcher.has_packets:
            return 0
        held = [each.bytes_in - each.bytes_out for each in outputs]
        least = (1 - level) * min(division.spare_bytes, _ROOM_FRAMES * self._frame_bytes)
        if (spare := division.spare_bytes - sum(held)) > least:
            return spare / self._frame_bytes / division.decoders
        if outputs[:1] == (output,):  # All the others are waiting for this one.
            outputs, held = outputs[:1], held[:1]
        frames = sum([max(each.frames_in - each.frames_out, len(each.items)) for each in outputs])
        return _cores.read_ahead_room(
            self._frames_ahead, frames, sum(held), self._frame_bytes, level
        )

    def _begin(self, state: DecoderState) -> None:
        prefetcher = self._prefetcher
        with self._lock:
            if not self.has_work(state, below=FULL) or (work := prefetcher.peek()) is None:
                return
            output = TaskOutput(len(work.packets) if isinstance(work, DecodeTask) else 0)
            if isinstance(work, Exception):
                output.error, output.done = work, True
            else:
                self._division = division = self._divide(work)
                prefetcher.decoders, prefetcher.cores = division.decoders, division.cores
                prefetcher.frame_bytes = self._frame_bytes
                state.cores, state.is_on_tail = division.cores, not isinstance(work, DecodeTask)
                threads = _cores.frame_threads(state.cores, output.packets_left)
                steps = self._read.decode(state.decoder, work, threads, prefetcher.packets())
                state.steps = self._session.items_of(steps, self._run_ends(work))
                state.output = output
            self.outputs.append(output)
            prefetcher.work.popleft()

    def _run_ends(self, work: Work) -> tuple[int, ...]:
        """Return where the work's resized runs must end. The first batch waits for no more."""
        if not isinstance(work, DecodeTask) or self._session.settings.keep_frame:
            return ()
        frames = len(work.wanted)
        return 0 if self.outputs else min(self._first_batch, frames), frames

    def _divide(self, work: Work) -> _cores.Division:
        if not isinstance(work, DecodeTask):
            return _cores.Division(1, 1 if self._read.is_one_packet else self._share, 0)
        packets, nbytes = len(work.packets), work.nbytes + len(work.wanted) * self._frame_bytes
        begun = sum([max(0, each.packets_left) for each in self.outputs.copy() if not each.done])
        others = begun + self._prefetcher.packets_left - packets
        pixels = self._read.coding.facts.pixels
        return _cores.divide(self._share, packets, nbytes, others, len(self._decoders), pixels)

    def _decode(
        self, state: DecoderState, output: TaskOutput, room: float, deadline: float
    ) -> bool:
        """Take at least one step of the decoder's work. Return whether the slice is over."""
        try:
            for step in state.steps:
                frames = 1
                if isinstance(step, Damage):
                    output.items.append((step, 0, 0))
                    if step.kind == "broken" and self._session.policy.raises:
                        self._has_failed = True
                        break
                elif step is not None:
                    frames, nbytes = frames_in(step), step.nbytes
                    self._frame_bytes = nbytes // frames
                    output.frames_in += frames
                    output.bytes_in += nbytes
                    output.items.append((step, frames, nbytes))
                elif state.is_on_tail and self._prefetcher.is_starved:
                    return False
                output.packets_left -= frames
                room -= 0 if step is None else frames
                del step
                if self._halted or time.monotonic() >= deadline or self._has_first_batch(output):
                    return True
                if room <= 0:
                    return False
        except Exception as error:
            output.error, self._has_failed = error, True
        state.output, state.steps, output.done = None, iter(()), True
        # The end of a slice wakes the event loop. The other decoders' frames wait for the head's.
        return (
            self._division.decoders > 1 and self._is_head(output)
        ) or time.monotonic() >= deadline

    def _is_head(self, output: TaskOutput) -> bool:
        return next(iter(self.outputs.copy()), None) is output

    def _has_first_batch(self, output: TaskOutput) -> bool:
        if is_due := 0 < self._first_batch <= output.frames_in and self._is_head(output):
            self._first_batch = 0
        return is_due
