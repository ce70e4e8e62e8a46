"""The arguments that say how a source is opened."""

import ctypes
import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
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

# These are flags of the ffmpeg program, with what does their work here.
_FLAGS = {
    flag: advice
    for flags, advice in {
        "ss t to": "choose a part with Decode's start= and end=, or a dataset's spans=",
        "r": "give fps=",
        "f": "give format=",
        "s": "use a Resize, or 'video_size' for a device",
        "vf filter:v": "use a VideoFilter",
        "pix_fmt": "use a Format, or 'pixel_format' for a device",
        "re stream_loop": "give Decode live=True and loop=True",
        "threads": "give threads= to a reader, or Device(threads=) to a run",
    }.items()
    for flag in flags.split()
}
_IN_ALL_CHILD_CLASSES = 3  # AV_OPT_SEARCH_CHILDREN | AV_OPT_SEARCH_FAKE_OBJ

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
            options=_checked_options(owner, options),
            spool_bytes=None if spool_bytes is None else integer(owner, "spool_bytes", spool_bytes),
            max_bytes=None if max_bytes is None else integer(owner, "max_bytes", max_bytes),
            rereads=rereads,
            reads_all=reads_all,
            sound=sound,
        )

    def raises_at_damage(self, *, is_camera: bool) -> bool:
        return raises_at_damage(self.on_damage, is_camera=is_camera)


def raises_at_damage(on_damage: OnDamage | None, *, is_camera: bool) -> bool:
    """By default, damage is an error in a stored video, and is skipped in a camera's."""
    return not is_camera if on_damage is None else on_damage == "raise"


def is_off(value: str) -> bool:
    """Whether FFmpeg reads this value of a boolean option as false."""
    return value.lower() in ("0", "false", "n", "no", "disable", "disabled", "off")


def _checked_allow(owner: str, allow: Any) -> frozenset[str]:
    names: Any = [allow] if isinstance(allow, str) or not isinstance(allow, Collection) else allow
    return frozenset(one_of(owner, "allow", name, ("files", "network")) for name in names)


def _checked_options(owner: str, options: object) -> dict[str, str]:
    """FFmpeg would pass over an option that it does not know."""
    if not isinstance(options, Mapping | None):
        raise ArgumentError(f"{owner}: options must be a dict, not {type(options).__name__}")
    texts = {str(key): str(value) for key, value in (options or {}).items()}
    for name in texts:
        if name not in HTTP_OPTIONS and not _is_option(name):
            flag = name.lstrip("-")
            advice = _FLAGS.get(flag) or ("leave out the dash" if _is_option(flag) else None)
            raise ArgumentError(
                f"{owner}: none of FFmpeg's formats, devices or protocols has the option "
                f"{name!r}; {advice or '`ffmpeg -h demuxer=NAME` lists those of one'}"
            )
    return texts


@functools.lru_cache(maxsize=256)
def _is_option(name: str) -> bool:
    """Ask FFmpeg as its own program does. PyAV has no call for this."""
    # On Windows a function is found only in its own DLL, and not through PyAV's extension.
    dlls = (Path(av.__file__).parent.parent / "av.libs").glob("av[fu][ot]*.dll")
    libraries = [ctypes.CDLL(str(path)) for path in (av.format.__file__, *dlls)]
    get_class, find = (
        next((library[symbol] for library in libraries if hasattr(library, symbol)), None)
        for symbol in ("avformat_get_class", "av_opt_find")
    )
    if get_class is None or find is None:
        return name.lstrip("-") == name and name not in _FLAGS
    get_class.restype = find.restype = ctypes.c_void_p
    owner = ctypes.byref(ctypes.c_void_p(get_class()))
    return bool(find(owner, name.encode(errors="replace"), None, 0, _IN_ALL_CHILD_CLASSES))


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
