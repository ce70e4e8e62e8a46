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

from stages.media.io._bytes import RandomAccess

_PROBE_SIZE = 64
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


class _Descriptor(FileObject):
    """Reads never use the file offset, which a forked child shares with its parent."""

    def read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def size(self) -> int:
        return os.lseek(self._file.fileno(), 0, os.SEEK_END)  # `fstat` gives 0 for a block device


def on_disk(file: IO[bytes]) -> RandomAccess:
    """Windows has no `pread`, but neither does it fork."""
    file.flush()
    return (_Descriptor if hasattr(os, "pread") else FileObject)(file, threading.Lock())


class _UsersDescriptor(_Descriptor):
    """Leaves the offset alone altogether, because the user's buffered file relies on it."""

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size


def users_file(file: Any, lock: "threading.Lock") -> RandomAccess:
    """Go around the file's own methods where they are known to add nothing."""
    if type(file) is io.BytesIO:
        return InMemory(file.getvalue())  # This shares the buffer, and copies nothing.
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    is_plain = type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
    if is_plain and raw.readable() and hasattr(os, "pread"):
        file.flush()
        return _UsersDescriptor(file, lock)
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
