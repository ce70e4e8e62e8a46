"""The bounded link between two nodes."""

from collections import deque
from typing import TYPE_CHECKING

import anyio

from streamkit.flow.engine._parcel import Entry, Mark, Parcel

if TYPE_CHECKING:
    from streamkit.flow.engine._node import Node

# Enough small items to spread the cost of a task switch, and about one 1080p frame or one
# batch of tensors, so that a stalled pipeline holds little more than a moving one.
LINK_FRAMES = 16
LINK_BYTES = 3_000_000


class Channel:
    """A deque that only the event loop's thread touches.

    A writer pushes and then waits while the channel is `full`; a reader waits and then pops.
    Neither ever holds an item across a wait, so no cancellation can lose one. What is on a
    channel is in its reader's account.

    Attributes:
        depth: The frames that are waiting.
        frames: The same, plus one for each mark. This is what `max_frames` bounds.
        ended: The writer has no more. If also `broken`, it stopped short or failed.
        closed: The reader wants no more. If also `unneeded`, it had enough and nothing is wrong.
    """

    def __init__(self, writer: "Node", reader: "Node") -> None:
        self.writer = writer
        self.reader = reader
        self.entries: deque[Entry] = deque()
        self.max_frames = LINK_FRAMES
        self.max_bytes: float = LINK_BYTES
        self.frames = self.depth = 0
        self.nbytes = 0
        self.full = False
        self.stamped = False
        self._live = False
        self._batch_size = 1
        self.ended = self.broken = False
        self.closed = self.unneeded = False

    @property
    def exhausted(self) -> bool:
        return self.ended and not self.entries

    def push(self, parcel: Parcel) -> None:
        reader, frames = self.reader, parcel.frames
        self.writer.ledger.emitted += frames
        (ledger := reader.ledger).entered += frames
        if reader.graph.has_calls:
            for call in parcel.calls():
                call.copies += 1
        if self.closed:
            reader.settle(parcel, "discarded")
            return
        if self.stamped:
            parcel.queued = anyio.current_time()
        if ledger.entered >= ledger.latencies.due:
            ledger.time_arrival()
        self._append(parcel)
        self.depth += frames
        if self.depth > ledger.peak_queue_depth:
            ledger.peak_queue_depth = self.depth

    def push_mark(self, mark: Mark) -> None:
        if not self.closed:
            self._append(mark)

    def pop(self) -> Entry | None:
        if not self.entries:
            return None
        entry = self.entries.popleft()
        if type(entry) is Parcel:
            self.depth -= entry.frames
        self.frames -= entry.frames
        self.nbytes -= entry.nbytes
        if self.full:
            self._check_room()
        return entry

    def resize(self, max_frames: int, max_bytes: float) -> None:
        self.max_frames, self.max_bytes = max_frames, max_bytes
        self._check_room()

    def carry_live(self) -> None:
        """Hold just one item or batch, here and further on: what waits on a link grows stale."""
        if self._live:
            return
        self._live = True
        if (self.max_frames, self.max_bytes) == (LINK_FRAMES, LINK_BYTES):
            self.max_frames = min(self._batch_size, LINK_FRAMES)
        for later in self.reader.outputs:
            later.carry_live()

    def feed_batches(self, size: int) -> None:
        self._batch_size = size
        if self._live and self.max_frames == 1:
            self.resize(min(size, LINK_FRAMES), self.max_bytes)

    def end(self, *, broken: bool) -> None:
        self.ended, self.broken = True, broken
        self.reader.input_ready(self)

    def close(self, *, unneeded: bool) -> None:
        if self.closed and (self.unneeded or not unneeded):
            return
        self.closed, self.unneeded = True, unneeded
        self._discard()
        self.full = False
        self.writer.output_closed(self)

    def _discard(self) -> None:
        while (entry := self.pop()) is not None:
            if isinstance(entry, Parcel):
                self.reader.settle(entry, "discarded")

    def _append(self, entry: Entry) -> None:
        if not self.entries:
            self.reader.input_ready(self)
        self.entries.append(entry)
        self.frames += entry.frames
        self.nbytes += entry.nbytes
        self.full = self.frames >= self.max_frames or self.nbytes >= self.max_bytes

    def _check_room(self) -> None:
        if self.frames < self.max_frames and self.nbytes < self.max_bytes:
            self.full = False
            self.writer.wake()
