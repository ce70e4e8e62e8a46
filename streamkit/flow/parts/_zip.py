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
            of their infos: the first suits files that start together, the second cameras.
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

    def _given_names(self) -> list[str]:
        return [name for pipeline in self._inputs for name in pipeline._given_names()]

    def _output_type(self) -> Any:
        return tuple.__class_getitem__(tuple(pipeline._output_type() for pipeline in self._inputs))

    def _build(self, graph: Graph) -> Node:
        last_nodes = [pipeline._build(graph) for pipeline in self._inputs]
        if self._by == "order":
            return ZipNode(graph, "Zip", last_nodes)
        return _TimedZipNode(graph, last_nodes, self._by, self._tolerance)


class ZipNode(Node):
    """Emits tuples with one piece from each input.

    Attributes:
        heads: For each input, the entry that has been taken from it and not used up yet.
    """

    def __init__(self, graph: Graph, name: str, last_nodes: Sequence[Node]) -> None:
        super().__init__(graph, name)
        self.heads: list[Entry | None] = [None] * len(last_nodes)
        for last in last_nodes:
            last.feed(self)

    async def work(self) -> None:
        while await self.fill():
            self.step()
            await self.wait_for_room()

    def release_items(self) -> None:
        for head in self.heads:
            if isinstance(head, Parcel):
                self.record_outcome(head, "discarded")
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
        """Take up to `rows` rows off one head. An item that is not a batch is taken whole."""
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
            self.record_outcome(piece, "consumed")

    def origins(self, pieces: list[Parcel]) -> tuple[Origin, ...]:
        """Return a tuple's origins: those of a piece that has callers, or else of the first."""
        return next((piece for piece in pieces if piece.callers()), pieces[0]).origins

    def wants(self, place: int, entry: Entry) -> bool:
        """Whether to keep `entry`. Tuples belong to the first input, so only its marks are kept."""
        return place == 0 or isinstance(entry, Parcel)

    def can_step(self) -> bool:
        return isinstance(self.heads[0], Mark) or None not in self.heads

    async def fill(self) -> bool:
        """Wait until the heads allow a step. Return False when an input has ended normally."""
        deadline = math.inf
        while True:
            for place, link in enumerate(self.inputs):
                while self.heads[place] is None and (entry := link.pop()) is not None:
                    self.heads[place] = entry if self.wants(place, entry) else None
                    del entry
            if self.can_step():
                return True
            empty = [c for c, head in zip(self.inputs, self.heads, strict=True) if head is None]
            if any(link.broken for link in empty):
                self.stop_now()
            if any(link.ended for link in empty):
                return False
            if any(link.broken for link in self.inputs):
                # Go on pairing what came before the failure, but do not let a silent input delay
                # the error for long.
                deadline = min(deadline, anyio.current_time() + GRACE)
                if anyio.current_time() >= deadline:
                    self.stop_now()
            await self.park("starved", empty, deadline)


class _TimedZipNode(ZipNode):
    def __init__(
        self, graph: Graph, last_nodes: Sequence[Node], field: str, tolerance: float
    ) -> None:
        super().__init__(graph, "Zip", last_nodes)
        self._field = field
        self._tolerance = tolerance + 1e-9  # The margin allows for rounding in the times.

    def step(self) -> None:
        if isinstance(self.heads[0], Mark):
            super().step()
            return
        times = [self._times(place) for place in self.places]
        rows = zip(*times, strict=False)
        if paired := len(list(takewhile(lambda row: max(row) - min(row) <= self._tolerance, rows))):
            self.emit([self.cut(place, paired) for place in self.places])
        else:  # Some input has only later frames left, so the earliest frame can have no partner.
            earliest = min(self.places, key=lambda place: times[place][0])
            self.record_outcome(self.cut(earliest, 1), "dropped")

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
