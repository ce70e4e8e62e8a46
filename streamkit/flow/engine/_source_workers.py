"""Serves each source on a thread of its own, and takes input while the output is full."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio

from streamkit._errors import ArgumentError, UsageError
from streamkit.device._event import take_result
from streamkit.device._loop import from_any_thread
from streamkit.device._queue import DeviceQueue
from streamkit.flow.engine._items import is_run
from streamkit.flow.engine._merge_node import MergeNode
from streamkit.flow.engine._node import GRACE, Node
from streamkit.flow.engine._parcel import Mark, Origin, Parcel, SourceState
from streamkit.flow.engine._stage_node import StageNode
from streamkit.observe._ledger import Outcome

In_contra = TypeVar("In_contra", contravariant=True)
Out_co = TypeVar("Out_co", covariant=True)


class SourceWorker(Protocol[In_contra, Out_co]):
    """Turns one source's items into results. Only `run` blocks; the event loop calls the rest."""

    @property
    def is_live(self) -> bool:
        """Its results go stale, so the links after the stage hold only one each."""

    @property
    def is_full(self) -> bool:
        """The stage must take no further input for now."""

    @property
    def is_busy(self) -> bool:
        """`run` is working, and not waiting."""

    def run(self) -> None:
        """Work until the input has ended, or no more of it is needed."""

    def put(self, item: In_contra) -> None: ...

    def take(self) -> Out_co | None:
        """Return the next result, or None if none is ready."""

    def take_outcomes(self) -> Mapping[Outcome, int]:
        """Return how many items have had each outcome since the last call."""

    def end(self) -> None:
        """No more items will come."""

    def halt(self) -> None:
        """Make `run` return soon."""


Start = Callable[[str, Callable[[], None]], SourceWorker[Any, Any]]


class _WorkerState:
    """A source and its worker.

    Attributes:
        held: How many of its items have no outcome yet.
        later_outcome: Once the worker has finished, what becomes of the source's further items.
    """

    worker: SourceWorker[Any, Any]

    def __init__(self, origin: Origin, queue: DeviceQueue) -> None:
        self.origin = origin
        self.queue = queue
        self.job: Any = None
        self.held = 0
        self.has_ended = False
        self.mark: Mark | None = None
        self.later_outcome: Outcome | None = None


class SourceWorkers:
    """Implements `context.map_sources`."""

    def __init__(self, node: StageNode, start: Start) -> None:
        self._node = node
        self._start = start
        self._workers: dict[SourceState, _WorkerState] = {}
        self._ready: dict[SourceState, None] = {}  # those that may have a result, in their turn
        self._full: _WorkerState | None = None
        self._input_has_ended = False
        self._is_needed = True

    async def run(self) -> None:
        node, link, output = self._node, self._node.inputs[0], self._node.outputs[0]
        if node.timeout is not None or node.options.retries:
            raise ArgumentError(f"{node.name}: works on whole sources, so it has no item to retry")
        try:
            while self._is_needed and (self._workers or not self._input_has_ended):
                if node.stopping:
                    node.stop_now()
                if self._ready and not output.full:
                    await self._serve(next(iter(self._ready)))
                elif not self._receive():
                    load = float(any(state.worker.is_busy for state in self._workers.values()))
                    await node.park("blocked" if self._ready else "starved", load=load)
            if link.broken:
                node.stop_now()
        finally:
            await self._close()

    def _receive(self) -> bool:
        """Take one entry of the input, or its end. Return False if that is not possible now."""
        node = self._node
        if self._input_has_ended or (self._full is not None and self._full.worker.is_full):
            return False
        entry, self._full = node.intake.poll(), None
        if isinstance(entry, Parcel):
            self._put(entry)
        elif entry is None:
            if not node.intake.exhausted:
                return False
            self._input_has_ended = True
            for state in self._workers.values():
                self._end(state)
        elif entry.kind == "end" and entry.origin.source in self._workers:
            self._end(self._workers[entry.origin.source], entry)
        else:
            node.outputs[0].push_mark(entry)
        return True

    def _put(self, parcel: Parcel) -> None:
        node, origin = self._node, parcel.origins[-1]
        node.current, node.had_effect, node.last_origin = parcel, False, origin
        state = self._workers.get(origin.source) or self._add_worker(origin)
        if state.later_outcome is not None:
            node.release(state.later_outcome)
            return
        state.worker.put(parcel.item)
        state.origin = origin.without_caller()
        state.held += node.keep_in_flight()
        node.release("consumed")
        self._settle(state)
        self._full = state
        if state.worker.is_live:
            node.outputs[0].shrink_for_live_source()

    def _add_worker(self, origin: Origin) -> _WorkerState:
        node, source = self._node, origin.source
        if origin.fork_numbers:
            raise UsageError(
                f"{node.name}: its results belong to no single item, so it cannot stand in a When "
                "or a joined Fork"
            )
        wake = from_any_thread(partial(self._wake, source))
        worker = self._start(source.name, wake)
        state = self._workers[source] = _WorkerState(
            origin, node.graph.device.queue(node.name, kernels=False)
        )
        state.worker, state.job = worker, state.queue._submit(worker.run, ())
        state.queue._executor.watch(state.job, wake)
        node.open_sources[source] = None
        self._wake(source)
        return state

    def _wake(self, source: SourceState) -> None:
        if source in self._workers:
            self._ready[source] = None
            self._node.wake()

    def _end(self, state: _WorkerState, mark: Mark | None = None) -> None:
        state.has_ended, state.mark = True, state.mark or mark
        state.worker.end()
        self._wake(state.origin.source)

    async def _serve(self, source: SourceState) -> None:
        """Pass on one result of `source`, or else see whether it has finished."""
        del self._ready[source]
        state, output = self._workers[source], self._node.outputs[0]
        # Later stages know a source by its name, so one that was added again waits for the old one.
        if next(other for other in self._workers if other.name == source.name) is not source:
            return
        if state.later_outcome is None:
            is_done = state.job.done  # Read first: a last result may come between the two.
            result = state.worker.take()
            self._settle(state)
            if result is not None:
                rows = len(result) if is_run(result) else 0
                output.push(Parcel(result, (state.origin,) * max(1, rows), bool(rows)))
                self._ready[source] = None
                return
            if not is_done:
                return
            await self._finish(state)
        if state.has_ended:
            del self._workers[source], self._node.open_sources[source]
            self._ready.pop(source, None)
            if state.mark is not None:
                output.push_mark(state.mark)
            self._ready.update(
                {other: None for other in self._workers if other.name == source.name}
            )

    async def _finish(self, state: _WorkerState) -> None:
        node, outcomes = self._node, self._node.ledger.outcomes
        state.later_outcome = "failed" if state.job.error is not None else "filtered"
        held, state.held = state.held, 0
        outcomes[state.later_outcome if state.job.error is None else "discarded"] += held
        state.worker.halt()
        await state.queue.aclose()
        try:
            take_result(state.job)
        except Exception as error:
            nothing = Parcel(None, (state.origin,), False)
            nothing.frames = 0
            await node.apply_error_policy(nothing, error, repeatable=False)
            state.origin.source.error = error
        # With no other source to come, the stage ends as `Take` does.
        self._is_needed = state.has_ended or _may_bring_other_sources(node)

    def _settle(self, state: _WorkerState) -> None:
        ledger = self._node.ledger
        for outcome, items in state.worker.take_outcomes().items():
            items = min(items, state.held)
            state.held -= items
            ledger.outcomes[outcome] += items
        if ledger.latencies.timed:
            ledger.time_outcomes()

    async def _close(self) -> None:
        states, self._workers, self._full = list(self._workers.values()), {}, None
        for state in states:
            state.worker.halt()
        try:
            for state in states:
                with anyio.move_on_after(GRACE, shield=True):
                    await state.queue.aclose()
        finally:
            for state in states:
                self._settle(state)
                self._node.ledger.outcomes["discarded"] += state.held


def _may_bring_other_sources(node: Node) -> bool:
    while len(node.inputs) == 1 and not isinstance(node, MergeNode):
        node = node.inputs[0].upstream
    return node.source is None
