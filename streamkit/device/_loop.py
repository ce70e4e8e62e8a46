"""The few event-loop services that anyio does not offer, for asyncio and trio."""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.lowlevel

# asyncio holds its tasks weakly, so one that waits on an unreferenced future would be collected.
_tasks: set[asyncio.Task[None]] = set()


class Signal:
    """Wakes the tasks that are waiting now. A signal carries no data and remembers nothing.

    Check a condition, wait, and check again. Because nothing is handed over in the wake-up,
    a cancellation between `set` and the waiter's next step cannot lose anything.
    """

    __slots__ = ("_event", "_futures")

    def __init__(self) -> None:
        self._event: anyio.Event | None = None
        self._futures: list[asyncio.Future[None]] = []

    def set(self) -> None:
        if futures := self._futures:
            self._futures = []
            for future in futures:
                if not future.done():
                    future.set_result(None)
        elif (event := self._event) is not None:
            self._event = None
            event.set()

    async def wait(self, deadline: float = math.inf) -> None:
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        if task is None:
            self._event = self._event or anyio.Event()
            with anyio.CancelScope(deadline=deadline):
                await self._event.wait()
            return
        # Every hand-over between stages waits here, and a bare asyncio future costs a third as much
        # as an anyio event.
        loop = task.get_loop()
        (futures := self._futures).append(future := loop.create_future())
        timer = None if deadline == math.inf else loop.call_at(deadline, _end_wait, futures, future)
        try:
            await future
        except BaseException:
            if future in futures:
                futures.remove(future)
            raise
        finally:
            if timer is not None:
                timer.cancel()


def _end_wait(futures: list[asyncio.Future[None]], future: asyncio.Future[None]) -> None:
    if not future.done():
        futures.remove(future)
        future.set_result(None)


def _native_loop() -> Any:
    """Return asyncio's loop or trio's token. Each launch asks, and anyio's search is slow."""
    try:
        if (task := asyncio.current_task()) is not None:
            return task.get_loop()
    except RuntimeError:
        pass
    return anyio.lowlevel.current_token().native_token


def loop_clock() -> Callable[[], float]:
    """Return what reads the time of the current loop, without anyio's search for that each time."""
    native = _native_loop()
    return native.time if isinstance(native, asyncio.AbstractEventLoop) else anyio.current_time


def from_any_thread(callback: Callable[[], None]) -> Callable[[], None]:
    """Return a function that schedules `callback` on the current loop and does not wait for it."""
    native = _native_loop()
    is_asyncio = isinstance(native, asyncio.AbstractEventLoop)
    schedule = native.call_soon_threadsafe if is_asyncio else native.run_sync_soon

    def call() -> None:
        # Both libraries raise a RuntimeError once the loop has ended, and then nobody is waiting.
        with contextlib.suppress(RuntimeError):
            schedule(callback)

    return call


def spawn(main: Callable[[], Awaitable[None]], ended: Callable[[], None], name: str) -> None:
    """Run `main`, which must not raise, in a task outside the caller's cancel scopes.

    `ended` is called afterwards, even if asyncio cancelled the task before its first step.
    Whoever spawns must wait for that call. A task group would do the waiting, but it would tie
    the run to the task that opened it, and so break inside an async generator.
    """
    native = _native_loop()
    if isinstance(native, asyncio.AbstractEventLoop):

        async def on_asyncio() -> None:
            await main()

        def forget(task: asyncio.Task[None]) -> None:
            _tasks.discard(task)
            ended()

        task = native.create_task(on_asyncio(), name=name)
        _tasks.add(task)
        task.add_done_callback(forget)
    else:
        import trio

        async def on_trio() -> None:
            try:
                await main()
            finally:
                ended()

        trio.lowlevel.spawn_system_task(on_trio, name=name, context=contextvars.copy_context())


async def wait_until(done: Callable[[], bool], signal: Signal) -> None:
    """Wait for `done()` even if cancelled. An asyncio cancellation is raised afterwards."""
    cancelled: asyncio.CancelledError | None = None
    with anyio.CancelScope(shield=True):
        while not done():
            try:
                await signal.wait()
            except asyncio.CancelledError as error:  # Task.cancel() passes through a shield.
                cancelled = error
    if cancelled is not None:
        try:
            raise cancelled
        finally:
            del cancelled
