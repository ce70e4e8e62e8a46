"""The mutable state of one run."""

import contextvars
import heapq
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable

from streamkit.device._device import Device
from streamkit.device._loop import Signal, loop_clock
from streamkit.flow.engine._device_memory import clear_traceback_locals, review_waiters
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import SourceState
from streamkit.observe._events import EventLog
from streamkit.observe._ledger import Ledger
from streamkit.observe._stats import Stats, find_bottleneck
from streamkit.observe._trace import Trace

_log = logging.getLogger("streamkit")

# When sources leave a `Merge`, this many of their stages keep their own rows in the statistics.
# Older ones are added up in one row.
_RETIRED_ROWS = 64


class _Suffixes:
    """The numbers from 2 up that tell the repeats of one name apart."""

    def __init__(self) -> None:
        self._highest = 1
        self._returned: list[int] = []  # a heap

    @property
    def all_returned(self) -> bool:
        return len(self._returned) == self._highest - 1

    def take_lowest(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._highest += 1
        return self._highest

    def give_back(self, number: int) -> None:
        heapq.heappush(self._returned, number)


class Names:
    """Hands out names that are unique among those in use: "Map", "Map#2"."""

    def __init__(self) -> None:
        # For each name in use: the name that was wanted, and the number added to it, if any.
        self._taken: dict[str, tuple[str, int | None]] = {}
        self._suffixes: dict[str, _Suffixes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def claim(self, wanted: str) -> str:
        name, number = wanted, None
        while name in self._taken:
            number = self._suffixes.setdefault(wanted, _Suffixes()).take_lowest()
            name = f"{wanted}#{number}"
        self._taken[name] = wanted, number
        return name

    def release(self, name: str) -> None:
        wanted, number = self._taken.pop(name)
        if number is not None:
            self._suffixes[wanted].give_back(number)
            if self._suffixes[wanted].all_returned:
                del self._suffixes[wanted]


class Graph:
    """The nodes of one run, and what they share. Dicts whose values are None serve as ordered sets.

    Attributes:
        spans: Where nodes record what they do, if the run is traced.
        outcome: Where errors and the way that the run ended are recorded, if it is traced.
        context: The context variables of the code that opened the run.
        memory: The device's own memory, if it has one.
        has_callers: The run has an `Inlet`, so rows may have a caller who waits for the result.
        app_awaits_end: The app has called `Run.wait` or `Run.drain`.
        honours_keep_alive: Cleared by a second Ctrl-C, to stop waiting for slow blocking calls.
        deadlock_check: Called with each node that starts to wait for links. A `Fork` sets it.
        watches_waits: Some part needs to know when a node starts to wait.
        wait_watchers: For each node that is waiting for others to come to rest, a test of which
            nodes' waits should wake it.
        serving: While nodes are being built for one source among several, its name.
        running: How many nodes' tasks have not finished.
        ended: Set when `running` falls to zero.
        cause: The run's error, once it has been raised.
    """

    def __init__(self, device: Device, trace: Trace | None) -> None:
        self.spans = None if trace is None else trace._start(self.stats)
        self.outcome = None if trace is None else trace._outcome
        self.device = device
        self.loop_time = loop_clock()
        self.context = contextvars.copy_context()
        self.nodes: dict[Node, None] = {}
        self.stage_names = Names()
        self.events = EventLog(device.now)
        self.memory = device._memory
        self.watches_waits = self.memory is not None
        self.wait_watchers: dict[Node, Callable[[Node], bool]] = {}
        self.has_callers = self.app_awaits_end = False
        self.honours_keep_alive = True
        self.deadlock_check: Callable[[Node], None] | None = None
        self.running = 0
        self.ended = Signal()
        self.cause: BaseException | None = None
        self.serving: str | None = None
        self.source_names = Names()
        self._named_sources: set[SourceState] = set()
        self._failed: dict[Node, None] = {}
        self._retire_when_finished: set[Node] = set()
        self._numbers = itertools.count()
        self._retired: deque[Ledger] = deque()
        self._earlier: Ledger | None = None
        self._start_time = device.now()
        self._end_time: float | None = None

    def add(self, node: Node) -> None:
        node.position = (next(self._numbers),)
        self.nodes[node] = None

    def name_stage(self, wanted: str) -> str:
        """Return a name that no other stage of the run has."""
        suffix = "" if self.serving is None else f" [{self.serving}]"
        return self.stage_names.claim(wanted if suffix in wanted else wanted + suffix)

    def build(self, builder: "Builder", *, serving: str | None = None) -> tuple[Node, list[Node]]:
        """Let `builder` add its nodes. Return the last of its pipeline, and all that it added.

        Args:
            serving: The name of the one source that the nodes are for, to add to their names.
        """
        before = len(self.nodes)
        self.serving = serving
        try:
            last = builder(self)
        finally:
            self.serving = None
        added = list(itertools.islice(reversed(self.nodes), len(self.nodes) - before))
        return last, added[::-1]

    def place_before(self, nodes: list[Node], merge: Node) -> None:
        """Make `nodes` sort just before `merge`, after any that were placed there earlier."""
        *outer, number = merge.position
        for node in nodes:
            node.position = (*outer, number - 1, *node.position)

    def in_flow_order(self) -> list[Node]:
        """Return the nodes, each after those that feed it."""
        return sorted(self.nodes, key=lambda node: node.position)

    def new_source(self, name: str) -> SourceState:
        source = SourceState(self.source_names.claim(name))
        self._named_sources.add(source)
        return source

    def free_name(self, source: SourceState) -> None:
        """Let a new source have the name of `source`. Calling this again does nothing."""
        if source in self._named_sources:
            self._named_sources.remove(source)
            self.source_names.release(source.name)

    def start(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.source is not None:
                self.events.add("source_started", node.name, node.source.name)
            node.start()

    def cancel(self) -> None:
        if self.outcome is not None and self.running:
            self.outcome.was_cancelled = True
        for node in list(self.nodes):
            node.stop()

    async def finished(self) -> None:
        while self.running:
            await self.ended.wait()

    def node_finished(self, node: Node) -> None:
        if self.memory is not None and node.error is not None:
            clear_traceback_locals(node.error)
        if node.source is not None:
            self.events.add("source_ended", node.name, node.source.name)
        self.running -= 1
        if not self.running:
            self._end_time = self.device.now()
            self.ended.set()
            self.events.end()
            self.device._pool.trim()
        self.node_waits(node)
        if node in self._retire_when_finished:
            self._retire_when_finished.remove(node)
            if not node.fails_the_run:
                self.retire([node])

    def node_waits(self, node: Node) -> None:
        """Tell those who watch that `node` is about to wait, or has finished."""
        self.check_memory()
        for watcher, is_watched in self.wait_watchers.items():
            if is_watched(node):
                watcher.wake()

    def check_memory(self) -> None:
        if self.memory is not None and self.memory.waiters:
            review_waiters(self, self.memory)

    def node_failed(self, node: Node) -> None:
        self._failed[node] = None
        if self.outcome is not None and node.error is not None:
            self.outcome.add_error(node.name, node.error)
        self.events.add("failed", node.name, node.source_name, repr(node.error))

    def peek_error(self) -> BaseException | None:
        """Return the run's error, if it has one, without marking it as raised."""
        return self.cause or next((n.error for n in self._failed if n.fails_the_run), None)

    def take_error(self) -> BaseException | None:
        """Return the run's error, with any other errors as notes. Later calls return None."""
        if self.cause is not None or (first := self.peek_error()) is None:
            return None
        self.cause = first
        for node in [n for n in self._failed if n.fails_the_run]:
            del self._failed[node]
            if node.error is not first:
                first.add_note(f"stage {node.name!r} also failed: {node.error!r}")
        return first

    def log_errors(self, nodes: Iterable[Node]) -> None:
        """Log the errors of `nodes` that will never be raised."""
        for node in nodes:
            if node in self._failed:
                del self._failed[node]
                _log.warning("stage %r failed: %r", node.name, node.error)

    def retire(self, nodes: list[Node]) -> None:
        """Forget nodes once they have finished, so that endless changes of source stay bounded."""
        self._retire_when_finished.update(node for node in nodes if not node.finished)
        nodes = [node for node in nodes if node.finished and node in self.nodes]
        self.log_errors(nodes)
        for node in nodes:
            del self.nodes[node]
            node.ledger.memory = 0  # Memory that a retired node left behind is no longer tracked.
            self._retired.append(node.ledger)
            node.break_cycles()
        while len(self._retired) > _RETIRED_ROWS:
            if self._earlier is None:
                self._earlier = Ledger(self.stage_names.claim("earlier sources"), self.device.now)
                self._earlier.stop_clock()
            oldest = self._retired.popleft()
            self._earlier.absorb(oldest)
            self.stage_names.release(oldest.name)

    def break_cycles(self) -> None:
        """Drop the nodes of a run that has closed, and keep their ledgers."""
        for node in self.in_flow_order():
            node.update_ledger()
            self._retired.append(node.ledger)
            node.break_cycles()
        self.nodes, self.deadlock_check = {}, None

    def stats(self) -> Stats:
        nodes = self.in_flow_order()
        for node in nodes:
            node.update_ledger()
        ledgers, health = (
            (*self._retired, *(n.ledger for n in nodes)),
            dict[str, dict[str, float]](),
        )
        rows = [ledger.snapshot() for ledger in ledgers]
        for ledger in ledgers:
            if not ledger.inputs and ledger.source is not None:
                health.pop(ledger.source, None)  # An earlier source had the name.
            for source, figures in ledger.health.items():
                health.setdefault(source, {}).update(figures)
        earlier = [] if self._earlier is None else [self._earlier.snapshot()]
        end = self.device.now() if self._end_time is None else self._end_time
        return Stats(
            stages=(*earlier, *rows),
            elapsed=end - self._start_time,
            bottleneck=find_bottleneck(rows),
            health=health,
        )


# Adds the nodes of one pipeline to a graph, and returns the last.
Builder = Callable[[Graph], Node]
