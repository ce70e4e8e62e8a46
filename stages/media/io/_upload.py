"""Hands the bytes of an async stream to the thread that demuxes them."""

import io
import threading
from collections import deque

_AHEAD = 1 << 20
# A sender is ahead of the reader if this many bytes are waiting, or come within these seconds.
_PLENTY, _PATIENCE = 1 << 17, 0.02


class Upload:
    """Chunks that one thread puts in, about a megabyte ahead of the thread that reads them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._chunks: deque[io.BytesIO] = deque()
        self._held = 0
        self._ended = False
        self._error: Exception | None = None

    def end(self, error: Exception | None = None) -> None:
        """Mark the end of the upload. The reader gets `error` after the last chunk."""
        with self._changed:
            self._error = self._error or error
            self._ended = True
            self._changed.notify_all()

    def read(self, size: int) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._held or self._ended)
            while self._chunks:
                if data := self._chunks[0].read(size):
                    self._held -= len(data)
                    self._changed.notify_all()
                    return data
                self._chunks.popleft()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return b""

    def is_ahead(self) -> bool:
        """Whether the next packets can be read without waiting for the sender."""
        with self._changed:
            return self._changed.wait_for(lambda: self._held >= _PLENTY or self._ended, _PATIENCE)

    def put(self, chunk: bytes) -> bool:
        """Add a chunk without waiting. Return whether there is room for more."""
        with self._changed:
            self._chunks.append(io.BytesIO(chunk))
            self._held += len(chunk)
            self._changed.notify_all()
            return self._held <= _AHEAD

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._held <= _AHEAD // 2 or self._ended)
