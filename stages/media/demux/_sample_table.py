"""An MP4's list of its packets, with which a frame is found without reading those before it."""

import bisect
from typing import Self

from stages.media.demux._demuxer import Demuxer, Packet
from stages.media.demux._gop import REORDERING
from stages.media.demux._inspector import HEVC_BROKEN_LINKS, HEVC_CRA, HEVC_SEQUENCE_ENDS
from stages.media.demux._nal import NalSyntax
from stages.media.demux._scanner import Scanner
from stages.media.demux._streams import unlisted_frames

# Parameter sets come first in a packet, and are far shorter than this.
_HEAD_BYTES = 1024


class SampleTable:
    """Looks packets up by their number, which counts them in the order that they are stored.

    Attributes:
        size: The packets that are listed. A fragmented file may have more.
    """

    def __init__(self, scanner: Scanner[Demuxer], hidden: list[int]) -> None:
        self._scanner = scanner
        self._demuxer = scanner.demuxer
        self._entries = self._demuxer.stream.index_entries
        self._hidden = hidden
        self._skimmed = 0  # The keyframes up to this number hold no surprise.
        self.size = len(self._entries)
        first = scanner.first_packet
        assert first is not None
        self._reorder_delay = (first.pts or 0) - (first.dts or 0)

    @classmethod
    def of(cls, scanner: Scanner[Demuxer]) -> Self | None:
        """Return the table, if there is one and the whole file is on a single clock."""
        demuxer = scanner.demuxer
        if demuxer.quirks.index != "samples" or not demuxer.can_seek:
            return None
        if scanner.first_packet is None or (hidden := _hidden_at_the_ends(scanner)) is None:
            return None
        return cls(scanner, hidden)

    @property
    def is_usable(self) -> bool:
        """Whether each listed packet that no edit list hides is one frame, as far as was read."""
        return not self._scanner.inspector.hides_frames

    @property
    def is_all_there(self) -> bool:
        """Whether the file reaches to the end of its last packet, and the table lists that."""
        last = self._entries[self.size - 1]
        is_in_file = last.pos + last.size <= (self._demuxer.input.container.size or 0)
        return is_in_file and not unlisted_frames(self._demuxer.stream)

    def frame_count(self) -> int | None:
        """Return the number of frames, if the table lists them all."""
        if not (self.size <= self._demuxer.stream.frames and self.is_usable):
            return None
        has_no_splice = self._demuxer.facts.codec != "hevc" or self._skim(self.size - 1)
        return self.frames_before(self.size) if has_no_splice else None

    def frames_before(self, number: int) -> int:
        return number - bisect.bisect_left(self._hidden, number) - self._scanner.lost

    def number_at_index(self, index: int) -> int:
        """Return about the number of the packet that holds the frame at `index`."""
        number = index + self._scanner.lost
        for hidden in self._hidden:
            number += hidden <= number
        return min(number, self.size - 1)

    def number_at_pts(self, pts: int) -> int:
        """Return the number of the last packet that is decoded by the time `pts`."""
        return max(0, min(self._entries.search_timestamp(pts, any_frame=True), self.size - 1))

    def keyframe_by(self, number: int) -> int:
        """Return the number of the last keyframe at or before `number`, or 0."""
        entry = self._entries[max(0, number)]
        found = number if entry.is_keyframe else self._entries.search_timestamp(entry.timestamp)
        return max(0, min(found, number))

    def holds(self, number: int, offset: int | None) -> bool:
        """Whether the packet `number` is the one at this offset in the file."""
        return number < self.size and self._entries[number].pos == offset

    def land_on(self, number: int) -> bool:
        """Have the scanner go on from the keyframe `number`.

        Return False if that would not give the frames of a whole read. The demuxer has then
        moved, and the scanner must be resumed or given up.
        """
        scanner = self._scanner
        scanner.inspector.resume(scanner.inspector.parameters_changed)
        if (packet := self.read(number)) is None or (
            frame := scanner.inspect(packet)
        ).entry is None:
            return False
        if (nal := scanner.inspector.nal) is not None:
            is_self_contained = nal.has_parameter_sets(memoryview(packet))
            may_be_spliced = self._demuxer.facts.codec == "hevc"
            if (may_be_spliced or not is_self_contained) and not self._skim(number):
                return False
        scanner.jump(frame, self.frames_before(number))
        return True

    def read(self, number: int) -> Packet | None:
        """Seek to the keyframe `number`, and return its packet."""
        demuxer, entry = self._demuxer, self._entries[number]
        # The table has decoding times, and FFmpeg seeks by display times.
        packet = demuxer.read() if demuxer.seek(entry.timestamp + self._reorder_delay) else None
        if (packet is None or packet.pos != entry.pos) and demuxer.seek(entry.timestamp):
            while (packet := demuxer.read()) is not None and packet.pos != entry.pos:
                pass
        demuxer.position = number + 1
        return packet if packet is not None and packet.pos == entry.pos else None

    def _skim(self, number: int) -> bool:
        """Look at the first bytes of each keyframe up to `number`, for what a seek must not pass.

        That is a parameter set which later keyframes do not repeat, or a splice of HEVC, at which
        frames are dropped. Return whether there is none.
        """
        inspector = self._scanner.inspector
        assert inspector.nal is not None
        if not inspector.is_worth_skimming(is_local=self._demuxer.is_local):
            return True
        keys, key = [], self.keyframe_by(number)
        while key > self._skimmed:
            keys.append(key)
            key = self.keyframe_by(key - 1)
        for key in reversed(keys):
            if not self._is_ordinary(key, inspector.nal):
                return False
            self._skimmed = key
        return True

    def _is_ordinary(self, number: int, nal: NalSyntax) -> bool:
        entry, read_at = self._entries[number], self._demuxer.raw.read_at
        head = memoryview(read_at(entry.pos, min(entry.size, _HEAD_BYTES)))
        if not head:
            return False
        kinds, parameters = [], []
        try:
            for kind, unit in nal.head(head):
                kinds.append(kind)
                if kind in nal.parameter_sets:
                    parameters.append(bytes(unit).rstrip(b"\0"))
        except IndexError:
            pass  # A long SEI unit runs past the bytes that were read.
        if parameters and self._scanner.inspector.are_new(parameters):
            return False
        if self._demuxer.facts.codec != "hevc":
            return True
        if HEVC_CRA in kinds:
            before = self._entries[number - 1]
            if nal.ends_a_sequence(read_at(before.pos + max(0, before.size - 8), 8)):
                return False
        return not any(kind in (*HEVC_BROKEN_LINKS, *HEVC_SEQUENCE_ENDS) for kind in kinds)


def _hidden_at_the_ends(scanner: Scanner[Demuxer]) -> list[int] | None:
    """Return the numbers of the packets that an edit list hides, or None if it has several edits.

    One edit hides packets only at the start and the end. The packets between need not be looked at
    if their timestamps advance evenly, since those of a further edit would step back.
    """
    entries = scanner.demuxer.stream.index_entries
    size = len(entries)
    first = next((n for n in range(size) if not entries[n].is_discard), None)
    if first is None:
        return None
    last = next(n for n in reversed(range(size)) if not entries[n].is_discard)
    low = min(first + REORDERING, size)
    high = max(last - REORDERING, low)
    if high - low > 1:
        step = entries[low + 1].timestamp - entries[low].timestamp
        is_even = entries[high].timestamp - entries[low].timestamp == step * (high - low)
        if not is_even and any(entries[n].is_discard for n in range(low, high)):
            return None
    return [n for n in (*range(low), *range(high, size)) if entries[n].is_discard]
