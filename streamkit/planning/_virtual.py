"""An event loop and an executor on which time passes only by the profile's costs."""

import asyncio
import selectors
from collections.abc import Callable
from typing import Any

from streamkit._errors import UsageError
from streamkit.device._device import Device
from streamkit.device._executor import Executor, QueueJob, run_callbacks
from streamkit.device._owner import OWNER
from streamkit.device._profile import Profile
from streamkit.device.backends._simulator import SimulatedBackend


class _Clock(selectors.SelectSelector):
    """A selector that advances virtual time where a real one would sleep."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise UsageError("plan: the pipeline waits for something outside itself")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now

    def _write_to_self(self) -> None:
        """No other thread has to wake this loop."""


def argument_bytes(job: QueueJob) -> int:
    """Return the size of the arrays, frames and batches that a call is given."""
    sizes = (getattr(argument, "nbytes", 0) for argument in job.call[2])
    return sum(size for size in sizes if isinstance(size, int))


class _VirtualExecutor(Executor):
    """Chooses jobs as `Executor` does, but completes each on a timer and not on a thread.

    Where the running jobs want more of the host's cores than there are, all slow down alike.
    """

    def __init__(self, budget: int, clock: Callable[[], float], profile: Profile) -> None:
        super().__init__(budget, clock)
        self._profile = profile
        # A card's kernels leave the host's cores alone. Without a card, they are the same cores.
        self._cores = profile.cores if profile.memory is None else budget
        self._load: dict[QueueJob, float] = {}  # the cores that each job wants
        self._left: dict[QueueJob, float] = {}  # of the running ones: the seconds at full speed
        self._speed, self._since = 1.0, 0.0
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, job: QueueJob) -> None:
        load: float = job.threads
        if job.needs and self._profile.memory is None:
            # On the host it is the thread budget that a kernel waits for, and not its cores.
            (_, load), *job.needs = job.needs
        if job.op is None and (cost := self._profile.kernels.get(OWNER.get().name)) is not None:
            job.seconds += cost.per_byte * argument_bytes(job)
            load = max(load, cost.threads)
        self._load[job] = load
        super().submit(job)

    def withdraw(self, job: QueueJob) -> None:
        if job.started is None:
            self._load.pop(job, None)
        super().withdraw(job)

    def _dispatch(self) -> None:
        loop = asyncio.get_running_loop()
        passed, self._since = loop.time() - self._since, loop.time()
        for running in self._left:
            self._left[running] -= passed * self._speed
        while (job := self._start_next()) is not None:
            if self._load[job]:
                self._left[job] = job.seconds
            else:
                loop.call_later(job.seconds, self._complete, job)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._left:
            self._speed = min(1.0, self._cores / sum(map(self._load.__getitem__, self._left)))
            first = min(self._left, key=self._left.__getitem__)
            delay = max(0.0, self._left[first]) / self._speed
            self._timer = loop.call_later(delay, self._complete, first)

    def _complete(self, job: QueueJob) -> None:
        job.execute()
        with self._lock:
            job.done = True
            del self._load[job]
            self._left.pop(job, None)
            if not job.abandoned:
                self._release_resources(job)
            self._dispatch()
        run_callbacks(job)


def virtual_device(profile: Profile) -> Device:
    """Return a device for the running `VirtualLoop`. Its kernels compute no values."""
    clock = asyncio.get_running_loop().time
    real = Device(profile)
    backend = SimulatedBackend(real.profile, dry=True)
    backend._stands_for_host = real.uses_host_memory
    threads = real.profile.cores if real.uses_host_memory else real.threads
    device = Device(backend, threads=threads, clock=clock)
    device._executor = _VirtualExecutor(threads, clock, real.profile)
    return device
