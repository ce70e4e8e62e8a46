"""Several inputs taken in turn."""

from typing import Any, TypeVar, Union, final

from streamkit._arguments import whole
from streamkit.flow._pipeline import Pipeline
from streamkit.flow._pipeline_base import check_inputs
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._merge_node import MergeNode
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._options import OnError, Options
from streamkit.flow.parts._latest import LatestMergeNode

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
        latest: For cameras. No input ever waits: each keeps only its newest item, and counts
            those that it replaces as dropped. The inputs get equal turns, and an item goes on only
            when fewer than three items or batches are ahead of it in the later stages.
    """

    def __init__(
        self,
        *inputs: Pipeline[T],
        concurrency: int | None = None,
        on_error: OnError = "raise",
        keep_open: bool | None = None,
        latest: bool = False,
    ) -> None:
        check_inputs("Merge", inputs)
        self._inputs = inputs
        self._node_type = LatestMergeNode if latest else MergeNode
        self._at_once = len(inputs)
        if concurrency is not None:
            self._at_once = whole("Merge", "concurrency", concurrency)
        self._stage_options = Options().changed("Merge", on_error=on_error)
        self._keep_open = not inputs if keep_open is None else keep_open

    def _given_names(self) -> list[str]:
        return [name for pipeline in self._inputs for name in pipeline._given_names()]

    def _output_type(self) -> Any:
        types = tuple(dict.fromkeys(pipeline._output_type() for pipeline in self._inputs))
        return Union[types] if types else Any  # noqa: UP007

    def _build(self, graph: Graph) -> Node:
        builders = [pipeline._build for pipeline in self._inputs]
        built = [self._node_type.build_input(graph, each) for each in builders[: self._at_once]]
        unstarted = iter(builders[self._at_once :])
        merge = self._node_type(
            graph, self._stage_options, self._keep_open, self._output_type(), unstarted
        )
        for last, nodes in built:
            merge.connect(last, nodes, in_rotation=True)
        return merge
