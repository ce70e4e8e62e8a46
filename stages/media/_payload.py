"""A coded frame or a piece of sound, with no more than it takes to write it."""

from typing import Any, NamedTuple

from stages.items._packet import Packet, StreamInfo, av_packet
from stages.media.demux._adts import has_adts, seconds_by_header


class Payload(NamedTuple):
    """Coded data with its time. A minute has thousands, so this is lighter than a `Packet`.

    Attributes:
        time: When it is shown or heard.
        seconds: How long it lasts, or 0 if that is unknown.
    """

    stream: StreamInfo
    data: bytes
    time: float
    seconds: float
    is_keyframe: bool = True
    side_data: tuple[tuple[str, bytes], ...] = ()

    @classmethod
    def of(cls, packet: Packet) -> "Payload":
        stream, data = packet.stream, packet.data
        seconds = seconds_in(stream, data, packet.duration)
        return cls(stream, data, packet.time, seconds, packet.is_keyframe, packet.side_data)

    def at(self, time: float) -> "Payload":
        return Payload(self.stream, self.data, time, self.seconds, self.is_keyframe, self.side_data)

    def to_av(self) -> Any:
        """Return a copy as a PyAV packet with no timestamps."""
        return av_packet(self.data, self.is_keyframe, self.side_data)

    def to_packet(self, source: str, wall_time: float = 0.0) -> Packet:
        return Packet(
            source=source,
            stream=self.stream,
            streams=(self.stream,),
            data=self.data,
            pts=None,
            dts=None,
            duration=round(self.seconds / self.stream.time_base),
            is_keyframe=self.is_keyframe,
            time=self.time,
            wall_time=wall_time,
        )


def seconds_in(stream: StreamInfo, data: bytes, duration: int) -> float:
    """Return how long a packet lasts. The container's own `duration` may be rounded."""
    if has_adts(stream) and (seconds := seconds_by_header(data)) is not None:
        return seconds
    if stream.frame_size:
        return stream.frame_size / stream.rate.numerator
    return duration * stream.time_base.numerator / stream.time_base.denominator
