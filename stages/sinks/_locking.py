"""Keeps two sinks from writing one file.

A `flock` belongs to every copy of its descriptor, and a forked child gets a copy. So a child closes
its copies at once: it then neither holds the lock nor can write to its parent's file.
"""

import contextlib
import fcntl
import os
import threading
from pathlib import Path


class LockedFile:
    """A file that is open for writing, under an exclusive lock.

    Attributes:
        descriptor: It is -1 before `acquire`, after `release`, and in a forked child.
    """

    def __init__(self) -> None:
        self.descriptor = -1

    def acquire(self, path: Path) -> bool:
        """Open or create `path`, and change nothing in it. Return False if another holds it."""
        with _no_fork:
            self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            _open_files.add(self)
        is_ours = False
        try:
            is_ours = self._lock(path)
        finally:
            if not is_ours:
                self.release()
        return is_ours

    def release(self) -> None:
        with _no_fork:
            descriptor, self.descriptor = self.descriptor, -1
            _open_files.discard(self)
        if descriptor >= 0:
            # Closing is not enough while a child that has only just been forked has its copy.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _lock(self, path: Path) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # Some network file systems have no locks.
        # The last writer may have renamed the file between our opening and our locking.
        return path.exists() and os.path.samestat(os.fstat(self.descriptor), path.stat())


_open_files: set[LockedFile] = set()
# A fork waits for this, so that a child never gets a descriptor that is missing from the set.
_no_fork = threading.Lock()


def _close_in_child() -> None:
    _no_fork.release()
    while _open_files:
        file = _open_files.pop()
        descriptor, file.descriptor = file.descriptor, -1
        os.close(descriptor)


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_in_child
)
