"""A source that the app pushes items into."""

from typing import TypeVar, final

from streamkit.flow._pipeline import Pipeline
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._inlet_node import InletNode
from streamkit.flow.engine._node import Node

T = TypeVar("T")


@final
class Inlet(Pipeline[T]):
    """Emits what is given to `Run.send` and `Run.call`, until `Run.drain` ends it."""

    def _build(self, graph: Graph) -> Node:
        return InletNode(graph)
