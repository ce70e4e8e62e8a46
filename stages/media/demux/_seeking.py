"""Moves a scanner without reading the packets between, in the containers where that is exact."""

from functools import cached_property

from stages._errors import DecodeError
from stages.media.demux._demuxer import Demuxer, Packet
from stages.media.demux._gop import REORDERING
from stages.media.demux._inspector import CodedFrame
from stages.media.demux._sample_table import SampleTable
from stages.media.demux._scanner import Bookmark, Scanner

# Matroska's index does not count frames. Reading on keeps the indices known, so short hops do that.
_LEAST_BLIND_SECONDS = 30


class Seeker:
    """Takes a forward read past the GOPs that it does not want.

    MP4 and Matroska have one rising clock and an index. Elsewhere a timestamp does not tell a
    frame's time, since the clock may have jumped before it, so every packet has to be read.

    Args:
        keep_count: Make no seek that would leave the frames' indices unknown.
    """

    def __init__(self, scanner: Scanner, *, keep_count: bool) -> None:
        self._scanner = scanner
        self._demuxer = demuxer = scanner.demuxer
        self._has_cues = (
            demuxer.quirks.index == "cues" and demuxer.input.can_seek and not keep_count
        )
        self._has_failed = False

    @cached_property
    def table(self) -> SampleTable | None:
        return SampleTable.of(self._scanner)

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

    def _by_table(self, table: SampleTable, goal: int, pts: int | None) -> None:
        scanner, demuxer = self._scanner, self._demuxer
        if goal - REORDERING <= demuxer.position or not table.is_usable:
            return
        number = table.keyframe_by(goal - REORDERING * demuxer.facts.reorders)
        here = scanner.bookmark()
        if number <= demuxer.position or not table.holds(here.number, scanner.next_entry.packet):
            return
        if not table.land_on(number) or (pts is not None and (scanner.next_entry.pts or 0) > pts):
            self._return_to(here, table.read(here.number))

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
        self._return_to(here, read_again(demuxer, here))

    def _after_skimming(self, start: int, goal: CodedFrame) -> CodedFrame | None:
        """Read the keyframes from `start` to `goal`, if they may hold parameter sets that it needs.

        Return `goal`, as it was last read, if it is still an entry point.
        """
        inspector, demuxer = self._scanner.inspector, self._demuxer
        if inspector.nal is None or inspector.nal.has_parameter_sets(memoryview(goal.packet)):
            return goal
        if not inspector.is_worth_skimming(is_local=demuxer.input.is_local):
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

    def _return_to(self, bookmark: Bookmark, packet: Packet | None) -> None:
        """Undo a seek that went wrong, and make no other."""
        self._has_failed = True
        if packet is None:
            shown = self._demuxer.shown
            raise self._demuxer.failure or DecodeError(
                f"cannot seek in {shown}: its index is wrong"
            )
        self._scanner.resume(bookmark, packet)


def read_again(demuxer: Demuxer, bookmark: Bookmark) -> Packet | None:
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
