"""Gives `Packet` items back to the media core, as if they came from their container."""

from collections.abc import Callable
from typing import Any

import av

from stages._errors import TruncatedError
from stages.items._packet import MATRIX, Packet, add_side_data
from stages.media._opening import Opening
from stages.media.codec._codec import CodecTemplate
from stages.media.demux import _demuxer
from stages.media.demux._demuxer import PacketSource, hide
from stages.media.demux._joining import Joining
from stages.media.demux._refusals import SIZE_LIMIT


class PacketFeed(PacketSource):
    """One unbroken stretch of a connection's video packets. It cannot seek.

    Args:
        next_packet: Blocks, and returns the packet after those so far, or None at the source's end.

    Attributes:
        latest: The latest packet of the stretch that has been read.
        following: The packet that ended it, by coming after a gap or by another connection.
    """

    def __init__(self, first: Packet, next_packet: Callable[[], Packet | None]) -> None:
        opening: Opening = first._opening
        super().__init__(opening.shown, is_camera=opening.is_camera, is_local=True, can_seek=False)
        self.facts, self.quirks, self.is_paced = opening.facts, opening.quirks, opening.is_live
        self.opening, self.latest = opening, first
        self.following: Packet | None = None
        self._first = first
        self._next_packet = next_packet

    @property
    def reorder_depth(self) -> int:
        return self._first.stream.reorder_depth

    def new_template(self, *, deblock: bool, decoder: str | None) -> CodecTemplate:
        return _Template(self._first, deblock=deblock, decoder=decoder)

    def read(self) -> _demuxer.Packet | None:
        latest = packet = self.latest
        if self.position:
            found = None if self.ended or latest._ending else self._next_packet()
            is_next = found is not None and found.number == latest.number + 1
            if found is None or not is_next or found.connection != latest.connection:
                self.ended, self.following = True, self.following or found
                return None
            packet = self.latest = found
        self.position += 1
        coded: _demuxer.Packet = packet.to_av()
        if packet.is_discard:
            hide(coded)
        if (matrix := packet.stream.display_matrix) is not None:
            add_side_data(coded, "display_matrix", MATRIX.pack(*matrix))
        self._hide_if_leading(coded)
        return coded

    def join_late(self, on_hidden: Callable[[int], None]) -> None:
        """The first packet is a keyframe whose GOP before is missing."""
        self._joining = Joining(self.facts, on_hidden)

    def shortfall(self) -> TruncatedError | None:
        return None if self.reaches_the_end else TruncatedError(f"{self.shown} is cut short")

    @property
    def reaches_the_end(self) -> bool:
        return self.latest._ending == "whole"


class _Template(CodecTemplate):
    def __init__(self, first: Packet, *, deblock: bool, decoder: str | None) -> None:
        self._info = first.stream
        self._opening: Opening = first._opening
        self._decoder = decoder
        self._options = SIZE_LIMIT | ({} if deblock else {"skip_loop_filter": "all"})

    def new_context(self, threads: int) -> av.VideoCodecContext:
        context: Any = av.CodecContext.create(self._decoder or self._opening.decoder, "r")
        self._info._describe_to(context)
        for name, value in self._opening.settings:
            setattr(context, name, value)
        context.options = dict(self._options)
        context.thread_count, context.thread_type = threads, "AUTO"
        assert isinstance(context, av.VideoCodecContext)
        return context

    def close(self) -> None:
        pass
