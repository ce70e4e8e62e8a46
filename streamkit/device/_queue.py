"""Device queues and their events."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Generic, Self, TypeVar, TypeVarTuple, cast, final

from streamkit._errors import ClosedError
from streamkit.device._executor import Executor, Job, Lane, Worker
from streamkit.device._loop import Signal, from_any_thread, wait_until

T = TypeVar("T")
Args = TypeVarTuple("Args")

_log = logging.getLogger("streamkit")


@final
class DeviceEvent(Generic[T]):
    """The completion of one launch. Await it for the result, or give it to another launch.

    Cancelling the wait leaves the work on its queue.
    """

    def __init__(self, executor: Executor, job: Job) -> None:
        self._executor = executor
        self._job = job

    @property
    def done(self) -> bool:
        """Whether the work has ended, well or badly."""
        return self._job.done

    def __await__(self) -> Generator[Any, None, T]:
        yield from _finished(self._executor, self._job).__await__()
        if self._job.error is not None:
            raise self._job.error
        return cast(T, self._job.value)


@final
class DeviceQueue:
    """Runs blocking calls in order, off the event loop. `Device.queue` makes one.

    A queue is a lane over its device's threads, so successive calls may run on different
    threads, though never at once. They see the context variables of whoever launched them.
    """

    def __init__(self, executor: Executor, lane: Lane, name: str, depth: int) -> None:
        self._executor = executor
        self._lane = lane
        self._name = name
        self._depth = depth
        self._unfinished: dict[Job, None] = {}
        self._stuck: list[Job] = []
        self._abandoned = 0
        self._cleanup = ExitStack()
        self._has_cleanup = False
        self._closed = False

    def __repr__(self) -> str:
        return f"<DeviceQueue {self._name!r}{' closed' * self._closed}>"

    @property
    def closed(self) -> bool:
        """Whether `aclose` has been called."""
        return self._closed

    async def launch(
        self, fn: Callable[[*Args], T], *args: *Args, after: Iterable[DeviceEvent[Any]] = ()
    ) -> DeviceEvent[T]:
        """Queue `fn(*args)` and return its event, waiting first while the queue is full.

        The call, and all that follows it on this queue, starts only once the events in `after`
        are done. If cancelled, nothing was queued.
        """
        while len(self._unfinished) >= self._depth:
            for oldest in list(self._unfinished)[:1]:
                await _finished(self._executor, oldest)
        earlier = [e._job for e in after if e._executor.watch(e._job, self._executor.poke)]
        return DeviceEvent(self._executor, self._submit(fn, args, earlier))

    async def run(self, fn: Callable[[*Args], T], *args: *Args) -> T:
        """Launch `fn(*args)` and return its result.

        If cancelled, a call that has not started is withdrawn, and one that has runs on.
        """
        job = (await self.launch(fn, *args))._job
        try:
            await _finished(self._executor, job)
        except BaseException:
            self._executor.withdraw(job)
            raise
        return cast(T, take_result(job))

    async def synchronize(self) -> None:
        """Wait for all that has been launched so far. Errors stay with their events."""
        for job in list(self._unfinished):
            await _finished(self._executor, job)

    def defer(self, fn: Callable[[], object]) -> None:
        """Have the blocking `fn()` run when the queue closes, after the call that is running.

        It runs even if the caller is cancelled or that call is stuck: this is the way to close
        what queued work uses. Deferred calls run last in, first out.
        """
        self._check_open()
        self._cleanup.callback(fn)
        self._has_cleanup = True

    def share(self) -> "DeviceQueue":
        """Return another handle to this queue, with the same order and a lifetime of its own.

        Closing a handle ends only the work that was launched through it.
        """
        self._check_open()
        return DeviceQueue(self._executor, self._lane, self._name, self._depth)

    async def aclose(self) -> None:
        """Withdraw waiting work, wait for the running call, run deferred calls, end idle threads.

        If cancelled, the running call is left to its daemon thread, which then runs the deferred
        calls and ends. Closing twice is harmless.
        """
        if self._closed:
            return
        self._closed = True
        for job in reversed(list(self._unfinished)):
            self._executor.withdraw(job)
        try:
            try:
                await self.synchronize()
            finally:
                self._abandon_running()
                cleanup = self._start_cleanup()
            if cleanup is not None:
                try:
                    await _finished(self._executor, cleanup)
                finally:
                    self._abandon_running()
                take_result(cleanup)
        finally:
            await _retire_threads(self._executor)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the queue {self._name!r} is closed")

    def _submit(
        self, fn: Callable[..., object], args: tuple[object, ...], after: Sequence[Job] = ()
    ) -> Job:
        self._check_open()
        job = Job(self._lane, self._unfinished, fn, args, after)
        self._executor.submit(job)
        return job

    def _abandon(self, job: Job) -> bool:
        if not self._executor.abandon(job):
            return False
        self._stuck = [*(stuck for stuck in self._stuck if not stuck.done), job]
        self._abandoned += 1
        _log.warning("%r: a blocking call has not returned; left to a daemon thread", self._name)
        return True

    def _abandon_running(self) -> None:
        for job in reversed(list(self._unfinished)):
            self._abandon(job)

    def _start_cleanup(self) -> Job | None:
        """Start the deferred calls, or leave them to the last stuck call to return."""
        if not self._has_cleanup:
            return None
        stuck, once = self._stuck, threading.Lock()

        def clean_up_late() -> None:
            if all(job.done for job in stuck) and once.acquire(blocking=False):
                try:
                    self._cleanup.close()
                except Exception:
                    _log.exception("%r: the clean-up after an abandoned call failed", self._name)

        watched = [self._executor.watch(job, clean_up_late) for job in stuck]
        if any(watched):
            return None
        # A lane of its own, so that it waits neither for the budget nor for a sharer's work.
        job = Job(Lane(budgeted=False), self._unfinished, self._cleanup.close, (), ())
        self._executor.submit(job)
        return job


def take_result(job: Job) -> Any:
    """Return or raise what a finished job holds, and make the job forget it."""
    value, error, job.value, job.error = job.value, job.error, None, None
    if error is None:
        return value
    try:
        raise error
    finally:
        del error


async def _finished(executor: Executor, job: Job) -> None:
    signal = Signal()
    if executor.watch(job, from_any_thread(signal.set)):
        await signal.wait()


async def _retire_threads(executor: Executor) -> None:
    signal = Signal()
    exited: list[Worker] = []
    wake = from_any_thread(signal.set)

    def on_exit(worker: Worker) -> Callable[[], None]:
        def report() -> None:
            exited.append(worker)
            wake()

        return report

    workers = executor.retire_idle(on_exit)
    try:
        await wait_until(lambda: len(exited) == len(workers), signal)
    finally:
        for worker in exited:
            worker.thread.join()  # it is on its last line
            worker.on_exit = None
