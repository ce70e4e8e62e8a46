"""One task of a run: how it starts, waits, stops and ends.

Stopping is local. A node that stops closes its inputs, which stops the nodes before it. It also
ends its outputs as broken, so the nodes after it finish what they have and then stop too.
"""

import inspect
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import anyio

from streamkit._errors import ArgumentError, ClosedError, UsageError
from streamkit.device._errors import DeviceCheckError
from streamkit.device._executor import QueueJob
from streamkit.device._loop import Signal, from_any_thread, spawn
from streamkit.device._owner import OWNER
from streamkit.device._queue import DeviceQueue
from streamkit.flow.engine._device_memory import NodeAsOwner
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._options import Options
from streamkit.flow.engine._pace import Pace
from streamkit.flow.engine._parcel import Entry, Mark, Parcel, SourceState
from streamkit.observe._ledger import Ledger, Outcome, Wait

if TYPE_CHECKING:
    from streamkit.flow.engine._graph import Graph

# These are the seconds from a stop until the node's task is cancelled, and until its blocking call
# is abandoned.
GRACE = 0.5
_ABANDON_AFTER = 0.75
# A stage's clean-up may be what tells its blocking call to return, so however long the clean-up
# took, the call gets this many seconds after it.
_AFTER_CLEAN_UP = 0.25
# The statistics name only the latest inputs of a node, since sources may come and go for ever.
_MOST_NAMED_INPUTS = 255


class Stopped(BaseException):
    """Unwinds a stage that must stop. This is not a cancellation, so clean-up can still await."""


class Node:
    """A task with input links, output links and a ledger. Subclasses write `work`.

    Attributes:
        runs_kernels: The calls on the node's queue are kernels.
        is_consumer: The node stands for the app's own loop over the results.
        is_pass_through: The node has one output, and runs no user code on its items.
        is_tee: The node gives every item to each of its outputs.
        builds_stages: The node adds stages after itself while the run goes on.
        merges: The node may get further inputs while the run goes on.
        chooses_output: Each item goes to just one of the outputs.
        is_for_one_source: The node was built to serve one source among several.
        stage: The `Stage` that the node runs, if it runs one.
        position: Sorts the node after those that feed it.
        source: Set on the nodes that items start at.
        error_is_handled: The node's error does not fail the run, because a `Merge` skips it or
            because the rest of the node's output was not needed.
        draining: The node is a source that was told to stop, and passes on what it has read;
            or it is a sink after such a source.
        waiting_on: The links that the node waits for, while nothing else could wake it.
        running_calls: How many calls of a mapped function are under way.
        starved: The node is idle and waiting for input. This is kept only if the graph
            `watches_waits`, and so is `has_spare_calls`: some calls run, and more could.
        ended_well: The node has finished, and was neither stopped early nor failed.
        ends_last: The node belongs to a sink that ends after the later stages, so they must not
            wait for it to finish.
        on_finished: Called when the node has finished.
        wakes_at: The deadline of the wait that the node is in, such as that of a batch.
        pace: Times the node's items, if an earlier node needs to know.
        read_health: See `StageContext.watch_health`.
        reports: What `context.report` was given, on any thread, and is not yet an event.
    """

    runs_kernels = False
    is_consumer = False
    is_pass_through = is_tee = builds_stages = False
    ends_last = merges = chooses_output = is_for_one_source = False
    stage: Any = None
    input_memory = "any"

    def __init__(self, graph: "Graph", name: str, options: Options | None = None) -> None:
        self.graph = graph
        self.options = options or Options()
        self.name = graph.name_stage(self.options.name or name)
        self.ledger = Ledger(self.name, graph.device.now, graph.spans)
        if graph.serving is not None:
            self.ledger.source, self.is_for_one_source = graph.serving, True
        self.inputs: list[Link] = []
        self.outputs: list[Link] = []
        self.source: SourceState | None = None
        self.error: BaseException | None = None
        self.error_is_handled = False
        self.stopping = self.draining = self.finished = self.ended_well = False
        self.on_finished: Callable[[], None] | None = None
        self.waiting_on: Sequence[Link] = ()
        self.running_calls = 0
        self.starved = self.has_spare_calls = False
        self.owner = NodeAsOwner(self)
        self.pace: Pace | None = None
        self.read_health: Callable[[], Mapping[str, Mapping[str, float]]] = dict
        self.reports: deque[tuple[str, str, str | None]] = deque()
        self._ended_normally = self._parked = False
        self._signal = Signal()
        self._queue: DeviceQueue | None = None
        self._work_scope = anyio.CancelScope()
        self._abandon_at = self.wakes_at = math.inf
        self._interruptible: list[anyio.CancelScope] = []
        self._ended = Signal()
        self.position: tuple[int, ...] = ()
        graph.add(self)

    async def work(self) -> None:
        """Do the node's job. Returning ends the outputs normally."""
        raise NotImplementedError

    def release_items(self) -> None:
        """Record an outcome for each item that the node still holds. Called once, at its end."""

    def started_nodes(self) -> list["Node"]:
        """Return the nodes that this one is in charge of, and has not retired yet."""
        return []

    def live_outputs(self) -> list[Link]:
        """Return the outputs that must be short if the input is live."""
        return self.outputs

    def onward_links(self) -> list[Link]:
        """Return the outputs by which a delay further on would hold this node's results up."""
        return self.outputs

    @property
    def fails_the_run(self) -> bool:
        """Whether the node has an error that must be raised. A failed device check always must."""
        return self.error is not None and (
            not self.error_is_handled or isinstance(self.error, DeviceCheckError)
        )

    @property
    def source_name(self) -> str | None:
        """The name of the one source whose items the node can get, if there is just one."""
        return self.ledger.source

    @property
    def queue(self) -> DeviceQueue:
        if self._queue is None:
            shared = self.options.queue
            if shared is None:
                self._queue = self.graph.device.queue(self.name, kernels=self.runs_kernels)
            elif shared.device._driver is not self.graph.device._driver:
                raise ArgumentError(f"{self.name}: its queue is on another device than the run")
            else:
                self._queue = shared.share()
        return self._queue

    def feed(self, downstream: "Node") -> None:
        """Link this node's output to `downstream`."""
        link = self.new_link(downstream)
        self.outputs.append(link)
        downstream.add_input(link)

    def add_input(self, link: Link) -> None:
        self.inputs.append(link)
        is_alone = not self.ledger.inputs or link.upstream.source_name == self.source_name
        if not self.is_for_one_source:
            self.ledger.source = link.upstream.source_name if is_alone and not self.merges else None
        self.ledger.inputs = (*self.ledger.inputs[-_MOST_NAMED_INPUTS:], link.upstream.name)

    def new_link(self, downstream: "Node") -> Link:
        return Link(self, downstream)

    def push_new(self, parcel: Parcel) -> None:
        """Pass on a parcel that starts at this node, and count it as entered and consumed."""
        self.ledger.entered += parcel.frames
        self.ledger.outcomes["consumed"] += parcel.frames
        self.outputs[0].push(parcel)

    def record_outcome(self, parcel: Parcel, outcome: Outcome) -> None:
        """Count the frames of `parcel` under `outcome`. Each parcel gets exactly one in a node."""
        self.ledger.outcomes[outcome] += parcel.frames
        if self.ledger.latencies.timed:
            self.ledger.time_outcomes()
        if self.pace is not None:
            self.pace.note_outcome()
        if self.graph.has_callers:
            for caller in parcel.callers():
                caller.release(outcome, self.name)

    def update_ledger(self) -> None:
        self.ledger.queue_depth = sum(link.depth for link in self.inputs)
        self.ledger.memory = self.graph.device._held_by(self.owner)
        self.ledger.peak_memory = self.owner.peak
        if not self.finished:
            self.ledger.health = {name: dict(each) for name, each in self.read_health().items()}
        if self._queue is not None:
            while self.ledger.abandoned < self._queue._abandoned_count:
                self.ledger.abandoned += 1
                self.graph.events.add("abandoned", self.name, self.source_name)

    def publish_reports(self) -> None:
        while self.reports and not self.finished:
            kind, message, source = self.reports.popleft()
            self.graph.events.add(kind, self.name, source or self.source_name, message)

    async def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call a user's function: await an async one here, or run a blocking one on the queue."""
        if is_async(fn):
            return await fn(*args)
        return not_awaitable(fn, await self.queue._run_on_host(fn, *args))

    def may_give_device_memory(self) -> bool:
        if self.input_memory == "any":
            return any(link.upstream.may_give_device_memory() for link in self.inputs)
        return self.input_memory == "device"

    def break_cycles(self) -> None:
        """Drop references to other nodes, so that this one is freed without garbage collection."""
        self.inputs, self.outputs, self.error, self.on_finished = [], [], None, None
        del self.owner

    # Waiting

    def wake(self) -> None:
        self.waiting_on, self.starved = (), False
        self._signal.set()

    def input_ready(self, link: Link) -> None:
        """Called when `link` stops being empty, and when it ends."""
        self.wake()

    async def wait_finished(self) -> None:
        while not self.finished:
            await self._ended.wait()

    async def wait_for_nodes(self, nodes: Sequence["Node"]) -> None:
        """Wait until `nodes` have finished, except for those that end last."""
        for node in nodes:
            if not (node.finished or node.ends_last):
                with self.interruptible():
                    await node.wait_finished()

    async def park(
        self,
        wait: Wait,
        on: Sequence[Link] = (),
        deadline: float = math.inf,
        load: float = 0.0,
    ) -> None:
        """Wait until `wake` is called or `deadline` passes. Raise `Stopped` if the node must stop.

        Args:
            wait: What the statistics count the waiting time as.
            on: The links that the node waits for. Give them only if nothing else can wake the node,
                because the deadlock checks rely on that.
            load: The share of the time to count as busy, because calls are running meanwhile.
        """
        if self.stopping:
            raise Stopped
        if on and deadline == math.inf:
            self.waiting_on = on
            if self.graph.deadlock_check is not None:
                self.graph.deadlock_check(self)
                if not self.waiting_on:
                    return
        if self.graph.watches_waits:
            self.starved = wait == "starved" and not load
            self.has_spare_calls = wait == "starved" and 0 < load < 1
            self.graph.node_waits(self)
        self.ledger.switch(load, wait)
        self._parked, self.wakes_at = True, deadline
        try:
            await self._signal.wait(deadline)
        finally:
            self._parked, self.waiting_on, self.starved = False, (), False
            self.wakes_at = math.inf
            self.ledger.switch(1.0)
        if self.stopping:
            raise Stopped

    async def wait_for_room(self) -> None:
        """Wait until no output is full."""
        for link in self.outputs:
            while link.full:
                await self.park("blocked", (link,))
        if self.stopping:
            raise Stopped

    async def next_entry(self) -> Entry | None:
        """Take the next entry from the only input. Return None when that has ended normally."""
        link = self.inputs[0]
        while (entry := link.pop()) is None:
            if not link.ended or self.stopping:
                await self.park("starved", self.inputs)
            elif link.broken:
                self.stop_now()
            else:
                break
        return entry

    async def pass_mark(self, mark: Mark) -> None:
        for link in self.outputs:
            link.push_mark(mark)
        await self.wait_for_room()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a stop cancel the awaits in this block at once, and not only after `GRACE`."""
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
        """Tell the node to stop, and close its inputs.

        Args:
            unneeded: Nothing is wrong; the nodes downstream have had enough.
            draining: The node is a source that should end normally, and pass on what it has read.
        """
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
        for link in list(self.inputs):
            link.close(unneeded=unneeded)

    def stop_now(self) -> NoReturn:
        self.stop()
        raise Stopped

    def output_closed(self, link: Link) -> None:
        """Stop, unless the closed link was merely unneeded and another output still wants items."""
        if all(output.unneeded for output in self.outputs):
            self.error_is_handled = True
            self.stop(unneeded=True)
        elif link.unneeded:
            self.wake()
        else:
            self.stop()

    def fail(self, error: BaseException) -> None:
        """Record `error` and stop. A later error becomes a note on the first."""
        if isinstance(error, StopAsyncIteration):
            # Raised as itself, this error would look like the end of the results.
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
                    self._ended_normally = not self.stopping
        except BaseException as error:
            self._handle_exception(error)
        for link in list(self.inputs):
            link.close(unneeded=self._ended_normally)
        try:
            if self._queue is not None:
                self._abandon_at = max(self._abandon_at, anyio.current_time() + _AFTER_CLEAN_UP)
                with anyio.CancelScope(shield=True):
                    await self._queue._close(self._wait_unless_stuck)
        except BaseException as error:
            self._handle_exception(error)

    async def _wait_unless_stuck(self, job: QueueJob) -> None:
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

    def _handle_exception(self, error: BaseException) -> None:
        """Fail with `error`, unless it is only the stop or the cancellation that was asked for."""
        quiet = (Stopped, anyio.get_cancelled_exc_class())
        if isinstance(error, BaseExceptionGroup) and error.subgroup(quiet) is not None:
            rest = error.split(quiet)[1]
            error = Stopped() if rest is None else rest
        if not isinstance(error, quiet):
            self.fail(error)
            if not isinstance(error, Exception):
                # No policy handles KeyboardInterrupt or SystemExit.
                self.error_is_handled = False
                self.graph.cancel()
        elif not self.stopping:
            self._cancelled_from_outside()

    def _cancelled_from_outside(self) -> None:
        self.fail(ClosedError(f"the task of {self.name!r} was cancelled from outside the run"))

    def _finish(self) -> None:
        """End the outputs and tell the graph. Called even if the task never started."""
        if not (self._ended_normally or self.stopping):
            self._cancelled_from_outside()
        if self.owner.check_error is not None:
            self.fail(self.owner.check_error)
        self.release_items()
        self.publish_reports()
        self.update_ledger()
        self.ledger.stop_clock()
        self.read_health = dict
        if self.error is None and (self.source is None or self.source.error is None):
            self.ledger.health = {}  # A source that has failed stays listed, for alarms to see.
        self.finished = True
        self._ended.set()
        self.ended_well = (self._ended_normally or self.draining) and self.error is None
        for link in self.outputs:
            if not link.ended:
                link.end(broken=not self.ended_well)
        if self.on_finished is not None:
            self.on_finished()
        self.graph.node_finished(self)


def with_started_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Return `nodes`, and all that they have started since they were built."""
    found = dict.fromkeys(nodes)
    for node in nodes:
        found.update(dict.fromkeys(node.started_nodes()))
    return list(found)


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def not_awaitable(fn: Callable[..., Any], result: Any) -> Any:
    """Return what a blocking function returned. Raise `UsageError` if that is a coroutine."""
    if inspect.iscoroutine(result):
        result.close()
        raise UsageError(
            f"{getattr(fn, '__qualname__', fn)} returned a coroutine, but is not `async def`, so "
            "it ran on a thread; wrap it in an `async def`, or use functools.partial"
        )
    return result


def add_note(error: BaseException, stage: str, place: str = "") -> None:
    """Note on `error` where it was raised, once for each stage. A KeyboardInterrupt gets none."""
    if isinstance(error, KeyboardInterrupt):
        return
    note = f"in stage {stage!r}"
    if not any(old.startswith(note) for old in getattr(error, "__notes__", ())):
        error.add_note(f"{note}, on {place}" if place else note)
