"""Decodes planned segments."""

from collections.abc import Iterator

import av

from stages.decode._account import Account
from stages.decode._codec import NO_PICTURE, Codec
from stages.decode._demuxer import Demuxer, Packet
from stages.decode._frames import FrameMaker
from stages.decode._planner import Segment
from stages.items._frame import Frame


class SegmentDecoder:
    """Takes the tickets of one segment off it, as their frames are made or found damaged."""

    def __init__(
        self, segment: Segment, demuxer: Demuxer, codec: Codec, maker: FrameMaker, account: Account
    ) -> None:
        self._segment = segment
        self._demuxer = demuxer
        self._codec = codec
        self._maker = maker
        self._account = account
        self._error: av.FFmpegError | None = None
        self._by_rank = False

    def frames(self, *, threaded: bool) -> Iterator[Frame | None]:
        """Give the wanted frames, and None in between, so that the caller can stop anywhere.

        Frame threads report an error some packets late, and may lose frames after it. So if
        `threaded`, this ends at the first sign of damage, and leaves the rest for another try.
        """
        segment, wanted, account = self._segment, self._segment.wanted, self._account
        rank = segment.ranks.start - 1
        for picture in self._pictures(threaded):
            if picture is None or (own := picture.pts) is None or own not in segment.ranks:
                yield None
                continue
            rank = max(rank + 1, own) if self._by_rank else rank + 1
            is_corrupt = picture.is_corrupt
            if threaded and (is_corrupt or wanted[0].rank < rank):
                return
            while wanted and wanted[0].rank < rank:
                self._missed(wanted.popleft().time)
            if not wanted:
                return
            if picture.key_frame:
                self._maker.look_again()
            ticket = wanted.popleft() if wanted[0].rank == rank else None
            if is_corrupt and own != segment.last:
                account.damage((ticket or wanted[0]).time, None, int(ticket is not None))
            elif ticket is not None:
                account.last_is_damaged |= is_corrupt
                yield self._maker.make(picture, ticket.index_, ticket.time)
            else:
                yield None
            if not wanted:
                return
        while wanted and not threaded:
            self._missed(wanted.popleft().time)

    def _pictures(self, threaded: bool) -> Iterator[av.VideoFrame | None]:
        segment, codec = self._segment, self._codec
        packets, spare = self._needed()
        # Counting frames survives timestamps in a wrong order, but not frames that are left out.
        self._by_rank = segment.ranked and (bool(spare) or not self._demuxer.reorders)
        skips = spare and self._demuxer.entry_points.skips_unreferenced
        for packet in packets:
            if skips:
                codec.context.skip_frame = "NONREF" if packet.pts in spare else "DEFAULT"
            if (pictures := codec.decode(packet)) is not None:
                yield from pictures or NO_PICTURE
            elif threaded:
                return
            elif packet.pts in segment.ranks:
                self._by_rank = segment.ranked
                if packet.pts == segment.last:
                    self._account.last_is_damaged, self._account.cause = True, codec.error
                    continue
                self._error = codec.error
                if self._account.raises:  # what the decoder holds may come before the damage
                    break
        yield from codec.decode(None) or ()

    def _needed(self) -> tuple[list[Packet], set[int]]:
        """Return the packets to decode, and the ranks that matter only if they are referred to."""
        segment, packets = self._segment, self._segment.packets
        if not segment.ranked or len(segment.wanted) == len(segment.ranks):
            return packets, set()
        wanted = {ticket.rank for ticket in segment.wanted}
        last = max(place for place, packet in enumerate(packets) if packet.pts in wanted)
        return packets[: last + 1], set(segment.ranks) - wanted

    def _missed(self, time: float) -> None:
        account = self._account
        if self._error is not None:
            account.damage(time, self._error)
            return
        account.count("failed", 1)
        if not account.last_is_damaged:
            account.mention(f"{self._demuxer.shown} gave no frame at {time:.3f} s")
