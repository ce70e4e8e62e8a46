"""Copies a stream to a temporary file, for formats and readers that have to seek."""

import shutil
import tempfile
from collections.abc import Callable

from stages._limits import MAX_SPOOL_BYTES
from stages.media.io._bytes import LARGE_READ, ReadOnceFile, SeekableFile
from stages.media.io._files import OnDisk
from stages.media.io._transfer import TransferError

# Other copies and other programs fill the same disk, so its free space is looked at this often.
_LOOK_EVERY = 16 << 20


class Spool:
    """A copy of `stream` on disk. One thread at a time may call it.

    Args:
        limit: The most bytes. By default it also leaves half of the disk's free space free.
        size: The stream's length, if its sender has declared that.
    """

    def __init__(self, stream: ReadOnceFile, limit: int | None, size: int | None = None) -> None:
        self.stream = stream
        self._limit = limit
        self._declared = size or 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._content: OnDisk | None = None
        self._copied = 0

    def window(self, stopping: Callable[[], bool]) -> SeekableFile:
        """Finish the copy and give a file on it. After a stop, the next call goes on copying."""
        if self._content is None:
            self._copy(stopping)
            self._content = OnDisk(self._file)
        return SeekableFile(self._content, buffer_size=LARGE_READ)

    def close(self) -> None:
        self._file.close()

    def _copy(self, stopping: Callable[[], bool]) -> None:
        limit, next_look = 0, self._copied
        while data := self.stream.read(LARGE_READ):
            if self._copied >= next_look:
                free = shutil.disk_usage(tempfile.gettempdir()).free
                limit = self._limit or min(MAX_SPOOL_BYTES, (free + self._copied) // 2)
                next_look = self._copied + _LOOK_EVERY
            self._copied += len(data)
            if max(self._copied, self._declared) > limit:
                self.stream.error = TransferError(
                    f"it has to be copied to a temporary file, and is over the limit of {limit:,} "
                    "bytes for that; raise spool_bytes, or save it and give its path"
                )
                self._file.truncate(0)
                break
            self._file.write(data)
            if stopping():
                raise TransferError("it was stopped before all of it had arrived")
        if self.stream.error is not None:
            raise self.stream.error
