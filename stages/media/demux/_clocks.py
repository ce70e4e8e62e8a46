"""Ties a source's timeline to this machine's clock, and to the sender's."""

import time

from stages.media.demux._demuxer import PacketSource
from stages.media.demux._timeline import Timeline

# A camera's clock may be slower than ours by this share, which is far more than crystals differ.
_MOST_DRIFT = 0.001
# Packets that are this many seconds late mean that the camera's clock has stood still.
_LONGEST_DELAY = 2.0


class WallClock:
    """Learns from the arrivals of one connection's frames when each time on its timeline was.

    The network only ever delays a frame, so the least delay so far is the best guess. That keeps
    the frames' own spacing, which jitter and B-frames would otherwise spoil.
    """

    def __init__(self) -> None:
        self._zero: float | None = None  # when the time 0 was, by the monotonic clock
        self._latest = 0.0

    def note_arrival(self, frame_time: float) -> None:
        zero = time.monotonic() - frame_time
        if self._zero is None:
            self._zero, self._latest = zero, frame_time
        elif frame_time > self._latest:
            drifted = self._zero + _MOST_DRIFT * (frame_time - self._latest)
            self._zero = drifted if 0 < zero - drifted < _LONGEST_DELAY else zero
            self._latest = frame_time

    def wall_time(self, frame_time: float) -> float:
        """Return the Unix time of a time on the timeline. A step of the system's clock shows."""
        if self._zero is None:
            self.note_arrival(frame_time)
        assert self._zero is not None
        return self._zero + frame_time + (time.time() - time.monotonic())

    def now(self) -> float | None:
        """Return the present as a time on the timeline, or None if no frame has arrived."""
        return None if self._zero is None else time.monotonic() - self._zero


def sender_time(demuxer: PacketSource, timeline: Timeline, frame_time: float) -> float | None:
    """Return the Unix time on the sender's clock, by its latest report."""
    if demuxer.sender_clock is None:
        return None
    pts, reported = demuxer.sender_clock
    then = timeline.time_at(pts * demuxer.facts.time_base)
    return None if then is None else reported + (frame_time - then)
