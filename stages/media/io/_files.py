"""Random access to files on disk, to bytes in memory and to the user's file objects.

Any number of threads may read one of these at once.
"""

import io
import os
import re
import stat
import sys
import threading
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from stages.media.io._bytes import ByteSource
from stages.media.io._transfer import TransferError

_PROBE_SIZE = 64
_TAIL_SIZE = 4096
_DRIVE = re.compile(r"/?([A-Za-z])[:|](?=[/\\]|\Z)")


def path_of_url(url: str) -> str:
    """Return the path that a file:// URL names. Only on Windows can its host be a file server."""
    parts = urlsplit(url)
    host, path = unquote(parts.netloc), unquote(parts.path)
    if sys.platform != "win32":
        return path
    if host.lower() not in ("", "localhost"):
        path = host + path if _DRIVE.match(host) else f"//{host}{path}"
    if drive := _DRIVE.match(path):
        path = f"{drive[1]}:{path[drive.end() :]}"
    return path.replace("/", "\\")


class InMemory:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def read_at(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]

    def size(self) -> int:
        return len(self._data)


class FileObject:
    """Any seekable file. Its readers take turns, since it has only one position."""

    def __init__(self, file: IO[bytes], lock: "threading.Lock") -> None:
        self._file = file
        self._lock = lock

    def read_at(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return bytes(self._file.read(size))

    def size(self) -> int:
        with self._lock:
            self._file.seek(0, os.SEEK_END)
            return self._file.tell()


class OnDisk:
    """A file that the system has open. It may grow meanwhile, but any other change is an error.

    Where there is `pread`, the file's offset is never used. A forked child shares that with its
    parent, and a user's buffered file relies on it. Windows has no `pread`, and does not fork.
    """

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self._file = file
        self._in_turns = None if hasattr(os, "pread") else FileObject(file, threading.Lock())
        self._seen = self._look()

    def read_at(self, offset: int, size: int) -> bytes:
        data = self._read(offset, size)
        status, (length, modified, tail, has_grown) = os.fstat(self._file.fileno()), self._seen
        if (status.st_size, status.st_mtime_ns) != (length, modified):
            # A muxer goes back to its header after its last bytes, so a growing file may change.
            is_growing = status.st_size > length or has_grown
            is_appended = is_growing and self._read(length - len(tail), len(tail)) == tail
            if not is_appended and stat.S_ISREG(status.st_mode):
                raise TransferError("the file has changed since it was opened")
            self._seen = self._look(has_grown=True)
        return data

    def size(self) -> int:
        status = os.fstat(self._file.fileno())
        is_device = stat.S_ISBLK(status.st_mode)  # `fstat` gives 0 for those.
        return os.lseek(self._file.fileno(), 0, os.SEEK_END) if is_device else status.st_size

    def _look(self, *, has_grown: bool = False) -> tuple[int, int, bytes, bool]:
        """Return the file's length, its date and its last bytes, by which it is known again."""
        status = os.fstat(self._file.fileno())
        count = min(status.st_size // 2, _TAIL_SIZE)
        tail = self._read(status.st_size - count, count)
        return status.st_size, status.st_mtime_ns, tail, has_grown

    def _read(self, offset: int, size: int) -> bytes:
        if self._in_turns is not None:
            return self._in_turns.read_at(offset, size)
        return os.pread(self._file.fileno(), size, offset)


def users_file(file: Any, lock: "threading.Lock") -> ByteSource:
    """Go around the file's own methods where they are known to add nothing."""
    if type(file) is io.BytesIO:
        return InMemory(file.getvalue())  # This shares the buffer, and copies nothing.
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    is_plain = type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
    if is_plain and raw.readable() and hasattr(os, "pread"):
        return OnDisk(file)
    return FileObject(file, lock)


def try_to_rewind(file: Any) -> bytes | None:
    """Read a little and seek back. Return None if that works, and otherwise the bytes read.

    `seekable()` cannot be trusted: wrappers of sockets and pipes often say yes.
    """
    # A seek within a buffer proves nothing, so the read has to go past the buffer's end.
    size = _PROBE_SIZE + (len(file.peek(1)) if hasattr(file, "peek") else 0)
    start = file.tell()
    head = bytes(file.read(size))
    try:
        file.seek(start)
        return None if file.tell() == start else head
    except Exception:
        return head
