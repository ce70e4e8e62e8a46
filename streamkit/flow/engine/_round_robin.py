"""The node under `Merge` and `Route` that makes one stream of several."""

from streamkit.flow.engine._channel import Channel
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._options import Options
from streamkit.flow.engine._parcel import Mark, Parcel


class RoundRobinNode(Node):
    """Passes on one entry from each ready input in turn. Idle inputs cost it nothing."""

    def __init__(self, graph: Graph, name: str, options: Options | None = None) -> None:
        super().__init__(graph, name, options)
        self._ready: set[Channel] = set()  # the inputs that have an entry, or have ended
        self._index_of: dict[Channel, int] = {}  # in `inputs`

    def expects_more(self) -> bool:
        """Whether to wait for new inputs when the last has ended."""
        return False

    def is_held_back(self, channel: Channel) -> bool:
        """Whether to skip an input. Call `input_ready` once that no longer holds."""
        return False

    def mark_arrived(self, channel: Channel, mark: Mark) -> None:
        raise NotImplementedError

    async def input_ended(self, channel: Channel) -> None:
        raise NotImplementedError

    def add_input(self, channel: Channel) -> None:
        self._index_of[channel] = len(self.inputs)
        super().add_input(channel)

    def input_ready(self, channel: Channel) -> None:
        self._ready.add(channel)
        self.wake()

    def dismantle(self) -> None:
        super().dismantle()
        self._ready, self._index_of = set(), {}

    async def work(self) -> None:
        while self.inputs or self.expects_more():
            if not self._ready:
                await self.park("starved", () if self.expects_more() else self.inputs)
            for channel in sorted(self._ready, key=lambda channel: channel.writer.position):
                if self.is_held_back(channel):
                    self._ready.remove(channel)
                    continue
                entry = channel.pop()
                if not (channel.entries or channel.ended):
                    self._ready.remove(channel)
                if isinstance(entry, Parcel):
                    self.outputs[0].push(entry)
                    self.settle(entry, "consumed")
                elif entry is not None:
                    self.mark_arrived(channel, entry)
                elif channel.ended:
                    await self.input_ended(channel)
                    self._remove_input(channel)
                del entry
                if self.outputs[0].full or self.stopping:
                    await self.room()

    def _remove_input(self, channel: Channel) -> None:
        """Move the last input into the gap, so that nothing else has to shift."""
        self._ready.remove(channel)
        index, last = self._index_of.pop(channel), self.inputs.pop()
        if last is not channel:
            self.inputs[index], self._index_of[last] = last, index
