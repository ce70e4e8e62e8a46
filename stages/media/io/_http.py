"""HTTP and HTTPS requests, made by Python with FFmpeg's options.

FFmpeg's own client cannot be given a trust store for the segments of a playlist, and does not show
the headers that tell whether a file has changed between two requests.
"""

import http.client
import os
import re
import socket
import string
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import SplitResult, quote, urljoin, urlsplit

import av

from stages.media.io._logins import Cookies, Logins, basic
from stages.media.io._options import OpenOptions
from stages.media.io._tls import Trust
from stages.media.io._transfer import Phase, TransferError

PORTS = {"http": 80, "https": 443}
# FFmpeg's options for HTTP. Those for reconnection, timeouts and tuning are accepted, and unused.
HTTP_OPTIONS = re.compile(
    "headers|user_agent|referer|cookies|http_proxy|auth_type|method|post_data|content_type|seekable"
    "|(end_)?offset|tls_verify|verify(host)?|ca_?file|cert(_file)?|key_file"
    "|reconnect.*|respect_retry_after|(rw_)?timeout|multiple_requests|icy|max_redirects"
    "|short_seek_size|(initial_)?request_size|tcp_.*|(send|recv)_buffer_size|listen"
)
_REDIRECTS = (301, 302, 303, 307, 308)
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_MOST_REQUESTS = 16  # for one URL, counting redirects and logins
_MOST_IDLE = 8
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.I)
_USER_AGENT = "Lavf/{}.{}.{}".format(*av.library_versions["libavformat"])
# Callers may look for FFmpeg's error for a status in `__cause__`. Its code holds these characters.
_STATUS_ERRORS = {
    b"400": av.HTTPBadRequestError,
    b"401": av.HTTPUnauthorizedError,
    b"403": av.HTTPForbiddenError,
    b"404": av.HTTPNotFoundError,
    b"4XX": av.HTTPOtherClientError,
    b"5XX": av.HTTPServerError,
}


class _Connection(http.client.HTTPConnection):
    """A connection to the server of `url`, through a proxy if there is one."""

    def __init__(self, url: SplitResult, proxy: SplitResult | None, trust: Trust) -> None:
        self.server = url.scheme, url.hostname or "", url.port or PORTS[url.scheme]
        self.is_proxied = proxy is not None and url.scheme == "http"
        self.proxy_headers = {}
        self._trust = trust
        if proxy is None:
            super().__init__(*self.server[1:])
            return
        super().__init__(proxy.hostname or "", proxy.port or PORTS["http"])
        if proxy.username is not None:
            self.proxy_headers["Proxy-Authorization"] = basic(proxy)
        if url.scheme == "https":
            self.set_tunnel(*self.server[1:], headers=self.proxy_headers)

    def connect(self) -> None:
        super().connect()
        scheme, host, _ = self.server
        if scheme == "https":
            self.sock = self._trust.wrap(self.sock, host)


class Response:
    """A successful response, whose body is still to be read.

    Attributes:
        url: Where the redirects led, without a login.
        is_partial: The server honoured the range.
        start: The offset in the file of the body's first byte.
        stop: The offset after its last byte, if that is known.
        size: Of the whole file, if that is known.
        version: A header that changes when the file does, if the server sends one.
    """

    def __init__(
        self,
        session: "HttpSession",
        connection: _Connection,
        sock: socket.socket,
        raw: http.client.HTTPResponse,
        url: str,
        phase: Phase,
    ) -> None:
        self.url, self.raw = url, raw
        self.connection: _Connection | None = connection
        self._session, self._socket, self._phase = session, sock, phase
        self.start, self.stop, self.size = 0, raw.length, raw.length
        found = _CONTENT_RANGE.match(raw.headers.get("Content-Range", ""))
        self.is_partial = raw.status == 206 and found is not None
        if found and self.is_partial:
            self.start, self.stop = int(found[1]), int(found[2]) + 1
            self.size = None if found[3] == "*" else int(found[3])
        # Some servers date every response as modified just now.
        modified, now = raw.headers.get("Last-Modified"), raw.headers.get("Date")
        self.version = raw.headers.get("ETag") or (None if modified == now else modified)
        self.is_gzipped = raw.headers.get("Content-Encoding", "").lower() == "gzip"

    def differs_from(self, version: str | None) -> bool:
        return None not in (version, self.version) and version != self.version

    def read(self, size: int) -> bytes:
        """Return what has arrived, up to `size` bytes. At the end, close and return none."""
        if self.connection is None:
            return b""
        with _as_transfer_errors(self._phase):
            if self._socket.gettimeout() != self._phase.timeout and not self.raw.isclosed():
                self._socket.settimeout(self._phase.timeout)
            data = self.raw.read1(size)
            if not data and self.raw.length:
                raise http.client.IncompleteRead(b"")
        if not data or self.raw.length == 0:
            self.close(is_complete=True)
        return data

    def close(self, *, is_complete: bool = False) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            self.raw.close()
            self._session.release(self, connection, is_reusable=is_complete)


class HttpSession:
    """The cookies, logins and connections for one source. Any thread may use it."""

    def __init__(self, opening: OpenOptions) -> None:
        self._options = opening.options
        self._trust = Trust.of(opening)
        self._logins = Logins(opening.options)
        self._cookies = Cookies(opening.options)
        self._lock = threading.Lock()
        self._idle: list[_Connection] = []
        self._unread: set[Response] = set()
        self._pid = os.getpid()

    def get(
        self, url: str, phase: Phase, start: int = 0, stop: int | None = None, ranged: bool = False
    ) -> Response:
        """Ask for the bytes from `start` up to `stop`. The server may send them all instead.

        Args:
            ranged: Ask even for all of them as a range, to learn whether the server takes ranges.
        """
        is_range = start or stop or ranged
        span = f"bytes={start}-{'' if stop is None else stop - 1}" if is_range else None
        challenged = None
        with _as_transfer_errors(phase):
            for _ in range(_MOST_REQUESTS):
                parts = urlsplit(url)
                if parts.scheme not in PORTS or not parts.hostname:
                    raise TransferError("it leads to an address that is not an HTTP URL")
                response = self._request(parts, span, phase)
                raw = response.raw
                if 200 <= raw.status < 300:
                    return response
                response.close()
                if raw.status in _REDIRECTS and (location := raw.headers.get("Location")):
                    url = urljoin(response.url, _escaped(location.encode("latin-1")))
                elif raw.status == 416 and span and not start:  # The file is empty.
                    span = None
                elif raw.status == 401 and challenged != url:
                    challenged = url
                    if not self._logins.accept_challenge(parts, raw):
                        raise _status_error(raw.status)
                else:
                    raise _status_error(raw.status)
        raise TransferError("the server redirects it too many times")

    def release(self, response: Response, connection: _Connection, *, is_reusable: bool) -> None:
        with self._lock:
            self._unread.discard(response)
            if is_reusable and connection.sock is not None and len(self._idle) < _MOST_IDLE:
                self._idle.append(connection)
                return
        connection.close()

    def close(self) -> None:
        self._forget_parents_connections()
        for response in list(self._unread):
            response.close()
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _request(self, parts: SplitResult, span: str | None, phase: Phase) -> Response:
        self._logins.remember(parts)
        self._forget_parents_connections()
        server = parts.scheme, parts.hostname, parts.port or PORTS[parts.scheme]
        with self._lock:
            idle = next((each for each in self._idle if each.server == server), None)
            if idle is not None:
                self._idle.remove(idle)
        if idle is not None:
            try:
                return self._send(idle, parts, span, phase)
            except OSError as error:  # The server may have closed it meanwhile.
                if isinstance(error, TimeoutError):
                    raise
        return self._send(_Connection(parts, self._proxy(parts), self._trust), parts, span, phase)

    def _send(
        self, connection: _Connection, parts: SplitResult, span: str | None, phase: Phase
    ) -> Response:
        host = parts.netloc.rpartition("@")[2]
        path = _escaped(
            os.fsencode((parts.path or "/") + (f"?{parts.query}" if parts.query else ""))
        )
        url = f"{parts.scheme}://{host}{path}"
        body = bytes.fromhex(self._options.get("post_data", "")) or None
        request = urllib.request.Request(url, body, method=self._options.get("method"))
        try:
            headers = self._headers(request, host, span)
            if connection.is_proxied:
                path, headers = url, headers | connection.proxy_headers
            connection.timeout = phase.timeout
            if connection.sock is None:
                connection.connect()
            sock = connection.sock  # The connection forgets it if the server says it will close.
            sock.settimeout(phase.timeout)
            encoded = {name: os.fsencode(value) for name, value in headers.items()}
            connection.request(request.get_method(), path, body, encoded)
            raw = connection.getresponse()
        except BaseException:
            connection.close()
            raise
        self._cookies.remember(request, raw)
        response = Response(self, connection, sock, raw, url, phase)
        with self._lock:
            self._unread.add(response)
        return response

    def _headers(
        self, request: urllib.request.Request, host: str, span: str | None
    ) -> dict[str, str]:
        options = self._options
        headers = {
            "Host": host if host.isascii() else host.encode("idna").decode(),
            "User-Agent": options.get("user_agent", _USER_AGENT),
            "Accept": "*/*",
            "Referer": options.get("referer"),
            "Content-Type": options.get("content_type"),
            "Range": span,
            "Cookie": self._cookies.header(request),
            "Authorization": self._logins.header(request),
        }
        spelling = {name.lower(): name for name in headers}
        for line in options.get("headers", "").splitlines():
            name, colon, value = (part.strip() for part in line.partition(":"))
            if colon:
                headers[spelling.get(name.lower(), name)] = value
        return {name: value for name, value in headers.items() if value is not None}

    def _proxy(self, parts: SplitResult) -> SplitResult | None:
        """As in FFmpeg, "http_proxy" serves HTTPS too."""
        proxy = self._options.get("http_proxy", os.environ.get("http_proxy", ""))
        exempt = {"no": os.environ.get("no_proxy", "").replace(" ", ",").replace("*.", ".")}
        is_exempt = urllib.request.proxy_bypass_environment(parts.hostname, exempt)  # type: ignore[attr-defined]
        return urlsplit(proxy) if proxy.startswith("http://") and not is_exempt else None

    def _forget_parents_connections(self) -> None:
        """After a fork, two processes would otherwise read from one socket."""
        if self._pid != os.getpid():
            self._pid, self._lock, self._unread = os.getpid(), threading.Lock(), set()
            while self._idle:
                self._idle.pop().close()


@contextmanager
def _as_transfer_errors(phase: Phase) -> Iterator[None]:
    """The texts of some errors quote the URL or a header, so those are not passed on."""
    try:
        yield
    except TimeoutError:
        raise phase.timeout_error() from None
    except (http.client.IncompleteRead, http.client.RemoteDisconnected):
        raise TransferError("the server closed the connection early", "transient") from None
    except (http.client.InvalidURL, ValueError, urllib.error.URLError):
        raise TransferError("its URL, its login or an HTTP option is not valid") from None
    except http.client.HTTPException:
        raise TransferError("the server's answer is not valid HTTP") from None
    except OSError as error:
        reason = error.strerror or str(error)
        raise TransferError(reason, "transient") from error.with_traceback(None)


def _status_error(status: int) -> TransferError:
    reason = f"Server returned {status} {http.client.responses.get(status, '')}".strip()
    tag = b"%d" % status
    if tag not in _STATUS_ERRORS:
        tag = b"4XX" if status < 500 else b"5XX"
    cause = _STATUS_ERRORS[tag](int.from_bytes(b"\xf8" + tag, "little"), reason)
    return TransferError(reason, "transient" if status in _TRANSIENT else "other", cause)


def _escaped(url: bytes) -> str:
    """Escape spaces and bytes outside ASCII, and leave the escapes that are there."""
    return quote(url, safe=string.punctuation)
