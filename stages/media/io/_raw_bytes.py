"""Looks at a source's bytes directly, beside what FFmpeg reads of it."""

import os
import stat

from stages.media.io._access import Access
from stages.media.io._bytes import SeekableFile
from stages.media.io._source import GivenSource
from stages.media.io._target import Target


class RawBytes:
    """Reads at any offset of a source that seeks. It opens nothing until it is first used."""

    def __init__(self, access: Access | None) -> None:
        self._access = access
        self._target: Target | None = None

    def read_at(self, offset: int, size: int) -> bytes:
        """Return the bytes there. With no `access`, or one that does not seek, there are none."""
        if self._access is None:
            return b""
        self._target = self._target or self._access.target()
        if not isinstance(file := self._target.file, SeekableFile):
            return b""
        file.seek(offset)
        data = b""
        while len(data) < size and (more := file.read(size - len(data))):
            data += more
        return data

    def close(self) -> None:
        if self._target is not None:
            self._target.cleanup.close()


def is_one_shot(source: GivenSource) -> bool:
    """Whether it can be read only once, as a pipe can. This blocks."""
    if source.location is None:
        source.check_seeking()
        return source.start is None
    return os.path.exists(source.location) and stat.S_ISFIFO(os.stat(source.location).st_mode)
