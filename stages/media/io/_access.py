"""Finds out what a source is, and decides how FFmpeg may reach it.

Python reads files, HTTP and object stores, and hands FFmpeg the bytes. A local file is opened with
no protocol enabled, so a playlist or a movie that refers to other files cannot open them. FFmpeg
makes its own connections only to cameras and capture devices.
"""

import errno
import functools
import io
import logging
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import av

from stages._errors import DecodeError, SourceNotFoundError
from stages.media.io._bytes import LARGE_READ, SMALL_READ, ReadOnceFile, SeekableFile
from stages.media.io._files import FileObject, OnDisk, path_of_url, users_file
from stages.media.io._options import HTTP_SCHEMES, OpenOptions
from stages.media.io._passwords import URL, without_password
from stages.media.io._playlists import REFUSAL, PartOpener
from stages.media.io._ranges import LONG_RUN, RangeReader, Reply
from stages.media.io._signatures import (
    HEAD_SIZE,
    HLS,
    JPEG,
    declared_length,
    is_playlist,
    needs_seeking,
    suffix_for,
)
from stages.media.io._source import GivenSource
from stages.media.io._spool import Spool
from stages.media.io._target import (
    NUMBER,
    SHORT_ANALYSIS,
    Target,
    find_numbered_images,
    let_ffmpeg_connect,
    protocol_whitelist,
)
from stages.media.io._tls import Trust
from stages.media.io._transfer import Phase, TransferError
from stages.media.io._upload import Upload
from stages.media.io._web import WebFile

if TYPE_CHECKING:
    from stages.media.io._http import HttpSession

_log = logging.getLogger("streamkit")

_FFMPEG_VERIFIES = av.library_versions["libavformat"][0] >= 63  # by default, from FFmpeg 9 on
_VIDEO4LINUX = 81  # the major number of its devices
_NO_TIMESTAMPS = av.format.Flags.no_timestamps.value
STORE_SCHEMES = ("s3", "gs", "gcs")


class Access:
    """One run's or one reader's way to a source. Any number of `Input`s may be open on it at once.

    Args:
        stopping: Is asked during long copies and between retries, and ends them if it says so.
        report: Is given a message for each part of a playlist that is lost and skipped.

    Attributes:
        shown: The source's name, as messages give it.
        upload: Where the bytes of an async source must be put.
        is_remote: It is a URL or a camera, to which the timeouts apply.
        is_spooled: It had to be copied to a temporary file, so it may not serve a second time.
        may_be_slow: Opening it may have to wait for a network or a sender.
    """

    def __init__(
        self,
        source: GivenSource,
        options: OpenOptions,
        stopping: Callable[[], bool],
        report: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.shown = repr(source.name)
        self.upload = Upload() if source.is_async else None
        self.options = options
        self._source = source
        self._stopping = stopping
        self._report = report
        self._location = location = source.location
        found = URL.match(location or "")
        self._scheme = scheme = found[1].lower() if found else ""
        is_in_filesystem = source.filesystem is not None and scheme not in (*HTTP_SCHEMES, "file")
        self._is_stored = scheme in STORE_SCHEMES or is_in_filesystem
        if location and scheme == "file":
            self._location, self._scheme = path_of_url(location), ""
        elif location and scheme:
            self._location = scheme + location[len(scheme) :]
        self._is_http = scheme in HTTP_SCHEMES
        self.is_remote = bool(self._scheme) and not self._is_stored
        is_stream = location is None and source.start is None
        self.may_be_slow = self.is_remote or self._is_stored or is_stream

        self.is_spooled = False

        self._lock = threading.Lock()
        self._files = ExitStack()
        self._session: HttpSession | None = None
        self._web: WebFile | None = None
        # The first opening reaches the bytes, and leaves this function to give a file on them.
        self._new_file: Callable[[Target], SeekableFile | ReadOnceFile] | None = None

    def target(self) -> Target:
        """Return what one opening needs, at the source's start. It blocks, and is thread-safe.

        No web server is asked until `connect`, so this is a cheap way to learn the source's kind.
        """
        target = Target(self._location or "", "local", Phase(self.options, self._stopping))
        with self._filling(target):
            self._fill(target)
        self.is_remote = target.kind in ("web", "camera")
        return target

    def connect(self, target: Target) -> None:
        """Complete `target` with its first HTTP request, if it needs one."""
        if self._is_http and self._location is not None:
            with self._filling(target):
                self._from_http(target, self._location)

    def close(self) -> None:
        self._session = self._new_file = self._web = None
        self._files.close()

    @contextmanager
    def _filling(self, target: Target) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except BaseException as error:
            target.cleanup.close()
            if isinstance(error, TransferError):
                failure = error.for_user("open", self.shown)
                raise failure from failure.__cause__
            raise

    def _fill(self, target: Target) -> None:
        location, format_name = self._location, self.options.format
        if location is None:
            self._from_object(target)
        elif self._is_stored:
            self._from_store(target, location)
        elif self._is_http:
            target.kind = "web"
        elif self._scheme:
            let_ffmpeg_connect(target, self._scheme, self.options)
        elif format_name not in (None, "image2") and av.ContainerFormat(format_name, "r").no_file:
            target.kind = "camera"
        else:
            self._from_path(target, location)

    def _from_path(self, target: Target, path: str) -> None:
        if self._new_file is None:
            try:
                status = os.stat(path)
            except FileNotFoundError:
                if find_numbered_images(target, Path(path)):
                    return
                message = f"cannot open {self.shown}: there is no such file"
                raise SourceNotFoundError(message + _advice_for_missing(path)) from None
            if stat.S_ISDIR(status.st_mode):  # Windows would say "Permission denied".
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            if _is_video4linux(status):
                target.kind, target.format = "camera", "v4l2"
                return
            file = self._files.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115
            if file.seekable():
                content = OnDisk(file)
                self._new_file = lambda _: SeekableFile(content, buffer_size=LARGE_READ)
            else:
                self._new_file = self._from_stream(ReadOnceFile(file.read), path)
        self._give_bytes(target, self._new_file(target), path)

    def _from_object(self, target: Target) -> None:
        source = self._source
        if self._new_file is None:
            file = self.upload or source.given
            head = source.check_seeking()
            if (start := source.start) is None:
                stream = ReadOnceFile(getattr(file, "read1", file.read), head)
                self._new_file = self._from_stream(stream, source.name)
            else:
                content = users_file(file, source.lock)
                size = SMALL_READ if type(content) is FileObject else LARGE_READ
                self._new_file = lambda _: SeekableFile(content, start, size)
        self._give_bytes(target, self._new_file(target), source.name)
        if source.start is not None and type(users_file(source.given, source.lock)) is FileObject:
            target.kind = "stream"  # The user's own kind of file may be remote.

    def _from_stream(
        self, stream: ReadOnceFile, name: str
    ) -> Callable[[Target], SeekableFile | ReadOnceFile]:
        if not (self.options.rereads or needs_seeking(stream.peek, name, self.options.format)):
            return lambda _: stream
        spool, self.is_spooled = Spool(stream, self.options.spool_bytes), True
        self._files.callback(spool.close)
        return lambda _: spool.window(self._stopping)

    def _from_store(self, target: Target, location: str) -> None:
        if self._new_file is None:
            file = StoredFile(location, self._source.filesystem)
            self._files.callback(file.close)
            self._new_file = lambda each: RangeReader(file, each.phase).window(each.cleanup)
        self._give_bytes(target, self._new_file(target), location.partition("?")[0])
        target.kind = "stream"

    def _from_http(self, target: Target, url: str) -> None:
        session, name = self._http_session(), url.partition("#")[0].partition("?")[0]
        if self._new_file is None:
            web = self._web = WebFile(url, name, self.options, session)
            self._files.callback(web.close)
            self._new_file = web.open
        try:
            self._give_bytes(target, self._new_file(target), name)
        except TransferError as error:
            is_pattern = NUMBER.search(name.rpartition("/")[2])
            if not (is_pattern and error.status == 404):
                raise
            # FFmpeg only asks which of the numbered images exist. Their bytes come from `parts`.
            target.options["protocol_whitelist"] = protocol_whitelist(
                files=False, network=True, tls=True
            )
            target.parts = PartOpener(
                self._http_session, target.phase, self.options, self._on_lost, whole=True
            )
        target.kind, target.uses_http = "web", True
        self.is_spooled = self._web is not None and self._web.is_spooled
        if self.options.live:
            target.options |= SHORT_ANALYSIS

    def _give_bytes(self, target: Target, file: SeekableFile | ReadOnceFile, name: str) -> None:
        """Set the name, the format and the protocols with which FFmpeg is given `file`."""
        allow, is_web = self.options.allow, self._is_http
        head = file.peek(HEAD_SIZE)
        if file.error is not None:
            raise file.error
        if not head:
            raise DecodeError(f"cannot open {self.shown}: the file is empty")
        target.file, target.kind = file, "local" if isinstance(file, SeekableFile) else "stream"
        if not self.options.live:
            target.declared_length = declared_length(file.peek)
        elif isinstance(file, ReadOnceFile) and self.options.format and not is_web:
            target.is_pushed = True
            target.options |= _pushed_options(self.options.format, self.options.options)
        suffix = suffix_for(file.peek, name, self.options.format)
        file.name = f"input{suffix}"
        may_connect = is_web or "network" in allow
        # FFmpeg 8 checks no certificate of a file that a playlist names, so it may not use TLS.
        tls = _FFMPEG_VERIFIES or not Trust.of(self.options).verifies
        whitelist = protocol_whitelist(files="files" in allow, network=may_connect, tls=tls)
        target.options["protocol_whitelist"] = whitelist
        # FFmpeg looks for the files that a playlist or a movie names beside that file's own name.
        is_path = self._location is not None and not (self._scheme or self._is_stored)
        if is_path and "files" in allow and not head.startswith(JPEG):
            path = os.path.abspath(name)
            file.name = f"file:{path}{'' if path.endswith(suffix) else suffix}"
        if not is_playlist(file.peek):
            return
        if is_web and self._location is not None:
            file.name = self._location
        elif len(allow) < 2:
            target.refusal = REFUSAL
        if (may_connect or allow) and head.startswith(HLS):
            target.format, target.uses_http = "hls", True
            session = self._http_session if may_connect else None
            target.parts = PartOpener(session, target.phase, self.options, self._on_lost)
            target.parts.study(file)
        elif may_connect and (_FFMPEG_VERIFIES or not tls):
            target.hint = "; if it names https files, note that `verify` and Python's trusted "
            target.hint += "certificates reach the parts of HLS playlists only"

    def _on_lost(self, reason: str) -> None:
        _log.warning("%s", message := f"{self.shown}: {reason}")
        self._report(message)

    def _http_session(self) -> "HttpSession":
        if self._session is None:
            from stages.media.io._http import HttpSession

            self._session = HttpSession(self.options)
            self._files.callback(self._session.close)
        return self._session


def _pushed_options(format_name: str, given: Mapping[str, str]) -> dict[str, str]:
    """Have FFmpeg study no more than a raw stream's first frame, and time each as it arrives."""
    if not (av.ContainerFormat(format_name, "r").flags & _NO_TIMESTAMPS or "jpeg" in format_name):
        return SHORT_ANALYSIS
    clock = {} if "framerate" in given else {"use_wallclock_as_timestamps": "1"}
    return {"probesize": "32", "analyzeduration": "1", "fpsprobesize": "0", **clock}


def _advice_for_missing(path: str) -> str:
    if path.startswith("~"):
        return "; expand the ~ with os.path.expanduser"
    if "*" in path:
        return "; for many videos, give Merge a Decode of each, and for images write 'a_%04d.png'"
    if " ! " in path:
        return "; in place of a GStreamer pipeline, give the camera's own URL or device"
    return ""


def _is_video4linux(status: os.stat_result) -> bool:
    is_device = sys.platform == "linux" and stat.S_ISCHR(status.st_mode)
    return is_device and os.major(status.st_rdev) == _VIDEO4LINUX


class StoredFile:
    """The file at `location`: in `filesystem` if one is given, and else where its URL says."""

    def __init__(self, location: str, filesystem: Any) -> None:
        found = URL.match(location)
        path, bucket = location[found.end() :] if found else location, ""
        try:
            if found and filesystem is None:
                path, mark, settings = path.partition("?")
                bucket = found[0].lower() + path.partition("/")[0] + mark + settings
                filesystem = _filesystem_of(bucket, os.getpid())
                if "@" in path.partition("/")[0]:  # The bucket's name follows a login.
                    path = path.partition("@")[2]
            elif found:  # The file system knows its own server, so the URL's is left out.
                server, slash, rest = path.partition("/")
                is_hadoop = found[1].lower() in ("hdfs", "viewfs")
                is_azure = found[1].lower().startswith("abfs")  # container@account
                first = "" if is_hadoop else server.partition("@")[0] if is_azure else server
                path = first + slash + rest
            self._file = filesystem.open_input_file(path)
            self.size: int = self._file.size()
        except FileNotFoundError:
            raise TransferError("there is no such file", "missing") from None
        except (OSError, ValueError, NotImplementedError) as error:
            raise TransferError(str(error).replace(bucket, without_password(bucket))) from None
        self.header: dict[int, bytes] = {}

    def fetch(self, start: int, stop: int, phase: Phase) -> Reply:
        """pyarrow has its own timeouts and retries. It holds each range in memory."""
        try:
            data = self._file.read_at(min(stop - start, LONG_RUN // 2), start)
        except OSError as error:
            raise TransferError(str(error)) from error
        return Reply(io.BytesIO(data), start, start + len(data))

    def close(self) -> None:
        self._file.close()


@functools.lru_cache(64)
def _filesystem_of(bucket: str, _pid: int) -> Any:
    """Making one may take a request, to learn the region. A forked child needs its own."""
    try:
        from pyarrow import fs
    except ImportError:
        raise TransferError("object stores are read through pyarrow: pip install pyarrow") from None
    return fs.FileSystem.from_uri(bucket)[0]
