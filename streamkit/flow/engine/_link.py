"""The bounded link between two nodes."""

import sys
from collections import deque
from typing import TYPE_CHECKING

from streamkit.flow.engine._items import is_run
from streamkit.flow.engine._parcel import Entry, Mark, Parcel

if TYPE_CHECKING:
    from streamkit.flow.engine._node import Node

# These bounds allow enough small items to spread the cost of a task switch, but only about one
# 1080p frame or one batch of tensors. So a stalled pipeline holds little more than a moving one.
LINK_FRAMES = 16
LINK_BYTES = 3_000_000
# Runs come in bursts, which should cost each stage one step of the event loop.
BURST_FRAMES = 64


class Link:
    """A deque of entries from one node to the next. Only the event loop's thread touches it.

    The upstream node pushes and then waits while the link is `full`. The downstream node waits and
    then pops. Neither holds an item across a wait, so no cancellation can lose one. The frames on a
    link have already entered the downstream node's ledger.

    Attributes:
        depth: The frames that are waiting.
        frames: The same, plus one for each mark. This is what `max_frames` bounds.
        live: The link carries frames that go stale, so as few as possible should wait.
        stamps_arrivals: Record when each parcel is pushed, for a batch timeout downstream.
        ended: The upstream node has no more entries.
        broken: The upstream node ended early, because it failed or was stopped.
        closed: The downstream node wants no more entries.
        unneeded: The downstream node closed the link because it had enough, with nothing wrong.
    """

    def __init__(self, upstream: "Node", downstream: "Node") -> None:
        self.upstream = upstream
        self.downstream = downstream
        self.entries: deque[Entry] = deque()
        self.max_frames = LINK_FRAMES
        self.max_bytes: float = LINK_BYTES
        self.frames = self.depth = 0
        self.nbytes = 0
        self.full = False
        self.stamps_arrivals = False
        self.live = False
        self._batch_size = 1
        self._taken_from_run = 0  # of the oldest entry's rows
        self.ended = self.broken = False
        self.closed = self.unneeded = False

    @property
    def exhausted(self) -> bool:
        return self.ended and not self.entries

    def push(self, parcel: Parcel) -> None:
        downstream, frames = self.downstream, parcel.frames
        self.upstream.ledger.emitted += frames
        (ledger := downstream.ledger).entered += frames
        if downstream.graph.has_callers:
            for caller in parcel.callers():
                caller.copies += 1
        if self.closed:
            downstream.record_outcome(parcel, "discarded")
            return
        if downstream.pace is not None:
            downstream.pace.note_arrival()
        if self.stamps_arrivals:
            parcel.queued = downstream.graph.loop_time()
        if ledger.entered >= ledger.latencies.due:
            ledger.time_arrival()
        if frames > 1 and self.max_frames == LINK_FRAMES and is_run(parcel.item):
            self.lengthen()
        self._append(parcel)
        self.depth += frames
        if self.depth > ledger.peak_queue_depth:
            ledger.peak_queue_depth = self.depth

    def push_mark(self, mark: Mark) -> None:
        # The consumer has no use for marks, and they must not fill a link that nobody reads.
        if not (self.closed or self.downstream.is_consumer):
            self._append(mark)

    def backlog(self, beyond: int) -> int:
        """Return how many items are ahead of a new one, if `beyond` are past this link."""
        return beyond + (self.full and self.depth > 0)

    def pop(self, most: int = 1) -> Entry | None:
        """Take the oldest entry. Of a run, take only as many items as `most`."""
        if not self.entries:
            return None
        entry = whole = self.entries[0]
        if type(entry) is Parcel:
            if entry.frames > 1 and is_run(entry.item):
                start = self._taken_from_run
                entry = entry.rows(start, start + most)
                self._taken_from_run = (start + entry.frames) % whole.frames
            self.depth -= entry.frames
        self.frames -= entry.frames
        if not self._taken_from_run:
            self.nbytes -= self.entries.popleft().nbytes
        if self.full:
            self._check_room()
        return entry

    def resize(self, max_frames: int, max_bytes: float) -> None:
        self.max_frames, self.max_bytes = max_frames, max_bytes
        self._check_room()

    def lengthen(self) -> None:
        """Let small frames pass in bursts, unless the link has a bound of its own."""
        if (self.max_frames, self.max_bytes) == (LINK_FRAMES, LINK_BYTES) and not self.live:
            self.resize(BURST_FRAMES, LINK_BYTES)

    def shrink_for_live_source(self) -> None:
        """Hold only one item or batch on this link and all later ones, as live frames go stale."""
        if self.live:
            return
        self.live = True
        if self.max_frames in (LINK_FRAMES, BURST_FRAMES) and self.max_bytes == LINK_BYTES:
            self.max_frames = min(self._batch_size, LINK_FRAMES)
        for later in self.downstream.live_outputs():
            later.shrink_for_live_source()

    def set_batch_size(self, size: int) -> None:
        """Note the downstream node's batch size, so that a live link can hold one whole batch."""
        self._batch_size = size
        if self.live and self.max_frames == 1:
            self.resize(min(size, LINK_FRAMES), self.max_bytes)

    def end(self, *, broken: bool) -> None:
        self.ended, self.broken = True, broken
        self.downstream.input_ready(self)

    def close(self, *, unneeded: bool) -> None:
        if self.closed and (self.unneeded or not unneeded):
            return
        self.closed, self.unneeded = True, unneeded
        self._discard()
        self.full = False
        self.upstream.output_closed(self)

    def _discard(self) -> None:
        while (entry := self.pop(sys.maxsize)) is not None:
            if isinstance(entry, Parcel):
                self.downstream.record_outcome(entry, "discarded")

    def _append(self, entry: Entry) -> None:
        if not self.entries:
            self.downstream.input_ready(self)
        self.entries.append(entry)
        self.frames += entry.frames
        self.nbytes += entry.nbytes
        self.full = self.frames >= self.max_frames or self.nbytes >= self.max_bytes

    def _check_room(self) -> None:
        if self.frames < self.max_frames and self.nbytes < self.max_bytes:
            self.full = False
            self.upstream.wake()
