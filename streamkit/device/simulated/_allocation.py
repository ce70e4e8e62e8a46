"""One allocation on a simulated card, and the checks on its use.

The checks follow what the program launched and awaited, and never what happened to have finished.
So they fail on every run, whatever the timing.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._errors import DeviceCheckError
from streamkit.device.simulated._owner import attributed, check_failed

GUARD = 64

# Fresh memory and the guards around it are filled with this pattern, which real data is most
# unlikely to contain.
_POISON = np.uint64(0xDEAD_7F3C_A5E1_FFC9)
_POISON_BYTES = np.full(GUARD // 8 + 1, _POISON).view(np.uint8)


class Op:
    """A launch or a copy.

    Attributes:
        earlier: The operations that this one is ordered after.
        awaited: The host has waited for this operation, or for one that is ordered after it.
    """

    __slots__ = ("awaited", "earlier", "label")

    def __init__(self, label: str, earlier: Iterable["Op | None"]) -> None:
        self.label = label
        self.awaited: bool = False
        self.earlier: list[Op] = [op for op in earlier if op is not None and not op.awaited]

    def history(self) -> set["Op"]:
        """Return this operation and all that it is ordered after, except the awaited ones."""
        seen, pending = {self}, [self]
        while pending:
            fresh = [op for op in pending.pop().earlier if op not in seen and not op.awaited]
            seen.update(fresh)
            pending += fresh
        return seen

    def mark_awaited(self) -> None:
        for op in self.history():
            op.awaited, op.earlier = True, []


class Allocation:
    """The memory of one buffer, with a record of who has used it.

    Attributes:
        raw: The guard bytes before, the data, and the guard bytes after, padded to whole words.
        release: Gives the memory back to the card. Calling it again does nothing.
        disown: Makes the memory the app's, so that it does not count as a stage's leak.
    """

    def __init__(self, raw: NDArray[np.uint8], nbytes: int, name: str, mapped: bool) -> None:
        self.raw = raw
        self.data = raw[GUARD : GUARD + nbytes]
        self.name = f"{name} ({nbytes:,} bytes)"
        self.release: Callable[[], object] = lambda: None
        self.disown: Callable[[], object] = lambda: None
        self._mapped = mapped
        self._origin = attributed("the allocation")
        self._freed: str | None = None
        self._unflushed: str | None = None
        # The latest write by the device that the host's cache has not seen yet.
        self._stale: Op | None = None
        self._uses: list[tuple[Op, NDArray[Any], bool]] = []

    def poison(self) -> None:
        self.raw.view(np.uint64).fill(_POISON)

    def free(self) -> None:
        action = attributed("the free")
        if self._freed is not None:
            raise self.error("double free", action, f"follows {self._freed}")
        for op, _, _ in self._uses:
            if not op.awaited:
                raise self.error("use after free", action, f"did not wait for {op.label}")
        self._freed = action
        self.release()

    def flush(self) -> None:
        self.check_live(attributed("the flush"))
        self._unflushed = None

    def invalidate(self) -> None:
        action = attributed("the invalidate")
        self.check_live(action)
        if self._unflushed is not None:
            raise self.error("missing flush", action, f"would throw away {self._unflushed}")
        if self._stale is not None and not self._stale.awaited:
            raise self.error("race", action, f"did not wait for {self._stale.label}")
        self._stale = None

    def check_live(self, action: str) -> None:
        if self._freed is not None:
            raise self.error("use after free", action, f"follows {self._freed}")

    def use_on_host(self, view: NDArray[Any], writes: bool) -> None:
        action = attributed("the host's write" if writes else "the host's read")
        self.check_live(action)
        if not self._mapped:
            advice = "copy it, or give it to a launch as an argument"
            raise self.error(
                "host access", action, f"cannot reach what {self._origin} made; {advice}"
            )
        self._check_order(action, view, writes, set())
        if writes:
            self._unflushed = action
        elif self._stale is not None:
            raise self.error("missing invalidate", action, f"follows {self._stale.label}")
        else:
            self.check_written(action, view)

    def check_use(self, op: Op, view: NDArray[Any], writes: bool) -> None:
        self.check_live(op.label)
        if self._unflushed is not None:
            raise self.error("missing flush", op.label, f"follows {self._unflushed}")
        self._check_order(op.label, view, writes, op.history())

    def record_use(self, op: Op, view: NDArray[Any], writes: bool) -> None:
        self._uses.append((op, view, writes))
        if writes:
            self._stale = op

    def check_written(self, action: str, view: NDArray[Any]) -> None:
        """Fail if `view` covers any part of an aligned 8-byte word that has never been written."""
        words = self.raw.view(np.uint64)[GUARD // 8 :][: (len(self.data) + 7) // 8] == _POISON
        if words.any() and view.size:
            offset = view.ctypes.data - self.data.ctypes.data
            unwritten = np.ndarray(view.shape, bool, words.repeat(8), offset, view.strides)
            if unwritten.any():
                first = tuple(map(int, np.unravel_index(unwritten.argmax(), view.shape)))
                rest = f"reads element {first}, which nothing has written since {self._origin}"
                raise self.error("unwritten read", action, rest)

    def check_guards(self, action: str) -> None:
        end = GUARD + len(self.data)
        for side, start in (("before the start", 0), ("past the end", end)):
            if (self.raw[start : start + GUARD] != _POISON_BYTES[start % 8 :][:GUARD]).any():
                raise self.error(
                    "out of bounds", action, f"wrote {side} of what {self._origin} made"
                )

    def error(self, check: str, action: str, rest: str) -> DeviceCheckError:
        return check_failed(check, f"on {self.name}, {action} {rest}")

    def misaligned(self, action: str, rule: str) -> DeviceCheckError:
        return self.error("alignment", action, f"uses what {self._origin} made with {rule}")

    def _check_order(self, action: str, view: NDArray[Any], writes: bool, before: set[Op]) -> None:
        self._uses = [use for use in self._uses if not use[0].awaited]
        for op, other, wrote in self._uses:
            if (writes or wrote) and op not in before and np.shares_memory(view, other):
                raise self.error("race", action, f"is not ordered after {op.label} by any event")
