"""Keeps the secrets in URLs out of names and messages."""

import re

URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")

# People leave "/", "@" and "#" unescaped in passwords, so one runs to the last "@". Only in
# HTTP does "host:8080/" more likely start a path, such as "/logo@2x.png".
_AFTER_USER = re.compile(r"(?!https?://[^/@]*:\d+/)([^:]*://[^/:\[]*):.*@", re.I | re.S)
# Many cameras take it in the query, or in the path: "/user=admin&password=x&channel=1".
_PARAMETER = re.compile(
    r"((?:pass(?:word|wd|phrase)?|pwd|pas|token|secret|key|sig(?:nature)?|auth)=)[^&]*", re.I
)


def without_password(text: str) -> str:
    """Return a URL with no password, token or key. Any other text is returned as it is."""
    if not URL.match(text):
        return text
    text = _PARAMETER.sub(r"\1***", text)
    return f"{found[1]}@{text[found.end() :]}" if (found := _AFTER_USER.match(text)) else text
