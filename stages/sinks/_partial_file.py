"""A file that gets its name only when it is whole. Every method blocks."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stages._errors import OutputExistsError
from streamkit import ArgumentError


def checked_path(sink: str, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"{sink}: path must be a file's path, not {path!r}")
    return Path(path)


class PartialFile:
    """Writes to NAME.partial, and renames that on `commit`.

    If it is closed first, the partial file stays, unless it is empty. The next run replaces it.
    """

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self._path = path
        self._partial = Path(f"{path}.partial")
        self._overwrite = overwrite
        self.appended = 0
        self._descriptor = -1
        self._committed = False

    def open(self) -> None:
        if self._path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self._path))
        self._refuse_to_replace()
        descriptor = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            if not self._lock(descriptor):
                raise OutputExistsError(f"another sink is writing {str(self._path)!r}")
            os.ftruncate(descriptor, 0)
        except BaseException:
            os.close(descriptor)
            raise
        self._descriptor = descriptor

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        with self._naming_the_file():
            while rest:
                written = os.pwrite(self._descriptor, rest, offset)
                rest, offset = rest[written:], offset + written

    def append(self, data: bytes) -> None:
        """Add all of `data` after what was appended before, or after an error none of it."""
        try:
            self.write_at(self.appended, data)
        except OSError:
            self.truncate(self.appended)
            raise
        self.appended += len(data)

    def truncate(self, size: int) -> None:
        with self._naming_the_file():
            os.ftruncate(self._descriptor, size)
        self.appended = min(self.appended, size)

    def commit(self, durably: bool = True) -> None:
        if durably:  # or a loss of power could leave the name on missing data
            with self._naming_the_file():
                os.fsync(self._descriptor)
        self._refuse_to_replace()
        os.replace(self._partial, self._path)
        self._committed = True

    def make_way(self) -> None:
        self._refuse_to_replace()
        self._path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._descriptor < 0:
            return
        try:
            if not self._committed and not os.fstat(self._descriptor).st_size:
                self._partial.unlink(missing_ok=True)
        finally:
            os.close(self._descriptor)
            self._descriptor = -1

    def _refuse_to_replace(self) -> None:
        if not self._overwrite and os.path.lexists(self._path):
            raise OutputExistsError(
                f"{str(self._path)!r} exists; pass overwrite=True to replace it"
            )

    def _lock(self, descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # some network file systems have no locks
        # Its last writer may have renamed it between our opening and our locking.
        return self._partial.exists() and os.path.samestat(
            os.fstat(descriptor), self._partial.stat()
        )

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = str(self._partial)
            raise
