"""Puts one source's sound in order with its pictures, so that files can be cut by time.

Sound may be stored or sent well before or after the pictures that it goes with.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from stages.items._backlog import MOST_BYTES, MOST_ITEMS
from stages.items._packet import Packet, codes_alike
from stages.media._payload import Payload
from stages.media.demux._nal import NalSyntax, recovers_at_once
from stages.media.write._adapter import Counted
from stages.media.write._muxer import is_needed_from

# A keyframe waits for sound that is up to this many seconds behind the video.
_MOST_LAG = 2.0
_MOST_WAITING = 2048  # packets of each kind
_MOST_SETTLING = 40  # packets of sound that a decoder may need before a cut


class GopStart(NamedTuple):
    """What a file needs in order to start at a keyframe.

    Attributes:
        time: When its first frame is shown. In an open GOP, that is before the keyframe.
        lead_in: Earlier packets that a decoder needs. They are stored again, and hidden.
        is_gradual: The keyframe is whole only after those, so it is not marked as one.
    """

    time: float
    lead_in: tuple[Packet, ...]
    is_gradual: bool


class Entry(NamedTuple):
    """A packet, how many of the source's it stands for, and for a keyframe its `GopStart`."""

    packet: Packet
    packets: int
    start: GopStart | None = None


class Interleaver:
    """The sound that starts before a GOP comes out before its keyframe, and all other after it."""

    def __init__(self) -> None:
        self._video: deque[Counted] = deque()
        self._sound: deque[Counted] = deque()
        self._connection = 0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._newest = self._latest_keyframe = self._sound_end = -math.inf
        self._first: float | None = None  # the time of the first keyframe
        self._shown = -math.inf  # the latest time of a frame that has come out
        self._complete = -math.inf  # No frame that is shown before this is still to come.
        self._recent_sound: deque[Packet] = deque(maxlen=_MOST_SETTLING)
        self._gops: deque[list[Packet]] = deque(maxlen=2)
        self._gop_bytes = 0

    def add(self, packet: Packet, count: int) -> Iterator[Entry]:
        is_video = packet.kind == "video"
        if is_video:
            goes_back = packet.is_keyframe and packet.time < self._latest_keyframe
        else:
            goes_back = packet.time < self._sound_end - _MOST_LAG
        if goes_back or packet.connection != self._connection:
            yield from self.flush()
            self._connection = packet.connection
            self._start_afresh()
        if is_video:
            self._video.append((packet, count))
            self._latest_keyframe = packet.time if packet.is_keyframe else self._latest_keyframe
            self._newest = max(self._newest, packet.time)
        else:
            self._sound.append((packet, count))
            self._sound_end = packet.time + Payload.of(packet).seconds
        yield from self._release(may_wait=len(self._video) < _MOST_WAITING)
        while len(self._sound) > _MOST_WAITING:
            yield self._next_sound()

    def flush(self) -> Iterator[Entry]:
        yield from self._release(may_wait=False)
        while self._sound:
            yield self._next_sound()

    def _release(self, *, may_wait: bool) -> Iterator[Entry]:
        while self._video:
            packet, start = self._video[0][0], None
            if packet.is_keyframe:
                kind = _kind_of(packet)
                if (time := self._start_time(kind, may_wait)) is None:
                    break
                is_first = self._first is None
                self._first = packet.time if self._first is None else self._first
                # The sound that the first pictures need follows them, so that it finds a file.
                while self._sound and (sound := self._sound[0][0]).time < time - 1e-4:
                    shown = max(time, 0) if packet.is_discard else time
                    if is_first and is_needed_from(shown, Payload.of(sound)):
                        break
                    yield self._next_sound()
                start, self._complete = self._gop_start(packet, kind, time), time
            elif packet.time > self._shown:
                self._complete = min(packet.time, self._shown + 1 / packet.stream.rate)
                yield from self._complete_sound()
            self._shown = max(self._shown, packet.time)
            self._keep(packet)
            yield Entry(*self._video.popleft(), start)
        yield from self._complete_sound()

    def _start_time(self, kind: str, may_wait: bool) -> float | None:
        """Return when the GOP of the waiting keyframe starts, or None if it has to wait longer."""
        keyframe, *rest = (packet for packet, _ in self._video)
        time = keyframe.time
        if self._first is None:
            return time
        leading = list(itertools.takewhile(lambda p: p.time < time and not p.is_keyframe, rest))
        if may_wait and kind != "closed" and len(leading) == len(rest):
            return None
        lag = self._newest - max(self._sound_end, self._first)
        if may_wait and len(keyframe.streams) > 1 and self._sound_end < time and lag < _MOST_LAG:
            return None
        return min([time, *(packet.time for packet in leading if not packet.is_discard)])

    def _gop_start(self, keyframe: Packet, kind: str, time: float) -> GopStart:
        gops = [gop for gop in self._gops if gop and codes_alike(gop[0].stream, keyframe.stream)]
        # A gradual refresh may take a little longer than the time from one keyframe to the next.
        needed = gops if kind == "gradual" else gops[-1:] if time < keyframe.time else []
        video = [p for gop in needed for p in gop if p.time >= needed[0][0].time]
        if kind != "gradual":
            self._gops.clear()
        self._gops.append([])
        self._gop_bytes = 0
        sound = [p for p in self._recent_sound if is_needed_from(time, Payload.of(p))]
        return GopStart(
            time if video else keyframe.time, (*video, *sound), kind == "gradual" and bool(video)
        )

    def _keep(self, packet: Packet) -> None:
        self._gop_bytes += packet.nbytes
        if self._gops and self._gop_bytes < MOST_BYTES and len(self._gops[-1]) < MOST_ITEMS:
            self._gops[-1].append(packet)
        else:
            self._gops.clear()

    def _complete_sound(self) -> Iterator[Entry]:
        while (
            self._first is not None
            and self._sound
            and self._sound[0][0].time < self._complete - 1e-4
        ):
            yield self._next_sound()

    def _next_sound(self) -> Entry:
        packet, count = self._sound.popleft()
        self._recent_sound.append(packet)
        return Entry(packet, count)


def _kind_of(keyframe: Packet) -> Literal["closed", "open", "gradual"]:
    """Frames that are shown before an open one may follow it. A gradual one is no whole picture."""
    stream = keyframe.stream
    if stream.codec not in ("h264", "hevc"):
        return "open" if stream.codec.startswith("mpeg") else "closed"
    recovers, kind = False, None
    with suppress(IndexError):  # The packet is damaged.
        for kind, unit in NalSyntax(stream.codec, stream.extradata).head(memoryview(keyframe.data)):
            recovers |= stream.codec == "h264" and kind == 6 and recovers_at_once(unit)
    if stream.codec == "hevc":
        return "closed" if kind == 20 else "open" if kind in range(16, 24) else "gradual"
    return "closed" if kind == 5 else "open" if recovers else "gradual"
