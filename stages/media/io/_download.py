"""Reads a URL from start to end, without relying on the server to honour ranges."""

import functools
import zlib
from typing import TYPE_CHECKING

from stages.media.io._bytes import SMALL_READ
from stages.media.io._transfer import Patience, Phase, TransferError, broke_off, changed_error

if TYPE_CHECKING:
    from stages.media.io._http import HttpSession, Response


class Download:
    """The body of `response`, and whatever further requests it takes to reach the file's end.

    A server that has sent a range is asked for the bytes that follow. From any other, a body that
    breaks off is fetched again, and checked up to that byte.

    Args:
        start: With `stop`, the range that was asked for.

    Attributes:
        is_live: A broken connection is the end, since the same bytes will not be sent again.
    """

    def __init__(
        self,
        session: "HttpSession",
        url: str,
        response: "Response",
        phase: Phase,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        self.is_live = False
        self._request = functools.partial(session.get, url, phase)
        self._phase = phase
        self._first = response
        self._response: Response | None = response
        self._at, self._stop = start, stop
        self._start, self._next = start, response.start  # `_next` is the response's own position.
        self._head = b""
        self._checksum = 0

    def read(self, size: int) -> bytes:
        if self._stop is not None and not (size := min(size, self._stop - self._at)):
            return b""
        if self.is_live and self._phase.stopping():  # It may send padding for ever.
            return b""
        patience = Patience(self._phase)
        while True:
            try:
                data = self._read(self._response or self._resume(), size)
                break
            except TransferError as error:
                self.close()
                # With no size to go by, a file that comes in ranges ends where none is left.
                is_past_the_end = error.status == 416 and self._first.size is None
                if (is_past_the_end and self._stop is None) or (self.is_live and error.may_pass):
                    self._stop = self._at
                    return b""
                patience.wait_after(error, self._at)
        self._head += data[: SMALL_READ - len(self._head)]
        self._checksum = zlib.crc32(data, self._checksum)
        self._at = self._next = self._at + len(data)
        return data

    def close(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.close()

    def _read(self, response: "Response", size: int) -> bytes:
        if self._next > self._at:
            raise TransferError("the server sent another range than was asked for")
        while self._next < self._at:  # The server ignored the range.
            self._take(response, self._at - self._next)
        data = response.read(size)
        is_short = response.is_partial and self._at != response.size
        if not data and (is_short or self._stop is not None):
            raise broke_off()
        return data

    def _resume(self) -> "Response":
        first = self._first
        by_ranges = first.is_partial and not first.is_compressed
        response = self._request(self._at if by_ranges else self._start, self._stop)
        self._response, self._next = response, response.start
        sizes = {first.size, response.size} - {None}
        if len(sizes) > 1 or response.differs_from(first.version):
            raise changed_error()
        if self._next <= self._start:
            self._check_again(response)
        return response

    def _check_again(self, response: "Response") -> None:
        """Read the bytes that have been given out already, and see that they are the same."""
        checksum = 0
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

    def _take(self, response: "Response", size: int) -> bytes:
        if not (data := response.read(min(size, SMALL_READ))):
            raise broke_off()
        self._next += len(data)
        return data
