"""Gives each item to one of several branches."""

from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, TypeVar, Union, final

from streamkit._arguments import function
from streamkit._errors import ArgumentError, InputError
from streamkit.flow._context import StageContext
from streamkit.flow._stage import Stage
from streamkit.flow.engine._channel import Channel
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Mark, SourceState
from streamkit.flow.engine._round_robin import RoundRobinNode
from streamkit.flow.parts._fork import check_branches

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
        self._branches = [*branches.values(), *([] if default is None else [default])]
        check_branches("Route", self._branches)

    async def work(self, context: StageContext[In, Out]) -> None:
        node = context._stage

        async def choose(item: In) -> None:
            key = await node.call(self._key, item)
            if (place := self._places.get(key, self._default)) is None:
                raise InputError(f"no branch has the key {key!r}; there are {[*self._places]}")
            assert node.held is not None
            await node.send(node.held.derive(item), place)

        await context.each(choose)

    def _is_sink(self) -> bool:
        return self._branches[0]._is_sink()

    def _gives(self, giver: str, given: Any) -> Any:
        return Union[tuple(b._gives(giver, given) for b in self._branches)]  # noqa: UP007

    def _attach(self, graph: Graph, before: Node) -> Node:
        router = super()._attach(graph, before)
        lasts = [branch._attach(graph, router) for branch in self._branches]
        if self._is_sink():
            return router
        collector = _Collector(graph, f"{router.name} join")
        for last in lasts:
            last.feed(collector)
        return collector


class _Collector(RoundRobinNode):
    """Passes a source's end on once it has come through every branch."""

    def __init__(self, graph: Graph, name: str) -> None:
        super().__init__(graph, name)
        self._awaited: dict[SourceState, tuple[Mark, set[Channel]]] = {}

    def mark_arrived(self, channel: Channel, mark: Mark) -> None:
        if mark.kind == "end":
            self._awaited.setdefault(mark.origin.source, (mark, set(self.inputs)))
            self._tick_off(mark.origin.source, channel)

    async def input_ended(self, channel: Channel) -> None:
        if channel.broken:
            self.stop_now()
        for source in list(self._awaited):
            self._tick_off(source, channel)

    def _tick_off(self, source: SourceState, channel: Channel) -> None:
        mark, channels = self._awaited[source]
        channels.discard(channel)
        if not channels:
            del self._awaited[source]
            self.outputs[0].push_mark(mark)
