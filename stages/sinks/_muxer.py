"""Writes packets into an FFmpeg output as they are, with new timestamps. Everything here blocks."""

import heapq
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av

from stages.items._packet import Packet, StreamInfo
from stages.sinks._encoding import CLOCK

_DEEPEST_REORDERING = 16  # This is the limit of H.264 and of HEVC.
_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_LOW_COMPLEXITY = 2


def starts_gop(packet: Packet) -> bool:
    return packet.is_keyframe and packet.kind == "video"


def all_code_alike(old: tuple[StreamInfo, ...], new: tuple[StreamInfo, ...]) -> bool:
    """Whether a header that was written for the `old` streams serves the `new` ones."""
    return old is new or (len(old) == len(new) and all(map(_codes_alike, old, new)))


def _codes_alike(one: StreamInfo, other: StreamInfo) -> bool:
    """A video's rate is only a guess, which is made again at each connection."""
    rate = other.rate if one.kind == "video" else one.rate
    return one == other or replace(one, rate=rate, time_base=other.time_base) == other


class Muxer:
    """One output, with a video stream and perhaps sound.

    Timestamps come from each packet's `time`. The container's own start anew with each connection,
    and RTSP and Matroska have no dts at all.

    Args:
        streams: The video, and then the sound if it is wanted.
        origin: The `time` that becomes 0.
    """

    def __init__(
        self,
        target: Any,
        format: str,
        options: Mapping[str, str],
        streams: tuple[StreamInfo, ...],
        origin: float,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        # By default FFmpeg keeps packets back for seconds until the other stream catches up, and
        # refuses MP3 at the low rates that cameras use.
        options = {"max_interleave_delta": "1", "strict": "unofficial", **options}
        self._container = av.open(target, "w", format=format, container_options=options)
        self._origin = origin
        self._tracks: dict[str, tuple[Any, _VideoStamps | _SoundStamps]] = {}
        try:
            for info in streams:
                stamps = _VideoStamps(info) if info.kind == "video" else _SoundStamps(info)
                stream = (with_config(info) if has_adts(info) else info).add_to(self._container)
                stream.time_base = stamps.time_base
                self._tracks[info.kind] = stream, stamps
            self._container.metadata.update(metadata or {})
            self._container.start_encoding()
        except BaseException:
            self._container.close()
            raise

    def write(self, packet: Packet) -> None:
        stream, stamps = self._tracks[packet.kind]
        copy = (without_header(packet) if has_adts(packet.stream) else packet).to_av()
        copy.stream, copy.time_base = stream, stamps.time_base
        copy.pts, copy.dts, copy.duration = stamps.of(packet, packet.time - self._origin)
        self._container.mux_one(copy)

    def close(self) -> None:
        self._container.close()


class _VideoStamps:
    """A frame's dts is the pts of the frame that is shown `reorder_depth` places before it."""

    time_base = Fraction(1, CLOCK)

    def __init__(self, info: StreamInfo) -> None:
        self._period = max(1, round(CLOCK / info.rate))
        self._depth = info.reorder_depth
        self._unused_pts: list[int] = []  # a heap
        self._dts: int | None = None

    def of(self, packet: Packet, seconds: float) -> tuple[int, int, int]:
        """Return the pts, the dts and the duration."""
        pts, unused = round(seconds * CLOCK), self._unused_pts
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
        return max(pts, dts), dts, _ticks(packet, self.time_base) or self._period


class _SoundStamps:
    def __init__(self, info: StreamInfo) -> None:
        self.time_base = 1 / info.rate
        self._frame_size = info.frame_size
        self._last: tuple[int, int] | None = None

    def of(self, packet: Packet, seconds: float) -> tuple[int, int, int]:
        """Return the pts, the dts and the duration."""
        pts = round(seconds / self.time_base)
        if self._last is not None:
            last_pts, last_duration = self._last
            # A packet that follows the last but for rounding or jitter must leave no gap.
            follows = abs(pts - last_pts - last_duration) < last_duration / 2
            pts = last_pts + last_duration if follows else max(pts, last_pts + 1)
        duration = self._frame_size or _ticks(packet, self.time_base)
        self._last = pts, duration
        return pts, pts, duration


def _ticks(packet: Packet, time_base: Fraction) -> int:
    return max(0, round(packet.duration * packet.stream.time_base / time_base))


def has_adts(info: StreamInfo) -> bool:
    return info.codec == "aac" and not info.extradata


def with_config(info: StreamInfo) -> StreamInfo:
    """Return `info` with an AudioSpecificConfig as its extradata."""
    # HE-AAC has a core at half its rate, and a decoder finds the rest by itself.
    core_rate = info.rate / 2 if info.frame_size == 2048 else info.rate
    index = min(range(len(_RATES)), key=lambda n: abs(_RATES[n] - core_rate))
    channels = av.AudioLayout(info.layout or "mono").nb_channels
    config = _LOW_COMPLEXITY << 11 | index << 7 | min(channels, 7) << 3
    return replace(info, extradata=config.to_bytes(2))


def without_header(packet: Packet) -> Packet:
    data = packet.data
    if len(data) < 10 or int.from_bytes(data[:2]) >> 4 != 0xFFF:
        return packet
    return replace(packet, data=data[7 if data[1] & 1 else 9 :])  # A checksum takes two bytes.
