"""Finds out when the items that are now on their way have been through all the later stages."""

from collections import deque
from collections.abc import Iterator

import anyio

from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import SourceState
from streamkit.flow.engine._stage_node import StageNode

# An app that waits for the run's end may have left its loop over the results. If it takes none for
# this many seconds, it is not waited for.
_PATIENCE = 1.0


def sweep(link: Link, ended: SourceState | None = None) -> Iterator[bool]:
    """Yield True for as long as anything that was pushed on `link` so far is being worked on.

    This follows the items from node to node. It looks at links and ledgers from outside, so that
    the items themselves carry nothing for it. Ask it again after a short wait.

    Args:
        ended: A source whose end is among those entries. Stages must have finished with it too.
    """
    # The way is noted now, since nodes lose their links when they are retired.
    reached = {link.downstream: [link]}
    for node in (nodes := [link.downstream]):
        for output in node.outputs:
            if output.downstream not in reached:
                nodes.append(output.downstream)
            reached.setdefault(output.downstream, []).append(output)
    return _follow(reached, ended)


def _follow(reached: dict[Node, list[Link]], ended: SourceState | None) -> Iterator[bool]:
    pending = deque(sorted(reached, key=lambda node: node.position))
    while pending:
        node = pending.popleft()
        if node.is_consumer:
            yield from _wait_for_the_app(node)
            continue
        for link in reached.get(node) or list(node.inputs):
            yield from _wait_until_taken(link)
        taken = node.ledger.entered - sum(link.depth for link in node.inputs)
        # Once a later item has its outcome, the marks before that item have been dealt with too.
        while not (node.finished or node.starved or _settled(node) > taken):
            yield True
        while isinstance(node, StageNode) and ended in node.open_sources and not node.finished:
            yield True
        # Nodes that were built for a source after the way was noted come next.
        later = [each for each in node.started_nodes() if each.position > node.position]
        if set(later) - set(pending):
            pending = deque(sorted({*pending, *later}, key=lambda node: node.position))


def _wait_until_taken(link: Link) -> Iterator[bool]:
    node, waiting = link.downstream, list(link.entries)
    while any(entry in link.entries for entry in waiting):
        yield True
    while link.ended and not link.closed and link in node.inputs:
        yield True


def _wait_for_the_app(outlet: Node) -> Iterator[bool]:
    """The app has finished with a result when it asks for the next."""
    delivered, taken, since = outlet.ledger.entered, _settled(outlet), anyio.current_time()
    while not (outlet.finished or outlet.waiting_on or _settled(outlet) > delivered):
        if _settled(outlet) > taken or not outlet.graph.app_awaits_end:
            taken, since = _settled(outlet), anyio.current_time()
        elif anyio.current_time() > since + _PATIENCE:
            return
        yield True


def _settled(node: Node) -> int:
    return node.ledger.entered - node.ledger.in_flight
