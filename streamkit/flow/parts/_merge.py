"""Several inputs taken in turn."""

import itertools
import math
from typing import Any, TypeVar, Union, final

import anyio

from streamkit._arguments import whole
from streamkit.flow._pipeline import Pipeline
from streamkit.flow._pipeline_base import check_inputs
from streamkit.flow.engine._backlog import (
    backlog,
    is_at_rest,
    is_occupied,
    nodes_after,
    park_and_watch,
)
from streamkit.flow.engine._graph import Builder, Graph
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._merge_node import MergeNode
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._options import OnError, Options
from streamkit.flow.engine._pace import queueing_time
from streamkit.flow.engine._parcel import Parcel
from streamkit.flow.parts._buffer import BufferNode

T = TypeVar("T")
# This allows one item to be prepared, one to be in the model, and one to be finished off.
_MOST_AHEAD = 3
# An input that was slow or silent may make up for this many turns, ahead of the others.
_MOST_OWED = 2
# No timer is worth setting for fewer seconds.
_SHORTEST_WAIT = 0.001


@final
class Merge(Pipeline[T]):
    """Emits the items of all its inputs, taking turns among those that have one ready.

    Args:
        inputs: Sources, with or without stages after them. One that ends in a sink runs beside
            the others, and gives nothing. `Run.add_source` adds more.
        concurrency: Run only this many of `inputs` at a time, starting them in order as others
            end. That is the way to read many files.
        on_error: When an input fails, "raise" ends the run; "skip" logs it and ends only that
            input; a function is given a `Failure` as well.
        keep_open: Wait for more inputs when the last has ended, until `Run.drain`. This is the
            default only for a merge that starts with none.
        latest: For cameras. No input ever waits: each keeps only its newest item, and counts
            those that it replaces as dropped. The inputs get equal turns, and an item goes on just
            in time for the slowest of the later stages to start on it.

    With latest:
        Decode before the merge, and do not use it for files. Each input's drops are in a row of its
        own, such as "Latest [left]".

        - Once a model with a steady time has been timed, its frame has waited only for the stages
          before it, and at most a frame period at the merge. For that, the model stands idle for
          about 4% of its time.
        - Until then, or if its time varies, a result's frame is no older than four of the model's
          times and two frame periods. The last frame of a camera that ends or goes silent is the
          exception: nothing replaces it, so it waits for its turn.
        - Cameras with more frames than their share get equal shares, within 25%.
        - At most three stages in a row work at once. Calls under `concurrency` count as one, and so
          do branches side by side. A blocking `Buffer` or a `Tee`'s sink is outside this limit, so
          frames grow older there.
    """

    def __init__(
        self,
        *inputs: Pipeline[T],
        concurrency: int | None = None,
        on_error: OnError = "raise",
        keep_open: bool | None = None,
        latest: bool = False,
    ) -> None:
        check_inputs("Merge", inputs, sinks=True)
        self._inputs = inputs
        self._node_type = LatestMergeNode if latest else MergeNode
        self._at_once = len(inputs)
        if concurrency is not None:
            self._at_once = whole("Merge", "concurrency", concurrency)
        self._stage_options = Options().changed("Merge", on_error=on_error)
        self._keep_open = not inputs if keep_open is None else keep_open

    def _given_names(self) -> list[str]:
        return [name for pipeline in self._inputs for name in pipeline._given_names()]

    def _output_type(self) -> Any:
        types = tuple({p._output_type(): None for p in self._inputs if not p._is_sink()})
        return Union[types] if types else Any  # noqa: UP007

    def _build(self, graph: Graph) -> Node:
        builders = [pipeline._build_for_merge for pipeline in self._inputs]
        built = [self._node_type.build_input(graph, each) for each in builders[: self._at_once]]
        unstarted = iter(builders[self._at_once :])
        merge = self._node_type(
            graph, self._stage_options, self._keep_open, self._output_type(), unstarted
        )
        for last, nodes in built:
            merge.connect(last, nodes, in_rotation=True)
        return merge


class LatestMergeNode(MergeNode):
    """Takes the newest item of the input with the fewest turns, when the backlog is short.

    Every link and stage between a camera and a slow model could hold a frame, and each would add
    the model's time to the age of the results. So frames wait here, where a newer one can replace
    them, until they would meet no queue on their way. At most `_MOST_AHEAD` are under way.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # For each input: how many turns it has had, and when it had the last.
        self._rank: dict[Link, tuple[int, int]] = {}
        self._dropped: dict[Link, int] = {}  # as of each input's last turn
        self._losing: set[Link] = set()  # the inputs that have had items replaced of late
        self._most_turns = 0
        self._clock = itertools.count()

    def add_input(self, link: Link) -> None:
        super().add_input(link)
        self._rank[link], self._dropped[link] = (self._most_turns, next(self._clock)), 0

    def break_cycles(self) -> None:
        super().break_cycles()
        self._rank, self._dropped, self._losing = {}, {}, set()

    @staticmethod
    def build_input(graph: Graph, builder: Builder) -> tuple[Node, list[Node]]:
        last, nodes = graph.build(builder)
        name = next((node.source_name for node in nodes if node.source is not None), last.name)
        newest = BufferNode(graph, f"Latest [{name}]", 1, math.inf, "drop_oldest")
        last.feed(newest)
        return newest, [*nodes, newest]

    async def work(self) -> None:
        self.graph.watches_waits = True
        output = self.outputs[0]
        output.shrink_for_live_source()
        while self.inputs or self.expects_more():
            await self.wait_for_room()
            if not self._ready:
                await self.park("starved", () if self.expects_more() else self.inputs)
            elif (wait := self._time_to_wait()) > _SHORTEST_WAIT:
                due = anyio.current_time() + wait
                await park_and_watch(self, "blocked", lambda n: n.position > self.position, due)
            else:
                # The link has room for one item, or for one batch of the next stage.
                while not (output.full or self.stopping) and (link := self._next_input()):
                    await self._take_from(link)

    def _time_to_wait(self) -> float:
        """Return the seconds until the next item is due, or infinity if a later stage must move."""
        later = nodes_after(self.outputs)
        # The app is not waited for if it may have no loop over the results.
        app_counts = not self.graph.app_awaits_end
        occupied = {
            node
            for node in later
            if is_occupied(node) and (not node.is_consumer or (app_counts and node.ledger.entered))
        }
        link, ahead = self._next_input(), backlog(self)
        wait = queueing_time(self, None if link is None else link.upstream.source_name, occupied)
        # If nothing is moving, any items ahead are waiting for more to come, as in a `Fork` whose
        # branches batch differently.
        if not ahead or all(map(is_at_rest, later)):
            if not occupied:
                self._losing.clear()  # Waiting for an input now would leave the model idle.
                return wait if any(node.wakes_at < math.inf for node in later) else 0.0
        elif ahead >= _MOST_AHEAD:
            return math.inf
        return math.inf if link is None else wait

    def _next_input(self) -> Link | None:
        """Return the ready input with the fewest turns, unless one that loses items has fewer.

        Otherwise the spare places in a batch would always go to the camera that ticks first.
        """
        if (link := min(self._ready, key=self._rank.__getitem__, default=None)) is None:
            return None
        fewest, _ = min(map(self._rank.__getitem__, self._losing), default=self._rank[link])
        return link if self._rank[link][0] < fewest + _MOST_OWED else None

    def _count_turn(self, link: Link) -> None:
        turns = max(self._rank[link][0], self._most_turns - _MOST_OWED) + 1
        self._rank[link] = turns, next(self._clock)
        self._most_turns = max(self._most_turns, turns)
        if (dropped := link.upstream.ledger.outcomes["dropped"]) > self._dropped[link]:
            self._dropped[link] = dropped
            self._losing.add(link)

    async def _take_from(self, link: Link) -> None:
        if self.is_held_back(link):
            self._ready.remove(link)
            return
        entry = link.pop()
        if not (link.entries or link.ended):
            self._ready.remove(link)
        if isinstance(entry, Parcel):
            self.outputs[0].push(entry)
            self.record_outcome(entry, "consumed")
            self._count_turn(link)
        elif entry is not None:
            self.mark_arrived(link, entry)
        elif link.ended:
            await self.input_ended(link)
            self._remove_input(link)
            del self._rank[link], self._dropped[link]
            self._losing.discard(link)
