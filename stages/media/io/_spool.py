"""Copies a stream to a temporary file, for formats and readers that have to seek."""

import tempfile
from collections.abc import Callable

from stages.media.io._bytes import LARGE_READ, Stream, Window
from stages.media.io._files import on_disk
from stages.media.io._transfer import TransferError


class Spool:
    """A copy of `stream` on disk. One thread at a time may call it."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def window(self, stopping: Callable[[], bool]) -> Window:
        """Finish the copy and give a file on it. After a stop, the next call goes on copying."""
        while data := self.stream.read(LARGE_READ):
            self._file.write(data)
            if stopping():
                raise TransferError("it was stopped before all of it had arrived")
        if self.stream.error is not None:
            raise self.stream.error
        return Window(on_disk(self._file), buffer_size=LARGE_READ)

    def close(self) -> None:
        self._file.close()
