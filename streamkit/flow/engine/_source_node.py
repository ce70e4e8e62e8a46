"""The node that runs a source's `work`."""

import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import anyio.lowlevel

from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._items import frame_count
from streamkit.flow.engine._node import add_note
from streamkit.flow.engine._options import Failure, Options
from streamkit.flow.engine._parcel import Parcel, SourceState
from streamkit.flow.engine._stage_node import WorkNode
from streamkit.observe._ledger import Outcome

_log = logging.getLogger("streamkit")


class SourceNode(WorkNode):
    """Runs a source, and applies its timeout and its error policy.

    Attributes:
        unsent: Returns the items that were read ahead and never emitted.
    """

    def __init__(
        self,
        graph: Graph,
        name: str,
        options: Options,
        body: Callable[[Any], Awaitable[None]],
        source_name: str,
    ) -> None:
        super().__init__(graph, name, options, body)
        self.source = self.state = graph.new_source(source_name)
        self.ledger.source = self.state.name
        self.unsent: Callable[[], list[Any]] = list
        self._index = 0
        self._counted: Counter[Outcome] = Counter()
        self._counting = threading.Lock()

    async def work(self) -> None:
        # The later stages make their offers in their first step, which must come before this asks.
        await anyio.lowlevel.checkpoint()
        try:
            with self.timer:
                if self.timeout is not None:
                    self.start_timer(self.timeout)
                return await self.body(self)
            self.abandon_calls()
            raise self.timeout_error()
        except Exception as error:
            after = f"the item after the {self._index} that it gave" if self._index else ""
            add_note(error, self.name, after)
            if (policy := self.options.on_error) == "raise":
                raise
            self.state.error = error
            self.graph.events.add("failed", self.name, self.state.name, repr(error))
            if callable(policy):
                await self.call(policy, Failure(self.name, self.state.name, None, error))
            else:
                _log.warning("source %r failed: %r", self.state.name, error)

    async def emit(self, item: Any) -> None:
        self.push(item)
        if self.timeout is not None:
            await self.pause_timer()
        if self.outputs[0].full or self.stopping:
            del item
            await self.wait_for_room()
        if self.timeout is not None:
            self.start_timer(self.timeout)

    def count(self, outcome: Outcome, frames: int | None) -> None:
        with self._counting:
            self._counted[outcome] += 1 if frames is None else frames

    def update_ledger(self) -> None:
        super().update_ledger()
        with self._counting:
            counted, self._counted = self._counted, Counter()
        for outcome, frames in counted.items():
            self.ledger.entered += frames
            self.ledger.outcomes[outcome] += frames

    def release_items(self) -> None:
        for item in self.unsent():
            if self.draining:
                self.push(item)
            else:
                self.count("discarded", frame_count(item))
        self.unsent = list

    def break_cycles(self) -> None:
        super().break_cycles()
        # The new state has no error, whose traceback would keep frames alive.
        self.source = self.state = SourceState(self.state.name)

    def push(self, item: Any) -> None:
        if self.owner.uses_device_memory:
            self.owner.check_result(item)
        parcel = Parcel.first(item, self.state, self._index)
        self._index += parcel.frames
        self.push_new(parcel)
