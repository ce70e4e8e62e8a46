"""Finds the GOP that holds any frame, by its index or its time."""

import bisect
from array import array
from collections import deque
from collections.abc import Callable, Sequence

from stages._errors import DecodeError, TruncatedError
from stages.media.demux._demuxer import Demuxer
from stages.media.demux._gop import Gop
from stages.media.demux._scanner import Bookmark, Scanner
from stages.media.demux._seeking import Seeker, Unexpected

# A local MP4 of up to this many packets is scanned all the same. That takes a millisecond or two,
# and sees every timestamp, which its table does not have.
_FEW_PACKETS = 256
# Bookmarks are at least this far apart, in packets or in bytes, or they would outweigh tiny GOPs.
_BOOKMARK_PACKETS, _BOOKMARK_BYTES = 8, 16_000
# A lookup by time may visit the GOPs on both sides of the one that it then reads.
_RECENT_GOPS = 3


class FrameIndex:
    """Is built only as far as it is asked, and kept. One thread at a time may call it.

    An MP4's own table leads straight to a GOP. Any other video is scanned from its start, without
    decoding, and bookmarks lead back. If a seek gives anything unexpected, the index falls back on
    the next of these ways, and in the end reads from the start each time.

    Args:
        scanner: It has just found the stream's start.
        reopen: Opens the source again, and returns such a scanner.

    Attributes:
        is_complete: The scan has reached the end, or a sequential tail.
        has_tail: The frames after the GOPs are a sequential tail, which only decoding can count.
        cut: How the video ends too soon, if the scan has found that.
        origins: What each of the source's clocks so far would have read at the first frame.
    """

    def __init__(self, scanner: Scanner[Demuxer], reopen: Callable[[], Scanner[Demuxer]]) -> None:
        self.is_complete = self.has_tail = False
        self.cut: TruncatedError | None = None
        self.origins: list[float] = []
        self._scanner: Scanner[Demuxer] | None = scanner
        self._seeker = Seeker(scanner)
        self._reopen = reopen
        self._recent: deque[Gop] = deque(maxlen=_RECENT_GOPS)
        # These have an entry for each GOP that was scanned, and `_next` counts GOPs too.
        self._ends, self._last_times, self._fingerprints = array("q"), array("d"), array("q")
        self._bookmarked: list[int] = []
        self._bookmarks: list[Bookmark] = []
        self._unmarked_bytes = 0
        self._next: int | None = 0  # the GOP that the scanner gives next, if that is known
        self._can_seek = scanner.demuxer.can_seek
        self._listed: int | None = None
        self._may_jump = True
        self._read_table(scanner)

    @property
    def scanned_frames(self) -> int:
        return self._ends[-1] if self._ends else 0

    @property
    def listed_frames(self) -> int | None:
        """The number of frames by the container's table, until a scan knows better."""
        return None if self.is_complete and not self.has_tail else self._listed

    @property
    def demuxer(self) -> Demuxer:
        return (self._scanner or self._open_again()).demuxer

    def gop_at_index(self, index: int) -> Gop | None:
        """Return the GOP that holds this frame, or None if it comes after the last GOP."""
        for gop in self._recent:
            if 0 <= index - (gop.first_index or 0) < len(gop.times):
                return gop
        return self._find(
            lambda: self._seeker.gop_at_index(index, self._listed), self._ends, index + 1
        )

    def gop_from_time(self, time: float) -> Gop | None:
        """Return the first GOP that has a frame at or after `time`, if there is one."""
        for gop in self._recent:
            if (gop.times[0] <= time or not gop.first_index) and time <= gop.times[-1]:
                return gop
        return self._find(
            lambda: self._seeker.gop_at_time(time, self._listed), self._last_times, time
        )

    def complete(self) -> None:
        """Scan all the GOPs."""
        self._may_jump = False
        self.gop_at_index(1 << 62)

    def close(self) -> None:
        self._next = None
        self._recent.clear()
        if (scanner := self._scanner) is not None:
            self._scanner = None
            scanner.demuxer.close()

    def _open_again(self) -> Scanner[Demuxer]:
        scanner = self._scanner = self._reopen()
        self._seeker, self._next = Seeker(scanner), 0
        return scanner

    def _read_table(self, scanner: Scanner[Demuxer]) -> None:
        first_pts = scanner.peek_first_pts() if scanner.is_regular else None
        table = None if first_pts is None else self._seeker.table
        if first_pts is None or table is None or not (table.is_usable and table.is_all_there):
            self._may_jump = False
            return
        self._listed = table.frame_count()
        if table.size <= _FEW_PACKETS and scanner.demuxer.is_local:
            self._may_jump = False
        if self._may_jump:
            self.origins[:] = [self._seeker.start_clock(first_pts)]

    def _find(
        self, jump: Callable[[], Gop | None], keys: Sequence[float], key: float
    ) -> Gop | None:
        """Return the first GOP whose entry in `keys` is at least `key`."""
        try:
            while True:
                is_jumping = self._may_jump
                try:
                    gop = self._jump(jump) if is_jumping else self._scan_to(keys, key)
                except Unexpected:
                    self._fall_back(is_jumping)
                    continue
                if gop is not None:
                    self._recent.append(gop)
                return gop
        except BaseException:
            self.close()  # Nobody knows where the scanner stands, so the next call opens another.
            raise

    def _fall_back(self, was_jumping: bool) -> None:
        assert self._scanner is not None
        shown = self._scanner.demuxer.shown
        if was_jumping:
            self._may_jump = False
        elif self._can_seek:
            self._can_seek = False
        else:
            raise DecodeError(f"cannot read {shown}: it has changed since it was opened") from None
        self.close()

    def _jump(self, jump: Callable[[], Gop | None]) -> Gop | None:
        if self._scanner is None:
            self._read_table(self._open_again())
        if not self._may_jump:
            raise Unexpected
        self._next = None
        return jump()

    def _scan_to(self, keys: Sequence[float], key: float) -> Gop | None:
        number = bisect.bisect_left(keys, key)
        if number == len(keys) and self.is_complete:
            return None
        scanner = self._go_before(number)
        while (gop := self._step(scanner)) is not None:
            assert self._next is not None
            if keys[self._next - 1] >= key:
                return gop
        return None

    def _go_before(self, number: int) -> Scanner[Demuxer]:
        """Return a scanner that has not passed the GOP `number`, and is as near it as may be."""
        at = bisect.bisect_right(self._bookmarked, number) - 1
        can_seek = self._can_seek and at >= 0
        if not can_seek and (self._next is None or self._next > number):
            self.close()
        scanner = self._scanner or self._open_again()
        if can_seek and (self._next is None or not self._bookmarked[at] <= self._next <= number):
            if not self._seeker.to_bookmark(self._bookmarks[at]):
                scanner.demuxer.raise_read_failure()
                raise Unexpected
            self._next = self._bookmarked[at]
        return scanner

    def _step(self, scanner: Scanner[Demuxer]) -> Gop | None:
        """Scan the next GOP that shows a frame, and record it or check it against the record."""
        assert self._next is not None
        number, is_new = self._next, self._next == len(self._ends)
        bookmark = scanner.bookmark() if is_new and self._is_due_a_bookmark(scanner) else None
        while (gop := scanner.next_gop()) is not None and not gop.times:
            pass
        scanner.demuxer.raise_read_failure()
        if not is_new:
            if gop is None or _fingerprint(gop) != self._fingerprints[number]:
                raise Unexpected
        elif gop is not None:
            self._record(gop, bookmark, scanner.timeline.origin)
        if is_new and (gop is None or scanner.done):
            self.is_complete, self.has_tail = True, not scanner.done
            self.cut = scanner.demuxer.check_end() if scanner.done else None
        if scanner.inspector.hides_frames or not scanner.inspector.predictable:
            self._listed = None
        self._next = number + (gop is not None)
        return gop

    def _is_due_a_bookmark(self, scanner: Scanner[Demuxer]) -> bool:
        if scanner.done or not scanner.is_regular:
            return False
        if not self._bookmarks or self._unmarked_bytes >= _BOOKMARK_BYTES:
            return True
        return scanner.next_number - self._bookmarks[-1].number >= _BOOKMARK_PACKETS

    def _record(self, gop: Gop, bookmark: Bookmark | None, origin: float | None) -> None:
        if bookmark is not None:
            self._bookmarked.append(len(self._ends))
            self._bookmarks.append(bookmark)
            self._unmarked_bytes = 0
        self._unmarked_bytes += sum([packet.size for packet in gop.packets])
        self._ends.append(self.scanned_frames + len(gop.times))
        self._last_times.append(gop.times[-1])
        self._fingerprints.append(_fingerprint(gop))
        if origin is not None and self.origins[-1:] != [origin]:
            self.origins.append(origin)


def _fingerprint(gop: Gop) -> int:
    sizes = tuple([packet.size for packet in gop.packets])
    return hash((sizes, tuple(gop.positions), tuple(gop.times), gop.has_true_order))
