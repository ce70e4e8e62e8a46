"""Tells a camera's decoder when its recorder is losing the race for Python's interpreter lock.

Reading and storing a packet gives the lock up several times. Beside threads that run pure Python,
each of those costs a wait of 5 ms or more, so the recording falls behind until the camera drops
packets. Those threads work on frames, so they rest if the decoder passes on none for a moment.
"""

import math
import time

# A recorder is behind if its packets are this many seconds old.
_LATE = 0.4
# Others are holding the lock if it takes this many seconds to get it back.
_SLOW_RETURN = 0.003
# With the lock free for this many seconds, it has caught up.
_CATCHING_UP = 0.15
# After these seconds, the lock is taken to be held by threads that do not work on our frames.
_LONGEST_HOLD = 10.0
# A recorder that has had no packet for these seconds has nothing to catch up with.
_SILENCE = 2.0


class RecorderLag:
    """The recorder's thread calls `note`, and any thread may read `holds_frames`."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._last_wait = self._last_packet = -math.inf

    @property
    def holds_frames(self) -> bool:
        if (since := self._since) is None:
            return False
        now = time.monotonic()
        return now - since < _LONGEST_HOLD and now - self._last_packet < _SILENCE

    def note(self, wall_time: float) -> None:
        """Call this for each of a live source's packets."""
        if self._since is None and time.time() - wall_time < _LATE:
            return
        before = time.monotonic()
        time.sleep(0)
        now = self._last_packet = time.monotonic()
        if now - before > _SLOW_RETURN:
            self._last_wait, self._since = now, self._since or now
        elif now - self._last_wait > _CATCHING_UP:
            self._since = None
