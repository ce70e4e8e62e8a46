"""Packets on their way from one thread to another, of which only whole GOPs are ever dropped."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from stages.items._packet import Packet

# These hold however long a GOP is, and whatever the timestamps say.
MOST_PACKETS, MOST_BYTES = 16_384, 64_000_000
# A reader notices this many packets, or any after this many seconds, even if it needs none yet.
_MOST_UNNOTICED, _LONGEST_UNNOTICED = 64, 2.5


class IdleSources(set[str]):
    """The names of the sources whose decoders need no packet until the next keyframe.

    `DecodePackets` offers this to `Demux`, since waking a thread or the event loop for each packet
    costs more than all else that is done with an idle camera's.
    """


class GopBacklog:
    """A GOP is a video keyframe and all that follows it up to the next, sound included.

    Args:
        seconds: When more than this is waiting, the oldest GOPs go. The one that the reader has
            begun is finished, and the newest is kept.
        on_drop: Is given the packets that were dropped.
    """

    def __init__(self, seconds: float, on_drop: Callable[[list[Packet]], None]) -> None:
        self.nbytes = 0
        self._seconds = seconds
        self._on_drop = on_drop
        self._begun: deque[Packet] = deque()  # the rest of the GOP that the reader is in
        self._gops: deque[deque[Packet]] = deque()
        self._count = 0
        self._is_skipping = self._is_closed = False
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return self._count

    def put(self, packet: Packet, *, may_drop: bool = True, quietly: bool = False) -> None:
        """Add a packet. With `quietly`, a reader that waits is woken only for a keyframe."""
        with self._changed:
            if is_key := packet.is_keyframe and packet.kind == "video":
                if self._is_skipping:
                    packet, self._is_skipping = replace(packet, follows_gap=True), False
                self._gops.append(deque())
            elif self._is_skipping:
                self._on_drop([packet])
                return
            (self._gops[-1] if self._gops else self._begun).append(packet)
            self._count += 1
            self.nbytes += len(packet.data)
            if may_drop:
                self._make_room(packet.time)
            if is_key or not quietly or self._count > _MOST_UNNOTICED:
                self._changed.notify()

    def take(self) -> Packet | None:
        """Return the oldest packet, or None if none is waiting."""
        with self._changed:
            if not self._begun:
                if not self._gops:
                    return None
                self._begun = self._gops.popleft()
            packet = self._begun.popleft()
            self._count -= 1
            self.nbytes -= len(packet.data)
            return packet

    def wait(self, timeout: float = math.inf) -> bool:
        """Block until a packet is waiting. Return False if none is, and it has been closed.

        Raises:
            TimeoutError: None has come for this many seconds.
        """
        deadline = time.monotonic() + timeout
        with self._changed:
            while not (self._count or self._is_closed):
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                self._changed.wait(min(left, _LONGEST_UNNOTICED))
            return bool(self._count)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _make_room(self, newest: float) -> None:
        gops = self._gops
        while len(gops) > 1 and (newest - gops[0][0].time > self._seconds or self._is_too_large()):
            self._drop(gops.popleft())
            gops[0][0] = replace(gops[0][0], follows_gap=True)
        if self._is_too_large() and self._count > 1:
            # One GOP alone is too long to keep, so the rest of it goes as it comes.
            self._is_skipping = True
            if gops:
                self._drop(gops.pop())

    def _is_too_large(self) -> bool:
        return self._count > MOST_PACKETS or self.nbytes > MOST_BYTES

    def _drop(self, gop: deque[Packet]) -> None:
        self._count -= len(gop)
        self.nbytes -= sum([len(packet.data) for packet in gop])
        self._on_drop(list(gop))
