"""Keeps a live HLS playlist and its latest segments in a folder, for any web server to serve."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import av

from stages._errors import OutputExistsError
from stages.items._packet import Packet, StreamInfo
from stages.sinks._muxer import Muxer
from stages.sinks._stream_output import OutputError

_OPTIONS = {
    "hls_time": "2",
    "hls_list_size": "6",
    # A new stream continues the old playlist, after a discontinuity, so that players carry on.
    "hls_flags": "append_list+omit_endlist+delete_segments+temp_file",
}
_END = "#EXT-X-ENDLIST"


class HlsOutput:
    """A `StreamOutput`. The segments of "door.m3u8" are "door-live-0.ts" and so on."""

    sound_codecs: tuple[str, ...] = ("aac", "mp3", "mp2", "ac3", "eac3")

    def __init__(self, playlist: Path) -> None:
        self.shown = str(playlist)
        self._playlist = playlist
        # The playlist gives these names as URLs.
        self._prefix = re.sub(r"[^\w.-]", lambda m: f"_{ord(m[0]):x}", playlist.stem) + "-live-"
        self._ours = re.compile(re.escape(self._prefix) + r"\d+\.ts(\.tmp)?")
        self._muxer: Muxer | None = None

    def prepare(self) -> None:
        self._playlist.parent.mkdir(parents=True, exist_ok=True)
        if not all(map(self._ours.fullmatch, self._listed())):
            raise OutputExistsError(f"{self.shown!r} exists, and StreamSink did not write it")

    def open(self, streams: tuple[StreamInfo, ...], origin: float) -> None:
        self._close()
        folder = self._playlist.parent
        with self._failing_as_output():
            folder.mkdir(parents=True, exist_ok=True)
            listed = self._listed()
            for file in folder.iterdir():  # FFmpeg deletes only the segments that it knows of.
                if self._ours.fullmatch(file.name) and file.name not in listed:
                    file.unlink()
            names = str(folder / f"{self._prefix}%d.ts")
            options = _OPTIONS | {"hls_segment_filename": names}
            self._muxer = Muxer(self.shown, "hls", options, streams, origin)

    def write(self, packet: Packet) -> None:
        assert self._muxer is not None
        with self._failing_as_output():
            self._muxer.write(packet)

    def finish(self) -> None:
        if self._muxer is not None:
            self._close()
            with contextlib.suppress(OSError), self._playlist.open("a", newline="") as file:
                file.write(f"{_END}\n")

    def interrupt(self) -> None:
        pass

    def _listed(self) -> list[str]:
        if not self._playlist.exists():
            return []
        lines = self._playlist.read_text("utf-8", "replace").splitlines()
        return [line for line in lines if line and not line.startswith("#")]

    def _close(self) -> None:
        muxer, self._muxer = self._muxer, None
        if muxer is not None:
            with contextlib.suppress(av.FFmpegError):
                muxer.close()

    @contextlib.contextmanager
    def _failing_as_output(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            self._close()
            raise OutputError(error.strerror) from error
