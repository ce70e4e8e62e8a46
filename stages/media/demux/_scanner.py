"""Cuts a stream into GOPs, and tells from the packets alone when each frame is shown."""

import copy
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from stages.media.demux._demuxer import Packet, PacketSource, is_hidden
from stages.media.demux._gop import NOT_OURS, ONLY_REFERRED_TO, REORDERING, Gop, SequentialTail
from stages.media.demux._inspector import CodedFrame, Inspector
from stages.media.demux._timeline import Timeline

AnySource = TypeVar("AnySource", bound=PacketSource, covariant=True)

# The most that is read in search of the next entry point.
_MOST_PACKETS = 4096
_MOST_BYTES = 32_000_000


@dataclass(frozen=True, slots=True)
class Bookmark:
    """Where a GOP starts, and the state that its scan started in.

    Attributes:
        number: How many packets are stored before its entry point.
        identity: The offset, timestamp and size by which that packet is known again.
    """

    number: int
    identity: tuple[int | None, int | None, int]
    dts: int | None
    timeline: Timeline
    pts_reorder: bool
    parameters_changed: bool
    is_first: bool


class Scanner(Generic[AnySource]):
    """Reads a GOP ahead. Where the packets do not tell enough, the rest is a sequential tail.

    Attributes:
        done: There is no further GOP or tail.
        is_regular: The next packet is an entry point, so a GOP may start there.
        first_packet: The stream's first entry point.
        lost: The frames at the start that cannot be decoded, since the stream was joined late.
        may_read_ahead: Is asked before each packet of a GOP. If it says no, the rest is a tail.
    """

    may_read_ahead: Callable[[], bool] | None = None

    def __init__(self, demuxer: AnySource, timeline: Timeline) -> None:
        self.demuxer = demuxer
        self.inspector = Inspector(demuxer.facts)
        self.timeline = timeline
        self.done = self.is_regular = False
        self.first_packet: Packet | None = None
        self.lost = 0
        self._held: list[CodedFrame] = []  # from the next GOP's entry point on
        self._leading = 0  # how many of the packets after that one are its leading frames
        self._pts_reorder = False  # Timestamps have stepped back, so they give the display order.
        self._is_first = True
        self._declared = demuxer.facts.duration / demuxer.facts.period or math.inf
        self._timestamp = operator.attrgetter("pts" if demuxer.quirks.stores_pts else "dts")
        self._may_have_holes = demuxer.quirks.is_playlist or demuxer.quirks.video_may_move

    @property
    def next_entry(self) -> CodedFrame:
        """The packet that the next GOP starts with."""
        return self._held[0]

    @property
    def next_number(self) -> int:
        """How many packets are stored before the next GOP."""
        return self.demuxer.position - len(self._held)

    @property
    def packets_left(self) -> float:
        """About how many packets are yet to be scanned."""
        return 0 if self.done else max(0, self._declared - self.demuxer.position) + len(self._held)

    def find_start(self, count_pictures: Callable[[list[Packet]], int]) -> None:
        """Go to the first entry point. Without this call, the whole stream is one tail.

        Args:
            count_pictures: Decodes packets, and says how many pictures came out.
        """
        held, at, nbytes = self._held, 0, 0
        while at < _MOST_PACKETS and nbytes < _MOST_BYTES and self._has(at):
            if not self.inspector.predictable:
                return
            if held[at].entry is not None:
                leading = self._count_leading(at)
                early = [*held[:at], *held[at + 1 : at + 1 + leading]]
                if early and count_pictures([f.packet for f in held[: at + 1 + leading]]) > 1:
                    return  # The decoder can show some of them after all.
                self.lost = sum(not frame.hidden for frame in early)
                del held[:at]
                self._start_with(leading)
                self.is_regular, self.first_packet = True, held[0].packet
                return
            at, nbytes = at + 1, nbytes + held[at].packet.size

    def peek_first_pts(self) -> int | None:
        """Before the first GOP, return the timestamp of the first frame that is shown."""
        held, at, stamps = self._held, 0, list[int]()
        # Reading this far also shows whether VP8, VP9 or AV1 has hidden frames as packets.
        is_plain = self.inspector.nal is not None and not self.demuxer.facts.reorders
        needed = 1 if is_plain else REORDERING
        while len(stamps) < needed and at < _MOST_PACKETS and self._has(at):
            is_shown = not (held[at].hidden or 0 < at <= self._leading)
            if is_shown and (pts := held[at].pts) is not None:
                stamps.append(pts)
            at += 1
        return min(stamps, default=None)

    def next_gop(self, *, by_keyframes: bool = False) -> Gop | None:
        """Return the next GOP. If there is none and the scan is not `done`, `tail` has the rest.

        Args:
            by_keyframes: The caller needs to know just where each keyframe is shown.
        """
        if self.done or not self.is_regular:
            return None
        found = self._find_next_entry()
        if found is None or (gop := self._gop(*found, by_keyframes)) is None:
            self.is_regular = False
            return None
        return gop

    def tail(self) -> SequentialTail:
        shared = self._leading and 1 + self._leading
        borrowed, waiting = self._held[:shared], deque(self._held[shared:])
        self._held, self.done = [], True
        return SequentialTail(
            borrowed=borrowed,
            read=lambda: waiting.popleft() if waiting else self._read(),
            timeline=self.timeline,
            is_cut=self._may_be_cut,
            is_first=self._is_first,
            needs_new_decoder=self.inspector.parameters_changed,
        )

    def bookmark(self) -> Bookmark:
        """Note the start of the next GOP."""
        packet, pts, *_ = self._held[0]
        return Bookmark(
            self.next_number,
            (packet.pos, pts, packet.size),
            packet.dts,
            copy.copy(self.timeline),
            self._pts_reorder,
            self.inspector.parameters_changed,
            self._is_first,
        )

    def resume(self, bookmark: Bookmark, packet: Packet) -> None:
        """Go on from `bookmark`, whose entry point has just been read again as `packet`."""
        self.demuxer.position = bookmark.number + 1
        self.timeline, self._pts_reorder = copy.copy(bookmark.timeline), bookmark.pts_reorder
        self.inspector.resume(bookmark.parameters_changed)
        self._restart(self.inspect(packet))
        self._is_first = bookmark.is_first

    def jump(self, entry: CodedFrame, frames_before: int | None) -> None:
        """Go on from `entry`, which a seek has just led to, on the same clock as before.

        Args:
            frames_before: How many frames that are shown are stored before it, if that is known.
        """
        self._restart(entry)
        leading = sum(not frame.hidden for frame in self._held[1 : 1 + self._leading])
        first = self.timeline.first_index  # It is not 0 when a file is played again.
        self.timeline.jump_to(
            None if frames_before is None or first is None else first + frames_before + leading
        )
        self._is_first = False

    def inspect(self, packet: Packet) -> CodedFrame:
        return self.inspector.inspect(packet, self._timestamp(packet))

    def _restart(self, entry: CodedFrame) -> None:
        self._held[:] = [entry]
        self.done, self.is_regular = False, entry.entry is not None
        self._start_with(self._count_leading(0))

    def _start_with(self, leading: int) -> None:
        self._leading = leading
        if leading:
            self._pts_reorder = self.demuxer.facts.reorders

    def _gop(self, end: int, leading: int, by_keyframes: bool) -> Gop | None:
        """Make the GOP that ends before the held packet `end`, and has that one's `leading`."""
        held = self._held
        own = [0, *range(1 + self._leading, end), *range(end + 1, end + 1 + leading)]
        if (shown := self._in_display_order([at for at in own if not held[at].hidden])) is None:
            return None
        borrowed = leading and 1 + leading
        positions = [NOT_OURS] * (end + borrowed)
        if self.inspector.hides_frames and self.inspector.nal is None:
            for at in own:
                if held[at].hidden and not is_hidden(held[at].packet):
                    positions[at] = ONLY_REFERRED_TO
        has_true_order = self._pts_reorder or not self.demuxer.facts.reorders
        if by_keyframes and not has_true_order and any(held[n].packet.is_keyframe for n in own[1:]):
            return None
        first_index, indices, times = self.timeline.index, [], []
        doubtful_from = self._first_near_a_cut(shown, has_true_order)
        for position, at in enumerate(shown):
            positions[at], near_a_cut = position, position >= doubtful_from
            if near_a_cut and not has_true_order:
                self.timeline.lost_count = True
            index, time = self.timeline.place(held[at].pts, near_a_cut=near_a_cut)
            indices.append(index)
            times.append(time)
        gop = Gop(
            packets=[frame.packet for frame in held[: end + borrowed]],
            positions=positions,
            borrowed=borrowed,
            first_index=first_index,
            indices=indices,
            times=times,
            keyframes=[held[at].packet.is_keyframe for at in shown],
            has_true_order=has_true_order,
            is_first=self._is_first,
            is_last=self.demuxer.ended and end + borrowed == len(held),
            needs_new_decoder=self.inspector.parameters_changed,
        )
        self.done, self._leading, self._is_first = end == len(held), leading, False
        del held[:end]
        return gop

    def _find_next_entry(self) -> tuple[int, int] | None:
        """Return its place among the held packets, or their end, and its number of leading frames.

        Return None if it cannot be found within the limits, or the packets become unpredictable.
        """
        held, inspector, reorders = self._held, self.inspector, self.demuxer.facts.reorders
        at, nbytes = 1 + self._leading, 0
        while self._has(at) and inspector.predictable:
            packet, pts, entry, _ = held[at]
            if entry is not None:
                is_alone = entry == "closed" or not self._has(at + 1)
                if is_alone or inspector.is_never_leading(held[at + 1].packet):
                    return at, 0
                leading = self._count_leading(at)
                if reorders and (leading or self._pts_reorder):
                    self._pts_reorder = True
                    return at, leading
                if not (reorders or leading):
                    return at, 0
            if pts is not None and (before := held[at - 1].pts) is not None and pts < before:
                self._pts_reorder = reorders
            at, nbytes = at + 1, nbytes + (size := packet.size)
            if at > _MOST_PACKETS or nbytes > _MOST_BYTES or size < inspector.least_size:
                return None
            if self.may_read_ahead is not None and not self.may_read_ahead():
                return None
        return (at, 0) if inspector.predictable else None

    def _count_leading(self, key: int) -> int:
        """Count the packets after the held entry point `key` that are shown before it.

        Another entry point ends them. If its timestamp is lower too, it starts a new edit or clock.
        """
        held, at = self._held, key + 1
        if held[key].entry != "open" or (pts := held[key].pts) is None:
            return 0
        while at - key <= 2 * REORDERING and self._has(at) and held[at].entry is None:
            if (later := held[at].pts) is None or later >= pts:
                break
            at += 1
        return at - key - 1

    def _in_display_order(self, places: list[int]) -> list[int] | None:
        """Sort places of held packets. Return None if their timestamps cannot be trusted to."""
        stamps = [pts for at in places if (pts := self._held[at].pts) is not None]
        if len(stamps) < len(places):
            return None if stamps or self._pts_reorder else places
        if not self._pts_reorder:
            return places if stamps == sorted(stamps) else None
        order = sorted(range(len(stamps)), key=stamps.__getitem__)
        furthest = max(map(operator.sub, order, itertools.count()), default=0)
        if len(set(stamps)) < len(stamps) or furthest > REORDERING:
            return None
        return [places[n] for n in order]

    def _first_near_a_cut(self, shown: list[int], has_true_order: bool) -> int:
        """Return the first display position before which a frame may have been cut off."""
        demuxer = self.demuxer
        if not (demuxer.ended and demuxer.facts.reorders):
            return len(shown)
        if not has_true_order:
            is_cut = demuxer.failure is not None or demuxer.shortfall() is not None
            return len(shown) - is_cut * demuxer.reorder_depth
        # A missing frame would be decoded after the last packet, and so be shown after that too.
        last = self._held[-1].packet.dts
        late = [
            at for at in shown[-REORDERING:] if last is None or (self._held[at].pts or 0) > last
        ]
        certain = [self._held[at].pts or 0 for at in shown[: len(shown) - len(late)]]
        period = demuxer.facts.period / demuxer.facts.time_base
        is_even = all(b - a < 1.5 * period for a, b in itertools.pairwise(certain))
        return len(shown) - len(late) * self._may_be_cut(is_even)

    def _may_be_cut(self, gap_would_tell: bool) -> bool:
        """Where no length is declared, the only sign is a first gap in the times at the end."""
        demuxer = self.demuxer
        has_length = demuxer.quirks.declares is not None and demuxer.facts.duration
        if not has_length and gap_would_tell and not self.timeline.has_gaps:
            return True
        return demuxer.failure is not None or demuxer.shortfall() is not None

    def _has(self, place: int) -> bool:
        while len(self._held) <= place:
            if (frame := self._read()) is None:
                return False
            self._held.append(frame)
        return True

    def _read(self) -> CodedFrame | None:
        packet = self.demuxer.read()
        if self._may_have_holes and self.demuxer.has_holes:
            self.timeline.lost_count = True
        return None if packet is None else self.inspector.inspect(packet, self._timestamp(packet))
