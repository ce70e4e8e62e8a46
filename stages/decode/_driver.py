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
from stages.decode._schedule import LOW_WATER, DecoderState, Schedule
from stages.decode._session import Session
from stages.media._forward import ForwardRead
from stages.media.codec._damage import Damage
from streamkit import DeviceEvent, DeviceQueue

# A second time slice waits on each queue, so that a decoder goes on while the event loop is busy.
_SLICES_AHEAD = 2


class _Wakeup:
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


class DecodeDriver:
    """The event loop's side: a task that keeps the prefetcher going, and one for each decoder."""

    def __init__(self, session: Session, read: ForwardRead) -> None:
        self._context = session.context
        self._policy = session.policy
        self._read = read
        self._prefetcher = Prefetcher(read)
        self._schedule = Schedule(session, read, self._prefetcher)
        self._cleanup = AsyncExitStack()
        self._queues: dict[DecoderState, DeviceQueue] = {}
        self._resting: set[DecoderState] = set()
        self._frames_came, self._work_came, self._work_went = _Wakeup(), _Wakeup(), _Wakeup()

    async def run(self) -> None:
        schedule, context = self._schedule, self._context
        try:
            async with self._cleanup:
                try:
                    async with background() as start:
                        if not self._prefetcher.is_local:
                            start(self._prefetch)
                        self._add_decoder(start)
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
                    self._wake_decoders()
                    continue
                if self._resting:
                    self._wake_decoders()
                ready = [item]
                del item  # While the output is full, nothing here may keep the frame alive.
                yield ready.pop()
            elif is_done:
                schedule.remove_head()
                self._wake_decoders()
            else:
                await self._frames_came.wait()

    async def _drain(self) -> None:
        """Pass on every frame that was decoded, after decoding those that belong between them."""
        schedule, context = self._schedule, self._context
        for queue in self._queues.values():
            await queue.synchronize()
        for state in schedule.decoders_with_gaps():
            await self._queues[state].run(schedule.finish, state)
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
                self._wake_decoders()
            else:
                await self._work_went.wait()

    def _add_decoder(self, start: Start) -> None:
        state = self._schedule.add_decoder()
        queue = self._queues[state] = self._context.device.queue(self._context.name, kernels=False)
        self._cleanup.push_async_exit(queue)
        queue.defer(state.close)
        start(lambda: self._serve(state, queue, start))

    async def _serve(self, state: DecoderState, queue: DeviceQueue, start: Start) -> None:
        schedule, slices = self._schedule, deque[DeviceEvent[None]]()
        while True:
            while len(slices) < _SLICES_AHEAD and schedule.has_work(state, below=LOW_WATER):
                event = await queue.launch(
                    schedule.run_slice, state, threads=state.cores, background=True
                )
                slices.append(event)
            if not slices:
                self._resting.add(state)
                await self._work_came.wait()
                self._resting.remove(state)
                continue
            await slices.popleft()
            while schedule.needs_another_decoder:
                self._add_decoder(start)
            if schedule.has_news:
                self._frames_came.set()
            self._work_went.set()
            self._wake_decoders()

    def _wake_decoders(self) -> None:
        if any(self._schedule.has_work(state, below=LOW_WATER) for state in self._resting):
            self._work_came.set()
