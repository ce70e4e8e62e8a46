"""The node of `Merge(latest=True)`, which keeps frames fresh and gives cameras equal turns.

Every link and stage between a camera and a slow model could hold a frame, and each would add the
model's time to the age of the results. So frames wait at the merge, where a newer one can replace
them, until the stages after it have nearly run out of work.
"""

import itertools
import math

from streamkit.flow.engine._backlog import backlog, is_at_rest, nodes_after, park_and_watch
from streamkit.flow.engine._graph import Builder, Graph
from streamkit.flow.engine._link import Link
from streamkit.flow.engine._merge_node import MergeNode
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Parcel
from streamkit.flow.parts._buffer import BufferNode

# This allows one item to be prepared, one to be in the model, and one to be finished off.
_MOST_AHEAD = 3


class LatestMergeNode(MergeNode):
    """Takes the newest item of the input that has waited longest, when the backlog is short."""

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
        turns = itertools.count()
        last_turn: dict[Link, int] = {}
        while self.inputs or self.expects_more():
            await self.wait_for_room()
            if not self._ready:
                await self.park("starved", () if self.expects_more() else self.inputs)
            elif not self._is_wanted():
                await park_and_watch(self, "blocked", lambda node: node.position > self.position)
            else:
                # The link has room for one item, or for one batch of the next stage.
                while self._ready and not (output.full or self.stopping):
                    for link in sorted(
                        self._ready - last_turn.keys(), key=self._index_of.__getitem__
                    ):
                        last_turn[link] = next(turns)
                    link = min(self._ready, key=last_turn.__getitem__)
                    last_turn[link] = next(turns)
                    await self._take_from(link)
                    if link not in self._index_of:
                        del last_turn[link]

    def _is_wanted(self) -> bool:
        # If nothing is moving, the items ahead are waiting for more to come, as in a `Fork` whose
        # branches batch differently.
        return backlog(self) < _MOST_AHEAD or all(map(is_at_rest, nodes_after(self.outputs)))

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
        elif entry is not None:
            self.mark_arrived(link, entry)
        elif link.ended:
            await self.input_ended(link)
            self._remove_input(link)
