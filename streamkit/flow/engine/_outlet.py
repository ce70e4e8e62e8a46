"""Where results leave a run: to the code that iterates over it, or to a caller of `Run.call`."""

import itertools
import math
import sys

from streamkit._errors import NoResultError
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Caller, Parcel


class Outlet(Node):
    """The consumer's end of the last link. It has a ledger, but no task of its own."""

    is_consumer = True

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, "consumer")

    def start(self) -> None:
        pass

    def wake(self) -> None:
        self.ledger.switch(1.0)
        super().wake()

    def remove_bound(self) -> None:
        """Make room for all the items in flight, so that the run can end without a consumer."""
        for link in self.inputs:
            link.resize(sys.maxsize, math.inf)

    async def receive(self) -> Parcel | None:
        if not self.inputs:  # The run has closed.
            return None
        link = self.inputs[0]
        while True:
            entry = link.pop()
            if type(entry) is Parcel:
                self.record_outcome(entry, "consumed")
                return entry
            if entry is None:
                if link.ended or link.closed:
                    self.ledger.stop_clock()
                    return None
                self.ledger.switch(0.0)
                self.waiting_on = self.inputs
                self.graph.node_waits(self)
                try:
                    await self._signal.wait()
                finally:
                    self.waiting_on = ()


class Replies(Node):
    """Gives each caller of `Run.call` its own rows, and passes the other rows on to the outlet."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, "replies")

    async def work(self) -> None:
        while (entry := await self.next_entry()) is not None:
            if isinstance(entry, Parcel):
                self._distribute(entry)
            del entry
            await self.wait_for_room()

    def _distribute(self, parcel: Parcel) -> None:
        runs = [
            (c, len(list(run))) for c, run in itertools.groupby(o.caller for o in parcel.origins)
        ]
        if len(runs) == 1:
            self._hand_over(parcel, runs[0][0])
        elif parcel.batched:
            start = 0
            for caller, rows in runs:
                self._hand_over(parcel.rows(start, start + rows), caller)
                start += rows
        else:
            shared = (
                f"one {type(parcel.item).__name__} came out for {len(parcel.origins)} items; "
                "a function on a batch must return one row for each row"
            )
            for caller in parcel.callers():
                caller.finish(error=NoResultError(shared))
            if any(caller is None for caller, _ in runs):
                origins = tuple(origin.without_caller() for origin in parcel.origins)
                self.outputs[0].push(Parcel(parcel.item, origins, False))
            self.record_outcome(parcel, "failed")

    def _hand_over(self, parcel: Parcel, caller: Caller | None) -> None:
        if caller is None:
            self.outputs[0].push(parcel)
        wanted = caller is None or caller.finish(parcel.item)
        self.record_outcome(parcel, "consumed" if wanted else "discarded")
