"""Frames on their way from a decoder's thread to the event loop."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

# A stored video is decoded this far ahead of the pipeline.
_MOST_FRAMES, _MOST_BYTES = 16, 12_000_000
# While it catches up, a camera waits for the pipeline only as long as it stays this much faster
# than real time.
_CATCH_UP = 2.0


class FrameBacklog:
    """A stored video waits for room. A live source keeps its newest frames instead.

    Args:
        live_frames: How many a live source keeps.
        on_wait: Is told True before `put` waits, and False after.
    """

    def __init__(self, live_frames: int, on_wait: Callable[[bool], None]) -> None:
        self._live_frames = live_frames
        self._on_wait = on_wait
        self._frames: deque[Any] = deque()
        self._event_start: object = None
        self._catching_up: tuple[float, float | None] | None = None  # since when, and what time
        self._is_closed = False
        self._taken = threading.Condition()

    def put(self, frame: Any) -> None:
        """Add a stored video's frame."""
        most = max(2, min(_MOST_FRAMES, _MOST_BYTES // frame.nbytes))
        with self._taken:
            if len(self._frames) >= most:
                self._wait_for_fewer_than(most // 2 + 1, None)
            self._frames.append(frame)

    def put_live(self, frame: Any, *, starts_event: bool) -> int:
        """Add a live frame, and return how many were dropped. An event's first frame never is."""
        with self._taken:
            frames = self._frames
            if self._catching_up is not None:
                since, first_time = self._catching_up
                first_time = frame.info.time if first_time is None else first_time
                self._catching_up = since, first_time
                left = since + (frame.info.time - first_time) / _CATCH_UP - time.monotonic()
                if left > 0 and len(frames) >= self._live_frames:
                    self._wait_for_fewer_than(self._live_frames, left)
            frames.append(frame)
            if starts_event and self._event_start is None:
                self._event_start = frame
            if len(frames) <= self._live_frames:
                return 0
            del frames[frames[0] is self._event_start]
            return 1

    def catch_up(self, is_behind: bool) -> None:
        """Say that the coming frames are of packets that were kept, or that those are over."""
        self._catching_up = (time.monotonic(), None) if is_behind else None

    def take(self) -> Any:
        with self._taken:
            if not self._frames:
                return None
            self._taken.notify()
            if self._frames[0] is self._event_start:
                self._event_start = None
            return self._frames.popleft()

    def close(self) -> None:
        with self._taken:
            self._is_closed, self._event_start = True, None
            self._frames.clear()
            self._taken.notify()

    def _wait_for_fewer_than(self, count: int, timeout: float | None) -> None:
        self._on_wait(True)
        self._taken.wait_for(lambda: self._is_closed or len(self._frames) < count, timeout)
        self._on_wait(False)
