"""Opens what an HLS playlist names, in FFmpeg's place: other playlists, keys and segments."""

import base64
import io
import logging
import re
import urllib.request
from collections.abc import Callable, Collection, Mapping
from typing import Any
from urllib.parse import urljoin

import av

from stages.media.io._bytes import LARGE_READ, Stream, Window
from stages.media.io._download import Download
from stages.media.io._files import InMemory, on_disk
from stages.media.io._http import PORTS, HttpSession
from stages.media.io._passwords import without_password
from stages.media.io._signatures import HLS
from stages.media.io._transfer import Phase, TransferError

_log = logging.getLogger("streamkit")

REFUSAL = (
    "it is a playlist, which may open only what `allow` names: "
    "pass allow=['files'], allow=['network'] or both, if you trust it"
)
_END = b"#EXT-X-ENDLIST"
_ADDRESS = re.compile(r'^[^#\s][^\r\n]*|(?<=[:,]URI=")[^"\r\n]*', re.M)


class _Part:
    """One open file of a playlist. PyAV closes it."""

    def __init__(self, file: Window | Stream, close: Callable[[], None] = lambda: None) -> None:
        self.file, self.close = file, close
        self.read: Callable[[int], bytes] = file.read
        if isinstance(file, Window):
            self.seek, self.tell = file.seek, file.tell


class PartOpener:
    """Its `open` is PyAV's `io_open`, which must not raise: a part that fails is given as empty.

    Args:
        whole: Download each part completely, for a demuxer that needs its size.

    Attributes:
        skipped: Why the latest part that FFmpeg went on without could not be opened.
        is_finished: A playlist has said that no segment will be added to it.
    """

    def __init__(
        self, session: HttpSession, phase: Phase, allow: Collection[str], *, whole: bool = False
    ) -> None:
        self.skipped: TransferError | None = None
        self.is_finished = False
        self._session, self._phase, self._allow, self._whole = session, phase, allow, whole
        self._error: Exception | None = None
        self._parts: set[_Part] = set()

    @property
    def error(self) -> Exception | None:
        """The failure that ends the playlist, if there has been one."""
        return self._error or next(filter(None, (part.file.error for part in self._parts)), None)

    def open(self, url: str, flags: int, options: Mapping[str, str]) -> Any:
        try:
            if self.error is None:
                return self._track(self._open(url, options))
        except TransferError as error:
            if error.kind in ("certificate", "timeout"):
                self._error = error
            else:  # A stream may have other variants, and a live one drops its old segments.
                self.skipped = error
                _log.warning(
                    "cannot open %r, of a playlist: %s", without_password(url)[:200], error
                )
        except Exception as error:
            self._error = error
        return io.BytesIO()

    def close(self) -> None:
        for part in list(self._parts):
            part.close()

    def _track(self, part: _Part) -> _Part:
        release, read = part.close, part.read
        latest = b""

        def read_playlist(size: int) -> bytes:
            nonlocal latest
            data = read(size)
            latest = latest[-len(_END) :] + data
            self.is_finished |= _END in latest
            return data

        if part.file.peek(len(HLS)) == HLS:
            part.read = read_playlist

        def close() -> None:
            self._error = self._error or part.file.error
            self._parts.discard(part)
            release()

        part.close = close
        self._parts.add(part)
        return part

    def _open(self, url: str, options: Mapping[str, str]) -> _Part:
        if url.startswith(("crypto+", "crypto:")):
            data = _read_all(self._open(url[len("crypto+") :], options))
            return _Part(Window(InMemory(_decrypted(data, options))))
        scheme = url.partition(":")[0].lower()
        if scheme in PORTS:
            part = self._download(url, options)
            return _Part(Window(InMemory(_read_all(part)))) if self._whole else part
        if scheme != "data" and "files" not in self._allow:
            raise TransferError(REFUSAL)
        try:
            if scheme == "data":
                with urllib.request.urlopen(url) as inline:
                    return _Part(Window(InMemory(inline.read())))
            file = open(url.removeprefix("file:"), "rb", buffering=0)  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise TransferError(getattr(error, "strerror", None) or str(error)) from None
        return _Part(Window(on_disk(file)), file.close)

    def _download(self, url: str, options: Mapping[str, str]) -> _Part:
        start, stop = int(options.get("offset", 0)), int(options.get("end_offset", 0)) or None
        response = self._session.get(url, self._phase, start, stop)
        download = Download(self._session, url, response, self._phase, start, stop)
        return _Part(with_absolute_urls(download.stream(), url, response.url), download.close)


def with_absolute_urls(stream: Stream, asked: str, redirected: str) -> Stream:
    """FFmpeg is not told of redirects, and would look for a playlist's parts at its old address."""
    if asked == redirected or stream.peek(len(HLS)) != HLS:
        return stream
    text = b"".join(iter(lambda: stream.read(LARGE_READ), b"")).decode(errors="surrogateescape")
    try:
        text = _ADDRESS.sub(lambda found: urljoin(redirected, found[0]), text)
    except ValueError:
        raise TransferError("the playlist has an address that is not valid") from None
    rewritten = Stream(io.BytesIO(text.encode(errors="surrogateescape")).read)
    rewritten.error = stream.error
    return rewritten


def _read_all(part: _Part) -> bytes:
    try:
        data = b"".join(iter(lambda: part.read(LARGE_READ), b""))
    finally:
        part.close()
    if part.file.error is not None:
        raise part.file.error
    return data


def _decrypted(data: bytes, options: Mapping[str, str]) -> bytes:
    """Python has no AES, so FFmpeg's "crypto" protocol is run on the bytes."""
    url = f"crypto:data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    settings = {
        "key": options["key"],
        "iv": options["iv"],
        "protocol_whitelist": "crypto,data",
        "raw_packet_size": str(LARGE_READ),
    }
    try:
        with av.open(url, "r", format="data", container_options=settings) as container:
            return b"".join(bytes(packet) for packet in container.demux())
    except av.FFmpegError as error:
        raise TransferError(f"a segment cannot be decrypted ({error.strerror})") from None
