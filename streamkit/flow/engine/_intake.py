"""Prepares a stage's input: gathers items into batches, cuts batches, and holds items to retry."""

import itertools
import math
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from streamkit.flow.engine._items import infos_of, is_run
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._parcel import Entry, Mark, Parcel

Prepare = Callable[[list[Any]], Awaitable[list[Any]]]


class Intake:
    """Stands between a stage and its input link.

    Attributes:
        ready: Entries to hand out before taking any more from the link.
        deadline: When the batch that is being gathered goes out, even if it is short.
        cut: Cut batches so that each piece has one "source", or one "frame".
        batch_size: How many items to gather into each batch, or zero not to gather.
        offer: What the stage has offered to those before it. See `StageContext.offer`.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self._loop_time = link.downstream.graph.loop_time
        self.ready: deque[Entry] = deque()
        self.deadline = math.inf
        self.cut: Literal["source", "frame"] | None = None
        self.batch_size = 0
        self.offer: object = None
        self.offer_moves = True
        self._timeout = math.inf
        self._key: Callable[[Any], object] | None = None
        self._prepare: Prepare | None = None
        self._prepared = 0
        self._gathered: list[Parcel] = []
        self._count = 0  # of the items in those
        self._mark_after_batch: Mark | None = None

    @property
    def exhausted(self) -> bool:
        return self.link.exhausted and not self.ready and not self._gathered

    @property
    def has_unprepared(self) -> bool:
        return self._prepare is not None and self._prepared < len(self._gathered)

    def gather(
        self,
        size: int,
        timeout: float | None,
        key: Callable[[Any], object] | None = None,
        prepare: Prepare | None = None,
    ) -> None:
        """See `StageContext.map_batches`."""
        self.batch_size, self._key, self._prepare = size, key, prepare
        self.link.set_batch_size(size)
        if timeout is not None:
            self._timeout = timeout
            self.link.stamps_arrivals = True
            for entry in self.link.entries:
                if isinstance(entry, Parcel):
                    entry.queued = self._loop_time()

    def poll(self) -> Entry | None:
        """Return the next entry, or None if there is none yet."""
        if self.ready:
            return self.ready.popleft()
        if self.batch_size:
            return self._poll_batch()
        # Only a stage that has made an offer knows what to do with a whole run.
        entry = self.link.pop(1 if self.offer is None else sys.maxsize)
        if self.cut is not None and isinstance(entry, Parcel) and entry.batched:
            self.ready.extend(self._pieces(entry))
            return self.ready.popleft()
        return entry

    async def prepare_gathered(self) -> None:
        """Replace the items that have joined the batch since the last call."""
        assert self._prepare is not None
        parcels, self._prepared = self._gathered[self._prepared :], len(self._gathered)
        items = await self._prepare([parcel.item for parcel in parcels])
        for parcel, item in zip(parcels, items, strict=True):
            parcel.item = item

    def discard(self) -> None:
        """Count what is held as discarded, and let go of what refers to the stage's state."""
        self.offer = self._key = self._prepare = None
        for entry in (*self.ready, *self._gathered):
            if isinstance(entry, Parcel):
                self.link.downstream.record_outcome(entry, "discarded")
        self.ready.clear()
        self._gathered.clear()

    def _pieces(self, parcel: Parcel) -> list[Parcel]:
        if self.cut == "frame" and infos_of(parcel.item) is not None:
            return parcel.singles()
        lengths = (len(list(run)) for _, run in itertools.groupby(o.source for o in parcel.origins))
        edges = itertools.accumulate(lengths, initial=0)
        return [parcel.rows(start, stop) for start, stop in itertools.pairwise(edges)]

    def _poll_batch(self) -> Entry | None:
        gathered = self._gathered
        while self._count < self.batch_size:
            entry = self.link.pop(self.batch_size - self._count)
            if entry is None:
                timed_out = self.deadline < math.inf and self._loop_time() >= self.deadline
                if gathered and (self.link.ended or timed_out):
                    break
                return None
            if isinstance(entry, Mark):
                if not gathered:
                    return entry
                self._mark_after_batch = entry
                if entry.kind == "end":
                    # A source's last frames do not wait for other sources to fill the batch.
                    break
                continue
            # A probe can be dropped, because the item after it tells the join as much.
            self._mark_after_batch = None
            count = entry.frames if entry.frames > 1 and is_run(entry.item) else 1
            if gathered and (key := self._key) and key(entry.item) != key(gathered[0].item):
                batch = self._release()
                self._gathered, self._count = [entry], count
                self.deadline = entry.queued + self._timeout
                return batch
            if not gathered:
                self.deadline = entry.queued + self._timeout
            gathered.append(entry)
            self._count += count
        return self._release()

    def _release(self) -> Parcel:
        gathered, self._gathered, self.deadline = self._gathered, [], math.inf
        self._prepared = self._count = 0
        if self._mark_after_batch is not None:
            self.ready.append(self._mark_after_batch)
            self._mark_after_batch = None
        return Parcel.gather(gathered)
