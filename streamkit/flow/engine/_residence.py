"""How a run shares a device's finite memory among its stages, and checks that none is left."""

import gc
import traceback
from functools import cached_property
from typing import TYPE_CHECKING, Any

from streamkit.device._arrays import arrays_in
from streamkit.device._errors import DeviceCheckError
from streamkit.device.simulated._array import on_device
from streamkit.device.simulated._memory import Memory, Waiter
from streamkit.device.simulated._owner import Owner

if TYPE_CHECKING:
    from streamkit.flow.engine._graph import Graph
    from streamkit.flow.engine._node import Node


class MemoryUser(Owner):
    """A node as the device's memory sees it.

    An early stage could fill the memory with results that the later ones then have no room to
    work on. So it leaves room for what they have asked for before, or, while one is on its first
    item, waits for that one. It does not hold back for stages that are waiting for input.
    """

    def __init__(self, node: "Node") -> None:
        super().__init__(node.name, node.graph)
        self.spans = node.graph.spans
        self._node = node
        self._waits = 0

    @property
    def waits_only_for_memory(self) -> bool:
        return self._waits >= max(1, self._node.calls_under_way)

    def waits(self, waiting: bool) -> None:
        self._waits += 1 if waiting else -1
        self._node.ledger.switch(0.0 if waiting else 1.0, "blocked")
        if waiting:
            self._node.graph.check_memory()

    def was_held_up(self, seconds: float) -> None:
        self._node.ledger.count_as_blocked(seconds / max(1, self._node.calls_under_way))

    def yields(self, spare: int) -> bool:
        at_work = [node for node in self._later if node.ledger.in_flight and not node.starved]
        if any(n.input_memory == "device" and not any(n.ledger.outcomes.values()) for n in at_work):
            return True
        return bool(at_work) and spare < self.largest + sum(n.owner.largest for n in self._later)

    @cached_property
    def _later(self) -> list["Node"]:
        nodes = [self._node]
        for node in nodes:
            nodes += [c.reader for c in node.outputs if c.reader not in nodes]
        return [node for node in nodes[1:] if not node.is_consumer]


def hand_to_app(item: Any) -> None:
    for array in arrays_in(item):
        if on_device(array):
            array.block.disown()


def let_go(error: BaseException) -> None:
    """Keep a traceback from holding device memory through its frames' variables."""
    traceback.clear_frames(error.__traceback__)


def check_for_leaks(graph: "Graph", memory: Memory) -> None:
    def leaked() -> list[str]:
        return [
            f"{lease.name}, from the allocation by {lease.owner.name!r}"
            for lease in memory.leases()
            if lease.owner is not None and lease.owner.run is graph
        ]

    if leaked():
        gc.collect()  # what is held only by a cycle is not really held
    if names := leaked():
        more = f", and {len(names) - 3} more" if len(names) > 3 else ""
        raise DeviceCheckError("leak", f"the close of the run found {'; '.join(names[:3])}{more}")


def review_waiters(graph: "Graph", memory: Memory) -> None:
    """Wake the allocations that may go on. If nothing at all can, force one or fail one."""
    waiters = [waiter for waiter in memory.waiters if waiter.owner.run is graph]
    if _any_can_go_on(memory, waiters) or not _all_wait(graph, memory):
        return
    if not all(memory.fits(waiter.size) for waiter in waiters):
        gc.collect()
        if _any_can_go_on(memory, waiters):
            return
    if yielding := [waiter for waiter in waiters if memory.fits(waiter.size)]:
        order: list[Owner] = [node.owner for node in graph.in_flow_order()]
        chosen = max(yielding, key=lambda waiter: order.index(waiter.owner))
        chosen.forced = True
    else:
        chosen = max(waiters, key=lambda waiter: waiter.size)
        why = "would wait for ever, since all that could free memory is waiting too"
        chosen.error = memory.shortage(chosen.size, chosen.owner, why)
    chosen.signal.set()


def _any_can_go_on(memory: Memory, waiters: list[Waiter]) -> bool:
    ready = [w for w in waiters if w.error or w.forced or memory.may_take(w.size, w.owner)]
    for waiter in ready:
        waiter.signal.set()
    return bool(ready) or not waiters


def _all_wait(graph: "Graph", memory: Memory) -> bool:
    """Whether all that holds memory, and all that it waits for, is waiting inside the run."""
    owners = [lease.owner for lease in memory.leases()]
    if any(owner is not None and owner.run is not graph for owner in owners):
        return False
    holders = [
        node
        for node in graph.nodes
        if node.ledger.in_flight or (node.is_consumer and None in owners) or _is_active(node)
    ]
    seen = set(holders)
    for node in holders:
        if node.finished:  # a Buffer's items outlive its task
            channels = node.outputs
        elif node.owner.waits_only_for_memory:
            channels = [channel for channel in node.outputs if channel.full]
        elif node.stuck_on:
            channels = list(node.stuck_on)
        else:
            return False
        peers = (c.reader if c.writer is node else c.writer for c in channels)
        holders += (unseen := set(peers) - seen)
        seen |= unseen
    return True


def _is_active(node: "Node") -> bool:
    """Whether it is a stage at work, which may be about to let go of memory."""
    return not (node.finished or node.stuck_on or node.source or node.is_consumer)
