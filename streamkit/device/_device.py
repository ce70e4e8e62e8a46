"""The device: where queues run and buffers live."""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamkit._arguments import function, whole
from streamkit._errors import ArgumentError
from streamkit.device._buffer import DeviceBuffer
from streamkit.device._cores import usable_cores
from streamkit.device._device_array import DeviceArray, on_device, stored_shape
from streamkit.device._driver import Driver, needs_driver
from streamkit.device._executor import THREAD_NAME, Executor, JobSequence
from streamkit.device._faults import Faults
from streamkit.device._host_pool import HostPool
from streamkit.device._memory import Memory
from streamkit.device._owner import OWNER, Owner, attributed
from streamkit.device._profile import HOST, Profile
from streamkit.device._queue import DeviceQueue
from streamkit.device._stream import Stream
from streamkit.device.backends._choice import choose_backend
from streamkit.device.backends._protocol import Backend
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
        fallbacks: How many of the launches ran on the host, because the back end had no kernel for
            them. The copies that this took are not counted above.
    """

    memory: int
    peak_memory: int
    launches: int = 0
    host_to_device: int = 0
    device_to_host: int = 0
    device_to_device: int = 0
    copied_bytes: int = 0
    fallbacks: int = 0


@final
class Device:
    """Supplies queues and memory. A back end does the work: the host, a simulator or a real card.

    A device holds no thread and no memory until it is used, and needs no closing.

    Runs that are given no device share one, and so one budget of threads. Give a run a `Device()`
    of its own to keep it from waiting for the others. A forked child can use its parent's device
    and queues, but the parent's work and open runs stay the parent's.

    On a card, an upload is part of the stage that needs it, and a download is a stage of its own.
    When the memory is full, earlier stages leave room for later ones.

    Args:
        profile: A `Backend`, a `Profile`, or the name of either. "host" has one memory, no copies,
            no checks and no added delay. Other profiles are simulated on the CPU: they have a
            card's limits, and check that stages respect them. "opencl" is a real back end.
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
        profile: str | Profile | Backend = "host",
        *,
        threads: int | None = None,
        spare_memory: int = 0,
        faults: Faults | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if faults is not None and not isinstance(faults, Faults):
            raise ArgumentError(f"Device: faults must be a Faults, not {faults!r}")
        function("Device", "clock", clock)
        if threads is not None:
            threads = whole("Device", "threads", threads)
        self._pool = HostPool(whole("Device", "spare_memory", spare_memory, least=0))
        backend, self._threads = choose_backend(profile, threads, faults is not None, self._pool)
        self._backend, self._profile = backend, backend.profile
        self._clock = clock
        self._executor = Executor(self._threads, clock)
        # Without a driver, launches are plain calls that share the thread budget, and may be fused.
        self._driver: Driver | None = None
        if faults is not None or needs_driver(backend):
            self._driver = Driver(backend, faults)
        self._acts_as_host = self._driver is None or backend._stands_for_host
        capacity = self._profile.memory
        self._memory = None if capacity is None else Memory(backend, capacity)
        self._channels = itertools.count()

    def __repr__(self) -> str:
        only_named_host = self._profile.name == HOST.name and self._driver is not None
        kind = f", {self._backend._description}" if only_named_host else ""
        return f"<Device {self._profile.name!r}{kind}>"

    @property
    def backend(self) -> Backend:
        """The back end that does the device's work."""
        return self._backend

    @property
    def uses_host_memory(self) -> bool:
        """Whether the device's arrays are plain numpy arrays, which need no upload or download."""
        return self._memory is None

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
        counts = {} if self._driver is None else dict(self._driver.counts)
        if self._memory is None:
            return DeviceStats(memory=self._pool.allocated, peak_memory=self._pool.peak, **counts)
        return DeviceStats(memory=self._memory.used, peak_memory=self._memory.peak, **counts)

    def now(self) -> float:
        """Read the device's clock."""
        return self._clock()

    def queue(
        self,
        name: str = "queue",
        *,
        depth: int = 16,
        kernels: bool = True,
        pinned: bool = False,
        setup: Callable[[], object] | None = None,
    ) -> DeviceQueue:
        """Make a queue that holds at most `depth` unfinished calls.

        Args:
            kernels: Say False for calls that are the host's own work, such as I/O. They stay
                outside the thread budget, and the device neither checks nor delays them.
            pinned: Make all the queue's calls, also the deferred ones, on one thread of its own,
                which ends when the queue closes. A stuck call then holds up those after it.
            setup: Pins the queue, and is called on its thread before the first call. If `setup`
                raises, that call fails with its error, and the next call tries again.
        """
        depth = whole("Device.queue", "depth", depth)
        if setup is not None:
            function("Device.queue", "setup", setup)
        driver, pins = self._driver, self._backend.pins_queues
        pinned = pinned or setup is not None or (pins and kernels)
        sequence = JobSequence(budgeted=kernels and self._acts_as_host)
        if kernels:
            sequence.channel = next(self._channels)
        stream = None
        if pinned or driver is not None:
            stream = Stream(self._backend, name, pinned or pins, setup)
        return DeviceQueue(self, sequence, name, depth, stream, kernels=kernels, pinned=pinned)

    def holds(self, array: object) -> bool:
        """Whether `array` is in this device's own memory. It never is if `uses_host_memory`."""
        return on_device(array) and cast(DeviceArray, array).allocation.backend is self._backend

    def native(self, array: NDArray[Any]) -> Any:
        """Return the back end's own array for an array in device memory, and any other as it is.

        This is for results that were kept on the device. Hold `array` while you use the result.
        Nothing checks what is done with it.
        """
        return cast(DeviceArray, array).export() if on_device(array) else array

    async def allocate(self, nbytes: int, *, name: str | None = None) -> DeviceBuffer:
        """Return a buffer, waiting while the memory is full. If cancelled, nothing is held.

        Args:
            name: The buffer's name in the messages of failed checks.

        Raises:
            DeviceMemoryError: The buffer can never fit, or nothing in the run can free enough.
        """
        nbytes = whole("Device.allocate", "nbytes", nbytes)
        return await self._allocate(nbytes, name, [(0, nbytes)])

    async def empty(self, *arrays: tuple[Sequence[int], DTypeLike]) -> list[NDArray[Any]]:
        """Allocate an array for each (shape, dtype), in one buffer, by the profile's rules."""
        if self._driver is None and len(arrays) == 1:  # The host does this for every result.
            (shape, given), owner = arrays[0], OWNER.get()
            if (nbytes := math.prod(shape) * np.dtype(given).itemsize) > 0:
                array = np.ndarray(shape, given, self._pool.allocate(nbytes, owner.number))
                owner.peak = max(owner.peak, self._pool.held_by(owner.number))
                return [array]
        profile, plans, parts, end = self._profile, [], [], 0
        gap = 0 if self._memory is None else align_up(self._backend._guard_bytes, profile.alignment)
        for number, (shape, given) in enumerate(arrays):
            dtype = np.dtype(given)
            stored = tuple(shape) if self._driver is None else stored_shape(profile, shape, dtype)
            start = align_up(end, profile.alignment)
            end = start + math.prod(stored) * dtype.itemsize
            offset = start + number * gap
            parts.append((offset, end + number * gap))
            plans.append(
                (stored, dtype, offset, stored != tuple(shape) and tuple(map(slice, shape)))
            )
        buffer = await self._allocate(
            whole("Device.allocate", "nbytes", max(end, 1)), None, parts or [(0, 1)]
        )
        views = [(buffer.view(stored, dtype, offset=at), cut) for stored, dtype, at, cut in plans]
        return [view[cut] if cut else view for view, cut in views]

    async def _allocate(
        self, nbytes: int, name: str | None, parts: Sequence[tuple[int, int]]
    ) -> DeviceBuffer:
        owner = OWNER.get()
        if self._driver is not None:
            self._driver.inject_fault("allocate", attributed(f"the allocation of {nbytes:,} bytes"))
        if self._memory is None:
            buffer = DeviceBuffer(self._pool.allocate(nbytes, owner.number))
        else:
            allocation = await self._memory.allocate(nbytes, name, parts)
            buffer = DeviceBuffer(allocation.shadow, allocation, self._profile.alignment)
        owner.peak = max(owner.peak, self._held_by(owner))
        return buffer

    def _held_by(self, owner: Owner) -> int:
        return self._pool.held_by(owner.number) if self._memory is None else owner.held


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
