"""Threads that run the jobs of ordered lanes. Nothing here knows of an event loop."""

import contextvars
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from streamkit._errors import ClosedError
from streamkit.device._after_fork import reset_in_children
from streamkit.device.simulated._block import Op

# A queue that is never closed must not hold a thread for ever.
_IDLE_SECONDS = 30.0
_lane_numbers = itertools.count()


class Resource:
    """Something that jobs compete for, such as a card's cores."""

    def __init__(self, count: int) -> None:
        self.count = self.free = count


class Lane:
    """Jobs that start in order, at most `width` at a time."""

    def __init__(self, *, budgeted: bool) -> None:
        self.budgeted = budgeted
        self.number = next(_lane_numbers)
        self.width = 1
        self.running = 0
        self.channel = 0
        self.last_op: Op | None = None
        self.waiting: deque[Job] = deque()


class Job:
    """One call. The executor's lock guards every change; `done` may be read without it."""

    __slots__ = (
        "abandoned",
        "after",
        "background",
        "call",
        "callbacks",
        "done",
        "error",
        "lane",
        "needs",
        "op",
        "seconds",
        "started",
        "threads",
        "unfinished",
        "value",
    )

    def __init__(
        self,
        lane: Lane,
        unfinished: dict["Job", None],
        fn: Callable[..., object],
        args: tuple[object, ...],
        after: Sequence["Job"],
    ) -> None:
        self.lane = lane
        self.unfinished = unfinished  # its queue's jobs; it leaves them when done or abandoned
        self.call: tuple[Any, ...] = (contextvars.copy_context(), fn, args)
        self.after = after
        self.needs: Sequence[tuple[Resource, int]] = ()
        self.threads = int(lane.budgeted)  # its share of the budget
        self.background = False
        self.op: Op | None = None
        self.seconds = 0.0  # what it would take on the card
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
            del self  # or the traceback would tie this job, and its inputs, into a cycle


class Worker:
    """A thread. It is always either running a job or listed as idle."""

    def __init__(self, executor: "Executor", job: Job) -> None:
        self.job: Job | None = job
        self.on_exit: Callable[[], None] | None = None
        self.bell = threading.Lock()
        self.bell.acquire()
        self.thread = threading.Thread(
            target=executor.serve, args=(self,), name="streamkit-worker", daemon=True
        )


class Executor:
    """Starts threads as lanes need them. The running jobs' `threads` stay within `budget`.

    A background job starts only while some of the budget is idle, and no other job waits for it.
    So the budget may be exceeded until such a job ends. Otherwise each short kernel would wait for
    a decoder's long turn, and the kernels would fall behind the decoders that feed them.
    """

    def __init__(self, budget: int, clock: Callable[[], float]) -> None:
        self._lock = threading.Lock()
        self.clock = clock
        self._budget = self._free_threads = budget
        self._in_background = 0
        self._lanes: deque[Lane] = deque()  # those with waiting jobs, longest unserved first
        self._idle: list[Worker] = []
        self._jobs: set[Job] = set()  # all that are waiting or running
        reset_in_children(self)

    def reset_after_fork(self) -> None:
        # The fork may have cut any change short, so values are set afresh and not counted back.
        for job in self._jobs:
            job.unfinished.clear()
            job.callbacks.clear()
            job.lane.waiting.clear()
            job.lane.running = 0
            for resource, _ in job.needs:
                resource.free = resource.count
            job.error = ClosedError("the work was launched by the process that forked this one")
            job.done = job.abandoned = True
        self._lock = threading.Lock()
        self._free_threads, self._in_background = self._budget, 0
        self._lanes, self._idle, self._jobs = deque(), [], set()

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.add(job)
            job.unfinished[job] = None
            if not job.lane.waiting:
                self._lanes.append(job.lane)
            job.lane.waiting.append(job)
            self._dispatch()

    def poke(self) -> None:
        """Look again for jobs that can start."""
        with self._lock:
            self._dispatch()

    def watch(self, job: Job, callback: Callable[[], None]) -> bool:
        """Call `callback`, on any thread, when `job` is done. Return False if it already is."""
        with self._lock:
            if not job.done and callback not in job.callbacks:
                job.callbacks.append(callback)
            return not job.done

    def withdraw(self, job: Job) -> None:
        """Make sure that `job` never starts, unless it has."""
        with self._lock:
            if job.done or job.started is not None:
                return
            job.lane.waiting.remove(job)
            if not job.lane.waiting:
                self._lanes.remove(job.lane)
            del job.unfinished[job]
            job.error = ClosedError("the work was withdrawn from its queue before it started")
            job.done = True
            self._jobs.remove(job)
            self._dispatch()
        job.call = ()
        notify(job)

    def abandon(self, job: Job) -> bool:
        """Let the lane go on without a running job. Its thread ends when the call returns."""
        with self._lock:
            if job.done or job.started is None or job.abandoned:
                return False
            job.abandoned = True
            self._vacate(job)
            self._dispatch()
            return True

    def retire_idle(self, on_exit: Callable[[Worker], Callable[[], None]]) -> list[Worker]:
        """End the idle threads. Each calls `on_exit(worker)()` as its last act."""
        with self._lock:
            workers, self._idle = self._idle, []
        for worker in workers:
            worker.on_exit = on_exit(worker)
            worker.bell.release()
        return workers

    def serve(self, worker: Worker) -> None:
        while (job := worker.job) is not None:
            job.execute()
            with self._lock:
                job.done = True
                worker.job = None
                if not (abandoned := job.abandoned):
                    self._vacate(job)
                    worker.job = self._claim()
                    if worker.job is None:
                        self._idle.append(worker)
                    else:
                        self._dispatch()
                idle = worker.job is None and not abandoned
            notify(job)
            del job
            if idle:
                self._rest(worker)
        if worker.on_exit is not None:
            worker.on_exit()

    def _rest(self, worker: Worker) -> None:
        if not worker.bell.acquire(timeout=_IDLE_SECONDS):
            with self._lock:
                if worker in self._idle:
                    self._idle.remove(worker)
                    return
            worker.bell.acquire()  # it was called on just as it gave up

    def _vacate(self, job: Job) -> None:
        del job.unfinished[job]
        job.lane.running -= 1
        self._charge(job, -job.threads)
        for resource, count in job.needs:
            resource.free += count
        self._jobs.remove(job)

    def _charge(self, job: Job, threads: int) -> None:
        if job.background:
            self._in_background += threads
        else:
            self._free_threads -= threads

    def _claim(self) -> Job | None:
        spare = self._free_threads
        for lane in self._lanes:
            if lane.running >= lane.width:
                continue
            job = lane.waiting[0]
            if job.after and not all(earlier.done for earlier in job.after):
                continue
            if job.background:
                if spare <= self._in_background:
                    continue
            elif job.threads > spare:
                spare = 0  # or narrow jobs could keep a wide one waiting for ever
                continue
            if job.needs and any(resource.free < count for resource, count in job.needs):
                continue
            for resource, count in job.needs:
                resource.free -= count
            lane.waiting.popleft()
            self._lanes.remove(lane)
            if lane.waiting:
                self._lanes.append(lane)
            lane.running += 1
            self._charge(job, job.threads)
            job.after = ()
            job.started = self.clock()
            return job
        return None

    def _dispatch(self) -> None:
        while (job := self._claim()) is not None:
            if self._idle:
                worker = self._idle.pop()
                worker.job = job
                worker.bell.release()
                continue
            try:
                Worker(self, job).thread.start()
            except RuntimeError as error:  # the process may have no more threads
                self._vacate(job)
                job.error, job.done = error, True
                self._lock.release()
                try:
                    notify(job)
                finally:
                    self._lock.acquire()


def notify(job: Job) -> None:
    while job.callbacks:
        job.callbacks.pop()()
