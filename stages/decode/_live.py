"""A live source: frames at their own pace, and a new connection when one is lost.

It is read and decoded on one thread, which never waits for the event loop or the thread budget.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from stages._errors import DecodeError
from stages.decode._session import Session
from stages.items._frame import Frame
from stages.media._forward import ForwardRead
from stages.media.codec._damage import Damage
from stages.media.demux._demuxer import Demuxer, Interrupted
from stages.media.demux._timeline import Timeline
from stages.media.plan._cores import live_cores

_log = logging.getLogger("streamkit")

# HLS comes a segment at a time. Playing it a little fast keeps up with its sender's clock.
_CATCH_UP = 1.05
# A stream that is this many seconds behind starts anew from there, rather than come in a rush.
_MOST_LAG = 0.25


class Live:
    """`frames` blocks. Setting `halt` ends its waits, though not a read from a silent camera."""

    def __init__(self, session: Session) -> None:
        self.halt = threading.Event()
        self._session = session
        self._context = session.context
        self._options = session.settings.live
        self._was_camera = False
        self._speed: float | None = None
        self._zero: float | None = None  # when the time 0 was due, by the monotonic clock
        self._next_index: int | None = 0
        self._last_time: float | None = None  # of the last frame in the openings that have ended
        self._arrival: tuple[float, float] | None = None  # a frame's time, and when it came

    def frames(self, read: ForwardRead | None, failure: str | None) -> Iterator[Frame]:
        """Start with an open `read`, or else with the `failure` to open the source."""
        context, (first, longest) = self._context, self._options.backoff
        delay = 0.0
        while not (context.stopping or self._session.sampler.is_done):
            if failure is not None:
                delay = min(2 * delay, longest) or first
                _log.warning("%s", message := f"{failure}; trying again in {delay:g} s")
                context.report("disconnected", message)
                if self.halt.wait(min(delay, threading.TIMEOUT_MAX)):
                    return
            before = self._last_time
            try:
                read = read or self._session.open(self._next_timeline)
                yield from self._play(read)
                failure = f"{read.coding.shown} has ended" if read.coding.is_camera else None
            except Interrupted:
                return
            except DecodeError as error:
                if context.stopping:
                    return
                if not self._may_reconnect():
                    raise
                failure = str(error)
            read = None
            if self._last_time != before:
                delay = 0.0
            if not (self._options.loop if failure is None else self._may_reconnect()):
                return

    def _play(self, read: ForwardRead) -> Iterator[Frame]:
        session, context, demuxer = self._session, self._context, read.demuxer
        with contextlib.ExitStack() as stack:
            stack.callback(self._close, read)
            if self._was_camera and not read.coding.is_camera:
                return  # The broadcast is over, and what is left is its recording.
            self._was_camera = read.coding.is_camera
            if demuxer.is_remote:
                context.report("connected", demuxer.shown)
            if not self._was_camera:
                self._speed = 1.0
            elif demuxer.quirks.is_playlist:
                self._speed, self._zero = _CATCH_UP, None
            cores = live_cores(context.device.threads, demuxer.facts.pixels)
            decoder = session.new_decoder(read, self._arrive)
            stack.callback(decoder.close)
            for step in read.decode_all(decoder, cores):
                if isinstance(step, Frame):
                    yield step
                elif isinstance(step, Damage):
                    session.policy.apply(step)
                if context.stopping:
                    return
                del step
            read.check_end(session.policy)

    def _close(self, read: ForwardRead) -> None:
        timeline = read.scanner.timeline
        self._next_index = timeline.index
        if timeline.time is not None:
            self._last_time = timeline.time
        read.close()

    def _may_reconnect(self) -> bool:
        reconnect = self._options.reconnect
        wanted = self._last_time is not None if reconnect is None else reconnect
        return wanted and self._session.access.is_remote

    def _next_timeline(self, demuxer: Demuxer) -> Timeline:
        """A file goes on one frame after its last. A camera's time has run on meanwhile."""
        start = 0.0 if self._last_time is None else self._last_time + float(demuxer.facts.period)
        if demuxer.input.is_camera and self._arrival is not None:
            frame_time, came = self._arrival
            start = max(start, frame_time + time.monotonic() - came)
        return Timeline(demuxer.facts, start, self._next_index)

    def _arrive(self, frame_time: float) -> float:
        """Wait until a frame is due, and return the device's time."""
        if self._speed is not None:
            due, now = frame_time / self._speed, time.monotonic()
            if self._zero is None or now > self._zero + due + _MOST_LAG:
                self._zero = now - due
            else:
                self.halt.wait(self._zero + due - now)
        self._arrival = frame_time, time.monotonic()
        return self._context.device.now()
