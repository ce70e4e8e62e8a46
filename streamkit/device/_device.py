"""The device: where queues run and buffers live."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamkit._arguments import function, whole
from streamkit._errors import ArgumentError
from streamkit.device._buffer import DeviceBuffer
from streamkit.device._cores import usable_cores
from streamkit.device._executor import THREAD_NAME, Executor, JobSequence
from streamkit.device._faults import Faults
from streamkit.device._host import HostPool
from streamkit.device._profile import HOST, Profile
from streamkit.device._queue import DeviceQueue
from streamkit.device.simulated._owner import OWNER, Owner, attributed
from streamkit.device.simulated._simulator import Simulator
from streamkit.tensor import align_up


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceStats:
    """What a device has been asked to do. The host profile counts only its memory.

    Attributes:
        memory: The bytes in buffers now.
        peak_memory: The most bytes that have been in buffers at once.
        launches: The number of kernels launched.
        host_to_device: The number of copies in that direction.
        device_to_host: The number of copies in that direction.
        device_to_device: The number of copies within the device.
        copied_bytes: The total size of all the copies.
    """

    memory: int
    peak_memory: int
    launches: int = 0
    host_to_device: int = 0
    device_to_host: int = 0
    device_to_device: int = 0
    copied_bytes: int = 0


@final
class Device:
    """Supplies queues and memory. The real work is done on the CPU, even for a simulated card.

    A device holds no thread and no memory until it is used, and needs no closing.

    Args:
        profile: A `Profile`, or the name of one. "host" has one memory, no copies, no checks and
            no added delay. The others have a card's limits, and check that stages respect them.
        threads: The budget of cores that decoders, kernels and models share on the host. The
            default is the number that the process may use, by its affinity and its CPU quota.
        spare_memory: Keep about this many bytes of freed buffers for reuse, also between runs.
            This avoids page faults where many short runs share a device.
        faults: Failures to inject.
        clock: Gives the time in seconds for statistics, events and `FrameInfo.arrived`. The clock
            is called on any thread. Timeouts follow the event loop's clock.
    """

    def __init__(
        self,
        profile: str | Profile = "host",
        *,
        threads: int | None = None,
        spare_memory: int = 0,
        faults: Faults | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        profile = profile if isinstance(profile, Profile) else Profile.named(profile)
        if faults is not None and not isinstance(faults, Faults):
            raise ArgumentError(f"Device: faults must be a Faults, not {faults!r}")
        function("Device", "clock", clock)
        # A host device's own profile differs from the built-in one only in its cores.
        is_host = replace(profile, cores=HOST.cores) == HOST
        if threads is None:
            threads = profile.cores if is_host and profile != HOST else usable_cores()
        self._threads = whole("Device", "threads", threads)
        self._profile = replace(profile, cores=self._threads) if is_host else profile
        self._clock = clock
        self._executor = Executor(self._threads, clock)
        self._pool = HostPool(whole("Device", "spare_memory", spare_memory, least=0))
        self._simulator: Simulator | None = None
        if not is_host or faults is not None:
            self._simulator = Simulator(self._profile, faults, self._pool)

    def __repr__(self) -> str:
        only_named_host = self._profile.name == HOST.name and self._simulator is not None
        return f"<Device {self._profile.name!r}{', simulated' * only_named_host}>"

    @property
    def profile(self) -> Profile:
        """The device's profile. On the host, its `cores` is the thread budget."""
        return self._profile

    @property
    def threads(self) -> int:
        """The thread budget."""
        return self._threads

    def stats(self) -> DeviceStats:
        """Return a snapshot."""
        simulator = self._simulator
        counts = {} if simulator is None else dict(simulator.counts)
        counts.pop("host_to_host", None)
        if simulator is None or simulator.memory is None:
            return DeviceStats(memory=self._pool.allocated, peak_memory=self._pool.peak, **counts)
        return DeviceStats(
            memory=simulator.memory.used, peak_memory=simulator.memory.peak, **counts
        )

    def now(self) -> float:
        """Read the device's clock."""
        return self._clock()

    def queue(self, name: str = "queue", *, depth: int = 16, kernels: bool = True) -> DeviceQueue:
        """Make a queue that holds at most `depth` unfinished calls.

        Say `kernels=False` for calls that are the host's own work, such as I/O. They stay outside
        the thread budget, and the device neither checks nor delays them.
        """
        depth = whole("Device.queue", "depth", depth)
        simulator = self._simulator
        sequence = JobSequence(budgeted=kernels and simulator is None)
        if simulator is not None and kernels:
            sequence.channel = simulator.next_channel()
        return DeviceQueue(self, sequence, name, depth, simulator if kernels else None)

    async def allocate(self, nbytes: int, *, name: str | None = None) -> DeviceBuffer:
        """Return a buffer, waiting while the memory is full. If cancelled, nothing is held.

        Args:
            name: The buffer's name in the messages of failed checks.

        Raises:
            DeviceMemoryError: The buffer can never fit, or nothing in the run can free enough.
        """
        nbytes = whole("Device.allocate", "nbytes", nbytes)
        owner, memory = OWNER.get(), None
        if (simulator := self._simulator) is not None:
            simulator.request("allocate", attributed(f"the allocation of {nbytes:,} bytes"))
            memory = simulator.memory
        if memory is None:
            buffer = DeviceBuffer(self._pool.allocate(nbytes, owner.number))
        else:
            allocation = await memory.allocate(nbytes, name)
            buffer = DeviceBuffer(allocation.data, allocation, self._profile.alignment)
        owner.peak = max(owner.peak, self._held_by(owner))
        return buffer

    async def empty(self, *arrays: tuple[Sequence[int], DTypeLike]) -> list[NDArray[Any]]:
        """Allocate an array for each (shape, dtype), in one buffer, by the profile's rules."""
        plans, end = [], 0
        for shape, given in arrays:
            dtype = np.dtype(given)
            stored, nbytes = tuple(shape), math.prod(shape) * dtype.itemsize
            if self._simulator is not None:
                stored, nbytes = self._simulator.layout(shape, dtype)
            offset = align_up(end, self._profile.alignment)
            plans.append(
                (stored, dtype, offset, stored != tuple(shape) and tuple(map(slice, shape)))
            )
            end = offset + nbytes
        buffer = await self.allocate(max(end, 1))
        views = [(buffer.view(stored, dtype, offset=at), cut) for stored, dtype, at, cut in plans]
        return [view[cut] if cut else view for view, cut in views]

    def _held_by(self, owner: Owner) -> int:
        if self._simulator is None or self._simulator.memory is None:
            return self._pool.held_by(owner.number)
        return owner.held


# A default device lasts as long as a run refers to it. The key is its thread budget.
_defaults = weakref.WeakValueDictionary[int, Device]()


def default_device() -> Device:
    """Return the host device that all runs without one of their own share, so they share the cores.

    A run inside a stage's blocking call gets a new one, since that call may hold the whole budget.
    """
    if threading.current_thread().name == THREAD_NAME:
        return Device()
    cores = usable_cores()
    return _defaults.get(cores) or _defaults.setdefault(cores, Device(threads=cores))
