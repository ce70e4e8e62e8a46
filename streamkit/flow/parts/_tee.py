"""Feeds a sink, and passes the items on."""

from typing import Any, Never, TypeVar, final

from streamkit._errors import JointError
from streamkit.flow._stage import Stage, StructuralStage, check_is_stage
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._items import read_only
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Mark, Parcel

T = TypeVar("T")


@final
class Tee(StructuralStage[T, T]):
    """Gives every item to `sink`, and also passes it on. Both get it read-only.

    Nothing is dropped, so the slower of the two sets the pace. If the sink fails, so does the
    stream. The stream ends once the sink has finished; and if the later stages have had enough,
    as after a `Take`, the sink sees a normal end.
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
        return tee


class _TeeNode(Node):
    """The first output leads to the sink, and the second to the next stage.

    Attributes:
        sinks: The last nodes of the sink, which may have branches.
    """

    def __init__(self, graph: Graph, name: str) -> None:
        super().__init__(graph, name)
        self.sinks: list[Node] = []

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
        self.sinks = []

    async def work(self) -> None:
        source, (side, onward) = self.inputs[0], self.outputs
        while not onward.closed:
            if isinstance(entry := source.pop(), Parcel):
                self._share(entry)
            elif isinstance(entry, Mark):
                onward.push_mark(entry)
                if entry.kind == "end":
                    side.push_mark(entry)
            elif not source.ended:
                await self.park("starved", self.inputs)
            elif source.broken:
                self.stop_now()
            else:
                break
            del entry
            await self.wait_for_room()
        # Waiting for the sink puts an error in its last step, such as closing a file, in order.
        if self.stopping:
            self.stop_now()
        side.end(broken=False)
        self.ledger.switch(0.0, "blocked")
        for sink in self.sinks:
            with self.interruptible():
                await sink.wait_finished()
        if not all(sink.ended_well for sink in self.sinks):
            self.stop_now()

    def _share(self, parcel: Parcel) -> None:
        side, onward = self.outputs
        try:
            origins = parcel.origins
            if not side.closed:
                # Whoever waits for the item's result is not waiting for the sink.
                unasked = tuple(origin.without_caller() for origin in origins)
                side.push(Parcel(read_only(parcel.item), unasked, parcel.batched))
            onward.push(Parcel(read_only(parcel.item), origins, parcel.batched))
        finally:
            self.record_outcome(parcel, "consumed")
