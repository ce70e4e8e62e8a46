"""Opens what an HLS playlist names, in FFmpeg's place: other playlists, keys and segments."""

import base64
import io
import re
import time
import urllib.request
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

import av

from stages.media.io._bytes import LARGE_READ, ReadOnceFile, SeekableFile
from stages.media.io._download import Download
from stages.media.io._files import InMemory, OnDisk
from stages.media.io._options import HTTP_SCHEMES, OpenOptions
from stages.media.io._passwords import without_password
from stages.media.io._signatures import HLS
from stages.media.io._transfer import Phase, TransferError

if TYPE_CHECKING:
    from stages.media.io._http import HttpSession

REFUSAL = (
    "it is a playlist, which may open only what `allow` names: "
    "pass allow=['files'], allow=['network'] or both, if you trust it"
)
_END = b"#EXT-X-ENDLIST"
# Playlists, encrypted segments and images are held in memory.
_MOST_PLAYLIST_BYTES, _MOST_PART_BYTES = 64 << 20, 512 << 20
_TARGET_DURATION = re.compile(rb"#EXT-X-TARGETDURATION: *(\d{1,9})")
LONGEST_SEGMENT = 60  # seconds
_ADDRESS = re.compile(r'^[^#\s][^\r\n]*|(?<=[:,]URI=")[^"\r\n]*', re.M)


class _Part:
    """One open file of a playlist. PyAV closes it."""

    def __init__(
        self, file: SeekableFile | ReadOnceFile, close: Callable[[], None] = lambda: None
    ) -> None:
        self.file, self.close = file, close
        self.read: Callable[[int], bytes] = file.read
        if isinstance(file, SeekableFile):
            self.seek, self.tell = file.seek, file.tell


class PartOpener:
    """Its `open` is PyAV's `io_open`, which must not raise: a part that fails is given as empty.

    FFmpeg goes on without such a part. Where damage is an error, it is given no further one.

    Args:
        session: Returns the session for parts on the web. It is None if there may be none.
        on_lost: Is told of each part that FFmpeg goes on without.
        whole: Download each part completely, for a demuxer that needs its size.

    Attributes:
        lost: Why the first such part could not be opened.
        is_finished: At the opening, a playlist said that no segment will be added to it.
        segment_seconds: How long a live playlist may take to add a segment, by its own word.
    """

    def __init__(
        self,
        session: "Callable[[], HttpSession] | None",
        phase: Phase,
        options: OpenOptions,
        on_lost: Callable[[str], None],
        *,
        whole: bool = False,
    ) -> None:
        self.lost: TransferError | None = None
        self.is_finished = False
        self.segment_seconds = 0
        self._waiting_since: float | None = None  # for a live playlist's next segment
        self._session, self._phase, self._options = session, phase, options
        self._on_lost, self._whole = on_lost, whole
        self._error: Exception | None = None
        self._parts: set[_Part] = set()

    @property
    def error(self) -> Exception | None:
        """The failure that ends the playlist, if there has been one."""
        error = self._error or next(filter(None, (part.file.error for part in self._parts)), None)
        return error or (self.lost if self._raises else None)

    @property
    def _raises(self) -> bool:
        return self._options.raises_at_damage(is_camera=not self.is_finished)

    def open(self, url: str, flags: int, options: Mapping[str, str]) -> Any:
        try:
            if self.error is None:
                return self._track(self._open(url, options))
        except TransferError as error:
            if error.kind in ("certificate", "timeout") or self._whole:
                self._error = error
            else:
                self._lose(url, error)
        except Exception as error:
            self._error = error
        return io.BytesIO()

    def study(self, file: SeekableFile | ReadOnceFile) -> None:
        """Learn what `file` tells, if it is a playlist. Time out if one adds nothing for long."""
        if file.peek(len(HLS)) != HLS:
            self._waiting_since = None
            return
        text, now = file.peek(_MOST_PLAYLIST_BYTES), time.monotonic()
        if _END in text:
            self.is_finished |= self._phase.action == "open"
        elif found := _TARGET_DURATION.search(text):
            self.segment_seconds = min(int(found[1]), LONGEST_SEGMENT)
            self._waiting_since = self._waiting_since or now
            if now - self._waiting_since > self._phase.timeout + self.segment_seconds:
                raise self._phase.timeout_error()

    def close(self) -> None:
        for part in list(self._parts):
            part.close()

    def _lose(self, url: str, error: TransferError) -> None:
        reason = f"its part {without_password(url)[:200]!r} is lost: {error}"
        self.lost = self.lost or TransferError(reason)
        if not self._raises:
            self._on_lost(reason)

    def _track(self, part: _Part) -> _Part:
        release = part.close

        def close() -> None:
            self._error = self._error or part.file.error
            self._parts.discard(part)
            release()

        part.close = close
        self._parts.add(part)
        if not part.file.peek(1) and part.file.error is None:
            part.close()
            raise TransferError("it is empty")
        self.study(part.file)
        return part

    def _open(self, url: str, options: Mapping[str, str]) -> _Part:
        if url.startswith(("crypto+", "crypto:")):
            data = _read_all(self._open(url[len("crypto+") :], options))
            return _Part(SeekableFile(InMemory(_decrypted(data, options))))
        scheme = url.partition(":")[0].lower()
        if scheme in HTTP_SCHEMES and self._session is not None:
            part = self._download(self._session(), url, options)
            return _Part(SeekableFile(InMemory(_read_all(part)))) if self._whole else part
        if scheme in HTTP_SCHEMES or (scheme != "data" and "files" not in self._options.allow):
            raise TransferError(REFUSAL)
        try:
            if scheme == "data":
                with urllib.request.urlopen(url) as inline:
                    return _Part(SeekableFile(InMemory(inline.read())))
            file = open(url.removeprefix("file:"), "rb", buffering=0)  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise TransferError(getattr(error, "strerror", None) or str(error)) from None
        return _Part(SeekableFile(OnDisk(file)), file.close)

    def _download(self, session: "HttpSession", url: str, options: Mapping[str, str]) -> _Part:
        start, stop = int(options.get("offset", 0)), int(options.get("end_offset", 0)) or None
        response = session.get(url, self._phase, start, stop)
        download = Download(session, url, response, self._phase, start, stop)
        return _Part(
            with_absolute_urls(ReadOnceFile(download.read), url, response.url), download.close
        )


def with_absolute_urls(stream: ReadOnceFile, asked: str, redirected: str) -> ReadOnceFile:
    """FFmpeg is not told of redirects, and would look for a playlist's parts at its old address."""
    if asked == redirected or stream.peek(len(HLS)) != HLS:
        return stream
    text = _read_all(_Part(stream), _MOST_PLAYLIST_BYTES).decode(errors="surrogateescape")
    try:
        text = _ADDRESS.sub(lambda found: urljoin(redirected, found[0]), text)
    except ValueError:
        raise TransferError("the playlist has an address that is not valid") from None
    return ReadOnceFile(io.BytesIO(text.encode(errors="surrogateescape")).read)


def _read_all(part: _Part, limit: int = _MOST_PART_BYTES) -> bytes:
    data = bytearray()
    try:
        while len(data) <= limit and (more := part.read(LARGE_READ)):
            data += more
    finally:
        part.close()
    if part.file.error is not None:
        raise part.file.error
    if len(data) > limit:
        raise TransferError(f"it is over the limit of {limit >> 20} MiB")
    return bytes(data)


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
