"""Several inputs taken in turn."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, Union, final

from streamkit._arguments import whole
from streamkit._errors import ArgumentError
from streamkit.flow._joints import check_joint
from streamkit.flow._pipeline import Pipeline, check_inputs
from streamkit.flow.engine._channel import Channel
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._options import Failure, OnError, Options
from streamkit.flow.engine._parcel import Mark, Origin, Parcel, SourceState

T = TypeVar("T")


@final
class Merge(Pipeline[T]):
    """Emits the items of all its inputs, taking turns among those that have one ready.

    Args:
        inputs: Sources, with or without stages after them. `Run.add_source` adds more.
        concurrency: Run only this many of `inputs` at a time, starting them in order as others
            end. That is the way to read many files.
        on_error: When an input fails, "raise" ends the run; "skip" logs it and ends only that
            input; a function is given a `Failure` as well.
        keep_open: Wait for more inputs when the last has ended, until `Run.drain`. This is the
            default only for a merge that starts with none.
    """

    def __init__(
        self,
        *inputs: Pipeline[T],
        concurrency: int | None = None,
        on_error: OnError = "raise",
        keep_open: bool | None = None,
    ) -> None:
        check_inputs("Merge", inputs)
        self._inputs = inputs
        self._at_once = len(inputs)
        if concurrency is not None:
            self._at_once = whole("Merge", "concurrency", concurrency)
        self._stage_options = Options().changed("Merge", on_error=on_error)
        self._keep_open = not inputs if keep_open is None else keep_open

    def _gives(self) -> Any:
        types = tuple(dict.fromkeys(pipeline._gives() for pipeline in self._inputs))
        return Union[types] if types else Any  # noqa: UP007

    def _build(self, graph: Graph) -> Node:
        built = [_build_input(graph, pipeline) for pipeline in self._inputs[: self._at_once]]
        node = MergeNode(graph, self._stage_options, self._keep_open, self._gives())
        for last, nodes in built:
            node.adopt(last, nodes)
        node.take_turns(self._inputs[self._at_once :])
        return node


def _build_input(graph: Graph, pipeline: Pipeline[Any]) -> tuple[Node, list[Node]]:
    first = len(graph.nodes)
    return pipeline._build(graph), graph.nodes[first:]


class TurnTaker(Node):
    """Passes on one entry from each input in turn."""

    async def work(self) -> None:
        while self.inputs or self.expects_more():
            moved = False
            turns = self.turns()
            for channel in turns:
                entry = channel.pop()
                if isinstance(entry, Parcel):
                    self.outputs[0].push(entry)
                    self.settle(entry, "consumed")
                elif entry is not None:
                    self.mark_arrived(channel, entry)
                elif channel.ended:
                    await self.input_ended(channel)
                    self.inputs.remove(channel)
                else:
                    continue
                del entry
                moved = True
                if self.outputs[0].full or self.stopping:
                    await self.room()
            if not moved:
                await self.park("starved", () if self.expects_more() else turns)

    def turns(self) -> list[Channel]:
        return list(self.inputs)

    def expects_more(self) -> bool:
        return False

    def mark_arrived(self, channel: Channel, mark: Mark) -> None:
        raise NotImplementedError

    async def input_ended(self, channel: Channel) -> None:
        raise NotImplementedError


class MergeNode(TurnTaker):
    """Marks the end of each source. With one source, the end of the channel says the same."""

    only_passes_on = True

    def __init__(self, graph: Graph, options: Options, keep_open: bool, gives: Any) -> None:
        super().__init__(graph, "Merge", options)
        self._keep_open = keep_open
        self._sealed = False
        self._gives = gives
        self._nodes: dict[Channel, list[Node]] = {}
        self._open: dict[Channel, list[SourceState]] = {}
        self._behind: dict[Channel, set[Channel]] = {}
        self._unstarted: Iterator[Pipeline[Any]] = iter(())
        self._seats: set[Channel] = set()

    @property
    def is_open(self) -> bool:
        return not (self._sealed or self.stopping) and bool(self._keep_open or self.inputs)

    def expects_more(self) -> bool:
        return self._keep_open and not self._sealed

    def turns(self) -> list[Channel]:
        # Stages know a source by its name, so one that takes over a name waits for its last owner.
        self._behind = {new: old for new, old in self._behind.items() if old & self._open.keys()}
        return [channel for channel in self.inputs if channel not in self._behind]

    def may_give_device_memory(self) -> bool:
        return True  # an input that is added later may

    def take_turns(self, pipelines: Sequence[Pipeline[Any]]) -> None:
        """Start one of `pipelines` for each of the present inputs, or its successor, that ends."""
        self._unstarted, self._seats = iter(pipelines), set(self.inputs)

    def dismantle(self) -> None:
        super().dismantle()
        self._nodes, self._open, self._behind, self._seats = {}, {}, {}, set()

    def seal(self) -> None:
        self._sealed = True
        self.wake()

    def contains(self, node: Node) -> bool:
        return any(node in nodes for nodes in self._nodes.values())

    def adopt(self, last: Node, nodes: list[Node]) -> None:
        last.feed(self)
        new, names = self.inputs[-1], {node.source_name for node in nodes}
        self._behind[new] = {
            old for old, each in self._open.items() if any(s.name in names for s in each)
        }
        self._nodes[new] = nodes
        self._open[new] = [node.source for node in nodes if node.source is not None]
        for node in nodes:
            node.excused = node.excused or self.excused or self.options.on_error != "raise"

    def add(self, pipeline: Pipeline[Any]) -> str:
        check_inputs("add_source", (pipeline,))
        check_joint(pipeline._label(), pipeline._gives(), self.name, self._gives)
        graph = self.graph
        last, nodes = _build_input(graph, pipeline)
        place = graph.nodes.index(self)
        graph.nodes[place:] = nodes + graph.nodes[place : -len(nodes)]
        self.adopt(last, nodes)
        graph.start(nodes)
        self.wake()
        return next((node.source.name for node in nodes if node.source is not None), last.name)

    async def remove(self, name: str) -> None:
        names = {source.name: channel for channel, each in self._open.items() for source in each}
        if name not in names:
            raise ArgumentError(f"remove_source: no source is named {name!r}; there are {[*names]}")
        nodes = self._nodes[names[name]]
        for source in self._open[names[name]]:
            self.graph.free_name(source)
        drain(nodes)
        while not all(node.finished for node in nodes if node.source is not None):
            await self.graph.changed.wait()

    def mark_arrived(self, channel: Channel, mark: Mark) -> None:
        self._open[channel].remove(mark.origin.source)
        self.outputs[0].push_mark(mark)

    async def input_ended(self, channel: Channel) -> None:
        if channel.broken and self.options.on_error == "raise":
            self.stop_now()
        nodes = self._nodes[channel]
        while not all(node.finished for node in nodes):
            with self.interruptible():
                await self.graph.changed.wait()
        failed = next((node for node in nodes if node.error is not None), None)
        error = failed.error if failed is not None and channel.broken else None
        del self._nodes[channel]
        sources = self._open.pop(channel)
        for source in sources:
            source.error = source.error or error
            self.outputs[0].push_mark(Mark("end", Origin(source, -1)))
            self.graph.free_name(source)
        # A node whose error must still be raised stays.
        self.graph.retire([n for n in nodes if n in self.graph.nodes and not n.fails_the_run])
        if failed is not None and error is not None and callable(self.options.on_error):
            name = sources[0].name if sources else failed.name
            with self.interruptible():
                await self.call(self.options.on_error, Failure(failed.name, name, None, error))
        if channel in self._seats:
            self._seats.remove(channel)
            if self.is_open and (successor := next(self._unstarted, None)) is not None:
                self.add(successor)
                self._seats.add(self.inputs[-1])


def drain(nodes: Sequence[Node]) -> None:
    """End the sources among `nodes` well, and let their merges take no more."""
    for node in nodes:
        if node.source is not None and not node.stopping:
            node.stop(draining=True)
        elif isinstance(node, MergeNode):
            node.seal()
