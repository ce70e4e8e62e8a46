"""What a scan of the packets gives: GOPs that decode apart, and perhaps a tail that does not."""

from collections.abc import Callable
from dataclasses import dataclass

from stages.media.demux._demuxer import Packet
from stages.media.demux._inspector import CodedFrame
from stages.media.demux._timeline import Timeline

# No frame is shown more than this many places from where it is stored.
REORDERING = 17

# These stand in place of a display position, for a packet that gives none of a GOP's own frames.
NOT_OURS = -1
"""Its frame is a neighbour's, or is hidden by an edit list. It may fail to decode."""
ONLY_REFERRED_TO = -2
"""It shows no frame, but later ones are wrong if it fails to decode."""


@dataclass(frozen=True, kw_only=True)
class Gop:
    """The frames from one entry point to the next, and the packets that it takes to decode them.

    Attributes:
        packets: In the order that they are stored.
        positions: Each packet's display position, counted from 0 in this GOP.
        borrowed: How many packets at the end are the next GOP's first. They are its entry point
            and its leading frames, which are shown as the last of this GOP.
        first_index: The number of frames before it, if that is known.
        indices: Each frame's index, in display order. So are `times` and `keyframes`.
        has_true_order: The positions are right. Otherwise the timestamps say nothing of the
            order, and only the decoder can tell which packet's frame is shown when.
        is_first: It starts with the stream's first entry point.
        is_last: Its last packet is the stream's last.
        needs_new_decoder: The stream's parameter sets have changed by its end.
    """

    packets: list[Packet]
    positions: list[int]
    borrowed: int
    first_index: int | None
    indices: list[int | None]
    times: list[float]
    keyframes: list[bool]
    has_true_order: bool
    is_first: bool
    is_last: bool
    needs_new_decoder: bool


@dataclass(frozen=True, kw_only=True)
class SequentialTail:
    """All that remains of a stream. Its frames are placed as they come out of the decoder.

    Attributes:
        borrowed: Its entry point and that one's leading frames, if the last GOP has shown those.
        read: Blocks, and returns the packet after those, and then each later one, and then None.
        timeline: Goes on from the last GOP.
        is_cut: After the last packet, tells whether frames may have been cut off the end. It is
            told whether the timestamps would show that as a gap.
        is_first: No GOP came before it.
        needs_new_decoder: The stream's parameter sets changed before it.
    """

    borrowed: list[CodedFrame]
    read: Callable[[], CodedFrame | None]
    timeline: Timeline
    is_cut: Callable[[bool], bool]
    is_first: bool
    needs_new_decoder: bool
