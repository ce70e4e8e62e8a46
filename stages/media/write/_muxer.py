"""Writes packets into an FFmpeg output as they are, with new timestamps. Everything here blocks."""

import bisect
import heapq
import io
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import IO, Any

import av

from stages.items._packet import Packet, StreamInfo, codes_alike
from stages.media._payload import Payload
from stages.media.demux._adts import has_adts, with_config, without_header

_CLOCK = 90_000  # ticks in a second
_DEEPEST_REORDERING = 16  # This is the limit of H.264 and of HEVC.
# Matroska can hide only as many samples before its start as the codec's encoder puts there.
_PRIMING = {"aac": ("aac", 1024), "opus": ("libopus", 312)}


def starts_gop(packet: Packet) -> bool:
    return packet.is_keyframe and packet.kind == "video"


def is_needed_from(start: float, sound: Payload) -> bool:
    """Whether the sound from `start` on is in this packet, or cannot be decoded without it."""
    settling = 0.08 if sound.stream.codec in ("opus", "mp3") else sound.seconds
    return sound.time + sound.seconds + settling > start + 1e-4


def priming_seconds(sound: StreamInfo) -> float:
    return _PRIMING.get(sound.codec, ("", 0))[1] / int(sound.rate)


def all_code_alike(old: tuple[StreamInfo, ...], new: tuple[StreamInfo, ...]) -> bool:
    """Whether a header that was written for the `old` streams serves the `new` ones."""
    return old is new or (len(old) == len(new) and all(map(codes_alike, old, new)))


def reorder_depth(times: Iterable[float]) -> int:
    """Return the most frames that are stored before any one frame, and are shown after it."""
    earlier: list[float] = []
    depth = 0
    for time in times:
        depth = max(depth, len(earlier) - bisect.bisect(earlier, time))
        bisect.insort(earlier, time)
        del earlier[:-_DEEPEST_REORDERING]
    return depth


class Muxer:
    """One output, with a video stream and perhaps sound.

    Timestamps come from each packet's `time`. The container's own start anew with each connection,
    and RTSP and Matroska have no dts at all.

    Args:
        streams: The video, and then the sound if it is wanted.
        origin: The `time` that becomes 0. An MP4 hides what comes before it.
        states_rate: If false, the header gives no frame rate, since the frames come unevenly.
        is_primed: In Matroska, the sound starts `priming_seconds` before the origin.
        read_back: Opens what has been written, so that FFmpeg can move the index to the front.
        after: An earlier piece of the same stream, whose timestamps this one continues.
    """

    def __init__(
        self,
        target: Any,
        format: str,
        options: Mapping[str, str],
        streams: tuple[StreamInfo, ...],
        origin: float,
        metadata: Mapping[str, str] | None = None,
        *,
        states_rate: bool = True,
        is_primed: bool = False,
        read_back: Callable[[], IO[bytes]] | None = None,
        after: "Muxer | None" = None,
    ) -> None:
        # By default FFmpeg keeps packets back for seconds until the other stream catches up, and
        # refuses MP3 at the low rates that cameras use.
        options = {"max_interleave_delta": "1", "strict": "unofficial", **options}
        io_open: Any = read_back and (lambda *_: read_back())
        self._container = av.open(
            target, "w", format, container_options=options, io_open=io_open, buffer_size=1 << 18
        )
        self._origin = origin
        self._tracks: dict[str, tuple[Any, _VideoStamps | _SoundStamps]] = {}
        try:
            for info in streams:
                stamps = _VideoStamps(info) if info.kind == "video" else _SoundStamps(info)
                stamps = stamps if after is None else after._tracks[info.kind][1]
                stream = self._add(with_config(info), is_primed)
                stream.time_base = stamps.time_base
                if info.codec == "hevc" and format in ("mp4", "mov"):
                    stream.codec_context.codec_tag = "hvc1"  # Apple's players refuse "hev1".
                if info.kind == "video" and not states_rate:
                    stream.codec_context.framerate = Fraction(0)
                self._tracks[info.kind] = stream, stamps
            self._container.metadata.update(metadata or {})
            self._container.start_encoding()
        except BaseException:
            self._container.close()
            raise

    def write(self, packet: Payload, end: float = math.inf) -> None:
        """Write a packet. If it would last beyond the time `end`, it is given a shorter length."""
        stream, stamps = self._tracks[packet.stream.kind]
        if has_adts(packet.stream):
            packet = packet._replace(data=without_header(packet.data))
        copy = packet.to_av()
        copy.stream, copy.time_base = stream, stamps.time_base
        pts, copy.dts, duration = stamps.of(packet.time - self._origin, packet.seconds)
        if end < math.inf:
            duration = max(1, min(duration, round((end - self._origin) * stamps.rate) - pts))
        copy.pts, copy.duration = pts, duration
        self._container.mux_one(copy)

    def close(self) -> None:
        self._container.close()

    def _add(self, info: StreamInfo, is_primed: bool) -> Any:
        if not (is_primed and info.codec in _PRIMING):
            return info.add_to(self._container)
        # PyAV can set a stream's priming only by copying that of an open encoder.
        with av.open(io.BytesIO(), "w", format="null") as holder:
            template: Any = holder.add_stream(_PRIMING[info.codec][0])
            holder.start_encoding()
            stream = self._container.add_stream_from_template(template, opaque=True)
        info._describe_to(stream.codec_context)
        return stream


class _VideoStamps:
    """A frame's dts is the pts of the frame that is shown `reorder_depth` places before it.

    Attributes:
        rate: The ticks in a second. A frame lasts a whole number of them.
    """

    def __init__(self, info: StreamInfo) -> None:
        unit = info.rate.numerator if info.rate.numerator <= 2 * _CLOCK else 1
        self.rate = -(-_CLOCK // unit) * unit
        self.time_base = Fraction(1, self.rate)
        self._period = max(1, round(self.rate / info.rate))
        self._depth = info.reorder_depth
        self._unused_pts: list[int] = []  # a heap
        self._dts: int | None = None

    def of(self, time: float, seconds: float) -> tuple[int, int, int]:
        """Return the pts, the dts and the duration."""
        pts, unused = round(time * self.rate), self._unused_pts
        if self._dts is None:
            unused += range(pts - self._depth * self._period, pts, self._period)
            dts = heapq.heappushpop(unused, pts)
        elif pts < self._dts and len(unused) < _DEEPEST_REORDERING:
            # The stream reorders more than it said. This frame is late, but the next will not be.
            dts = self._dts + 1
            heapq.heappush(unused, dts + 1)
        else:
            dts = max(heapq.heappushpop(unused, pts), self._dts + 1)
        self._dts = dts
        return max(pts, dts), dts, max(0, round(seconds * self.rate)) or self._period


class _SoundStamps:
    def __init__(self, info: StreamInfo) -> None:
        self.rate, self.time_base = int(info.rate), 1 / info.rate
        self._last: tuple[int, int] | None = None

    def of(self, time: float, seconds: float) -> tuple[int, int, int]:
        """Return the pts, the dts and the duration."""
        pts = round(time * self.rate)
        if self._last is not None:
            last_pts, last_duration = self._last
            # A packet that follows the last but for rounding or jitter must leave no gap.
            follows = abs(pts - last_pts - last_duration) < last_duration / 2
            pts = last_pts + last_duration if follows else max(pts, last_pts + 1)
        duration = max(0, round(seconds * self.rate))
        self._last = pts, duration
        return pts, pts, duration
