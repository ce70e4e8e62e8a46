"""Runs a stage on the parts of each item, and keeps the items. `When` has no part, or one.

A gate numbers the parts and sends them through the stage, with a probe after each item's last.
Every item also goes on a link straight to the join, where it waits for its parts' results. A probe
that comes out with no result before it tells the join that the stage left those parts out.
"""

import itertools
import math
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar, cast, final

from streamkit._arguments import function, positive, whole
from streamkit._errors import InputError, JointError, UsageError
from streamkit.flow._context import StageContext
from streamkit.flow._stage import Stage, check_is_stage
from streamkit.flow.engine._backlog import nodes_after, park_and_watch
from streamkit.flow.engine._barrier import Barrier, BarrierSource
from streamkit.flow.engine._download import to_host
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._items import read_only
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._mapping import QUEUE_AHEAD
from streamkit.flow.engine._node import Node, is_async, not_awaitable
from streamkit.flow.engine._options import Options
from streamkit.flow.engine._parcel import Mark, Origin, Parcel
from streamkit.flow.engine._stage_node import StageNode
from streamkit.flow.parts._batching import rows_of
from streamkit.flow.parts._functions import name_with_function

In = TypeVar("In")
Out = TypeVar("Out")
Part = TypeVar("Part")

_MOST_HELD_BYTES = 256_000_000


class _PartsStage(Stage[In, Out]):
    """What `When` and `ForEach` share. `_split` gives an item's parts, and `_pair` its result."""

    def __init__(
        self, fn: Callable[[In], Any], stage: Stage[Any, Any], max_held: int, timeout: float
    ) -> None:
        owner = type(self).__name__
        check_is_stage(owner, False, stage)
        if stage._is_sink():
            instead = "Filter(test)" if owner == "When" else "FlatMap(split)"
            raise JointError(
                f"{owner}: {stage.name} ends in a sink, so it has no results; "
                f"use Tee({instead} | sink)"
            )
        self._fn = fn
        self._stage = stage
        self._max_held = whole(owner, "max_held", max_held)
        self._timeout = positive(owner, "timeout", timeout, or_zero=True)

    def default_name(self) -> str:
        return name_with_function(type(self).__name__, self._fn)

    async def work(self, context: StageContext[In, Out]) -> None:
        gate = context._stage
        assert isinstance(gate, _GateNode)

        async def admit(item: In) -> None:
            assert gate.current is not None
            await gate.admit(await self._split(gate, gate.current))

        await context.each(admit)

    @abstractmethod
    async def _split(self, gate: "_GateNode", parcel: Parcel) -> list[Parcel]: ...

    @staticmethod
    @abstractmethod
    def _pair(item: Any, results: list[Any]) -> Any: ...

    def _attach(self, graph: Graph, before: Node) -> Node:
        before = to_host(graph, before, self._stage_options)
        gate = _GateNode(graph, self.name, self._stage_options, self)
        before.feed(gate)
        last = self._stage._attach(graph, gate)
        join = _PartsJoinNode(graph, gate, self._stage.name, self._timeout, self._pair)
        last.feed(join)
        held = _HeldLink(gate, join, self._max_held)
        gate.outputs.append(held)
        join.add_input(held)
        return join


@final
class ForEach(_PartsStage[In, tuple[In, list[Out | None]]]):
    """Emits `(item, results)` for every item, in order, with a result for each of its parts.

    The parts of all items and sources share the batches of `stage`. An item with no parts waits
    only for those before it. A part that the stage filters, drops or skips has the result None. The
    stage gets the parts read-only, and must give at most one result for each.

    It may hold another `ForEach`. A quick blocking `split` is called for all the items that wait,
    up to a millisecond ahead.

    Args:
        split: Returns or yields an item's parts, such as `Detections.crops` or a `Tile`. It is an
            `async def`, or a blocking function. `configure` applies to this alone.
        max_held: The most items that wait for their own or an earlier result, up to 256 MB.
        timeout: As in `When`.
    """

    def __init__(
        self,
        split: Callable[[In], Iterable[Part] | Awaitable[Iterable[Part]]],
        stage: Stage[Part, Out],
        *,
        max_held: int = 64,
        timeout: float = 0.05,
    ) -> None:
        function("ForEach", "split", split)
        super().__init__(split, stage, max_held, timeout)

    async def _split(self, gate: "_GateNode", parcel: Parcel) -> list[Parcel]:
        def listed(parts: Any) -> list[Any]:
            if not isinstance(parts, Iterable) or isinstance(parts, str | bytes | Mapping):
                raise InputError(
                    f"{gate.name}: split must give a list of parts, not {type(parts).__name__}"
                )
            return list(parts)

        parts = await gate.apply(self._fn, parcel, listed)
        # A part of a batch may be of any of its rows, so it answers to no caller.
        origin = (
            parcel.origins[0] if len(parcel.origins) == 1 else parcel.origins[-1].without_caller()
        )
        whole_item = Parcel(None, (origin,), False)
        return [whole_item.derive(read_only(part)) for part in parts]

    @staticmethod
    def _pair(item: Any, results: list[Any]) -> Any:
        return item, results

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        self._stage._output_type(self.name, Any)
        return tuple.__class_getitem__((given, list))


@final
class When(_PartsStage[In, tuple[In, Out | None]]):
    """Emits `(item, result)` for every item, in order. Only those that pass `test` enter `stage`.

    The result is None for the others, and for an item that the stage filters, drops or skips.
    The stage gets its items read-only, and must give at most one result for each. If it makes
    batches, an item's result is its own row, as `Unbatch` would give it.

    The stage may reorder its items. A blocking test runs on a thread, so make a trivial one async.

    Args:
        test: An `async def`, or a blocking function. `configure` applies to this alone.
        max_held: The most frames that wait for their own or an earlier result, up to 256 MB.
            No batch in the stage is larger.
        timeout: Once an item has waited this many seconds and the stage is idle, a part-filled
            batch is sent through it. A batch with a timeout of its own keeps that.
    """

    def __init__(
        self,
        test: Callable[[In], object],
        stage: Stage[In, Out],
        *,
        max_held: int = 64,
        timeout: float = 0.05,
    ) -> None:
        function("When", "test", test)
        super().__init__(test, stage, max_held, timeout)

    async def _split(self, gate: "_GateNode", parcel: Parcel) -> list[Parcel]:
        if not await gate.apply(self._fn, parcel, bool):
            return []
        return [Parcel(read_only(parcel.item), parcel.origins, parcel.batched)]

    @staticmethod
    def _pair(item: Any, results: list[Any]) -> Any:
        return item, results[0] if results else None

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        self._stage._output_type(upstream_name, given)
        return tuple.__class_getitem__((given, Any))  # A batch does not declare its rows' type.


@dataclass(slots=True)
class _Request:
    """An item's parts, and what has come of them.

    Attributes:
        number: That of its last part.
        missing: How many parts the stage may still answer.
    """

    number: int
    sent: float
    missing: int
    results: list[Any]


class _OpenPart(NamedTuple):
    request: _Request
    place: int
    is_batch: bool

    def answer(self, result: Any) -> None:
        self.request.results[self.place] = result
        self.request.missing -= 1


class _HeldLink(Link):
    """Holds every item from the gate until the join can emit it."""

    def __init__(self, gate: Node, join: Node, max_frames: int) -> None:
        super().__init__(gate, join)
        self.max_frames, self.max_bytes = max_frames, _MOST_HELD_BYTES

    def backlog(self, beyond: int) -> int:
        # Held items cost a new one no time, unless the stages after the join are slow as well.
        return beyond + self.depth if beyond else 0


class _GateNode(StageNode):
    """The first output leads into the stage, and the second is the `_HeldLink`.

    Attributes:
        requests: One for each held item, oldest first.
        unanswered: The parts that the stage may still answer, by number, oldest first.
        last_number: The number of the latest part.
    """

    input_memory = "host"

    def __init__(
        self, graph: Graph, name: str, options: Options, stage: _PartsStage[Any, Any]
    ) -> None:
        super().__init__(graph, name, options, lambda node: stage.work(StageContext(node)))
        self.stage = stage
        self.requests: deque[_Request] = deque()
        self.unanswered: dict[int, _OpenPart] = {}
        self.last_number = 0
        self._answers: deque[tuple[Parcel, Any, Exception | None]] = deque()

    async def apply(
        self, fn: Callable[[Any], Any], parcel: Parcel, finish: Callable[[Any], Out]
    ) -> Out:
        """Return `finish(fn(item))`.

        The trip to a thread costs more than a quick call does. So it also serves the items that are
        waiting, and their answers are kept until their turn.
        """
        if is_async(fn):
            return finish(await fn(parcel.item))
        while self._answers and self._answers[0][0] is not parcel:  # A `Buffer` has dropped it.
            self._answers.popleft()
        if not self._answers:
            link, is_timed = self.inputs[0], self.timeout is not None
            waiting = () if is_timed or link.live or self.intake.ready else link.entries
            parcels = [parcel, *(entry for entry in waiting if isinstance(entry, Parcel))]
            self._answers = await self.call(_answer_for_a_moment, fn, finish, parcels)
        _, answer, error = self._answers.popleft()
        try:
            if error is not None:
                raise error
        finally:
            del error  # The traceback would otherwise tie it into a cycle.
        return cast(Out, answer)

    def release_items(self) -> None:
        self._answers.clear()
        super().release_items()

    async def admit(self, parts: list[Parcel]) -> None:
        """Hold the current item, and send all its parts into the stage, however full that is."""
        parcel, (inward, held) = self.current, self.outputs
        assert parcel is not None
        if self.timeout is not None:
            await self.pause_timer()
        results, parts = [None] * len(parts), [] if inward.closed else parts
        request = _Request(
            self.last_number + len(parts), self.graph.loop_time(), len(parts), results
        )
        for place, part in enumerate(parts):
            number = self.last_number = self.last_number + 1
            self.unanswered[number] = _OpenPart(request, place, part.batched)
            part.origins = tuple(_numbered(origin, number) for origin in part.origins)
            inward.push(part)
            del part
        if parts:
            self.send_barrier("probe")
            parts.clear()
        self.requests.append(request)
        held.push(parcel)
        self.release("consumed")
        await self.wait_for_room()

    def send_barrier(self, kind: Literal["end", "probe"]) -> None:
        origin = Origin(BarrierSource(self, self.last_number), -1, None, (self.last_number,))
        self.outputs[0].push_mark(Barrier(kind, origin))

    async def pass_mark(self, mark: Mark) -> None:
        inward, held = self.outputs
        if mark.kind == "end":  # No request has the number 0, so no result can be made of this.
            inward.push_mark(type(mark)("end", _numbered(mark.origin, 0)))
        held.push_mark(mark)
        await self.wait_for_room()

    async def wait_for_room(self) -> None:
        if (held := self.outputs[1]).full:
            held.downstream.wake()  # No more items can come to fill a batch.
        await super().wait_for_room()


def _answer_for_a_moment(
    fn: Callable[[Any], Any], finish: Callable[[Any], Any], parcels: list[Parcel]
) -> deque[tuple[Parcel, Any, Exception | None]]:
    """Stop at an error, so that a retry keeps the order of the calls."""
    answers, deadline = (
        deque[tuple[Parcel, Any, Exception | None]](),
        time.monotonic() + QUEUE_AHEAD,
    )
    for parcel in parcels:
        try:
            answers.append((parcel, finish(not_awaitable(fn, fn(parcel.item))), None))
        except Exception as error:
            if not answers:
                raise
            answers.append((parcel, None, error))
            break
        if time.monotonic() >= deadline:
            break
    return answers


def _numbered(origin: Origin, number: int) -> Origin:
    return origin.with_fork_numbers((*origin.fork_numbers, number))


class _PartsJoinNode(Node):
    """Emits the held items in order, each once its request has been answered."""

    def __init__(
        self,
        graph: Graph,
        gate: _GateNode,
        stage_name: str,
        timeout: float,
        pair: Callable[[Any, list[Any]], Any],
    ) -> None:
        super().__init__(graph, f"{gate.name} join")
        graph.watches_waits = True
        self._gate = gate
        self._stage_name = stage_name
        self._timeout = timeout
        self._pair = pair
        self._flushed_through = 0

    def release_items(self) -> None:
        self._gate.requests.clear()
        self._gate.unanswered.clear()

    async def work(self) -> None:
        results, held = self.inputs
        requests = self._gate.requests
        while True:
            await self.wait_for_room()
            self._take_results()
            if not held.entries:
                if held.ended and results.ended:
                    break
                await self._wait_for_input()
            elif isinstance(held.entries[0], Mark):
                self.outputs[0].push_mark(held.entries[0])
                held.pop()
            elif not requests[0].missing:
                self._emit_oldest()
            elif results.broken:
                break
            else:
                await self._wait_for_result(requests[0])
        if held.broken or results.broken:
            self.stop_now()

    def _emit_oldest(self) -> None:
        parcel, request = self.inputs[1].pop(), self._gate.requests.popleft()
        assert isinstance(parcel, Parcel)
        try:
            self.outputs[0].push(parcel.derive(self._pair(parcel.item, request.results)))
        finally:
            self.record_outcome(parcel, "consumed")

    def _take_results(self) -> None:
        gate, results = self._gate, self.inputs[0]
        while (entry := results.pop()) is not None:
            if isinstance(entry, Parcel):
                self.record_outcome(entry, "consumed")
                self._answer(entry)
            elif isinstance(sent := entry.origin.source, BarrierSource) and sent.sender is gate:
                self._give_up_through(sent.number)
        if results.ended and not results.broken:
            self._give_up_through(gate.last_number)

    def _give_up_through(self, number: int) -> None:
        """Answer the parts up to `number` with None, as the stage is past them."""
        unanswered = self._gate.unanswered
        for each in list(itertools.takewhile(lambda each: each <= number, unanswered)):
            unanswered.pop(each).answer(None)

    def _answer(self, parcel: Parcel) -> None:
        numbers = (o.fork_numbers[-1] if o.fork_numbers else 0 for o in parcel.origins)
        runs = [(number, len(list(run))) for number, run in itertools.groupby(numbers)]
        if len(runs) > 1 and not parcel.batched:
            raise self._cannot_pair(
                f"one result for {len(runs)} items; return one row for each item of a batch"
            )
        rows: list[Any] = []
        start = 0
        for number, count in runs:
            if not number:
                raise self._cannot_pair("a result that is no item's, such as a total at the end")
            part = self._gate.unanswered.pop(number, None)
            if part is None or (parcel.batched and count > 1 and not part.is_batch):
                raise self._cannot_pair(
                    "several results for one item; return them as one, such as a list, or put "
                    f"Unbatch before {self._gate.name} if the item is a batch"
                )
            if not parcel.batched:
                part.answer(parcel.item)
            elif part.is_batch:
                part.answer(parcel.rows(start, start + count).item)
            else:
                rows = rows or list(rows_of(parcel.item))
                part.answer(rows[start])
            start += count

    def _cannot_pair(self, what: str) -> UsageError:
        return UsageError(f"{self._gate.name!r}: {self._stage_name!r} gave {what}")

    async def _wait_for_input(self, deadline: float = math.inf) -> None:
        await self.park("starved", [link for link in self.inputs if not link.ended], deadline)

    async def _wait_for_result(self, request: _Request) -> None:
        """Wait for news of the oldest item, and free it if it is stuck in a part-filled batch."""
        gate, held = self._gate, self.inputs[1]
        if request.number <= self._flushed_through or held.ended:
            await self.park("starved", self.inputs[:1])
        elif not held.full and self.graph.loop_time() < (due := request.sent + self._timeout):
            await self._wait_for_input(due)
        elif all(
            # A node that is starved but has no `waiting_on` has a batch timeout running.
            node.finished or node.waiting_on or (node.starved and held.full)
            for node in nodes_after(gate.outputs[:1], until=self)
        ):
            self._flushed_through = gate.last_number
            gate.send_barrier("end")
        else:  # While the stage is at work, its next batch may as well go on filling.
            await park_and_watch(
                self, "starved", lambda node: gate.position < node.position < self.position
            )
