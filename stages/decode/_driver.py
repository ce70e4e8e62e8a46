"""Decodes a stored video on several decoders at once, and emits its frames in order.

Every kind of recording comes this way: a path, bytes, a file object, an upload or a URL.
"""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

import anyio

from stages.decode._background import Start, background
from stages.decode._prefetch import Prefetcher
from stages.decode._schedule import LOW_WATER, Lane, Schedule
from stages.decode._session import Session
from stages.media._forward import ForwardRead
from stages.media.codec._damage import Damage
from stages.media.plan._cores import is_large
from streamkit import DeviceEvent, DeviceQueue

# A second turn waits on each queue, so that a decoder goes on while the event loop is busy.
_TURNS_AHEAD = 2


class _Signal:
    """Wakes the tasks that are waiting now. Check a condition, wait, and check again."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def set(self) -> None:
        if (event := self._event) is not None:
            self._event = None
            event.set()

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


class Driver:
    """The event loop's side: a task that keeps the prefetcher going, and one for each lane."""

    def __init__(self, session: Session, read: ForwardRead) -> None:
        self._context = session.context
        self._policy = session.policy
        self._read = read
        self._prefetcher = Prefetcher(read)
        session.fuse()
        self._schedule = Schedule(session, read, self._prefetcher)
        self._cleanup = AsyncExitStack()
        self._queues: dict[Lane, DeviceQueue] = {}
        self._resting: set[Lane] = set()
        self._frames_came, self._work_came, self._work_went = _Signal(), _Signal(), _Signal()

    async def run(self) -> None:
        schedule, context = self._schedule, self._context
        try:
            async with self._cleanup:
                try:
                    async with background() as start:
                        if not self._prefetcher.is_local:
                            start(self._prefetch)
                        self._add_lane(start)
                        await context.emit_from(self._in_order())
                except BaseException as ending:
                    schedule.halt()
                    # After an error of its own, the frames that wait would follow a gap.
                    if context.draining and not isinstance(ending, Exception):
                        with anyio.CancelScope(shield=True):
                            await self._drain()
                    raise
                schedule.halt()
        finally:
            context.count("discarded", schedule.discard())
        await context.queue.run(self._read.check_end, self._policy)

    async def _in_order(self) -> AsyncIterator[Any]:
        schedule, outputs = self._schedule, self._schedule.outputs
        while not schedule.is_finished:
            is_done = bool(outputs) and outputs[0].done  # Read first: a frame may come between.
            if outputs and (head := outputs[0]).items:
                if isinstance(item := head.take(), Damage):
                    self._policy.apply(item)
                    self._wake_lanes()
                    continue
                if self._resting and (len(head.items) % 4 == 0 or is_large(item.nbytes)):
                    self._wake_lanes()
                ready = [item]
                del item  # While the output is full, nothing here may keep the frame alive.
                yield ready.pop()
            elif is_done:
                schedule.remove_head()
                self._wake_lanes()
            else:
                await self._frames_came.wait()

    async def _drain(self) -> None:
        """Pass on every frame that was decoded, after decoding those that belong between them."""
        schedule, context = self._schedule, self._context
        for queue in self._queues.values():
            await queue.synchronize()
        for lane in schedule.lanes_with_gaps():
            await self._queues[lane].run(schedule.finish, lane)
        await self._cleanup.aclose()
        while schedule.outputs and context.draining:
            head = schedule.outputs[0]
            while head.items:
                if isinstance(item := head.take(), Damage):
                    self._policy.apply(item)
                else:
                    context.emit_nowait(item)  # type: ignore[arg-type]
            if not head.done:
                break
            schedule.remove_head()

    async def _prefetch(self) -> None:
        while True:
            if self._prefetcher.has_room(LOW_WATER):
                await self._context.queue.run(self._prefetcher.fill)
                self._frames_came.set()  # There may be none to come.
                self._wake_lanes()
            else:
                await self._work_went.wait()

    def _add_lane(self, start: Start) -> None:
        lane = self._schedule.add_lane()
        queue = self._queues[lane] = self._context.device.queue(self._context.name, kernels=False)
        self._cleanup.push_async_exit(queue)
        queue.defer(lane.close)
        start(lambda: self._serve(lane, queue, start))

    async def _serve(self, lane: Lane, queue: DeviceQueue, start: Start) -> None:
        schedule, turns = self._schedule, deque[DeviceEvent[None]]()
        while True:
            while len(turns) < _TURNS_AHEAD and schedule.has_work(lane, below=LOW_WATER):
                turn = await queue.launch(schedule.turn, lane, threads=lane.cores, background=True)
                turns.append(turn)
            if not turns:
                self._resting.add(lane)
                await self._work_came.wait()
                self._resting.remove(lane)
                continue
            await turns.popleft()
            while schedule.needs_another_lane:
                self._add_lane(start)
            if schedule.has_news:
                self._frames_came.set()
            self._work_went.set()
            self._wake_lanes()

    def _wake_lanes(self) -> None:
        if any(self._schedule.has_work(lane, below=LOW_WATER) for lane in self._resting):
            self._work_came.set()
