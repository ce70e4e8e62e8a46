"""Gives every item to several branches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, final, overload

from streamkit._errors import ArgumentError, JointError, StallError, UsageError
from streamkit.flow._stage import Stage, StructuralStage, check_is_stage
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._items import read_only
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import NO_ROW, Entry, Mark, Origin, Parcel, SourceState
from streamkit.flow.parts._zip import ZipNode

In = TypeVar("In")
Out = TypeVar("Out")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

# These are the limits to which a fork's link may grow, to let one branch run ahead of another.
_MOST_FRAMES = 4096
_MOST_BYTES = 512_000_000


@final
class Fork(StructuralStage[In, Out]):
    """Gives every item, read-only, to each branch.

    If the branches end in sinks, so does the fork. Otherwise it emits tuples of the results that
    were made from the same frame; a frame that any branch leaves out is filtered from all. Such
    branches may batch differently, but must keep the order and give at most one result a frame.
    `Buffer(1)` is a branch that changes nothing.

    Branches must not change other objects either. The fork lets one run ahead by up to 4,096 frames
    or 512 MB, and only when nothing else can move; past that it is a `StallError`. A branch that
    cannot be paired is a `UsageError`. A `Route` reorders, and so does a `PerSource` with several
    sources.
    """

    @overload
    def __init__(self: "Fork[In, tuple[A, B]]", a: Stage[In, A], b: Stage[In, B], /) -> None: ...
    @overload
    def __init__(
        self: "Fork[In, tuple[A, B, C]]", a: Stage[In, A], b: Stage[In, B], c: Stage[In, C], /
    ) -> None: ...
    @overload
    def __init__(self: "Fork[In, tuple[A, ...]]", *branches: Stage[In, A]) -> None: ...
    def __init__(self, *branches: Stage[Any, Any]) -> None:
        self._branches = checked_branches("Fork", branches)

    def _is_sink(self) -> bool:
        return self._branches[0]._is_sink()

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        return tuple.__class_getitem__(
            tuple(b._output_type(upstream_name, given) for b in self._branches)
        )

    def _attach(self, graph: Graph, before: Node) -> Node:
        fork = _ForkNode(graph, self.name, joined=not self._is_sink())
        before.feed(fork)
        last_nodes = [branch._attach(graph, fork) for branch in self._branches]
        if not fork.joined:
            return fork
        graph.deadlock_check = _resolve_deadlock
        return JoinNode(graph, fork, last_nodes, [branch.name for branch in self._branches])


def checked_branches(owner: str, branches: Sequence[Stage[Any, Any]]) -> list[Stage[Any, Any]]:
    if not branches:
        raise ArgumentError(f"{owner}: needs at least one branch")
    for branch in branches:
        check_is_stage(owner, False, branch)
    if any(branch._is_sink() for branch in branches):
        branches = [branch._as_sink() for branch in branches]
    sinks = [branch.name for branch in branches if branch._is_sink()]
    if 0 < len(sinks) < len(branches):
        raise JointError(f"{owner}: every branch must end in a sink, or none, but only {sinks} do")
    return list(branches)


class _ForkNode(Node):
    """Numbers the rows as they pass, so that the join can tell which belong together."""

    def __init__(self, graph: Graph, name: str, joined: bool) -> None:
        super().__init__(graph, name)
        self.joined = joined
        self._last_number = 0
        self._last_probe = 0

    async def work(self) -> None:
        while (entry := await self.next_entry()) is not None:
            if isinstance(entry, Mark):
                await self.pass_mark(type(entry)(entry.kind, self._numbered(entry.origin)))
                continue
            try:
                self._share(entry)
            finally:
                self.record_outcome(entry, "consumed")
            del entry
            if self.graph.has_callers and not self.inputs[0].entries:
                # Otherwise a caller whose item a branch left out would wait until the next item
                # came.
                self.probe()
            await self.wait_for_room()

    def probe(self) -> bool:
        """Send a probe through the branches, unless no row has passed since the last one.

        Return whether a probe was sent.
        """
        if not self.joined or self._last_probe == self._last_number:
            return False
        origin = Origin(SourceState(self.name), -1)
        mark = Mark("probe", self._numbered(origin))
        self._last_probe = self._last_number
        for link in self.outputs:
            link.push_mark(mark)
        return True

    def _share(self, parcel: Parcel) -> None:
        origins = tuple(map(self._numbered, parcel.origins))
        for link in self.outputs:
            if not link.closed:
                link.push(Parcel(read_only(parcel.item), origins, parcel.batched))

    def _numbered(self, origin: Origin) -> Origin:
        if not self.joined:
            return origin
        self._last_number += 1
        return origin.with_fork_numbers((*origin.fork_numbers, self._last_number))


def _resolve_deadlock(waiter: Node) -> None:
    """If `waiter` waits only for nodes that wait for each other, get them moving or fail the run.

    Every such cycle passes through a fork with a full link. Either another branch left frames out,
    which a probe reveals to the join, or that branch needs more input, and the link has to grow.
    """
    if (cycle := _deadlocked_with(waiter)) is None:
        return
    full = [
        (node, link)
        for node in cycle
        if isinstance(node, _ForkNode)
        for link in node.waiting_on
        if link.upstream is node
    ]
    for fork, _ in full:
        if fork.probe() and not all(node.waiting_on for node in cycle):
            return
    growable = [c for _, c in full if c.frames < _MOST_FRAMES and c.nbytes < _MOST_BYTES]
    if growable:
        _grow(min(growable, key=lambda link: link.frames))
    elif full:
        fork, link = full[0]
        waiting = [node.name for node in cycle if node.waiting_on[0].downstream is node]
        frames = sum(entry.frames for entry in link.entries if isinstance(entry, Parcel))
        fork.fail(
            StallError(
                f"{fork.name!r} cannot move: {frames} frames wait for "
                f"{link.downstream.name!r}, while {waiting} wait for more input. Give the branches "
                "closer batch sizes, or a batch timeout, or put a Buffer in the one that is ahead"
            )
        )


def _deadlocked_with(waiter: Node) -> list[Node] | None:
    """Return `waiter` and all that it waits for, or None if one of them can still move.

    The search goes depth first, so a merge of many inputs costs only the path to one source.
    """
    found: dict[Node, None] = {}
    pending: list[Iterator[Node]] = [iter([waiter])]
    while pending:
        if (node := next(pending[-1], None)) is None:
            pending.pop()
        elif not node.waiting_on:
            return None
        elif node not in found:
            found[node] = None
            pending.append(_waited_for_by(node))
    return list(found)


def _waited_for_by(node: Node) -> Iterator[Node]:
    return (c.downstream if c.upstream is node else c.upstream for c in node.waiting_on)


def _grow(link: Link) -> None:
    link.resize(
        max(link.max_frames, min(2 * link.frames, _MOST_FRAMES)),
        max(link.max_bytes, min(2 * link.nbytes, _MOST_BYTES)),
    )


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
        if NO_ROW in numbers:
            raise UsageError(
                f"{self._fork.name!r} cannot pair the results of {self._branches[place]!r} by "
                "frame, since each sums up many; end every branch in a sink, or in a Reduce"
            )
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
