"""Decodes several segments of one file at once, and emits their frames in order.

Independent decoders keep cores busier than one decoder's frame threads do. Their price is the
memory for the frames that wait their turn, so frame threads take over where that is too high.
"""

import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack

import anyio

from stages.decode._background import Start, background
from stages.decode._planner import Rest, Segment
from stages.decode._reader import THREADED_SEGMENT, Decoder, Reader
from stages.decode._threads import frame_threads, is_crowded, share_of
from stages.items._frame import Frame
from stages.resize._stage import Resize
from streamkit import DeviceEvent, DeviceQueue

_MOST_LANES = 16
_BYTES_FOR_EACH_CORE = 32_000_000
# All that a single decoder reads ahead.
_FEW_FRAMES, _FEW_BYTES = 32, 12_000_000
# A turn gives up its place in the budget after this many seconds. Queueing some ahead keeps the
# decoder going while the event loop is busy.
_TURN, _TURNS_AHEAD = 0.016, 2
# Where sources outnumber cores, each turn first has to fetch its reference frames into the cache.
_CROWDED_TURN, _CROWDED_FRAMES = 0.1, 128
# The packets for which it pays to start a decoder afresh, and to start frame threads.
_SEGMENT, _WORTH_THREADS = 40, 8
# A file's end of fewer packets is not worth the memory of frame threads, on top of its lanes'.
_SHORT_END = 2 * _SEGMENT


class _Output:
    """One segment's frames, between its lane and the loop. No field has two writers."""

    def __init__(self, planned: Segment | Rest) -> None:
        self.frames: deque[Frame] = deque()
        self.packets_left = len(planned.packets) if isinstance(planned, Segment) else 0
        self.bytes_in = self.bytes_out = 0
        self.done = False
        self.error: Exception | None = None


class _Lane:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.output: _Output | None = None
        self.frames: Iterator[Frame | None] = iter(())
        self.cores = 1

    def close(self) -> None:
        self.frames = iter(())
        self.decoder.close()


class _Bell:
    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def ring(self) -> None:
        if (event := self._event) is not None:
            self._event = None
            event.set()

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


class Lanes:
    """`_turn` and what it calls run on the lanes' threads, and the rest on the event loop."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._context = reader.context
        self._resize, self._frame_bytes = None, reader.demuxer.pixels * 3 // 2
        if isinstance(after := self._context.next_stage, Resize) and not reader.settings.keep_frame:
            self._resize, self._frame_bytes = after._op, after._op.frame_bytes
        self._queues = AsyncExitStack()
        self._lanes: list[_Lane] = []
        self._resting: set[_Lane] = set()
        self._outputs: deque[_Output] = deque()  # lanes append, and the loop pops
        self._turn_seconds = _TURN / 16  # at first, so that the first frames come soon
        self._few_frames = _FEW_FRAMES
        self._allowed = 1
        self._budget = 0
        self._planned_all = self._halted = False
        self._progress, self._room = _Bell(), _Bell()

    async def run(self) -> None:
        try:
            async with self._queues, background() as start:
                self._add_lane(start)
                try:
                    await self._context.emit_from(self._in_order())
                finally:
                    self._halted = True
        finally:
            self._context.count("discarded", sum(len(out.frames) for out in tuple(self._outputs)))
            self._outputs.clear()

    async def _in_order(self) -> AsyncIterator[Frame]:
        outputs = self._outputs
        while not self._planned_all or outputs:
            done = bool(outputs) and outputs[0].done  # read first: a last frame may come between
            if outputs and (head := outputs[0]).frames:
                head.bytes_out += (nbytes := head.frames[0].nbytes)
                if len(head.frames) % 4 == 1 or nbytes > _FEW_BYTES / _FEW_FRAMES:
                    self._offer_room()
                yield head.frames.popleft()
            elif done:
                if outputs[0].error is not None:
                    raise self._take_error()
                outputs.popleft()
                self._offer_room()
            else:
                await self._progress.wait()

    def _take_error(self) -> Exception:
        error, self._outputs[0].error = self._outputs[0].error, None
        assert error is not None
        return error

    def _offer_room(self) -> None:
        if self._resting and any(self._may_go(lane, 0.5) for lane in self._resting):
            self._room.ring()

    def _add_lane(self, start: Start) -> None:
        queue = self._context.device.queue(self._context.name, kernels=False)
        self._queues.push_async_exit(queue)
        self._lanes.append(lane := _Lane(Decoder(self._reader, self._resize)))
        queue.defer(lane.close)
        start(lambda: self._serve(lane, queue, start))

    async def _serve(self, lane: _Lane, queue: DeviceQueue, start: Start) -> None:
        turns: deque[DeviceEvent[None]] = deque()
        while True:
            while len(turns) < _TURNS_AHEAD and self._may_go(lane, 0.5):
                turns.append(
                    await queue.launch(self._turn, lane, threads=lane.cores, background=True)
                )
            if not turns:
                self._resting.add(lane)
                await self._room.wait()
                self._resting.remove(lane)
                continue
            await turns.popleft()
            while len(self._lanes) < self._allowed and not (self._planned_all or self._halted):
                self._add_lane(start)
            self._progress.ring()
            self._offer_room()

    def _may_go(self, lane: _Lane, share: float) -> bool:
        """Whether there is work for `lane`, and no more than `share` of its room is taken."""
        return self._room_for(lane, share) > 0

    def _room_for(self, lane: _Lane, share: float) -> float:
        """Return about how many frames `lane` may add now."""
        output = lane.output
        outputs = tuple(self._outputs)
        if self._halted or self._context.stopping:
            return 0
        if output is None:
            if self._planned_all or len(outputs) >= 2 * self._allowed:
                return 0
            if sum([not each.done for each in outputs]) >= self._allowed:
                return 0
            if outputs and len(outputs[0].frames) >= self._few_frames * share:
                return 0  # the consumer is behind, so a further segment would only take memory
        size = max(self._frame_bytes, 1)
        if (spare := self._budget - sum([each.bytes_in - each.bytes_out for each in outputs])) > 0:
            return spare / size / self._allowed
        if outputs[:1] == (output,):  # all the others are waiting for it
            outputs = outputs[:1]
        return min(
            self._few_frames * share - sum([len(each.frames) for each in outputs]),
            (_FEW_BYTES * share - sum([each.bytes_in - each.bytes_out for each in outputs])) / size,
        )

    def _turn(self, lane: _Lane) -> None:
        crowded = is_crowded(self._context.device)
        self._few_frames = _CROWDED_FRAMES if crowded else _FEW_FRAMES
        self._turn_seconds = min(2 * self._turn_seconds, _CROWDED_TURN if crowded else _TURN)
        until = time.monotonic() + self._turn_seconds
        while (room := self._room_for(lane, 1.0)) > 0 and time.monotonic() < until:
            if (output := lane.output) is None:
                cores = lane.cores
                self._start_segment(lane)
                if lane.cores > cores or len(self._lanes) < self._allowed:
                    return
                continue
            try:
                for frame in lane.frames:
                    output.packets_left -= 1
                    if frame is not None:
                        self._frame_bytes = nbytes = frame.nbytes
                        output.bytes_in += nbytes
                        output.frames.append(frame)
                        room -= 1
                        del frame
                    if room <= 0 or self._halted or time.monotonic() >= until:
                        break
                else:
                    lane.output, output.done = None, True
            except Exception as error:
                output.error, self._planned_all = error, True
                lane.output, output.done = None, True

    def _start_segment(self, lane: _Lane) -> None:
        reader = self._reader
        with reader.lock:
            if not self._may_go(lane, 1.0):
                return
            planned = reader.next(THREADED_SEGMENT if lane.cores > 1 else _SEGMENT)
            if planned is None:
                self._planned_all = True
            elif isinstance(planned, Rest) or planned.wanted:
                lane.cores = self._divide_cores(planned)
                lane.frames = lane.decoder.frames(planned, frame_threads(lane.cores))
                self._outputs.append(output := _Output(planned))
                lane.output = output

    def _divide_cores(self, planned: Segment | Rest) -> int:
        """Settle how many decoders may run, and return the cores for this segment's."""
        cores = share_of(self._context.device)
        if isinstance(planned, Rest):
            self._allowed, self._budget = 1, 0
            return 1 if self._reader.planner.is_one_packet else cores
        length = len(planned.packets)
        budget = cores * _BYTES_FOR_EACH_CORE
        nbytes = planned.nbytes + len(planned.wanted) * self._frame_bytes
        beside = sum(max(0, each.packets_left) for each in tuple(self._outputs) if not each.done)
        work = (beside + self._reader.planner.remaining) / length
        if length < _SHORT_END:
            work = max(work, len(self._lanes) - 1)
        self._allowed = int(min(cores, _MOST_LANES, 1 + budget // nbytes, 1.5 + work))
        self._budget = budget if self._allowed > 1 else 0
        return cores // self._allowed if length >= _WORTH_THREADS else 1
