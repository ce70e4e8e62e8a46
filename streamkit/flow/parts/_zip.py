"""Pairs the frames of several inputs."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar, final, overload

import anyio

from streamkit._errors import ArgumentError
from streamkit.flow._pipeline import Pipeline, check_inputs
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import GRACE, Node
from streamkit.flow.engine._parcel import Entry, Mark, Origin, Parcel

T_co = TypeVar("T_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")


@final
class Zip(Pipeline[T_co]):
    """Emits tuples with one frame from each input, and ends with the shortest.

    Batches are cut to equal length, and the rest is carried forward. What the longer inputs have
    already read is counted as discarded, and an error in that part is logged, not raised.
    """

    @overload
    def __init__(self: "Zip[tuple[A, B]]", a: Pipeline[A], b: Pipeline[B], /) -> None: ...
    @overload
    def __init__(
        self: "Zip[tuple[A, B, C]]", a: Pipeline[A], b: Pipeline[B], c: Pipeline[C], /
    ) -> None: ...
    @overload
    def __init__(self: "Zip[tuple[A, ...]]", *inputs: Pipeline[A]) -> None: ...
    def __init__(self, *inputs: Pipeline[Any]) -> None:
        if not inputs:
            raise ArgumentError("Zip: needs at least one input")
        check_inputs("Zip", inputs)
        self._inputs = inputs

    def _gives(self) -> Any:
        return tuple.__class_getitem__(tuple(pipeline._gives() for pipeline in self._inputs))

    def _build(self, graph: Graph) -> Node:
        lasts = [pipeline._build(graph) for pipeline in self._inputs]
        return ZipNode(graph, "Zip", lasts)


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
