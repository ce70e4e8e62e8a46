"""Copies items from device memory to the host, for a stage or a consumer that needs them there."""

from dataclasses import replace
from typing import Any

from streamkit.flow.engine._device_memory import hand_to_app
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._mapping import map_items
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._options import Options
from streamkit.flow.engine._stage_node import StageNode


def to_host(graph: Graph, before: Node, policy: Options, *, keep: bool = False) -> Node:
    """Return a node that gives the items of `before` on the host. That may be `before` itself.

    Args:
        policy: The error policy for the copies.
        keep: Copy nothing, and hand the device memory to the app.
    """
    if graph.memory is None or not before.may_give_device_memory():
        return before

    async def body(node: StageNode) -> None:
        async def hand_over(item: Any) -> Any:
            hand_to_app(item)
            return item

        await map_items(node, hand_over if keep else node.queue.download, 1, True)

    options = replace(policy, name=None, queue=None, timeout=None)
    node = StageNode(graph, "results" if keep else "download", options, body)
    node.input_memory, node.runs_kernels = "host", True
    before.feed(node)
    return node
