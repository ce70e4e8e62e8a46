"""Finite memory, whose allocations wait."""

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
from streamkit.device.simulated._block import GUARD, Block
from streamkit.device.simulated._owner import OWNER, Owner
from streamkit.tensor import align_up


@dataclass
class Lease:
    """A live block. It has no owner once it has been handed to the app."""

    name: str
    size: int
    owner: Owner | None


class Waiter:
    def __init__(self, size: int, owner: Owner) -> None:
        self.size = size
        self.owner = owner
        self.error: DeviceMemoryError | None = None
        self.forced = False  # it must not yield any longer
        self.signal = Signal()
        self.wake = from_any_thread(self.signal.set)


class Memory:
    """A block gives its share back when it is freed or its last view dies, on any thread."""

    def __init__(self, profile: Profile, capacity: int, pool: HostPool, dry: bool) -> None:
        self.capacity = capacity
        self.used = self.peak = 0
        self.waiters: list[Waiter] = []
        self._profile = profile
        self._pool = pool
        self._dry = dry
        self._leases: dict[int, Lease] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()  # a collection may release a block while it is held
        reset_in_children(self)

    def reset_after_fork(self) -> None:
        """Also take back what the parent's runs hold, since nothing in the child will free it."""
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
        return self.fits(size) and not owner.yields(self.capacity - self.used - size)

    async def allocate(self, nbytes: int, name: str | None) -> Block:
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
            block = self._block(nbytes, lease.name)
        except BaseException:
            self._release(number)
            raise
        lease.name = block.name
        release = block.release = weakref.finalize(block, self._release, number)
        release.atexit = False
        block.disown = lambda: self._disown(lease)
        return block

    def shortage(self, size: int, owner: Owner, why: str) -> DeviceMemoryError:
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
            waiter.owner.waits(True)
            if not (waiter.error or waiter.forced or self.may_take(waiter.size, waiter.owner)):
                await waiter.signal.wait()
        finally:
            self.waiters.remove(waiter)
            waiter.owner.waits(False)
        if waiter.error is not None:
            raise waiter.error

    def _block(self, nbytes: int, name: str) -> Block:
        alignment, length = self._profile.alignment, align_up(nbytes, 8) + 2 * GUARD
        raw = self._pool.allocate(length + alignment)
        start = -(raw.ctypes.data + GUARD) % alignment
        block = Block(raw[start : start + length], nbytes, name, self._profile.mapped)
        if not self._dry:
            block.poison()
        return block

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
