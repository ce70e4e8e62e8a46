"""A live source: frames at their own pace, and a new connection when one is lost."""

import logging
import threading
import time
from collections.abc import Iterator

from stages._errors import DecodeError
from stages.decode._reader import Reader
from stages.decode._threads import frame_threads
from stages.items._frame import Frame

_log = logging.getLogger("streamkit")

# HLS comes a segment at a time. Playing it a little fast keeps up with its sender's clock.
_CATCH_UP = 1.05
# Frame threads delay each frame, so they are for pictures that one core may not keep up with.
_PIXELS_FOR_ONE_CORE = 1920 * 1088


class Live:
    """`frames` blocks. Setting `halt` ends its waits, though not a read from a silent camera."""

    def __init__(self, reader: Reader) -> None:
        self.halt = threading.Event()
        self._reader = reader
        self._was_camera = False
        self._speed: float | None = None
        self._zero: float | None = None  # when time 0 was due
        self._latest: tuple[float, float] | None = None  # a frame's time, and when it came
        now = reader.context.device.now

        def arrive(frame_time: float) -> float:
            if self._speed is not None:
                self._wait_for(frame_time / self._speed)
            self._latest = frame_time, time.monotonic()
            return now()

        reader.arrive = arrive

    def frames(self, failure: str | None) -> Iterator[Frame]:
        """Start with the reader open, or else with the `failure` to open it."""
        reader, (first, longest) = self._reader, self._reader.settings.backoff
        delay = 0.0
        while not (reader.context.stopping or reader.selector.sampler.is_done):
            if failure is not None:
                delay = min(2 * delay, longest) or first
                _log.warning("%s", message := f"{failure}; trying again in {delay:g} s")
                reader.context.report("disconnected", message)
                if self.halt.wait(delay):
                    return
            before = reader.selector.time
            try:
                yield from self._play()
                failure = f"{reader.shown} has ended" if reader.demuxer.is_camera else None
            except DecodeError as error:
                if not self._may_reconnect():
                    raise
                failure = str(error)
            finally:
                reader.close()
            if reader.selector.time != before:
                delay = 0.0
            if not (reader.settings.loop if failure is None else self._may_reconnect()):
                return

    def _play(self) -> Iterator[Frame]:
        reader = self._reader
        if not reader.is_open:
            reader.open(self._next_time)
        demuxer = reader.demuxer
        if self._was_camera and not demuxer.is_camera:
            return  # the broadcast is over, and what is left is its recording
        self._was_camera = demuxer.is_camera
        if demuxer.is_remote:
            reader.context.report("connected", reader.shown)
        if not demuxer.is_camera:
            self._speed = 1.0
        elif demuxer.format in ("hls", "dash"):
            self._speed, self._zero = _CATCH_UP, None
        cores = min(reader.context.device.threads, -(-demuxer.pixels // _PIXELS_FOR_ONE_CORE))
        yield from reader.frames(frame_threads(cores))
        reader.finish()

    def _may_reconnect(self) -> bool:
        reader = self._reader
        if reader.settings.reconnect is None:
            return reader.is_remote and reader.selector.time is not None
        return reader.settings.reconnect and reader.is_remote

    def _next_time(self) -> float:
        """Return the time of a new opening's first frame. A camera's has run on meanwhile."""
        reader = self._reader
        if (last := reader.selector.time) is None:
            return 0.0
        after = last + float(reader.demuxer.period)
        if reader.demuxer.is_camera and self._latest is not None:
            frame_time, came = self._latest
            return max(after, frame_time + time.monotonic() - came)
        return after

    def _wait_for(self, due: float) -> None:
        now = time.monotonic()
        # A stream that falls behind starts anew from there, rather than come in a rush.
        if self._zero is None or now > self._zero + due + 0.25:
            self._zero = now - due
        else:
            self.halt.wait(self._zero + due - now)
