"""The frames or packets that wait to be sent. Adding one never waits."""

import threading
from collections import deque
from collections.abc import Callable

from stages.items._frame import Frame
from stages.items._packet import Packet
from stages.sinks._muxer import starts_gop

Sendable = Frame | Packet

_MOST_BYTES = 64 << 20


def is_entry(item: Sendable) -> bool:
    """Whether a stream can go on from `item` after others were dropped."""
    return not isinstance(item, Packet) or starts_gop(item)


class StreamBacklog:
    """When it is full the oldest go: a frame, or the packets up to the next keyframe.

    Args:
        on_drop: Is called for each item that is dropped.

    Attributes:
        closed: Set once nothing more will be added.
    """

    def __init__(self, on_drop: Callable[[], None]) -> None:
        self.closed = threading.Event()
        self._on_drop = on_drop
        self._items: deque[tuple[Sendable, int]] = deque()
        self._nbytes = 0
        self._awaits_entry = False
        self._changed = threading.Condition()

    def put(self, item: Sendable, most: int) -> None:
        with self._changed:
            if self._awaits_entry and not is_entry(item):
                self._on_drop()
                return
            self._awaits_entry = False
            self._items.append((item, nbytes := item.nbytes))
            self._nbytes += nbytes
            while len(self._items) > (most if self._nbytes <= _MOST_BYTES else 1):
                self._drop_oldest()
            self._changed.notify()

    def take(self) -> Sendable | None:
        """Block until there is an item. Return None once it is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self.closed.is_set())
            return self._pop() if self._items else None

    def keep_newest(self, entries: int) -> None:
        """Drop all but this many frames or GOPs."""
        with self._changed:
            left = sum(is_entry(item) for item, _ in self._items)
            while self._items and (left > entries or not entries):
                left -= is_entry(self._items[0][0])
                self._drop_oldest()

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify()

    def _pop(self) -> Sendable:
        item, nbytes = self._items.popleft()
        self._nbytes -= nbytes
        return item

    def _drop_oldest(self) -> None:
        while True:
            self._pop()
            self._on_drop()
            if not self._items or is_entry(self._items[0][0]):
                break
        self._awaits_entry = not self._items
