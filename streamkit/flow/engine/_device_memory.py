"""How a run shares a device's finite memory among its stages, and checks that none is left."""

import gc
import traceback
from functools import cached_property
from typing import TYPE_CHECKING, Any

from streamkit.device._arrays import arrays_in
from streamkit.device._device_array import on_device
from streamkit.device._errors import DeviceCheckError
from streamkit.device._event import DeviceEvent
from streamkit.device._host_arrays import check_passed_on
from streamkit.device._memory import Memory, Waiter
from streamkit.device._owner import Owner

if TYPE_CHECKING:
    from streamkit.flow.engine._graph import Graph
    from streamkit.flow.engine._node import Node


class NodeAsOwner(Owner):
    """A node in its role as an owner of device memory.

    An early stage could fill the memory with results, and leave the later stages no room to work on
    them. So a stage leaves room for the largest allocation that each later stage has made. While a
    later stage is on its first item its needs are unknown, and the early stage waits for it. Stages
    that are waiting for input hold nobody back.
    """

    def __init__(self, node: "Node") -> None:
        super().__init__(node.name, node.graph)
        self.spans = node.graph.spans
        self._node = node
        self._allocations_waiting = 0

    def check_result(self, item: Any) -> None:
        """Fail if the stage is passing on the target of a copy that it has not awaited.

        Its device arrays are noted, since the stage must not write those again.
        """
        for array in filter(on_device, arrays_in(item)):
            array.allocation.note_emitted(self, array.shadow)
        self.downloads = [op for op in self.downloads if op.host_arrays]
        if self.downloads:
            check_passed_on(item, self.downloads, DeviceEvent)

    @property
    def waits_only_for_memory(self) -> bool:
        """Whether every call that the node has running is waiting for an allocation."""
        return self._allocations_waiting >= max(1, self._node.running_calls)

    def set_waiting(self, waiting: bool) -> None:
        self._allocations_waiting += 1 if waiting else -1
        self._node.ledger.switch(0.0 if waiting else 1.0, "blocked")
        if waiting:
            self._node.graph.check_memory()

    def add_background_threads(self, threads: int) -> None:
        super().add_background_threads(threads)
        share = self.background_threads / self._node.graph.device.threads
        self._node.ledger.set_background_load(min(1.0, share))

    def record_start_delay(self, seconds: float) -> None:
        self._node.ledger.count_as_blocked(seconds / max(1, self._node.running_calls))

    def will_retire_threads(self, device: object) -> bool:
        return device is self._node.graph.device and self._node.graph.running > 0

    def should_hold_back(self, spare: int) -> bool:
        at_work = [
            node for node in self._downstream_nodes if node.ledger.in_flight and not node.starved
        ]
        if any(n.input_memory == "device" and not any(n.ledger.outcomes.values()) for n in at_work):
            return True
        return bool(at_work) and spare < self.largest + sum(
            n.owner.largest for n in self._downstream_nodes
        )

    @cached_property
    def _downstream_nodes(self) -> list["Node"]:
        nodes = [self._node]
        for node in nodes:
            nodes += [c.downstream for c in node.outputs if c.downstream not in nodes]
        return [node for node in nodes[1:] if not node.is_consumer]


def hand_to_app(item: Any) -> None:
    """Make the device memory in `item` the app's, so that it does not count as a stage's leak."""
    for array in arrays_in(item):
        if on_device(array):
            array.allocation.disown()


def clear_traceback_locals(error: BaseException) -> None:
    """Keep the local variables in an error's traceback from holding device memory."""
    traceback.clear_frames(error.__traceback__)


def check_for_leaks(graph: "Graph", memory: Memory) -> None:
    """Raise `DeviceCheckError` if a stage of the run still owns device memory."""

    def leaked() -> list[str]:
        return [
            f"{lease.name}, from {lease.origin}"
            for lease in memory.leases()
            if lease.owner is not None and lease.owner.run is graph
        ]

    if leaked():
        gc.collect()  # Memory that only a reference cycle holds is not a leak.
    if names := leaked():
        more = f", and {len(names) - 3} more" if len(names) > 3 else ""
        raise DeviceCheckError(
            "leak",
            f"the close of the run found {'; '.join(names[:3])}{more}. Drop each reference to the "
            "buffer and its views before the stage ends, or free it.",
        )


def review_waiters(graph: "Graph", memory: Memory) -> None:
    """Wake the allocations that can go ahead.

    If the whole run is waiting, break the deadlock: force an allocation that fits and was only
    holding back, or else fail the largest.
    """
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
    """Wake the waiters that need not wait. Return False only if there are waiters and all must."""
    ready = [w for w in waiters if w.error or w.forced or memory.may_take(w.size, w.owner)]
    for waiter in ready:
        waiter.signal.set()
    return bool(ready) or not waiters


def _all_wait(graph: "Graph", memory: Memory) -> bool:
    """Whether every node that holds memory, and every node that those wait for, is waiting."""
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
        if node.finished:  # A Buffer still holds items after its task has finished.
            links = node.outputs
        elif node.owner.waits_only_for_memory:
            links = [link for link in node.outputs if link.full]
        elif node.waiting_on:
            links = list(node.waiting_on)
        else:
            return False
        peers = (c.downstream if c.upstream is node else c.upstream for c in links)
        holders += (unseen := set(peers) - seen)
        seen |= unseen
    return True


def _is_active(node: "Node") -> bool:
    """Whether `node` is a stage at work, which may be about to free memory."""
    return not (node.finished or node.waiting_on or node.source or node.is_consumer)
