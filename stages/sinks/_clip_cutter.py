"""One source's ring of packets, and the clips that are cut from it. Everything here blocks."""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from time import monotonic

from stages.items._packet import Packet
from stages.sinks._interleaver import Entry, GopStart
from stages.sinks._outbox import Outbox
from stages.sinks._recorder import Recorder

_PACKET_OVERHEAD = 400  # Python needs about this many bytes for a packet, besides its data.
_TIME_SLACK = 0.002  # Containers round times to milliseconds.
_LEAST_SILENCE = 2.0  # A shorter wait for a camera's next packet never ends a clip.


@dataclass(frozen=True)
class ClipSettings:
    """See `ClipSink`."""

    before: float
    after: float
    lag: float
    ring_bytes: int


@dataclass
class ClipTimes:
    """The times that a clip is to cover."""

    start: float
    end: float


def with_window(windows: list[ClipTimes], new: ClipTimes) -> list[ClipTimes]:
    """Return `windows` in order, with `new` joined to those that it overlaps."""
    apart = []
    for old in windows:
        if old.start <= new.end + _TIME_SLACK and new.start <= old.end + _TIME_SLACK:
            new = ClipTimes(min(old.start, new.start), max(old.end, new.end))
        else:
            apart.append(old)
    return sorted([*apart, new], key=lambda window: window.start)


@dataclass(slots=True)
class _Kept:
    """A packet may be in two clips, so its `count` becomes 0 the first time that it is used."""

    packet: Packet
    count: int
    start: GopStart | None


@dataclass(slots=True)
class _KeptGop:
    """`end` is the time at which its last frame ends."""

    packets: list[_Kept]
    end: float = -math.inf
    nbytes: int = 0


class ClipCutter:
    """A clip that has reached its end stays open for as long as a trigger could still extend it.

    Attributes:
        newest: The latest `time` of any frame so far.
    """

    def __init__(
        self, source: str, settings: ClipSettings, recorder: Recorder, outbox: Outbox
    ) -> None:
        self.newest = -math.inf
        self._source = source
        self._settings = settings
        self._recorder = recorder
        self._outbox = outbox
        self._ring: deque[_KeptGop] = deque()
        self._ring_bytes = 0
        self._forgotten = -math.inf  # The frames before this time have left the ring.
        # No more triggers are expected for frames before this time. It follows `_arrivals`, which
        # has the monotonic clock and the time of each later frame.
        self._horizon = -math.inf
        self._arrivals: deque[tuple[float, float]] = deque(maxlen=4096)
        self._last_arrival = 0.0
        self._is_live = False
        self._waiting: list[ClipTimes] = []
        self._open: ClipTimes | None = None
        self._unwritten: deque[_Kept] = deque()  # the packets after the open clip's last
        self._written = -math.inf  # the latest time of a frame in the open clip
        self._interrupted: list[ClipTimes] = []  # These go on if the source does.

    def is_busy(self) -> bool:
        return self._open is not None

    def add(self, entry: Entry) -> None:
        packet, kept = entry.packet, _Kept(*entry)
        now = self._last_arrival = monotonic()
        self._is_live = packet._is_live
        if entry.start is not None:
            if self._ring and packet.time < self._ring[-1].packets[0].packet.time:
                self.finish()  # The source's time has started again.
            self._ring.append(_KeptGop([]))
        if packet.kind == "video" and packet.time > self.newest:
            self.newest = packet.time
            self._arrivals.append((now, packet.time))
        if self._ring:
            gop = self._ring[-1]
            gop.packets.append(kept)
            gop.nbytes += packet.nbytes + _PACKET_OVERHEAD
            self._ring_bytes += packet.nbytes + _PACKET_OVERHEAD
            if packet.kind == "video":
                gop.end = max(gop.end, packet.time + 1 / packet.stream.rate)
        if self._open is not None:
            self._unwritten.append(kept)
        while self._interrupted:
            if (window := self._interrupted.pop()).end > packet.time:
                self._waiting = with_window(self._waiting, window)
        self._advance()
        if not self._ring:
            self._forget([kept])
        self._trim(now)

    def ask_for(self, window: ClipTimes) -> None:
        if window.start < self._forgotten - _TIME_SLACK and not self._extends_open_clip(window):
            self._outbox.warn(
                "clip_incomplete",
                f"a clip of {self._source!r} should start at {window.start:.1f} s, but the ring "
                f"starts at {self._forgotten:.1f} s; raise lag or ring_bytes",
                self._source,
            )
            if window.end < self._forgotten:
                return
        if self._open is not None and self._starts_sooner(window):
            # A file cannot grow at its start, so the clip is written again from the ring.
            self._waiting = with_window(self._waiting, self._open)
            self._recorder.take_back()
            self._unwritten.clear()
            self._close_clip()
        self._waiting = with_window(self._waiting, window)
        self._advance()

    def check_silence(self) -> None:
        """Save the open clip of a camera that has gone silent, once its time has run out."""
        if self._open is None or not self._is_live:
            return
        left = self._open.end - self.newest + self._settings.before + self._settings.lag
        if monotonic() - self._last_arrival > max(left, _LEAST_SILENCE):
            if not self._unwritten:
                self._interrupted.append(ClipTimes(self.newest, self._open.end))
            self._close_clip()

    def finish(self) -> None:
        """Save all that has been asked for and has begun, and start afresh."""
        self._advance()
        self._close_clip()
        while self._ring:
            self._forget(self._ring.popleft().packets)
        self._arrivals.clear()
        self._waiting, self._interrupted, self._ring_bytes = [], [], 0
        self.newest = self._horizon = self._forgotten = -math.inf

    def _extends_open_clip(self, window: ClipTimes) -> bool:
        clip = self._open
        return (
            clip is not None and clip.start <= window.end and window.start <= clip.end + _TIME_SLACK
        )

    def _starts_sooner(self, window: ClipTimes) -> bool:
        """Whether `window` overlaps the open clip, and needs an earlier GOP that the ring has."""
        if self._open is None or not self._extends_open_clip(window):
            return False
        return any(window.start < g.end - _TIME_SLACK <= self._open.start for g in self._ring)

    def _advance(self) -> None:
        """Write all that the windows cover and the ring holds."""
        while True:
            if (clip := self._open) is not None:
                for window in [w for w in self._waiting if self._extends_open_clip(w)]:
                    clip.end = max(clip.end, window.end)
                    self._waiting.remove(window)
                self._write_until(clip.end)
            if not (self._waiting and self._ring) or self._waiting[0].start > self.newest:
                return
            if clip is not None and self._waiting[0].end < clip.start and not self._unwritten:
                # A trigger has come out of order. The open clip goes on in another file.
                self._waiting = with_window(self._waiting, ClipTimes(self.newest, clip.end))
            self._close_clip()
            self._open_clip(self._waiting.pop(0))

    def _open_clip(self, window: ClipTimes) -> None:
        gops = list(itertools.dropwhile(lambda g: g.end <= window.start + _TIME_SLACK, self._ring))
        if gops and gops[0].packets[0].packet.time <= window.end + _TIME_SLACK:
            self._open, self._written = window, -math.inf
            self._unwritten.extend(kept for gop in gops for kept in gop.packets)

    def _write_until(self, end: float) -> None:
        """Stop only before a frame that is later than all so far, so that no B-frame is missing."""
        while self._unwritten:
            kept = self._unwritten[0]
            if (packet := kept.packet).kind == "video" and packet.time > self._written:
                is_far = packet.is_keyframe and packet.time > end + _TIME_SLACK
                if is_far or self._written >= end - _TIME_SLACK:
                    return
                self._written = packet.time
            self._record(self._unwritten.popleft())

    def _record(self, kept: _Kept) -> None:
        self._recorder.add(Entry(kept.packet, kept.count, kept.start))
        kept.count = 0

    def _close_clip(self) -> None:
        for kept in self._unwritten:  # The sound of its last frames may have come after later ones.
            end = self._written + 1 / kept.packet.streams[0].rate
            if kept.packet.kind == "audio" and kept.packet.time < end:
                self._record(kept)
        self._open = None
        self._unwritten.clear()
        self._recorder.finish()

    def _trim(self, now: float) -> None:
        """A stored video is read faster than it plays, so `lag` must pass on both clocks."""
        settings, arrivals, ring = self._settings, self._arrivals, self._ring
        while arrivals and arrivals[0][0] <= now - settings.lag:
            self._horizon = arrivals.popleft()[1]
        needed = min(self._horizon, self.newest - settings.lag) - settings.before
        while ring and (
            self._ring_bytes > settings.ring_bytes or (len(ring) > 1 and ring[0].end <= needed)
        ):
            gop = ring.popleft()
            self._ring_bytes -= gop.nbytes
            self._forgotten = gop.end
            if self._unwritten and any(kept is self._unwritten[0] for kept in gop.packets):
                self._close_clip()
            self._forget(gop.packets)
        if self._open is not None and self._unwritten and (not ring or self._open.end < needed):
            self._close_clip()

    def _forget(self, packets: list[_Kept]) -> None:
        self._outbox.count("filtered", sum(kept.count for kept in packets))
