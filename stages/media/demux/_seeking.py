"""Moves a scanner without reading the packets between, in the containers where that is exact."""

import copy
from collections.abc import Callable
from functools import cached_property

from stages._errors import DecodeError
from stages.media.demux._demuxer import Demuxer, Packet
from stages.media.demux._gop import REORDERING, Gop
from stages.media.demux._inspector import CodedFrame
from stages.media.demux._sample_table import SampleTable
from stages.media.demux._scanner import Bookmark, Scanner
from stages.media.demux._timeline import Timeline

# Matroska's index does not count frames. Reading on keeps the indices known, so short hops do that.
_LEAST_BLIND_SECONDS = 30


class Unexpected(Exception):
    """A seek did not lead to what a read from the start would give."""


class Seeker:
    """Moves a scanner: back to a bookmark, on past GOPs that are not wanted, or to any GOP.

    Make it while the scanner stands at the stream's start.

    MP4 and Matroska have one rising clock and an index. Elsewhere a timestamp does not tell a
    frame's time, since the clock may have jumped before it, so every packet has to be read.

    Args:
        keep_count: Make no seek that would leave the frames' indices unknown.
    """

    def __init__(self, scanner: Scanner[Demuxer], *, keep_count: bool = True) -> None:
        self._scanner = scanner
        self._demuxer = demuxer = scanner.demuxer
        self._has_cues = demuxer.quirks.index == "cues" and demuxer.can_seek and not keep_count
        self._has_failed = False
        self._start = scanner.bookmark() if scanner.is_regular else None
        self._clock = Timeline(demuxer.facts)

    @cached_property
    def table(self) -> SampleTable | None:
        return SampleTable.of(self._scanner)

    def to_bookmark(self, bookmark: Bookmark) -> bool:
        """Go to a GOP that was scanned before. Return False if its packet is not found again."""
        table = self.table
        if table is not None and table.holds(bookmark.number, bookmark.identity[0]):
            packet = table.read(bookmark.number)
        else:
            packet = _read_again(self._demuxer, bookmark)
        if packet is not None:
            self._scanner.resume(bookmark, packet)
        return packet is not None

    def start_clock(self, first_pts: int) -> float:
        """Call this before `gop_at_index` or `gop_at_time`. Return the clock's origin."""
        self._clock.place(first_pts)
        return self._clock.origin or 0.0

    def gop_at_index(self, index: int, count: int | None) -> Gop | None:
        """Go by an MP4's table to the GOP with this frame, and return it.

        Args:
            count: The number of frames that the table lists, if it lists them all.

        Raises:
            Unexpected: The table cannot be relied on.
        """
        assert self.table is not None
        if count is not None and index >= count:
            return None
        return self._walk(
            self.table.number_at_index(index),
            count,
            starts_in_time=lambda gop: (gop.first_index or 0) <= index,
            reaches=lambda gop: index < (gop.first_index or 0) + len(gop.times),
        )

    def gop_at_time(self, time: float, count: int | None) -> Gop | None:
        """Like `gop_at_index`, for the first GOP that has a frame at or after `time`."""
        assert self.table is not None
        return self._walk(
            self.table.number_at_pts(self._clock.pts_before(time) or 0),
            count,
            starts_in_time=lambda gop: gop.times[0] <= time,
            reaches=lambda gop: time <= gop.times[-1],
        )

    def towards_time(self, time: float) -> None:
        """Go to a later entry point that is shown by `time`, if that saves reading."""
        if self._has_failed or (pts := self._scanner.timeline.pts_before(time)) is None:
            return
        if self._has_cues:
            self._by_cues(pts)
        elif self.table is not None:
            self._by_table(self.table, self.table.number_at_pts(pts), pts)

    def towards_index(self, index: int) -> None:
        """Go to a later entry point that comes by the frame at `index`, if that saves reading."""
        if not self._has_failed and self.table is not None:
            own_index = index - (self._scanner.timeline.first_index or 0)
            self._by_table(self.table, self.table.number_at_index(own_index), None)

    def _walk(
        self,
        number: int,
        count: int | None,
        starts_in_time: Callable[[Gop], bool],
        reaches: Callable[[Gop], bool],
    ) -> Gop | None:
        """Start at the keyframe by the packet `number`, and step back or on to the right GOP."""
        table, start = self.table, self._start
        assert table is not None and start is not None  # noqa: PT018
        if count is None and number >= table.size - 1:
            raise Unexpected  # The file may have fragments that are not listed yet.
        while True:
            key = max(table.keyframe_by(number), start.number)
            if self._scanner.done or self._scanner.next_number != key:
                self._scanner.timeline = copy.copy(self._clock)
                if not (self.to_bookmark(start) if key == start.number else table.land_on(key)):
                    self._demuxer.raise_read_failure()
                    raise Unexpected
            gop = self._next_gop(table, count)
            if gop is not None and (not gop.first_index or starts_in_time(gop)):
                break
            if key == start.number:
                raise Unexpected
            number = key - 1
        while gop is not None and not reaches(gop):
            gop = self._next_gop(table, count)
        return gop

    def _next_gop(self, table: SampleTable, count: int | None) -> Gop | None:
        scanner = self._scanner
        while (gop := scanner.next_gop()) is not None and not gop.times:
            pass
        self._demuxer.raise_read_failure()
        if gop is None and scanner.done:
            return None
        is_short = scanner.done and scanner.timeline.index != (count or scanner.timeline.index)
        is_plain = table.is_usable and scanner.timeline.origin == self._clock.origin
        if gop is None or is_short or not is_plain:
            raise Unexpected
        return gop

    def _by_table(self, table: SampleTable, goal: int, pts: int | None) -> None:
        scanner, demuxer = self._scanner, self._demuxer
        if goal - REORDERING <= demuxer.position or not table.is_usable:
            return
        number = table.keyframe_by(goal - REORDERING * demuxer.facts.reorders)
        here = scanner.bookmark()
        if number <= demuxer.position or not table.holds(here.number, here.identity[0]):
            return
        if not table.land_on(number) or (pts is not None and (scanner.next_entry.pts or 0) > pts):
            self._return_to(here)

    def _by_cues(self, pts: int) -> None:
        scanner, demuxer = self._scanner, self._demuxer
        here, start = scanner.bookmark(), scanner.next_entry.pts
        if start is None or (pts - start) * demuxer.facts.time_base < _LEAST_BLIND_SECONDS:
            return
        found = self._keyframe_from(start) if demuxer.seek(pts) else None
        if found is not None and found.entry and (found.pts or 0) <= pts:
            if found.packet.pos == here.identity[0]:
                scanner.resume(here, found.packet)
                return
            if (found := self._after_skimming(start, found)) is not None:
                scanner.jump(found, None)
                return
        self._return_to(here)

    def _after_skimming(self, start: int, goal: CodedFrame) -> CodedFrame | None:
        """Read the keyframes from `start` to `goal`, if they may hold parameter sets that it needs.

        Return `goal`, as it was last read, if it is still an entry point.
        """
        inspector, demuxer = self._scanner.inspector, self._demuxer
        if inspector.nal is None or inspector.nal.has_parameter_sets(memoryview(goal.packet)):
            return goal
        if not inspector.is_worth_skimming(is_local=demuxer.is_local):
            return goal
        while demuxer.seek(start + 1, backward=False):
            found = self._keyframe_from(start + 1)
            if found is None or found.pts is None or found.pts > (goal.pts or 0):
                break
            if found.pts == goal.pts:
                return found if found.entry else None
            start = found.pts
        return None

    def _keyframe_from(self, pts: int) -> CodedFrame | None:
        while (packet := self._demuxer.read()) is not None:
            if packet.is_keyframe and (packet.pts or 0) >= pts:
                return self._scanner.inspect(packet)
        return None

    def _return_to(self, bookmark: Bookmark) -> None:
        """Undo a seek that went wrong, and make no other."""
        self._has_failed = True
        if not self.to_bookmark(bookmark):
            shown = self._demuxer.shown
            raise self._demuxer.failure or DecodeError(
                f"cannot seek in {shown}: its index is wrong"
            )


def _read_again(demuxer: Demuxer, bookmark: Bookmark) -> Packet | None:
    """Seek to a GOP that was scanned before, and return its first packet. None is a failure."""
    offset, pts, _ = bookmark.identity
    if offset is None:
        return None
    if demuxer.quirks.seeks_by_bytes:
        return _read_up_to(demuxer, bookmark) if demuxer.seek_bytes(offset) else None
    # Some containers index their keyframes by the display time, and others by the decoding time.
    for timestamp in dict.fromkeys((pts, bookmark.dts)):
        has_moved = timestamp is not None and demuxer.seek(timestamp)
        if has_moved and (packet := _read_up_to(demuxer, bookmark)) is not None:
            return packet
    return None


def _read_up_to(demuxer: Demuxer, bookmark: Bookmark) -> Packet | None:
    while (packet := demuxer.read()) is not None:
        if (packet.pos, demuxer.timestamp(packet), packet.size) == bookmark.identity:
            return packet
        if (packet.pos or 0) > (bookmark.identity[0] or 0):
            break
    return None
