"""The completion of a launch, and how the event loop waits for the executor."""

import logging
import traceback
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar, cast, final

from streamkit.device._executor import Executor, QueueJob, WorkerThread
from streamkit.device._loop import Signal, from_any_thread, wait_until
from streamkit.device._op import Op, release_host_arrays
from streamkit.device._owner import OWNER

_log = logging.getLogger("streamkit")
T = TypeVar("T")


class FailureWatch:
    """Shared by an event and its work, so the warning comes when the later of the two is gone.

    Attributes:
        is_awaited: Somebody has begun to wait for the event, and so gets its error.
    """

    __slots__ = ("_failure", "_label", "is_awaited")

    def __init__(self, label: str) -> None:
        self._label = label
        self._failure: str | None = None
        self.is_awaited = False

    def call(self, fn: Callable[[], Any]) -> Any:
        try:
            return fn()
        except Exception as error:
            # The run raises a failed check by itself. Of any other error only text is kept, since
            # its traceback holds the launch's arrays.
            if error is not OWNER.get().check_error:
                last = traceback.extract_tb(error.__traceback__)[-1]
                self._failure = f"{error!r} at {last.filename}:{last.lineno}"
            raise

    def __del__(self) -> None:
        if self._failure is not None and not self.is_awaited:
            _log.warning(
                "Nobody awaited %s, which failed with %s. Await its event, or use queue.run; "
                "queue.synchronize and after= leave an error with its event.",
                self._label,
                self._failure,
            )


@final
class DeviceEvent(Generic[T]):
    """The completion of one launch. Await it for the result, or give it to another launch.

    Cancelling the wait leaves the work on its queue.
    """

    def __init__(
        self, executor: Executor, job: QueueJob, watch: FailureWatch | None = None
    ) -> None:
        self._executor = executor
        self._job = job
        self._watch = watch

    @property
    def done(self) -> bool:
        """Whether the work has ended, with a result or an error."""
        job = self._job
        if (done := job.done) and job.op is not None:
            release_host_arrays(job.op.history())
        return done

    def __await__(self) -> Generator[Any, None, T]:
        if self._watch is not None:
            self._watch.is_awaited = True
        wait = wait_in_line if self._job.background else wait_done
        yield from wait(self._executor, self._job).__await__()
        mark_awaited(self._job.op)
        if self._job.error is not None:
            raise self._job.error
        return cast(T, self._job.value)


def mark_awaited(op: Op | None) -> None:
    if op is not None:
        op.mark_awaited()


def take_result(job: QueueJob) -> Any:
    """Return a finished job's value or raise its error, and drop the job's references to both."""
    value, error, job.value, job.error = job.value, job.error, None, None
    if error is None:
        return value
    try:
        raise error
    finally:
        del error


async def wait_in_line(executor: Executor, job: QueueJob) -> None:
    """Wait for `job`, and tell its stage how long it stood in line for the thread budget.

    A stage with several background calls was held up by only its share of each one's delay.
    """
    owner, asked = OWNER.get(), executor.clock()
    if ahead := job.threads * job.background:
        owner.add_background_threads(ahead)
    try:
        await wait_done(executor, job)
        if job.threads and job.started is not None and job.started > asked:
            share = ahead / owner.background_threads if ahead else 1
            owner.record_start_delay((job.started - asked) * share)
    finally:
        if ahead:
            owner.add_background_threads(-ahead)


async def wait_done(executor: Executor, job: QueueJob) -> None:
    signal = Signal()
    if executor.watch(job, from_any_thread(signal.set)):
        await signal.wait()


async def retire_threads(executor: Executor) -> None:
    """End the executor's idle threads, and wait for them even if cancelled."""
    signal = Signal()
    exited: list[WorkerThread] = []
    wake = from_any_thread(signal.set)

    def on_exit(worker: WorkerThread) -> Callable[[], None]:
        def report() -> None:
            exited.append(worker)
            wake()

        return report

    workers = executor.retire_idle(on_exit)
    try:
        await wait_until(lambda: len(exited) == len(workers), signal)
    finally:
        for worker in exited:
            worker.thread.join()  # The thread is on its last line, so this does not hold the loop.
            worker.on_exit = None
