"""Feeds a sink, and passes the items on."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Never, TypeVar, final

import anyio

from streamkit._errors import JointError
from streamkit.flow._stage import Stage, StructuralStage, check_is_stage
from streamkit.flow.engine._barrier import Barrier
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._items import read_only
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Entry, Mark, Parcel, SourceState
from streamkit.flow.engine._stage_node import StageNode
from streamkit.observe._ledger import Wait

T = TypeVar("T")

# While a source's end is held back from the sink, the later stages are looked at this often.
_POLL = 0.02
# An app that waits for the run's end may have left its loop over the results. If it takes none for
# this many seconds, it is not waited for.
_PATIENCE = 1.0


@final
class Tee(StructuralStage[T, T]):
    """Gives every item to `sink`, and also passes it on. Both get it read-only.

    Nothing is dropped, so the slower of the two sets the pace. If the sink fails, so does the
    stream. The stream ends once the sink has finished, unless the sink `ends_last`. If the later
    stages have had enough, as after a `Take`, the sink sees a normal end.
    """

    def __init__(self, sink: Stage[T, Never]) -> None:
        check_is_stage("Tee", False, sink)
        self._sink = sink._as_sink()
        if not self._sink._is_sink():
            raise JointError(
                f"Tee: {sink.name} does not end in a sink; to keep its results, use Fork or When"
            )

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        self._sink._output_type(upstream_name, given)
        return given

    def _attach(self, graph: Graph, before: Node) -> Node:
        tee = _TeeNode(graph, self.name)
        before.feed(tee)
        _, nodes = graph.build(lambda graph: self._sink._attach(graph, tee))
        tee.sinks = [node for node in nodes if not node.outputs]
        if any(getattr(node.stage, "ends_last", False) for node in nodes):
            graph.watches_waits = True
            for node in (tee, *nodes):
                node.ends_last = True
        return tee


class _TeeNode(Node):
    """The first output leads to the sink, and the second to the next stage.

    Attributes:
        sinks: The last nodes of the sink, which may have branches.
    """

    is_tee = True

    def __init__(self, graph: Graph, name: str) -> None:
        super().__init__(graph, name)
        self.sinks: list[Node] = []
        self._held_ends: dict[str, tuple[Mark, Iterator[bool]]] = {}  # by the source's name

    def live_outputs(self) -> list[Link]:
        # A recording does not go stale, and a full-size link absorbs a slow write.
        return self.outputs[1:]

    def onward_links(self) -> list[Link]:
        return self.outputs if self.outputs[0].full else self.outputs[1:]

    def output_closed(self, link: Link) -> None:
        if not link.unneeded:
            self.stop()
            return
        if link is self.outputs[1]:
            self.inputs[0].close(unneeded=True)
        self.wake()

    def break_cycles(self) -> None:
        super().break_cycles()
        self.sinks, self._held_ends = [], {}

    async def work(self) -> None:
        source, onward = self.inputs[0], self.outputs[1]
        while not onward.closed:
            self._pass_due_ends()
            if source.entries and not self._must_follow_an_end(source.entries[0]):
                self._share(source.pop())
                await self.wait_for_room()
            elif source.entries or not source.ended:
                await self._wait("starved", self.inputs)
            elif source.broken:
                self.stop_now()
            else:
                break
        await self._finish_sink()

    async def wait_for_room(self) -> None:
        for link in self.outputs:
            while link.full:
                self._pass_due_ends()
                await self._wait("blocked", (link,))
        if self.stopping:
            self.stop_now()

    async def _wait(self, wait: Wait, on: Sequence[Link]) -> None:
        await self.park(wait, on, anyio.current_time() + _POLL if self._held_ends else math.inf)

    def _share(self, entry: Entry | None) -> None:
        side, onward = self.outputs
        if isinstance(entry, Parcel):
            try:
                if not side.closed:
                    # Whoever waits for the item's result is not waiting for the sink.
                    unasked = tuple(origin.without_caller() for origin in entry.origins)
                    side.push(Parcel(read_only(entry.item), unasked, entry.batched))
                onward.push(Parcel(read_only(entry.item), entry.origins, entry.batched))
            finally:
                self.record_outcome(entry, "consumed")
        elif entry is not None:
            onward.push_mark(entry)
            if entry.kind == "end" and not isinstance(entry, Barrier):
                if self.ends_last:
                    source = entry.origin.source
                    self._held_ends[source.name] = entry, while_in_flight(onward, source)
                else:
                    side.push_mark(entry)

    def _must_follow_an_end(self, entry: Entry) -> bool:
        """Whether `entry` is of a new source, whose name the sink still has for an old one."""
        if not self._held_ends:
            return False
        origins = entry.origins if isinstance(entry, Parcel) else (entry.origin,)
        return any(origin.source.name in self._held_ends for origin in origins)

    def _pass_due_ends(self) -> None:
        for name, (mark, at_work) in list(self._held_ends.items()):
            if not next(at_work, False):
                del self._held_ends[name]
                self.outputs[0].push_mark(mark)

    async def _finish_sink(self) -> None:
        side, onward = self.outputs
        if self.stopping:
            self.stop_now()
        if self.ends_last:
            at_work = while_in_flight(onward)
            onward.end(broken=False)
            for _ in at_work:
                await self.park("blocked", deadline=anyio.current_time() + _POLL)
            for mark, _ in self._held_ends.values():
                side.push_mark(mark)
        side.end(broken=False)
        # Waiting for the sink puts an error in its last step, such as closing a file, in order.
        self.ledger.switch(0.0, "blocked")
        for sink in self.sinks:
            with self.interruptible():
                await sink.wait_finished()
        if not all(sink.ended_well for sink in self.sinks):
            self.stop_now()


def while_in_flight(link: Link, ended: SourceState | None = None) -> Iterator[bool]:
    """Yield True for as long as anything that was pushed on `link` so far is being worked on.

    This follows the items from node to node. It looks at links and ledgers from outside, so that
    the items themselves carry nothing for it. Ask it again after a short wait.

    Args:
        ended: A source whose end is among those entries. Stages must have finished with it too.
    """
    # The way is noted now, since nodes lose their links when they are retired.
    reached = {link.downstream: [link]}
    for node in (nodes := [link.downstream]):
        for output in node.outputs:
            if output.downstream not in reached:
                nodes.append(output.downstream)
            reached.setdefault(output.downstream, []).append(output)
    return _follow(reached, ended)


def _follow(reached: dict[Node, list[Link]], ended: SourceState | None) -> Iterator[bool]:
    pending = deque(sorted(reached, key=lambda node: node.position))
    while pending:
        node = pending.popleft()
        if node.is_consumer:
            yield from _wait_for_the_app(node)
            continue
        for link in reached.get(node) or list(node.inputs):
            yield from _wait_until_taken(link)
        taken = node.ledger.entered - sum(link.depth for link in node.inputs)
        # Once a later item has its outcome, the marks before that item have been dealt with too.
        while not (node.finished or node.starved or _settled(node) > taken):
            yield True
        while isinstance(node, StageNode) and ended in node.open_sources and not node.finished:
            yield True
        # Nodes that were built for a source after the way was noted come next.
        later = [each for each in node.started_nodes() if each.position > node.position]
        if set(later) - set(pending):
            pending = deque(sorted({*pending, *later}, key=lambda node: node.position))


def _wait_until_taken(link: Link) -> Iterator[bool]:
    node, waiting = link.downstream, list(link.entries)
    while any(entry in link.entries for entry in waiting):
        yield True
    while link.ended and not link.closed and link in node.inputs:
        yield True


def _wait_for_the_app(outlet: Node) -> Iterator[bool]:
    """The app has finished with a result when it asks for the next."""
    delivered, taken, since = outlet.ledger.entered, _settled(outlet), anyio.current_time()
    while not (outlet.finished or outlet.waiting_on or _settled(outlet) > delivered):
        if _settled(outlet) > taken or not outlet.graph.app_awaits_end:
            taken, since = _settled(outlet), anyio.current_time()
        elif anyio.current_time() > since + _PATIENCE:
            return
        yield True


def _settled(node: Node) -> int:
    return node.ledger.entered - node.ledger.in_flight
