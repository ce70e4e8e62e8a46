"""The device: where queues run and buffers live."""

import os
import time
from collections.abc import Callable
from typing import final

from streamkit._arguments import function, whole
from streamkit._errors import ArgumentError
from streamkit.device._buffer import DeviceBuffer
from streamkit.device._executor import Executor, Lane
from streamkit.device._host import HostBackend
from streamkit.device._queue import DeviceQueue


@final
class Device:
    """A simulated accelerator that does the real work on the CPU.

    It holds no thread and no memory until it is used, and needs no closing.

    Args:
        profile: `"host"` has one memory, no copies and no added delay.
        threads: How many calls of CPU-bound queues may run at once. The default is the number
            of cores that the process may use.
        clock: Gives the time in seconds for statistics, events and `FrameInfo.arrived`. It is
            called on any thread. Timeouts follow the event loop's clock.
    """

    def __init__(
        self,
        profile: str = "host",
        *,
        threads: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if profile != "host":
            raise ArgumentError(f"Device: profile must be 'host', not {profile!r}")
        function("Device", "clock", clock)
        self._threads = _usable_cores() if threads is None else whole("Device", "threads", threads)
        self._clock = clock
        self._executor = Executor(self._threads, clock)
        self._backend = HostBackend()

    def __repr__(self) -> str:
        return f"Device('host', threads={self._threads})"

    @property
    def threads(self) -> int:
        """The thread budget."""
        return self._threads

    @property
    def allocated(self) -> int:
        """The bytes in buffers that someone still holds, or holds a view of."""
        return self._backend.allocated

    def now(self) -> float:
        """Read the device's clock."""
        return self._clock()

    def queue(self, name: str = "queue", *, depth: int = 16, cpu_bound: bool = True) -> DeviceQueue:
        """Make a queue that holds at most `depth` unfinished calls.

        Say `cpu_bound=False` for calls that mostly wait, so that they stay outside the budget.
        """
        depth = whole("Device.queue", "depth", depth)
        return DeviceQueue(self._executor, Lane(budgeted=cpu_bound), name, depth)

    async def allocate(self, nbytes: int) -> DeviceBuffer:
        """Return a buffer of `nbytes`. The host profile never has to wait for one."""
        nbytes = whole("Device.allocate", "nbytes", nbytes)
        return DeviceBuffer(self._backend, self._backend.allocate(nbytes))


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
