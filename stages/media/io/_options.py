"""The arguments that say how a source is opened."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import av

from stages._arguments import integer, one_of, positive
from stages._errors import ArgumentError

# A week is as good as for ever, and far longer would overflow the timers of sockets and FFmpeg.
_LONGEST_TIMEOUT = 7 * 86400.0

HTTP_SCHEMES = ("http", "https")
# These have FFmpeg's names, but it is Python that makes the requests and reads them.
HTTP_OPTIONS = frozenset(
    {
        *("headers", "user_agent", "referer", "cookies", "auth_type", "http_proxy"),
        *("method", "post_data", "content_type", "offset", "end_offset", "seekable"),
        *("tls_verify", "verifyhost", "ca_file", "cert_file", "key_file"),
    }
)

OnDamage = Literal["raise", "skip"]


@dataclass(frozen=True, kw_only=True)
class OpenOptions:
    """See `Decode` for the meaning of each, apart from those below.

    Attributes:
        owner: The class or function that the user called, for error messages.
        max_bytes: The most that one call of a reader may return, if not the usual limit.
        rereads: The source will be opened more than once, so a stream is first copied to a file.
        reads_all: It will be read from its start to its end.
        sound: Its sound is read too, so a camera is asked to send that.
    """

    owner: str
    allow: frozenset[str]
    live: bool | None
    on_damage: OnDamage | None
    open_timeout: float
    read_timeout: float
    transport: str
    verify: bool | str
    format: str | None
    options: Mapping[str, str]
    spool_bytes: int | None
    max_bytes: int | None
    rereads: bool
    reads_all: bool
    sound: bool = False

    @classmethod
    def checked(
        cls,
        owner: str,
        *,
        allow: Collection[str] = (),
        live: bool | None = None,
        on_damage: OnDamage | None = None,
        open_timeout: float = 10.0,
        read_timeout: float = 10.0,
        transport: str = "tcp",
        verify: bool | str | os.PathLike[str] = True,
        format: str | None = None,
        options: Mapping[str, object] | None = None,
        spool_bytes: int | None = None,
        max_bytes: int | None = None,
        rereads: bool = False,
        reads_all: bool = False,
        sound: bool = False,
    ) -> Self:
        if options is not None and not isinstance(options, Mapping):
            raise ArgumentError(f"{owner}: options must be a dict, not {type(options).__name__}")
        return cls(
            owner=owner,
            allow=_checked_allow(owner, allow),
            live=one_of(owner, "live", live, (None, True, False)),
            on_damage=one_of(owner, "on_damage", on_damage, (None, "raise", "skip")),
            open_timeout=min(positive(owner, "open_timeout", open_timeout), _LONGEST_TIMEOUT),
            read_timeout=min(positive(owner, "read_timeout", read_timeout), _LONGEST_TIMEOUT),
            transport=one_of(owner, "transport", transport, ("tcp", "udp")),
            verify=_checked_verify(owner, verify),
            format=_checked_format(owner, format),
            options={str(key): str(value) for key, value in (options or {}).items()},
            spool_bytes=None if spool_bytes is None else integer(owner, "spool_bytes", spool_bytes),
            max_bytes=None if max_bytes is None else integer(owner, "max_bytes", max_bytes),
            rereads=rereads,
            reads_all=reads_all,
            sound=sound,
        )

    def raises_at_damage(self, *, is_camera: bool) -> bool:
        return not is_camera if self.on_damage is None else self.on_damage == "raise"


def is_off(value: str) -> bool:
    """Whether FFmpeg reads this value of a boolean option as false."""
    return value.lower() in ("0", "false", "n", "no", "disable", "disabled", "off")


def _checked_allow(owner: str, allow: Any) -> frozenset[str]:
    names: Any = [allow] if isinstance(allow, str) or not isinstance(allow, Collection) else allow
    return frozenset(one_of(owner, "allow", name, ("files", "network")) for name in names)


def _checked_verify(owner: str, verify: object) -> bool | str:
    if isinstance(verify, bool):
        return verify
    if isinstance(verify, str | os.PathLike) and (path := os.fsdecode(verify)) and "\0" not in path:
        return path
    raise ArgumentError(
        f"{owner}: verify must be True, False or the path of a certificate, not {verify!r}"
    )


def _checked_format(owner: str, name: str | None) -> str | None:
    try:
        if name is None or av.ContainerFormat(name, "r").is_input:
            return name
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"{owner}: format must be one that FFmpeg can read, not {name!r}")
