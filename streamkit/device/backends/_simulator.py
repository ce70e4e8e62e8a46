"""A card that is imitated on the CPU, with a profile's costs and with checks on the values."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._allocation import Allocation
from streamkit.device._device_array import DeviceArray
from streamkit.device._executor import Resource
from streamkit.device._host_pool import HostPool
from streamkit.device._op import Op
from streamkit.device._profile import Profile
from streamkit.device._work import Use, Work
from streamkit.device.backends._protocol import Backend, Launch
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


class SimulatedBackend(Backend):
    """A back end whose arrays are numpy's, and whose kernels are the stages' own functions.

    Attributes:
        dry: Values are neither computed nor checked; only sizes and time count.
    """

    copies_strided = True
    _description = "simulated"
    _guard_bytes = GUARD

    def __init__(self, profile: Profile, pool: HostPool | None = None, dry: bool = False) -> None:
        self.profile = profile
        self.dry = dry
        self._checks_host_arrays = profile.memory is not None and not dry
        self._pool = pool or HostPool()
        self._cores = Resource(profile.cores)
        self._channels = [Resource(1) for _ in range(profile.memory_channels)]

    def allocate(self, nbytes: int) -> GuardedMemory:
        memory = GuardedMemory(self._pool, nbytes, self.profile.alignment)
        if not self.dry:
            memory.poison()
        return memory

    def view(
        self,
        memory: GuardedMemory,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        offset: int,
        strides: tuple[int, ...],
    ) -> NDArray[Any]:
        return np.ndarray(shape, dtype, memory.raw, GUARD + offset, strides)

    def copy(self, queue: None, target: NDArray[Any], source: NDArray[Any]) -> None:
        np.copyto(target, source)

    def launch(self, queue: None, launch: Launch) -> None:
        launch.result = launch.fn(*launch.args)

    def _admit(self, work: Work) -> None:
        profile = self.profile
        if work.is_copy:
            work.seconds = profile.transfer._of(work.nbytes)
        else:
            cores = min(work.cores, profile.cores)
            cost = profile.kernels.get(work.name, profile.kernel)
            work.seconds = profile.launch + cost._of(work.nbytes) / cores
            work.needs.append((self._cores, cores))
        if work.channel is not None:
            work.needs.append((self._channels[work.channel % profile.memory_channels], 1))
        if not self.dry:
            work.call = partial(_run_checked, work.call, work.op, work.uses, work.seconds)
        elif any(writes for _, writes in (*work.uses, *work.host_uses)):
            work.call = partial(_nothing, work.uses)

    def _check_host_read(self, action: str, array: DeviceArray) -> None:
        if not self.dry:
            check_written(action, array)


def _run_checked(call: Callable[[], Any], op: Op, uses: Sequence[Use], seconds: float) -> Any:
    """Check the inputs of `call`, make it, check the guard bytes, and wait out its `seconds`."""
    due = time.perf_counter() + seconds
    for array, writes in uses:
        if not writes:
            check_written(op.label, array)
    result = call()
    for allocation in {array.allocation for array, _ in uses}:
        check_guards(op.label, allocation)
    if (left := due - time.perf_counter()) > 0:
        time.sleep(left)
    return result


def _nothing(uses: Sequence[Use]) -> None:
    """Stands for work in a dry run. The argument keeps the memory held, as the work would."""
