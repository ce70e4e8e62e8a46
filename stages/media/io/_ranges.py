"""Random access to a remote file, by requests for ranges of its bytes.

A server sends all that it is asked for, whether or not that is read. So the first request after a
seek is small, and the requests grow as long as reading goes on in order.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from stages.media.io._bytes import SeekableFile
from stages.media.io._transfer import Patience, Phase, TransferError, broke_off, changed_error

if TYPE_CHECKING:
    from stages.media.io._http import HttpSession, Response

_BLOCK = 1 << 15
FIRST_REQUEST = 4 * _BLOCK
# After this many bytes in a row, one request takes the rest. A signed URL may then expire safely.
LONG_RUN = 1 << 23
_MOST_HEADER_BLOCKS = 1024


class Body(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


@dataclass
class Reply:
    """The bytes from `start` up to `stop`, which may be more than were asked for.

    Attributes:
        start: It moves on as `body` is read.
        has_grown: The file is longer than it was: either appended to, or replaced.
    """

    body: Body
    start: int
    stop: int
    has_grown: bool = False


class RemoteFile(Protocol):
    """Any thread may call `fetch`.

    Attributes:
        header: The blocks that were read in order to open the file, kept for later openings.
    """

    size: int
    header: dict[int, bytes]

    def fetch(self, start: int, stop: int, phase: Phase) -> Reply: ...


class HttpFile:
    """A file on a server that has answered `first` with a range."""

    def __init__(self, session: "HttpSession", url: str, first: "Response") -> None:
        self.size = first.size or 0
        self.header: dict[int, bytes] = {}
        self._session, self._version = session, first.version
        self._url, self._redirected = url, first.url

    def fetch(self, start: int, stop: int, phase: Phase) -> Reply:
        try:
            response = self._session.get(self._redirected, phase, start, stop)
        except TransferError as error:
            if error.status is None or self._redirected == self._url:
                raise
            response = self._session.get(self._url, phase, start, stop)  # A redirect may expire.
            self._redirected = response.url
        return self.reply(response)

    def reply(self, response: "Response") -> Reply:
        size = self.size if response.size is None else response.size
        if size < self.size or (size == self.size and response.differs_from(self._version)):
            response.close()
            raise changed_error()
        return Reply(response, response.start, response.stop or size, size > self.size)


class RangeReader:
    """One `Input`'s reads of a remote file. `reply` is a response that has arrived already."""

    def __init__(self, file: RemoteFile, phase: Phase, reply: Reply | None = None) -> None:
        self._file, self._phase, self._reply = file, phase, reply
        self._run_start = 0  # Where reading in order began.
        self._last: tuple[int, bytes] | None = None  # The latest block, after its offset.

    def window(self, cleanup: ExitStack) -> SeekableFile:
        """Return a file on this reader, whose connection `cleanup` will close."""
        cleanup.callback(self.close)
        return SeekableFile(self)

    def size(self) -> int:
        return self._file.size

    def read_at(self, offset: int, size: int) -> bytes:
        if offset >= self._file.size:
            return b""
        start = offset - offset % _BLOCK
        if self._last is None or self._last[0] != start:
            header = self._file.header
            self._last = start, header.get(start) or self._fetch_block(start)
            if self._phase.action == "open" and len(header) < _MOST_HEADER_BLOCKS:
                header[start] = self._last[1]
        return self._last[1][offset - start : offset - start + size]

    def close(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            reply.body.close()

    def _fetch_block(self, start: int) -> bytes:
        block, stop, patience = b"", min(start + _BLOCK, self._file.size), Patience(self._phase)
        while (at := start + len(block)) < stop:
            try:
                block += _read(self._reply_for(at, is_resuming=patience.failures > 0), at, stop)
                patience = Patience(self._phase)
            except TransferError as error:
                self.close()
                patience.wait_after(error, at)
        return block

    def _reply_for(self, at: int, *, is_resuming: bool) -> Reply:
        """Go on with the open reply if it will soon reach `at`, and otherwise ask again."""
        if (reply := self._reply) is not None:
            is_near = 0 <= at - reply.start <= FIRST_REQUEST
            if is_near and at < reply.stop:
                return reply
            if not is_near:
                self._run_start = at
            if 0 < reply.stop - reply.start <= FIRST_REQUEST:  # This saves the connection.
                _read(reply, reply.stop - 1, reply.stop)
            self.close()
        elif not is_resuming:
            self._run_start = at
        run, size = at - self._run_start, self._file.size
        length = size if run >= LONG_RUN else max(FIRST_REQUEST, run // 2 // _BLOCK * _BLOCK)
        self._reply = reply = self._file.fetch(at, min(at + length, size), self._phase)
        if not reply.start <= at < reply.stop:
            raise TransferError("the server sent another range than was asked for")
        if is_resuming or reply.has_grown:
            self._check_last_block()
        return reply

    def _check_last_block(self) -> None:
        """Where headers cannot tell whether the file is the same, its bytes can."""
        if self._last is None:
            return
        start, block = self._last
        stop, again = start + len(block), b""
        reply = self._file.fetch(start, stop, self._phase)
        try:
            while (at := start + len(again)) < min(stop, reply.stop):
                again += _read(reply, at, stop)
        finally:
            reply.body.close()
        if not block.startswith(again):
            raise changed_error()


def _read(reply: Reply, start: int, stop: int) -> bytes:
    """Pass over the bytes before `start`, and return at least one of those up to `stop`."""
    while True:
        is_there = reply.start >= start
        data = reply.body.read(min(_BLOCK, (stop if is_there else start) - reply.start))
        if not data:
            raise broke_off()
        reply.start += len(data)
        if is_there:
            return data
