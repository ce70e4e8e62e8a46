"""The finite memory of a device. An allocation waits while the memory is full."""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from streamkit.device._after_fork import reset_in_children
from streamkit.device._allocation import Allocation
from streamkit.device._errors import DeviceMemoryError
from streamkit.device._loop import Signal, from_any_thread
from streamkit.device._owner import OWNER, Owner
from streamkit.device.backends._protocol import Backend
from streamkit.tensor import align_up


@dataclass
class Lease:
    """The record of a live allocation. Its owner is None once it has been handed to the app."""

    name: str
    size: int
    owner: Owner | None
    origin: str = "the allocation"
    free: Callable[[], None] | None = None


class Waiter:
    """An allocation that is waiting for memory."""

    def __init__(self, size: int, owner: Owner) -> None:
        self.size = size
        self.owner = owner
        self.error: DeviceMemoryError | None = None
        # Set when the allocation must go ahead, even though its owner would hold back.
        self.forced = False
        self.signal = Signal()
        self.wake = from_any_thread(self.signal.set)


class Memory:
    """Tracks a device's memory. Any thread may release an allocation, by freeing or dropping it."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self.capacity = capacity
        self.used = self.peak = 0
        self.waiters: list[Waiter] = []
        self._backend = backend
        self._profile = backend.profile
        self._leases: dict[int, Lease] = {}
        self._numbers = itertools.count(1)
        # The lock is re-entrant, because the garbage collector may release memory while it is held.
        self._lock = threading.RLock()
        reset_in_children(self)

    def reset_after_fork(self) -> None:
        """Replace the lock, and free the memory that the parent's runs hold."""
        self._lock, self.waiters = threading.RLock(), []
        self._leases = {
            number: lease
            for number, lease in self._leases.copy().items()
            if lease.owner is None or lease.owner.run is None
        }
        self.used = sum(lease.size for lease in self.leases())

    def leases(self) -> list[Lease]:
        return list(self._leases.copy().values())

    def fits(self, size: int) -> bool:
        return self.used + size <= self.capacity

    def may_take(self, size: int, owner: Owner) -> bool:
        return self.fits(size) and not owner.should_hold_back(self.capacity - self.used - size)

    async def allocate(
        self, nbytes: int, name: str | None, parts: Sequence[tuple[int, int]]
    ) -> Allocation:
        """Allocate room for `parts`, which counts as `nbytes`, since guard bytes are free."""
        size, owner = align_up(nbytes, self._profile.alignment), OWNER.get()
        if size > self.capacity:
            raise self.shortage(size, owner, "can never fit")
        owner.largest, forced = max(owner.largest, size), False
        while not ((forced or self.may_take(size, owner)) and self._reserve(size)):
            await self._wait(waiter := Waiter(size, owner))
            forced = waiter.forced
        number = next(self._numbers)
        title = f"buffer {number if name is None else repr(name)} ({nbytes:,} bytes)"
        lease = Lease(title, size, owner)
        with self._lock:
            self._leases[number] = lease
            owner.held += size
        try:
            allocation = Allocation(self._backend, parts, title)
        except BaseException as error:
            self._release(number)
            if isinstance(error, MemoryError) and not isinstance(error, DeviceMemoryError):
                raise self.shortage(size, owner, "were refused by the driver") from error
            raise
        lease.origin, lease.free = allocation.origin, partial(self._backend.free, allocation.memory)
        release = allocation.release = weakref.finalize(allocation, self._release, number)
        release.atexit = False
        allocation.disown = lambda: self._disown(lease)
        return allocation

    def shortage(self, size: int, owner: Owner, why: str) -> DeviceMemoryError:
        """Return the error for an allocation that cannot be served, naming who holds the memory."""
        held: Counter[str] = Counter()
        for lease in self.leases():
            held["the app" if lease.owner is None else repr(lease.owner.name)] += lease.size
        holders = ", ".join(f"{nbytes:,} from {name}" for name, nbytes in held.most_common())
        return DeviceMemoryError(
            f"{size:,} bytes for {owner.name!r} {why}: the {self._profile.name!r} device has "
            f"{self.capacity:,} bytes, and holds {holders or 'nothing'}"
        )

    async def _wait(self, waiter: Waiter) -> None:
        self.waiters.append(waiter)
        try:
            waiter.owner.set_waiting(True)
            if not (waiter.error or waiter.forced or self.may_take(waiter.size, waiter.owner)):
                await waiter.signal.wait()
        finally:
            self.waiters.remove(waiter)
            waiter.owner.set_waiting(False)
        if waiter.error is not None:
            raise waiter.error

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if not self.fits(size):
                return False
            self.used += size
            self.peak = max(self.peak, self.used)
            return True

    def _disown(self, lease: Lease) -> None:
        with self._lock:
            owner, lease.owner = lease.owner, None
            if owner is not None:
                owner.held -= lease.size

    def _release(self, number: int) -> None:
        if (lease := self._leases.get(number)) is None:
            return
        free, lease.free = lease.free, None
        try:
            if free is not None:
                free()
        finally:
            del free
            with self._lock:
                del self._leases[number]
                self.used -= lease.size
                self._disown(lease)
            for waiter in list(self.waiters):
                waiter.wake()
