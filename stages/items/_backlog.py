"""Frames or packets on their way from one thread to another, where the writer need never wait."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, Literal, TypeVar

from stages.items._packet import Packet

Item = TypeVar("Item")

# These hold however long a GOP is, and whatever the timestamps say.
MOST_ITEMS, MOST_BYTES = 16_384, 64 << 20
# A reader notices this many items, or any after this many seconds, even if it needs none yet.
_MOST_UNNOTICED, _LONGEST_UNNOTICED = 64, 2.5

Outcome = Literal["consumed", "filtered", "dropped", "failed", "discarded"]
"""What has become of a frame, as the statistics count it."""


class Backlog(Generic[Item]):
    """When too much is waiting, the oldest GOPs are dropped, each as a whole.

    A GOP is a video keyframe and all that follows it up to the next, sound included. A frame is a
    GOP by itself. The GOP that the reader has begun is finished, and the newest is kept if it fits.

    Args:
        on_drop: Is told how many items were dropped.
        seconds: The most that may wait, by the times of packets.
        items: The most that may wait. `nbytes` is the most that they may take.

    Attributes:
        closed: Set once nothing more will be added.
    """

    def __init__(
        self,
        on_drop: Callable[[int], None],
        *,
        seconds: float = math.inf,
        items: int = MOST_ITEMS,
        nbytes: float = MOST_BYTES,
    ) -> None:
        self.most_items = items
        self.nbytes = 0
        self.closed = threading.Event()
        self._on_drop = on_drop
        self._seconds = seconds
        self._most_bytes = nbytes
        self._begun: deque[Any] = deque()  # the rest of the GOP that the reader is in
        self._gops: deque[deque[Any]] = deque()
        self._spared: object = None
        self._count = 0
        self._is_skipping = False
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return self._count

    def put(
        self, item: Item, *, may_drop: bool = True, quietly: bool = False, spare: bool = False
    ) -> None:
        """Add an item.

        Args:
            quietly: Wake a reader that waits only if this is a keyframe.
            spare: Never drop this frame, unless another that is spared is still waiting.
        """
        new: Any = item
        with self._changed:
            if is_key := not isinstance(new, Packet) or (new.is_keyframe and new.kind == "video"):
                self._gops.append(deque())
                new, self._is_skipping = _after_gap(new) if self._is_skipping else new, False
            elif self._is_skipping:
                self._on_drop(1)
                return
            (self._gops[-1] if self._gops else self._begun).append(new)
            self._count += 1
            self.nbytes += new.nbytes
            if spare and self._spared is None:
                self._spared = new
            if may_drop:
                self._make_room(new)
            if is_key or not quietly or self._count > _MOST_UNNOTICED:
                self._changed.notify_all()

    def take(self) -> Item | None:
        """Return the oldest item, or None if none is waiting."""
        with self._changed:
            if not self._begun:
                if not self._gops:
                    return None
                self._begun = self._gops.popleft()
            item = self._begun.popleft()
            self._count -= 1
            self.nbytes -= item.nbytes
            if item is self._spared:
                self._spared = None
            self._changed.notify_all()
            return item  # type: ignore[no-any-return]

    def wait(self, timeout: float = math.inf) -> bool:
        """Block until an item is waiting. Return False if none is, and it has been closed.

        Raises:
            TimeoutError: None has come for this many seconds.
        """
        deadline = time.monotonic() + timeout
        with self._changed:
            while not (self._count or self.closed.is_set()):
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                self._changed.wait(min(left, _LONGEST_UNNOTICED))
            return bool(self._count)

    def wait_for_fewer_than(self, count: int, timeout: float | None = None) -> None:
        """Block the writer until then, or until the time is up or it has been closed."""
        with self._changed:
            self._changed.wait_for(lambda: self.closed.is_set() or self._count < count, timeout)

    def keep_newest(self, gops: int) -> None:
        """Drop all but this many GOPs, and with them the one that the reader has begun."""
        with self._changed:
            self._drop(self._begun)
            self._begun = deque()
            while len(self._gops) > gops:
                self._drop(self._gops.popleft())
            self._is_skipping |= not self._gops

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify_all()

    def _make_room(self, newest: Any) -> None:
        gops = self._gops
        while len(gops) > 1 and (self._is_too_large() or self._is_too_old(gops[0][0], newest)):
            at = int(gops[0][0] is self._spared)
            self._drop(gops[at])
            del gops[at]
            gops[0][0] = _after_gap(gops[0][0])
        if self._is_too_large() and self._count > 1:
            # One GOP alone is too long to keep, so the rest of it goes as it comes.
            self._is_skipping = True
            if gops:
                self._drop(gops.pop())

    def _is_too_large(self) -> bool:
        return self._count > self.most_items or self.nbytes > self._most_bytes

    def _is_too_old(self, oldest: Any, newest: Any) -> bool:
        return isinstance(oldest, Packet) and newest.time - oldest.time > self._seconds

    def _drop(self, gop: deque[Any]) -> None:
        if gop:
            self._count -= len(gop)
            self.nbytes -= sum([item.nbytes for item in gop])
            self._on_drop(len(gop))


def _after_gap(item: Item) -> Item:
    return replace(item, follows_gap=True) if isinstance(item, Packet) else item
