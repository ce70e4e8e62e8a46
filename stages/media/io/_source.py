"""What a user may give as a video."""

import inspect
import io
import os
import threading
from collections.abc import AsyncIterable
from typing import IO, Any, Protocol, cast

from stages._errors import ArgumentError, UsageError
from stages.media.io._passwords import without_password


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


class Source:
    """The user's argument. It may serve many runs."""

    def __init__(self, owner: str, given: VideoSource) -> None:
        self._owner = owner
        self.given: Any = given
        self.location: str | None = None
        self.start: int | None = None
        self.is_async = False
        self.lock = threading.Lock()
        self._spent = False
        read = getattr(given, "read", None)
        if isinstance(given, str | os.PathLike):
            self.location = os.fsdecode(given)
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
            many = "; for many, see Merge" if isinstance(given, list | tuple) else ""
            raise ArgumentError(
                f"{owner}: source must be a path, a URL, bytes, a binary file or an async stream "
                f"of bytes, not {type(given).__name__}{many}"
            )
        elif getattr(given, "closed", False):
            raise ArgumentError(f"{owner}: source is a closed file")
        elif hasattr(given, "seek") and getattr(given, "seekable", lambda: True)():
            self.start = cast(IO[bytes], given).tell()
        name = getattr(given, "filename", None) or getattr(given, "name", None)
        self.name = without_password(name) if isinstance(name, str) and name else "stream"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.Lock())

    @property
    def can_travel(self) -> bool:
        """Whether another process can read it too."""
        return self.location is not None or isinstance(self.given, io.BytesIO)

    def claim(self) -> None:
        """Refuse a second run over what can be read only once."""
        if self.location is None and self.start is None:
            if self._spent:
                raise UsageError(f"{self._owner}: {self.name!r} is spent; a stream serves one run")
            self._spent = True
