"""An event loop and an executor on which time passes only by the profile's costs."""

import asyncio
import selectors
from typing import Any

from streamkit._errors import UsageError
from streamkit.device._device import Device
from streamkit.device._executor import Executor, QueueJob, run_callbacks
from streamkit.device._profile import Profile
from streamkit.device.backends.simulated._simulator import SimulatedBackend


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


class _VirtualExecutor(Executor):
    """Chooses jobs as `Executor` does, but completes each on a timer and not on a thread."""

    def _dispatch(self) -> None:
        while (job := self._start_next()) is not None:
            asyncio.get_running_loop().call_later(job.seconds, self._complete, job)

    def _complete(self, job: QueueJob) -> None:
        job.execute()
        with self._lock:
            job.done = True
            if not job.abandoned:
                self._release_resources(job)
            self._dispatch()
        run_callbacks(job)


def virtual_device(profile: Profile) -> Device:
    """Return a device for the running `VirtualLoop`. Its kernels compute no values."""
    clock = asyncio.get_running_loop().time
    real = Device(profile)
    device = Device(SimulatedBackend(real.profile, dry=True), threads=real.threads, clock=clock)
    device._executor = _VirtualExecutor(device.threads, clock)
    return device
