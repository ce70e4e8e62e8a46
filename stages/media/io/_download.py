"""Reads a URL from start to end, without relying on the server to honour ranges."""

import functools
import gzip
import zlib
from collections.abc import Callable

from stages.media.io._bytes import SMALL_READ, Stream
from stages.media.io._http import HttpSession, Response
from stages.media.io._transfer import Phase, TransferError, changed_error


class Download:
    """The body of `response`. If it breaks off, it is fetched again and checked up to that byte.

    Args:
        start: With `stop`, the range that was asked for.

    Attributes:
        is_live: A broken connection is the end, since the same bytes will not be sent again.
    """

    def __init__(
        self,
        session: HttpSession,
        url: str,
        response: Response,
        phase: Phase,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        self.is_live = False
        self._request = functools.partial(session.get, url, phase, start, stop)
        self._phase = phase
        self._first = response
        self._response: Response | None = response
        self._at, self._stop = start, stop
        self._start, self._next = start, response.start  # `_next` is the response's own position.
        self._head = b""
        self._checksum = 0

    def stream(self) -> Stream:
        return Stream(_gunzip(self) if self._first.is_gzipped else self.read)

    def read(self, size: int) -> bytes:
        if self._stop is not None and not (size := min(size, self._stop - self._at)):
            return b""
        if self.is_live and self._phase.stopping():  # It may send padding for ever.
            return b""
        failures = 0
        while True:
            try:
                response = self._response or self._resume()
                while self._next < self._start:  # The server ignored the range.
                    self._take(response, self._start - self._next)
                data = response.read(size)
                break
            except TransferError as error:
                self.close()
                if self.is_live and error.kind == "transient":
                    self._stop = self._at
                    return b""
                self._phase.wait_to_retry(error, failures, self._at)
                failures += 1
        self._head += data[: SMALL_READ - len(self._head)]
        self._checksum = zlib.crc32(data, self._checksum)
        self._at = self._next = self._at + len(data)
        return data

    def close(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.close()

    def _resume(self) -> Response:
        response = self._response = self._request()
        if response.size != self._first.size or response.differs_from(self._first.version):
            raise changed_error()
        self._next, checksum = response.start, 0
        while self._next < self._start:
            self._take(response, self._start - self._next)
        while self._next < self._at:
            done = self._next - self._start
            data = self._take(response, self._at - self._next)
            checksum = zlib.crc32(data, checksum)
            # The head shows at once that a broadcast has moved on. The checksum could take hours.
            if not data.startswith(self._head[done : done + len(data)]):
                raise changed_error()
        if checksum != self._checksum:
            raise changed_error()
        return response

    def _take(self, response: Response, size: int) -> bytes:
        if not (data := response.read(min(size, SMALL_READ))):
            raise TransferError("the server closed the connection early", "transient")
        self._next += len(data)
        return data


def _gunzip(download: Download) -> Callable[[int], bytes]:
    """Object stores send a file that was stored compressed as it is, unasked."""
    file = gzip.GzipFile(fileobj=download, mode="rb")  # type: ignore[call-overload]

    def read(size: int) -> bytes:
        try:
            return bytes(file.read1(size))
        except (OSError, EOFError, zlib.error) as error:
            raise TransferError(f"the server's gzip data is damaged ({error})") from None

    return read
