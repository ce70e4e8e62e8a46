"""Turns a launch or a copy into a job that is checked, competes for the card, and takes time."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit._errors import ArgumentError
from streamkit.device._arrays import arrays_in, frozen, map_arrays
from streamkit.device._errors import raise_for
from streamkit.device._executor import Resource
from streamkit.device._faults import FaultInjector, Faults, RequestKind
from streamkit.device._host import HostPool
from streamkit.device._profile import Profile
from streamkit.device.simulated._allocation import Op
from streamkit.device.simulated._array import DeviceArray, on_device
from streamkit.device.simulated._memory import Memory
from streamkit.device.simulated._owner import OWNER, attributed
from streamkit.tensor import align_up

# An array that an operation uses, and whether the operation writes it.
Use = tuple[DeviceArray, bool]


@dataclass(frozen=True, slots=True)
class Launch:
    """What `DeviceQueue.launch` is told about a kernel."""

    writes: object = ()
    kernel: str | None = None
    cores: int = 1
    channel: int | None = None
    reformats: bool = False


@dataclass(frozen=True, slots=True)
class Work:
    """A checked launch or copy, ready to be queued, with the resources and time that it needs."""

    call: Callable[[], Any]
    op: Op
    needs: tuple[tuple[Resource, int], ...]
    seconds: float


class Simulator:
    """The state of one simulated card.

    Attributes:
        dry: Values are neither computed nor checked; only sizes and time count.
        meter: Called with each kernel's name, its bytes and the CPU seconds that it took.
    """

    def __init__(
        self, profile: Profile, faults: Faults | None, pool: HostPool, dry: bool = False
    ) -> None:
        self.profile = profile
        self.dry = dry
        self.memory = None if profile.memory is None else Memory(profile, profile.memory, pool, dry)
        self.meter: Callable[[str, int, float], None] | None = None
        self.counts: Counter[str] = Counter()
        self._injector = FaultInjector(faults)
        self._cores = Resource(profile.cores)
        self._channels = [Resource(1) for _ in range(profile.memory_channels)]
        self._last_channel = 0

    def request(self, request: RequestKind, action: str) -> None:
        """Raise a `DeviceError` if the injected faults fail this request."""
        raise_for(self._injector.status(request, OWNER.get().name), action)

    def next_channel(self) -> int:
        """Return the memory channel for a new queue, spreading the queues over the channels."""
        self._last_channel += 1
        return self._last_channel - 1

    def launch(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        how: Launch,
        queue: str,
        earlier: Sequence[Op | None],
    ) -> Work:
        """Check a launch of `fn(*args)`, and return the work that does it."""
        profile, name = self.profile, how.kernel or OWNER.get().name
        function = how.kernel or getattr(fn, "__name__", "a kernel")
        op = Op(attributed(f"the launch of {function} on queue {queue!r}"), earlier)
        written, given = arrays_in(how.writes), arrays_in(args)
        is_written = {id(array) for array in written}
        arrays = [(array, id(array) in is_written) for array in given]
        if not is_written <= {id(array) for array in given}:
            raise ArgumentError(f"{op.label}: what it writes must be among its arguments")
        uses = [use for use in arrays if on_device(use[0])]
        for array, writes in uses:
            self._check_alignment(op, array, channels_too=not (writes or how.reformats))
        self._check_and_record_uses(op, uses, "launch")
        self.counts["launches"] += 1

        cores, nbytes = min(how.cores, profile.cores), sum(array.nbytes for array in given)
        seconds = profile.launch + profile.kernels.get(name, profile.kernel)._of(nbytes) / cores
        needs = [(self._cores, cores)]
        if how.channel is not None:
            needs.append((self._channels[how.channel % profile.memory_channels], 1))

        def resolve(array: Any) -> Any:
            if not on_device(array):
                return array
            return array.memory if id(array) in is_written else frozen(array.memory)

        def wrap(array: Any) -> Any:
            holders = (
                a.allocation for a, _ in uses if np.may_share_memory(array, a.allocation.data)
            )
            holder = None if on_device(array) else next(holders, None)
            return array if holder is None else DeviceArray(holder, array)

        def kernel() -> Any:
            started = time.thread_time()
            result = fn(*map_arrays(args, resolve)) if uses else fn(*args)
            if self.meter is not None:
                self.meter(name, nbytes, time.thread_time() - started)
            return map_arrays(result, wrap) if uses else result

        call = _nothing if self.dry and written else kernel
        return Work(self._with_checks(call, op, uses, seconds), op, tuple(needs), seconds)

    def copy(
        self,
        pairs: Sequence[tuple[Any, Any]],
        queue: str,
        channel: int,
        earlier: Sequence[Op | None],
    ) -> Work:
        """Check a copy of each (target, source) pair, and return the work that does it."""
        op = Op(attributed(f"the copy on queue {queue!r}"), earlier)
        uses = [
            (a, a is target) for target, source in pairs for a in (target, source) if on_device(a)
        ]
        self._check_and_record_uses(op, uses, "copy")
        nbytes = sum(source.nbytes for _, source in pairs)
        kind = "_to_".join("device" if on_device(array) else "host" for array in pairs[0][::-1])
        self.counts[kind] += 1
        self.counts["copied_bytes"] += nbytes

        def copy() -> None:
            for pair in pairs:
                np.copyto(*(array.memory if on_device(array) else array for array in pair))

        seconds = self.profile.transfer._of(nbytes)
        needs = ((self._channels[channel % self.profile.memory_channels], 1),)
        return Work(
            self._with_checks(_nothing if self.dry else copy, op, uses, seconds), op, needs, seconds
        )

    def layout(self, shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[tuple[int, ...], int]:
        """Return the shape to store an array in, with any padding, and the bytes that it takes."""
        if _is_plane(len(shape), dtype):
            rows, row = self.profile.height_alignment, self.profile.row_alignment
            shape = (*shape[:-2], align_up(shape[-2], rows), align_up(shape[-1], row))
        return tuple(shape), math.prod(shape) * dtype.itemsize

    def _check_alignment(self, op: Op, array: DeviceArray, channels_too: bool) -> None:
        memory, rows = array.memory, self.profile.row_alignment
        if (
            _is_plane(memory.ndim, memory.dtype)
            and memory.shape[-2] > 1
            and memory.strides[-2] % rows
        ):
            rule = f"rows {memory.strides[-2]} bytes apart, not a multiple of {rows}"
            raise array.allocation.misaligned(op.label, f"{rule}; Device.empty pads them")
        if channels_too and memory.ndim == 4 and memory.size:
            padded = self.profile.aligned_channels(memory.shape[3])
            if padded != memory.shape[3]:
                rule = (
                    f"{memory.shape[3]} channels on its last axis, which must be padded to {padded}"
                )
                raise array.allocation.misaligned(op.label, rule)

    def _check_and_record_uses(self, op: Op, uses: Sequence[Use], request: RequestKind) -> None:
        if not self.dry:
            for array, writes in uses:
                array.allocation.check_use(op, array.memory, writes)
        self.request(request, op.label)
        if not self.dry:
            for array, writes in uses:
                array.allocation.record_use(op, array.memory, writes)

    def _with_checks(
        self, call: Callable[[], Any], op: Op, uses: Sequence[Use], seconds: float
    ) -> Callable[[], Any]:
        """Wrap `call` to check its inputs and then the guard bytes, and to take `seconds`."""

        def guarded() -> Any:
            if self.dry:
                return call()
            due = time.perf_counter() + seconds
            for array, writes in uses:
                if not writes:
                    array.allocation.check_written(op.label, array.memory)
            result = call()
            for allocation in {array.allocation for array, _ in uses}:
                allocation.check_guards(op.label)
            if (left := due - time.perf_counter()) > 0:
                time.sleep(left)
            return result

        return guarded


def _is_plane(ndim: int, dtype: np.dtype[Any]) -> bool:
    return ndim in (2, 3) and dtype == np.uint8


def _nothing() -> None:
    pass
