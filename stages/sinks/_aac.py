"""MPEG-TS puts an ADTS header before each packet of AAC. MP4 and RTSP want it said only once."""

from dataclasses import replace

import av

from stages.items._packet import Packet, StreamInfo

_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_LOW_COMPLEXITY = 2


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
