"""Bytes from Python, in the forms that FFmpeg reads. `read` and `seek` block.

An error in a read is kept in `error`, and looks like the end to FFmpeg. PyAV would otherwise raise
it from whichever call came next, or print it.
"""

import io
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import IO

_CHUNK = 1 << 16
_UPLOAD_AHEAD = 1 << 20


class Window:
    """A seekable file from `start` on, with a position of its own, so that runs can share it."""

    def __init__(self, file: IO[bytes], start: int = 0, lock: "threading.Lock | None" = None):
        self.name = "input"
        self.error: Exception | None = None
        self._file = file
        self._start = self._at = start
        self._lock = lock or threading.Lock()

    def read(self, size: int) -> bytes:
        try:
            with self._lock:
                self._file.seek(self._at)
                data = bytes(self._file.read(size))
        except Exception as error:
            self.error, data = error, b""
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = self._at if whence == os.SEEK_CUR else self._start
        if whence == os.SEEK_END:
            with self._lock:
                self._file.seek(0, os.SEEK_END)
                base = self._file.tell()
        self._at = max(self._start, base + offset)
        return self.tell()

    def tell(self) -> int:
        return self._at - self._start


class Stream:
    """Bytes that can be read once, in order."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.name = "input"
        self.error: Exception | None = None
        self._read = read
        self._peeked = b""

    def read(self, size: int) -> bytes:
        data, self._peeked = self._peeked[:size], self._peeked[size:]
        return data or self._fetch(size)

    def peek(self, size: int) -> bytes:
        while len(self._peeked) < size and (more := self._fetch(_CHUNK)):
            self._peeked += more
        return self._peeked[:size]

    def has_index_last(self) -> bool:
        """Whether it is an MP4 whose frames come before the table that says where they are."""
        at = 0
        while at < _UPLOAD_AHEAD:
            box = self.peek(at + 8)[at:]
            size, kind = int.from_bytes(box[:4]), box[4:]
            if kind not in (b"ftyp", b"free", b"skip", b"wide", b"uuid", b"pdin") or size < 8:
                return kind == b"mdat"
            at += size
        return True

    def copy_to(self, file: IO[bytes], stopping: Callable[[], bool]) -> Window:
        while not stopping() and (data := self.read(_CHUNK)):
            file.write(data)
        window = Window(file)
        window.error = self.error
        return window

    def _fetch(self, size: int) -> bytes:
        try:
            return b"" if self.error else bytes(self._read(size))
        except Exception as error:
            self.error = error
            return b""


class Upload:
    """Chunks that one thread puts in, about a megabyte ahead of the thread that reads them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._chunks: deque[io.BytesIO] = deque()
        self._held = 0
        self._ended = False
        self._error: Exception | None = None

    def end(self, error: Exception | None = None) -> None:
        """Say that no more will come. The reader gets `error` after the last chunk."""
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

    def put(self, chunk: bytes) -> bool:
        """Add a chunk without waiting. Return whether there is room for more."""
        with self._changed:
            self._chunks.append(io.BytesIO(chunk))
            self._held += len(chunk)
            self._changed.notify_all()
            return self._held <= _UPLOAD_AHEAD

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._held <= _UPLOAD_AHEAD // 2 or self._ended)
