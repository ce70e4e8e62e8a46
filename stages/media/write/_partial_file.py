"""A file that gets its name only when it is whole. Everything here blocks."""

import errno
import itertools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stages._errors import ArgumentError, OutputExistsError
from stages.media.io._passwords import quoted
from stages.media.write._locking import locked_file

_log = logging.getLogger("streamkit")
# `Path` makes one slash of a URL's two. A single letter before the colon is a Windows drive.
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:(?=[/\\])")


def checked_path(sink: str, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"{sink}: path must be a file's path, not {quoted(path)}")
    if (scheme := _SCHEME.match(str(Path(path)).lstrip())) and not os.path.isdir(scheme[0]):
        # The rest of the URL may hold a password.
        raise ArgumentError(
            f"{sink}: path must be on this machine, not a URL ({scheme[0]}//...); "
            "StreamSink sends video to an RTSP server"
        )
    return Path(path)


def partial_of(path: Path) -> Path:
    return Path(f"{path}.partial")


def has_data(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def refuse_to_replace(path: Path) -> None:
    if os.path.lexists(path):
        raise OutputExistsError(f"{str(path)!r} exists; pass overwrite=True to replace it")


def unused_path(path: Path, *endings: str) -> Path:
    """Return "a.unfinished-1.npy" for "a.npy", with the first number that no file has.

    A number is also taken if a file has that name with one of `endings` after it.
    """
    paths = (path.with_stem(f"{path.stem}.unfinished-{n}") for n in itertools.count(1))
    endings = ("", ".partial", *endings)
    return next(new for new in paths if not any(os.path.lexists(f"{new}{end}") for end in endings))


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` outlast a loss of power. Windows has no way to, and no need."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def log_kept(path: Path, kept: Path) -> None:
    _log.warning("an earlier run left %r unfinished; its work is kept as %r", str(path), str(kept))


class PartialFile:
    """Writes to NAME.partial, and renames that on `commit`.

    If it is closed first, the partial file stays, unless it is empty. Start with `open`; or with
    `lock`, and then decide about an earlier run's file with `set_aside`, `truncate` or `resume`.

    Attributes:
        appended: Where `append` writes next.
    """

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self.path = path
        self.partial = partial_of(path)
        self.appended = 0
        self._overwrite = overwrite
        self._file = locked_file(self.partial)
        self._committed = False
        self._finished_size: int | None = None

    def open(self) -> None:
        """Start an empty file. Without `overwrite`, an earlier run's partial file is kept."""
        self.refuse_to_replace()
        self.lock()
        if has_data(self.partial) and not self._overwrite:
            log_kept(self.path, self.set_aside(unused_path(self.path)))
        self.truncate(0)

    def lock(self) -> None:
        """Become the only writer of the partial file, and leave its contents as they are."""
        if self._file.descriptor < 0 and not self._file.acquire():
            raise self._taken()

    def set_aside(self, new_path: Path) -> Path:
        """Make the locked file the partial file of `new_path`, and start an empty one."""
        self._file.rename(kept := partial_of(new_path))
        self._file.release()
        self.lock()
        return kept

    def resume(self, stored: Path, size: int, ending: bytes = b"") -> None:
        """Go on after the first `size` bytes of `stored`, and `ending`, which they still lack.

        `stored` is the locked partial file, or the finished one. That is then partial again until
        `commit`, or until `close` if it has not grown.
        """
        if stored == self.path:
            if not self._file.replace_with(stored):
                raise self._taken()
            self._finished_size = size + len(ending)
        self.truncate(size)
        self.appended = size
        self.append(ending)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        with self._naming_the_file():
            while rest:
                written = self._file.write_at(offset, rest)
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
            os.ftruncate(self._file.descriptor, size)
        self.appended = min(self.appended, size)

    def commit(self, durably: bool = True) -> None:
        self._check_open()
        if durably:  # or a loss of power could leave the name on missing data
            with self._naming_the_file():
                os.fsync(self._file.descriptor)
        self.refuse_to_replace()
        self._file.rename(self.path)
        self._committed = True
        if durably:
            sync_folder(self.path.parent)

    def take_over(self, other: "PartialFile") -> None:
        """Make what `other` has written the partial file, in place of what this one has."""
        self._check_open()
        other._file.release()
        if not self._file.replace_with(other.partial):
            raise self._taken()

    def discard(self) -> None:
        """Close, and leave no partial file."""
        try:
            if self._file.descriptor >= 0:
                self._file.delete()
        finally:
            self._file.release()

    def make_way(self) -> None:
        self._check_open()
        self.refuse_to_replace()
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        try:
            if self._file.descriptor >= 0 and not self._committed:
                size = os.fstat(self._file.descriptor).st_size
                if size == self._finished_size and not os.path.lexists(self.path):
                    self._file.rename(self.path)
                elif not size:
                    self._file.delete()
        finally:
            self._file.release()

    def refuse_to_replace(self) -> None:
        if self.path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self.path))
        if not self._overwrite:
            refuse_to_replace(self.path)

    def _taken(self) -> OutputExistsError:
        return OutputExistsError(f"another sink is writing {str(self.path)!r}")

    def _check_open(self) -> None:
        """A forked child's file is closed, and the child must not rename its parent's."""
        with self._naming_the_file():
            os.fstat(self._file.descriptor)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = str(self.partial)
            raise
