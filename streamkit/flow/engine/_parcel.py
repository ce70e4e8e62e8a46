"""What travels on a channel: items with their origins, and marks."""

from collections.abc import Sequence
from typing import Any, Literal

from streamkit._errors import ClosedError, NoResultError
from streamkit.device._loop import Signal
from streamkit.flow.engine._items import SCALARS, byte_size, infos_of, row_count, slice_rows
from streamkit.observe._ledger import Outcome


class SourceState:
    __slots__ = ("error", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.error: BaseException | None = None


class Call:
    """A caller waiting for the result of one item.

    `copies` counts the rows in the pipeline that stem from the item. When it falls to zero
    without a result, none can come.
    """

    def __init__(self) -> None:
        self.copies = 0
        self.done = self.stopped = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.signal = Signal()
        self._fate: tuple[Outcome, str] | None = None

    def finish(self, result: Any = None, error: BaseException | None = None) -> bool:
        if self.done:
            return False
        self.done, self.result, self.error = True, result, error
        self.signal.set()
        return True

    def release(self, outcome: Outcome, stage: str) -> None:
        self.copies -= 1
        if outcome != "consumed" and self._fate is None:
            self._fate = outcome, stage
        if self.copies == 0 and not self.done:
            outcome, stage = self._fate or (outcome, stage)
            if outcome == "discarded":
                self.stopped = True
                self.finish(error=ClosedError(f"the run stopped while {stage!r} held the item"))
            else:
                self.finish(error=NoResultError(f"{stage!r} {outcome} the item with no result"))


class Origin:
    """Where one row came from. `turns` has its number in each enclosing `Fork`, innermost last."""

    __slots__ = ("call", "index", "source", "turns")

    def __init__(
        self, source: SourceState, index: int, call: Call | None = None, turns: tuple[int, ...] = ()
    ) -> None:
        self.source = source
        self.index = index
        self.call = call
        self.turns = turns

    def with_turns(self, turns: tuple[int, ...]) -> "Origin":
        return Origin(self.source, self.index, self.call, turns)

    def without_call(self) -> "Origin":
        return Origin(self.source, self.index, None, self.turns)


class Parcel:
    """An item and the origins of what it was made from.

    If `batched`, row i of the item comes from origin i and counts as a frame. Otherwise the item
    is a whole that counts as one frame, however many origins it has.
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
    def first(item: Any, source: SourceState, index: int, call: Call | None = None) -> "Parcel":
        if type(item) not in SCALARS and (infos := infos_of(item)) is not None and len(infos):
            rows = range(index, index + len(infos))
            return Parcel(item, tuple(Origin(source, row, call) for row in rows), True)
        return Parcel(item, (Origin(source, index, call),), False)

    @staticmethod
    def gather(parcels: Sequence["Parcel"]) -> "Parcel":
        """Make one batch, a list, of single items."""
        batch = Parcel(None, tuple([p.origins[0] for p in parcels]), True)
        batch.item, batch.nbytes = [p.item for p in parcels], sum([p.nbytes for p in parcels])
        return batch

    def derive(self, item: Any) -> "Parcel":
        """Wrap a result that was made from this parcel."""
        origins = self.origins
        if type(item) in SCALARS:
            return Parcel(item, origins, False)
        if (infos := infos_of(item)) is None or not len(infos):
            return Parcel(item, origins, self.batched and row_count(item) == len(origins))
        if len(origins) == 1:
            origins *= len(infos)
        elif len(origins) != len(infos):
            # A row that cannot be traced must not answer a call: it may be another caller's.
            before = infos_of(self.item)
            known = {} if before is None else dict(zip(map(id, before), origins, strict=False))
            unknown = origins[-1].without_call()
            origins = tuple(known.get(id(info), unknown) for info in infos)
        return Parcel(item, origins, True)

    def rows(self, start: int, stop: int) -> "Parcel":
        if start == 0 and stop >= len(self.origins):
            return self
        return Parcel(slice_rows(self.item, start, stop), self.origins[start:stop], True)

    def singles(self) -> list["Parcel"]:
        return [self.rows(row, row + 1) for row in range(len(self.origins))]

    def calls(self) -> list[Call]:
        return [origin.call for origin in self.origins if origin.call is not None]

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
    """News that keeps its place among the items.

    An "end" says that the origin's source has no more items. A "probe" is sent by a `Fork` that
    has come to a halt: a branch that lets it through holds no earlier item.
    """

    __slots__ = ("kind", "origin")
    frames = 1  # towards a channel's bound only
    nbytes = 0

    def __init__(self, kind: Literal["end", "probe"], origin: Origin) -> None:
        self.kind = kind
        self.origin = origin


Entry = Parcel | Mark
