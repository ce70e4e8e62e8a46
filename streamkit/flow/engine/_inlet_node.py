"""The node of an `Inlet`, which the app pushes items into."""

from collections import deque
from typing import Any

from streamkit.device._loop import Signal
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Caller, Parcel


class InletNode(Node):
    """Senders push straight onto the output, in the order that they came.

    The node's task moves no items. It only records busy and blocked time.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, "Inlet")
        self.source = self._state = graph.new_source("Inlet")
        self.ledger.source = self._state.name
        self._senders: deque[Signal] = deque()

    async def work(self) -> None:
        while True:
            # Waiting for senders is this source's work: if they are slow, it is the bottleneck.
            await self.park("blocked", load=0.0 if self.outputs[0].full else 1.0)

    def wake(self) -> None:
        super().wake()
        if self._senders:
            self._senders[0].set()

    async def send(self, item: Any, caller: Caller | None) -> bool:
        """Push `item`, waiting for room. Return False if the run takes no more items."""
        if self.stopping:
            return False
        output = self.outputs[0]
        if self._senders or output.full:
            turn = Signal()
            self._senders.append(turn)
            try:
                while not self.stopping and (output.full or self._senders[0] is not turn):
                    await turn.wait()
            finally:
                self._senders.remove(turn)
                self.wake()
        if self.stopping:
            return False
        self.push_new(Parcel.first(item, self._state, self.ledger.entered, caller))
        if output.full:
            self.ledger.switch(0.0, "blocked")
        return True
