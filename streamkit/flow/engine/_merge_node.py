"""The node of a `Merge`: it starts its inputs, marks the end of each source, and retires them."""

from collections.abc import Iterable, Iterator
from typing import Any

from streamkit._errors import ArgumentError
from streamkit.flow.engine._graph import Builder, Graph
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node, with_started_nodes
from streamkit.flow.engine._options import Failure, Options
from streamkit.flow.engine._parcel import Mark, Origin, SourceState
from streamkit.flow.engine._round_robin import RoundRobinNode


class _MergeInput:
    """One of the pipelines that feed a merge.

    Stages know a source by its name. So an input that reuses the name of a removed source is held
    back until the input that had the name has ended.

    Attributes:
        nodes: The nodes that it was built with.
        open_sources: Its sources whose end has not been passed on yet.
        in_rotation: When it ends, the next of the merge's unstarted inputs takes its place.
        waits_for: How many earlier inputs still hold it back.
        holds_back: The links of the later inputs that wait for this one.
    """

    def __init__(self, nodes: list[Node], in_rotation: bool) -> None:
        self.nodes = nodes
        self.open_sources = {node.source: None for node in nodes if node.source is not None}
        self.in_rotation = in_rotation
        self.waits_for = 0
        self.holds_back: list[Link] = []

    def all_nodes(self) -> list[Node]:
        return with_started_nodes(self.nodes)


class SinkEndNode(Node):
    """Lets a pipeline that ends in a sink be an input. It gives nothing, and ends with the sink."""

    def __init__(self, graph: Graph, last: Node, nodes: list[Node]) -> None:
        super().__init__(graph, f"End [{last.source_name or last.name}]")
        self.ledger.inputs, self.ledger.source = (last.name,), last.source_name
        self._nodes = nodes

    async def work(self) -> None:
        self.ledger.switch(0.0, "starved")
        for node in self._nodes:
            with self.interruptible():
                await node.wait_finished()
        if not all(node.ended_well for node in self._nodes if not node.outputs):
            self.stop_now()

    def stop(self, *, unneeded: bool = False, draining: bool = False) -> None:
        drain(with_started_nodes(self._nodes))
        super().stop(unneeded=unneeded, draining=draining)


class MergeNode(RoundRobinNode):
    """Puts a mark after the last item of each source, for the stages that keep state by source.

    Args:
        item_type: What its inputs are declared to give, to check those that are added later.
        unstarted: The inputs that wait for a place under the merge's `concurrency`.
    """

    is_pass_through = merges = True

    def __init__(
        self,
        graph: Graph,
        options: Options,
        keep_open: bool,
        item_type: Any,
        unstarted: Iterator[Builder],
    ) -> None:
        super().__init__(graph, "Merge", options)
        self.item_type = item_type
        self._keep_open = keep_open
        self._unstarted = unstarted
        self._sealed = False
        self._input_at: dict[Link, _MergeInput] = {}
        self._inputs_by_name: dict[
            str, list[_MergeInput]
        ] = {}  # for each open source; oldest first

    @property
    def is_open(self) -> bool:
        """Whether an input may still be added."""
        return not (self._sealed or self.stopping) and bool(self._keep_open or self.inputs)

    def expects_more(self) -> bool:
        return self._keep_open and not self._sealed

    def is_held_back(self, link: Link) -> bool:
        return self._input_at[link].waits_for > 0

    def may_give_device_memory(self) -> bool:
        return True  # An input that is added later may give it.

    def break_cycles(self) -> None:
        super().break_cycles()
        self._input_at, self._inputs_by_name = {}, {}

    def seal(self) -> None:
        """Take no more inputs, and end when the present ones have."""
        self._sealed = True
        self.wake()

    def started_nodes(self) -> list[Node]:
        return [node for each in self._input_at.values() for node in each.all_nodes()]

    @staticmethod
    def build_input(graph: Graph, builder: Builder) -> tuple[Node, list[Node]]:
        """Add the nodes of one input. Return the last, and all of them."""
        return graph.build(builder)

    def connect(self, last: Node, nodes: list[Node], *, in_rotation: bool) -> None:
        """Take the pipeline that consists of `nodes`, and ends at `last`, as an input."""
        last.feed(self)
        link = self.inputs[-1]
        new = self._input_at[link] = _MergeInput(nodes, in_rotation)
        for source in new.open_sources:
            namesakes = self._inputs_by_name.setdefault(source.name, [])
            if namesakes:
                namesakes[-1].holds_back.append(link)
                new.waits_for += 1
            namesakes.append(new)
        for node in nodes:
            node.error_is_handled = (
                node.error_is_handled or self.error_is_handled or self.options.on_error != "raise"
            )

    def start_input(self, builder: Builder, *, in_rotation: bool = False) -> str:
        """Add an input to the running merge, and return the name of its first source."""
        last, nodes = self.build_input(self.graph, builder)
        self.graph.place_before(nodes, self)
        self.connect(last, nodes, in_rotation=in_rotation)
        self.graph.start(nodes)
        self.wake()
        return next((node.source.name for node in nodes if node.source is not None), last.name)

    async def remove(self, name: str) -> None:
        """Drain the input that has the source `name`, and wait until its sources have closed."""
        if name not in self._inputs_by_name:
            shown = "by that URL" if "://" in repr(name) else repr(name)  # It may hold a password.
            names = [*self._inputs_by_name]
            raise ArgumentError(f"remove_source: no source is named {shown}; there are {names}")
        leaving = self._inputs_by_name[name][-1]
        for source in leaving.open_sources:
            self.graph.free_name(source)
        drain(nodes := leaving.all_nodes())
        for node in nodes:
            if node.source is not None or isinstance(node, SinkEndNode):
                await node.wait_finished()

    def mark_arrived(self, link: Link, mark: Mark) -> None:
        self._close_source(self._input_at[link], mark.origin.source)
        self.outputs[0].push_mark(mark)

    async def input_ended(self, link: Link) -> None:
        if link.broken and self.options.on_error == "raise":
            self.stop_now()
        ended = self._input_at[link]
        nodes = ended.all_nodes()
        await self.wait_for_nodes(nodes)
        failed = next((node for node in nodes if node.error is not None), None)
        error = failed.error if failed is not None and link.broken else None
        built_with = set(ended.nodes)
        sources = [*ended.open_sources]
        sources += [n.source for n in nodes if n.source is not None and n not in built_with]
        for source in sources:
            source.error = source.error or error
            self._close_source(ended, source)
            self.outputs[0].push_mark(Mark("end", Origin(source, -1)))
            self.graph.free_name(source)
        del self._input_at[link]
        for later in ended.holds_back:
            self._input_at[later].waits_for -= 1
            self.input_ready(later)
        # A node whose error must still be raised stays in the graph.
        self.graph.retire([n for n in nodes if not n.fails_the_run])
        if failed is not None and error is not None and callable(self.options.on_error):
            name = sources[0].name if sources else failed.name
            with self.interruptible():
                await self.call(self.options.on_error, Failure(failed.name, name, None, error))
        if ended.in_rotation and self.is_open and (builder := next(self._unstarted, None)):
            self.start_input(builder, in_rotation=True)

    def _close_source(self, owner: _MergeInput, source: SourceState) -> None:
        # A source that an inner merge started later was never listed here.
        if source in owner.open_sources:
            del owner.open_sources[source]
            namesakes = self._inputs_by_name[source.name]
            namesakes.remove(owner)
            if not namesakes:
                del self._inputs_by_name[source.name]


def drain(nodes: Iterable[Node]) -> None:
    """End the sources among `nodes` without an error, and let their merges take no more inputs."""
    for node in nodes:
        if node.source is not None and not node.stopping:
            node.stop(draining=True)
        elif isinstance(node, MergeNode):
            node.seal()
        elif node.stage is not None and not (node.outputs or node.stopping):
            node.draining = True  # A sink can then tell a drain from an input that was empty.
