"""Goes straight to any GOP of an MP4, backwards or forwards."""

import copy
from collections.abc import Callable

from stages.media.demux._gop import Gop
from stages.media.demux._sample_table import SampleTable
from stages.media.demux._scanner import Scanner
from stages.media.demux._timeline import Timeline


class Unexpected(Exception):
    """A seek did not lead to what a read from the start would give."""


class Jumper:
    """Goes to GOPs by an MP4's table. It raises `Unexpected` where that cannot be relied on."""

    def __init__(
        self, scanner: Scanner, table: SampleTable, first_pts: int, count: int | None
    ) -> None:
        self._scanner = scanner
        self._table = table
        self._count = count
        self._start = scanner.bookmark()
        self._clock = Timeline(scanner.demuxer.facts)
        self._clock.place(first_pts)
        self.origin = self._clock.origin or 0.0

    def to_index(self, index: int) -> Gop | None:
        if self._count is not None and index >= self._count:
            return None
        return self._walk(
            self._table.number_at_index(index),
            starts_in_time=lambda gop: (gop.first_index or 0) <= index,
            reaches=lambda gop: index < (gop.first_index or 0) + len(gop.times),
        )

    def to_time(self, time: float) -> Gop | None:
        return self._walk(
            self._table.number_at_pts(self._clock.pts_before(time) or 0),
            starts_in_time=lambda gop: gop.times[0] <= time,
            reaches=lambda gop: time <= gop.times[-1],
        )

    def _walk(
        self, number: int, starts_in_time: Callable[[Gop], bool], reaches: Callable[[Gop], bool]
    ) -> Gop | None:
        """Start at the keyframe by the packet `number`, and step back or on to the right GOP."""
        if self._count is None and number >= self._table.size - 1:
            raise Unexpected  # The file may have fragments that are not listed yet.
        while True:
            key = max(self._table.keyframe_by(number), self._start.number)
            self._land_on(key)
            gop = self._next_gop()
            if gop is not None and (not gop.first_index or starts_in_time(gop)):
                break
            if key == self._start.number:
                raise Unexpected
            number = key - 1
        while gop is not None and not reaches(gop):
            gop = self._next_gop()
        return gop

    def _land_on(self, key: int) -> None:
        scanner, table = self._scanner, self._table
        if not scanner.done and scanner.next_number == key:
            return
        if key == self._start.number and (packet := table.read(key)) is not None:
            scanner.resume(self._start, packet)
            return
        scanner.timeline = copy.copy(self._clock)
        if key == self._start.number or not table.land_on(key):
            scanner.demuxer.raise_read_failure()
            raise Unexpected

    def _next_gop(self) -> Gop | None:
        scanner = self._scanner
        while (gop := scanner.next_gop()) is not None and not gop.times:
            pass
        scanner.demuxer.raise_read_failure()
        if gop is None and scanner.done:
            return None
        is_short = scanner.done and scanner.timeline.index != (
            self._count or scanner.timeline.index
        )
        is_plain = self._table.is_usable and scanner.timeline.origin == self.origin
        if gop is None or is_short or not is_plain:
            raise Unexpected
        return gop
