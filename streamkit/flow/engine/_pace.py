"""How long the stages after a node take, so that it can send each item just in time."""

import math
from typing import TYPE_CHECKING

import anyio

from streamkit.observe._ledger import Ledger

if TYPE_CHECKING:
    from streamkit.flow.engine._node import Node

# A stage may stand idle for this share of its time, which spares its next item a wait for it.
_IDLE_SHARE = 0.04


class Pace:
    """Times one node's items. Its first is not trusted, since a model is then loaded.

    Attributes:
        busy: The seconds of work for an item, or None until that is known.
        transit: The seconds from an item's arrival to its outcome, with any wait for a batch.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.busy: float | None = None
        self.transit = 0.0
        self._ledger = ledger
        self._since = ledger.times()
        self._is_empty = not ledger.in_flight
        self._is_first = True

    @property
    def busy_so_far(self) -> float:
        return self._ledger.times()[1] - self._since[1]

    def note_arrival(self) -> None:
        if self._is_empty:
            now, _, blocked = self._ledger.times()
            self._since, self._is_empty = (now, self._since[1], blocked), False

    def note_outcome(self) -> None:
        before, self._since = self._since, self._ledger.times()
        passed, busy, blocked = (new - old for new, old in zip(self._since, before, strict=True))
        if not self._is_first:
            self.busy, self.transit = busy, passed - blocked
        self._is_empty, self._is_first = not self._ledger.in_flight, False


def queueing_time(node: "Node", source: str | None, occupied: "set[Node]") -> float:
    """Return how long from now an item of `node` would no longer have to wait for a later stage.

    This is infinite where only that stage's finishing can tell.

    Args:
        source: The item's. Stages that serve another source are not in its way.
        occupied: The later nodes that are at work and can take no more.
    """
    known: dict[tuple[Node, int], float] = {}
    now = anyio.current_time()

    def after(node: "Node", lead: float, ahead: int) -> float:
        """`lead` is the seconds until the item has passed `node`, behind `ahead` others."""
        waits = [
            at(link.downstream, lead, ahead + link.backlog(0))
            for link in node.onward_links()
            if source in (None, link.downstream.source_name)
            or not link.downstream.is_for_one_source
        ]
        # Where the item's branch is not known, it had better wait in one than leave another idle.
        return (min if node.chooses_output else max)(waits, default=0.0)

    def at(node: "Node", lead: float, ahead: int) -> float:
        if (node, ahead) not in known:
            pace = node.pace = node.pace or Pace(node.ledger)
            is_occupied = node in occupied
            own = _wait_at(pace, lead, ahead, is_occupied) if not node.has_spare_calls else 0.0
            # A batch that goes on before the item is there will be ahead of it too.
            more = is_occupied or (node.starved and node.wakes_at <= now + lead)
            known[node, ahead] = max(own, after(node, lead + pace.transit, ahead + more))
        return known[node, ahead]

    return after(node, 0.0, 0)


def _wait_at(pace: Pace, lead: float, ahead: int, is_occupied: bool) -> float:
    if pace.busy is None:
        return math.inf if is_occupied else 0.0
    queued = (ahead + _IDLE_SHARE) * pace.busy - lead
    if not is_occupied:
        return queued if ahead else 0.0
    return math.inf if queued > 0 else queued + pace.busy - pace.busy_so_far
