"""What a reader holds while it is open, and what becomes of that in a forked child."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable

from stages._errors import DecodeError
from stages.media._random_access import RandomAccess
from stages.media.codec._pictures import PixelOptions
from stages.media.io._raw_bytes import is_one_shot
from stages.reader._arguments import Opening
from streamkit import ClosedError

_handles: weakref.WeakSet["Handle"] = weakref.WeakSet()


class Handle:
    """Opens the video when it is first needed, and again in another process.

    Attributes:
        cancelled: While this is set, the call that is running gives up.
    """

    def __init__(self, opening: Opening, pixels: PixelOptions, name: str) -> None:
        self.opening = opening
        self.pixels = pixels
        self.name = name
        self.is_closed = False
        self.cancelled = threading.Event()
        self._video: RandomAccess | None = None
        self._lock = threading.Lock()
        _handles.add(self)

    def video(self) -> RandomAccess:
        with self._lock:
            if self.is_closed:
                raise self.closed_error()
            if self._video is None:
                self._video = self._open()
            return self._video

    def is_stopping(self) -> bool:
        return self.is_closed or self.cancelled.is_set()

    def closed_error(self) -> ClosedError:
        return ClosedError(f"{self.opening.options.owner}: {self.name!r} has been closed")

    def close(self) -> None:
        self.is_closed = True
        with self._lock:
            video, self._video = self._video, None
        if video is not None:
            try:
                video.close()
            finally:
                video.access.close()

    def _open(self) -> RandomAccess:
        stopping: Callable[[], bool] = self.is_stopping
        access = self.opening.access(stopping)
        try:
            if is_one_shot(self.opening.source):
                raise DecodeError(
                    f"{access.options.owner} cannot read {access.shown}: it is a stream that can "
                    "be read only once; give its bytes or a file that seeks, or use Decode"
                )
            return RandomAccess(access, self.opening.stream, self.pixels, self.name, stopping)
        except BaseException:
            access.close()
            raise

    def _forget_parent(self) -> None:
        """The parent's video is never freed: its decoders would wait for threads that are gone."""
        if self._video is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._video))
        self._video, self._lock, self.cancelled = None, threading.Lock(), threading.Event()
        self.opening.source.lock = threading.Lock()  # One of the parent's threads may hold it.


def _after_fork() -> None:
    for handle in _handles:
        handle._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
