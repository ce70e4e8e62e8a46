"""Implements `context.map`: applies a function to every item, perhaps to several at once."""

import itertools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from streamkit._errors import ArgumentError, ClosedError
from streamkit.device._executor import QueueJob
from streamkit.device._loop import Signal, from_any_thread, spawn, wait_until
from streamkit.flow.engine._link import LINK_BYTES, LINK_FRAMES
from streamkit.flow.engine._node import Stopped, is_async, not_awaitable
from streamkit.flow.engine._parcel import Entry, Mark, Parcel
from streamkit.flow.engine._stage_node import CURRENT_CALL, CallState, StageNode

FILTERED: Any = object()
"""Returned by a mapped function in place of a result, to leave the item out."""

_NOT_RUN: Any = object()

# Blocking calls are queued ahead to cover about this many seconds. Quick calls then share one wake-
# up of the thread. Slow calls leave the newest item upstream, where a `Buffer` may replace it.
QUEUE_AHEAD = 0.001
# A sink that feeds an encoder's threads would leave them idle while it waited for the event loop.
_SINK_QUEUE_AHEAD = 0.02


async def map_items(
    node: StageNode, fn: Callable[[Any], Any], concurrency: int, ordered: bool
) -> None:
    if node.input_memory == "device" and node.graph.device._driver is not None:
        fn = _on_the_device(node, fn)
    if not is_async(fn):
        await _BlockingMap(node, fn, concurrency, ordered).run()
    elif concurrency > 1:
        await _AsyncMap(node, fn, concurrency, ordered).run()
    else:
        with node.interruptible():
            await node.run_under_policy(lambda: _one_by_one(node, fn))


def _on_the_device(node: StageNode, fn: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    """Wrap `fn` so that its item is uploaded first, and a blocking `fn` runs as a kernel."""

    async def call(item: Any) -> Any:
        item = await node.queue.upload(item)
        return await fn(item) if is_async(fn) else not_awaitable(fn, await node.queue.run(fn, item))

    return call


async def _one_by_one(node: StageNode, fn: Callable[[Any], Awaitable[Any]]) -> None:
    output = node.outputs[0] if node.outputs else None
    while (parcel := await node.receive()) is not None:
        result = await fn(parcel.item)
        if node.timeout is not None:
            await node.pause_timer()
        _deliver(node, parcel, result)
        # A blocked stage must keep neither its input nor its result alive.
        node.current = parcel = result = None
        if output is not None and output.full:
            await node.wait_for_room()


async def map_waiting(node: StageNode, fn: Callable[[list[Any]], Awaitable[list[Any]]]) -> None:
    """The later items stay on the link during the call, so a stop or a failure finds them there."""
    link = node.inputs[0]
    link.lengthen()

    async def serve(first: Parcel) -> None:
        later = []
        for entry in () if node.intake.ready or node.uploads else link.entries:
            if not isinstance(entry, Parcel):
                break
            later.append(entry)
        results = await fn([first.item, *[parcel.item for parcel in later]])
        if node.timeout is not None:
            await node.pause_timer()
        _deliver(node, first, results[0])
        node.current = None
        for parcel, result in zip(later, results[1:], strict=False):
            if link.entries and link.entries[0] is parcel:  # A `Buffer` may have dropped it.
                link.pop()
                _deliver(node, parcel, result)

    async def loop() -> None:
        while (first := await node.receive()) is not None:
            await serve(first)
            del first
            await node.wait_for_room()

    with node.interruptible():
        await node.run_under_policy(loop)


def _deliver(node: StageNode, parcel: Parcel, result: Any) -> int:
    """Pass a result on, record the outcome of its input, and return the result's size."""
    nbytes = 0
    if result is not FILTERED and node.outputs:
        if node.owner.uses_device_memory:
            node.owner.check_result(result)
        made = parcel.derive(result)
        node.outputs[0].push(made)
        nbytes = made.nbytes
    node.record_outcome(parcel, "filtered" if result is FILTERED else "consumed")
    return nbytes


class _Slot:
    """An entry that has been taken from the input, and the state of the call on it."""

    __slots__ = ("done", "entry", "error", "job", "scope", "started", "state", "value")

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.started = self.done = isinstance(entry, Mark)
        self.value: Any = None
        self.error: BaseException | None = None
        self.job: QueueJob | None = None
        self.scope: anyio.CancelScope | None = None
        self.state: CallState | None = None

    def record_counts(self) -> bool:
        """Put what the call counted into the ledger. Return whether it counted anything."""
        if self.state is None or not self.state.counts:
            return False
        assert isinstance(self.entry, Parcel)
        self.state.record_counts(self.entry)
        return True


class _ConcurrentMap:
    """Keeps several entries between the input and the output, in `slots`, oldest first.

    Subclasses say how a call is started and how its result comes back.
    """

    def __init__(
        self, node: StageNode, fn: Callable[[Any], Any], concurrency: int, ordered: bool
    ) -> None:
        self.node = node
        self.fn = fn
        self.concurrency = concurrency
        self.ordered = ordered or concurrency == 1
        self.slots: deque[_Slot] = deque()
        self._input = node.inputs[0]
        self._marks = 0
        # The size of the last item or result. It is taken to be large until one has been seen.
        self.nbytes = LINK_BYTES
        # Finished calls wait behind a slow one, so keeping the order needs spare slots.
        self.least_size = 2 * concurrency if self.ordered and concurrency > 1 else concurrency

    def size(self) -> int:
        """Return how many items the slots should hold now."""
        return self.least_size

    def may_start(self) -> bool:
        return True

    def start(self, slot: _Slot, parcel: Parcel) -> None:
        raise NotImplementedError

    def poll_calls(self) -> None:
        """Copy the results of the calls that have ended into their slots."""

    def prepare_to_wait(self) -> float | None:
        """Arrange to be woken. Return the latest time to look again, or None to look at once."""
        return math.inf

    def requeue_later_calls(self) -> None:
        """Called after a call has failed, before the error policy is applied."""

    async def abort(self) -> None:
        """Cancel the calls that have not ended."""
        raise NotImplementedError

    async def run(self) -> None:
        node, intake = self.node, self.node.intake
        output = node.outputs[0] if node.outputs else None
        try:
            while not node.stopping:
                self.poll_calls()
                while not (output and output.full) and (slot := self._next_done()) is not None:
                    if slot.error is None and slot.value is not _NOT_RUN:
                        self._pass_on(slot)
                    else:
                        await self._recover(slot)
                    del slot
                self._fill()
                if not self.slots and intake.exhausted:
                    if not intake.link.broken:
                        return
                    node.stop()
                await self._wait(blocked=output is not None and output.full)
            raise Stopped
        finally:
            try:
                await self.abort()
            finally:
                while self.slots:
                    self._discard(self.slots.popleft())

    def _discard(self, slot: _Slot) -> None:
        if isinstance(slot.entry, Parcel):
            slot.record_counts()
            self.node.record_outcome(slot.entry, "discarded")

    def _next_done(self) -> _Slot | None:
        slots = self.slots
        if slots and slots[0].done:
            return slots[0]
        if self.ordered:
            return None
        return next((s for s in slots if s.done and isinstance(s.entry, Parcel)), None)

    def _pass_on(self, slot: _Slot) -> None:
        if isinstance(entry := slot.entry, Parcel):
            slot.record_counts()
            self.nbytes = max(entry.nbytes, _deliver(self.node, entry, slot.value))
            self.node.last_origin = entry.origins[-1]
        else:
            self._marks -= 1
            for link in self.node.outputs:
                link.push_mark(entry)
        self.slots.remove(slot)

    async def _recover(self, slot: _Slot) -> None:
        """Replace a failed slot with whatever the error policy wants tried again."""
        assert isinstance(slot.entry, Parcel)
        place = self.slots.index(slot)
        del self.slots[place]
        self.requeue_later_calls()
        again = [slot.entry]
        if slot.error is not None:
            repeatable = not slot.record_counts()  # Another try would count the frames again.
            with self.node.interruptible():
                again = await self.node.apply_error_policy(slot.entry, slot.error, repeatable)
        for parcel in reversed(again):
            self.slots.insert(place, _Slot(parcel))

    def _has_free_slot(self, size: int) -> bool:
        if self._input.live and not self._could_start_at_once():
            return False  # A live frame would only go stale here.
        return len(self.slots) - min(self._marks, size) < size

    def _could_start_at_once(self) -> bool:
        if any(link.full for link in self.node.outputs):
            return False
        return sum(not slot.done for slot in self.slots) < self.concurrency

    def _fill(self) -> None:
        slots, intake, size = self.slots, self.node.intake, self.size()
        while self._has_free_slot(size) and (entry := intake.poll()) is not None:
            slots.append(_Slot(entry))
            self._marks += isinstance(entry, Mark)
        for slot in slots:
            if not slot.started and self.may_start() and not self.node.stopping:
                assert isinstance(slot.entry, Parcel)
                slot.started, slot.state = True, CallState(self.node.ledger, slot.entry)
                self.start(slot, slot.entry)

    async def _wait(self, blocked: bool) -> None:
        if (deadline := self.prepare_to_wait()) is None or (not blocked and self._next_done()):
            return
        node = self.node
        wants_input = self._has_free_slot(self.size())
        if wants_input:
            deadline = min(deadline, node.intake.deadline)
        busy = node.running_calls = sum(not slot.done for slot in self.slots)
        awaited = [*(node.inputs if wants_input else ()), *(node.outputs if blocked else ())]
        load = min(1.0, busy / self.concurrency) if wants_input or blocked else 1.0
        await node.park(
            "blocked" if blocked else "starved", () if busy else awaited, deadline, load
        )


class _AsyncMap(_ConcurrentMap):
    """Runs each call of an async function as a task."""

    def __init__(
        self, node: StageNode, fn: Callable[[Any], Any], concurrency: int, ordered: bool
    ) -> None:
        super().__init__(node, fn, concurrency, ordered)
        self._running = 0
        self._ended = Signal()

    def may_start(self) -> bool:
        return self._running < self.concurrency

    def start(self, slot: _Slot, parcel: Parcel) -> None:
        timeout = math.inf if self.node.timeout is None else self.node.timeout
        scope = slot.scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        answered = False

        async def call() -> None:
            nonlocal answered
            CURRENT_CALL.set(slot.state)
            try:
                with scope:
                    slot.value = await self.fn(parcel.item)
                if scope.cancelled_caught:
                    slot.error = self.node.timeout_error()
            except anyio.get_cancelled_exc_class():
                return
            except BaseException as error:
                slot.error = error
            answered = True

        def ended() -> None:
            if not answered:
                slot.error = ClosedError("the call's task was cancelled from outside the run")
            slot.done = True
            self._running -= 1
            self._ended.set()
            self.node.wake()

        self._running += 1
        spawn(call, ended, f"streamkit {self.node.name}")

    async def abort(self) -> None:
        for slot in self.slots:
            if slot.scope is not None:
                slot.scope.cancel()
        await wait_until(lambda: not self._running, self._ended)


class _BlockingMap(_ConcurrentMap):
    """Runs each call of a blocking function as a job on the stage's queue.

    With a concurrency of one, the calls queued behind a failed call must not run: a retry would
    come out of order, and a sink would go on writing. So the failed call appends to `_halt`, a list
    that those calls share. They return `_NOT_RUN`, and are queued again with a new list.
    """

    def __init__(
        self, node: StageNode, fn: Callable[[Any], Any], concurrency: int, ordered: bool
    ) -> None:
        super().__init__(node, fn, concurrency, ordered)
        if concurrency > 1 and node.options.queue is not None:
            raise ArgumentError(f"{node.name}: a shared queue runs one call at a time")
        self._queue = node.queue
        self._queue._sequence.concurrency = concurrency
        self._wake = from_any_thread(node.wake)
        self._halt: list[bool] = []
        self._seconds = math.inf

    def size(self) -> int:
        ahead = QUEUE_AHEAD if self.node.outputs else _SINK_QUEUE_AHEAD
        by_time = int(ahead / (self._seconds + 1e-9))
        by_bytes = LINK_BYTES // (self.nbytes + 1)
        return max(self.least_size, min(LINK_FRAMES, self._queue._depth, by_time, by_bytes))

    def start(self, slot: _Slot, parcel: Parcel) -> None:
        slot.job = self._queue._submit(self._call, (parcel.item, slot.state, self._halt))

    def _call(self, item: Any, state: CallState, halt: list[bool]) -> Any:
        if halt:
            return _NOT_RUN
        CURRENT_CALL.set(state)
        if self.concurrency == 1:  # Threads that the function starts do not inherit the variable.
            self.node.only_call = state
        started = time.perf_counter()
        try:
            return not_awaitable(self.fn, self.fn(item))
        except BaseException:
            if self.concurrency == 1:
                halt.append(True)
            raise
        finally:
            if self.node.only_call is state:
                self.node.only_call = None
            self._seconds = time.perf_counter() - started

    def poll_calls(self) -> None:
        for slot in self.slots:
            if (job := slot.job) is None:
                continue
            if job.done:
                slot.value, slot.error, slot.done, slot.job = job.value, job.error, True, None
            elif self.node.timeout is not None and self._time_left(job) <= 0:
                if self.concurrency == 1:
                    self._halt.append(True)
                if self._queue._abandon(job):
                    slot.error, slot.done, slot.job = self.node.timeout_error(), True, None

    def prepare_to_wait(self) -> float | None:
        jobs = (slot.job for slot in self.slots if slot.job is not None)
        running = list(itertools.islice(jobs, self.concurrency))
        if not all(self._queue._executor.watch(job, self._wake) for job in running):
            return None
        if self.node.timeout is None or not running:
            return math.inf
        return anyio.current_time() + min(map(self._time_left, running))

    def requeue_later_calls(self) -> None:
        if self.concurrency == 1:
            self._withdraw()
            self._halt = []
            fresh = [_Slot(slot.entry) for slot in self.slots]
            self.slots.clear()
            self.slots.extend(fresh)

    async def abort(self) -> None:
        self._withdraw()

    def _withdraw(self) -> None:
        for slot in reversed(self.slots):
            if slot.job is not None:
                self._queue._executor.withdraw(slot.job)

    def _time_left(self, job: QueueJob) -> float:
        assert self.node.timeout is not None
        spent = 0.0 if job.started is None else self._queue._executor.clock() - job.started
        return self.node.timeout - spent
