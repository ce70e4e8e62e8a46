"""Checks that the host leaves the arrays of a `queue.copy` alone until it has awaited the copy.

numpy cannot report the use of a plain array. So a write is found by a checksum, and a download's
target holds poison until then, which makes an early read wrong every time.
"""

import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamkit.device._arrays import arrays_in
from streamkit.device._device_array import on_device
from streamkit.device._errors import DeviceCheckError
from streamkit.device._op import Op
from streamkit.device._owner import OWNER, attributed, call_site, check_failed
from streamkit.device._work import Work

_FIX = "Await the copy's event first, as in `await (await queue.copy(target, source))`"


class WithheldValues:
    """Takes a copy's values in place of its target, and hands them on once both sides are ready."""

    def __init__(self, target: NDArray[Any]) -> None:
        self.values = np.empty_like(target)
        self._target = target
        self._waits_for = {"device", "host"}
        self._lock = threading.Lock()

    def poison(self) -> None:
        target = self._target
        pattern = np.frombuffer(b"\xa5" * target.itemsize, target.dtype)[0]
        target[...] = np.nan if target.dtype.kind in "fc" else pattern

    def after(self, copy: Callable[[], object]) -> None:
        copy()
        self.ready("device")

    def ready(self, side: Literal["device", "host"]) -> None:
        with self._lock:
            if self._waits_for == {side}:
                np.copyto(self._target, self.values)
            self._waits_for.discard(side)


@dataclass(eq=False)
class PendingArray:
    """A host array that an operation uses, until that operation has been awaited.

    Attributes:
        label: The operation, as messages name it.
        of_copy: The operation is a `queue.copy`, and not a launch.
        checksum: That of a copy's array, while only the host could change it.
        download: Set while the array is a copy's target, and holds poison.
    """

    label: str
    array: NDArray[Any]
    is_written: bool
    of_copy: bool
    checksum: int | None = None
    download: WithheldValues | None = None

    def check_unchanged(self) -> None:
        """Call this whenever the array is needed: by the host, or by a later operation."""
        is_changed = self.checksum is not None and self.checksum != zlib.crc32(self.array.tobytes())
        if (download := self.download) is not None:
            self.download = self.checksum = None
            download.ready("host")
        if is_changed:
            self.checksum = None
            raise self.race(f"the host's write before the call{call_site()} did not wait for", _FIX)

    def race(self, action: str, fix: str) -> DeviceCheckError:
        name = f"the host's {self.array.dtype} {self.array.shape} array"
        return check_failed("race", f"on {name}, {action} {self.label}. {fix}.")


class HostArrayChecks:
    """Knows the host arrays of one device's operations that have not been awaited."""

    def __init__(self) -> None:
        self._ops: dict[int, weakref.ref[Op]] = {}

    def check(self, work: Work, is_awaited_at_once: bool) -> list[PendingArray]:
        """Check the host arrays of `work`, and return those to give to `watch`."""
        is_plain_copy = work.is_copy and not is_awaited_at_once
        watched = []
        for array, writes in work.host_uses:
            use = PendingArray(work.op.label, array, writes, is_plain_copy)
            # A launch can write a host array without saying so.
            others = self._check_order(work.op, use, may_write=writes or not work.is_copy)
            if is_plain_copy and not work.op.follows_host_call:
                if not (writes or any(other.is_written or not other.of_copy for other in others)):
                    use.checksum = zlib.crc32(array.tobytes())
                elif writes and work.uses and not others and array.flags.writeable:
                    use.download = download = WithheldValues(array)
                    work.pairs[0] = download.values, work.pairs[0][1]
                    work.call = partial(download.after, work.call)
            watched.append(use)
        return [] if is_awaited_at_once else watched

    def watch(self, op: Op, arrays: list[PendingArray]) -> None:
        for use in arrays:
            if use.download is not None:
                use.download.poison()
                use.checksum = zlib.crc32(use.array.tobytes())
        if arrays:
            op.host_arrays = arrays
            ops, key = self._ops, id(op)
            ops[key] = weakref.ref(op, lambda _: ops.pop(key, None))
            if any(use.of_copy and use.is_written for use in arrays):
                OWNER.get().note_download(op)

    def _check_order(self, op: Op, use: PendingArray, may_write: bool) -> list[PendingArray]:
        """Fail if `use` races with another operation. Return the uses that it overlaps."""
        others, before = [], op.history()
        for earlier in (reference() for reference in self._ops.copy().values()):
            for other in () if earlier is None else earlier.host_arrays:
                if not np.shares_memory(use.array, other.array):
                    continue
                is_conflict = use.is_written or other.is_written
                if is_conflict and (use.of_copy or other.of_copy) and earlier not in before:
                    fix = "Await that operation's event first, or pass it in after="
                    raise other.race(f"{op.label} is not ordered by any event after", fix)
                other.check_unchanged()
                if may_write:
                    other.checksum = None
                others.append(other)
        return others


def hand_over(earlier: Iterable[Op | None]) -> None:
    """Stop comparing the sources of these copies, since a call after them may refill those."""
    for op in Op("", earlier).history():
        for use in op.host_arrays:
            use.check_unchanged()
            use.checksum = None


def check_passed_on(item: Any, copies: Iterable[Op], event_type: type) -> None:
    """Fail if `item` holds the target of one of `copies`, and no event to await it by."""
    members = [item, *getattr(item, "__dict__", {}).values()]
    if event_type in map(type, arrays_in(members, also=(event_type,))):
        return
    arrays = [array for array in arrays_in(item) if not on_device(array)]
    for use in (use for op in copies for use in op.host_arrays):
        if use.is_written and any(np.shares_memory(use.array, array) for array in arrays):
            raise use.race(f"{attributed('the emit')} did not wait for", _FIX)
