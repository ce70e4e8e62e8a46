"""A live source's connections: its own pace, and a new connection when one is lost.

`Decode` and `Demux` both come this way, on one thread that never waits for the event loop or the
thread budget.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, Never, Protocol, TypeVar

from stages._errors import DecodeError
from stages.decode._budget import open_with_few_others
from stages.decode._settings import LiveOptions
from stages.media.demux._clocks import WallClock
from stages.media.demux._demuxer import Interrupted, PacketSource
from stages.media.demux._timeline import Timeline
from stages.media.io._access import Access
from streamkit import StageContext

_log = logging.getLogger("streamkit")

# HLS comes a segment at a time. Playing it a little fast keeps up with its sender's clock.
_CATCH_UP = 1.05
# A stream that is this many seconds behind starts anew from there, rather than come in a rush.
_MOST_LAG = 0.25


class OpenSource(Protocol):
    @property
    def demuxer(self) -> PacketSource: ...

    @property
    def timeline(self) -> Timeline: ...

    def close(self) -> None: ...


Read = TypeVar("Read", bound=OpenSource)
Item = TypeVar("Item")


class Connections(Generic[Read]):
    """Its methods block. Setting `halt` ends their waits, though not a read from a silent camera.

    Args:
        open: Opens the source. It is given a function that makes the connection's timeline.

    Attributes:
        number: How many connections that gave a frame came before the present one.
        clock: The present connection's.
    """

    def __init__(
        self,
        access: Access,
        options: LiveOptions,
        context: StageContext[Never, Any],
        open: Callable[[Callable[[PacketSource], Timeline]], Read],
    ) -> None:
        self.halt = threading.Event()
        self.number = 0
        self.clock = WallClock()
        self._access = access
        self._options = options
        self._context = context
        self._open = open
        self._was_camera = False
        self._speed: float | None = None
        self._zero: float | None = None  # when the time 0 was due, by the monotonic clock
        self._next_index: int | None = 0
        self._last_time: float | None = None  # of the last frame in the openings that have ended
        self._last_clock = self.clock
        self._is_connected = False
        self._last_arrival = time.monotonic()
        if access.options.live or access.is_remote:
            context.watch_health(self._health)

    async def open_first(self) -> tuple[Read | None, str | None]:
        """Return the open source, or why it failed, where that does not end it with an error."""
        queue = self._context.queue
        if self._access.may_be_slow:
            read, failure = await queue.run(self._try_first)
        else:
            read, failure = await open_with_few_others(queue, self._try_first)
        is_live = self._access.options.live
        if read is not None:
            is_live = read.demuxer.is_camera if is_live is None else is_live
        self._context.watch_health(self._health if is_live or read is None else dict)
        return read, failure

    def _try_first(self) -> tuple[Read | None, str | None]:
        try:
            return self._open(self._next_timeline), None
        except Interrupted:
            return None, None
        except DecodeError as error:
            may_retry = self._options.reconnect and self._access.options.live is not False
            # A stop cuts an upload short, which then looks damaged.
            if (may_retry and self._access.is_remote) or self._context.stopping:
                return None, str(error)
            raise

    def play(
        self,
        read: Read | None,
        failure: str | None,
        items_of: Callable[[Read], Iterator[Item]],
        is_done: Callable[[], bool] = lambda: False,
    ) -> Iterator[Item]:
        """Go on from what `open_first` returned, and give the items of each connection."""
        context, (first, longest) = self._context, self._options.backoff
        delay = 0.0
        while not (context.stopping or is_done()):
            if failure is not None:
                delay = min(2 * delay, longest) or first
                _log.warning("%s", message := f"{failure}; trying again in {delay:g} s")
                context.report("disconnected", message)
                if self.halt.wait(min(delay, threading.TIMEOUT_MAX)):
                    return
            before = self.number
            try:
                read = read or self._open(self._next_timeline)
                yield from self._play(read, items_of)
                demuxer = read.demuxer
                failure = f"{demuxer.shown} has ended" if demuxer.is_camera else None
            except Interrupted:
                return
            except DecodeError as error:
                if context.stopping:
                    return
                if not self._may_reconnect():
                    raise
                failure = str(error)
            read = None
            if self.number != before:
                delay = 0.0
            if not (self._options.loop if failure is None else self._may_reconnect()):
                return

    def arrive(self, frame_time: float) -> None:
        """Wait until a frame is due, and tell the clock of it."""
        if self._speed is not None:
            due, now = frame_time / self._speed, time.monotonic()
            if self._zero is None or now > self._zero + due + _MOST_LAG:
                self._zero = now - due
            else:
                self.halt.wait(self._zero + due - now)
        self.clock.note_arrival(frame_time)
        self._last_arrival = time.monotonic()

    def _health(self) -> dict[str, dict[str, float]]:
        age = time.monotonic() - self._last_arrival
        return {self._context.source: {"connected": self._is_connected * 1.0, "frame_age": age}}

    def _play(self, read: Read, items_of: Callable[[Read], Iterator[Item]]) -> Iterator[Item]:
        demuxer = read.demuxer
        with contextlib.ExitStack() as stack:
            stack.callback(self._close, read)
            if self._was_camera and not demuxer.is_camera:
                return  # The broadcast is over, and what is left is its recording.
            self._was_camera = demuxer.is_camera
            self._is_connected = True
            if demuxer.is_remote:
                self._context.report("connected", demuxer.shown)
            if not self._was_camera:
                self._speed = 1.0
            elif demuxer.quirks.is_playlist:
                self._speed, self._zero = _CATCH_UP, None
            yield from items_of(read)

    def _close(self, read: Read) -> None:
        timeline, self._is_connected = read.timeline, False
        self._next_index = timeline.index
        if timeline.time is not None:
            self._last_time, self._last_clock = timeline.time, self.clock
            self.number += 1
        self.clock = WallClock()
        read.close()

    def _may_reconnect(self) -> bool:
        reconnect = self._options.reconnect
        wanted = self._last_time is not None if reconnect is None else reconnect
        return wanted and self._access.is_remote

    def _next_timeline(self, demuxer: PacketSource) -> Timeline:
        """A file goes on one frame after its last. A camera's time has run on meanwhile."""
        start = 0.0 if self._last_time is None else self._last_time + float(demuxer.facts.period)
        if demuxer.is_camera and (now := self._last_clock.now()) is not None:
            start = max(start, now)
        return Timeline(demuxer.facts, start, self._next_index)
