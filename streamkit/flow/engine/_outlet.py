"""Where results leave a run: to the code that iterates it, or to the caller that asked."""

import itertools
import math
import sys
from typing import TYPE_CHECKING

from streamkit._errors import NoResultError
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Call, Parcel

if TYPE_CHECKING:
    from streamkit.flow.engine._graph import Graph


class Outlet(Node):
    """The consumer's side of the last channel. It has an account, but no task."""

    is_consumer = True

    def __init__(self, graph: "Graph") -> None:
        super().__init__(graph, "consumer")

    def start(self) -> None:
        pass

    def wake(self) -> None:
        self.ledger.switch(1.0)
        super().wake()

    def unbound(self) -> None:
        """Make room for all that is in flight, so that the run can end without a consumer."""
        for channel in self.inputs:
            channel.resize(sys.maxsize, math.inf)

    async def receive(self) -> Parcel | None:
        if not self.inputs:  # the run has closed
            return None
        channel = self.inputs[0]
        while True:
            entry = channel.pop()
            if type(entry) is Parcel:
                self.settle(entry, "consumed")
                return entry
            if entry is None:
                if channel.ended or channel.closed:
                    self.ledger.stop_clock()
                    return None
                self.ledger.switch(0.0)
                self.stuck_on = self.inputs
                self.graph.check_memory()
                try:
                    await self._signal.wait()
                finally:
                    self.stuck_on = ()


class Replies(Node):
    """Gives each caller its rows, and lets the rows that nobody called for through."""

    def __init__(self, graph: "Graph") -> None:
        super().__init__(graph, "replies")

    async def work(self) -> None:
        while (entry := await self.next_entry()) is not None:
            if isinstance(entry, Parcel):
                self._sort(entry)
            del entry
            await self.room()

    def _sort(self, parcel: Parcel) -> None:
        runs = [(c, len(list(run))) for c, run in itertools.groupby(o.call for o in parcel.origins)]
        if len(runs) == 1:
            self._hand_over(parcel, runs[0][0])
        elif parcel.batched:
            start = 0
            for call, rows in runs:
                self._hand_over(parcel.rows(start, start + rows), call)
                start += rows
        else:
            shared = (
                f"one {type(parcel.item).__name__} came out for {len(parcel.origins)} items; "
                "a function on a batch must return one row for each row"
            )
            for call in parcel.calls():
                call.finish(error=NoResultError(shared))
            if any(call is None for call, _ in runs):
                origins = tuple(origin.without_call() for origin in parcel.origins)
                self.outputs[0].push(Parcel(parcel.item, origins, False))
            self.settle(parcel, "failed")

    def _hand_over(self, parcel: Parcel, call: Call | None) -> None:
        if call is None:
            self.outputs[0].push(parcel)
        wanted = call is None or call.finish(parcel.item)
        self.settle(parcel, "consumed" if wanted else "discarded")
