"""Pairs the results that a fork's branches made from the same frame."""

import itertools
import math
from collections.abc import Sequence

from streamkit._errors import UsageError
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Entry, Mark, Origin, Parcel
from streamkit.flow.parts._zip import ZipNode


def _fork_numbers(entry: Entry) -> list[float]:
    """Return the number that the fork gave to each row of `entry`.

    A mark sorts just after any results that it caused, such as a `Reduce`'s. What a branch emits
    at the end of its input has no number, and sorts last.
    """
    if isinstance(entry, Mark):
        return [entry.origin.fork_numbers[-1] + 0.5]
    return [
        origin.fork_numbers[-1] if origin.fork_numbers else math.inf for origin in entry.origins
    ]


def _outside_fork(origin: Origin) -> Origin:
    """Return `origin` without the number from the fork that ends here."""
    return origin.with_fork_numbers(origin.fork_numbers[:-1])


class JoinNode(ZipNode):
    """The end of a `Fork`: zips the branches by row number, and filters rows that one lacks."""

    def __init__(
        self, graph: Graph, fork: Node, last_nodes: Sequence[Node], branches: Sequence[str]
    ) -> None:
        super().__init__(graph, f"{fork.name} join", last_nodes)
        self._fork = fork
        self._branches = branches
        self._latest = [0.0] * len(last_nodes)

    async def work(self) -> None:
        await super().work()
        # One branch has ended. If the input has too, the others finish what they were given.
        if self._fork.finished:
            await self._filter_the_rest()

    def wants(self, place: int, entry: Entry) -> bool:
        # Keep the entry as the head first, so that its frames are counted even if the check fails.
        self.heads[place] = entry
        numbers = [self._latest[place], *_fork_numbers(entry)]
        if any(after <= before < math.inf for before, after in itertools.pairwise(numbers)):
            raise UsageError(
                f"{self._fork.name!r} cannot pair the results of {self._branches[place]!r}: that "
                "branch changed the order, or gave several results for one frame"
            )
        self._latest[place] = numbers[-1]
        return True

    def can_step(self) -> bool:
        return None not in self.heads

    def origins(self, pieces: list[Parcel]) -> tuple[Origin, ...]:
        return tuple(map(_outside_fork, super().origins(pieces)))

    def step(self) -> None:
        heads = [head for head in self.heads if head is not None]
        numbers = [_fork_numbers(head) for head in heads]
        newest = max(each[0] for each in numbers)
        if any(each[0] < newest for each in numbers):
            for place, (head, each) in enumerate(zip(heads, numbers, strict=True)):
                self._drop_unmatched(place, head, each, newest)
        elif isinstance(mark := heads[0], Mark):
            self.heads = [None for _ in heads]
            if mark.kind == "end" or mark.origin.source.name != self._fork.name:
                self.outputs[0].push_mark(type(mark)(mark.kind, _outside_fork(mark.origin)))
        else:
            alike = itertools.takewhile(lambda row: len(set(row)) == 1, zip(*numbers, strict=False))
            rows = len(list(alike))
            for place, head in enumerate(heads):
                if isinstance(head, Parcel) and not head.batched and len(head.origins) > rows:
                    raise self._cannot_cut(place, head)
            self.emit([self.cut(place, rows) for place in self.places])

    def _drop_unmatched(self, place: int, head: Entry, numbers: list[float], newest: float) -> None:
        """Filter the rows of `head` from before `newest`, which another branch has left out."""
        if not (rows := sum(number < newest for number in numbers)):
            return
        if isinstance(head, Mark):
            self.heads[place] = None
        elif head.batched or rows == len(numbers):
            self.record_outcome(self.cut(place, rows), "filtered")
        else:
            raise self._cannot_cut(place, head)

    def _cannot_cut(self, place: int, head: Parcel) -> UsageError:
        others = [name for n, name in enumerate(self._branches) if n != place]
        return UsageError(
            f"{self._fork.name!r} cannot pair one result that {self._branches[place]!r} made from "
            f"{len(head.origins)} frames with the results of {others}, which are batched "
            "differently; batch before the fork, or return one row for each frame"
        )

    async def _filter_the_rest(self) -> None:
        for place, link in enumerate(self.inputs):
            while (entry := self.heads[place] or link.pop()) is not None or not link.ended:
                self.heads[place] = None
                if isinstance(entry, Parcel):
                    self.record_outcome(entry, "filtered")
                elif entry is None:
                    await self.park("starved", (link,))
            if link.broken:
                self.stop_now()
