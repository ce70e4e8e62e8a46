"""What a stage or a source is given for one run."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, Literal, Self, TypeVar, final

from streamkit._arguments import positive, whole
from streamkit._errors import ArgumentError, UsageError
from streamkit.device._device import Device
from streamkit.device._loop import from_any_thread
from streamkit.device._queue import DeviceQueue
from streamkit.flow.engine._iterables import IterableEmitter
from streamkit.flow.engine._mapping import map_items, map_waiting
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import SourceState
from streamkit.flow.engine._source_node import SourceNode
from streamkit.flow.engine._source_workers import SourceWorker, SourceWorkers
from streamkit.flow.engine._stage_node import StageNode, WorkNode

In = TypeVar("In")
Out = TypeVar("Out")
T = TypeVar("T")


@final
class StageContext(Generic[In, Out]):
    """A stage's input, output, queue and device, for one run.

    Take the input in one way: a `map` method, `each` or `async for`. Each returns only
    when the input has ended without an error. When the run stops or fails, the call that is waiting
    raises a `BaseException` that `work` must let through; `finally` and `with` blocks can still
    await. Only the task that runs `work` may await these methods.

    Two slips would lose items, so each is a `UsageError`: returning a value from a function under
    `each`, and returning from `work` without having read the input.

    Skips and retries:
        Under `map`, `map_batches`, `map_waiting` and `each`, the stage's state is kept, and a
        failed list is tried again item by item. An item that has been counted is not tried again.
        Under `map_sources` the rest of that source is skipped. Under `async for`, the exception has
        left the loop, so `work` starts afresh.

    Batches:
        A batch is anything with a length, slicing and `infos`, or a list from `Batcher`. A function
        on one should return a row for each row, in order, as a list or an array: that is how
        `Fork`, `Reduce` and `Run.call` know whose row is whose. The members of a plain tuple are
        read side by side, and a named tuple is one whole result. An offer may bring a batch whose
        `is_run` is true, which passes as its rows.

        Give an item `nbytes` to have links bound its size. Give it `map_arrays(fn)`, which returns
        a copy with `fn` of each array, to have `Fork` protect it and the run move it to a device.

    Stopping:
        At a stop, waiting calls of the context raise, functions under `map` and `each` are
        cancelled, and queued blocking calls are withdrawn. After 0.5 s, `work` is cancelled,
        clean-up included. After 0.75 s, a blocking call is abandoned, unless it has called
        `keep_alive`. Then the deferred calls run, each with 0.75 s of its own.

        A cancellation repeats at every `await`. Clean-up that must await for longer needs
        `anyio.move_on_after(seconds, shield=True)`, and leaving the run waits for it. A blocking
        call that is still running then gets 0.25 s more. A second Ctrl-C ends the wait for one that
        is kept alive, and a stage's `timeout` applies regardless.

        An abandoned call is left to a daemon thread, and is counted and logged. Later work does not
        queue behind it. When it returns, its thread runs the deferred calls and ends.
    """

    def __init__(self, node: WorkNode) -> None:
        self._node = node
        self._emitter = IterableEmitter(node)
        self._publish = from_any_thread(node.publish_reports)

    @property
    def name(self) -> str:
        """The stage's name in statistics and errors."""
        return self._node.name

    @property
    def device(self) -> Device:
        """The run's device."""
        return self._node.graph.device

    @property
    def queue(self) -> DeviceQueue:
        """The stage's queue. The run closes it when `work` has ended."""
        return self._node.queue

    @property
    def source(self) -> str:
        """The name of the source that the current item came from. It is unique in the run.

        In a function under `map` or `map_batches`, that is the item of the call that asks. A batch
        that mixes sources gives the source of its last row. Elsewhere it is the latest item.
        """
        return self._source.name

    @property
    def stopping(self) -> bool:
        """Whether the stage has been told to stop. Long blocking work can poll this."""
        return self._node.stopping

    @property
    def draining(self) -> bool:
        """Whether this source is being stopped by a drain, so that what it has read still counts.

        Its clean-up can then pass those items on with `emit_nowait`. In a sink, this tells that a
        drain is why the input has ended.
        """
        return self._node.draining

    @property
    def sources(self) -> list[str]:
        """The names of the running sources that feed this stage directly, even silent ones.

        Only a `Merge`, a `Buffer` or a `Tee` stands between, so none of their items goes elsewhere.
        """
        names, links = [], list(self._node.inputs)
        while links:
            node = links.pop().upstream
            if node.source is not None:
                names.append(node.source.name)
            elif node.is_pass_through or node.is_tee:
                links += node.inputs
        return names

    def offer(self, work: object, *, moves: bool = True) -> bool:
        """Let the stages before this one do its work, where that is cheaper. This is fusion.

        Call this before the first `await` in `work`. The object says what to do, to stages that
        know its type. Those may then emit items of their own kind, and this stage must take both
        those and the usual ones. Return False if nobody can take the offer: on a card, or
        with a shared queue.

        Args:
            moves: If false, the earlier stages only need to know of the work, and so the statistics
                do not say what kept it from them.
        """
        self._stage.intake.offer, self._stage.intake.offer_moves = work, moves
        return why_work_stays(self._node) is None

    def take_offer(self, kind: type[T]) -> T | None:
        """Return what the next stage has offered, if it is a `kind`.

        A source may call this at any time, and a stage after its first `await`. It looks past any
        `Merge` or `Buffer`. If anything else stands before a stage with such an offer, the result
        is None, and that stage's statistics say so.
        """
        return take_offer(self._node, kind)

    def may_be_offered(self, kind: type) -> bool:
        """Whether any later stage has offered a `kind`, or may do so within a `PerSource`."""
        nodes, seen = list[Node]([self._node]), set()
        while nodes:
            seen.add(node := nodes.pop())
            offer = node.intake.offer if isinstance(node, StageNode) and node.inputs else None
            if node.builds_stages or isinstance(offer, kind):
                return True
            nodes += {link.downstream for link in node.outputs} - seen
        return False

    def share(self, value: object) -> None:
        """Leave `value` with the current source, for any later stage to find with `shared`."""
        self._source.shared += (value,)

    def shared(self, kind: type[T]) -> T | None:
        """Return the latest `kind` that `share` has left with the current item's source."""
        return next((each for each in self._source.shared[::-1] if isinstance(each, kind)), None)

    def count_fused(self, frames: int, *, why_not: str | None = None) -> None:
        """Record that an earlier stage did this one's work for these frames, or why it does not."""
        ledger = self._node.ledger
        ledger.fused += frames
        if why_not is not None:
            ledger.why_not_fused = why_not

    async def map(
        self,
        fn: Callable[[In], Awaitable[Out]] | Callable[[In], Out],
        *,
        concurrency: int = 1,
        ordered: bool = True,
    ) -> None:
        """Emit `fn(item)` for every item; a sink ignores the results. See `Map`."""
        await map_items(self._stage, fn, whole(self.name, "concurrency", concurrency), ordered)

    async def map_batches(
        self,
        fn: Callable[[list[In]], Awaitable[Out]] | Callable[[list[In]], Out],
        size: int,
        *,
        timeout: float | None = None,
        key: Callable[[In], object] | None = None,
        prepare: Callable[[list[In]], Awaitable[list[In]]] | None = None,
    ) -> None:
        """Emit `fn(items)` for every `size` items, gathered as `Batcher` does.

        Args:
            key: A batch also ends before an item whose key differs from its own.
            prepare: While an async `fn` waits for the rest of its batch, this is given the newest
                items, and returns what to hold in their places, such as smaller forms. It may not
                see every item. An error of `key` or `prepare` ends the stage, whatever its policy.
        """
        if timeout is not None:
            positive(self.name, "timeout", timeout, or_zero=True)
        self._stage.intake.gather(whole(self.name, "size", size), timeout, key, prepare)
        await map_items(self._stage, fn, 1, True)

    async def map_waiting(self, fn: Callable[[list[In]], Awaitable[list[Out]]]) -> None:
        """Emit a result for every item, where one call can serve several for the cost of one.

        `fn` is given the next item and those that wait behind it, and nothing waits for more. It
        returns the results for as many of the first as it likes, but for one at least. They are all
        passed on at once, however full the output is. An error is that of the first item.
        """
        await map_waiting(self._stage, fn)

    async def each(
        self,
        fn: Callable[[In], Awaitable[object]],
        *,
        source_ended: Callable[[str, BaseException | None], Awaitable[None]] | None = None,
    ) -> None:
        """Await `fn(item)` for every item. `fn` may emit any number of results.

        If `source_ended(name, error)` is given, it is awaited after each source's last item, and
        may emit too. Batches are then cut so that each holds frames of one source.
        """
        if source_ended is not None:
            self._stage.source_ended = source_ended
            self._stage.intake.cut = self._stage.intake.cut or "source"
        await self._stage.each(fn)

    async def map_sources(
        self, start: Callable[[str, Callable[[], None]], SourceWorker[In, Out]]
    ) -> None:
        """Serve each source on a thread of its own, and take input even while the output is full.

        `start(name, wake)` makes a worker at the source's first item. The worker calls `wake`, from
        any thread, when it has a result or room for more input, and when it begins to wait.
        """
        await SourceWorkers(self._stage, start).run()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> In:
        """Take the next item. To skip or retry an item taken here, the run starts `work` again."""
        if (parcel := await self._stage.receive()) is None:
            raise StopAsyncIteration
        item: In = parcel.item
        return item

    async def emit(self, item: Out, *, of_earlier: bool = False) -> None:
        """Pass `item` on, then wait while the output is full. Even if cancelled, it was passed.

        Args:
            of_earlier: `item` sums up earlier input, and is no result of the current item. So it
                answers no `Run.call`, and a `Fork` refuses to pair it with another branch's result.
        """
        if of_earlier:
            await self._stage.emit(item, of_earlier=True)
        else:
            await self._node.emit(item)

    def emit_nowait(self, item: Out) -> None:
        """Pass `item` on from a source that is `draining`, however full its output is."""
        if not (isinstance(self._node, SourceNode) and self._node.draining):
            raise UsageError(f"{self.name}: emit_nowait is for a source that is being drained")
        self._node.push(item)

    async def emit_from(
        self, items: Iterable[Out] | AsyncIterable[Out], *, backlog: int | None = None
    ) -> None:
        """Emit every item. A blocking iterable is read, a little ahead, on the stage's queue.

        A generator is closed afterwards, however this ends.

        Args:
            backlog: For a live source, whose iterable must never wait. Only this many of
                the newest items are kept for a slow pipeline, and older ones count as dropped.
                The links after the source then hold one item or batch each.
        """
        if backlog is None:
            await self._emitter.emit_from(items)
        elif self._node.source is None:
            raise UsageError(f"{self.name}: backlog is for a source")
        else:
            await self._emitter.emit_newest(items, whole(self.name, "backlog", backlog))

    def count(
        self,
        outcome: Literal["filtered", "dropped", "failed", "discarded"],
        frames: int | None = None,
    ) -> None:
        """Record the outcome of frames that are not passed on.

        In a stage, the frames are part of the current item, and by default all of it. In a source,
        they were read and not emitted, the default is one, and any thread may call this.
        """
        if outcome not in ("filtered", "dropped", "failed", "discarded"):
            raise ArgumentError(
                f"{self.name}: outcome must be 'filtered', 'dropped', 'failed' or 'discarded', "
                f"not {outcome!r}"
            )
        self._node.count(outcome, None if frames is None else whole(self.name, "frames", frames, 0))

    def hold(self) -> int:
        """Give the current item's frames no outcome yet, and return their number.

        This is for a stage under `each` that learns only from later items what becomes of them.
        They are in flight until it calls `settle`, which it must do however `work` ends.
        """
        if self._stage.current is None:
            raise UsageError(f"{self.name!r} has no item in hand to hold")
        return self._stage.keep_in_flight()

    def settle(
        self,
        outcome: Literal["consumed", "filtered", "dropped", "failed", "discarded"],
        frames: int,
    ) -> None:
        """Record the outcome of frames that the stage has held."""
        if outcome not in (outcomes := self._stage.ledger.outcomes):
            raise ArgumentError(
                f"{self.name}: outcome must be one of {[*outcomes]}, not {outcome!r}"
            )
        outcomes[outcome] += whole(self.name, "frames", frames, 0)

    def keep_alive(self, seconds: float) -> None:
        """Say that a blocking call is making progress, and that its next step may take `seconds`.

        After a stop, the calls on the stage's queue are not abandoned until that time has passed,
        so leaving the run waits for them. Call this from the blocking or deferred call, before
        each step of work that must not be lost. Each call replaces the last one's time.
        """
        seconds = positive(self.name, "seconds", seconds, or_zero=True)
        if (queue := self._node._queue) is not None:
            queue._keep_alive(seconds)

    def report(self, kind: str, message: str = "", *, source: str | None = None) -> None:
        """Add an event for those who watch `Run.events`. Any thread may call this.

        Args:
            source: The one that it is about. That goes without saying if the stage has only one.
        """
        self._node.reports.append((kind, message, source))
        self._publish()

    def watch_health(self, read: Callable[[], Mapping[str, Mapping[str, float]]]) -> None:
        """Have `Stats.health` show what `read` returns: figures by name, for each source by name.

        It is called on the event loop for each snapshot, so it must not block.
        """
        self._node.read_health = read

    @property
    def _source(self) -> SourceState:
        if self._node.source is not None:
            return self._node.source
        if (current := self._stage.current_call() or self._stage.last_origin) is None:
            raise UsageError(f"{self.name!r} has had no item yet, so it has no source")
        return current.source

    @property
    def _stage(self) -> StageNode:
        node: Any = self._node
        if not isinstance(node, StageNode):
            raise UsageError(f"{self.name!r} is a source, so it has no input")
        return node


def why_work_stays(node: Node) -> str | None:
    """Return why the work of `node` must be done by its own launches, or None if it may move."""
    device = node.graph.device
    if not device._acts_as_host:
        return f"the device is {device.backend._description}"
    return None if node.options.queue is None else "it shares a queue"


def take_offer(taker: Node, kind: type[T]) -> T | None:
    """Return the offer of the only stage that will see what `taker` emits, if it is of this kind.

    The nearest stages further on that have such an offer are told what stands in the way.
    """
    paths: list[tuple[Node, Node | None]] = [(link.downstream, None) for link in taker.outputs]
    seen: set[Node] = set()
    while paths:
        node, obstacle = paths.pop()
        if node in seen:
            continue
        seen.add(node)
        intake = node.intake if isinstance(node, StageNode) and node.inputs else None
        if intake is not None and isinstance(offer := intake.offer, kind):
            reason = why_work_stays(node)
            if reason is None and obstacle is None:
                return offer
            if reason is None and obstacle is not None:
                reason = f"{obstacle.name!r} comes before it"
            if intake.offer_moves:
                node.ledger.why_not_fused = reason
            continue
        if obstacle is None and not (node.is_pass_through and len(node.outputs) == 1):
            obstacle = node
        paths += [(link.downstream, obstacle) for link in node.outputs]
    return None
