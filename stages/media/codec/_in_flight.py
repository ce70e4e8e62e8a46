"""Follows packets through a decoder, to give each picture its timestamp and to notice losses."""

import av

from stages.media.demux._demuxer import is_hidden
from stages.media.demux._gop import NOT_OURS
from stages.media.demux._inspector import CodedFrame

# A packet that has given no frame this many packets later never will.
_LONGEST_DELAY = 128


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
