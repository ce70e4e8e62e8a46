"""What a run needs of a pipeline.

This stands apart from `Pipeline`, which opens runs, so that the two do not import each other.
"""

from abc import ABC, abstractmethod
from typing import Any

from streamkit._arguments import without_text
from streamkit._errors import ArgumentError
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._merge_node import SinkEndNode
from streamkit.flow.engine._node import Node


class PipelineBase(ABC):
    """Any `Pipeline`, whatever the type of its items."""

    def _label(self) -> str:
        """Return what messages call the pipeline."""
        return type(self).__name__

    def _is_sink(self) -> bool:
        return False

    def _given_names(self) -> list[str]:
        """Return the names that the user has given its sources."""
        return []

    @abstractmethod
    def _output_type(self) -> Any:
        """Return the declared type of the items that come out."""

    @abstractmethod
    def _build(self, graph: Graph) -> Node:
        """Add the nodes of one run, and return the last."""

    def _build_for_merge(self, graph: Graph) -> Node:
        if not self._is_sink():
            return self._build(graph)
        return SinkEndNode(graph, *graph.build(self._build))


def check_inputs(owner: str, pipelines: tuple[object, ...], *, sinks: bool = False) -> None:
    for pipeline in pipelines:
        if not isinstance(pipeline, PipelineBase):
            shown = without_text(pipeline)
            shown += f"; write {owner}(*pipelines)" if isinstance(pipeline, list | tuple) else ""
            raise ArgumentError(f"{owner}: needs pipelines, starting at a source, not {shown}")
        if pipeline._is_sink() and not sinks:
            raise ArgumentError(f"{owner}: {pipeline._label()} ends in a sink, so it gives nothing")
