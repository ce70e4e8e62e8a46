"""What a reader holds while it is open, and what becomes of that in a forked child."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from stages._errors import DecodeError
from stages.media._random_access import RandomAccess
from stages.media.codec._pictures import PixelOptions
from stages.media.io._access import Access
from stages.media.io._interrupts import interruptibly
from stages.media.io._raw_bytes import is_one_shot
from stages.reader._arguments import ReaderSource
from streamkit import ClosedError

T = TypeVar("T")

_handles: weakref.WeakSet["Handle"] = weakref.WeakSet()


class Handle:
    """Opens the video when it is first needed, and again in another process.

    Nothing is freed while a call may be using it. The last call to end does that.

    Args:
        takes_streams: Copy a stream that can be read only once to disk, rather than refuse it.

    Attributes:
        cancelled: While this is set, the call that is running gives up.
    """

    def __init__(
        self, opening: ReaderSource, pixels: PixelOptions, name: str, *, takes_streams: bool = False
    ) -> None:
        self.opening = opening
        self.pixels = pixels
        self.name = name
        self._takes_streams = takes_streams
        self.is_closed = False
        self._start_afresh()
        _handles.add(self)

    def _start_afresh(self) -> None:
        self.cancelled = threading.Event()
        self._access: Access | None = None
        self._video: RandomAccess | None = None
        self._opened: list[RandomAccess] = []  # any that were given up, and then `_video`
        self._calls: set[object] = set()
        # A signal's handler may close the reader on the thread that is using it.
        self._lock, self._opening_lock = threading.RLock(), threading.Lock()

    def call(self, use: Callable[[RandomAccess], T]) -> T:
        """Return what `use` makes of the open video. Any thread may call this."""
        call = object()
        try:
            with self._lock:
                self._calls.add(call)
            return interruptibly(partial(self._use, use))
        except Exception:
            if self.is_stopping():
                raise self.closed_error() from None
            raise
        except BaseException:
            self._video = None  # Ctrl-C may have come in the middle of any change to its state.
            raise
        finally:
            self._calls.discard(call)
            self._free_unused()

    def is_stopping(self) -> bool:
        return self.is_closed or self.cancelled.is_set()

    def closed_error(self) -> ClosedError:
        return ClosedError(f"{self.opening.options.owner}: {self.name!r} has been closed")

    def close(self) -> None:
        self.is_closed = True
        self._free_unused()

    def _use(self, use: Callable[[RandomAccess], T]) -> T:
        with self._opening_lock:
            if self.is_closed:
                raise self.closed_error()
            if (video := self._video) is None:
                video = self._open()
                self._opened.append(video)
                self._video = video
        return use(video)

    def _open(self) -> RandomAccess:
        opening = self.opening
        access = self._access = self._access or opening.access(self.is_stopping)
        if is_one_shot(opening.source) and not self._takes_streams:
            raise DecodeError(
                f"{access.options.owner} cannot read {access.shown}: it is a stream that can "
                "be read only once; give its bytes or a file that seeks, or use Decode"
            )
        return RandomAccess(access, opening.stream, self.pixels, self.name, self.is_stopping)

    def _free_unused(self) -> None:
        with self._lock:
            if self._calls:
                return
            if self.is_closed:
                self._video = None
            while self._opened and self._opened[0] is not self._video:
                self._opened.pop(0).close()
            if self.is_closed and (access := self._access) is not None:
                self._access = None
                access.close()

    def _forget_parent(self) -> None:
        """The parent's video is never freed: its decoders would wait for threads that are gone."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._opened, self._access)))
        self._start_afresh()
        self.opening.source.lock = threading.Lock()  # One of the parent's threads may hold it.


def _after_fork() -> None:
    for handle in _handles:
        handle._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
