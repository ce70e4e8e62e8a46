"""Pairs the results that a fork's branches made from the same frame."""

import itertools
import math
from collections.abc import Sequence

from streamkit._errors import UsageError
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Entry, Mark, Origin, Parcel
from streamkit.flow.parts._zip import ZipNode


def _turns(entry: Entry) -> list[float]:
    """Return each row's place in the fork's order.

    A mark comes just after what was emitted on its account. What a branch emits at the end of
    its input has no number, and comes last.
    """
    if isinstance(entry, Mark):
        return [entry.origin.turns[-1] + 0.5]
    return [origin.turns[-1] if origin.turns else math.inf for origin in entry.origins]


def _outside(origin: Origin) -> Origin:
    return origin.with_turns(origin.turns[:-1])


class JoinNode(ZipNode):
    def __init__(
        self, graph: Graph, fork: Node, lasts: Sequence[Node], branches: Sequence[str]
    ) -> None:
        super().__init__(graph, f"{fork.name} join", lasts)
        self._fork = fork
        self._branches = branches
        self._latest = [0.0] * len(lasts)

    async def work(self) -> None:
        await super().work()
        # One branch has ended. If the input has too, the others finish what they were given.
        if self._fork.finished:
            await self._filter_the_rest()

    def wants(self, place: int, entry: Entry) -> bool:
        self.heads[place] = entry  # so that it is accounted for if the check fails
        turns = [self._latest[place], *_turns(entry)]
        if any(after <= before < math.inf for before, after in itertools.pairwise(turns)):
            raise UsageError(
                f"{self._fork.name!r} cannot pair the results of {self._branches[place]!r}: that "
                "branch changed the order, or gave several results for one frame"
            )
        self._latest[place] = turns[-1]
        return True

    def can_step(self) -> bool:
        return None not in self.heads

    def origins(self, pieces: list[Parcel]) -> tuple[Origin, ...]:
        return tuple(map(_outside, super().origins(pieces)))

    def step(self) -> None:
        heads = [head for head in self.heads if head is not None]
        turns = [_turns(head) for head in heads]
        newest = max(each[0] for each in turns)
        if any(each[0] < newest for each in turns):
            for place, (head, each) in enumerate(zip(heads, turns, strict=True)):
                self._drop_unmatched(place, head, each, newest)
        elif isinstance(mark := heads[0], Mark):
            self.heads = [None for _ in heads]
            if mark.kind == "end" or mark.origin.source.name != self._fork.name:
                self.outputs[0].push_mark(Mark(mark.kind, _outside(mark.origin)))
        else:
            alike = itertools.takewhile(lambda row: len(set(row)) == 1, zip(*turns, strict=False))
            rows = len(list(alike))
            for place, head in enumerate(heads):
                if isinstance(head, Parcel) and not head.batched and len(head.origins) > rows:
                    raise self._cannot_cut(place, head)
            self.emit([self.cut(place, rows) for place in self.places])

    def _drop_unmatched(self, place: int, head: Entry, turns: list[float], newest: float) -> None:
        if not (rows := sum(turn < newest for turn in turns)):
            return
        if isinstance(head, Mark):
            self.heads[place] = None
        elif head.batched or rows == len(turns):
            self.settle(self.cut(place, rows), "filtered")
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
        for place, channel in enumerate(self.inputs):
            while (entry := self.heads[place] or channel.pop()) is not None or not channel.ended:
                self.heads[place] = None
                if isinstance(entry, Parcel):
                    self.settle(entry, "filtered")
                elif entry is None:
                    await self.park("starved", (channel,))
            if channel.broken:
                self.stop_now()
