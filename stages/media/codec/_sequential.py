"""Decodes packet after packet, and places each frame as it comes out.

This serves cameras, and any stream whose packets do not tell which frames they will give.
"""

import math
from collections.abc import Callable, Generator, Iterator

import av

from stages.media.codec._codec import Codec
from stages.media.codec._damage import Damage
from stages.media.codec._frames import RunMaker
from stages.media.codec._planned import Decoded
from stages.media.demux._demuxer import is_hidden
from stages.media.demux._gop import NOT_OURS, SequentialTail
from stages.media.demux._inspector import CodedFrame
from stages.media.demux._streams import StreamFacts

Chooser = Callable[[int | None, float, bool], bool]
"""Is given each frame's index, time and keyframe flag, and says whether to make the frame."""

_Step = av.VideoFrame | Damage | None
_NO_PICTURE: tuple[_Step, ...] = (None,)
# A packet that has given no frame this many packets later never will.
_LONGEST_DELAY = 128


class SequentialDecoding:
    """One pass over a tail, with a codec that has just been restarted.

    Args:
        packets: The tail's packets. None among them means that the next has not arrived yet.
        threaded: The codec has frame threads.
        stops_at_damage: End at the first packet that fails, after the frames that come before it.

    Attributes:
        is_broken: The latest frame is damaged, so it will not be made even if it is wanted.
        may_be_patched: The latest frame may refer to one that was damaged.
    """

    def __init__(
        self,
        tail: SequentialTail,
        packets: Iterator[CodedFrame | None],
        facts: StreamFacts,
        codec: Codec,
        maker: RunMaker,
        *,
        is_camera: bool,
        threaded: bool,
        stops_at_damage: bool,
    ) -> None:
        self.is_broken = self.may_be_patched = False
        self._tail = tail
        self._timeline = tail.timeline
        self._packets = packets
        self._facts = facts
        self._codec = codec
        self._maker = maker
        self._is_camera = is_camera
        self._threaded = threaded
        self._stops_at_damage = stops_at_damage
        self._in_flight = InFlight()
        self._peeked: CodedFrame | None = None
        self._is_joining = False  # It began in the middle of a GOP, and has shown nothing yet.
        self._failure: av.FFmpegError | None = None
        self._near_a_cut = False
        # These go by the packets' labels.
        self._first_damaged: int | None = None  # since the latest keyframe
        self._last_damaged, self._counted_to = -1, 0

    def frames(self, wants: Chooser) -> Iterator[Decoded]:
        """Give the frames that are wanted, each as a run of one."""
        return self._placed(self._pictures(), wants)

    def keyframes(self, wants: Chooser, on_skipped: Callable[[], None]) -> Iterator[Decoded]:
        """Decode no other packets. The frames are then not all seen, so they have no index."""
        self._timeline.index = None
        return self._placed(self._key_pictures(on_skipped), wants)

    def _placed(self, steps: Iterator[_Step], wants: Chooser) -> Iterator[Decoded]:
        in_flight, timeline = self._in_flight, self._timeline
        for picture in steps:
            if picture is None or isinstance(picture, Damage):
                yield picture
                continue
            if picture.key_frame:
                self._maker.note_keyframe(picture)
            if (label := picture.pts or 0) < 0:
                yield None
                continue
            delay = self._codec.context.reorder_depth
            if self._failure is not None and not in_flight.is_next(picture, delay):
                break
            if picture.key_frame or self._is_joining:
                yield self._lost_before(label)
                self._is_joining = False
                if self._first_damaged is not None and self._first_damaged < label:
                    self._first_damaged = label if self._last_damaged > label else None
            if self._near_a_cut and not in_flight.pts_reorder:
                timeline.lost_count = True
            index, time = timeline.place(
                in_flight.take(picture, delay), near_a_cut=self._near_a_cut
            )
            self.may_be_patched = self._first_damaged is not None and label >= self._first_damaged
            self.is_broken = picture.is_corrupt and not (yield from self._is_cut_off())
            is_wanted = wants(index, time, picture.key_frame)
            if self.is_broken:
                if not self.may_be_patched:
                    self._first_damaged = label
                yield Damage("broken", time, frames=1)
            elif is_wanted:
                self.may_be_patched |= picture.is_corrupt
                self._maker.add(picture, index, time)
                self._maker.finish()  # The next packet may be long in coming.
                yield self._maker.runs.popleft()
            else:
                yield None
        if self._failure is not None:
            yield Damage("broken", timeline.time, self._failure, 1)
        if self._threaded and not self._is_joining and in_flight.has_later():
            # PyAV hides an error that comes while it flushes, and the frames after it.
            self._last_damaged = in_flight.next_label
            yield Damage("cut")
        yield self._lost_before(in_flight.next_label)

    def _lost_before(self, label: int) -> Damage | None:
        """The packets before `label` will give no frame. Without damage, they had none to give."""
        lost = self._in_flight.forget_before(label)
        had_cause = self._is_joining or self._last_damaged >= self._counted_to
        self._counted_to = label
        return Damage("lost", frames=lost) if lost and had_cause else None

    def _pictures(self) -> Iterator[_Step]:
        codec, in_flight, is_first = self._codec, self._in_flight, not self._tail.borrowed
        for n, borrowed in enumerate(self._tail.borrowed):
            label = NOT_OURS if n else in_flight.add(borrowed)
            yield from codec.decode(borrowed.packet, label) or _NO_PICTURE
        while (frame := (yield from self._read())) is not None:
            packet, label = frame.packet, in_flight.add(frame)
            if is_first:
                self._is_joining, is_first = self._is_camera or not packet.is_keyframe, False
            if self._threaded and packet.is_corrupt and (yield from self._is_cut_off()):
                # Skip the truncated last packet: with frame threads, its error would also drop
                # the frames that are still buffered.
                self._last_damaged = in_flight.next_label
                break
            pictures = codec.decode(packet, label)
            # FFmpeg takes an H.264 packet with no slice for an error.
            if pictures is None and not (frame.hidden and self._facts.codec == "h264"):
                self._last_damaged = in_flight.next_label
                if self._is_joining or (yield from self._is_cut_off()):
                    yield Damage("lost", error=codec.error)
                elif self._stops_at_damage:  # What the decoder holds may come before the damage.
                    self._failure = codec.error
                    break
                else:
                    if self._first_damaged is None:
                        self._first_damaged = in_flight.next_label - 1
                    yield Damage("broken", self._timeline.time, codec.error)
            yield from pictures or _NO_PICTURE
        if (pictures := codec.flush()) is None:
            yield Damage("lost", error=codec.error)
            return
        # Frames that were cut off the file would have been shown among the last of these.
        is_recording = self._failure is None and not self._is_camera
        doubtful = codec.context.reorder_depth if is_recording else 0
        if doubtful and not self._tail.is_cut(in_flight.pts_reorder):
            doubtful = 0
        for n, picture in enumerate(pictures):
            self._near_a_cut = n >= len(pictures) - doubtful
            yield picture

    def _key_pictures(self, on_skipped: Callable[[], None]) -> Iterator[_Step]:
        codec, timeline, latest = self._codec, self._timeline, -math.inf
        while (frame := (yield from self._read())) is not None:
            packet, pts = frame.packet, frame.pts
            if packet.is_keyframe:
                pictures = codec.decode(packet, self._in_flight.add(frame)) or []
                pictures += codec.flush() or []
                codec.context.flush_buffers()
                if not pictures:
                    yield Damage("broken", timeline.time, codec.error, 1)
                yield from pictures
            else:
                on_skipped()
                if timeline.time is not None and (pts is None or pts > latest):
                    timeline.place(pts)  # A long GOP would otherwise look like a jump of the clock.
            if pts is not None and (packet.is_keyframe or pts > latest):
                latest = pts
            yield None

    def _read(self) -> Generator[None, None, CodedFrame | None]:
        """Return the next packet, or None at the end. Until it has arrived, yield None."""
        frame, self._peeked = self._peeked, None
        if frame is None:
            for frame in self._packets:
                if frame is not None:
                    break
                yield None
            else:
                return None
        return frame

    def _is_cut_off(self) -> Generator[Damage | None, None, bool]:
        """Tell whether the damage just found is at the end of a stored video. If so, yield that."""
        if self._is_camera or self._failure is not None:
            return False
        self._peeked = yield from self._read()
        if self._peeked is None:
            yield Damage("cut")
        return self._peeked is None


class InFlight:
    """The packets whose pictures have not come out yet. Each is known by a rising label.

    Attributes:
        pts_reorder: Timestamps have stepped back, so they give the display order.
    """

    def __init__(self) -> None:
        self.next_label = 0
        self.pts_reorder = False
        self._waiting: dict[int, int | None] = {}
        self._overdue = 0
        self._previous_pts: int | None = None
        self._highest_taken = 0

    def add(self, frame: CodedFrame) -> int:
        """Return the label to decode `frame` with."""
        label = self.next_label
        self.next_label += 1
        if not frame.hidden:
            self._waiting[label] = frame.pts
        if label - _LONGEST_DELAY in self._waiting:
            self._give_up_before(label - _LONGEST_DELAY + 1)
        if frame.pts is not None:
            self.pts_reorder |= self._previous_pts is not None and frame.pts < self._previous_pts
            self._previous_pts = frame.pts
        return NOT_OURS if is_hidden(frame.packet) else label

    def take(self, picture: av.VideoFrame, delay: int) -> int | None:
        """Return the timestamp of a picture from a decoder that holds `delay` pictures back."""
        if (label := picture.pts) is None:
            return None
        self._highest_taken = max(self._highest_taken, label)
        if self.pts_reorder or not delay:
            return self._waiting.pop(label, None)
        # Timestamps that never step back may be in the order of storage, as AVI's are. Then the
        # n-th frame that is shown has the n-th of them.
        self._give_up_before(label - delay)
        return self._waiting.pop(next(iter(self._waiting), label), None)

    def is_next(self, picture: av.VideoFrame, delay: int) -> bool:
        """Whether no frame that is shown before `picture` is missing, as far as one can tell."""
        label = picture.pts or 0
        if (pts := self._waiting.get(label)) is None or not self.pts_reorder:
            return not any(other < label - delay for other in self._waiting)
        return not any(other is not None and other < pts for other in self._waiting.values())

    def forget_before(self, label: int) -> int:
        """Return how many packets before `label` have given no frame, since the last call."""
        self._give_up_before(label)
        overdue, self._overdue = self._overdue, 0
        return overdue

    def has_later(self) -> bool:
        """Whether a packet that was stored after all the pictures so far has given none."""
        return any(label > self._highest_taken for label in self._waiting)

    def _give_up_before(self, label: int) -> None:
        while (oldest := next(iter(self._waiting), label)) < label:
            del self._waiting[oldest]
            self._overdue += 1
