"""The node that runs a stage's `work`: one item in hand, and the error policy around it."""

import math
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel

from streamkit._errors import StageTimeoutError, UsageError
from streamkit.device._errors import DeviceCheckError
from streamkit.flow.engine._call_state import CURRENT_CALL, CallState
from streamkit.flow.engine._intake import Intake
from streamkit.flow.engine._node import Node, Stopped, add_note
from streamkit.flow.engine._options import Failure, Options
from streamkit.flow.engine._parcel import Mark, Origin, Parcel, SourceState
from streamkit.flow.engine._residence import hand_to_app, let_go
from streamkit.observe._ledger import Outcome

if TYPE_CHECKING:
    from streamkit.flow.engine._graph import Graph

SourceEnded = Callable[[str, BaseException | None], Awaitable[None]]


class WorkNode(Node):
    """What the nodes of stages and sources share: the body, and its timeout."""

    def __init__(
        self, graph: "Graph", name: str, options: Options, body: Callable[[Any], Awaitable[None]]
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
        """Return the time that was left. If there was none, the timer's cancellation is raised."""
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
    """Attributes:
    held: The item in hand. It is settled when the next is asked for.
    used: The item in hand has had an effect, so trying it again would repeat that.
    """

    def __init__(
        self, graph: "Graph", name: str, options: Options, body: Callable[[Any], Awaitable[None]]
    ) -> None:
        super().__init__(graph, name, options, body)
        self.held: Parcel | None = None
        self.used = self.uploads = False
        self.source_ended: SourceEnded | None = None
        self.last: Origin | None = None
        self.only_call: CallState | None = None
        self._ending: Origin | None = None
        self._open_sources: dict[SourceState, None] = {}

    @cached_property
    def intake(self) -> Intake:
        return Intake(self.inputs[0])

    async def work(self) -> None:
        await self.supervise(lambda: self.body(self))
        self.release("consumed")

    def wrap_up(self) -> None:
        self.release("consumed" if self.used else "discarded")
        self.intake.discard()
        self.source_ended = None  # it may hold the stage's state

    def dismantle(self) -> None:
        super().dismantle()
        vars(self).pop("intake", None)

    def release(self, outcome: Outcome) -> None:
        if (held := self.held) is not None:
            self.held = None
            self.settle(held, outcome)

    async def receive(self) -> Parcel | None:
        """Settle the item in hand and take the next. Return None at a good end."""
        if (held := self.held) is not None:
            if self.timeout is not None:
                await self.pause_timer()
            self.held = None
            self.settle(held, "consumed")
        del held
        intake = self.intake
        while not self.stopping:
            entry = intake.poll()
            if type(entry) is Parcel:
                self.held, self.used, self.last = entry, False, entry.origins[-1]
                if self.source_ended is not None:
                    self._open_sources[self.last.source] = None
                if self.timeout is not None:
                    self.start_timer(self.timeout)
                if self.uploads:
                    entry.item = await self.queue.upload(entry.item)
                return entry
            if isinstance(entry, Mark):
                if entry.kind == "end":
                    await self._end_source(entry.origin)
                await self.pass_mark(entry)
            elif not intake.exhausted:
                await self.park("starved", self.inputs, intake.deadline)
            elif intake.channel.broken:
                self.stop()
            else:
                for source in list(self._open_sources):
                    await self._end_source(Origin(source, -1))
                return None
        raise Stopped

    async def emit(self, item: Any) -> None:
        if not self.outputs:
            raise UsageError(f"{self.name!r} is a sink, so it cannot emit")
        await self.send((self.held or self._stand_in()).derive(item))

    async def send(self, parcel: Parcel, output: int = 0) -> None:
        left = None if self.timeout is None else await self.pause_timer()
        channel = self.outputs[output]
        channel.push(parcel)
        self.used = True
        if channel.full or self.stopping:
            del parcel
            await self.room()
        if left is not None:
            self.start_timer(left)

    def count(self, outcome: Outcome, frames: int | None) -> None:
        call = self.current_call()
        if (held := call or self.held) is None or (frames or 0) > held.frames:
            raise UsageError(f"{self.name!r} counted more frames as {outcome} than it has in hand")
        frames = held.frames if frames is None else frames
        held.frames -= frames
        if call is None:
            self.ledger.outcomes[outcome] += frames
            self.used = True
        else:
            call.counts.append((outcome, frames))

    def current_call(self) -> CallState | None:
        """Return the call of a mapped function that the caller is part of, if there is one."""
        call = CURRENT_CALL.get()
        # A call may run a pipeline of its own, whose stages then inherit the variable.
        return call if call is not None and call.ledger is self.ledger else self.only_call

    def suspend(self) -> int:
        """Leave the frames in hand in flight, for the caller to settle. Return their number."""
        assert self.held is not None
        frames, self.held.frames, self.used = self.held.frames, 0, True
        return frames

    async def each(self, fn: Callable[[Any], Awaitable[object]]) -> None:
        async def loop() -> None:
            while (parcel := await self.receive()) is not None:
                await fn(parcel.item)
                del parcel

        with self.interruptible():
            await self.supervise(loop)

    async def supervise(self, loop: Callable[[], Awaitable[None]]) -> None:
        """Run `loop`. When it fails on an item, apply the policy and enter it again."""
        outer = self.timer
        while True:
            try:
                with anyio.CancelScope() as self.timer:
                    return await loop()
                self.abandon_calls()
                raise self.timeout_error()
            except Exception as error:
                if self.held is None or self.stopping:
                    raise
                parcel, self.held = self.held, None
                again = await self.judge(parcel, error, repeatable=not self.used)
                self.intake.ready.extendleft(reversed(again))
                del parcel, again
            finally:
                self.timer = outer

    async def judge(self, parcel: Parcel, error: BaseException, repeatable: bool) -> list[Parcel]:
        """Apply the policy to a failed parcel. Return what to try again, or raise the error."""
        policy, calls = self.options.on_error, parcel.calls()
        recoverable = isinstance(error, Exception) and not isinstance(error, DeviceCheckError)
        if self.graph.memory is not None:
            let_go(error)
        if repeatable and recoverable:
            if parcel.tries < self.options.retries:
                parcel.tries += 1
                return [parcel]
            # Rows that only happen to share a batch must not share one row's failure.
            strangers = calls or (self.intake.batch_size and policy != "raise")
            if strangers and parcel.batched and parcel.frames > 1:
                return parcel.singles()
        source = parcel.origins[0].source.name
        add_note(error, self.name, parcel.describe())
        if recoverable:
            for call in calls:
                call.finish(error=error)
        self.settle(parcel, "failed")
        if not recoverable or (policy == "raise" and len(calls) < len(parcel.origins)):
            raise error
        self.graph.events.add("failed", self.name, source, f"{error!r} on {parcel.describe()}")
        if callable(policy):
            hand_to_app(parcel.item)
            await self.call(policy, Failure(self.name, source, parcel.item, error))
        return []

    async def _end_source(self, origin: Origin) -> None:
        if self.source_ended is not None and origin.source in self._open_sources:
            del self._open_sources[origin.source]
            self._ending = origin
            await self.source_ended(origin.source.name, origin.source.error)
            self._ending = None

    def _stand_in(self) -> Parcel:
        """Give an origin to what is emitted with no item in hand."""
        source = SourceState(self.name) if self.last is None else self.last.source
        return Parcel(None, (self._ending or Origin(source, -1),), False)
