"""Chooses how an HTTP URL is read: by ranges, as a stream, or from a downloaded copy."""

import io
import re
from contextlib import ExitStack
from typing import TYPE_CHECKING

from stages.media.io._bytes import ReadOnceFile, SeekableFile
from stages.media.io._download import Download
from stages.media.io._options import OpenOptions, is_off
from stages.media.io._playlists import with_absolute_urls
from stages.media.io._ranges import FIRST_REQUEST, HttpFile, RangeReader
from stages.media.io._signatures import HEAD_SIZE, is_playlist, needs_seeking
from stages.media.io._spool import Spool
from stages.media.io._target import Target

if TYPE_CHECKING:
    from stages.media.io._http import HttpSession, Response

_MJPEG = "multipart/x-mixed-replace"


class WebFile:
    """The first opening learns what the server can do, and later ones build on that.

    A live source and a playlist may have changed, so each of their openings starts afresh. One
    thread at a time may call `open`.
    """

    def __init__(self, url: str, name: str, options: OpenOptions, session: "HttpSession") -> None:
        self._url, self._name, self._options, self._session = url, name, options, session
        self._ranged: HttpFile | None = None
        self._spool: Spool | None = None
        self._download = ExitStack()

    @property
    def is_spooled(self) -> bool:
        return self._spool is not None

    def open(self, target: Target) -> SeekableFile | ReadOnceFile:
        if self._ranged is not None:
            return RangeReader(self._ranged, target.phase).window(target.cleanup)
        if self._spool is not None and self._spool.stream.error is None:
            return self._spool.window(target.phase.stopping)
        self.close()
        given = self._options.options
        start, stop = int(given.get("offset", 0)), int(given.get("end_offset", 0)) or None
        if start or stop or is_off(given.get("seekable", "auto")):
            response = self._session.get(self._url, target.phase, start, stop)
            return self._in_order(target, response, start, stop)
        # A whole read then takes one request, which is all that a single-use URL allows.
        first_stop = None if self._options.reads_all else FIRST_REQUEST
        response = self._session.get(self._url, target.phase, 0, first_stop, ranged=True)
        if response.is_partial and (file := self._by_ranges(target, response)) is not None:
            return file
        # A body that does not say which bytes it holds may be only those that were asked for.
        may_be_a_range = first_stop is not None and response.size in (None, first_stop)
        if response.is_partial or (may_be_a_range and response.content_type != _MJPEG):
            response.close()
            response = self._session.get(self._url, target.phase)
        return self._in_order(target, response)

    def close(self) -> None:
        self._spool = None
        self._download.close()

    def _by_ranges(self, target: Target, first: "Response") -> SeekableFile | ReadOnceFile | None:
        """Return None where the file has to come in one response after all."""
        if first.size is None or first.is_compressed:
            return None
        file = HttpFile(self._session, self._url, first)
        window = RangeReader(file, target.phase, file.reply(first)).window(target.cleanup)
        if not is_playlist(window.peek):
            self._ranged = None if self._options.live else file
            return window
        if first.stop != file.size:
            return None
        playlist = ReadOnceFile(io.BytesIO(window.peek(file.size)).read)
        playlist.error = window.error
        return with_absolute_urls(playlist, self._url, first.url)

    def _in_order(
        self, target: Target, response: "Response", start: int = 0, stop: int | None = None
    ) -> SeekableFile | ReadOnceFile:
        options, is_unsized = self._options, response.size is None
        download = Download(self._session, self._url, response, target.phase, start, stop)
        target.cleanup.callback(download.close)
        stream = with_absolute_urls(ReadOnceFile(download.read), self._url, response.url)
        if response.content_type == _MJPEG:
            target.format = "mpjpeg"
        is_multipart = target.format == "mpjpeg" or re.match(rb"\s*--", stream.peek(HEAD_SIZE))
        target.is_endless = is_unsized and bool(is_multipart)
        download.is_live = target.is_endless or (is_unsized and bool(options.live))
        if target.is_endless or is_playlist(stream.peek):
            return stream
        rereads = options.rereads and not options.live
        if not (rereads or needs_seeking(stream.peek, self._name, options.format)):
            return stream
        spool = Spool(stream, options.spool_bytes, response.size)
        target.cleanup.callback(spool.close)
        if not options.live:
            self._spool, self._download = spool, target.cleanup.pop_all()
        return spool.window(target.phase.stopping)
