"""Checks that the host leaves the arrays of a `queue.copy` alone until it has awaited the copy."""

import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._arrays import arrays_in
from streamkit.device._call_site import call_site, calling_frame
from streamkit.device._device_array import on_device
from streamkit.device._errors import DeviceCheckError
from streamkit.device._look_ahead import find_early_use
from streamkit.device._op import Op
from streamkit.device._owner import OWNER, attributed, check_failed
from streamkit.device._work import Work

_FIX = "Await the copy's event first, as in `await (await queue.copy(target, source))`"


@dataclass(eq=False)
class PendingArray:
    """A host array that an operation uses, until that operation has been awaited.

    Attributes:
        label: The operation, as messages name it.
        of_copy: The operation is a `queue.copy`, and not a launch.
        checksum: That of a copy's source, while only the host could change them.
        likely_write: Where the program's text shows a write of the source, as " at file:line".
    """

    label: str
    array: NDArray[Any]
    is_written: bool
    of_copy: bool
    checksum: int | None = None
    likely_write: str = ""

    def check_unchanged(self) -> None:
        if self.checksum is not None and self.checksum != zlib.crc32(self.array.tobytes()):
            self.checksum = None
            where = self.likely_write or f" before the call{call_site()}"
            raise self.race(f"the host's write{where} did not wait for", _FIX)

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
            may_change = self._check_order(work.op, use, may_write=writes or not work.is_copy)
            if is_plain_copy:
                _look_ahead(use)
                if not (writes or may_change or work.op.follows_host_call):
                    use.checksum = zlib.crc32(array.tobytes())
            watched.append(use)
        return [] if is_awaited_at_once else watched

    def watch(self, op: Op, arrays: list[PendingArray]) -> None:
        if arrays:
            op.host_arrays = arrays
            ops, key = self._ops, id(op)
            ops[key] = weakref.ref(op, lambda _: ops.pop(key, None))
            if any(use.of_copy and use.is_written for use in arrays):
                OWNER.get().note_download(op)

    def _check_order(self, op: Op, use: PendingArray, may_write: bool) -> bool:
        """Fail if `use` races with another operation. Return whether one may still write it."""
        may_change, before = False, op.history()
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
                may_change |= other.is_written or not other.of_copy
        return may_change


def _look_ahead(use: PendingArray) -> None:
    frame = calling_frame()
    if frame is None or not (found := find_early_use(frame, use.array, reads_too=use.is_written)):
        return
    if found.is_certain:
        kind = "write" if found.writes else "read"
        raise use.race(f"the host's {kind} at {found.place} does not wait for", _FIX)
    use.likely_write = f" at {found.place}"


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
