"""Pooled host memory: all there is on the default profile, and what the others are made of."""

import contextlib
import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_ALIGNMENT = 64
_SPARE_BLOCKS, _SPARE_BLOCKS_WHEN_KEEPING = 16, 1024


class HostPool:
    """Hands out pooled blocks. A block returns to the pool when its last view is gone.

    Views die on any thread and inside any lock, so the pool uses atomic operations only.

    Args:
        keep: The bytes of spare blocks that `trim` leaves.
    """

    def __init__(self, keep: int = 0) -> None:
        self._keep = keep
        most = _SPARE_BLOCKS_WHEN_KEEPING if keep else _SPARE_BLOCKS
        self._spare: deque[memoryview] = deque(maxlen=most)
        self._leases: dict[tuple[object, int], int] = {}
        self.peak = 0

    @property
    def allocated(self) -> int:
        return sum(self._leases.copy().values())

    def held_by(self, owner: int) -> int:
        return sum([size for (_, held), size in self._leases.copy().items() if held == owner])

    def allocate(self, nbytes: int, owner: int = 0) -> Bytes:
        block = self._reuse(nbytes)
        if block is None:
            if self._keep:
                self.trim()
            raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
            start = -raw.ctypes.data % _ALIGNMENT
            block = raw[start : start + nbytes].data
        # numpy makes every view of `root` refer to it, because its own base is not an array.
        root = np.frombuffer(block, np.uint8)
        lease = object(), owner
        self._leases[lease] = nbytes
        self.peak = max(self.peak, self.allocated)
        pool = weakref.ref(self._spare)
        weakref.finalize(root, _release, self._leases, lease, pool, block).atexit = False
        return root

    def trim(self) -> None:
        """Give spare blocks back to the system, the oldest first. With nothing to keep, those that
        are still in use follow when they are done."""
        if not self._keep:
            self._spare = deque(maxlen=_SPARE_BLOCKS)
            return
        excess = sum([block.nbytes for block in self._spare.copy()]) - self._keep
        with contextlib.suppress(IndexError):
            while excess > 0:
                excess -= self._spare.popleft().nbytes

    def _reuse(self, nbytes: int) -> memoryview | None:
        spare = self._spare
        with contextlib.suppress(IndexError):
            for _ in range(len(spare)):
                block = spare.pop()
                if block.nbytes == nbytes:
                    return block
                spare.appendleft(block)
        return None


def _release(
    leases: dict[tuple[object, int], int],
    lease: tuple[object, int],
    pool: "weakref.ref[deque[memoryview]]",
    block: memoryview,
) -> None:
    del leases[lease]
    if (spare := pool()) is not None:
        spare.append(block)
