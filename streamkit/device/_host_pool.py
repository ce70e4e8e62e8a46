"""Pooled host memory. A device without memory of its own gives out its buffers from here."""

import contextlib
import threading
import weakref
from collections import deque
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamkit.device._after_fork import reset_in_children

Bytes = NDArray[np.uint8]

_ALIGNMENT = 64
# numpy asks Linux for huge pages from 4 MiB on. The first touch of those is several times quicker.
_HUGE_PAGE = 1 << 21
_SPARE_BLOCKS, _SPARE_BLOCKS_WHEN_KEEPING = 16, 1024
# One launch may fill many small blocks, so more of those are kept.
_SMALL_SPARE_BLOCKS, _SMALL_BYTES = 64, 1_000_000
# A weak reference calls back only while something keeps it alive.
_loans: dict[int, object] = {}


class HostPool:
    """Hands out blocks of memory. A block returns to the pool when its last view is gone.

    The last view may be collected on any thread, even while that thread holds the pool's lock. So
    a release only appends the owner's number and the size to a deque, and the totals catch up when
    they are next read.

    Args:
        keep: The bytes of spare blocks that `trim` leaves.
    """

    def __init__(self, keep: int = 0) -> None:
        self._keep = keep
        self._spare: deque[memoryview] = deque()
        self._lock = threading.Lock()
        self._allocated = self.peak = 0
        self._held: dict[int, int] = {}
        self._released: deque[tuple[int, int]] = deque()
        reset_in_children(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()

    @property
    def allocated(self) -> int:
        with self._lock:
            self._subtract_released()
            return self._allocated

    def held_by(self, owner: int) -> int:
        """Return the bytes in use that were allocated by the owner with this number."""
        with self._lock:
            self._subtract_released()
            return self._held.get(owner, 0)

    def allocate(self, nbytes: int, owner: int = 0) -> Bytes:
        block = self._reuse(nbytes)
        if block is None:
            if self._keep:
                self.trim()
            alignment = _HUGE_PAGE if nbytes >= 2 * _HUGE_PAGE else _ALIGNMENT
            raw = np.empty(nbytes + alignment, np.uint8)
            start = -raw.ctypes.data % alignment
            block = raw[start : start + nbytes].data
        # numpy makes every view of `root` refer to `root`, because its base is not an array. So the
        # callback below runs only when the last view is gone.
        root = np.frombuffer(block, np.uint8)
        with self._lock:
            self._subtract_released()
            self._allocated += nbytes
            self._held[owner] = self._held.get(owner, 0) + nbytes
            self.peak = max(self.peak, self._allocated)
        most = _SMALL_SPARE_BLOCKS if nbytes <= _SMALL_BYTES else _SPARE_BLOCKS
        most = _SPARE_BLOCKS_WHEN_KEEPING if self._keep else most
        release = partial(_release, self._released, owner, weakref.ref(self._spare), block, most)
        loan = weakref.ref(root, release)
        _loans[id(loan)] = loan
        return root

    def trim(self) -> None:
        """Give spare blocks back to the system, the oldest first, until `keep` bytes are left.

        If `keep` is zero, the blocks that are still in use will not return to the pool either.
        """
        if not self._keep:
            self._spare = deque()
            return
        excess = sum([block.nbytes for block in self._spare.copy()]) - self._keep
        with contextlib.suppress(IndexError):
            while excess > 0:
                excess -= self._spare.popleft().nbytes

    def _subtract_released(self) -> None:
        while self._released:
            owner, nbytes = self._released.popleft()
            self._allocated -= nbytes
            if left := self._held.pop(owner, 0) - nbytes:
                self._held[owner] = left

    def _reuse(self, nbytes: int) -> memoryview | None:
        spare = self._spare
        for _ in range(len(spare)):
            try:
                block = spare.pop()
            except IndexError:  # Another thread took the last.
                break
            if block.nbytes == nbytes:
                return block
            spare.appendleft(block)
        return None


def _release(
    released: deque[tuple[int, int]],
    owner: int,
    pool: "weakref.ref[deque[memoryview]]",
    block: memoryview,
    most: int,
    loan: object,
) -> None:
    del _loans[id(loan)]
    released.append((owner, block.nbytes))
    if (spare := pool()) is not None:
        spare.append(block)
        if len(spare) > most:
            with contextlib.suppress(IndexError):
                for _ in range(len(spare) - most):
                    spare.popleft()
