"""Gives each source a stage of its own.

The nodes that serve one source are its lane. A dispatcher builds lanes and feeds them. A collector
merges their results, and retires them. One link runs straight from the first to the second, so
that ends, errors and marks have a way through while there is no lane.
"""

import copy
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, final

from streamkit._arguments import function
from streamkit._errors import InputError, JointError
from streamkit.flow._context import StageContext
from streamkit.flow._stage import Stage
from streamkit.flow.engine._barrier import Barrier
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node, with_started_nodes
from streamkit.flow.engine._options import Options
from streamkit.flow.engine._parcel import Mark, SourceState
from streamkit.flow.engine._round_robin import RoundRobinNode
from streamkit.flow.engine._stage_node import StageNode
from streamkit.flow.parts._functions import name_with_function

In = TypeVar("In")
Out = TypeVar("Out")

# While this many lanes are still finishing after their sources' ends, no new one is built.
_MOST_FINISHING = 16


@final
class PerSource(Stage[In, Out]):
    """Gives each source's items to a stage or a sink of its own, and merges the results.

    `make(name)` is called at a source's first item, and what it returns sees a normal end after
    the source's last. In the statistics, its name is followed by the source's: "Map [door]".
    A batch that mixes sources is cut first. Order is kept within a source, not between sources.

    The end is normal even if the source failed and a `Merge` skipped that. The stages work side by
    side, but one whose input is full holds up the others. A source that is added again gets a new
    stage, once the old one has finished. One that makes sinks may end a pipeline, or be the sink of
    a `Tee`.

    Args:
        make: An `async def`, or a blocking function. `configure` applies to this alone.
    """

    input_memory = "any"

    def __init__(
        self, make: Callable[[str], Stage[In, Out]] | Callable[[str], Awaitable[Stage[In, Out]]]
    ) -> None:
        if isinstance(make, Stage):
            raise JointError(
                f"PerSource: needs a function that makes a stage, as in `lambda name: {make.name}`"
            )
        function("PerSource", "make", make)
        self._make = make
        self._makes_sinks = False

    def default_name(self) -> str:
        return name_with_function("PerSource", self._make)

    async def work(self, context: StageContext[In, Out]) -> None:
        dispatcher = context._stage
        assert isinstance(dispatcher, _DispatcherNode)
        dispatcher.intake.cut = "source"
        await context.each(dispatcher.dispatch)

    def _is_sink(self) -> bool:
        return self._makes_sinks

    def _as_sink(self) -> Stage[In, Any]:
        clone = copy.copy(self)
        clone._makes_sinks = True
        return clone

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        return Any

    def _attach(self, graph: Graph, before: Node) -> Node:
        dispatcher = _DispatcherNode(graph, self.name, self._stage_options, self)
        before.feed(dispatcher)
        return dispatcher.collector


class _SinkEndLink(Link):
    """Carries nothing. It ends when all the nodes of a lane that ends in a sink have finished."""

    def __init__(self, nodes: list[Node], collector: Node) -> None:
        super().__init__(nodes[-1], collector)
        self._nodes = nodes
        for node in nodes:
            node.on_finished = self._node_finished

    def close(self, *, unneeded: bool) -> None:
        self.closed = True  # The sink goes on until its own input ends.

    def _node_finished(self) -> None:
        if all(node.finished for node in self._nodes):
            self.end(broken=not all(node.ended_well for node in self._nodes if not node.outputs))


class _Lane:
    """The nodes that serve one source.

    Attributes:
        inward: The link from the dispatcher.
        outward: The link to the collector.
        end: The mark of the source's end, once that has reached the dispatcher.
        is_done: The lane has finished, and the collector has had all its results.
    """

    def __init__(self, source: SourceState, nodes: list[Node], inward: Link, outward: Link) -> None:
        self.source = source
        self.nodes = nodes
        self.inward = inward
        self.outward = outward
        self.end: Mark | None = None
        self.is_done = False

    @property
    def gives_results(self) -> bool:
        return not (self.is_done or isinstance(self.outward, _SinkEndLink))


class _DispatcherNode(StageNode):
    """The first output leads straight to the collector, and the others into the open lanes."""

    builds_stages = True

    def __init__(
        self, graph: Graph, name: str, options: Options, stage: PerSource[Any, Any]
    ) -> None:
        super().__init__(graph, name, options, lambda node: stage.work(StageContext(node)))
        self.stage = stage
        self.collector = _CollectorNode(graph, self)
        self.feed(self.collector)
        self._open: dict[SourceState, _Lane] = {}
        self._finishing: dict[str, _Lane] = {}  # by the name of the source, which has ended
        self._fed_since_probe: dict[_Lane, None] = {}
        self._maybe_busy: dict[_Lane, None] = {}

    def started_nodes(self) -> list[Node]:
        lanes = (*self._open.values(), *self._finishing.values())
        return with_started_nodes([node for lane in lanes for node in lane.nodes])

    def onward_links(self) -> list[Link]:
        # Leaving out the idle lanes keeps the cost of an item from growing with their number.
        self._maybe_busy = {
            lane: None
            for lane in self._maybe_busy
            if any(node.ledger.in_flight for node in with_started_nodes(lane.nodes))
        }
        return [*self.outputs[:1], *(lane.inward for lane in self._maybe_busy)]

    def output_closed(self, link: Link) -> None:
        if not link.unneeded:
            self.stop()
        elif link is self.outputs[0]:
            self.error_is_handled = True
            self.stop(unneeded=True)
        else:
            self.wake()

    def break_cycles(self) -> None:
        super().break_cycles()
        self._open, self._finishing, self._fed_since_probe, self._maybe_busy = {}, {}, {}, {}
        del self.collector

    async def dispatch(self, item: Any) -> None:
        """Give the current item to its source's lane."""
        parcel = self.current
        assert parcel is not None
        source = parcel.origins[0].source
        if not parcel.batched and any(origin.source is not source for origin in parcel.origins):
            raise InputError(
                f"one {type(item).__name__} was made from the frames of several sources, and "
                "cannot be cut; return one row for each frame of a batch"
            )
        lane = self._open.get(source) or await self._start_lane(source)
        if self.timeout is not None:
            await self.pause_timer()
        if lane.inward.closed:  # The lane has had enough, as after a `Take`.
            self.release("filtered")
            return
        parcel.tries = 0
        lane.inward.push(parcel)
        self.release("consumed")
        self._fed_since_probe[lane] = self._maybe_busy[lane] = None
        await self._wait_for_room_in(lane.inward)

    async def pass_mark(self, mark: Mark) -> None:
        direct = self.outputs[0]
        if mark.kind == "probe" or isinstance(mark, Barrier):
            self._send_barrier(mark)
        elif (lane := self._open.pop(mark.origin.source, None)) is None:
            direct.push_mark(mark)
        else:
            lane.end = mark
            lane.inward.push_mark(mark)
            lane.inward.end(broken=False)
            self.outputs.remove(lane.inward)
            self._finishing[lane.source.name] = lane
            if lane.is_done:
                self.retire(lane)
                direct.push_mark(mark)
        await self._wait_for_room_in(direct)

    def retire(self, lane: _Lane) -> None:
        """Forget a lane that is done, and whose source has ended."""
        del self._finishing[lane.source.name]
        self._fed_since_probe.pop(lane, None)
        self._maybe_busy.pop(lane, None)
        self.graph.retire(with_started_nodes(lane.nodes))
        self.wake()

    def _send_barrier(self, mark: Mark) -> None:
        """Send a mark that must come out after all earlier results, whatever their source."""
        lanes = dict(self._fed_since_probe)
        if mark.kind == "end":  # Any lane may have a part-filled batch for this to send on.
            lanes.update(dict.fromkeys(self._open.values()))
        self._fed_since_probe.clear()
        awaited = {self.outputs[0]}
        for lane in lanes:
            if lane.gives_results:
                awaited.add(lane.outward)
                if lane.end is None:
                    lane.inward.push_mark(mark)
        self.collector.barriers[mark.origin.source] = mark, awaited
        self.outputs[0].push_mark(mark)

    async def _wait_for_room_in(self, link: Link) -> None:
        while link.full:
            await self.park("blocked", (link,))

    async def _start_lane(self, source: SourceState) -> _Lane:
        if self.timeout is not None:
            await self.pause_timer()
        # An earlier source of this name may still be writing the file that the new lane will open.
        while source.name in self._finishing or len(self._finishing) >= _MOST_FINISHING:
            await self.park("blocked", self.outputs[:1])
        if self.timeout is not None:
            self.start_timer(self.timeout)
        stage = self._checked(await self.call(self.stage._make, source.name))
        if self.stopping:
            self.stop_now()
        graph, collector = self.graph, self.collector
        last, nodes = graph.build(lambda graph: stage._attach(graph, self), serving=source.name)
        graph.place_before(nodes, collector)
        if stage._is_sink():
            collector.add_input(_SinkEndLink(nodes, collector))
        else:
            last.feed(collector)
        lane = self._open[source] = _Lane(source, nodes, self.outputs[-1], collector.inputs[-1])
        collector.lanes[lane.outward] = lane
        if self.inputs[0].live:
            lane.inward.shrink_for_live_source()
        for node in nodes:
            node.error_is_handled = self.error_is_handled
        graph.start(nodes)
        collector.wake()
        return lane

    def _checked(self, stage: object) -> Stage[Any, Any]:
        if not isinstance(stage, Stage):
            advice = "; wrap a function in Map" if callable(stage) else ""
            raise JointError(f"{self.name}: make must return a stage, not {stage!r}{advice}")
        if not self.collector.outputs:
            if not (stage := stage._as_sink())._is_sink():
                raise JointError(f"{self.name}: make must return a sink here, not {stage.name}")
        elif stage._is_sink() and (after := self.collector.outputs[0].downstream).stage is not None:
            raise JointError(
                f"{self.name}: make returned the sink {stage.name}, so nothing would reach "
                f"{after.name}; put the PerSource in a Tee"
            )
        return stage


class _CollectorNode(RoundRobinNode):
    """Merges the lanes' results. A source's end is passed on once its lane has finished.

    Attributes:
        lanes: By their links to this node.
        barriers: The marks that are on their way through the lanes, oldest first, each with the
            links on which it has yet to arrive.
    """

    def __init__(self, graph: Graph, dispatcher: _DispatcherNode) -> None:
        super().__init__(graph, f"{dispatcher.name} join")
        self.lanes: dict[Link, _Lane] = {}
        self.barriers: dict[SourceState, tuple[Mark, set[Link]]] = {}
        self._dispatcher = dispatcher
        self._is_broken = False

    def may_give_device_memory(self) -> bool:
        return True  # A lane that is built later may give it.

    def break_cycles(self) -> None:
        super().break_cycles()
        self.lanes, self.barriers = {}, {}
        del self._dispatcher

    async def work(self) -> None:
        await super().work()
        if self._is_broken:
            self.stop_now()

    def mark_arrived(self, link: Link, mark: Mark) -> None:
        if mark.origin.source in self.barriers:
            self._note_passed(link, mark.origin.source)
        elif link not in self.lanes:
            self._pass_on(mark)

    async def input_ended(self, link: Link) -> None:
        nodes = with_started_nodes(lane.nodes) if (lane := self.lanes.pop(link, None)) else []
        await self.wait_for_nodes(nodes)
        if link.broken or any(node.fails_the_run for node in nodes):
            # The other lanes still finish the items that they have.
            self._is_broken = True
            self._dispatcher.stop()
            return
        self._note_passed(link, None)
        if lane is not None:
            lane.is_done = True
            if lane.end is not None:
                self._dispatcher.retire(lane)
                self._pass_on(lane.end)

    def _note_passed(self, link: Link, barrier: SourceState | None) -> None:
        """Note that `link` is past `barrier`, or past all of them. A lane may leave probes out."""
        for each, (_, awaited) in self.barriers.items():
            awaited.discard(link)
            if each is barrier:
                break
        while self.barriers and not self.barriers[oldest := next(iter(self.barriers))][1]:
            self._pass_on(self.barriers.pop(oldest)[0])

    def _pass_on(self, mark: Mark) -> None:
        for link in self.outputs:
            link.push_mark(mark)
