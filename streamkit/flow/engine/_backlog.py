"""How much work waits in the stages after a node, for parts that act on that."""

import math
from collections.abc import Callable, Iterable

from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.observe._ledger import Wait


def nodes_after(links: Iterable[Link], until: Node | None = None) -> list[Node]:
    """Return the nodes that `links` lead to, however far on, but not `until` or those past it."""
    found: dict[Node, None] = {}
    pending = list(links)
    while pending:
        if (node := pending.pop().downstream) is not until and node not in found:
            found[node] = None
            pending += node.onward_links()
    return list(found)


def is_at_rest(node: Node) -> bool:
    """Whether `node` has nothing to do until it gets more input, or room in its output."""
    if node.is_consumer:
        return not any(link.entries for link in node.inputs)
    return node.finished or node.starved or bool(node.waiting_on)


def backlog(node: Node) -> int:
    """Return how many items or batches are ahead of the next that `node` emits.

    Each stage that is fully occupied counts as one, and so does each full link. Where there are
    branches, the one with the most counts.
    """
    known: dict[Node, int] = {}

    def after(node: Node) -> int:
        return max((link.backlog(at(link.downstream)) for link in node.onward_links()), default=0)

    def at(node: Node) -> int:
        if node not in known:
            known[node] = is_occupied(node) + after(node)
        return known[node]

    return after(node)


def is_occupied(node: Node) -> bool:
    if node.is_consumer:
        return not node.waiting_on
    return node.ledger.in_flight > 0 and not (is_at_rest(node) or node.has_spare_calls)


async def park_and_watch(
    watcher: Node, wait: Wait, is_watched: Callable[[Node], bool], deadline: float = math.inf
) -> None:
    """Park `watcher`, and wake it also when a watched node starts to wait or finishes."""
    watchers = watcher.graph.wait_watchers
    watchers[watcher] = is_watched
    try:
        await watcher.park(wait, deadline=deadline)
    finally:
        del watchers[watcher]
