"""What can be decoded, and how FFmpeg is allowed to reach it.

Local bytes go to FFmpeg through Python, with no protocol enabled. Whatever they turn out to be,
a playlist or a movie that refers to others, it then has no means of opening anything.
"""

import io
import os
import re
import stat
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import av

from stages._errors import DecodeError, SourceNotFoundError
from stages.media.io._bytes import Stream, Upload, Window
from stages.media.io._options import OpenOptions
from stages.media.io._passwords import URL
from stages.media.io._source import Source

_NETWORK = "http,https,httpproxy,tcp,tls,udp,rtp,srtp,srt,rtmp,rtmps,crypto,data"
_CAMERA_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "udp", "srt")
_PLAYLIST = re.compile(rb"\s*(\xef\xbb\xbf)?(#EXTM3U|ffconcat |v=0\s|(<\?xml[^>]*>\s*)?<MPD)")
_NUMBER = re.compile(r"%(0\d+)?d")
_VIDEO4LINUX = 81  # the major number of its devices


@dataclass
class Target:
    """The arguments of one `av.open`.

    Attributes:
        kind: Reads of a "local" one never wait. A "camera" is live unless it has a duration, and
            one on the "web" if its format says so.
        frames: How many it must have, where FFmpeg would not know.
        refusal: Why FFmpeg cannot read it, should that happen.
    """

    file: str | Window | Stream
    kind: Literal["local", "stream", "web", "camera"]
    options: dict[str, str] = field(default_factory=dict)
    format: str | None = None
    frames: int | None = None
    refusal: str | None = None


class Access:
    """One run's way to a source. `target` blocks, and can be called again to start over."""

    def __init__(self, source: Source, options: OpenOptions, stopping: Callable[[], bool]) -> None:
        self.shown = repr(source.name)
        self.upload = Upload() if source.is_async else None
        self.is_remote = False
        self._source = source
        self.options = options
        self._stopping = stopping
        self._files = ExitStack()
        self._bytes: Window | Stream | None = None
        self._location = location = source.location
        found = URL.match(location or "")
        self._scheme: str | None = found[1].lower() if found else None
        if location and self._scheme == "file":
            self._location, self._scheme = unquote(urlsplit(location).path), None

    def target(self) -> Target:
        target = self._find()
        self.is_remote = target.kind in ("web", "camera")
        return target

    def close(self) -> None:
        self._bytes = None
        self._files.close()

    def _find(self) -> Target:
        location, format_name = self._location, self.options.format
        if location is None:
            return self._from_python(self._source.name)
        if self._scheme is not None:
            return self._from_network(location, self._scheme)
        if format_name not in (None, "image2") and av.ContainerFormat(format_name, "r").no_file:
            return Target(location, "camera")
        try:
            status = os.stat(location)
        except FileNotFoundError:
            if (images := _numbered_images(Path(location))) is not None:
                return images
            raise SourceNotFoundError(f"cannot open {self.shown}: there is no such file") from None
        if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) == _VIDEO4LINUX:
            return Target(location, "camera", format="v4l2")
        return self._from_python(location)

    def _from_network(self, url: str, scheme: str) -> Target:
        settings = self.options
        # PyAV's timeouts do not cover closing, which may talk to the server too.
        patience = str(int(1e6 * (max(settings.open_timeout, settings.read_timeout) + 0.5)))
        options = {"protocol_whitelist": self._protocols({"network"})}
        if not scheme.startswith(("rtsp", "rtp")):  # which open their own connections
            options["rw_timeout"] = patience
        if scheme.startswith("rtsp"):
            options |= {
                "rtsp_transport": settings.transport,
                "allowed_media_types": "video",
                "timeout": patience,
                # The server has described the stream, so no frames need to be gathered first.
                "probesize": "32",
                "fpsprobesize": "0",
            }
        elif settings.live or scheme in _CAMERA_SCHEMES:
            options["analyzeduration"] = "500000"
        kind: Any = "camera" if scheme in _CAMERA_SCHEMES else "web"
        return Target(scheme + url[len(scheme) :], kind, options)

    def _from_python(self, name: str) -> Target:
        if self._bytes is None:
            self._bytes = self._open_bytes()
        file = self._bytes
        if isinstance(file, Window):
            file.seek(0)
            head = file.read(64)
            file.seek(0)
        else:
            head = file.peek(64)
        if file.error is not None:
            raise file.error
        if not head:
            raise DecodeError(f"cannot open {self.shown}: the file is empty")
        # FFmpeg takes a hint from the suffix, and looks for a playlist's files beside it.
        suffix = os.path.splitext(name)[1]
        file.name = f"input{suffix if suffix[1:].isalnum() else ''}"
        if "files" in self.options.allow and self._location is not None:
            file.name = f"file:{os.path.abspath(self._location)}"
        is_local = isinstance(file, Window) and (self._location or not self._is_users_file())
        options = {"protocol_whitelist": self._protocols(set())}
        target = Target(file, "local" if is_local else "stream", options)
        if _PLAYLIST.match(head) and len(self.options.allow) < 2:
            target.refusal = (
                "it is a playlist, which may open only what `allow` names: "
                "pass allow=['files'], allow=['network'] or both, if you trust it"
            )
        return target

    def _is_users_file(self) -> bool:
        """Such a file may be remote, for all that we know."""
        return self._source.start is not None and not isinstance(self._source.given, io.BytesIO)

    def _open_bytes(self) -> Window | Stream:
        source = self._source
        if source.start is not None:
            return Window(source.given, source.start, source.lock)
        file = self.upload or source.given
        if self._location is not None:
            file = self._files.enter_context(open(self._location, "rb", buffering=0))  # noqa: SIM115
            if file.seekable():
                return Window(file)
        stream = Stream(getattr(file, "read1", file.read))
        if self.options.rereads or stream.has_index_last():
            spool = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            return stream.copy_to(spool, self._stopping)
        return stream

    def _protocols(self, implied: set[str]) -> str:
        lists = {"files": "file,crypto,data", "network": _NETWORK}
        return ",".join(lists[name] for name in implied | self.options.allow) or "none"


def _numbered_images(pattern: Path) -> Target | None:
    """Find the files of a name such as "shot_%04d.png", whatever number they start at."""
    parts = _NUMBER.split(pattern.name)
    if len(parts) != 3 or not pattern.parent.is_dir():
        return None
    before, width, after = parts
    names = re.compile(f"{re.escape(before)}([0-9]{{1,9}}){re.escape(after)}")
    digits = (found[1] for name in os.listdir(pattern.parent) if (found := names.fullmatch(name)))
    numbers = [int(text) for text in digits if text == format(int(text), f"{width or ''}d")]
    if not numbers:
        return None
    before, after = (
        text.replace("%", "%%") for text in (str(pattern.parent / "_")[:-1] + before, after)
    )
    options = {"protocol_whitelist": "file", "start_number": str(min(numbers))}
    return Target(f"file:{before}%{width or ''}d{after}", "local", options, "image2", len(numbers))
