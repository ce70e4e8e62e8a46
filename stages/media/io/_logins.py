"""The passwords and cookies that go with HTTP requests."""

import base64
import http.cookiejar
import threading
import urllib.request
from collections.abc import Mapping
from http.client import HTTPResponse
from urllib.parse import SplitResult, unquote, urlsplit


class Logins:
    """Answers basic and digest challenges with the login in a URL, to that URL's server alone."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._first_challenge = "basic" if options.get("auth_type") in ("basic", "1") else ""
        self._logins: dict[tuple[str, str], SplitResult] = {}
        self._challenges: dict[tuple[str, str], str] = {}
        self._passwords = urllib.request.HTTPPasswordMgr()
        self._digest = urllib.request.HTTPDigestAuthHandler(self._passwords)
        self._lock = threading.Lock()

    def remember(self, url: SplitResult) -> None:
        if url.username is not None:
            self._logins[_server(url)] = url

    def accept_challenge(self, url: SplitResult, response: HTTPResponse) -> bool:
        """Take note of a 401 response. Return whether there is a login to try."""
        offers = response.headers.get_all("WWW-Authenticate", [])
        digests = [offer for offer in offers if offer.lower().startswith("digest ")]
        md5_first = sorted(digests, key=lambda offer: "sha-" in offer.lower())
        self._challenges[_server(url)] = next(iter(md5_first), "basic")
        return _server(url) in self._logins

    def header(self, request: urllib.request.Request) -> str | None:
        """Return the value for "Authorization", once the server has asked for one."""
        server = _server(urlsplit(request.full_url))
        challenge = self._challenges.get(server, self._first_challenge)
        if not challenge or (login := self._logins.get(server)) is None:
            return None
        if challenge == "basic":
            return basic(login)
        items = urllib.request.parse_http_list(challenge[len("digest ") :])
        fields = urllib.request.parse_keqv_list([i for i in items if i.partition("=")[2]])
        if "algorithm" in fields:
            fields["algorithm"] = fields["algorithm"].upper()
        with self._lock:  # The handler counts the uses of each nonce.
            self._passwords.add_password(fields.get("realm", ""), server[1], *_credentials(login))
            return f"Digest {self._digest.get_authorization(request, fields)}"


class Cookies:
    """Those that servers set, and those in FFmpeg's option "cookies": one Set-Cookie to a line."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._jar = http.cookiejar.CookieJar()
        self._given = [line for line in options.get("cookies", "").splitlines() if line.strip()]

    def remember(self, request: urllib.request.Request, response: HTTPResponse) -> None:
        self._jar.extract_cookies(response, request)

    def header(self, request: urllib.request.Request) -> str | None:
        """Return the value for "Cookie". A server's cookie replaces a given one of its name."""
        url, pairs = urlsplit(request.full_url), []
        for line in self._given:
            pair, *attributes = (part.strip() for part in line.split(";"))
            scope = {part.partition("=")[0].lower(): part.partition("=")[2] for part in attributes}
            domain = "." + scope.get("domain", url.netloc).lstrip(".").lower()
            hosts = f".{url.hostname}", f".{url.netloc.lower()}"  # FFmpeg wants the port too.
            if any(h.endswith(domain) for h in hosts) and url.path.startswith(
                scope.get("path", "")
            ):
                pairs.append(pair)
        self._jar.add_cookie_header(request)
        pairs += filter(None, request.get_header("Cookie", "").split("; "))
        return "; ".join({pair.partition("=")[0]: pair for pair in pairs}.values()) or None


def basic(url: SplitResult) -> str:
    """Return the header value that sends the login in `url`."""
    login = ":".join(_credentials(url)).encode(errors="surrogateescape")
    return f"Basic {base64.b64encode(login).decode()}"


def _credentials(url: SplitResult) -> tuple[str, str]:
    user, password = (
        unquote(x or "", errors="surrogateescape") for x in (url.username, url.password)
    )
    return user, password


def _server(url: SplitResult) -> tuple[str, str]:
    return url.scheme, url.netloc.rpartition("@")[2].lower()
