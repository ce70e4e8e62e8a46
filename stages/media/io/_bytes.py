"""The two kinds of file object that FFmpeg is given: seekable, and read once. Their calls block.

An exception in a read is kept in `error`, and FFmpeg sees the end of the file from then on. PyAV
would otherwise raise the exception from whichever call came next, or print it.
"""

import os
from collections.abc import Callable
from typing import Protocol

SMALL_READ = 1 << 15
LARGE_READ = 1 << 18


class ByteSource(Protocol):
    """Bytes that can be read at any offset. A read may give fewer than are asked for."""

    def read_at(self, offset: int, size: int) -> bytes: ...

    def size(self) -> int: ...


class SeekableFile:
    """A seekable file with a position of its own, so that many can share one `content`.

    Args:
        start: The offset in `content` at which this file begins.
        buffer_size: For FFmpeg's buffer. A large one saves calls into Python during a scan. It
            costs little after a seek, because reads then start small again.
    """

    def __init__(self, content: ByteSource, start: int = 0, buffer_size: int = SMALL_READ):
        self.name = "input"
        self.error: Exception | None = None
        self.buffer_size = buffer_size
        self._content = content
        self._start = self._at = start
        self._read_size = SMALL_READ

    def read(self, size: int) -> bytes:
        # FFmpeg asks for more than its buffer holds only if it needs all of that for one packet.
        if self._read_size < size <= self.buffer_size:
            size = self._read_size
            self._read_size *= 2
        data = self._read_at(self._at, size)
        self._at += len(data)
        return data

    def peek(self, size: int) -> bytes:
        """Return the first `size` bytes, or all that there are."""
        head = bytearray()
        while len(head) < size and (
            more := self._read_at(self._start + len(head), size - len(head))
        ):
            head += more
        return bytes(head)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = self._at if whence == os.SEEK_CUR else self._start
        if whence == os.SEEK_END:
            if (length := self.length()) is None:
                return -1  # FFmpeg does without the size.
            base += length
        self._at = max(self._start, base + offset)
        self._read_size = SMALL_READ
        return self.tell()

    def tell(self) -> int:
        return self._at - self._start

    def length(self) -> int | None:
        try:
            return self._content.size() - self._start
        except Exception:  # Some files cannot seek to their end.
            return None

    def _read_at(self, offset: int, size: int) -> bytes:
        try:
            return b"" if self.error else self._content.read_at(offset, size)
        except Exception as error:
            self.error = error
            return b""


class ReadOnceFile:
    """Bytes that can be read once, in order. They begin with `head`, and go on with `read`."""

    buffer_size = SMALL_READ

    def __init__(self, read: Callable[[int], bytes], head: bytes = b"") -> None:
        self.name = "input"
        self.error: Exception | None = None
        self._read = read
        self._peeked = bytearray(head)
        self._is_exhausted = False
        self._fetched = len(head)

    def read(self, size: int) -> bytes:
        data = bytes(self._peeked[:size])
        del self._peeked[:size]
        return data or self._fetch(size)

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes, or all that are left, and keep them for `read`."""
        while len(self._peeked) < size and (more := self._fetch(SMALL_READ)):
            self._peeked += more
        return bytes(self._peeked[:size])

    def length(self) -> int | None:
        """Return how many bytes there were, once all have been read."""
        return self._fetched if self._is_exhausted else None

    def _fetch(self, size: int) -> bytes:
        try:
            data = b"" if self.error or self._is_exhausted else bytes(self._read(size))
        except Exception as error:
            self.error, data = error, b""
        self._is_exhausted = not data
        self._fetched += len(data)
        return data
