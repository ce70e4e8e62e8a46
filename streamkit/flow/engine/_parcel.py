"""What travels on a link: items with their origins, and marks."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

from streamkit._errors import ClosedError, NoResultError
from streamkit.device._loop import Signal
from streamkit.flow.engine._items import SCALARS, byte_size, infos_of, is_run, row_count, slice_rows
from streamkit.observe._ledger import Outcome

NO_ROW = -1
"""The fork number of a result that sums up earlier rows."""


class SourceState:
    """One source in a run: its identity, any error that ended it, and what `share` has left."""

    __slots__ = ("error", "name", "shared")

    def __init__(self, name: str) -> None:
        self.name = name
        self.error: BaseException | None = None
        self.shared: tuple[object, ...] = ()


class Caller:
    """A task in `Run.call` that is waiting for the result of one item.

    Attributes:
        copies: How many rows in the pipeline stem from the item. If this falls to zero before
            there is a result, none can come.
        stopped: The item was discarded because the run stopped.
    """

    def __init__(self) -> None:
        self.copies = 0
        self.done = self.stopped = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.signal = Signal()
        self._first_loss: tuple[Outcome, str] | None = None

    def finish(self, result: Any = None, error: BaseException | None = None) -> bool:
        """Answer the caller. Return False if it has been answered already, or has left."""
        if self.done:
            return False
        self.done, self.result, self.error = True, result, error
        self.signal.set()
        return True

    def release(self, outcome: Outcome, stage: str) -> None:
        """Note that one of the item's rows has had its `outcome` in `stage`."""
        self.copies -= 1
        if outcome != "consumed" and self._first_loss is None:
            self._first_loss = outcome, stage
        if self.copies == 0 and not self.done:
            outcome, stage = self._first_loss or (outcome, stage)
            if outcome == "discarded":
                self.stopped = True
                self.finish(error=ClosedError(f"the run stopped while {stage!r} held the item"))
            else:
                self.finish(error=NoResultError(f"{stage!r} {outcome} the item with no result"))


class Origin:
    """Where one row came from.

    Attributes:
        index: The row's position in its source.
        caller: Who waits for the row's result, if anybody does.
        fork_numbers: The number that each enclosing `Fork` gave the row, the innermost last.
    """

    __slots__ = ("caller", "fork_numbers", "index", "source")

    def __init__(
        self,
        source: SourceState,
        index: int,
        caller: Caller | None = None,
        fork_numbers: tuple[int, ...] = (),
    ) -> None:
        self.source = source
        self.index = index
        self.caller = caller
        self.fork_numbers = fork_numbers

    def with_fork_numbers(self, fork_numbers: tuple[int, ...]) -> "Origin":
        return Origin(self.source, self.index, self.caller, fork_numbers)

    def without_caller(self) -> "Origin":
        return Origin(self.source, self.index, None, self.fork_numbers)

    def of_no_row(self) -> "Origin":
        return Origin(self.source, -1, None, (NO_ROW,) * len(self.fork_numbers))


class Parcel:
    """An item, and the origins of the rows that it was made from.

    Attributes:
        batched: Row i of the item comes from origin i, and counts as a frame. If false, the item
            counts as one frame and cannot be cut, however many origins it has.
        frames: How many of the item's frames have no outcome yet.
        queued: When the parcel was pushed, on links that stamp arrivals.
        tries: How often the item has been retried.
    """

    __slots__ = ("batched", "frames", "item", "nbytes", "origins", "queued", "tries")

    def __init__(self, item: Any, origins: tuple[Origin, ...], batched: bool) -> None:
        self.item = item
        self.origins = origins
        self.batched = batched
        self.frames = len(origins) if batched else 1
        self.nbytes = 0 if type(item) in SCALARS else byte_size(item)
        self.queued = 0.0
        self.tries = 0

    @staticmethod
    def first(item: Any, source: SourceState, index: int, caller: Caller | None = None) -> "Parcel":
        """Wrap an item that a source has just made."""
        if type(item) not in SCALARS and (infos := infos_of(item)) is not None and len(infos):
            rows, repeat = range(index, index + len(infos)), itertools.repeat
            return Parcel(item, tuple(map(Origin, repeat(source), rows, repeat(caller))), True)
        return Parcel(item, (Origin(source, index, caller),), False)

    @staticmethod
    def gather(parcels: Sequence["Parcel"]) -> "Parcel":
        """Make one batch, a list, of the parcels' items."""
        items, origins, frames, nbytes, has_batches = [], list[Origin](), 0, 0, False
        for parcel in parcels:
            items.append(parcel.item)
            origins += parcel.origins
            frames, nbytes = frames + parcel.frames, nbytes + parcel.nbytes
            has_batches = has_batches or (len(parcel.origins) > 1 and not is_run(parcel.item))
        # In a batch of batches the frames are still counted, but rows no longer match origins.
        batch = Parcel(None, tuple(origins), not has_batches)
        batch.item, batch.frames, batch.nbytes = items, frames, nbytes
        return batch

    def derive(self, item: Any) -> "Parcel":
        """Wrap a result that was made from this parcel, and trace its rows to their origins."""
        origins = self.origins
        if type(item) in SCALARS:
            return Parcel(item, origins, False)
        if (infos := infos_of(item)) is None or not len(infos):
            return Parcel(item, origins, self.batched and row_count(item) == len(origins))
        if len(origins) == 1:
            origins *= len(infos)
        elif len(origins) != len(infos):
            # A row whose origin cannot be traced must not answer a caller, because it may be
            # another caller's.
            before = infos_of(self.item)
            known = {} if before is None else dict(zip(map(id, before), origins, strict=False))
            unknown = origins[-1].without_caller()
            origins = tuple(known.get(id(info), unknown) for info in infos)
        return Parcel(item, origins, True)

    def rows(self, start: int, stop: int) -> "Parcel":
        if start == 0 and stop >= len(self.origins):
            return self
        part = Parcel(slice_rows(self.item, start, stop), self.origins[start:stop], True)
        part.queued = self.queued
        return part

    def singles(self) -> list["Parcel"]:
        if type(self.item) is list and len(self.item) < len(self.origins):  # It gathered runs.
            cut = [[r[n : n + 1] for n in range(len(r))] if is_run(r) else [r] for r in self.item]
            return Parcel(list(itertools.chain(*cut)), self.origins, True).singles()
        return [self.rows(row, row + 1) for row in range(len(self.origins))]

    def callers(self) -> list[Caller]:
        return [origin.caller for origin in self.origins if origin.caller is not None]

    def describe(self) -> str:
        """Name the first frame, by its info if it has one, and say how many came with it."""
        first = self.item[0] if self.batched and type(self.item) is list else self.item
        infos = infos_of(first)
        info = infos[0] if infos is not None and len(infos) else getattr(first, "info", None)
        index, source = getattr(info, "index", None), getattr(info, "source", None)
        if isinstance(index, int) and isinstance(source, str):
            text = f"frame {index} of {source!r}"
        else:
            text = f"item {self.origins[0].index} of {self.origins[0].source.name!r}"
        more = len(self.origins) - 1
        return f"{text} and the {more} batched with it" if more else text


class Mark:
    """A control message that keeps its place among the items.

    An "end" says that the origin's source has no more items. A "probe" is sent by a `Fork` that
    cannot move: when it comes out of a branch, that branch holds no earlier item.
    """

    __slots__ = ("kind", "origin")
    frames = 1  # A mark counts towards a link's bound, but not in the statistics.
    nbytes = 0

    def __init__(self, kind: Literal["end", "probe"], origin: Origin) -> None:
        self.kind = kind
        self.origin = origin


Entry = Parcel | Mark
