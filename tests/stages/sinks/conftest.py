import errno
import os

import pytest

from stages.sinks._mp4_file import Mp4File


@pytest.fixture
def disk(monkeypatch):
    """While `disk.is_full`, a write stores half of its bytes and fails."""
    write_at = Mp4File._write_at

    def write(file, offset, data):
        write_at(file, offset, data[: len(data) // 2] if write.is_full else data)
        if write.is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write.is_full = False
    monkeypatch.setattr(Mp4File, "_write_at", write)
    return write
