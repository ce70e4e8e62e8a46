"""Frames as a video."""

import contextlib
import os
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, Never, final

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from stages.items._color import ColorMatrix
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch, frames_of
from stages.items._rgb import from_rgb
from stages.sinks._partial_file import PartialFile, checked_path
from streamkit import ArgumentError, InputError, Sink, StageContext

_CLOCK = 90_000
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
_TAGS: dict[ColorMatrix, int] = {
    "bt709": 1,
    "fcc": 4,
    "bt601": 6,
    "smpte240m": 7,
    "ycgco": 8,
    "bt2020": 9,
}


@final
class VideoSink(Sink[Frame | FrameBatch]):
    """Encodes one source's frames, with their times, colour tags and pixel aspect.

    Time starts at the first frame, which also sets the size and the tags: later frames are
    converted to them. An odd size is made even by repeating the last line.

    Args:
        path: An .mp4, .mkv or .webm file.
        codec: FFmpeg's name for the encoder. By default H.264, or VP9 in WebM.
        options: The encoder's own options, such as {"crf": 18}.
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
        with contextlib.suppress(ValueError):
            if av.Codec(self._codec, "w").type == "video":
                self._options = {str(key): str(value) for key, value in (options or {}).items()}
                self._overwrite = overwrite
                return
        raise ArgumentError(f"VideoSink: codec must be a video encoder of FFmpeg's, not {codec!r}")

    async def work(self, context: StageContext[Frame | FrameBatch, Never]) -> None:
        file = PartialFile(self._path.absolute(), overwrite=self._overwrite)
        writer = _Writer(self, file, context.device.threads, context.keep_alive)
        context.queue.defer(file.close)
        context.queue.defer(writer.give_up)
        await context.queue.run(file.open)
        await context.map(writer.append)
        await context.queue.run(writer.finish)


class _Output:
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


class _Writer:
    _first: Frame

    def __init__(
        self, sink: VideoSink, file: PartialFile, threads: int, keep_alive: Callable[[float], None]
    ) -> None:
        self._keep_alive = keep_alive
        self._sink = sink
        self._file = file
        self._threads = threads
        self._output = _Output(file)
        self._reformatter = VideoReformatter()
        self._container: Any = None
        self._stream: Any = None
        self._stamp, self._gap = -1, _CLOCK // 25

    def append(self, item: Frame | FrameBatch) -> Any:
        for frame in frames_of("VideoSink", item):
            self._keep_alive(_ENCODER_SECONDS)
            if self._container is None:
                self._start(frame)
            if frame.info.source != self._first.info.source:
                raise InputError(
                    f"VideoSink takes one source, but got {frame.info.source!r} after "
                    f"{self._first.info.source!r}; Route gives each a sink of its own"
                )
            # Matroska counts in milliseconds, and no two frames may share one.
            earliest = self._stamp + _CLOCK // 1000 if self._stamp >= 0 else 0
            stamp = max(earliest, round((frame.info.time - self._first.info.time) * _CLOCK))
            self._gap = stamp - self._stamp if self._stamp >= 0 else self._gap
            picture = self._picture(frame)
            picture.pts = self._stamp = stamp
            self._encode(picture)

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
        sink, info = self._sink, frame.info
        muxing = sink._muxing | {"flush_packets": "1"}
        container = av.open(self._output, "w", format=sink._format, container_options=muxing)
        try:
            stream: Any = container.add_stream(sink._codec, options=dict(sink._options))
            encoder = stream.codec_context
            width = frame.width
            aspect = (
                info.pixel_aspect if (info.geometry.scale_x, info.geometry.scale_y) == (1, 1) else 1
            )
            # PyAV cannot tell Matroska the aspect, so there only the codec could carry it.
            if sink._format != "mp4" and encoder.codec.canonical_name not in ("h264", "hevc"):
                width, aspect = max(1, round(width * aspect)), 1
            encoder.width, encoder.height = (n + n % 2 for n in (width, frame.height))
            encoder.sample_aspect_ratio = Fraction(aspect).limit_denominator(9999)
            encoder.pix_fmt, encoder.thread_count, encoder.thread_type = (
                "yuv420p",
                self._threads,
                "AUTO",
            )
            encoder.time_base = stream.time_base = Fraction(1, _CLOCK)
            encoder.colorspace = _TAGS[frame.color_matrix]
            encoder.color_range = 2 if frame.color_range == "full" else 1
            encoder.color_trc = ColorTrc[(info.color_transfer or "unspecified").upper()]
            encoder.color_primaries = ColorPrimaries[
                (info.color_primaries or "unspecified").upper()
            ]
            container.start_encoding()
        except (av.FFmpegError, ValueError) as error:
            container.close()
            raise InputError(
                f"VideoSink cannot start {sink._codec} in {sink._format}: {error}"
            ) from error
        self._container, self._stream, self._first = container, stream, frame

    def _picture(self, frame: Frame) -> av.VideoFrame:
        first, encoder = self._first, self._stream.codec_context
        y, uv = frame.y, frame.uv
        if (frame.color_matrix, frame.color_range) != (first.color_matrix, first.color_range):
            y, uv = from_rgb(frame.to_rgb(), first.color_matrix, first.color_range)
        y = np.pad(y, [(0, side % 2) for side in y.shape], "edge")
        flat = np.concatenate([y.ravel(), uv[:, 0::2].ravel(), uv[:, 1::2].ravel()])
        picture = av.VideoFrame.from_ndarray(flat.reshape(-1, y.shape[1]), format="yuv420p")
        if (picture.width, picture.height) != (encoder.width, encoder.height):
            picture = self._reformatter.reformat(picture, encoder.width, encoder.height, threads=1)
        picture.time_base = Fraction(1, _CLOCK)
        return picture

    def _encode(self, picture: av.VideoFrame | None) -> None:
        """Encode and write a picture, or with None all the pictures that the encoder holds."""
        self._keep_alive(_ENCODER_SECONDS)
        for packet in self._stream.codec_context.encode_lazy(picture):
            packet.stream = self._stream
            packet.duration = self._gap  # Only the last packet's duration is stored.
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
