"""Puts a transport stream's packets in order where its video moves to another PID.

FFmpeg knows that a packet is complete only when the next one with its PID begins. So it keeps the
last packet of the old PID until the end of the file, where that would decode to a wrong picture.
"""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any

import av

from stages.media.demux._refusals import SIZE_LIMIT
from stages.media.io._raw_bytes import RawBytes

_SYNC_BYTE = b"\x47"
_LEAST_TAIL, _MOST_BYTES = 4096, 8_000_000
_MOST_MISSING = 1000  # A longer step is a new clock, and says nothing of how many frames it cost.


class PidChanges:
    """Filters the packets of one stream.

    Attributes:
        lost: Such last packets that came too late, since the source cannot be read twice.
        missing: How many frames were lost on the way to the file, as in bad reception.
    """

    def __init__(self, raw: RawBytes, stream: av.VideoStream, period_ticks: float) -> None:
        self.lost = self.missing = 0
        self._raw = raw
        self._stream = stream
        self._period = period_ticks
        self._latest_offset: int | None = None
        self._latest_size = 0

    def in_order(self, packets: Iterator["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
        offset, dts, recovered, since_corrupt = -1, None, 0, math.inf
        for packet in packets:
            if packet.stream_index == self._stream.index and (at := packet.pos) is not None:
                if at < offset:
                    self.lost += not recovered
                    recovered = max(0, recovered - 1)
                    continue
                # A packet that was held back leaves a hole in the decoding times.
                step = None if dts is None or packet.dts is None else packet.dts - dts
                if packet.is_keyframe and step is not None and not 0.5 < step / self._period < 1.5:
                    held_back = self._held_back(offset, at)
                    recovered += len(held_back)
                    yield from held_back
                # FFmpeg flags a packet where the stream's counter skips, as it also does between
                # two recordings that were joined. There a keyframe follows.
                since_corrupt = 0 if packet.is_corrupt else since_corrupt + 1
                if since_corrupt <= 2 and step is not None and not packet.is_keyframe:
                    self.missing += max(0, min(round(step / self._period) - 1, _MOST_MISSING))
                offset, dts = at, packet.dts
                self._latest_offset, self._latest_size = at, packet.size
            yield packet

    def has_unread_video(self) -> bool:
        """After the last packet, tell whether the file ends in video that FFmpeg did not follow.

        That happens where recordings of two programs were joined.
        """
        container: Any = self._stream.container
        size, last = container.size or 0, self._latest_offset
        if last is None or size - last < 2 * self._latest_size + _LEAST_TAIL:
            return False
        known = {self._pid_at(last), *(stream.id for stream in container.streams)}
        start = max(last, size - _MOST_BYTES // 8)
        with self._opened(start, size) as part:
            return part is not None and any(each.id not in known for each in part.streams.video)

    def _held_back(self, last: int, following: int) -> list["av.Packet[Any]"]:
        """If the packets at these offsets differ in PID, return the first PID's between them."""
        old, found = self._pid_at(last), []
        if old == self._pid_at(following) or following - last > _MOST_BYTES:
            return []
        # With nothing after these bytes, FFmpeg hands over all that it has of them.
        with self._opened(last, following) as part, contextlib.suppress(av.FFmpegError):
            for stream in () if part is None else part.streams:
                if stream.id == old:
                    found = [packet for packet in stream.container.demux(stream) if packet.size][1:]
        for packet in found:
            packet.stream = self._stream
        return found

    @contextlib.contextmanager
    def _opened(self, start: int, stop: int) -> Iterator[Any]:
        """Give these bytes as a container of their own, or None if they do not open."""
        data = io.BytesIO(self._raw.read_at(start, stop - start))
        try:
            part = av.open(data, "r", format="mpegts", options=SIZE_LIMIT | {"skip_frame": "all"})
        except (av.FFmpegError, UnicodeError):
            yield None
        else:
            with part:
                yield part

    def _pid_at(self, offset: int) -> int:
        head = self._raw.read_at(offset, 7)
        at = 0 if head[:1] == _SYNC_BYTE else 4  # Blu-ray puts a time before each packet.
        return int.from_bytes(head[at + 1 : at + 3]) & 0x1FFF
