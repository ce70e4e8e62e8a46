"""The thread pool under a device's queues. Nothing here knows of an event loop."""

import contextvars
import heapq
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from streamkit._errors import ClosedError
from streamkit.device._after_fork import reset_in_children
from streamkit.device._op import Op

# An idle thread ends after this long, so that a queue that is never closed does not keep it.
_IDLE_SECONDS = 30.0
THREAD_NAME = "streamkit-worker"
_sequence_numbers = itertools.count()


class Resource:
    """Something that jobs compete for, such as a card's cores."""

    def __init__(self, count: int) -> None:
        self.count = self.free = count


class JobSequence:
    """The jobs of one queue, which start in order. All handles to a shared queue use the same one.

    Attributes:
        budgeted: Each job takes one thread of the budget, unless its launch says otherwise.
        concurrency: How many of the jobs may run at once.
        channel: The memory channel that the queue's copies use.
        last_op: The latest launch or copy, for the checks of order.
    """

    def __init__(self, *, budgeted: bool) -> None:
        self.budgeted = budgeted
        self.number = next(_sequence_numbers)
        self.concurrency = 1
        self.running = 0
        self.channel = 0
        self.last_op: Op | None = None
        self.waiting: deque[QueueJob] = deque()


class QueueJob:
    """One call on a queue. The executor's lock guards every change; `done` may be read without it.

    Attributes:
        unfinished: The unfinished jobs of the queue handle that launched this one. The job is
            removed from them when it is done or abandoned.
        after: The jobs that must be done before this one starts.
        needs: The device's resources that the job holds while it runs.
        threads: The job's share of the thread budget.
        seconds: The time that the job takes in a plan.
        callbacks: Called, on any thread, when the job is done.
    """

    __slots__ = (
        "abandoned",
        "after",
        "background",
        "call",
        "callbacks",
        "done",
        "error",
        "needs",
        "op",
        "seconds",
        "sequence",
        "started",
        "threads",
        "unfinished",
        "value",
    )

    def __init__(
        self,
        sequence: JobSequence,
        unfinished: dict["QueueJob", None],
        fn: Callable[..., object],
        args: tuple[object, ...],
        after: Sequence["QueueJob"],
    ) -> None:
        self.sequence = sequence
        self.unfinished = unfinished
        self.call: tuple[Any, ...] = (contextvars.copy_context(), fn, args)
        self.after = after
        self.needs: Sequence[tuple[Resource, int]] = ()
        self.threads = int(sequence.budgeted)
        self.background = False
        self.op: Op | None = None
        self.seconds = 0.0
        self.callbacks: list[Callable[[], None]] = []
        self.started: float | None = None
        self.done = False
        self.abandoned = False
        self.value: Any = None
        self.error: BaseException | None = None

    def execute(self) -> None:
        context, fn, args = self.call
        self.call = ()
        try:
            self.value = context.run(fn, *args)
        except BaseException as error:
            self.error = error
            # Otherwise the traceback would tie this job, and its inputs, into a reference cycle.
            del self


class WorkerThread:
    """A thread of the pool. It is always either running a job or listed as idle.

    Attributes:
        wakeup: A lock that the idle thread waits on. The executor releases it to wake the thread.
    """

    def __init__(self, executor: "Executor", job: QueueJob) -> None:
        self.job: QueueJob | None = job
        self.on_exit: Callable[[], None] | None = None
        self.wakeup = threading.Lock()
        self.wakeup.acquire()
        self.thread = threading.Thread(
            target=executor.serve, args=(self,), name=THREAD_NAME, daemon=True
        )


class _WaitingSequences:
    """The sequences that have jobs waiting, in the order in which they began to wait.

    They are kept apart by what their first job needs of the thread budget. So while the budget is
    used up, the sequences that wait for it cost nothing, however many there are.
    """

    def __init__(self) -> None:
        # Each maps a sequence to its place in the common order.
        self._unbudgeted: OrderedDict[JobSequence, int] = OrderedDict()
        self._foreground: OrderedDict[JobSequence, int] = OrderedDict()
        self._background: OrderedDict[JobSequence, int] = OrderedDict()
        self._places = itertools.count()

    def add(self, sequence: JobSequence) -> None:
        """Put `sequence` last, if it has a job waiting."""
        if sequence.waiting:
            self._group_of(sequence)[sequence] = next(self._places)

    def remove(self, sequence: JobSequence) -> None:
        """Take `sequence` out. Call this before its first job changes."""
        del self._group_of(sequence)[sequence]

    def candidates(self, foreground: bool, background: bool) -> Iterable[tuple[JobSequence, int]]:
        """Return the unbudgeted sequences and the kinds asked for, in order, with their places."""
        groups = [self._unbudgeted.items()] if self._unbudgeted else []
        if foreground and self._foreground:
            groups.append(self._foreground.items())
        if background and self._background:
            groups.append(self._background.items())
        if len(groups) > 1:
            return heapq.merge(*groups, key=lambda pair: pair[1])
        return groups[0] if groups else ()

    def _group_of(self, sequence: JobSequence) -> OrderedDict[JobSequence, int]:
        if (job := sequence.waiting[0]).background:
            return self._background
        return self._foreground if job.threads else self._unbudgeted


class Executor:
    """Starts threads as jobs need them, and keeps the running jobs' `threads` within `budget`.

    A background job starts only while some of the budget is idle, and no other job waits for it.
    So the budget may be exceeded until such a job ends. Otherwise each short kernel would wait for
    a long decoding job, and the kernels would fall behind the decoders that feed them.
    """

    def __init__(self, budget: int, clock: Callable[[], float]) -> None:
        self._lock = threading.Lock()
        self.clock = clock
        self._budget = self._free_threads = budget
        self._in_background = 0
        self._backlog = _WaitingSequences()
        self._idle: list[WorkerThread] = []
        self._jobs: set[QueueJob] = set()
        reset_in_children(self)

    def reset_after_fork(self) -> None:
        # The fork may have interrupted an update, so every value is set anew and not counted back.
        for job in self._jobs:
            job.unfinished.clear()
            job.callbacks.clear()
            job.sequence.waiting.clear()
            job.sequence.running = 0
            for resource, _ in job.needs:
                resource.free = resource.count
            job.error = ClosedError("the work was launched by the process that forked this one")
            job.done = job.abandoned = True
        self._lock = threading.Lock()
        self._free_threads, self._in_background = self._budget, 0
        self._backlog, self._idle, self._jobs = _WaitingSequences(), [], set()

    def submit(self, job: QueueJob) -> None:
        with self._lock:
            self._jobs.add(job)
            job.unfinished[job] = None
            job.sequence.waiting.append(job)
            if len(job.sequence.waiting) == 1:
                self._backlog.add(job.sequence)
            self._dispatch()

    def recheck(self) -> None:
        """Start any jobs that can start now, for example because another device's job is done."""
        with self._lock:
            self._dispatch()

    def watch(self, job: QueueJob, callback: Callable[[], None]) -> bool:
        """Have `callback` called, on any thread, when `job` ends. Return False if it has ended."""
        with self._lock:
            if not job.done and callback not in job.callbacks:
                job.callbacks.append(callback)
            return not job.done

    def withdraw(self, job: QueueJob) -> None:
        """Cancel `job` if it has not started. A job that has started is left alone."""
        with self._lock:
            if job.done or job.started is not None:
                return
            if job is job.sequence.waiting[0]:
                self._pop_first(job.sequence)
            else:
                job.sequence.waiting.remove(job)
            del job.unfinished[job]
            job.error = ClosedError("the work was withdrawn from its queue before it started")
            job.done = True
            self._jobs.remove(job)
            self._dispatch()
        job.call = ()
        run_callbacks(job)

    def abandon(self, job: QueueJob) -> bool:
        """Give up on a running job, so that later ones can start. Return whether it was running.

        The job's thread leaves the pool, and ends when the call returns.
        """
        with self._lock:
            if job.done or job.started is None or job.abandoned:
                return False
            job.abandoned = True
            self._release_resources(job)
            self._dispatch()
            return True

    def retire_idle(
        self, on_exit: Callable[[WorkerThread], Callable[[], None]]
    ) -> list[WorkerThread]:
        """End the idle threads and return them. Each calls `on_exit(worker)()` as its last act."""
        with self._lock:
            workers, self._idle = self._idle, []
        for worker in workers:
            worker.on_exit = on_exit(worker)
            worker.wakeup.release()
        return workers

    def serve(self, worker: WorkerThread) -> None:
        """Run jobs until the thread is retired, is idle for too long, or has its job abandoned."""
        while (job := worker.job) is not None:
            job.execute()
            with self._lock:
                job.done = True
                worker.job = None
                if not (abandoned := job.abandoned):
                    self._release_resources(job)
                    worker.job = self._start_next()
                    if worker.job is None:
                        self._idle.append(worker)
                    else:
                        self._dispatch()
                idle = worker.job is None and not abandoned
            run_callbacks(job)
            del job
            if idle:
                self._wait_for_job(worker)
        if worker.on_exit is not None:
            worker.on_exit()

    def _wait_for_job(self, worker: WorkerThread) -> None:
        if not worker.wakeup.acquire(timeout=_IDLE_SECONDS):
            with self._lock:
                if worker in self._idle:
                    self._idle.remove(worker)
                    return
            worker.wakeup.acquire()  # A job was handed to this thread just as its wait timed out.

    def _release_resources(self, job: QueueJob) -> None:
        del job.unfinished[job]
        job.sequence.running -= 1
        self._take_threads(job, -job.threads)
        for resource, count in job.needs:
            resource.free += count
        self._jobs.remove(job)

    def _pop_first(self, sequence: JobSequence) -> None:
        self._backlog.remove(sequence)
        sequence.waiting.popleft()
        self._backlog.add(sequence)

    def _take_threads(self, job: QueueJob, threads: int) -> None:
        if job.background:
            self._in_background += threads
        else:
            self._free_threads -= threads

    def _start_next(self) -> QueueJob | None:
        """Mark the next job that can start as started, and return it. The caller holds the lock.

        The sequence that has waited longest is tried first.
        """
        spare = self._free_threads
        for sequence, _ in self._backlog.candidates(spare > 0, spare > self._in_background):
            if sequence.running >= sequence.concurrency:
                continue
            job = sequence.waiting[0]
            if job.after and not all(earlier.done for earlier in job.after):
                continue
            if job.background:
                if spare <= self._in_background:
                    continue
            elif job.threads > spare:
                spare = 0  # Keep the free threads for this job, or smaller jobs could starve it.
                continue
            if job.needs and any(resource.free < count for resource, count in job.needs):
                continue
            for resource, count in job.needs:
                resource.free -= count
            self._pop_first(sequence)
            sequence.running += 1
            self._take_threads(job, job.threads)
            job.after = ()
            job.started = self.clock()
            return job
        return None

    def _dispatch(self) -> None:
        """Give every job that can start to a thread. The caller holds the lock."""
        while (job := self._start_next()) is not None:
            if self._idle:
                worker = self._idle.pop()
                worker.job = job
                worker.wakeup.release()
                continue
            try:
                WorkerThread(self, job).thread.start()
            except RuntimeError as error:  # The process has reached its limit of threads.
                self._release_resources(job)
                job.error, job.done = error, True
                self._lock.release()
                try:
                    run_callbacks(job)
                finally:
                    self._lock.acquire()


def run_callbacks(job: QueueJob) -> None:
    while job.callbacks:
        job.callbacks.pop()()
