"""Gives every item to several branches."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, final, overload

from streamkit._errors import ArgumentError, JointError, StallError
from streamkit.flow._stage import Stage, StructuralStage, check_is_stage
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._items import read_only
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Mark, Origin, Parcel, SourceState
from streamkit.flow.parts._join import JoinNode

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
