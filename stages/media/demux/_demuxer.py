"""The packets of one video stream, as they are stored."""

import contextlib
import errno
import math
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import av
from av.stream import Discard

from stages._errors import DecodeError, TruncatedError
from stages.media.demux._adts import mend_times
from stages.media.demux._joining import Joining
from stages.media.demux._pid_change import PidChanges
from stages.media.demux._quirks import Quirks, quirks_of
from stages.media.demux._refusals import (
    OVER_THE_LIMIT,
    SIZE_LIMIT,
    refusal_of_image,
    refusal_of_size,
)
from stages.media.demux._streams import (
    StreamFacts,
    choose_sound,
    choose_stream,
    declared_frames,
    facts_of,
    ratio,
    unlisted_frames,
)
from stages.media.io._access import Access
from stages.media.io._input import Input
from stages.media.io._raw_bytes import RawBytes

if TYPE_CHECKING:
    Packet = av.Packet[Any]
else:
    Packet = av.Packet  # It is generic only in the stubs.

# FFmpeg decodes some pictures in order to describe a stream, and nobody looks at those.
_DESCRIBING = SIZE_LIMIT | {"skip_loop_filter": "all"}
# With this, a broadcast's video stays one stream when it moves to another PID.
FORMAT_OPTIONS = {"merge_pmt_versions": "1"}
# A camera that marks no packet as a keyframe is decoded from anywhere after this many.
_MOST_BEFORE_KEYFRAME = 1024
# FFmpeg finds the keyframes of these itself. A capture device may flag none of its pictures.
_FLAGS_KEYFRAMES = ("h264", "hevc", "mpeg2video", "mpeg4", "vp8", "vp9", "av1")


class Interrupted(Exception):
    """The caller asked for a stop while packets were being read."""


def hide(packet: Packet) -> None:
    """Have the packet decoded, but its frame not shown. PyAV cannot set FFmpeg's own flag."""
    packet.opaque = True


def is_hidden(packet: Packet) -> bool:
    return packet.is_discard or packet.opaque is True


def open_input(access: Access, *, header_only: bool = False) -> Input:
    """Open a container. With `header_only` nothing is decoded, so some facts may be missing."""
    try:
        if header_only:
            skipping = _DESCRIBING | {"skip_frame": "all"}
            return Input(access, skipping, FORMAT_OPTIONS | {"probesize": "32"})
        return Input(access, _DESCRIBING, FORMAT_OPTIONS, spares_pictures=True)
    except DecodeError as error:
        # FFmpeg's Y4M reader adds a length to the error code for a huge size, and so gives EBUSY.
        if getattr(error.__cause__, "errno", None) == errno.EBUSY and not access.is_remote:
            raise DecodeError(
                f"cannot decode {access.shown}: its frames are {OVER_THE_LIMIT}"
            ) from None
        raise


def packets_of(packets: Iterator[Packet]) -> Iterator[Packet]:
    """Pass on what PyAV's `demux` gives."""
    try:
        yield from packets
    except IndexError:
        return  # PyAV 18 ends like this if a stream has appeared since the opening.


class PacketSource(ABC):
    """Gives a scanner the packets of one video stream. Only one thread may call at a time.

    Attributes:
        position: The number of packets that are stored before the next, as far as is known.
        ended: There are no more packets.
        failure: What ended them, if that was not the end of the input.
        sender_clock: A packet's pts, and the Unix time on the sender's clock that goes with it.
        is_paced: Its packets come one by one, so a scan ahead would hold their frames back.
    """

    facts: StreamFacts
    quirks: Quirks

    def __init__(self, shown: str, *, is_camera: bool, is_local: bool, can_seek: bool) -> None:
        self.shown = shown
        self.is_camera, self.is_local, self.can_seek = is_camera, is_local, can_seek
        self.position = 0
        self.ended = self.is_paced = self.is_remote = False
        self.failure: Exception | None = None
        self.sender_clock: tuple[int, float] | None = None
        self._joining: Joining | None = None

    @abstractmethod
    def read(self) -> Packet | None:
        """Block, and return the next packet, or None at the end."""

    @abstractmethod
    def shortfall(self) -> TruncatedError | None:
        """After the last packet, return an error if it came well before the declared end."""

    @property
    @abstractmethod
    def reorder_depth(self) -> int: ...

    @property
    def reaches_the_end(self) -> bool:
        """Whether its last packet is the source's, so that this reader must judge how that ends."""
        return True

    @property
    def has_holes(self) -> bool:
        """Whether packets of a stored video are known to be missing, before or among those read."""
        return False

    def frames_in_holes(self) -> int:
        """After the last packet, return how many frames those were."""
        return 0

    def check_end(self) -> TruncatedError | None:
        """After the last packet, raise a failure to read, or return how the packets fell short."""
        return None

    def close(self) -> None:
        self._joining = None

    def _hide_if_leading(self, packet: Packet) -> None:
        joining = self._joining
        if joining is not None and not joining.is_over and joining.is_leading(packet):
            hide(packet)
            joining.on_hidden(1)


class Demuxer(PacketSource):
    """Reads one video stream from its container. Every call blocks.

    Args:
        stream: The number of the video stream, or None for the main one.
        stopping: Is asked before each packet. If it says yes, `read` raises `Interrupted`.

    Attributes:
        sound: The main sound, if the source was opened for that and has any.
        tap: Is shown each packet of the video and the sound as it is read.
    """

    def __init__(
        self,
        access: Access,
        stream: int | None,
        stopping: Callable[[], bool] = lambda: False,
        *,
        header_only: bool = False,
    ) -> None:
        source = self.input = open_input(access, header_only=header_only)
        super().__init__(
            access.shown,
            is_camera=source.is_camera,
            is_local=source.is_local,
            can_seek=source.can_seek,
        )
        self.stopping = stopping
        self.tap: Callable[[Packet], None] | None = None
        self._keyframe: Packet | None = None
        self._awaited_since = 0.0
        self.raw = RawBytes(access if self.can_seek else None)
        self.is_remote = access.is_remote
        is_live = self.is_camera and access.options.live is not False
        self._raises = access.options.raises_at_damage(is_camera=self.is_camera)
        self._is_awaited = is_live and self.is_remote  # Nothing but the camera delays a read.
        self._packets: Iterator[Packet] | None = None
        self._reached = -math.inf  # where the latest packet of any stream ends, in seconds
        self._others_seen: set[int] = set()
        self._successor: Packet | None = None  # the start of a stream, if it is after all of ours
        try:
            self.sound = choose_sound(self.input.container) if access.options.sound else None
            self._select(stream)
        except BaseException:
            self.close()
            raise

    @property
    def reorder_depth(self) -> int:
        return self.stream.codec_context.reorder_depth

    @property
    def has_holes(self) -> bool:
        if self.pid_changes is not None:
            return bool(self.pid_changes.missing) and not self.is_camera
        return self.quirks.is_playlist and self.input.has_lost_a_part

    def frames_in_holes(self) -> int:
        if self.pid_changes is not None:
            return self.pid_changes.lost + self.pid_changes.missing
        declared = round(self.facts.duration / self.facts.period)
        return max(0, declared - self.position) if self.ended and self.has_holes else 0

    def read(self, *, or_sound: bool = False) -> Packet | None:
        """Return the next packet of the video, or None at the end."""
        if self.stopping():
            raise Interrupted
        if (keyframe := self._keyframe) is not None:
            self._keyframe = None
            return self._give(keyframe)
        if self.ended:
            return None
        if self._packets is None:
            self._packets = packets_of(self.input.container.demux(*self._watched))
            if self.pid_changes is not None:
                self._packets = self.pid_changes.in_order(self._packets)
        # A camera whose sound goes on must still time out if its video does not.
        started = self._awaited_since or (time.monotonic() if self.is_remote else 0.0)
        self._awaited_since = 0.0
        error = None
        try:
            for packet in self._packets:
                if self._declared_end and (pts := packet.pts) is not None:
                    tick = self._ticks[packet.stream_index]
                    self._reached = max(self._reached, (pts + (packet.duration or 0)) * tick)
                if self.sound is not None and packet.stream_index == self.sound.index:
                    if self.stopping():
                        break
                    if self._is_awaited and (late := self.input.lateness(started)) is not None:
                        self.ended, self.failure = True, late
                        return None
                    if packet.size and self.tap is not None:
                        mend_times(packet)
                        self.tap(packet)
                        if or_sound:
                            self._awaited_since = started if self._is_awaited else 0.0
                            return packet
                elif packet.stream_index != self._index:
                    self._note_other(packet)
                elif not packet.size:  # This is a repeated frame, or PyAV's sign of the end.
                    self.position += packet.dts is not None
                elif self.is_remote and self.input.has_timed_out(started):
                    break  # The packet is what FFmpeg had of a frame when it gave up.
                elif self._raises and self.pid_changes is not None and self.pid_changes.missing:
                    place = f"byte {packet.pos or 0:,}"
                    message = f"cannot read {self.shown}: frames are missing before {place}"
                    self.ended, self.failure = True, DecodeError(message)
                    return None
                else:
                    if not (self.position or self.facts.pixels):
                        self._refuse(refusal_of_image(bytes(packet)))
                    self.position += 1
                    if self._successor is not None and (packet.pos or 0) > (
                        self._successor.pos or 0
                    ):
                        self._successor = None
                    is_plain = not (self.is_remote or self.is_camera or self.tap)
                    return packet if is_plain else self._give(packet)
        except av.FFmpegError as caught:
            error = caught.with_traceback(None)
        if self.stopping():  # A stop also ends the bytes, which must not pass for their end.
            raise Interrupted
        self.ended = True
        self.failure = self.input.read_failure(error, started)
        return None

    def skip_to_keyframe(
        self, on_skipped: Callable[[int], None], on_hidden: Callable[[int], None]
    ) -> None:
        """Pass over what a camera sends before its first keyframe, and hide that one's leading
        frames, which need the GOP before. Each callback is told of a number of frames.
        """
        for _ in range(_MOST_BEFORE_KEYFRAME):
            if (packet := self.read()) is None:
                return
            if packet.is_keyframe or self.facts.codec not in _FLAGS_KEYFRAMES:
                self._keyframe = packet
                if self.stream.codec_context.format is None:
                    self._describe_by(packet)
                self._joining = Joining(self.facts, on_hidden)
                return
            on_skipped(1)

    def listen(self, sound: av.AudioStream, tap: Callable[[Packet], None]) -> None:
        """Before the first read, have `tap` shown the packets of `sound` too."""
        self.sound, self.tap, sound.discard = sound, tap, Discard.default
        if sound not in self._watched:
            self._watched.append(sound)

    def timestamp(self, packet: Packet) -> int | None:
        """Return the packet's pts, or its dts in a container that has only that."""
        return packet.pts if self.quirks.stores_pts else packet.dts

    def seek(self, timestamp: int, *, backward: bool = True) -> bool:
        """Go to a keyframe at or before `timestamp`, or else after it. Return False on failure."""
        return self._seek(timestamp, stream=self.stream, backward=backward)

    def seek_bytes(self, offset: int) -> bool:
        return self._seek(offset, unsupported_byte_offset=True)

    def shortfall(self) -> TruncatedError | None:
        if self._successor is not None:
            number = [stream.index for stream in self._videos].index(self._successor.stream_index)
            return TruncatedError(
                f"{self.shown} is cut short: its video goes on in another stream, "
                f"which stream={number} reads"
            )
        if self.quirks.declares == "samples":
            entries = self.stream.index_entries
            missing = sum(e.size > 0 and not e.is_discard for e in entries[self.position :])
            missing += unlisted_frames(self.stream)
            reached = f"after {self.position} of the {self.position + missing} frames"
        elif (files := self.input.image_count) is not None:
            missing = files - self.position
            reached = f"at a gap in its numbers, after {self.position} of the {files} files"
        elif (sizes := self.input.sizes_if_cut()) is not None:
            missing, reached = True, "after {:,} of the {:,} bytes".format(*sizes)
        else:
            end = self._declared_end
            margin = max(0.25, 4 * float(self.facts.period), min(0.1 * end, 10))
            missing = bool(end) and self._reached < end - margin and not self.has_holes
            reached = f"at {max(self._reached, 0):.2f} of the {end:.2f} s"
        if missing <= 0:
            return None
        return TruncatedError(f"{self.shown} is cut short: it ends {reached} that it declares")

    def raise_read_failure(self) -> None:
        """Raise what ended the packets, unless that was their end or bad data in a stored video."""
        if self.failure is None:
            return
        is_bad_data = isinstance(self.failure.__cause__, av.InvalidDataError | FileNotFoundError)
        if self.is_camera or not is_bad_data:
            try:
                raise self.failure
            finally:
                self.failure = None  # The traceback would otherwise tie it into a cycle.

    def check_end(self) -> TruncatedError | None:
        self.raise_read_failure()
        shortfall = self.shortfall() if self.ended else None
        changes = self.pid_changes if self.ended and self.can_seek else None
        if shortfall is None and changes is not None and changes.has_unread_video():
            return TruncatedError(
                f"{self.shown} is cut short: its video goes on in another program, "
                "which FFmpeg does not follow; read the recordings that were joined one by one"
            )
        if shortfall is None and self.failure is not None:
            return TruncatedError(f"{self.failure}, before its end")
        return shortfall

    def close(self) -> None:
        self._packets = self.tap = self._joining = None
        self.raw.close()
        self.input.close()

    def _select(self, number: int | None) -> None:
        container = self.input.container
        self.quirks = quirks = quirks_of(container.format.name)
        self._videos = [] if quirks.is_text else list(container.streams.video)
        try:
            if not self._videos:
                raise ValueError(self.input.refusal or "it has no video stream")
            self.stream = stream = choose_stream(self._videos, number)
        except ValueError as error:
            self._refuse(str(error))
        if stream.codec_context is None:
            self._refuse("FFmpeg has no decoder for its codec")
        self._refuse(refusal_of_size(stream.codec_context.width, stream.codec_context.height))
        self.facts = facts_of(stream, quirks, is_camera=self.is_camera)
        self._index = stream.index
        self._watched: list[Any] = [stream]
        self._declared_end = 0.0
        if quirks.declares == "frames":  # FFmpeg adjusts the duration of these to what is there.
            self._declared_end = float(declared_frames(stream) * self.facts.time_base)
        elif quirks.declares == "duration":
            self._declared_end = self.facts.duration
            if self._declared_end and not quirks.is_playlist:
                self._watched = list(container.streams)
        elif quirks.video_may_move and number is None and not self.is_camera:
            self._watched = list(self._videos)
        if self.sound is not None and self.sound not in self._watched:
            self._watched.append(self.sound)
        self.pid_changes: PidChanges | None = None
        if quirks.video_may_move:
            period_ticks = float(self.facts.period / self.facts.time_base)
            self.pid_changes = PidChanges(self.raw, stream, period_ticks)
        self._ticks = [float(ratio(each.time_base)) for each in container.streams]
        for other in container.streams:
            if other not in self._watched:
                other.discard = Discard.all

    def _describe_by(self, keyframe: Packet) -> None:
        """FFmpeg describes a camera by its first packets, which may be sound or lack headers."""
        context = self.stream.codec_context
        context.options, context.thread_count = dict(_DESCRIBING), 1
        with contextlib.suppress(av.FFmpegError):  # The decoder proper will report any damage.
            context.decode(keyframe)
            context.flush_buffers()
        facts = facts_of(self.stream, self.quirks, is_camera=True)
        self.facts = replace(facts, pixel_aspect=self.facts.pixel_aspect)

    def _give(self, packet: Packet) -> Packet:
        self._hide_if_leading(packet)
        if self.is_remote and packet.has_sidedata("prft") and packet.pts is not None:
            (microseconds,) = struct.unpack_from("=q", packet.get_sidedata("prft"))
            self.sender_clock = packet.pts, microseconds / 1e6
        if self.tap is not None:
            self.tap(packet)
        return packet

    def _note_other(self, packet: Packet) -> None:
        is_new = packet.size and packet.stream_index not in self._others_seen
        if is_new and self.quirks.video_may_move:
            self._others_seen.add(packet.stream_index)
            self._successor = packet

    def _seek(self, target: int, **how: Any) -> bool:
        self._packets = None
        if self.pid_changes is not None and self._raises:
            self.pid_changes.missing = 0  # A read that goes on as far meets them again.
        try:
            self.input.container.seek(target, **how)
        except av.FFmpegError:
            return False
        self.ended, self.failure = False, None
        return True

    def _refuse(self, reason: str | None) -> None:
        if reason is not None:
            raise self.input.error or DecodeError(f"cannot decode {self.shown}: {reason}") from None
