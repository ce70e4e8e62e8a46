"""The packets of one video stream. Every call blocks, and only one thread may call at a time."""

import io
import math
import time
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import av
from av.stream import Discard, Disposition

from stages._errors import DecodeError, TruncatedError
from stages.decode._entry_points import EntryPoints
from stages.decode._settings import MAX_PIXELS, Settings
from stages.decode._timeline import Timeline
from stages.media.io._access import Access
from stages.media.io._input import Input

if TYPE_CHECKING:
    Packet = av.Packet[Any]
else:
    Packet = av.Packet  # which is generic only in the stubs

# FFmpeg takes files named *.txt, *.nfo, *.bin and so on for text art, and draws them.
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")
_CLOCK_MAY_JUMP = 0x200  # AVFMT_TS_DISCONT
_INTERLACED = (2, 3, 4, 5)  # of AVFieldOrder
# FFmpeg compares its limit with the size after rounding the width up for alignment.
_SIZE_LIMIT = {"max_pixels": str(MAX_PIXELS + 64 * 8192)}
_NO_DEBLOCKING = {"skip_loop_filter": "all"}


class Demuxer:
    """Attributes:
    failure: What ended the packets, if it was not the end of the input.
    position: How many packets lie before the next, as far as is known.
    reorders: Whether frames may be shown in another order than they are stored.
    """

    def __init__(self, access: Access, settings: Settings) -> None:
        self.shown = access.shown
        self.failure: Exception | None = None
        self.ended = False
        self.position = 0
        self._settings = settings
        self._reached = -math.inf  # where the latest packet of any stream ends, in seconds
        self._packets: Iterator[Any] | None = None
        # These options are for the frames that FFmpeg decodes in order to describe the streams.
        self._input = Input(access, codec_options=_SIZE_LIMIT | _NO_DEBLOCKING)
        self.is_remote = access.is_remote
        self.is_local = self._input.is_local
        self.container = self._input.container
        try:
            self._describe()
        except BaseException:
            self.close()
            raise

    def read(self) -> Packet | None:
        """Return the next packet, with its best timestamp as `pts`, or None at the end."""
        if self.ended:
            return None
        if self._packets is None:
            self._packets = self.container.demux(*self._watched)
        started = time.monotonic() if self.is_remote else 0.0
        error = None
        try:
            for packet in self._packets:
                if self._declared_end and (stamp := packet.pts) is not None:
                    tick = self._ticks[packet.stream_index]
                    self._reached = max(self._reached, (stamp + (packet.duration or 0)) * tick)
                if packet.stream_index != self._index:
                    continue
                if not packet.size:  # a repeated frame, or PyAV's sign of the end
                    self.position += packet.dts is not None
                    continue
                if self.is_remote and self._input.has_timed_out(started):
                    break  # it is what FFmpeg had of a frame when it gave up
                if self._by_dts:
                    packet.pts = packet.dts
                self.position += 1
                found: Packet = packet
                return found
        except av.FFmpegError as caught:
            error = caught.with_traceback(None)
        self.ended = True
        self.failure = self._input.read_failure(error, started)
        return None

    def seek(self, stamp: int) -> bool:
        """Go to a keyframe at about `stamp`, or before it."""
        self._packets = None
        try:
            self.container.seek(stamp, stream=self.stream)
        except av.FFmpegError:
            return False
        self.ended, self.failure = False, None
        return True

    def timeline(self, start: float = 0.0) -> Timeline:
        may_jump = self.is_camera or bool(self.container.format.flags & _CLOCK_MAY_JUMP)
        return Timeline(self.time_base, self.period, may_jump=may_jump, start=start)

    def new_decoder(self, threads: int) -> av.VideoCodecContext:
        """Make a decoder that no seek disturbs, and that does not keep the container alive."""
        # Only a template copies all that the container knows, such as the display matrix.
        with av.open(io.BytesIO(), "w", format="null") as holder:
            decoder = holder.add_stream_from_template(self.stream, opaque=True).codec_context
        decoder.codec_tag = self.stream.codec_context.codec_tag
        decoder.options = {**_SIZE_LIMIT, **({} if self._settings.deblock else _NO_DEBLOCKING)}
        decoder.thread_count, decoder.thread_type = threads, "AUTO"
        return decoder

    def shortfall(self) -> TruncatedError | None:
        """After the last packet: say so if it came well before the end that was declared."""
        if self.format == "mov":
            entries = self.stream.index_entries
            missing = sum(e.size > 0 and not e.is_discard for e in entries[self.position :])
            reached = f"after {self.position} of the {self.position + missing} frames"
        elif self._input.image_count is not None:
            missing = self._input.image_count - self.position
            count = self._input.image_count
            reached = f"at a gap in its numbers, after {self.position} of the {count} files"
        else:
            end = self._declared_end
            slack = max(0.25, 4 * float(self.period), min(0.1 * end, 10))
            missing = bool(end) and self._reached < end - slack
            reached = f"at {max(self._reached, 0):.2f} of the {end:.2f} s"
        if missing <= 0:
            return None
        return TruncatedError(f"{self.shown} is cut short: it ends {reached} that it declares")

    def close(self) -> None:
        self._packets = None
        self._input.close()

    def _describe(self) -> None:
        container = self.container
        self.format = container.format.name.split(",")[0]
        self.stream = stream = self._choose_stream()
        codec = stream.codec_context
        if codec is None:
            raise DecodeError(f"cannot decode {self.shown}: FFmpeg has no decoder for its codec")
        self.pixels = codec.width * codec.height
        if self.pixels > MAX_PIXELS:
            raise DecodeError(
                f"cannot decode {self.shown}: its frames are {codec.width}x{codec.height}, "
                f"and the limit is {MAX_PIXELS:,} pixels"
            )
        self.reorders = bool(codec.has_b_frames)
        self.entry_points = EntryPoints(
            codec.codec.canonical_name, codec.extradata or b"", codec.field_order in _INTERLACED
        )
        rate = _ratio(stream.guessed_rate or stream.average_rate)
        self.period = 1 / rate if 0 < rate <= 1000 else Fraction(1, 25)
        self.time_base = _ratio(stream.time_base) or self.period
        # What the container says overrules what each frame says.
        aspect = _ratio(stream.sample_aspect_ratio)
        self.pixel_aspect = None if aspect == _ratio(codec.sample_aspect_ratio) else float(aspect)
        self.duration = (container.duration or 0) / av.time_base
        self.is_camera = self._input.is_camera
        self.can_seek = self._input.can_seek
        self._index = stream.index
        self._by_dts = self.format == "avi"  # which stores no display times
        self._declared_end = 0.0
        if self.format in ("avi", "ivf"):  # their duration is adjusted to what is there
            self._declared_end = float(stream.frames * self.time_base)
        elif self.format in ("matroska", "flv", "mxf", "asf", "hls", "dash"):
            self._declared_end = self.duration
        # Where only the whole has a duration, sound may be what lasts to its end.
        with_others = self._declared_end and self.format not in ("avi", "hls", "dash")
        self._watched = list(container.streams) if with_others else [stream]
        self._ticks = [float(_ratio(each.time_base)) for each in container.streams]
        for other in container.streams:
            if other not in self._watched:
                other.discard = Discard.all

    def _choose_stream(self) -> av.VideoStream:
        streams = [] if self.format in _TEXT_FORMATS else list(self.container.streams.video)
        if (chosen := self._settings.stream) is not None and streams:
            if chosen < len(streams):
                return streams[chosen]
            reason = f"stream={chosen} is asked for, and it has {len(streams)} video streams"
        elif moving := [s for s in streams if not s.disposition & Disposition.attached_pic]:
            return max(moving, key=_preference)
        elif streams:
            reason = "it has no video stream, only cover art, which stream=0 reads"
        else:
            reason = self._input.refusal or "it has no video stream"
        raise self._input.error or DecodeError(f"cannot decode {self.shown}: {reason}")


def _preference(stream: av.VideoStream) -> int:
    """As the ffmpeg program chooses: the default stream, and else the largest."""
    codec = stream.codec_context
    pixels = 0 if codec is None else codec.width * codec.height
    return pixels + 5_000_000 * bool(stream.disposition & Disposition.default)


def _ratio(value: Any) -> Fraction:
    """Newer PyAV has a type of its own, and older gives None for what is unset."""
    return Fraction(value.numerator, value.denominator) if value else Fraction(0)
