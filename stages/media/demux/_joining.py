"""Finds the leading frames of the keyframe at which a stream is joined."""

import contextlib
from collections.abc import Callable
from typing import Any

import av

from stages.media.demux._nal import NalSyntax
from stages.media.demux._streams import StreamFacts

_H264_IDR, _HEVC_LEADING = 5, range(6, 10)


class Joining:
    """Leading frames are stored after a keyframe and shown before it, so they need the GOP before.

    Timestamps tell them. FFmpeg gives the first packet of RTSP none, and then their headers do.

    Attributes:
        on_hidden: Is told of a number of leading frames.
        is_over: No later packet can be one.
    """

    def __init__(self, facts: StreamFacts, on_hidden: Callable[[int], None]) -> None:
        self.on_hidden = on_hidden
        self.is_over = not facts.reorders
        self._facts = facts
        self._has_begun = False
        self._pts: int | None = None

    def is_leading(self, packet: "av.Packet[Any]") -> bool:
        """It is shown the keyframe first, and then each later packet until it is over."""
        if not self._has_begun:
            self._has_begun, self._pts = True, packet.pts
            # The B-frames that come straight after an IDR picture may well be shown after it.
            if self._pts is None and self._facts.codec == "h264":
                self.is_over = self._first_slice(packet)[0] == _H264_IDR
            return False
        if self._pts is None:
            is_before = self._looks_leading(packet)
        elif packet.pts == self._pts:
            return False  # This is the keyframe's second field.
        else:
            is_before = packet.pts is not None and packet.pts < self._pts
        self.is_over = packet.is_keyframe or not is_before
        return not self.is_over

    def _looks_leading(self, packet: "av.Packet[Any]") -> bool:
        kind, second_byte = self._first_slice(packet)
        if self._facts.codec == "hevc":
            return kind in _HEVC_LEADING
        # A B-slice starts with first_mb_in_slice 0 and slice_type 1 or 6, as Exp-Golomb codes.
        return second_byte >> 4 == 0b1_010 or second_byte >> 2 == 0b1_00111

    def _first_slice(self, packet: "av.Packet[Any]") -> tuple[int, int]:
        """Return the type of its NAL unit and the byte after that, or zeros if there is none."""
        if self._facts.codec in ("h264", "hevc"):
            nal = NalSyntax(self._facts.codec, self._facts.extradata)
            with contextlib.suppress(IndexError):  # Its decoder will report the damage.
                for kind, unit in nal.head(memoryview(packet)):
                    if nal.is_slice(kind):
                        return kind, unit[1]
        return 0, 0
