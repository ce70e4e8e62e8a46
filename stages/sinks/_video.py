"""Frames as a video."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, Never, final

import av

from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch, frames_of
from stages.sinks._encoding import CLOCK, FrameClock, Pictures, checked_options
from stages.sinks._partial_file import PartialFile, checked_path
from streamkit import ArgumentError, InputError, Sink, StageContext

_log = logging.getLogger("streamkit")

# The seconds that one step may take before a stopped run takes it for stuck. An encoder only
# computes, but VP9's may work through all the frames that it holds before it gives a packet.
_ENCODER_SECONDS = 300
_DISK_SECONDS = 30
# Each is written in pieces of a second that stand alone. The MP4 becomes a plain one at the end.
_MATROSKA = {"cluster_time_limit": "1000"}
_CONTAINERS = {
    ".mp4": ("mp4", "libx264", {"movflags": "hybrid_fragmented", "frag_duration": "1000000"}),
    ".mkv": ("matroska", "libx264", _MATROSKA),
    ".webm": ("webm", "libvpx-vp9", _MATROSKA),
}


@final
class VideoSink(Sink[Frame | FrameBatch]):
    """Encodes one source's frames, with their times, colour tags and pixel aspect.

    Time starts at the first frame, which also sets the size and the tags: later frames are
    converted to them. An odd size is made even by repeating the last line. If the source's time
    starts again, as when a camera is removed and added again, the video goes on after the pause.

    Args:
        path: An .mp4, .mkv or .webm file.
        codec: FFmpeg's name for the encoder. By default H.264, or VP9 in WebM.
        options: The encoder's own options, such as {"crf": 18}. Unknown ones give a warning.
        overwrite: Replace `path` if it exists. Otherwise the run fails at its start.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        codec: str | None = None,
        options: Mapping[str, object] | None = None,
        overwrite: bool = False,
    ) -> None:
        self._path = checked_path("VideoSink", path)
        if (container := _CONTAINERS.get(self._path.suffix.lower())) is None:
            raise ArgumentError(f"VideoSink: path must end in {', '.join(_CONTAINERS)}: {path!r}")
        self._format, usual, self._muxing = container
        self._codec = codec or usual
        self._options = checked_options("VideoSink", self._codec, options)
        self._overwrite = overwrite

    async def work(self, context: StageContext[Frame | FrameBatch, Never]) -> None:
        file = PartialFile(self._path.absolute(), overwrite=self._overwrite)
        writer = _VideoFileWriter(self, file, context.device.threads, context.keep_alive)
        context.queue.defer(file.close)
        context.queue.defer(writer.give_up)
        await context.queue.run(file.open)
        await context.map(writer.append)
        if context.draining and not writer.has_frames:
            message = f"no frame came before the drain, so {str(self._path)!r} is not written"
            _log.warning("%s: %s", context.name, message)
            context.report("nothing_written", message)
        else:
            await context.queue.run(writer.finish)


class _GuardedFile:
    """The file as FFmpeg wants it. After an error it writes no more, and keeps that for `check`."""

    def __init__(self, file: PartialFile) -> None:
        self._file = file
        self._at = 0
        self._error: OSError | None = None

    def write(self, data: bytes) -> int:
        if self._error is None:
            try:
                self._file.write_at(self._at, data)
            except OSError as error:
                self._error = error
        self._at += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (self._at if whence == os.SEEK_CUR else 0)
        return self._at

    def tell(self) -> int:
        return self._at

    def check(self) -> None:
        if self._error is not None:
            raise self._error


class _VideoFileWriter:
    _source: str
    _pictures: Pictures

    def __init__(
        self, sink: VideoSink, file: PartialFile, threads: int, keep_alive: Callable[[float], None]
    ) -> None:
        self._keep_alive = keep_alive
        self._sink = sink
        self._file = file
        self._threads = threads
        self._output = _GuardedFile(file)
        self._container: Any = None
        self._stream: Any = None
        self._clock = FrameClock()

    @property
    def has_frames(self) -> bool:
        return self._container is not None

    def append(self, item: Frame | FrameBatch) -> Any:
        for frame in frames_of("VideoSink", item):
            self._keep_alive(_ENCODER_SECONDS)
            if self._container is None:
                self._start(frame)
            if frame.info.source != self._source:
                raise InputError(
                    f"VideoSink takes one source, but got {frame.info.source!r} after "
                    f"{self._source!r}; PerSource gives each a sink of its own"
                )
            self._encode(self._pictures.of(frame, self._clock.pts_of(frame)))

    def finish(self) -> None:
        if self._container is None:
            raise InputError("VideoSink was given no frame, and a video cannot be empty")
        self._close()
        self._file.commit()

    def give_up(self) -> None:
        """Leave all the frames so far readable in the partial file."""
        if self._container is not None:
            with contextlib.suppress(OSError, av.FFmpegError):
                self._close()

    def _start(self, frame: Frame) -> None:
        sink = self._sink
        muxing = sink._muxing | {"flush_packets": "1"}
        container = av.open(self._output, "w", format=sink._format, container_options=muxing)
        try:
            stream: Any = container.add_stream(sink._codec, options=dict(sink._options))
            encoder = stream.codec_context
            # PyAV cannot tell Matroska the aspect, so there only the codec could carry it.
            keeps_aspect = sink._format == "mp4" or encoder.codec.canonical_name in ("h264", "hevc")
            self._pictures = Pictures(encoder, frame, keeps_aspect=keeps_aspect)
            encoder.thread_count, encoder.thread_type = self._threads, "AUTO"
            stream.time_base = Fraction(1, CLOCK)
            container.start_encoding()
        except (av.FFmpegError, ValueError) as error:
            container.close()
            raise InputError(
                f"VideoSink cannot start {sink._codec} in {sink._format}: {error}"
            ) from error
        self._container, self._stream, self._source = container, stream, frame.info.source

    def _encode(self, picture: av.VideoFrame | None) -> None:
        """Encode and write a picture, or with None all the pictures that the encoder holds."""
        self._keep_alive(_ENCODER_SECONDS)
        for packet in self._stream.codec_context.encode_lazy(picture):
            packet.stream = self._stream
            packet.duration = self._clock.gap  # Only the last packet's duration is stored.
            self._keep_alive(_DISK_SECONDS)
            self._container.mux(packet)
            self._keep_alive(_ENCODER_SECONDS)
        self._keep_alive(_DISK_SECONDS)
        self._output.check()

    def _close(self) -> None:
        try:
            self._encode(None)
        finally:
            container, self._container, self._stream = self._container, None, None
            container.close()
        self._output.check()
