"""A link with a size and an overflow policy of the user's choice."""

import math
from typing import Literal, TypeVar, final

import anyio

from streamkit._arguments import whole
from streamkit._errors import ArgumentError
from streamkit.flow._stage import StructuralStage
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Entry, Mark, Parcel

T = TypeVar("T")
Overflow = Literal["block", "drop_oldest", "drop_newest"]


@final
class Buffer(StructuralStage[T, T]):
    """Holds up to `size` items, and up to `max_bytes`, for the next stage.

    Args:
        size: The most items. A batch is one item.
        overflow: When full, "block" makes the input wait; "drop_oldest" and "drop_newest" never
            do, and count what they drop. The end of a source and errors are never dropped.
        max_bytes: The most bytes, by each item's `nbytes`. One item is always let in.
    """

    def __init__(
        self, size: int, *, overflow: Overflow = "block", max_bytes: int | None = None
    ) -> None:
        if overflow not in ("block", "drop_oldest", "drop_newest"):
            raise ArgumentError(
                "Buffer: overflow must be 'block', 'drop_oldest' or 'drop_newest', "
                f"not {overflow!r}"
            )
        self._size = whole("Buffer", "size", size)
        self._overflow = overflow
        self._bytes = math.inf if max_bytes is None else whole("Buffer", "max_bytes", max_bytes)

    def _attach(self, graph: Graph, before: Node) -> Node:
        node = _BufferNode(graph, self.name, self._size, self._bytes, self._overflow)
        before.feed(node)
        return node


class _BufferLink(Link):
    """The buffer's storage. It is the next stage's input link, so no stale item waits beyond it.

    Unlike on other links, the items stay in the upstream node's ledger until they are popped.
    """

    def __init__(self, upstream: Node, downstream: Node, size: int, max_bytes: float) -> None:
        super().__init__(upstream, downstream)
        self.max_frames, self.max_bytes = size, max_bytes
        self.items = self._most_items = 0

    def shrink_for_live_source(self) -> None:
        for later in self.downstream.outputs:  # This link keeps the size that the user chose.
            later.shrink_for_live_source()

    def fits(self, parcel: Parcel) -> bool:
        within = self.items < self.max_frames and self.nbytes + parcel.nbytes <= self.max_bytes
        return within or not self.items

    def push(self, parcel: Parcel) -> None:
        if self.closed:
            self.upstream.record_outcome(parcel, "discarded")
            return
        if self.stamps_arrivals:
            parcel.queued = anyio.current_time()
        self.items += 1
        self.depth += parcel.frames
        self.nbytes += parcel.nbytes
        self._append(parcel)
        if self.items > self._most_items:
            self._most_items, self.downstream.ledger.peak_queue_depth = self.items, self.depth

    def pop(self) -> Entry | None:
        if not self.entries:
            return None
        entry = self.entries.popleft()
        if isinstance(entry, Parcel):
            self._forget(entry)
            self.upstream.ledger.outcomes["consumed"] += entry.frames
            self.upstream.ledger.emitted += entry.frames
            if self.upstream.ledger.latencies.timed:
                self.upstream.ledger.time_outcomes()
            (ledger := self.downstream.ledger).entered += entry.frames
            if ledger.entered >= ledger.latencies.due:
                ledger.time_arrival()
        self.upstream.wake()
        return entry

    def drop_oldest(self, outcome: Literal["dropped", "discarded"] = "dropped") -> None:
        oldest = next(entry for entry in self.entries if isinstance(entry, Parcel))
        self.entries.remove(oldest)
        self._forget(oldest)
        self.upstream.record_outcome(oldest, outcome)

    def _forget(self, parcel: Parcel) -> None:
        self.items -= 1
        self.depth -= parcel.frames
        self.nbytes -= parcel.nbytes

    def _discard(self) -> None:
        while self.items:
            self.drop_oldest("discarded")
        self.entries.clear()

    def _append(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.downstream.input_ready(self)


class _BufferNode(Node):
    # The ends of sources are never dropped, so with this many marks even a dropping buffer waits.
    _MOST_MARKS = 1024
    is_pass_through = True

    def __init__(
        self, graph: Graph, name: str, size: int, max_bytes: float, overflow: Overflow
    ) -> None:
        super().__init__(graph, name)
        self._limits = size, max_bytes
        self._overflow = overflow

    def new_link(self, downstream: Node) -> Link:
        self._store = _BufferLink(self, downstream, *self._limits)
        return self._store

    async def work(self) -> None:
        store = self._store
        while (entry := await self.next_entry()) is not None:
            if isinstance(entry, Mark):
                store.push_mark(entry)
                while len(store.entries) - store.items > self._MOST_MARKS:
                    await self.park("blocked", self.outputs)
            elif self._overflow == "drop_newest" and not store.fits(entry):
                self.record_outcome(entry, "dropped")
            else:
                await self._make_room(entry)
                store.push(entry)
            del entry

    async def _make_room(self, parcel: Parcel) -> None:
        try:
            while not self._store.fits(parcel):
                if self._overflow == "block":
                    await self.park("blocked", self.outputs)
                else:
                    self._store.drop_oldest()
        except BaseException:
            self.record_outcome(parcel, "discarded")
            raise
