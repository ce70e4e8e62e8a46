"""A running pipeline."""

import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, final

import anyio

from streamkit._arguments import positive
from streamkit._errors import ArgumentError, ClosedError, UsageError
from streamkit.device._device import Device, default_device
from streamkit.device._event import retire_threads
from streamkit.device._loop import wait_until
from streamkit.flow._joints import check_joint
from streamkit.flow._pipeline_base import PipelineBase, check_inputs
from streamkit.flow.engine._device_memory import check_for_leaks
from streamkit.flow.engine._download import to_host
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._inlet_node import InletNode
from streamkit.flow.engine._merge_node import MergeNode, drain
from streamkit.flow.engine._outlet import Outlet, Replies
from streamkit.flow.engine._parcel import Caller
from streamkit.observe._events import RunEvent, Watcher
from streamkit.observe._stats import Stats
from streamkit.observe._trace import Trace

_log = logging.getLogger("streamkit")

T_co = TypeVar("T_co", covariant=True)


@final
class Run(Generic[T_co]):
    """All the state of one run, and an async iterator over its results.

    `Pipeline.open` makes one. Any task on the same event loop may use it. If a stage fails, the
    results before the failure still arrive; then its error is raised once, from whichever comes
    first of iteration, `send`, `wait`, `drain` and the end of the `async with` block.

    The error never cancels the caller. If the caller's own code is raising as it leaves, that wins,
    and the run's error is noted on it and logged. An error in frames that `Take` or `Zip` did not
    need is only logged. `drain` and `cancel` work in any state, and twice. An open run does not
    keep the process from exiting.

    Cancellation:
        Each method says what a cancellation leaves. That holds for anyio's and trio's cancel
        scopes, and for asyncio's `Task.cancel`, even when it is repeated. A call that has no need
        to wait may return without noticing one. A cancelled `anext`, also of `events`, takes
        nothing. Leaving the block still waits until nothing is left of the run, and so do
        `Pipeline.run` and `collect`.
    """

    def __init__(
        self, pipeline: PipelineBase, device: Device, keep_on_device: bool, trace: Trace | None
    ) -> None:
        graph = self._graph = Graph(device, trace)
        last = pipeline._build(graph)
        self._inlets = [node for node in graph.nodes if isinstance(node, InletNode)]
        merges = [node for node in graph.nodes if isinstance(node, MergeNode)]
        inner = {node for merge in merges for node in merge.started_nodes()}
        self._merges = [merge for merge in merges if merge not in inner]
        self._outlet: Outlet | None = None
        if not pipeline._is_sink():
            last = to_host(graph, last, last.options, keep=keep_on_device)
            if self._inlets:
                graph.has_callers = True
                before, last = last, Replies(graph)
                before.feed(last)
            self._outlet = Outlet(graph)
            last.feed(self._outlet)
        graph.start(graph.nodes)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        """Return the next result. If cancelled, no result was taken."""
        if self._outlet is not None and (parcel := await self._outlet.receive()) is not None:
            item: T_co = parcel.item
            return item
        if self._outlet is not None:
            self._outlet.finished = True
        await self.wait()
        raise StopAsyncIteration

    def stats(self) -> Stats:
        """Return a snapshot of the statistics, during the run or after it."""
        return self._graph.stats()

    def events(self) -> AsyncIterator[RunEvent]:
        """Iterate over the run's events, from its start to its end. Watchers are independent."""
        return Watcher(self._graph.events)

    async def wait(self) -> None:
        """Wait until every stage has ended. If cancelled, the run goes on.

        This takes no results, so unless the pipeline ends in a sink, another task must iterate.
        """
        self._graph.app_awaits_end = True
        await self._graph.finished()
        self._raise_error()

    async def drain(self, timeout: float | None = None) -> bool:
        """End the sources, and wait until the items in flight have been through every stage.

        Sinks see a normal end, and finish their files. Results that nobody has taken yet can still
        be iterated afterwards. If cancelled, the draining goes on, with no time limit.

        Args:
            timeout: After this many seconds, stop the stages as `cancel` does, and wait for that.
                The items still in flight count as discarded. Finished results are kept.

        Returns:
            False if the time ran out, and otherwise True.
        """
        if timeout is not None:
            positive("drain", "timeout", timeout, or_zero=True)
        graph = self._graph
        graph.app_awaits_end = True
        drain(graph.nodes)
        if self._outlet is not None:
            self._outlet.remove_bound()
        with anyio.move_on_after(timeout):
            await graph.finished()
        if late := [n for n in graph.in_flow_order() if not (n.finished or n.is_consumer)]:
            busy = [node.name for node in late if node.ledger.in_flight] or [late[0].name]
            message = f"the drain ran out of its {timeout:g} s, with {busy} still at work"
            _log.warning("%s", message)
            graph.events.add("drain_timed_out", busy[-1], None, message)
            if graph.outcome is not None:
                graph.outcome.was_cancelled = True
            for node in late:
                node.stop()
        await self.wait()
        return not late

    def cancel(self) -> None:
        """Stop every stage and discard what is in flight. `wait` tells when that is done."""
        self._graph.cancel()

    async def send(self, item: Any) -> None:
        """Put `item` into the `Inlet`, waiting while it is full. If cancelled, it was not sent.

        Raises:
            ClosedError: The run takes no more items.
        """
        if not await self._inlet("send").send(item, None):
            self._raise_error()
            self._raise_closed()

    async def call(self, item: Any) -> T_co:
        """Send `item` and return its own result, which iteration then does not give.

        If the result is a batch, this is its slice of the batch. An error that a stage raises on
        the item is raised here, and the run goes on. If cancelled after the item went in, the
        item is still processed and its result is discarded.

        A batch that fails is tried again row by row, so only the bad row's caller gets the error.
        Results of `send` that nobody takes hold the callers up too.

        Raises:
            NoResultError: The item was filtered, dropped, or reduced together with others.
            ClosedError: The run stopped first. If it failed, its error is the `__cause__`.
        """
        inlet = self._inlet("call")
        if self._outlet is None:
            raise UsageError("call: the pipeline ends in a sink, so it has no results; use send")
        caller = Caller()
        if not await inlet.send(item, caller):
            self._raise_closed()
        try:
            while not caller.done:
                await caller.signal.wait()
        finally:
            caller.finish()
        if caller.stopped:
            self._raise_closed(caller.error)
        if caller.error is not None:
            raise caller.error
        result: T_co = caller.result
        return result

    async def add_source(self, source: PipelineBase) -> str:
        """Start `source` as one more input of the `Merge`, and return its name in this run.

        Raises:
            ClosedError: The merge has ended; see `keep_open`.
            ArgumentError: `source` was given a name, and a source that is running has it.
        """
        merge = self._merge("add_source")
        if not merge.is_open:
            self._raise_closed()
        check_inputs("add_source", (source,), sinks=True)
        if not source._is_sink():
            check_joint(source._label(), source._output_type(), merge.name, merge.item_type)
        for name in source._given_names():
            if name in self._graph.source_names:
                raise ArgumentError(
                    f"add_source: a source named {name!r} is running; remove it first, "
                    "or give this one another name"
                )
        return merge.start_input(source._build_for_merge)

    async def remove_source(self, name: str) -> None:
        """End the input of the `Merge` that has the source `name`, and wait for it to close.

        The items that it has already read still go through. If cancelled, it closes all the same.
        """
        await self._merge("remove_source").remove(name)

    def _require_no_feeding(self, method: str) -> None:
        """Refuse a pipeline that waits for `send` or `add_source`, which `method` lacks."""
        if self._inlets or any(merge.expects_more() for merge in self._merges):
            raise UsageError(f"{method}: an Inlet or an open Merge would wait for ever; use open")

    def _inlet(self, method: str) -> InletNode:
        if len(self._inlets) != 1:
            raise UsageError(f"{method}: needs one Inlet, and the pipeline has {len(self._inlets)}")
        return self._inlets[0]

    def _merge(self, method: str) -> MergeNode:
        if len(self._merges) != 1:
            raise UsageError(f"{method}: needs one Merge, and the pipeline has {len(self._merges)}")
        return self._merges[0]

    def _raise_error(self) -> None:
        if (error := self._graph.take_error()) is not None:
            raise error

    def _raise_closed(self, error: BaseException | None = None) -> NoReturn:
        cause = self._graph.peek_error()
        raise error or ClosedError(f"the run has {'failed' if cause else 'stopped'}") from cause

    async def _close(self, leaving_with: BaseException | None) -> None:
        graph = self._graph
        graph.cancel()
        try:
            try:
                await wait_until(lambda: not graph.running, graph.ended)
            finally:
                await retire_threads(graph.device._executor)
            if leaving_with is None:
                self._raise_error()
                if graph.memory is not None and graph.cause is None:
                    check_for_leaks(graph, graph.memory)
        except KeyboardInterrupt:
            # Trio delivers Ctrl-C through a shield. A second one means "do not wait any longer".
            graph.honours_keep_alive = not isinstance(leaving_with, KeyboardInterrupt)
            raise
        finally:
            # An exception that is already being raised keeps its type, so that the caller's
            # handlers match.
            if isinstance(leaving_with, Exception) and graph.cause is None and graph.peek_error():
                leaving_with.add_note(f"the pipeline also failed: {graph.peek_error()!r}")
            if graph.outcome is not None:
                graph.outcome.close(graph.peek_error() or leaving_with)
            graph.log_errors(graph.nodes)
            if self._outlet is not None:
                self._outlet.ledger.stop_clock()
            if not graph.running:
                graph.break_cycles()


class RunContextManager(Generic[T_co]):
    """What `Pipeline.open` returns. This holds no cancel scope, so any task may leave it."""

    def __init__(
        self,
        pipeline: PipelineBase,
        device: Device | None,
        keep_on_device: bool,
        trace: Trace | None,
    ) -> None:
        self._keep_on_device = keep_on_device
        self._trace = trace
        self._pipeline = pipeline
        self._device = device or default_device()
        self._run: Run[T_co] | None = None

    async def __aenter__(self) -> Run[T_co]:
        if self._run is not None:
            raise UsageError("open: call it again for each run")
        self._run = Run(self._pipeline, self._device, self._keep_on_device, self._trace)
        return self._run

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._run is not None:
            await self._run._close(error)

    if not TYPE_CHECKING:  # Type checkers must go on refusing these.

        def _is_not_entered(self, *_):
            raise TypeError(
                "open() is for `async with pipeline.open() as run`. In a script, write `with "
                "pipeline.open_blocking() as run`"
            )

        __iter__ = __aiter__ = __enter__ = __exit__ = _is_not_entered
