"""One allocation in a device's own memory, and the checks on its use, for every back end."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._errors import DeviceCheckError
from streamkit.device._op import Op
from streamkit.device._owner import OWNER, Owner, attributed, check_failed
from streamkit.device.backends._protocol import Backend

_AWAIT = "Await that operation's event first"
_FREE_LATER = "Free the buffer after its last use, or drop it and let it free itself"
_FLUSH = "Call the buffer's flush() after writing"
_MOST_EMITTED = 256


class Allocation:
    """The memory of one buffer, with a record of who has used it.

    Attributes:
        memory: What the back end's `allocate` returned.
        shadow: Host memory of the same size. numpy works out the shapes and strides of views on
            it. Its pages are first touched if a function has to run on a copy of the buffer.
        parts: The first byte and the end of each array that the buffer was allocated for.
        origin: The allocation, as messages name it.
        write_lock: Held while the buffer is written, if the back end copies only contiguous arrays.
        release: Gives the memory back to the device. Calling it again does nothing.
        disown: Makes the memory the app's, so that it does not count as a stage's leak.
    """

    def __init__(self, backend: Backend, parts: Sequence[tuple[int, int]], name: str) -> None:
        self.backend = backend
        self.parts = parts
        self.name = name
        self.origin = attributed("the allocation")
        self.shadow = np.empty(max(parts[-1][1], 1), np.uint8)
        self.address: int = self.shadow.ctypes.data
        self.write_lock = threading.Lock()
        self.release: Callable[[], object] = lambda: None
        self.disown: Callable[[], object] = lambda: None
        self._freed: str | None = None
        self._unflushed: str | None = None
        # The latest write by the device that the host's cache has not seen yet.
        self._stale: Op | None = None
        self._uses: list[tuple[Op, NDArray[Any], bool]] = []
        # The latest parts that were passed on: by which stage's number, and where.
        self._emitted: deque[tuple[int, NDArray[Any], str]] = deque(maxlen=_MOST_EMITTED)
        self.memory = backend.allocate(len(self.shadow))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Allocation":
        """This needs a back end whose memory Python can copy. The copy is not counted."""
        twin = copy.copy(self)
        twin.memory = copy.deepcopy(self.memory, memo)
        twin.shadow = self.shadow.copy()
        twin.address = twin.shadow.ctypes.data
        twin.release = twin.disown = lambda: None
        twin._uses, twin._emitted = [], deque(maxlen=_MOST_EMITTED)
        return twin

    def bytes_view(self, start: int, end: int) -> Any:
        """Return the back end's array of these bytes."""
        return self.backend.view(self.memory, (end - start,), np.dtype(np.uint8), start, (1,))

    def free(self) -> None:
        action = attributed("the free")
        if self._freed is not None:
            raise self.error("double free", action, f"follows {self._freed}", "Free it only once")
        for op, _, _ in self._uses:
            if not op.awaited:
                raise self.error("use after free", action, f"did not wait for {op.label}", _AWAIT)
        self._freed = action
        self.release()

    def flush(self) -> None:
        self.check_live(attributed("the flush"))
        self.backend.flush(self.memory)
        self._unflushed = None

    def invalidate(self) -> None:
        action = attributed("the invalidate")
        self.check_live(action)
        if self._unflushed is not None:
            raise self.error("missing flush", action, f"would throw away {self._unflushed}", _FLUSH)
        if self._stale is not None and not self._stale.awaited:
            raise self.error("race", action, f"did not wait for {self._stale.label}", _AWAIT)
        self.backend.invalidate(self.memory)
        self._stale = None

    def check_live(self, action: str) -> None:
        if self._freed is not None:
            raise self.error("use after free", action, f"follows {self._freed}", _FREE_LATER)

    def use_on_host(self, action: str, view: NDArray[Any], writes: bool) -> None:
        self.check_live(action)
        if not self.backend.profile.mapped:
            fix = "Copy it with queue.download, or give it to a launch as an argument"
            raise self.error("host access", action, f"cannot reach what {self.origin} made", fix)
        self._check_order(action, view, writes, None)
        if writes:
            self._unflushed, OWNER.get().uses_device_memory = action, True
        elif self._stale is not None:
            fix = "Call the buffer's invalidate() before reading"
            raise self.error("missing invalidate", action, f"follows {self._stale.label}", fix)

    def check_use(self, action: str, view: NDArray[Any], writes: bool, op: Op | None) -> None:
        """Check a use on the device: by `op`, or by code outside any queue if that is None."""
        self.check_live(action)
        if self._unflushed is not None:
            raise self.error("missing flush", action, f"follows {self._unflushed}", _FLUSH)
        self._check_order(action, view, writes, op)

    def record_use(self, op: Op, view: NDArray[Any], writes: bool) -> None:
        self._uses.append((op, view, writes))
        if writes:
            self._stale = op

    def note_emitted(self, owner: Owner, view: NDArray[Any]) -> None:
        self._emitted.append((owner.number, view, attributed("the emit")))

    def error(self, check: str, action: str, rest: str, fix: str) -> DeviceCheckError:
        return check_failed(check, f"on {self.name}, {action} {rest}. {fix}.")

    def misaligned(self, action: str, rule: str, fix: str) -> DeviceCheckError:
        return self.error("alignment", action, f"uses what {self.origin} made with {rule}", fix)

    def _check_order(self, action: str, view: NDArray[Any], writes: bool, by: Op | None) -> None:
        # The later stages may read a result at any time, whether or not they have begun to.
        for owner, other, emit in self._emitted if writes else ():
            if owner == OWNER.get().number and np.shares_memory(view, other):
                fix = "A result belongs to whoever holds it, so allocate a new array for each"
                raise self.error("race", action, f"writes what {emit} has passed on", fix)
        self._uses = [use for use in self._uses if not use[0].awaited]
        before = by.history() if by is not None and self._uses else set()
        for op, other, wrote in self._uses:
            if (writes or wrote) and op not in before and np.shares_memory(view, other):
                fix = _AWAIT if by is None else f"{_AWAIT}, or pass it in after="
                raise self.error(
                    "race", action, f"is not ordered after {op.label} by any event", fix
                )
