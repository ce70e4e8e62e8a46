"""Pairs the frames of several inputs."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Literal, TypeVar, final, overload

import anyio

from streamkit._arguments import positive
from streamkit._errors import ArgumentError, InputError
from streamkit.flow._pipeline import Pipeline
from streamkit.flow._pipeline_base import check_inputs
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._items import infos_of
from streamkit.flow.engine._node import GRACE, Node
from streamkit.flow.engine._parcel import Entry, Mark, Origin, Parcel

T_co = TypeVar("T_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
By = Literal["order", "time", "arrived"]


@final
class Zip(Pipeline[T_co]):
    """Emits tuples with one frame from each input, and ends with the shortest.

    Batches are cut to equal length, and the rest is carried forward. What the longer inputs have
    already read is counted as discarded, and an error in that part is logged, not raised.

    Args:
        by: "order" pairs each input's n-th frame. "time" and "arrived" pair frames by that field
            of their infos: the first suits recordings that start together, the second cameras.
        tolerance: The most seconds between paired frames. A frame that has no such partner is
            counted as dropped. Half a frame period or more pairs nearly all.
    """

    @overload
    def __init__(
        self: "Zip[tuple[A, B]]",
        a: Pipeline[A],
        b: Pipeline[B],
        /,
        *,
        by: By = "order",
        tolerance: float = 0.02,
    ) -> None: ...
    @overload
    def __init__(
        self: "Zip[tuple[A, B, C]]",
        a: Pipeline[A],
        b: Pipeline[B],
        c: Pipeline[C],
        /,
        *,
        by: By = "order",
        tolerance: float = 0.02,
    ) -> None: ...
    @overload
    def __init__(
        self: "Zip[tuple[A, ...]]", *inputs: Pipeline[A], by: By = "order", tolerance: float = 0.02
    ) -> None: ...
    def __init__(self, *inputs: Pipeline[Any], by: By = "order", tolerance: float = 0.02) -> None:
        if not inputs:
            raise ArgumentError("Zip: needs at least one input")
        check_inputs("Zip", inputs)
        if by not in ("order", "time", "arrived"):
            raise ArgumentError(f"Zip: by must be 'order', 'time' or 'arrived', not {by!r}")
        self._inputs = inputs
        self._by = by
        self._tolerance = positive("Zip", "tolerance", tolerance, or_zero=True)

    def _gives(self) -> Any:
        return tuple.__class_getitem__(tuple(pipeline._gives() for pipeline in self._inputs))

    def _build(self, graph: Graph) -> Node:
        lasts = [pipeline._build(graph) for pipeline in self._inputs]
        if self._by == "order":
            return ZipNode(graph, "Zip", lasts)
        return _TimedZipNode(graph, lasts, self._by, self._tolerance)


class ZipNode(Node):
    """Attributes:
    heads: What has been taken from each input and not used yet.
    """

    def __init__(self, graph: Graph, name: str, lasts: Sequence[Node]) -> None:
        super().__init__(graph, name)
        self.heads: list[Entry | None] = [None] * len(lasts)
        for last in lasts:
            last.feed(self)

    async def work(self) -> None:
        while await self.fill():
            self.step()
            await self.room()

    def wrap_up(self) -> None:
        for head in self.heads:
            if isinstance(head, Parcel):
                self.settle(head, "discarded")
        self.heads.clear()

    def step(self) -> None:
        """Use at least one of the heads."""
        if isinstance(first := self.heads[0], Mark):
            self.outputs[0].push_mark(first)
            self.heads[0] = None
            return
        parcels = [head for head in self.heads if isinstance(head, Parcel)]
        whole = [len(parcel.origins) for parcel in parcels if not parcel.batched]
        self.emit([self.cut(n, min(whole or [p.frames for p in parcels])) for n in self.places])

    @property
    def places(self) -> range:
        return range(len(self.heads))

    def cut(self, place: int, rows: int) -> Parcel:
        """Take up to `rows` rows off a head. What is not a batch is taken whole."""
        head = self.heads[place]
        assert isinstance(head, Parcel)
        if not head.batched or rows >= head.frames:
            self.heads[place] = None
            return head
        taken, self.heads[place] = head.rows(0, rows), head.rows(rows, head.frames)
        return taken

    def emit(self, pieces: list[Parcel]) -> None:
        batched = all(piece.batched for piece in pieces)
        self.outputs[0].push(Parcel(tuple(p.item for p in pieces), self.origins(pieces), batched))
        for piece in pieces:
            self.settle(piece, "consumed")

    def origins(self, pieces: list[Parcel]) -> tuple[Origin, ...]:
        return next((piece for piece in pieces if piece.calls()), pieces[0]).origins

    def wants(self, place: int, entry: Entry) -> bool:
        """The tuples belong to the first input's sources, so only its marks go on."""
        return place == 0 or isinstance(entry, Parcel)

    def can_step(self) -> bool:
        return isinstance(self.heads[0], Mark) or None not in self.heads

    async def fill(self) -> bool:
        """Wait until there is enough for a step. Return False at a good end."""
        patience = math.inf
        while True:
            for place, channel in enumerate(self.inputs):
                while self.heads[place] is None and (entry := channel.pop()) is not None:
                    self.heads[place] = entry if self.wants(place, entry) else None
                    del entry
            if self.can_step():
                return True
            empty = [c for c, head in zip(self.inputs, self.heads, strict=True) if head is None]
            if any(channel.broken for channel in empty):
                self.stop_now()
            if any(channel.ended for channel in empty):
                return False
            if any(channel.broken for channel in self.inputs):
                # Pair what came before the failure, but let no silent input hold the error back.
                patience = min(patience, anyio.current_time() + GRACE)
                if anyio.current_time() >= patience:
                    self.stop_now()
            await self.park("starved", empty, patience)


class _TimedZipNode(ZipNode):
    def __init__(self, graph: Graph, lasts: Sequence[Node], field: str, tolerance: float) -> None:
        super().__init__(graph, "Zip", lasts)
        self._field = field
        self._tolerance = tolerance + 1e-9  # times are rounded

    def step(self) -> None:
        if isinstance(self.heads[0], Mark):
            super().step()
            return
        times = [self._times(place) for place in self.places]
        rows = zip(*times, strict=False)
        if paired := len(list(takewhile(lambda row: max(row) - min(row) <= self._tolerance, rows))):
            self.emit([self.cut(place, paired) for place in self.places])
        else:  # all that will come on some input is too late for the earliest frame
            earliest = min(self.places, key=lambda place: times[place][0])
            self.settle(self.cut(earliest, 1), "dropped")

    def _times(self, place: int) -> list[float]:
        head = self.heads[place]
        assert isinstance(head, Parcel)
        infos = infos_of(head.item) or [getattr(head.item, "info", None)]
        if len(infos) != head.frames or not all(hasattr(info, self._field) for info in infos):
            raise InputError(
                f"Zip: by={self._field!r} needs frames or batches with infos, "
                f"but input {place} gives {type(head.item).__name__}"
            )
        return [getattr(info, self._field) for info in infos]
