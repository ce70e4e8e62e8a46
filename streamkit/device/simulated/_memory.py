"""The finite memory of a simulated card. An allocation waits while the memory is full."""

import itertools
import threading
import weakref
from collections import Counter
from dataclasses import dataclass

from streamkit.device._after_fork import reset_in_children
from streamkit.device._errors import DeviceMemoryError
from streamkit.device._host import HostPool
from streamkit.device._loop import Signal, from_any_thread
from streamkit.device._profile import Profile
from streamkit.device.simulated._allocation import GUARD, Allocation
from streamkit.device.simulated._owner import OWNER, Owner
from streamkit.tensor import align_up


@dataclass
class Lease:
    """The record of a live allocation. Its owner is None once it has been handed to the app."""

    name: str
    size: int
    owner: Owner | None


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
    """Tracks a card's memory. Any thread may release an allocation, by freeing or dropping it."""

    def __init__(self, profile: Profile, capacity: int, pool: HostPool, dry: bool) -> None:
        self.capacity = capacity
        self.used = self.peak = 0
        self.waiters: list[Waiter] = []
        self._profile = profile
        self._pool = pool
        self._dry = dry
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

    async def allocate(self, nbytes: int, name: str | None) -> Allocation:
        size, owner = align_up(nbytes, self._profile.alignment), OWNER.get()
        if size > self.capacity:
            raise self.shortage(size, owner, "can never fit")
        owner.largest, forced = max(owner.largest, size), False
        while not ((forced or self.may_take(size, owner)) and self._reserve(size)):
            await self._wait(waiter := Waiter(size, owner))
            forced = waiter.forced
        number = next(self._numbers)
        lease = Lease(f"buffer {number if name is None else repr(name)}", size, owner)
        with self._lock:
            self._leases[number] = lease
            owner.held += size
        try:
            allocation = self._new_allocation(nbytes, lease.name)
        except BaseException:
            self._release(number)
            raise
        lease.name = allocation.name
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

    def _new_allocation(self, nbytes: int, name: str) -> Allocation:
        alignment, length = self._profile.alignment, align_up(nbytes, 8) + 2 * GUARD
        raw = self._pool.allocate(length + alignment)
        start = -(raw.ctypes.data + GUARD) % alignment
        allocation = Allocation(raw[start : start + length], nbytes, name, self._profile.mapped)
        if not self._dry:
            allocation.poison()
        return allocation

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
        with self._lock:
            if (lease := self._leases.pop(number, None)) is not None:
                self.used -= lease.size
                self._disown(lease)
        for waiter in list(self.waiters):
            waiter.wake()
