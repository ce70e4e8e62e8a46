"""Decodes packet after packet, and places each frame as it comes out. This serves cameras, and
whatever cannot be planned."""

import math
from collections.abc import Iterator

import av

from stages.decode._account import Account
from stages.decode._codec import NO_PICTURE, Codec
from stages.decode._demuxer import Demuxer, Packet
from stages.decode._frames import FrameMaker
from stages.decode._planner import Rest
from stages.decode._selector import Selector
from stages.items._frame import Frame

# A packet that has given no frame this many packets later never will.
_LONGEST_DELAY = 128


class SequenceDecoder:
    def __init__(
        self,
        rest: Rest,
        demuxer: Demuxer,
        codec: Codec,
        maker: FrameMaker,
        account: Account,
        selector: Selector,
    ) -> None:
        self._rest = rest
        self._demuxer = demuxer
        self._codec = codec
        self._maker = maker
        self._account = account
        self._selector = selector
        self._stamps = _Stamps(rest.first)
        self._peeked: tuple[Packet, int | None] | None = None
        self._joining = False  # it began in the middle of a GOP, and has shown nothing yet
        self._failure: av.FFmpegError | None = None
        self._damaged_at, self._counted_to = -1, 0  # by the packets' numbers

    def frames(self, *, threaded: bool) -> Iterator[Frame | None]:
        """Give the wanted frames, and None in between, so that the caller can stop anywhere."""
        account, selector, stamps = self._account, self._selector, self._stamps
        only_keys = self._demuxer.is_camera and selector.sampler.sampling.keyframes
        for picture in self._keyframes() if only_keys else self._pictures(threaded):
            if picture is None or (picture.pts is not None and picture.pts < self._rest.first):
                yield None
                continue
            delay = self._codec.context.reorder_depth
            if self._failure is not None and not stamps.is_next(picture, delay):
                break
            if picture.key_frame or self._joining:
                self._count_lost(picture.pts or 0)
                self._joining = False
                self._maker.look_again()
            stamp = stamps.take(picture, delay)
            taken = selector.offer(stamp, picture.key_frame)
            if picture.is_corrupt and not self._is_cut_off():
                account.damage(selector.time, None)
                yield None
            elif taken is None:
                account.count("filtered", 1)
                yield None
            else:
                yield self._maker.make(picture, *taken)
            if selector.sampler.is_done:
                return
        if self._failure is not None:
            account.damage(selector.time, self._failure)
        if threaded and not self._joining and stamps.has_later():
            # PyAV hides an error that comes while it flushes, and the frames after it.
            account.last_is_damaged, self._damaged_at = True, stamps.number
        self._count_lost(stamps.number)

    def _count_lost(self, number: int) -> None:
        """Packets before `number` will give no frame. Without damage, they had none to give."""
        lost = self._stamps.forget_before(number)
        if self._joining or self._damaged_at >= self._counted_to:
            self._account.count("failed", lost)
        self._counted_to = number

    def _pictures(self, threaded: bool) -> Iterator[av.VideoFrame | None]:
        codec, account, is_first = self._codec, self._account, not self._rest.shared
        for packet, stamp in self._rest.shared[:1]:
            self._stamps.add(packet, stamp)
        for packet, _ in self._rest.shared:
            yield from codec.decode(packet) or NO_PICTURE
        while (found := self._read()) is not None:
            packet, stamp = found
            if is_first:
                self._joining, is_first = self._demuxer.is_camera or not packet.is_keyframe, False
            self._stamps.add(packet, stamp, self._demuxer.entry_points.is_hidden(packet))
            if threaded and packet.is_corrupt and self._is_cut_off():
                self._damaged_at = self._stamps.number  # its error would cost good frames too
                break
            if (pictures := codec.decode(packet)) is None:
                account.cause, self._damaged_at = codec.error, self._stamps.number
                if not (self._joining or self._is_cut_off()):
                    if account.raises:  # what the decoder holds may come before the damage
                        self._failure = codec.error
                        break
                    account.damage(self._selector.time, codec.error, 0)
            yield from pictures or NO_PICTURE
        if (pictures := codec.decode(None)) is None:
            account.cause = codec.error
        yield from pictures or ()

    def _keyframes(self) -> Iterator[av.VideoFrame | None]:
        """Decode no other packet. Frames are then not seen in order, so they have no index."""
        codec, selector = self._codec, self._selector
        selector.index, latest = None, -math.inf
        while (found := self._read()) is not None:
            packet, stamp = found
            if packet.is_keyframe:
                self._stamps.add(packet, stamp)
                if not (pictures := (codec.decode(packet) or []) + (codec.decode(None) or [])):
                    self._account.damage(selector.time, codec.error)
                codec.context.flush_buffers()
                yield from pictures
            else:
                self._account.count("filtered", 1)
                if selector.time is not None and (stamp is None or stamp > latest):
                    selector.timeline.place(stamp)  # or a long GOP would look like a jump
            if stamp is not None and (packet.is_keyframe or stamp > latest):
                latest = stamp
            yield None

    def _read(self) -> tuple[Packet, int | None] | None:
        found, self._peeked = self._peeked, None
        return found or next(self._rest.packets, None)

    def _is_cut_off(self) -> bool:
        """Whether the damage that has just been found is at the very end of a recording."""
        if self._demuxer.is_camera or self._failure is not None:
            return False
        self._peeked = self._read()
        self._account.last_is_damaged |= self._peeked is None
        return self._peeked is None


class _Stamps:
    """The timestamps of the packets that are in the decoder, which knows them by number."""

    def __init__(self, first: int) -> None:
        self.number = first
        self._waiting: dict[int, int | None] = {}
        self._overdue = 0
        self._before: int | None = None
        self._last_taken = first
        self._reorder = False

    def add(self, packet: Packet, stamp: int | None, hidden: bool = False) -> None:
        packet.pts = number = self.number
        self.number += 1
        if not hidden:
            self._waiting[number] = stamp
        if number - _LONGEST_DELAY in self._waiting:
            self._give_up_before(number - _LONGEST_DELAY + 1)
        if stamp is not None:
            self._reorder |= self._before is not None and stamp < self._before
            self._before = stamp

    def take(self, picture: av.VideoFrame, delay: int) -> int | None:
        if (number := picture.pts) is None:
            return None
        self._last_taken = max(self._last_taken, number)
        if self._reorder or not delay:
            return self._waiting.pop(number, None)
        # Timestamps that never step back may be in the order of storage, as AVI's are. Then the
        # n-th frame that is shown has the n-th of them.
        self._give_up_before(number - delay)
        return self._waiting.pop(next(iter(self._waiting), number), None)

    def is_next(self, picture: av.VideoFrame, delay: int) -> bool:
        """Whether no frame that is shown before it is missing, as far as one can tell."""
        number = picture.pts or 0
        if (stamp := self._waiting.get(number)) is None or not self._reorder:
            return not any(other < number - delay for other in self._waiting)
        return not any(other is not None and other < stamp for other in self._waiting.values())

    def forget_before(self, number: int) -> int:
        """Return how many packets before `number` have given no frame, since the last call."""
        self._give_up_before(number)
        overdue, self._overdue = self._overdue, 0
        return overdue

    def has_later(self) -> bool:
        return any(number > self._last_taken for number in self._waiting)

    def _give_up_before(self, number: int) -> None:
        while (oldest := next(iter(self._waiting), number)) < number:
            del self._waiting[oldest]
            self._overdue += 1
