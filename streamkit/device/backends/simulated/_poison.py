"""Finds reads of unwritten memory and writes out of bounds, by filling memory with a pattern."""

import numpy as np

from streamkit.device._allocation import Allocation
from streamkit.device._device_array import DeviceArray
from streamkit.device._host_pool import HostPool
from streamkit.tensor import align_up

GUARD = 64

# Fresh memory and the guards around it are filled with this pattern, which real data is most
# unlikely to contain.
_POISON = np.uint64(0xDEAD_7F3C_A5E1_FFC9)
_POISON_BYTES = np.full(GUARD // 8 + 1, _POISON).view(np.uint8)


class GuardedMemory:
    """A simulated card's block of memory.

    Attributes:
        raw: The guard bytes before, the data, and the guard bytes after, padded to whole words.
    """

    def __init__(self, pool: HostPool, nbytes: int, alignment: int) -> None:
        length = align_up(nbytes, 8) + 2 * GUARD
        block = pool.allocate(length + alignment)
        start = -(block.ctypes.data + GUARD) % alignment
        self.raw = block[start : start + length]

    def poison(self) -> None:
        self.raw.view(np.uint64).fill(_POISON)


def check_written(action: str, array: DeviceArray) -> None:
    """Fail if `array` covers any part of an aligned 8-byte word that has never been written."""
    if not array.size:
        return
    allocation, (start, end) = array.allocation, array.span()
    words = allocation.memory.raw[GUARD:].view(np.uint64)[start // 8 : (end + 7) // 8] == _POISON
    if words.any():
        offset = array.offset() - start // 8 * 8
        unwritten = np.ndarray(array.shape, bool, words.repeat(8), offset, array.strides)
        if unwritten.any():
            first = tuple(map(int, np.unravel_index(unwritten.argmax(), array.shape)))
            raise allocation.error(
                "unwritten read",
                action,
                f"reads element {first}, which nothing has written since {allocation.origin}",
                "Write all of the array first, or pass only the part that was written",
            )


def check_guards(action: str, allocation: Allocation) -> None:
    """Fail if the bytes before the buffer, or those after any of its arrays, have changed."""
    parts = allocation.parts
    guards = [("before the start", 0, 0)]
    guards += [("past the end", n, GUARD + end) for n, (_, end) in enumerate(parts)]
    guards += [("before the start", n, start) for n, (start, _) in enumerate(parts) if n]
    for side, number, at in guards:
        if allocation.memory.raw[at : at + GUARD].tobytes() != _guard_pattern(at):
            which = f"array {number} of " if len(parts) > 1 else ""
            raise allocation.error(
                "out of bounds",
                action,
                f"wrote {side} of {which}what {allocation.origin} made",
                "Keep the kernel within the array's shape and strides, or allocate more",
            )


def _guard_pattern(at: int) -> bytes:
    return _POISON_BYTES[at % 8 :][:GUARD].tobytes()
