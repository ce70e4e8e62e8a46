"""Cuts a stream into segments that can be decoded apart, and tells from the packets alone which
frames are wanted. Where packets do not tell, the rest of the stream is one plain sequence."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import av

from stages.decode._account import Account
from stages.decode._demuxer import Demuxer, Packet
from stages.decode._seeking import REORDERING, Seeker
from stages.decode._selector import Selector

# The most that is read in search of the next entry point.
_MOST_PACKETS = 4096
_MOST_BYTES = 32_000_000
_MOST_JOINED_BYTES = 4_000_000


class Ticket(NamedTuple):
    """A wanted frame. Ranks count the frames in the order that they are shown."""

    rank: int
    index_: int | None
    time: float


@dataclass
class Segment:
    """Packets from an entry point on. Each has its frame's rank as `pts`.

    Attributes:
        ranks: Its own frames. With open GOPs it also needs some packets of its neighbours.
        ranked: Each packet's rank is really its frame's. Otherwise the timestamps say nothing of
            the order, and the decoder's n-th frame is the n-th.
        last: The rank of the stream's last packet, if that is here.
    """

    packets: list[Packet]
    ranks: range
    wanted: deque[Ticket]
    ranked: bool
    last: int | None
    nbytes: int


@dataclass
class Rest:
    """All that remains. Its frames are placed as they come out of the decoder.

    Attributes:
        shared: A keyframe of rank `first`, and any frames after it that are a segment's.
        packets: Then these, with their timestamps.
    """

    first: int
    shared: list[tuple[Packet, int | None]]
    packets: Iterator[tuple[Packet, int | None]]


class Planner:
    """Attributes:
    done: There is no further segment.
    first_packet: The first entry point of the stream.
    """

    def __init__(self, demuxer: Demuxer, selector: Selector, account: Account) -> None:
        self.done = False
        self.first_packet: Packet | None = None
        self._demuxer = demuxer
        self._entries = demuxer.entry_points
        self._seeker = Seeker(demuxer, keep_count=bool(selector.sampler.sampling.part_start))
        self._selector = selector
        self.account = account
        self._held: list[tuple[Packet, int | None]] = []  # from the next segment's keyframe on
        self._leading = 0  # how many after that keyframe are shown before it
        self._rank = 0
        self._regular = False
        self._stamps_reorder = False
        self._first_index = selector.index  # that of the first frame stored, were it shown

    @property
    def total(self) -> int | None:
        """The number of frames, if that is known without reading them."""
        total = self._seeker.total if self._regular else None
        return None if total is None or self._first_index is None else total + self._first_index

    @property
    def remaining(self) -> float:
        """About how many packets are yet to be planned."""
        demuxer = self._demuxer
        if self.done or not demuxer.duration:
            return 0 if self.done else math.inf
        return max(0.0, demuxer.duration / demuxer.period - demuxer.position) + len(self._held)

    @property
    def is_one_packet(self) -> bool:
        return self._demuxer.ended and self._demuxer.position == 1

    def begin(self) -> int:
        """Find the first entry point, and return how many frames before it are lost.

        Without this call, all is one sequence.
        """
        held, at, nbytes = self._held, 0, 0
        while self._entries.known and at < _MOST_PACKETS and nbytes < _MOST_BYTES and self._has(at):
            packet = held[at][0]
            if packet.is_keyframe and (kind := self._entries.kind(packet)) is not None:
                leading = self._count_leading(at) if kind == "open" else 0
                early = [each for each, _ in (*held[:at], *held[at + 1 : at + 1 + leading])]
                if early and self._shows_more_than_one(at + 1 + leading):
                    return 0
                # The stream was joined or cut after the frames that these refer to.
                lost = sum(not self._entries.is_hidden(each) for each in early)
                if self._first_index is not None:
                    self._first_index -= lost
                del held[:at]
                self._lead(leading)
                self._regular, self.first_packet = True, packet
                return lost
            at, nbytes = at + 1, nbytes + packet.size
        return 0

    def next(self, least: int) -> Segment | Rest | None:
        """Plan on. If every frame is wanted, GOPs are joined until they have `least` packets."""
        sampler = self._selector.sampler
        if self.done or sampler.is_done:
            self.done = True
            return None
        if self._regular:
            self._seek()
        if (segment := self._plan_gop()) is None:
            self.done = True
            shared, held = self._held[: 1 + self._leading], self._held[1 + self._leading :]
            if not self._leading:
                shared, held = [], self._held
            self._held = []
            return Rest(self._rank, shared, self._read_on(deque(held)))
        while (
            segment.wanted
            and sampler.sampling.takes_all
            and not (self.done or self._entries.sets_changed)
            and len(segment.packets) < least
            and segment.nbytes < _MOST_JOINED_BYTES
        ):
            shared_count = self._leading and 1 + self._leading
            if (more := self._plan_gop()) is None:
                break
            segment.packets += more.packets[shared_count:]
            segment.ranks = range(segment.ranks.start, more.ranks.stop)
            segment.wanted += more.wanted
            segment.ranked, segment.last = more.ranked, more.last
            segment.nbytes += more.nbytes
        return segment

    def _plan_gop(self) -> Segment | None:
        held = self._held
        if not self._regular or (found := self._find_next_entry()) is None:
            self._regular = False
            return None
        end, leading = found
        own = [held[0], *held[1 + self._leading : end], *held[end + 1 : end + 1 + leading]]
        is_hidden = self._entries.is_hidden
        if (shown := self._in_order([each for each in own if not is_hidden(each[0])])) is None:
            self._regular = False
            return None
        ranked = self._stamps_reorder or not self._demuxer.reorders
        by_keys = self._selector.sampler.sampling.keyframes
        if by_keys and not ranked and any(packet.is_keyframe for packet, _ in own[1:]):
            self._regular = False  # only the decoder can tell where those are shown
            return None
        for packet, _ in own:
            packet.pts = -1
        first, wanted, offer = self._rank, deque[Ticket](), self._selector.offer
        for rank, (packet, stamp) in enumerate(shown, first):
            packet.pts = rank
            if (place := offer(stamp, packet.is_keyframe)) is not None:
                wanted.append(Ticket(rank, *place))
        self.account.count("filtered", len(shown) - len(wanted))
        self._rank += len(shown)
        if leading:
            held[end][0].pts = self._rank
        packets = [packet for packet, _ in held[: end + (leading and 1 + leading)]]
        last = packets[-1].pts if len(packets) == len(held) and self._demuxer.ended else None
        self.done = end == len(held) or self._selector.sampler.is_done
        del held[:end]
        self._leading = leading
        nbytes = sum(packet.size for packet in packets)
        return Segment(packets, range(first, self._rank), wanted, ranked, last, nbytes)

    def _find_next_entry(self) -> tuple[int, int] | None:
        """Return its place among the held packets, or their end, and its leading frames."""
        held, entries = self._held, self._entries
        at, nbytes = 1 + self._leading, 0
        while self._has(at):
            packet, stamp = held[at]
            if packet.is_keyframe and (kind := entries.kind(packet)) is not None:
                if kind == "closed" or not self._has(at + 1) or entries.follows(held[at + 1][0]):
                    return at, 0
                leading = self._count_leading(at)
                if self._demuxer.reorders and (leading or self._stamps_reorder):
                    self._stamps_reorder = True
                    return at, leading
                if not (self._demuxer.reorders or leading):
                    return at, 0
            before = held[at - 1][1]
            if stamp is not None and before is not None and stamp < before:
                self._stamps_reorder = self._demuxer.reorders
            at, nbytes = at + 1, nbytes + packet.size
            if at > _MOST_PACKETS or nbytes > _MOST_BYTES or entries.may_be_empty(packet):
                return None
        return at, 0

    def _in_order(
        self, frames: list[tuple[Packet, int | None]]
    ) -> list[tuple[Packet, int | None]] | None:
        """Sort them as they are shown. Return None if their timestamps cannot be trusted to."""
        stamps = [stamp for _, stamp in frames if stamp is not None]
        if len(stamps) < len(frames):
            return None if stamps or self._stamps_reorder else frames
        if not self._stamps_reorder:
            return frames if all(a <= b for a, b in itertools.pairwise(stamps)) else None
        order = sorted(range(len(stamps)), key=stamps.__getitem__)
        if len(set(stamps)) < len(stamps) or any(n - r > REORDERING for r, n in enumerate(order)):
            return None
        return [frames[n] for n in order]

    def _seek(self) -> None:
        selector, sampler = self._selector, self._selector.sampler
        key, key_stamp = self._held[0]
        if selector.time is None or key_stamp is None:
            return
        stamp = index = None
        sampling, counts = sampler.sampling, sampler.due <= selector.time
        if not counts:
            stamp = selector.timeline.stamp_before(sampler.due)
        elif sampler.seen and selector.time < sampling.part_start and not sampling.keyframes:
            stamp = selector.timeline.stamp_before(sampling.part_start)
        elif sampler.unwanted and selector.index is not None and self._first_index is not None:
            index = selector.index + sampler.unwanted - self._first_index
        else:
            return
        if (landed := self._seeker.towards(key, key_stamp, stamp, index)) is None:
            return
        found, before = landed
        self._held[:] = [(found, found.pts)]
        self._lead(self._count_leading(0) if self._entries.kind(found) == "open" else 0)
        if found.pos == key.pos and found.pts == key_stamp:
            return
        if before is None or self._first_index is None or selector.index is None:
            selector.index = None
            return
        leading = sum(not self._entries.is_hidden(p) for p, _ in self._held[1 : 1 + self._leading])
        passed = self._first_index + before + leading - selector.index
        selector.index += passed
        sampler.seen += passed if counts else 0

    def _lead(self, leading: int) -> None:
        """Start at the first held packet, without the frames that are shown before it."""
        self._leading = leading
        if leading:
            self._held[0][0].pts = self._rank
            self._stamps_reorder = self._demuxer.reorders
        for packet, _ in self._held[1 : 1 + leading]:
            packet.pts = -1

    def _count_leading(self, key: int) -> int:
        at, stamp = key + 1, self._held[key][1]
        while stamp is not None and at - key <= 2 * REORDERING and self._has(at):
            if (later := self._held[at][1]) is None or later >= stamp:
                break
            at += 1
        return at - key - 1

    def _shows_more_than_one(self, count: int) -> bool:
        decoder, shown = self._demuxer.new_decoder(1), 0
        for packet in (*(packet for packet, _ in self._held[:count]), None):
            try:
                shown += len(decoder.decode(packet))
            except av.FFmpegError:
                continue
        return shown > 1

    def _has(self, place: int) -> bool:
        while len(self._held) <= place:
            if (packet := self._demuxer.read()) is None:
                return False
            self._held.append((packet, packet.pts))
        return True

    def _read_on(
        self, held: deque[tuple[Packet, int | None]]
    ) -> Iterator[tuple[Packet, int | None]]:
        while held:
            yield held.popleft()
        while (packet := self._demuxer.read()) is not None:
            yield packet, packet.pts
