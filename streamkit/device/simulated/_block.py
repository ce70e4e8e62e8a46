"""One allocation, and the checks on its use.

The checks follow what the program asked for and waited for, never what happened to have
finished, so they fire every time.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._errors import DeviceCheckError
from streamkit.device.simulated._owner import by, found

GUARD = 64

# Fresh memory and the guards around it are filled with this. No real data has it by chance.
_POISON = np.uint64(0xDEAD_7F3C_A5E1_FFC9)
_POISON_BYTES = np.full(GUARD // 8 + 1, _POISON).view(np.uint8)


class Op:
    """A launch or a copy. It is `known` once the host has waited for it, or for one after it."""

    __slots__ = ("earlier", "known", "label")

    def __init__(self, label: str, earlier: Iterable["Op | None"]) -> None:
        self.label = label
        self.known: bool = False
        self.earlier: list[Op] = [op for op in earlier if op is not None and not op.known]

    def history(self) -> set["Op"]:
        """Return this and all that must come before it, as far as the host does not know them."""
        seen, pending = {self}, [self]
        while pending:
            fresh = [op for op in pending.pop().earlier if op not in seen and not op.known]
            seen.update(fresh)
            pending += fresh
        return seen

    def become_known(self) -> None:
        for op in self.history():
            op.known, op.earlier = True, []


class Block:
    """Attributes:
    raw: The guard before, the data, and the guard after, padded to whole words.
    release: Gives its share of the memory back. Calling it again does nothing.
    """

    def __init__(self, raw: NDArray[np.uint8], nbytes: int, name: str, mapped: bool) -> None:
        self.raw = raw
        self.data = raw[GUARD : GUARD + nbytes]
        self.name = f"{name} ({nbytes:,} bytes)"
        self.release: Callable[[], object] = lambda: None
        self.disown: Callable[[], object] = lambda: None
        self._mapped = mapped
        self._origin = by("the allocation")
        self._freed: str | None = None
        self._unflushed: str | None = None
        self._stale: Op | None = None  # the write that the host's cache has not seen
        self._uses: list[tuple[Op, NDArray[Any], bool]] = []

    def poison(self) -> None:
        self.raw.view(np.uint64).fill(_POISON)

    def free(self) -> None:
        this = by("the free")
        if self._freed is not None:
            raise self.error("double free", this, f"follows {self._freed}")
        for op, _, _ in self._uses:
            if not op.known:
                raise self.error("use after free", this, f"did not wait for {op.label}")
        self._freed = this
        self.release()

    def flush(self) -> None:
        self.check_live(by("the flush"))
        self._unflushed = None

    def invalidate(self) -> None:
        this = by("the invalidate")
        self.check_live(this)
        if self._unflushed is not None:
            raise self.error("missing flush", this, f"would throw away {self._unflushed}")
        if self._stale is not None and not self._stale.known:
            raise self.error("race", this, f"did not wait for {self._stale.label}")
        self._stale = None

    def check_live(self, this: str) -> None:
        if self._freed is not None:
            raise self.error("use after free", this, f"follows {self._freed}")

    def use_on_host(self, view: NDArray[Any], writes: bool) -> None:
        this = by("the host's write" if writes else "the host's read")
        self.check_live(this)
        if not self._mapped:
            advice = "copy it, or give it to a launch as an argument"
            raise self.error(
                "host access", this, f"cannot reach what {self._origin} made; {advice}"
            )
        self._check_order(this, view, writes, set())
        if writes:
            self._unflushed = this
        elif self._stale is not None:
            raise self.error("missing invalidate", this, f"follows {self._stale.label}")
        else:
            self.check_written(this, view)

    def check_use(self, op: Op, view: NDArray[Any], writes: bool) -> None:
        self.check_live(op.label)
        if self._unflushed is not None:
            raise self.error("missing flush", op.label, f"follows {self._unflushed}")
        self._check_order(op.label, view, writes, op.history())

    def record_use(self, op: Op, view: NDArray[Any], writes: bool) -> None:
        self._uses.append((op, view, writes))
        if writes:
            self._stale = op

    def check_written(self, this: str, view: NDArray[Any]) -> None:
        """Find reads that cover any of an aligned 8-byte word that is still as it was allocated."""
        words = self.raw.view(np.uint64)[GUARD // 8 :][: (len(self.data) + 7) // 8] == _POISON
        if words.any() and view.size:
            offset = view.ctypes.data - self.data.ctypes.data
            unwritten = np.ndarray(view.shape, bool, words.repeat(8), offset, view.strides)
            if unwritten.any():
                first = tuple(map(int, np.unravel_index(unwritten.argmax(), view.shape)))
                rest = f"reads element {first}, which nothing has written since {self._origin}"
                raise self.error("unwritten read", this, rest)

    def check_guards(self, this: str) -> None:
        end = GUARD + len(self.data)
        for side, start in (("before the start", 0), ("past the end", end)):
            if (self.raw[start : start + GUARD] != _POISON_BYTES[start % 8 :][:GUARD]).any():
                raise self.error("out of bounds", this, f"wrote {side} of what {self._origin} made")

    def error(self, check: str, this: str, rest: str) -> DeviceCheckError:
        return found(check, f"on {self.name}, {this} {rest}")

    def misaligned(self, this: str, rule: str) -> DeviceCheckError:
        return self.error("alignment", this, f"uses what {self._origin} made with {rule}")

    def _check_order(self, this: str, view: NDArray[Any], writes: bool, before: set[Op]) -> None:
        self._uses = [use for use in self._uses if not use[0].known]
        for op, other, wrote in self._uses:
            if (writes or wrote) and op not in before and np.shares_memory(view, other):
                raise self.error("race", this, f"is not ordered after {op.label} by any event")
