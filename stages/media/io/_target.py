"""The arguments with which FFmpeg opens a source, and the protocols that it may use."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from stages.media.io._bytes import ReadOnceFile, SeekableFile
from stages.media.io._options import OpenOptions
from stages.media.io._playlists import PartOpener
from stages.media.io._transfer import Phase

NUMBER = re.compile(r"%(0\d+)?d")
SHORT_ANALYSIS = {"analyzeduration": "500000"}
_CAMERA_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "udp", "srt")
_FILE_PROTOCOLS = "file,crypto,data"
_NETWORK_PROTOCOLS = "http,httpproxy,tcp,udp,rtp,srtp,srt,rtmp,crypto,data"
_TLS_PROTOCOLS = "https,tls,rtmps"


@dataclass
class Target:
    """The arguments of one `av.open`, and what is known of the source before that.

    Attributes:
        kind: Reads of a "local" source never wait, and those of a "stream" may. A "camera" is live
            unless it has a duration, and a source on the "web" if its format says so.
        image_count: The number of files, if it is a pattern of numbered images.
        declared_length: The bytes that its header says it has, or 0.
        refusal: Why FFmpeg cannot read it, should that happen.
        hint: What to add to FFmpeg's own reason if it cannot open it.
        uses_http: Python makes its HTTP requests, so FFmpeg has no use for the HTTP options.
        parts: Opens the files that it names.
        is_endless: The server has said that it sends a camera's pictures.
        is_pushed: It is a live stream that the user hands over as it comes.
        cleanup: Closes the connections and files that belong to this opening alone.
    """

    file: str | SeekableFile | ReadOnceFile
    kind: Literal["local", "stream", "web", "camera"]
    phase: Phase
    options: dict[str, str] = field(default_factory=dict)
    format: str | None = None
    image_count: int | None = None
    declared_length: int = 0
    refusal: str | None = None
    hint: str = ""
    uses_http: bool = False
    parts: PartOpener | None = None
    is_endless: bool = False
    is_pushed: bool = False
    cleanup: ExitStack = field(default_factory=ExitStack)


def protocol_whitelist(*, files: bool, network: bool, tls: bool) -> str:
    lists = {_FILE_PROTOCOLS: files, _NETWORK_PROTOCOLS: network, _TLS_PROTOCOLS: network and tls}
    return ",".join(names for names, is_allowed in lists.items() if is_allowed) or "none"


def let_ffmpeg_connect(target: Target, scheme: str, given: OpenOptions) -> None:
    """Set the options for a URL that FFmpeg opens itself."""
    # PyAV's timeouts do not cover closing, which may talk to the server too.
    patience = str(int(1e6 * (max(given.open_timeout, given.read_timeout) + 0.5)))
    target.kind = "camera" if scheme in _CAMERA_SCHEMES else "web"
    target.options["protocol_whitelist"] = protocol_whitelist(
        files="files" in given.allow, network=True, tls=True
    )
    if not scheme.startswith(("rtsp", "rtp")):  # Those open their own connections.
        target.options["rw_timeout"] = patience
    if scheme.startswith("rtsp"):
        target.options |= {
            "rtsp_transport": given.transport,
            "allowed_media_types": "video+audio" if given.sound else "video",
            "timeout": patience,
            # The server has described the stream, so no frames need to be gathered first.
            "probesize": "32",
            "fpsprobesize": "0",
        }
    elif given.live or scheme in _CAMERA_SCHEMES:
        target.options |= SHORT_ANALYSIS


def find_numbered_images(target: Target, pattern: Path) -> bool:
    """Find the files of a name such as "shot_%04d.png", whatever number they start at."""
    parts = NUMBER.split(pattern.name)
    if len(parts) != 3 or not pattern.parent.is_dir():
        return False
    before, width, after = parts
    names = re.compile(f"{re.escape(before)}([0-9]{{1,9}}){re.escape(after)}")
    digits = (found[1] for name in os.listdir(pattern.parent) if (found := names.fullmatch(name)))
    numbers = [int(text) for text in digits if text == format(int(text), f"{width or ''}d")]
    if not numbers:
        return False
    before, after = (
        text.replace("%", "%%") for text in (str(pattern.parent / "_")[:-1] + before, after)
    )
    target.file, target.format = f"file:{before}%{width or ''}d{after}", "image2"
    target.options = {"protocol_whitelist": "file", "start_number": str(min(numbers))}
    target.image_count = len(numbers)
    return True
