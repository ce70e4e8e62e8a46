"""The packets of a source's sound, for whoever writes its pictures again."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import av

from stages.media._describing import describe_sound
from stages.media._payload import Payload, seconds_in
from stages.media.codec._resampler import Resampler
from stages.media.demux import _demuxer

# A decoder of these needs nothing that a `StreamInfo` lacks. Other sound is passed on decoded.
_DESCRIBED = ("aac", "mp3", "mp2", "ac3", "eac3", "opus", "vorbis", "flac", "alac", "dts", "pcm_")
# Sound that is stamped within this many seconds of the last one's end is on the same clock.
_SAME_CLOCK = 0.1
# A feed keeps this many packets for a reader that comes late, and at most this many in all.
_KEPT, _MOST_LIVE, _MOST_STORED = 2048, 4096, 65_536


class SoundStamper:
    """Makes plain packets of a container's sound. Their times are those of its own clock."""

    def __init__(self, stream: Any) -> None:
        self._context: Any = stream.codec_context
        self._stream = describe_sound(stream)
        self._is_described = self._stream.codec.startswith(_DESCRIBED) and bool(self._stream.rate)
        self._tick = self._stream.time_base.as_integer_ratio()
        self._follows = 0.0

    def of(self, packet: _demuxer.Packet) -> list[Payload]:
        stream, pts = self._stream, packet.pts
        time = self._follows if pts is None else pts * self._tick[0] / self._tick[1]
        if self._is_described:
            seconds = seconds_in(stream, data := bytes(packet), packet.duration or 0)
            self._follows = time + seconds
            return [Payload(stream, data, time, seconds)]
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError:
            return []  # This leaves a gap, which becomes silence.
        packets = []
        for frame in frames:
            rate, layout = frame.sample_rate, av.AudioLayout(f"{frame.layout.nb_channels}c")
            plain = replace(
                stream,
                codec="pcm_f32le",
                time_base=Fraction(1, rate),
                rate=Fraction(rate),
                extradata=b"",
                format="flt",
                layout=layout.name,
                frame_size=0,
            )
            frame.pts = None
            for samples in Resampler(frame, layout, rate).convert(frame):
                seconds = samples.shape[1] / rate
                packets.append(Payload(plain, samples.T.astype("<f4").tobytes(), time, seconds))
                time = self._follows = time + seconds
        return packets


class SoundClock:
    """Moves stamped packets, in their order, onto the video's timeline.

    Args:
        origins: Returns what each of the source's clocks up to a time read at the first frame.
            There are several if the clock jumps, as in a broadcast.
    """

    def __init__(self, origins: Callable[[float], Sequence[float]]) -> None:
        self._origins = origins
        self._origin = 0.0
        self._latest: float | None = None

    def placed(self, packet: Payload) -> Payload:
        if (latest := self._latest) is None:
            self._origin = self._origins(0)[0]
        elif abs(packet.time - self._origin - latest) > _SAME_CLOCK + packet.seconds:
            origins = self._origins(latest + 2)
            self._origin = min(origins, key=lambda origin: abs(packet.time - origin - latest))
        self._latest = packet.time - self._origin
        return packet.at(self._latest)


class SoundIsWanted:
    """What a stage offers if it will look for a `SourceSound`."""


class SourceSound:
    """What a decoder shares with the stages after it.

    Attributes:
        lost_until: The sound before this time was dropped, since nobody had come for it.
    """

    lost_until = -math.inf

    def packets(self, start: float) -> Generator[Payload | None, None, None]:
        """Give the packets from just before a time on, or None while the next has not come."""
        raise NotImplementedError


@dataclass(frozen=True)
class StoredSound(SourceSound):
    """The sound of a source that can be opened again."""

    read: Callable[[float], Generator[Payload, None, None]]

    def packets(self, start: float) -> Generator[Payload | None, None, None]:
        return self.read(start)


class SoundFeed(SourceSound):
    """The sound of a source that passes only once. One thread puts, and any may read.

    Attributes:
        is_live: Its pictures are never far behind, so fewer packets need be kept.
    """

    def __init__(self) -> None:
        self.is_live = False
        self._lock = threading.Lock()
        self._waiting: deque[list[Any]] = deque()  # each packet, with the clock that will place it
        self._dropped = 0
        self._readers: weakref.WeakSet[_Reader] = weakref.WeakSet()

    def put(self, packet: Payload, clock: SoundClock | None = None) -> None:
        with self._lock:
            self._waiting.append([packet, clock])
            read = min((reader.count for reader in self._readers), default=0) - self._dropped
            is_full = len(self._waiting) > (_MOST_LIVE if self.is_live else _MOST_STORED)
            if read > _KEPT or is_full:
                time = self._placed(0).time
                self.lost_until = time if read <= 0 else self.lost_until
                self._waiting.popleft()
                self._dropped += 1

    def packets(self, start: float) -> Generator[Payload | None, None, None]:
        reader = _Reader()
        with self._lock:
            self._readers.add(reader)
        while True:
            with self._lock:
                reader.count = max(reader.count, self._dropped)
                place = reader.count - self._dropped
                packet = self._placed(place) if place < len(self._waiting) else None
                reader.count += packet is not None
            yield packet

    def _placed(self, place: int) -> Payload:
        """A packet is placed as late as may be, since the video's clock is known only then."""
        entry = self._waiting[place]
        if entry[1] is not None:
            entry[:] = entry[1].placed(entry[0]), None
        packet: Payload = entry[0]
        return packet


class _Reader:
    count = 0
