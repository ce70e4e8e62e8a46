"""Finds the work that a later stage has offered, or notes why that is out of reach."""

from typing import TypeVar

from streamkit.flow.engine._node import Node
from streamkit.flow.engine._stage_node import StageNode

T = TypeVar("T")


def why_work_stays(node: Node) -> str | None:
    """Return why the work of `node` must be done by its own launches, or None if it may move."""
    device = node.graph.device
    if not device._acts_as_host:
        return f"the device is {device.backend._description}"
    return None if node.options.queue is None else "it shares a queue"


def take_offer(taker: Node, kind: type[T]) -> T | None:
    """Return the offer of the only stage that will see what `taker` emits, if it is of this kind.

    The nearest stages further on that have such an offer are told what stands in the way.
    """
    paths: list[tuple[Node, Node | None]] = [(link.downstream, None) for link in taker.outputs]
    seen: set[Node] = set()
    while paths:
        node, obstacle = paths.pop()
        if node in seen:
            continue
        seen.add(node)
        intake = node.intake if isinstance(node, StageNode) and node.inputs else None
        if intake is not None and isinstance(offer := intake.offer, kind):
            reason = why_work_stays(node)
            if reason is None and obstacle is None:
                return offer
            if reason is None and obstacle is not None:
                reason = f"{obstacle.name!r} comes before it"
            if intake.offer_moves:
                node.ledger.why_not_fused = reason
            continue
        if obstacle is None and not (node.is_pass_through and len(node.outputs) == 1):
            obstacle = node
        paths += [(link.downstream, obstacle) for link in node.outputs]
    return None
