"""A link with a size and an overflow policy of the user's choice."""

import math
from collections import Counter
from typing import Literal, TypeVar, final

import anyio

from streamkit._arguments import whole
from streamkit._errors import ArgumentError
from streamkit.flow._stage import StructuralStage
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Entry, Mark, Parcel, SourceState

T = TypeVar("T")
Overflow = Literal["block", "drop_oldest", "drop_newest"]


@final
class Buffer(StructuralStage[T, T]):
    """Holds up to `size` items, and up to `max_bytes`, for the next stage.

    It does not shorten the links after it, so for fresh frames use `Merge(latest=True)`.

    Args:
        size: The most items. A batch is one item.
        overflow: When full, "block" makes the input wait; "drop_oldest" and "drop_newest" never
            do, and count what they drop. The end of a source and errors are never dropped.
            Of several sources, the one that is getting the most through loses an item.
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
        node = BufferNode(graph, self.name, self._size, self._bytes, self._overflow)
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
        for later in self.downstream.live_outputs():  # This link keeps the size that was chosen.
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

    def pop(self, most: int = 1) -> Entry | None:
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

    def _forget(self, parcel: Parcel) -> None:
        self.items -= 1
        self.depth -= parcel.frames
        self.nbytes -= parcel.nbytes

    def _discard(self) -> None:
        while self.entries:
            if isinstance(entry := self.entries.popleft(), Parcel):
                self._forget(entry)
                self.upstream.record_outcome(entry, "discarded")

    def _append(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.downstream.input_ready(self)


class _DroppingLink(_BufferLink):
    """Makes room by dropping, and shares the places fairly among sources.

    Cameras tick in step, so dropping by age alone would always hit the same ones. The loser is
    instead the source with the most items that have been passed on or are waiting here.
    """

    def __init__(self, upstream: Node, downstream: Node, size: int, max_bytes: float) -> None:
        super().__init__(upstream, downstream, size, max_bytes)
        self._waiting: Counter[SourceState] = Counter()
        self._passed: dict[SourceState, int] = {}
        # A source that is new, or was slow, counts as having had at least this many passed on.
        # Otherwise it would shut the others out until it had caught up.
        self._least_passed = 0

    def make_room(self, parcel: Parcel, *, oldest: bool) -> bool:
        """Drop items until `parcel` fits. Return False if `parcel` is the one to drop."""
        own = parcel.origins[0].source
        while not self.fits(parcel):
            shares = {each: self._share(each) + (each is own) for each in (*self._waiting, own)}
            most = max(shares.values())
            if not oldest and shares[own] == most:
                return False
            if not any(shares[each] == most for each in self._waiting):
                return False
            loser = next(
                entry
                for entry in (self.entries if oldest else reversed(self.entries))
                if isinstance(entry, Parcel) and shares[entry.origins[0].source] == most
            )
            self.entries.remove(loser)
            self._forget(loser)
            self.upstream.record_outcome(loser, "dropped")
        return True

    def push_mark(self, mark: Mark) -> None:
        if not self.closed:  # Even the consumer must pop the mark, for its source to be forgotten.
            self._append(mark)

    def push(self, parcel: Parcel) -> None:
        if not self.closed:
            self._waiting[parcel.origins[0].source] += 1
        super().push(parcel)

    def pop(self, most: int = 1) -> Entry | None:
        if isinstance(entry := super().pop(), Parcel):
            source = entry.origins[0].source
            passed = self._passed[source] = self._passed_on(source) + 1
            self._least_passed = max(self._least_passed, passed - self.max_frames - 1)
        elif entry is not None:
            self._passed.pop(entry.origin.source, None)
        return entry

    def _passed_on(self, source: SourceState) -> int:
        return max(self._passed.get(source, 0), self._least_passed)

    def _share(self, source: SourceState) -> int:
        return self._passed_on(source) + self._waiting[source]

    def _forget(self, parcel: Parcel) -> None:
        super()._forget(parcel)
        source = parcel.origins[0].source
        self._waiting[source] -= 1
        if not self._waiting[source]:
            del self._waiting[source]


class BufferNode(Node):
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
        kind = _BufferLink if self._overflow == "block" else _DroppingLink
        self._store = kind(self, downstream, *self._limits)
        return self._store

    def onward_links(self) -> list[Link]:
        return self.outputs if self._overflow == "block" else []

    async def work(self) -> None:
        store = self._store
        while (entry := await self.next_entry()) is not None:
            if isinstance(entry, Mark):
                store.push_mark(entry)
                while len(store.entries) - store.items > self._MOST_MARKS:
                    await self.park("blocked", self.outputs)
            elif not isinstance(store, _DroppingLink):
                await self._wait_until_it_fits(entry)
                store.push(entry)
            elif store.make_room(entry, oldest=self._overflow == "drop_oldest"):
                store.push(entry)
            else:
                self.record_outcome(entry, "dropped")
            del entry

    async def _wait_until_it_fits(self, parcel: Parcel) -> None:
        try:
            while not self._store.fits(parcel):
                await self.park("blocked", self.outputs)
        except BaseException:
            self.record_outcome(parcel, "discarded")
            raise
