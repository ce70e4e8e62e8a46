"""One task of a run: how it starts, waits, stops and ends.

Stopping is local. A node that stops closes its inputs, which stops the nodes before it, and
ends its outputs as broken, so the nodes after it finish what they have and then stop too.
"""

import inspect
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import anyio

from streamkit._errors import ArgumentError, ClosedError, UsageError
from streamkit.device._errors import DeviceCheckError
from streamkit.device._executor import Job
from streamkit.device._loop import Signal, from_any_thread, spawn
from streamkit.device._queue import DeviceQueue
from streamkit.device.simulated._owner import OWNER
from streamkit.flow.engine._channel import Channel
from streamkit.flow.engine._options import Options
from streamkit.flow.engine._parcel import Entry, Mark, Parcel, SourceState
from streamkit.flow.engine._residence import MemoryUser
from streamkit.observe._ledger import Ledger, Outcome, Wait

if TYPE_CHECKING:
    from streamkit.flow.engine._graph import Graph

# Seconds after a stop: until the task is cancelled, and until its blocking call is abandoned.
GRACE = 0.5
_ABANDON_AFTER = 0.75
# A stage's clean-up may be what tells its blocking call to return, so however long the clean-up
# took, the call gets this many seconds after it.
_AFTER_CLEAN_UP = 0.25
# Sources may come and go for ever.
_MOST_NAMED_INPUTS = 255


class Stopped(BaseException):
    """Unwinds a stage that must stop. It is no cancellation, so clean-up can still await."""


class Node:
    """Subclasses give `work`, which returns at a good end.

    Attributes:
        source: Set on the nodes that items start at.
        excused: A policy covers its error, or nobody needed the rest of its output.
        stuck_on: The channels that it waits for, while nothing else could wake it.
    """

    runs_kernels = False
    is_consumer = False
    only_passes_on = False  # it shows its items to nobody, and has one output
    stage: Any = None
    input_memory = "any"

    def __init__(self, graph: "Graph", name: str, options: Options | None = None) -> None:
        self.graph = graph
        self.options = options or Options()
        self.name = graph.stage_names.claim(self.options.name or name)
        self.ledger = Ledger(self.name, graph.device.now, graph.spans)
        self.inputs: list[Channel] = []
        self.outputs: list[Channel] = []
        self.source: SourceState | None = None
        self.error: BaseException | None = None
        self.excused = False
        self.stopping = self.draining = self.finished = False
        self.stuck_on: Sequence[Channel] = ()
        self.calls_under_way = 0
        self.starved = False
        self.owner = MemoryUser(self)
        self.reports: deque[tuple[str, str]] = deque()
        self._good = self._parked = False
        self._signal = Signal()
        self._queue: DeviceQueue | None = None
        self._work_scope = anyio.CancelScope()
        self._abandon_at = math.inf
        self._interruptible: list[anyio.CancelScope] = []
        self._ended = Signal()
        self.position: tuple[int, ...] = ()
        graph.add(self)

    async def work(self) -> None:
        raise NotImplementedError

    def wrap_up(self) -> None:
        """Settle whatever the node still holds. Called once, after its queue has closed."""

    @property
    def fails_the_run(self) -> bool:
        """Nothing excuses what a device check finds."""
        return self.error is not None and (
            not self.excused or isinstance(self.error, DeviceCheckError)
        )

    @property
    def source_name(self) -> str | None:
        return None if self.source is None else self.source.name

    @property
    def queue(self) -> DeviceQueue:
        if self._queue is None:
            shared = self.options.queue
            if shared is None:
                self._queue = self.graph.device.queue(self.name, kernels=self.runs_kernels)
            elif shared.device._simulator is not self.graph.device._simulator:
                raise ArgumentError(f"{self.name}: its queue is on another device than the run")
            else:
                self._queue = shared.share()
        return self._queue

    def feed(self, reader: "Node") -> None:
        channel = self.new_channel(reader)
        self.outputs.append(channel)
        reader.add_input(channel)

    def add_input(self, channel: Channel) -> None:
        self.inputs.append(channel)
        self.ledger.inputs = (*self.ledger.inputs[-_MOST_NAMED_INPUTS:], channel.writer.name)

    def new_channel(self, reader: "Node") -> Channel:
        return Channel(self, reader)

    def originate(self, parcel: Parcel) -> None:
        """Pass on a parcel that starts here, as read and consumed."""
        self.ledger.entered += parcel.frames
        self.ledger.outcomes["consumed"] += parcel.frames
        self.outputs[0].push(parcel)

    def settle(self, parcel: Parcel, outcome: Outcome) -> None:
        self.ledger.outcomes[outcome] += parcel.frames
        if self.ledger.latencies.timed:
            self.ledger.time_outcomes()
        if self.graph.has_calls:
            for call in parcel.calls():
                call.release(outcome, self.name)

    def update_ledger(self) -> None:
        self.ledger.queue_depth = sum(channel.depth for channel in self.inputs)
        self.ledger.memory = self.graph.device._held_by(self.owner)
        self.ledger.peak_memory = self.owner.peak
        if self._queue is not None:
            while self.ledger.abandoned < self._queue._abandoned:
                self.ledger.abandoned += 1
                self.graph.events.add("abandoned", self.name, self.source_name)

    def publish_reports(self) -> None:
        while self.reports and not self.finished:
            kind, message = self.reports.popleft()
            self.graph.events.add(kind, self.name, self.source_name, message)

    async def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Await an async function here, or run a plain one on the queue."""
        if is_async(fn):
            return await fn(*args)
        return not_awaitable(fn, await self.queue._run_on_host(fn, *args))

    def may_give_device_memory(self) -> bool:
        if self.input_memory == "any":
            return any(channel.writer.may_give_device_memory() for channel in self.inputs)
        return self.input_memory == "device"

    def dismantle(self) -> None:
        """Let go of the other nodes, so that a finished one is freed without the collector."""
        self.inputs, self.outputs, self.error = [], [], None
        del self.owner

    # Waiting

    def wake(self) -> None:
        self.stuck_on, self.starved = (), False
        self._signal.set()

    def input_ready(self, channel: Channel) -> None:
        """Called when `channel` stops being empty, and when it ends."""
        self.wake()

    async def wait_finished(self) -> None:
        while not self.finished:
            await self._ended.wait()

    async def park(
        self,
        wait: Wait,
        on: Sequence[Channel] = (),
        deadline: float = math.inf,
        load: float = 0.0,
    ) -> None:
        """Wait for a wake-up. Give `on` only if nothing but those channels can bring one."""
        if self.stopping:
            raise Stopped
        if on and deadline == math.inf:
            self.stuck_on = on
            if self.graph.on_stuck is not None:
                self.graph.on_stuck(self)
                if not self.stuck_on:
                    return
        if self.graph.memory is not None:
            self.starved = wait == "starved" and not load
            self.graph.check_memory()
        self.ledger.switch(load, wait)
        self._parked = True
        try:
            await self._signal.wait(deadline)
        finally:
            self._parked, self.stuck_on, self.starved = False, (), False
            self.ledger.switch(1.0)
        if self.stopping:
            raise Stopped

    async def room(self) -> None:
        """Wait until no output is full."""
        for channel in self.outputs:
            while channel.full:
                await self.park("blocked", (channel,))
        if self.stopping:
            raise Stopped

    async def next_entry(self) -> Entry | None:
        """Take from the only input. Return None at its good end."""
        channel = self.inputs[0]
        while (entry := channel.pop()) is None:
            if not channel.ended or self.stopping:
                await self.park("starved", self.inputs)
            elif channel.broken:
                self.stop_now()
            else:
                break
        return entry

    async def pass_mark(self, mark: Mark) -> None:
        for channel in self.outputs:
            channel.push_mark(mark)
        await self.room()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a stop cancel the awaits in this block at once, without the grace."""
        with anyio.CancelScope() as scope:
            if self.stopping:  # `stop` cancels only the blocks that were open when it was called.
                scope.cancel()
            self._interruptible.append(scope)
            try:
                yield
            finally:
                self._interruptible.remove(scope)
        if scope.cancelled_caught:
            raise Stopped

    # Stopping

    def stop(self, *, unneeded: bool = False, draining: bool = False) -> None:
        """Stop soon. A `draining` source ends well, and what it has read still goes on."""
        self.draining = draining and (self.draining or not self.stopping)
        if not self.stopping and not self.finished:
            self.stopping = True
            now = anyio.current_time()
            self._work_scope.deadline = now + GRACE
            self._abandon_at = now + _ABANDON_AFTER
            if not self._parked:
                for scope in self._interruptible:
                    scope.cancel()
            self.wake()
        for channel in list(self.inputs):
            channel.close(unneeded=unneeded)

    def stop_now(self) -> NoReturn:
        self.stop()
        raise Stopped

    def output_closed(self, channel: Channel) -> None:
        if all(output.unneeded for output in self.outputs):
            self.excused = True
            self.stop(unneeded=True)
        elif channel.unneeded:
            self.wake()
        else:
            self.stop()

    def fail(self, error: BaseException) -> None:
        if isinstance(error, StopAsyncIteration):  # it would pass for the end of the results
            error, cause = RuntimeError(f"{self.name!r} raised StopAsyncIteration"), error
            error.__cause__ = cause
        add_note(error, self.name)
        if self.error is None:
            self.error = error
            self.graph.node_failed(self)
        elif error is not self.error:
            self.error.add_note(f"its clean-up also failed: {error!r}")
        self.stop()

    # The task

    def start(self) -> None:
        self.graph.running += 1
        self.graph.context.copy().run(spawn, self._main, self._finish, f"streamkit {self.name}")

    async def _main(self) -> None:
        OWNER.set(self.owner)
        self.ledger.switch(1.0)
        try:
            with self._work_scope:
                if not self.stopping:
                    await self.work()
                    self._good = not self.stopping
        except BaseException as error:
            self._interpret(error)
        for channel in list(self.inputs):
            channel.close(unneeded=self._good)
        try:
            if self._queue is not None:
                self._abandon_at = max(self._abandon_at, anyio.current_time() + _AFTER_CLEAN_UP)
                with anyio.CancelScope(shield=True):
                    await self._queue._close(self._wait_unless_stuck)
        except BaseException as error:
            self._interpret(error)

    async def _wait_unless_stuck(self, job: Job) -> None:
        """Wait for a blocking call. After a stop, give up once it has run out of time."""
        queue, wake = self.queue, from_any_thread(self._signal.set)
        queue._executor.watch(job, wake)
        while not job.done:
            now, left = anyio.current_time(), queue._alive_until - time.monotonic()
            if now < self._abandon_at:
                await self._signal.wait(self._abandon_at)
            elif left > 0 and self.graph.honours_keep_alive:
                # The call may shorten its time as well as extend it, so look again soon.
                await self._signal.wait(now + min(left, _AFTER_CLEAN_UP))
            else:
                return

    def _interpret(self, error: BaseException) -> None:
        quiet = (Stopped, anyio.get_cancelled_exc_class())
        if isinstance(error, BaseExceptionGroup) and error.subgroup(quiet) is not None:
            rest = error.split(quiet)[1]
            error = Stopped() if rest is None else rest
        if not isinstance(error, quiet):
            self.fail(error)
            if not isinstance(error, Exception):  # KeyboardInterrupt or SystemExit
                self.excused = False
                self.graph.cancel()
        elif not self.stopping:
            self._cancelled_from_outside()

    def _cancelled_from_outside(self) -> None:
        self.fail(ClosedError(f"the task of {self.name!r} was cancelled from outside the run"))

    def _finish(self) -> None:
        if not (self._good or self.stopping):
            self._cancelled_from_outside()
        if self.owner.finding is not None:
            self.fail(self.owner.finding)
        self.wrap_up()
        self.publish_reports()
        self.update_ledger()
        self.ledger.stop_clock()
        self.finished = True
        self._ended.set()
        good = (self._good or self.draining) and self.error is None
        for channel in self.outputs:
            channel.end(broken=not good)
        self.graph.node_finished(self)


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def not_awaitable(fn: Callable[..., Any], result: Any) -> Any:
    """Pass on what a plain function returned, unless it was meant to be awaited."""
    if inspect.iscoroutine(result):
        result.close()
        raise UsageError(
            f"{getattr(fn, '__qualname__', fn)} returned a coroutine, but is not `async def`, so "
            "it ran on a thread; wrap it in an `async def`, or use functools.partial"
        )
    return result


def add_note(error: BaseException, stage: str, place: str = "") -> None:
    """Say where `error` was raised, unless that has been said, or no stage is at fault."""
    if isinstance(error, KeyboardInterrupt):
        return
    note = f"in stage {stage!r}"
    if not any(old.startswith(note) for old in getattr(error, "__notes__", ())):
        error.add_note(f"{note}, on {place}" if place else note)
