"""Shapes a stage's input: gathered into batches, cut apart, or put back for another try."""

import itertools
import math
from collections import deque
from typing import Literal

import anyio

from streamkit.flow.engine._channel import Channel
from streamkit.flow.engine._items import infos_of
from streamkit.flow.engine._parcel import Entry, Mark, Parcel


class Intake:
    """Attributes:
    ready: Entries to hand out before anything new.
    deadline: When the batch that is being gathered falls due.
    cut: Cut batches so that each piece has one "source", or one "frame".
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.ready: deque[Entry] = deque()
        self.deadline = math.inf
        self.cut: Literal["source", "frame"] | None = None
        self.batch_size = 0
        self._timeout = math.inf
        self._gathered: list[Parcel] = []
        self._following: Mark | None = None

    @property
    def exhausted(self) -> bool:
        return self.channel.exhausted and not self.ready and not self._gathered

    def gather(self, size: int, timeout: float | None) -> None:
        self.batch_size = size
        self.channel.feed_batches(size)
        if timeout is not None:
            self._timeout = timeout
            self.channel.stamped = True
            for entry in self.channel.entries:
                if isinstance(entry, Parcel):
                    entry.queued = anyio.current_time()

    def poll(self) -> Entry | None:
        if self.ready:
            return self.ready.popleft()
        if self.batch_size:
            return self._poll_batch()
        entry = self.channel.pop()
        if self.cut is not None and isinstance(entry, Parcel) and entry.batched:
            self.ready.extend(self._pieces(entry))
            return self.ready.popleft()
        return entry

    def discard(self) -> None:
        for entry in (*self.ready, *self._gathered):
            if isinstance(entry, Parcel):
                self.channel.reader.settle(entry, "discarded")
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
        while len(gathered) < self.batch_size:
            entry = self.channel.pop()
            if entry is None:
                timed_out = self.deadline < math.inf and anyio.current_time() >= self.deadline
                if gathered and (self.channel.ended or timed_out):
                    break
                return None
            if isinstance(entry, Mark):
                if not gathered:
                    return entry
                self._following = entry
                if entry.kind == "end":  # a source's last frames do not wait for other sources
                    break
                continue
            self._following = None  # a later item says more than a probe
            if not gathered:
                self.deadline = entry.queued + self._timeout
            gathered.append(entry)
        return self._release()

    def _release(self) -> Parcel:
        gathered, self._gathered, self.deadline = self._gathered, [], math.inf
        if self._following is not None:
            self.ready.append(self._following)
            self._following = None
        batch = Parcel.gather(gathered)
        if any(len(parcel.origins) > 1 for parcel in gathered):
            # Batches of batches: the account stays in frames, but rows no longer match origins.
            origins = tuple(origin for parcel in gathered for origin in parcel.origins)
            batch = Parcel(batch.item, origins, False)
            batch.frames = sum(parcel.frames for parcel in gathered)
        return batch
