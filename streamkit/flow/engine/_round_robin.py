"""The node under `Merge` and `Route` that makes one stream of several."""

from operator import attrgetter

from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._link import BURST_FRAMES, Link
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._options import Options
from streamkit.flow.engine._parcel import Mark, Parcel

_FLOW_ORDER = attrgetter("upstream.position")


class RoundRobinNode(Node):
    """Passes on one entry from each ready input in turn. Idle inputs cost it nothing."""

    def __init__(self, graph: Graph, name: str, options: Options | None = None) -> None:
        super().__init__(graph, name, options)
        self._ready: set[Link] = set()  # the inputs that have an entry, or have ended
        self._index_of: dict[Link, int] = {}  # in `inputs`

    def expects_more(self) -> bool:
        """Whether to wait for new inputs when the last has ended."""
        return False

    def is_held_back(self, link: Link) -> bool:
        """Whether to skip an input. Call `input_ready` once that no longer holds."""
        return False

    def mark_arrived(self, link: Link, mark: Mark) -> None:
        raise NotImplementedError

    async def input_ended(self, link: Link) -> None:
        raise NotImplementedError

    def add_input(self, link: Link) -> None:
        self._index_of[link] = len(self.inputs)
        super().add_input(link)

    def input_ready(self, link: Link) -> None:
        self._ready.add(link)
        self.wake()

    def break_cycles(self) -> None:
        super().break_cycles()
        self._ready, self._index_of = set(), {}

    async def work(self) -> None:
        output = self.outputs[0] if self.outputs else None
        while self.inputs or self.expects_more():
            if not self._ready:
                await self.park("starved", () if self.expects_more() else self.inputs)
            for link in sorted(self._ready, key=_FLOW_ORDER):
                if self.is_held_back(link):
                    self._ready.remove(link)
                    continue
                # A whole run would hold up a camera's frames.
                entry = link.pop(1 if output is None or output.live else BURST_FRAMES)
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
                del entry
                if (output is not None and output.full) or self.stopping:
                    await self.wait_for_room()

    def _remove_input(self, link: Link) -> None:
        """Move the last input into the gap, so that nothing else has to shift."""
        self._ready.remove(link)
        index, last = self._index_of.pop(link), self.inputs.pop()
        if last is not link:
            self.inputs[index], self._index_of[last] = last, index
