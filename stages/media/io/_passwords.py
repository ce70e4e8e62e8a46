"""Keeps the secrets in URLs out of names and messages."""

import re

# Without a bound on the scheme, searching a long word would take quadratic time.
URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{1,63})://")

# People leave "/", "@" and "#" unescaped in passwords, so one runs to the last "@". Only in
# HTTP does "host:8080/" more likely start a path, such as "/logo@2x.png".
_PASSWORD = re.compile(
    r"(?<![a-z0-9+.-])(?!https?://[^/@]*:\d+[/?])([a-z][a-z0-9+.-]*://[^/:\[?]*):.+@", re.I | re.S
)
_ESCAPED_PASSWORD = re.compile(r"(%3A%2F%2F(?:(?!%2F|%3A)[^&])*)%3A[^&]*%40", re.I)
# A login with no password is a token, unless it is plainly the name of an account.
_LONE_LOGIN = re.compile(r"([a-z][a-z0-9+.-]*://)([^/:@?]+):?@(?=[^@/]*(?:/|$))", re.I)
_ACCOUNT = re.compile(r"(?i:https?)://(admin|root|user|guest)|(?!(?i:http)).*//[a-z][a-z_.-]{0,15}")
# Many cameras take it in the query, or in the path: "/user=admin&password=x&channel=1".
_PARAMETER = re.compile(
    r"((?:pass(?:word|wd|phrase)?|pwd|pas|token|secret|key|sig(?:nature)?|auth(?:orization)?"
    r"|jwt|bearer|hmac|session_?id)(?:=|%3D))[^&]*",
    re.I,
)
_BEFORE_CHANNEL = re.compile(r"(_password=).*_channel=[^&]*", re.I | re.S)  # It may hold a "&".
_WEB_TOKEN = re.compile(r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*")


def without_password(text: str) -> str:
    """Return `text` with no password, token or key from the first URL in it on."""
    if (found := URL.search(text)) is None:
        return text
    before, url = text[: found.start()], text[found.start() :]
    url = _WEB_TOKEN.sub("***", _PARAMETER.sub(r"\1***", _BEFORE_CHANNEL.sub(r"\1", url)))
    url = _LONE_LOGIN.sub(_without_token, url)
    return before + _ESCAPED_PASSWORD.sub(r"\1%40", _PASSWORD.sub(r"\1@", url))


def quoted(value: object, most: int = 300) -> str:
    """Return how a message shows a bad argument, which may be a URL or hold one."""
    if isinstance(value, str):
        return repr(without_password(value))[:most]
    if isinstance(value, list | tuple):
        members = ", ".join(quoted(each, most) for each in value[:most])
        return (f"[{members}]" if isinstance(value, list) else f"({members})")[:most]
    return without_password(repr(value))[:most]


def _without_token(login: re.Match[str]) -> str:
    scheme, user = login.groups()
    return f"{scheme}{user if _ACCOUNT.fullmatch(scheme + user) else '***'}@"
