"""One opening of a source by FFmpeg, and the reason when opening or reading it fails."""

import errno
import time
from typing import Any

import av
from av.container import InputContainer

from stages._errors import DecodeError, SourceTimeoutError
from stages.media.io._access import Access
from stages.media.io._bytes import Window
from stages.media.io._passwords import without_password

# PyAV 18 refuses tags that are not UTF-8 unless it is told otherwise. Later ones do not.
_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}


class Input:
    """An open container. Every call blocks, and only one thread may call at a time.

    Args:
        codec_options: For the decoders with which FFmpeg describes the streams.
        format_options: For the demuxer. The user's own options overrule them.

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
    ) -> None:
        self._access = access
        try:
            self._target = target = access.target()
        except OSError as error:
            if isinstance(error, DecodeError) or error.filename is None:
                raise
            raise DecodeError(f"cannot open {access.shown}: {error.strerror}") from error
        self.container = container = self._open(codec_options, format_options or {})
        self.is_local = target.kind == "local"
        self.can_seek = isinstance(target.file, Window)
        self.image_count, self.refusal = target.frames, target.refusal
        is_playlist = container.format.name in ("hls", "dash")
        self._ends_by_closing = target.kind == "web" and not is_playlist and self._is_unsized()
        endless = is_playlist or (container.format.name == "mpjpeg" and self._ends_by_closing)
        self.is_camera = not container.duration and (
            target.kind == "camera"
            or (target.kind == "web" and (endless or bool(access.options.live)))
        )

    @property
    def error(self) -> Exception | None:
        """What a read from Python raised. FFmpeg took that for the end of the input."""
        return getattr(self._target.file, "error", None)

    def has_timed_out(self, started: float) -> bool:
        """Whether a read that began at `started`, by `time.monotonic`, took too long."""
        return self._is_late(started, self._access.options.read_timeout)

    def read_failure(self, error: av.FFmpegError | None, started: float) -> Exception | None:
        """Return why the read that began at `started` gave no packet, or None at a good end."""
        # With no length to go by, a server ends by closing, which FFmpeg calls an I/O error.
        if error is not None and error.errno == errno.EIO and self._ends_by_closing:
            error = None
        cause = None if error is None else _without_url(error)
        return self._explain(cause, "read", started, self._access.options.read_timeout)

    def close(self) -> None:
        self.container.close()

    def _open(
        self, codec_options: dict[str, str], format_options: dict[str, str]
    ) -> InputContainer:
        target, given, started = self._target, self._access.options, time.monotonic()
        timeouts = given.open_timeout, given.read_timeout
        try:
            container = av.open(
                target.file,
                "r",
                format=given.format or target.format,
                options=codec_options,
                container_options={**format_options, **target.options, **given.options},
                timeout=timeouts if self._access.is_remote else None,
                **_TAGS,
            )
        except av.FFmpegError as caught:
            error = _without_url(caught)
        else:
            assert isinstance(container, InputContainer)
            return container
        raise self._explain(error, "open", started, given.open_timeout) or error

    def _is_unsized(self) -> bool:
        size = self.container.size
        return size is None or not 0 < size < 2**62

    def _is_late(self, started: float, timeout: float) -> bool:
        return self._access.is_remote and time.monotonic() - started >= timeout

    def _explain(
        self, error: av.FFmpegError | None, action: str, started: float, timeout: float
    ) -> Exception | None:
        """FFmpeg reports a timeout as bad data, as an exit or as the end, so the clock decides."""
        if self.error is not None:
            return self.error
        cannot = f"cannot {action} {self._access.shown}"
        failure: DecodeError
        if self._is_late(started, timeout) or isinstance(error, TimeoutError):
            failure = SourceTimeoutError(f"{cannot}: timed out ({action}_timeout is {timeout:g} s)")
        elif error is None:
            return None
        else:
            reason = error.strerror
            if action == "open" and isinstance(error, av.InvalidDataError | EOFError):
                reason = f"it is not a video, or its header is damaged ({reason})"
            failure = DecodeError(f"{cannot}: {self._target.refusal or reason}")
        failure.__cause__ = error
        return failure


def _without_url(error: av.FFmpegError) -> av.FFmpegError:
    """Return a copy that has neither the password nor the traceback's variables."""
    name = without_password(str(error.filename or ""))
    return type(error)(error.errno or 0, error.strerror or "", name)
