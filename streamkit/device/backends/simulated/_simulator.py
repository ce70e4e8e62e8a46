"""A card that is imitated on the CPU, with a profile's costs and with checks on the values."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._device_array import DeviceArray
from streamkit.device._executor import Resource
from streamkit.device._host_pool import HostPool
from streamkit.device._op import Op
from streamkit.device._profile import Profile
from streamkit.device._work import Use, Work
from streamkit.device.backends._protocol import Backend, Launch
from streamkit.device.backends.simulated._poison import (
    GUARD,
    GuardedMemory,
    check_guards,
    check_written,
)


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
