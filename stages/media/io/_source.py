"""What a user may give as a video."""

import copy
import gzip
import inspect
import io
import os
import re
import threading
from collections.abc import AsyncIterable
from typing import IO, Any, Protocol

from stages._errors import ArgumentError, UsageError
from stages.media.io._files import FileObject, try_to_rewind, users_file
from stages.media.io._passwords import URL, quoted, without_password

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?(;[^,]*)?,", re.I)
_LONGEST_LOCATION = 32_768  # No system has longer paths.


class AsyncReader(Protocol):
    async def read(self, size: int, /) -> bytes: ...


VideoSource = (
    str
    | os.PathLike[str]
    | bytes
    | bytearray
    | memoryview
    | IO[bytes]
    | AsyncReader
    | AsyncIterable[bytes]
)


class GivenSource:
    """The user's argument, checked but not opened. It may serve many runs.

    Args:
        owner: The class or function that the user called, for error messages.

    Attributes:
        location: The path or the URL, if it is one.
        filesystem: The pyarrow filesystem that has the path, if it is not the local one.
        start: Where the video begins in a file object that can seek. None for any other source.
        lock: Guards the position of the user's file object.
    """

    def __init__(self, owner: str, given: VideoSource) -> None:
        self._owner = owner
        self.given: Any = given
        self.location: str | None = None
        self.filesystem: Any = None
        self.start: int | None = None
        self.is_async = False
        self.lock = threading.Lock()
        self._spent = False
        self._is_seeking_checked = False
        read = getattr(given, "read", None)
        if isinstance(given, str | os.PathLike):
            self.location = os.fsdecode(given)
            if _DATA_URL.match(self.location) or len(self.location) > _LONGEST_LOCATION:
                raise ArgumentError(
                    f"{owner}: source is {len(self.location):,} characters of data, and no path or "
                    "address; give its bytes, as urllib.request.urlopen(url).read() does for data:"
                )
            self.name = without_password(self.location)
            if not self.location or "\0" in self.location:
                raise ArgumentError(f"{owner}: source must be a path or a URL, not {self.name!r}")
            return
        if isinstance(given, bytes | bytearray | memoryview):
            self.given, self.start = io.BytesIO(given), 0
            self.name = "bytes"
            return
        if inspect.iscoroutinefunction(read) or (not read and isinstance(given, AsyncIterable)):
            self.is_async = True
        elif not callable(read) or isinstance(given, io.TextIOBase):
            raise ArgumentError(
                f"{owner}: source must be a path, a URL, bytes, a binary file or an async stream "
                f"of bytes, not {type(given).__name__}{_advice_for(owner, given)}"
            )
        elif getattr(given, "closed", False):
            raise ArgumentError(f"{owner}: source is a closed file")
        else:
            self.start = _position_if_seekable(given)
        # A web framework's upload has its file's name in `filename`. A GzipFile warns of that one.
        name = None if isinstance(given, gzip.GzipFile) else getattr(given, "filename", None)
        name = name or getattr(given, "name", None)
        self.name = without_password(name) if isinstance(name, str) and name else "stream"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.Lock())

    @property
    def can_travel(self) -> bool:
        """Whether another process can read it too."""
        return self.location is not None or isinstance(self.given, io.BytesIO)

    def named(self, name: str | None) -> str:
        """Return the name for infos, given the user's `name` argument."""
        if name is not None and not (isinstance(name, str) and name):
            raise ArgumentError(
                f"{self._owner}: name must be a non-empty string, not {quoted(name)}"
            )
        if name is not None and self.name in ("bytes", "stream") and self.location is None:
            self.name = without_password(name)  # Errors have nothing better to call it.
        return self.name if name is None else without_password(name)

    def anchored(self, folder: str | None = None) -> "GivenSource":
        """Return a source that finds the same file from any working directory."""
        if self.location is None or URL.match(self.location) or os.path.isabs(self.location):
            return self
        twin = copy.copy(self)
        twin.location = os.path.join(folder or os.getcwd(), self.location)
        return twin

    def claim(self) -> None:
        """Refuse a second run over a source that can be read only once."""
        if self.location is None and self.start is None:
            if self._spent:
                raise UsageError(f"{self._owner}: {self.name!r} is spent; a stream serves one run")
            self._spent = True

    def check_seeking(self) -> bytes:
        """Try whether a file object seeks as it says. If not, it is a stream from now on.

        This blocks. It returns the bytes that the trial took from such a stream.
        """
        with self.lock:
            if self.start is None or self._is_seeking_checked:
                return b""
            head = None
            if type(users_file(self.given, self.lock)) is FileObject:
                head = try_to_rewind(self.given)
            self._is_seeking_checked = True
            if head is not None:
                self.start, self._spent = None, True
            return head or b""


def _advice_for(owner: str, given: object) -> str:
    if isinstance(given, io.TextIOBase):
        return "; open the file with 'rb'"
    if isinstance(given, int):
        return f"; a webcam is Decode('/dev/video{given}') on Linux, and needs format= elsewhere"
    if hasattr(given, "__array__"):
        return "; for pictures in memory, start at Source(map(Frame.from_rgb, pictures))"
    is_many = owner in ("Decode", "Demux") and isinstance(given, list | tuple)
    return "; for many, see Merge" if is_many else ""


def _position_if_seekable(file: Any) -> int | None:
    # A GzipFile always says that it can seek, and loses data if a seek fails.
    if isinstance(file, gzip.GzipFile) and _position_if_seekable(file.fileobj) is None:
        return None
    try:
        if hasattr(file, "seek") and getattr(file, "seekable", lambda: True)():
            return int(file.tell())
    except Exception:  # A member of a streamed tar raises AttributeError from `seekable`.
        pass
    return None
