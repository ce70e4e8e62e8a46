"""HTTP and HTTPS requests, made by httpx2. This module is imported only when a URL is opened.

FFmpeg's own client cannot be given a trust store for the segments of a playlist, and does not show
the headers that tell whether a file has changed between two requests.
"""

import email.utils
import logging
import os
import re
import ssl
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import av
import httpx2

from stages.media.io._options import HTTP_SCHEMES, OpenOptions
from stages.media.io._tls import Trust, untrusted
from stages.media.io._transfer import Patience, Phase, TransferError, broke_off

_TRANSIENT = (408, 429, 500, 502, 503, 504)
_MOST_REDIRECTS = 16
# Any other header of the user's may hold a secret, so it goes to the source's own server alone.
_HARMLESS_HEADERS = ("accept", "accept-language", "origin", "referer", "user-agent")
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,18})-(\d{1,18})/(?:(\d{1,18})\s*$)?", re.I)
_COOKIE_DOMAIN = re.compile(r";\s*domain=\.?([^;:]*)[^;]*", re.I)
_USER_AGENT = "Lavf/{}.{}.{}".format(*av.library_versions["libavformat"])

# The library logs each request's URL and each answer's headers, with whatever secrets they hold.
_is_requesting = ContextVar("is_requesting", default=False)
for _logger in ("httpx2", "httpcore2.http11", "httpcore2.proxy"):
    logging.getLogger(_logger).addFilter(lambda record: not _is_requesting.get())


class Response:
    """A successful response, whose body is still to be read.

    Attributes:
        url: Where the redirects led, without a login.
        is_partial: It holds a range of the file, and says which.
        start: The offset in the file of the body's first byte.
        stop: The offset after its last byte, if that is known.
        size: Of the whole file, if that is known.
        version: A header that changes when the file does, if the server sends one.
        is_compressed: The body is unpacked as it is read, so the server's offsets do not fit it.
    """

    def __init__(self, raw: httpx2.Response, phase: Phase) -> None:
        self.url = str(raw.url.copy_with(fragment=None))
        self._raw, self._phase, headers = raw, phase, raw.headers
        self._chunks, self._chunk = raw.iter_bytes(), b""
        self.content_type = headers.get("Content-Type", "").partition(";")[0].strip().lower()
        self.is_compressed = headers.get("Content-Encoding", "identity").lower() != "identity"
        length = int(headers["Content-Length"]) if "Content-Length" in headers else None
        self.start, self.is_partial = 0, False
        self.stop = self.size = None if self.is_compressed else length
        if found := _CONTENT_RANGE.match(headers.get("Content-Range", "")):
            start, stop = int(found[1]), int(found[2]) + 1
            # Some servers send a range with the status 200.
            if raw.status_code == 206 or length in (None, stop - start):
                self.start, self.stop, self.is_partial = start, stop, True
                self.size = int(found[3]) if found[3] else None
        if raw.status_code == 206 and not self.is_partial:
            raw.close()
            raise TransferError("the server sent a part of the file, and did not say which")
        # Some servers date every response as modified just now.
        modified, now = headers.get("Last-Modified"), headers.get("Date")
        self.version = headers.get("ETag") or (None if modified == now else modified)
        self._left = None if self.is_compressed else length
        # The library keeps a request's timeout to the end of its body. Ours changes after opening.
        stream = self._stream = raw.extensions["network_stream"]
        stream.read = lambda size, timeout=None: type(stream).read(stream, size, phase.timeout)

    def differs_from(self, version: str | None) -> bool:
        return None not in (version, self.version) and version != self.version

    def read(self, size: int) -> bytes:
        """Return what has arrived, up to `size` bytes. At the end, close and return none."""
        with _as_transfer_errors(self._phase):
            self._chunk = self._chunk or next(self._chunks, b"")
            data, self._chunk = self._chunk[:size], self._chunk[size:]
            if self._left is not None:
                self._left -= len(data)
            if not data or self._left == 0:
                self._give_timeout_back()
                next(self._chunks, None)  # Only a body that has ended frees its connection.
        return data

    def close(self) -> None:
        self._give_timeout_back()
        self._raw.close()
        self._chunks, self._chunk = iter(()), b""

    def _give_timeout_back(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            vars(stream).pop("read", None)


class _Login(httpx2.Auth):
    """Answers a basic or a digest challenge, and goes on in that way without being asked again."""

    def __init__(self, url: httpx2.URL, *, starts_basic: bool) -> None:
        self._basic = httpx2.BasicAuth(url.username, url.password)
        self._digest = httpx2.DigestAuth(url.username, url.password)
        self._scheme: httpx2.Auth = self._basic if starts_basic else self._digest

    def auth_flow(
        self, request: httpx2.Request
    ) -> Generator[httpx2.Request, httpx2.Response, None]:
        flow = self._scheme.auth_flow(request)
        response = yield next(flow)
        if response.status_code != 401:
            return
        offers = response.headers.get_list("WWW-Authenticate")
        is_digest = any(offer.lower().startswith("digest ") for offer in offers)
        if is_digest:
            self._scheme, flow = self._digest, self._digest.auth_flow(request)
            next(flow)
            yield flow.send(response)
        elif self._scheme is not self._basic:
            self._scheme = self._basic
            yield next(self._basic.auth_flow(request))


class HttpSession:
    """The cookies, logins and connections for one source. Any thread may use it.

    The first server that it asks is the source's own.
    """

    def __init__(self, opening: OpenOptions) -> None:
        self._options = opening.options
        self._trust = Trust.of(opening)
        self._home: httpx2.URL | None = None
        self._answer_url: str | None = None  # where the answer to a POST is to be fetched from
        self._logins: dict[tuple[str, bytes], _Login] = {}
        self._cookies = httpx2.Cookies()
        self._client, self._pid = self._new_client(), os.getpid()

    def get(
        self, url: str, phase: Phase, start: int = 0, stop: int | None = None, ranged: bool = False
    ) -> Response:
        """Ask for the bytes from `start` up to `stop`. The server may send others instead.

        Args:
            ranged: Ask even for all of them as a range, to learn whether the server takes ranges.
        """
        is_range = start or stop or ranged
        span = f"bytes={start}-{'' if stop is None else stop - 1}" if is_range else None
        patience = Patience(phase)
        while True:
            try:
                return self._get(url, span, phase)
            except TransferError as error:
                if error.status == 416 and span and not start:  # The file is empty.
                    span = None
                elif error.kind == "unreachable" and phase.action == "open":
                    raise  # The address is more likely wrong than the server down for a moment.
                else:
                    patience.wait_after(error)

    def close(self) -> None:
        if self._pid == os.getpid():
            self._client.close()

    def _new_client(self) -> httpx2.Client:
        try:
            return httpx2.Client(
                cookies=self._cookies.jar,
                verify=self._trust.context(),
                proxy=self._options.get("http_proxy") or None,
                limits=httpx2.Limits(max_connections=None),
            )
        except (ValueError, ImportError, httpx2.InvalidURL) as error:
            advice = f": {error}" if isinstance(error, ImportError) else ""
            raise TransferError(f"its proxy cannot be used{advice}") from None

    def _get(self, address: str, span: str | None, phase: Phase) -> Response:
        if self._pid != os.getpid():  # Two processes must not read from one socket.
            self._client, self._pid = self._new_client(), os.getpid()
        with _as_transfer_errors(phase):
            url, body = httpx2.URL(address), bytes.fromhex(self._options.get("post_data", ""))
            method = self._options.get("method", "POST" if body else "GET")
            if address == self._answer_url:
                method, body = "GET", b""
            asked_with = method
            for _ in range(_MOST_REDIRECTS):
                raw = self._send(method, url, body, span, phase)
                if raw.is_success:
                    response = Response(raw, phase)
                    self._answer_url = self._answer_url if method == asked_with else response.url
                    return response
                raw.close()
                if (then := raw.next_request) is None:
                    raise _status_error(raw)
                method, url, body = then.method, then.url, body if then.method == method else b""
        raise TransferError("the server redirects it too many times")

    def _send(
        self, method: str, url: httpx2.URL, body: bytes, span: str | None, phase: Phase
    ) -> httpx2.Response:
        if url.scheme not in HTTP_SCHEMES or not url.host:
            raise TransferError("it leads to an address that is not an HTTP URL")
        if self._home is None:
            self._home = url
            self._add_given_cookies(url)
        server, home = (url.scheme, url.netloc), self._home
        if url.userinfo and server not in self._logins:
            starts_basic = self._options.get("auth_type") == "basic"
            self._logins[server] = _Login(url, starts_basic=starts_basic)
        # A move from HTTP to HTTPS, both on their usual ports, stays with the same server.
        is_home = url.netloc == home.netloc and url.scheme in (home.scheme, "https")
        if is_home:
            server = home.scheme, home.netloc
        request = self._client.build_request(
            method,
            url.copy_with(userinfo=b""),
            content=body or None,
            headers=self._headers(span, is_home=is_home, has_body=bool(body)),
            timeout=phase.timeout,
            extensions={"sni_hostname": self._trust.host_name if url.host == home.host else None},
        )
        token = _is_requesting.set(True)
        try:
            return self._client.send(request, stream=True, auth=self._logins.get(server))
        finally:
            _is_requesting.reset(token)

    def _headers(self, span: str | None, *, is_home: bool, has_body: bool) -> dict[bytes, bytes]:
        options = self._options
        headers = {
            "user-agent": options.get("user_agent", _USER_AGENT),
            "accept-encoding": "identity",
            "referer": options.get("referer"),
            "content-type": options.get("content_type") if has_body else None,
            "range": span,
        }
        for line in options.get("headers", "").splitlines():
            name, colon, value = (part.strip() for part in line.partition(":"))
            if colon and (is_home or name.lower() in _HARMLESS_HEADERS):
                headers[name.lower()] = value
        return {n.title().encode(): os.fsencode(v) for n, v in headers.items() if v is not None}

    def _add_given_cookies(self, home: httpx2.URL) -> None:
        """Each line is taken as if its domain had set it. With none, it is for `home` alone."""
        for line in filter(str.strip, self._options.get("cookies", "").splitlines()):
            if found := _COOKIE_DOMAIN.search(line):
                host, line = found[1], line.replace(found[0], f"; domain={found[1]}")
                setter = httpx2.URL(scheme="https", host=host.strip())
            else:
                setter, line = home.copy_with(userinfo=b"", raw_path=b"/"), f"{line}; port"
            request, headers = httpx2.Request("GET", setter), {"Set-Cookie": line}
            self._cookies.extract_cookies(httpx2.Response(200, headers=headers, request=request))


@contextmanager
def _as_transfer_errors(phase: Phase) -> Iterator[None]:
    """The library's errors hold the request, and some quote it, so none is passed on."""
    try:
        yield
    except httpx2.TimeoutException:
        raise phase.timeout_error() from None
    except httpx2.NetworkError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise untrusted(error.request.url.host, cause) from cause.with_traceback(None)
        reason = getattr(cause, "strerror", None) or str(error)
        is_unreached = isinstance(error, httpx2.ConnectError)
        failure = TransferError(reason, "unreachable" if is_unreached else "transient")
        raise failure from cause and cause.with_traceback(None)
    except httpx2.RemoteProtocolError as error:
        if re.search("disconnected|closed connection", str(error)):
            raise broke_off() from None
        raise TransferError("the server's answer is not valid HTTP") from None
    except httpx2.ProxyError as error:
        raise TransferError(f"the proxy refused it ({error})") from None
    except httpx2.DecodingError:
        raise TransferError("the server's compressed data is damaged") from None
    except (httpx2.InvalidURL, httpx2.LocalProtocolError, ValueError):
        raise TransferError("its URL, its login or an HTTP option is not valid") from None
    except (httpx2.ProtocolError, NotImplementedError):
        raise TransferError("the server asks for a kind of login that is not supported") from None


def _status_error(raw: httpx2.Response) -> TransferError:
    status = raw.status_code
    reason = f"Server returned {status} {httpx2.codes.get_reason_phrase(status)}".strip()
    error = TransferError(reason, "transient" if status in _TRANSIENT else "other")
    error.status = status
    # Retry-After is a number of seconds, or a date on the server's own clock.
    asked, now = raw.headers.get("Retry-After", ""), raw.headers.get("Date")
    with suppress(ValueError):
        if asked.isdigit():
            error.retry_after = float(asked)
        else:
            then = email.utils.parsedate_to_datetime(asked).timestamp()
            since = email.utils.parsedate_to_datetime(now).timestamp() if now else time.time()
            error.retry_after = then - since
    return error
