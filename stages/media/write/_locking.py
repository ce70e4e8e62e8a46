"""Keeps two sinks from writing one file, and renames that file while it is theirs.

A `flock` belongs to every copy of its descriptor, and a forked child gets a copy. So a child closes
its copies at once: it then neither holds the lock nor can write to its parent's file.
"""

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

# Windows would otherwise turn each "\n" into "\r\n". It has no flag against following links.
_FLAGS = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)
# On Windows, virus scanners and indexers open each new file for a moment. These are the waits.
_PATIENCE = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)


class LockedFile:
    """A file that is open for writing, under an exclusive lock.

    Attributes:
        descriptor: It is -1 before `acquire`, after `release`, and in a forked child. After
            `rename` or `delete`, only `release` may be called.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = -1

    def acquire(self) -> bool:
        """Open or create the file, and change nothing in it. Return False if another holds it."""
        with _no_fork:
            self.descriptor = os.open(self.path, _FLAGS, 0o666)
            _open_files.add(self)
        is_ours = False
        try:
            is_ours = _lock(self.descriptor) and self._still_has_its_name()
        finally:
            if not is_ours:
                self.release()
        return is_ours

    def release(self) -> None:
        with _no_fork:
            descriptor, self.descriptor = self.descriptor, -1
            _open_files.discard(self)
        _unlock_and_close(descriptor)

    def write_at(self, offset: int, data: memoryview) -> int:
        """Write some of `data`, and return how much."""
        return os.pwrite(self.descriptor, data, offset)

    def rename(self, new_path: Path) -> None:
        """Give the file another name, in place of any file that has it."""
        os.replace(self.path, new_path)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def replace_with(self, other: Path) -> bool:
        """Move `other` here, to be the locked file. Return False if another sink holds it."""
        incoming = LockedFile(other)
        if not incoming.acquire():
            return False
        try:
            incoming.rename(self.path)
            with _no_fork:
                self.descriptor, incoming.descriptor = incoming.descriptor, self.descriptor
        finally:
            incoming.release()
        return True

    def _still_has_its_name(self) -> bool:
        """The last writer may have renamed the file between our opening and our locking."""
        return self.path.exists() and os.path.samestat(os.fstat(self.descriptor), self.path.stat())


class WindowsLockedFile(LockedFile):
    """Windows lets nobody read a locked file, and nobody rename or delete an open one.

    So the lock is on an empty file beside this one, NAME.lock, and the file itself is closed
    whenever it is moved. The lock ends with its process, so a NAME.lock that is left does no harm.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._lock_path = Path(f"{path}.lock")
        self._lock_descriptor = -1

    def acquire(self) -> bool:
        try:
            # The last writer's deletion of the lock's file makes this fail while it lasts.
            _patiently(self._open_lock)
            if _lock(self._lock_descriptor):
                self._open()
        except OSError as error:
            error.filename = str(self.path)
            raise
        finally:
            if self.descriptor < 0:
                self.release()
        return self.descriptor >= 0

    def release(self) -> None:
        try:
            self._close()
        finally:
            descriptor, self._lock_descriptor = self._lock_descriptor, -1
            if descriptor >= 0:
                _unlock_and_close(descriptor)
                with contextlib.suppress(OSError):  # This fails if another sink has it open.
                    self._lock_path.unlink()

    def write_at(self, offset: int, data: memoryview) -> int:
        os.lseek(self.descriptor, offset, os.SEEK_SET)
        return os.write(self.descriptor, data)

    def rename(self, new_path: Path) -> None:
        self._while_closed(lambda: os.replace(self.path, new_path))

    def delete(self) -> None:
        self._while_closed(super().delete)

    def replace_with(self, other: Path) -> bool:
        self._while_closed(lambda: os.replace(other, self.path))
        self._open()
        return True

    def _while_closed(self, move: Callable[[], None]) -> None:
        """Close the file and call `move`. If that fails, the file is open again."""
        self._close()
        try:
            _patiently(move)
        except OSError as error:
            self._open()
            if isinstance(error, PermissionError):
                error.strerror = f"{error.strerror}; close any program that has the file open"
            raise

    def _open_lock(self) -> None:
        self._lock_descriptor = os.open(self._lock_path, _FLAGS, 0o666)

    def _open(self) -> None:
        if self.path.is_symlink():
            raise OSError(errno.ELOOP, "a sink does not write through a link", str(self.path))
        self.descriptor = os.open(self.path, _FLAGS, 0o666)

    def _close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def locked_file(path: Path) -> LockedFile:
    """Return this system's kind of file, not yet acquired."""
    return WindowsLockedFile(path) if sys.platform == "win32" else LockedFile(path)


def _lock(descriptor: int) -> bool:
    try:
        return lock_descriptor(descriptor, blocking=False)
    except OSError:
        return True  # Some network file systems have no locks.


def _unlock_and_close(descriptor: int) -> None:
    if descriptor >= 0:
        # Closing is not enough while a child that has only just been forked has its copy.
        with contextlib.suppress(OSError):
            unlock_descriptor(descriptor)
        os.close(descriptor)


def _patiently(action: Callable[[], None]) -> None:
    for seconds in _PATIENCE:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(seconds)
    return action()


_open_files: set[LockedFile] = set()
# A fork waits for this, so that a child never gets a descriptor that is missing from the set.
_no_fork = threading.Lock()


def _close_in_child() -> None:
    _no_fork.release()
    while _open_files:
        file = _open_files.pop()
        descriptor, file.descriptor = file.descriptor, -1
        os.close(descriptor)


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(
        before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_in_child
    )
