"""The node that runs a stage's `work`, and applies the error policy to the item that fails."""

import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import anyio
import anyio.lowlevel

from streamkit._errors import StageTimeoutError, UsageError
from streamkit.device._errors import DeviceCheckError
from streamkit.flow.engine._device_memory import clear_traceback_locals, hand_to_app
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._intake import Intake
from streamkit.flow.engine._node import Node, Stopped, add_note
from streamkit.flow.engine._options import Failure, Options
from streamkit.flow.engine._parcel import Mark, Origin, Parcel, SourceState
from streamkit.observe._ledger import Ledger, Outcome

SourceEnded = Callable[[str, BaseException | None], Awaitable[object]]


class CallState:
    """The item of one call of a mapped function, as that call's thread or task sees it.

    Only the event loop may write to a ledger, so counts wait here until the call has ended.

    Attributes:
        ledger: The ledger of the stage that made the call.
        source: The source of the item, or of a batch's last row.
        frames: How many of the item's frames have not been counted yet.
        counts: What the call has counted.
    """

    __slots__ = ("counts", "frames", "ledger", "source")

    def __init__(self, ledger: Ledger, parcel: Parcel) -> None:
        self.ledger = ledger
        self.source = parcel.origins[-1].source
        self.frames = parcel.frames
        self.counts: list[tuple[Outcome, int]] = []

    def record_counts(self, parcel: Parcel) -> None:
        """Move the counted frames out of `parcel` and into the ledger."""
        counts, self.counts = self.counts, []
        for outcome, frames in counts:
            self.ledger.outcomes[outcome] += frames
            parcel.frames -= frames


CURRENT_CALL: ContextVar[CallState | None] = ContextVar("streamkit_call", default=None)


class WorkNode(Node):
    """What the nodes of stages and sources share: the user's `work`, as `body`, and its timeout."""

    def __init__(
        self, graph: Graph, name: str, options: Options, body: Callable[[Any], Awaitable[None]]
    ) -> None:
        super().__init__(graph, name, options)
        self.body = body
        self.timeout = options.timeout
        self.timer = anyio.CancelScope()

    async def emit(self, item: Any) -> None:
        raise NotImplementedError

    def count(self, outcome: Outcome, frames: int | None) -> None:
        raise NotImplementedError

    def start_timer(self, seconds: float) -> None:
        self.timer.deadline = anyio.current_time() + seconds

    async def pause_timer(self) -> float:
        """Stop the timer and return the seconds left. If it has run out, raise its cancellation."""
        if self.timer.cancel_called:
            await anyio.lowlevel.checkpoint()
        left = self.timer.deadline - anyio.current_time()
        self.timer.deadline = math.inf
        return left

    def timeout_error(self) -> StageTimeoutError:
        return StageTimeoutError(f"{self.name!r} took more than {self.timeout} s for one item")

    def abandon_calls(self) -> None:
        if self._queue is not None:
            self._queue._abandon_running()


class StageNode(WorkNode):
    """Hands a stage its items one at a time, and passes its results on.

    Attributes:
        current: The item that the stage is working on. It counts as consumed when the stage asks
            for the next.
        had_effect: Something has been emitted or counted for the current item, so a retry would
            repeat that.
        uploads: Each item is copied to the card before the stage gets it.
        last_origin: The origin of the latest item's last row.
        open_sources: The sources that the stage keeps state for, and has not finished with.
        only_call: The running call of a blocking mapped function, if calls run one at a time.
    """

    def __init__(
        self, graph: Graph, name: str, options: Options, body: Callable[[Any], Awaitable[None]]
    ) -> None:
        super().__init__(graph, name, options, body)
        self.current: Parcel | None = None
        self.had_effect = self.uploads = False
        self.source_ended: SourceEnded | None = None
        self.last_origin: Origin | None = None
        self.only_call: CallState | None = None
        self._ending: Origin | None = None
        self.open_sources: dict[SourceState, None] = {}

    @cached_property
    def intake(self) -> Intake:
        return Intake(self.inputs[0])

    async def work(self) -> None:
        await self.run_under_policy(lambda: self.body(self))
        if "intake" not in vars(self):
            raise UsageError(
                f"the `work` of {self.name!r} returned without reading its input, so every item "
                "would be lost; call `context.map` or `context.each`, or loop over `context`"
            )
        self.release("consumed")

    def release_items(self) -> None:
        self.release("consumed" if self.had_effect else "discarded")
        self.intake.discard()
        self.source_ended = None  # The function may hold the stage's state.

    def break_cycles(self) -> None:
        super().break_cycles()
        vars(self).pop("intake", None)

    def release(self, outcome: Outcome) -> None:
        """Give the current item, if there is one, its `outcome`."""
        if (current := self.current) is not None:
            self.current = None
            self.record_outcome(current, outcome)

    async def receive(self) -> Parcel | None:
        """Count the current item as consumed, and take the next. Return None at a normal end."""
        if (current := self.current) is not None:
            if self.timeout is not None:
                await self.pause_timer()
            self.current = None
            self.record_outcome(current, "consumed")
        del current
        intake = self.intake
        while not self.stopping:
            entry = intake.poll()
            if type(entry) is Parcel:
                self.current, self.had_effect, self.last_origin = entry, False, entry.origins[-1]
                if self.source_ended is not None:
                    self.open_sources[self.last_origin.source] = None
                if self.timeout is not None:
                    self.start_timer(self.timeout)
                if self.uploads:
                    entry.item = await self.queue.upload(entry.item)
                return entry
            if isinstance(entry, Mark):
                if entry.kind == "end":
                    await self._end_source(entry.origin)
                await self.pass_mark(entry)
            elif intake.has_unprepared:
                await intake.prepare_gathered()
            elif not intake.exhausted:
                await self.park("starved", self.inputs, intake.deadline)
            elif intake.link.broken:
                self.stop()
            else:
                for source in list(self.open_sources):
                    await self._end_source(Origin(source, -1))
                return None
        raise Stopped

    async def emit(self, item: Any, *, of_earlier: bool = False) -> None:
        if not self.outputs:
            raise UsageError(f"{self.name!r} is a sink, so it cannot emit")
        if self.owner.uses_device_memory:
            self.owner.check_result(item)
        parcel = self.current or self._placeholder()
        if of_earlier:
            parcel = Parcel(None, (parcel.origins[-1].of_no_row(),), False)
        await self.send(parcel.derive(item))

    async def send(self, parcel: Parcel, output: int = 0) -> None:
        left = None if self.timeout is None else await self.pause_timer()
        link = self.outputs[output]
        link.push(parcel)
        self.had_effect = True
        if link.full or self.stopping:
            del parcel
            await self.wait_for_room()
        if left is not None:
            self.start_timer(left)

    def count(self, outcome: Outcome, frames: int | None) -> None:
        call = self.current_call()
        if (current := call or self.current) is None or (frames or 0) > current.frames:
            raise UsageError(f"{self.name!r} counted more frames as {outcome} than it has in hand")
        frames = current.frames if frames is None else frames
        current.frames -= frames
        if call is None:
            self.ledger.outcomes[outcome] += frames
            self.had_effect = True
        else:
            call.counts.append((outcome, frames))

    def current_call(self) -> CallState | None:
        """Return the call of a mapped function that the caller is part of, if there is one."""
        call = CURRENT_CALL.get()
        # A call may run a pipeline of its own, whose stages then inherit the variable.
        return call if call is not None and call.ledger is self.ledger else self.only_call

    def keep_in_flight(self) -> int:
        """Give the current item's frames no outcome yet, and return their number.

        The stage must add them to the ledger's outcomes later.
        """
        assert self.current is not None
        frames, self.current.frames, self.had_effect = self.current.frames, 0, True
        return frames

    async def each(self, fn: Callable[[Any], Awaitable[object]]) -> None:
        async def loop() -> None:
            while (parcel := await self.receive()) is not None:
                if await fn(parcel.item) is not None:
                    self._refuse_result()
                del parcel

        with self.interruptible():
            await self.run_under_policy(loop)

    async def run_under_policy(self, loop: Callable[[], Awaitable[None]]) -> None:
        """Run `loop`. When it fails on an item, apply the error policy and run it again."""
        outer = self.timer
        while True:
            try:
                with anyio.CancelScope() as self.timer:
                    return await loop()
                self.abandon_calls()
                raise self.timeout_error()
            except Exception as error:
                if self.current is None or self.stopping:
                    raise
                parcel, self.current = self.current, None
                again = await self.apply_error_policy(parcel, error, repeatable=not self.had_effect)
                self.intake.ready.extendleft(reversed(again))
                del parcel, again
            finally:
                self.timer = outer

    async def apply_error_policy(
        self, parcel: Parcel, error: BaseException, repeatable: bool
    ) -> list[Parcel]:
        """Return the parcels to try in place of one that failed, if any, or raise `error`.

        Args:
            repeatable: The failed try had no effect, so the item may be tried again.
        """
        policy, callers = self.options.on_error, parcel.callers()
        recoverable = isinstance(error, Exception) and not isinstance(error, DeviceCheckError)
        if self.graph.memory is not None:
            clear_traceback_locals(error)
        if repeatable and recoverable:
            if parcel.tries < self.options.retries:
                await self._back_off(parcel)
                parcel.tries += 1
                return [parcel]
            # Rows that only happen to share a batch must not all fail because one of them does.
            retry_rows_singly = callers or (self.intake.batch_size and policy != "raise")
            if retry_rows_singly and parcel.batched and parcel.frames > 1:
                return parcel.singles()
        source = parcel.origins[0].source.name
        add_note(error, self.name, parcel.describe())
        if recoverable:
            for caller in callers:
                caller.finish(error=error)
        self.record_outcome(parcel, "failed")
        if not recoverable or (policy == "raise" and len(callers) < len(parcel.origins)):
            raise error
        if self.graph.outcome is not None:
            self.graph.outcome.add_error(self.name, error)
        self.graph.events.add("failed", self.name, source, f"{error!r} on {parcel.describe()}")
        if callable(policy):
            hand_to_app(parcel.item)
            await self.call(policy, Failure(self.name, source, parcel.item, error))
        return []

    async def _back_off(self, parcel: Parcel) -> None:
        """Wait before `parcel` is tried again. If the stage is stopped, the parcel is discarded."""
        if self.options.backoff is None:
            return
        first, longest = self.options.backoff
        due = anyio.current_time() + min(first * 2 ** min(parcel.tries, 64), longest)
        try:
            while anyio.current_time() < due:
                await self.park("starved", deadline=due, load=1.0)
        except BaseException:
            self.record_outcome(parcel, "discarded")
            raise

    async def _end_source(self, origin: Origin) -> None:
        if self.source_ended is not None and origin.source in self.open_sources:
            del self.open_sources[origin.source]
            self._ending = origin
            if await self.source_ended(origin.source.name, origin.source.error) is not None:
                self._refuse_result()
            self._ending = None

    def _refuse_result(self) -> None:
        """A function under `each` has returned a value. A sink has none to lose."""
        if self.outputs:
            raise UsageError(
                f"a function that {self.name!r} gave to `context.each` returned a value, which "
                "would be lost; await `context.emit(value)`, or use `context.map`"
            )

    def _placeholder(self) -> Parcel:
        """Return an empty parcel that gives an origin to a result emitted with no current item."""
        source = SourceState(self.name) if self.last_origin is None else self.last_origin.source
        return Parcel(None, (self._ending or Origin(source, -1),), False)
