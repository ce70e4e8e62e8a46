"""Gives each item to one of several branches."""

from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, TypeVar, Union, final

from streamkit._arguments import function
from streamkit._errors import ArgumentError, InputError
from streamkit.flow._context import StageContext
from streamkit.flow._stage import Stage
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Mark, SourceState
from streamkit.flow.engine._round_robin import RoundRobinNode
from streamkit.flow.parts._fork import checked_branches

In = TypeVar("In")
Out = TypeVar("Out")


@final
class Route(Stage[In, Out]):
    """Gives each item to `branches[key(item)]`, or else to `default`, and merges the results.

    Order is kept within a branch, not between branches. If the branches end in sinks, so does
    the route. With no `default`, an unknown key is an error on that item.
    """

    def __init__(
        self,
        key: Callable[[In], Awaitable[Hashable]] | Callable[[In], Hashable],
        branches: Mapping[Any, Stage[In, Out]],
        *,
        default: Stage[In, Out] | None = None,
    ) -> None:
        function("Route", "key", key)
        if not isinstance(branches, Mapping):
            raise ArgumentError(f"Route: branches must map keys to stages, not {branches!r}")
        self._key = key
        self._places = {name: place for place, name in enumerate(branches)}
        self._default = None if default is None else len(branches)
        stages = [*branches.values(), *([] if default is None else [default])]
        self._branches = checked_branches("Route", stages)

    async def work(self, context: StageContext[In, Out]) -> None:
        node = context._stage

        async def choose(item: In) -> None:
            key = await node.call(self._key, item)
            if (place := self._places.get(key, self._default)) is None:
                raise InputError(f"no branch has the key {key!r}; there are {[*self._places]}")
            assert node.current is not None
            await node.send(node.current.derive(item), place)

        await context.each(choose)

    def _is_sink(self) -> bool:
        return self._branches[0]._is_sink()

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        return Union[tuple(b._output_type(upstream_name, given) for b in self._branches)]  # noqa: UP007

    def _attach(self, graph: Graph, before: Node) -> Node:
        router = super()._attach(graph, before)
        router.chooses_output = True
        last_nodes = [branch._attach(graph, router) for branch in self._branches]
        if self._is_sink():
            return router
        collector = _RouteJoinNode(graph, f"{router.name} join")
        for last in last_nodes:
            last.feed(collector)
        return collector


class _RouteJoinNode(RoundRobinNode):
    """Merges a route's branches. A source's end is passed on once it has come through them all."""

    def __init__(self, graph: Graph, name: str) -> None:
        super().__init__(graph, name)
        self._awaited: dict[SourceState, tuple[Mark, set[Link]]] = {}
        self._probes: dict[Link, Mark] = {}  # the latest from each branch, until it is passed on

    def mark_arrived(self, link: Link, mark: Mark) -> None:
        if mark.kind == "end":
            self._awaited.setdefault(mark.origin.source, (mark, set(self.inputs)))
            self._note_end(mark.origin.source, link)
            return
        # A branch may leave a probe out, but then a later one follows, which says more.
        self._probes[link] = mark
        if all(each in self._probes for each in self.inputs):
            earliest = min(self._probes.values(), key=lambda probe: probe.origin.fork_numbers)
            self.outputs[0].push_mark(earliest)
            self._probes = {
                each: probe
                for each, probe in self._probes.items()
                if probe.origin.source is not earliest.origin.source
            }

    async def input_ended(self, link: Link) -> None:
        if link.broken:
            self.stop_now()
        self._probes.pop(link, None)
        for source in list(self._awaited):
            self._note_end(source, link)

    def _note_end(self, source: SourceState, link: Link) -> None:
        mark, links = self._awaited[source]
        links.discard(link)
        if not links:
            del self._awaited[source]
            self.outputs[0].push_mark(mark)
