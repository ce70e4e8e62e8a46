"""One opening of a source by FFmpeg, and the reason when opening or reading it fails."""

import ctypes
import errno
import time
import weakref
from typing import Any

import av
from av.container import InputContainer

from stages._errors import DecodeError
from stages.media.io._access import Access
from stages.media.io._bytes import SMALL_READ, SeekableFile
from stages.media.io._options import HTTP_OPTIONS
from stages.media.io._passwords import URL, without_password
from stages.media.io._playlists import LONGEST_SEGMENT
from stages.media.io._quick_opening import open_quickly
from stages.media.io._tls import Trust
from stages.media.io._transfer import TransferError, has_lasted

# PyAV 18 refuses tags that are not UTF-8 unless it is told otherwise. Later ones do not.
_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}

# PyAV crashes if the garbage collector takes a container whose `io_open` files are still open. This
# set holds such containers, and an extra reference keeps the set even while Python shuts down.
_WITH_OPEN_PARTS: set[InputContainer] = set()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_WITH_OPEN_PARTS))


class Input:
    """An open container, with a position of its own. One thread at a time may call it.

    Every call blocks. Once `error` is set, nothing more is read: open another `Input` to try again.

    Args:
        codec_options: For the decoders with which FFmpeg describes the streams.
        format_options: For the demuxer, if it knows them. The user's own options overrule them.
        spares_pictures: Those decoders make no picture, where that would teach FFmpeg nothing.

    Attributes:
        is_local: Reading it never waits for a network or for the user's code.
        is_camera: It is live, and so has no end that is known.
        can_seek: Its bytes can be read in any order.
        image_count: The number of files, if it is a pattern of numbered images.
        refusal: Why FFmpeg cannot read it, should that happen.
    """

    def __init__(
        self,
        access: Access,
        codec_options: dict[str, str],
        format_options: dict[str, str] | None = None,
        *,
        spares_pictures: bool = False,
    ) -> None:
        self._access = access
        try:
            self._target = target = access.target()
            access.connect(target)
        except OSError as error:
            if isinstance(error, DecodeError) or error.filename is None:
                raise
            raise DecodeError(f"cannot open {access.shown}: {error.strerror}") from error
        if target.parts is not None:
            target.cleanup.callback(target.parts.close)

        def open_with(more: dict[str, str]) -> InputContainer:
            return self._open(codec_options | more, format_options or {})

        try:
            quick = open_quickly(target, open_with) if spares_pictures else None
            self.container = container = open_with({}) if quick is None else quick
        except BaseException:
            target.cleanup.close()
            raise
        target.phase.action = "read"
        if target.parts is not None:
            _WITH_OPEN_PARTS.add(container)
            finalizer = weakref.finalize(self, _close_with_parts, container)
            finalizer.atexit = False  # A daemon thread may still be reading then.
            target.cleanup.callback(finalizer)
        self.is_local = target.kind == "local"
        self.can_seek = isinstance(target.file, SeekableFile)
        self.image_count, self.refusal = target.image_count, target.refusal
        name = container.format.name
        is_playlist = name in ("hls", "dash")
        is_socket = target.kind == "web" and isinstance(target.file, str) and not is_playlist
        self._ends_by_closing = is_socket and not 0 < (container.size or 0) < 2**62
        is_mjpeg = name == "mpjpeg" and (target.is_endless or self._ends_by_closing)
        # FFmpeg takes the duration of HLS from its first variant alone, which may be broken.
        has_end = container.duration or (target.parts is not None and target.parts.is_finished)
        self.is_camera = not has_end and (
            target.kind == "camera"
            or target.is_pushed
            or (target.kind == "web" and (is_playlist or is_mjpeg or bool(access.options.live)))
        )

    @property
    def error(self) -> Exception | None:
        """Why a read in Python failed. FFmpeg took that for the end of the input."""
        error = self._python_error()
        if isinstance(error, TransferError):
            return error.for_user(self._target.phase.action, self._access.shown)
        return error

    @property
    def has_lost_a_part(self) -> bool:
        """Whether it is a stored playlist, of which FFmpeg has gone on without a part."""
        parts = self._target.parts
        return parts is not None and parts.lost is not None and not (self.is_camera or parts.error)

    def sizes_if_cut(self) -> tuple[int, int] | None:
        """After the last packet, return its bytes and those that it declares, if it has fewer."""
        file, declared = self._target.file, self._target.declared_length
        length = None if isinstance(file, str) or not declared else file.length()
        return (length, declared) if length is not None and length < declared else None

    def has_timed_out(self, started: float) -> bool:
        """Whether a read that began at `started`, by `time.monotonic`, took too long.

        Python's reads have timeouts of their own, so a download that was resumed is not late.
        """
        target = self._target
        if isinstance(error := self._python_error(), TransferError):
            return error.kind == "timeout"
        is_late = has_lasted(started, target.phase.timeout)
        return self._access.is_remote and isinstance(target.file, str) and is_late

    def lateness(self, started: float) -> Exception | None:
        """Return the error for a packet that has been awaited since `started`, if it is overdue."""
        phase, parts = self._target.phase, self._target.parts
        if time.monotonic() - started < phase.timeout + (parts.segment_seconds if parts else 0):
            return None
        return phase.timeout_error(None).for_user(phase.action, self._access.shown)

    def read_failure(self, error: av.FFmpegError | None, started: float) -> Exception | None:
        """Return why the read that began at `started` gave no packet, or None at a good end."""
        # With no length to go by, a server ends by closing, which FFmpeg calls an I/O error.
        if error is not None and error.errno == errno.EIO and self._ends_by_closing:
            error = None
        return self._explain(None if error is None else _without_url(error), started)

    def close(self) -> None:
        with self._target.cleanup:
            self.container.close()

    def _python_error(self) -> Exception | None:
        file, parts = self._target.file, self._target.parts
        error = None if isinstance(file, str) else file.error
        return error or (None if parts is None else parts.error)

    def _open(
        self, codec_options: dict[str, str], format_options: dict[str, str]
    ) -> InputContainer:
        target, given, started = self._target, self._access.options, time.monotonic()
        url = URL.match(target.file) if isinstance(target.file, str) else None
        trust = Trust.of(given)
        options = {**target.options, **given.options}
        if target.uses_http:  # PyAV 19 warns of options that go unused, and shows their values.
            options = {key: options[key] for key in options if key not in HTTP_OPTIONS}
        if target.format == "hls":
            options["http_persistent"] = "0"  # FFmpeg would take our parts for its own connections.
        format_options = {key: format_options[key] for key in format_options.keys() - options}
        # Python times its own requests, and the waits for a playlist. FFmpeg's clock is a backstop.
        more = 2 * LONGEST_SEGMENT if target.uses_http and target.parts is not None else 0
        timeouts = given.open_timeout + more, given.read_timeout + more
        try:
            with trust.ffmpeg_options(url[1] if url else None) as tls_options:
                container = av.open(
                    target.file,
                    "r",
                    format=given.format or target.format,
                    # The demuxer sees these too, and PyAV does not warn if it has no use for one.
                    options=codec_options | format_options,
                    container_options=options | tls_options,
                    buffer_size=getattr(target.file, "buffer_size", SMALL_READ),
                    timeout=timeouts if self._access.is_remote else None,
                    io_open=None if target.parts is None else target.parts.open,
                    **_TAGS,
                )
        except TransferError as caught:
            raise caught.for_user("open", self._access.shown) from caught.__cause__
        except av.FFmpegError as caught:
            error = _without_url(caught)
        else:
            assert isinstance(container, InputContainer)
            return container
        may_be_refusal = url and error.errno == errno.EIO and not self.has_timed_out(started)
        if url and may_be_refusal and (refusal := trust.find_refusal(url.string, timeouts[0])):
            raise refusal.for_user("open", self._access.shown)
        raise self._explain(error, started) or error

    def _explain(self, error: av.FFmpegError | None, started: float) -> Exception | None:
        """FFmpeg reports a timeout as bad data, as an exit or as the end, so the clock decides."""
        if (failure := self.error) is not None:
            return failure
        target, shown = self._target, self._access.shown
        action = target.phase.action
        if self.has_timed_out(started) or isinstance(error, TimeoutError | av.ExitError):
            return target.phase.timeout_error(error).for_user(action, shown)
        if error is None:
            return None
        if target.parts is not None and target.parts.lost is not None:
            return target.parts.lost.for_user(action, shown)
        reason = error.strerror
        if action == "open" and isinstance(error, av.InvalidDataError | EOFError):
            reason = f"it is not a video, or its header is damaged ({reason})"
            if getattr(target.file, "name", None) == "input" and not self._access.options.format:
                reason += "; a format that only a suffix tells, such as raw video, needs format="
        elif isinstance(error, av.ProtocolNotFoundError):
            reason = f"this FFmpeg has no such protocol ({reason}); open it as a binary file, or "
            reason += "give read_videos a filesystem"
        reason = (target.refusal or reason or "") + target.hint
        return TransferError(reason, cause=error).for_user(action, shown)


def _close_with_parts(container: InputContainer) -> None:
    container.close()
    _WITH_OPEN_PARTS.discard(container)


def _without_url(error: av.FFmpegError) -> av.FFmpegError:
    """Return a copy that has neither the password nor the traceback's variables."""
    name = without_password(str(error.filename or ""))
    return type(error)(error.errno or 0, error.strerror or "", name)
