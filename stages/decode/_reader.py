"""One video stream, read in order. Every call blocks."""

import os
import re
from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import InputContainer
from av.stream import Disposition

from stages._errors import DecodeError, SourceNotFoundError
from stages.decode._timeline import Timeline

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")

# FFmpeg takes files named *.txt, *.nfo, *.bin and so on for text art, and draws them.
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")


def without_password(location: str) -> str:
    return _PASSWORD.sub(r"\1@", location, count=1) if _URL.match(location) else location


class VideoReader:
    """Holds the container. FFmpeg's threads live as long as anything refers to its stream, so
    no local variable does: a traceback would keep it."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._shown = repr(without_password(location))
        self._container: InputContainer | None = None
        self._stream: av.VideoStream | None = None
        self._packets: Iterator[av.Packet[av.VideoStream]] = iter(())

    def pictures(self) -> Iterator[tuple[av.VideoFrame, Fraction]]:
        """Open the source, and give every picture with its time. The caller must `close`."""
        count = 0
        try:
            timeline, by_dts = self._open()
            # The last packets are empty, and flush the frames that the decoder holds.
            for pictures in map(av.Packet.decode, self._packets):
                while pictures:
                    picture = pictures.pop(0)
                    count += 1
                    yield picture, timeline.place(picture.dts if by_dts else picture.pts)
        except av.FFmpegError as error:
            raise self._explain(error, count) from error
        if not count:
            raise DecodeError(f"cannot decode {self._shown}: its video stream gave no frame")

    def close(self) -> None:
        self._packets, self._stream = iter(()), None
        if self._container is not None:
            self._container.close()
            self._container = None

    def _open(self) -> tuple[Timeline, bool]:
        if os.path.isfile(self._location) and not os.path.getsize(self._location):
            raise DecodeError(f"cannot open {self._shown}: the file is empty")
        # Without the prefix, FFmpeg would read the "a:" of "a:b.mp4" as a protocol.
        is_url = _URL.match(self._location)
        self._container = av.open(self._location if is_url else f"file:{self._location}", "r")
        self._stream = _choose_stream(self._container)
        if self._stream is None:
            raise DecodeError(f"cannot decode {self._shown}: it has no video stream")
        if self._stream.codec_context is None:
            raise DecodeError(f"cannot decode {self._shown}: FFmpeg has no decoder for its codec")
        self._stream.codec_context.thread_type = "AUTO"
        self._packets = self._container.demux(self._stream)
        period = 1 / _ratio(self._stream.guessed_rate or self._stream.average_rate or Fraction(25))
        timeline = Timeline(_ratio(self._stream.time_base or period), period)
        return timeline, self._container.format.name == "avi"  # which stores no display times

    def _explain(self, error: av.FFmpegError, count: int) -> DecodeError:
        if _URL.match(self._location):  # the error holds the URL, password and all
            error.args = (*error.args[:2], self._shown[1:-1])
        elif isinstance(error, FileNotFoundError):
            return SourceNotFoundError(f"cannot open {self._shown}: there is no such file")
        if self._container is not None:
            return DecodeError(
                f"cannot decode {self._shown} after {count} frames: {error.strerror}"
            )
        reason = error.strerror
        if isinstance(error, av.InvalidDataError | EOFError):
            reason = f"it is not a video, or its header is damaged ({reason})"
        return DecodeError(f"cannot open {self._shown}: {reason}")


def _choose_stream(container: InputContainer) -> av.VideoStream | None:
    if container.format.name in _TEXT_FORMATS:
        return None
    moving = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    best = container.streams.best("video")
    return next((s for s in moving if s is best), moving[0] if moving else None)


def _ratio(value: Fraction) -> Fraction:
    return Fraction(value.numerator, value.denominator)  # newer PyAV has a type of its own
