"""The folder of a recording sink: what its files are called, and when they are deleted."""

import contextlib
import hashlib
import heapq
import io
import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, Literal

from stages._arguments import integer, positive
from stages.media.write._partial_file import checked_path, sync_folder
from stages.sinks._mp4_file import SIGNATURE

_log = logging.getLogger("streamkit")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_STAMP = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{3}Z"
RECORDING_NAME = re.compile(_STAMP + r"(?:\.clip)?\.mp4")
# Windows has devices of some names, and there and on macOS "Door" is the same folder as "door".
_PLAIN_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)\Z|.*--)[a-z0-9][a-z0-9_-]{0,63}")
_END_BYTES = 1 << 16
_SHARING_VIOLATION = 32  # Windows' error for deleting a file that a program has open
_RETRY_SECONDS = 10.0


def folder_name(source: str) -> str:
    """Return a name that is safe on every system, and that no other source has."""
    if _PLAIN_NAME.fullmatch(source):
        return source
    readable = re.sub(r"\W+", "_", source)[-40:].strip("_") or "source"
    return f"{readable}--{hashlib.sha256(source.encode(errors='surrogatepass')).hexdigest()[:8]}"


def name_at(milliseconds: int, suffix: str) -> str:
    """Return the name of a file that starts at this Unix time. Such names sort by their times."""
    moment = _EPOCH + timedelta(milliseconds=milliseconds)
    return f"{moment:%Y-%m-%dT%H-%M-%S}.{milliseconds % 1000:03d}Z{suffix}"


def time_in_name(name: str) -> float:
    return datetime.fromisoformat(name[:11] + name[11:24].replace("-", ":")).timestamp()


class Archive:
    """A subfolder for each source. All the runs of one sink share it, and every call blocks.

    Args:
        suffix: What follows the time in a file's name.
    """

    def __init__(
        self,
        sink: str,
        folder: str | os.PathLike[str],
        suffix: str,
        keep: float | None,
        max_bytes: int | None,
    ) -> None:
        self.folder = checked_path(sink, folder).absolute()
        self._suffix = suffix
        self._keep = math.inf if keep is None else positive(sink, "keep", keep)
        self._max_bytes = math.inf if max_bytes is None else integer(sink, "max_bytes", max_bytes)
        self._deletes = keep is not None or max_bytes is not None
        self._lock = threading.Lock()
        self._sizes: dict[str, int] = {}  # of the files that count, open ones too, by their paths
        self._total = 0
        # A heap of when each was last written, by the monotonic clock and by the file's date. Ages
        # go by the first, so that a step of the wall clock expires nothing.
        self._finished: list[tuple[float, float, str]] = []
        self._in_use: list[tuple[float, str]] = []  # when to try each again, and paths

    def adopt(self, source: str) -> None:
        """Let the files that earlier runs recorded of `source` count, and be deleted."""
        if not self._deletes:
            return
        # If the folder is missing or cannot be read, the first write will say what is wrong.
        with (
            self._lock,
            contextlib.suppress(OSError),
            os.scandir(self.folder / folder_name(source)) as entries,
        ):
            for entry in entries:
                is_named = re.fullmatch(_STAMP + re.escape(self._suffix), entry.name)
                if is_named and entry.path not in self._sizes:
                    self._adopt_file(entry.path)

    def create(self, source: str, milliseconds: int) -> tuple[io.FileIO, int]:
        """Create a file named after this Unix time, or the first later one that is free."""
        folder = self.folder / folder_name(source)
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            sync_folder(self.folder)
        while True:
            try:
                return _HeldFile(str(folder / name_at(milliseconds, self._suffix))), milliseconds
            except FileExistsError:
                milliseconds += 1

    def note_size(self, path: Path, size: int, *, is_finished: bool = False) -> None:
        with self._lock:
            self._set_size(str(path), size)
            if is_finished and self._deletes:
                heapq.heappush(self._finished, (time.monotonic(), time.time(), str(path)))

    def delete(self, path: Path) -> None:
        """Delete a file that was never finished."""
        with self._lock:
            self._total -= self._sizes.pop(str(path), 0)
        path.unlink()

    def is_due(self) -> bool:
        """Whether `delete_old` has anything to do. This alone does not block."""
        # The newest file stays, even if it is larger than the limit by itself.
        is_too_large = self._total > self._max_bytes and len(self._finished) > 1
        expiry = time.monotonic() - self._keep
        has_expired = any(written < expiry for written, *_ in self._finished[:1])
        return is_too_large or has_expired or self._is_retry_due()

    def delete_old(self, keep_alive: Callable[[], None], most: int = 64) -> None:
        """Delete the oldest finished files, but only `most`, so that recording is not held up."""
        with self._lock:
            for _ in range(most):
                if not self.is_due():
                    return
                keep_alive()
                if self._is_retry_due():
                    self._adopt_file(self._in_use.pop(0)[1])
                else:
                    self._delete_finished(heapq.heappop(self._finished)[-1])

    def _adopt_file(self, path: str) -> None:
        self._set_size(path, 0)
        with contextlib.suppress(OSError):
            status = os.stat(path, follow_symlinks=False)
            self._set_size(path, status.st_size)
            age = max(0.0, time.time() - status.st_mtime)
            heapq.heappush(self._finished, (time.monotonic() - age, status.st_mtime, path))

    def _delete_finished(self, path: str) -> None:
        size = self._sizes.pop(path, 0)
        self._total -= size
        try:
            if _is_ours(path):
                if os.path.getsize(path) != size:  # Another process has written to it since.
                    self._adopt_file(path)
                else:
                    os.unlink(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            is_held = getattr(error, "winerror", None) == _SHARING_VIOLATION
            if is_held or isinstance(error, BlockingIOError):
                self._sizes[path] = 0
                self._in_use.append((time.monotonic() + _RETRY_SECONDS, path))
            else:
                _log.warning("an old recording cannot be deleted: %s", error)

    def _is_retry_due(self) -> bool:
        return any(due <= time.monotonic() for due, _ in self._in_use[:1])

    def _set_size(self, path: str, size: int) -> None:
        if self._deletes:
            self._total += size - self._sizes.get(path, 0)
            self._sizes[path] = size


class _HeldFile(io.FileIO):
    """A new file that no other sink or process deletes until it is closed."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "x")
        _flock(self, "LOCK_EX")

    def close(self) -> None:
        if not self.closed:
            _flock(self, "LOCK_UN")  # A forked child would otherwise keep the lock.
        super().close()


def _flock(file: IO[bytes], how: Literal["LOCK_EX", "LOCK_SH", "LOCK_UN"]) -> None:
    """With "LOCK_SH", raise `BlockingIOError` if it is held. Windows deletes no open file."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, getattr(fcntl, how) | (fcntl.LOCK_NB if how == "LOCK_SH" else 0))
        except BlockingIOError:
            raise
        except OSError:
            pass  # Some network file systems have no locks.


def _is_ours(path: str) -> bool:
    """Raise `BlockingIOError` if it is still being recorded."""
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        _flock(file, "LOCK_SH")
        ends = file.read(_END_BYTES)
        file.seek(-len(ends), os.SEEK_END)
        ends += file.read()
    return not ends or SIGNATURE.encode() in ends  # A kill can leave a new file empty.
