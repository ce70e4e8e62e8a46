"""AAC with a header before each packet, as in MPEG-TS. Its format may change at any packet."""

from dataclasses import replace
from typing import Any

import av

from stages.items._packet import StreamInfo

_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_LOW_COMPLEXITY, _BLOCK = 2, 1024


def has_adts(info: StreamInfo) -> bool:
    return info.codec == "aac" and not info.extradata


def seconds_by_header(data: bytes | memoryview) -> float | None:
    if not _has_header(data) or (index := data[2] >> 2 & 15) >= len(_RATES):
        return None
    return ((data[6] & 3) + 1) * _BLOCK / _RATES[index]


def mend_times(packet: Any) -> None:
    """Correct a PyAV packet of any sound, if FFmpeg has timed it by a rate that no longer holds."""
    context = packet.stream.codec_context
    if context.extradata_size or context.name != "aac" or not packet.duration:
        return
    if (seconds := seconds_by_header(memoryview(packet))) is not None:
        duration = round(seconds * packet.time_base.denominator / packet.time_base.numerator)
        if abs(duration - packet.duration) > 1:
            packet.duration = duration
            if packet.pos is None:  # Only the first of those that are stored together has a time.
                packet.pts = packet.dts = None


def with_config(info: StreamInfo) -> StreamInfo:
    """Return `info`, with an AudioSpecificConfig as its extradata if it has ADTS."""
    if not has_adts(info):
        return info
    index, channels = _rate_and_channels(info)
    return replace(info, extradata=(_LOW_COMPLEXITY << 11 | index << 7 | channels << 3).to_bytes(2))


def strays_from(info: StreamInfo, data: bytes) -> bool:
    """Whether a packet's own header gives another rate or other channels than its stream."""
    if not (has_adts(info) and _has_header(data)):
        return False
    index, channels = _rate_and_channels(info)
    own_channels = (data[2] & 1) << 2 | data[3] >> 6
    is_parametric_stereo = info.frame_size > _BLOCK and (own_channels, channels) == (1, 2)
    return data[2] >> 2 & 15 != index or (own_channels != channels and not is_parametric_stereo)


def without_header(data: bytes) -> bytes:
    return data[7 if data[1] & 1 else 9 :] if _has_header(data) else data  # A checksum takes two.


def _has_header(data: bytes | memoryview) -> bool:
    return len(data) >= 10 and int.from_bytes(data[:2]) >> 4 == 0xFFF


def _rate_and_channels(info: StreamInfo) -> tuple[int, int]:
    """Return AAC's own numbers for them."""
    # HE-AAC has a core at half its rate, and a decoder finds the rest by itself.
    core_rate = int(info.rate) / (2 if info.frame_size > _BLOCK else 1)
    index = min(range(len(_RATES)), key=lambda n: abs(_RATES[n] - core_rate))
    return index, min(av.AudioLayout(info.layout or "mono").nb_channels, 7)
