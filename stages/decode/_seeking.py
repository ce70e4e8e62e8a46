"""Passes over packets without reading them, in the containers where that is exact.

MP4 and Matroska have one rising clock and an index. Elsewhere a timestamp does not tell a frame's
time, since the clock may have jumped before it, so packets are read and only not decoded.
"""

import bisect
from functools import cached_property

from stages._errors import DecodeError
from stages.decode._demuxer import Demuxer, Packet

# No frame is shown more than this many places from where it is stored.
REORDERING = 17
# Matroska's index does not count frames. Reading on keeps `index` known, so short hops do that.
_LEAST_BLIND_SECONDS = 30


class Seeker:
    """With `keep_count`, it makes no seek that would leave the frames' indices unknown."""

    def __init__(self, demuxer: Demuxer, *, keep_count: bool) -> None:
        self._demuxer = demuxer
        self._is_mp4 = demuxer.format == "mov"
        seeks_blindly = demuxer.format == "matroska" and not keep_count
        self._usable = demuxer.can_seek and (self._is_mp4 or seeks_blindly)

    @property
    def total(self) -> int | None:
        """The frames that are shown, if the container lists them all."""
        if not (self._usable and self._is_mp4):
            return None
        listed = len(self._demuxer.stream.index_entries)
        return listed - len(self._table[1]) if listed == self._demuxer.stream.frames else None

    def towards(
        self, key: Packet, key_stamp: int, stamp: int | None, index: int | None
    ) -> tuple[Packet, int | None] | None:
        """Leave `key` for a later keyframe, before the frame with `stamp` or at `index`.

        Return None if nothing has moved. Otherwise return the keyframe that was reached and read,
        which at worst is `key` again, and how many frames are stored before it if that is known.
        """
        if not self._usable:
            return None
        demuxer = self._demuxer
        if self._is_mp4:
            return self._in_mp4(key, stamp, index)
        if stamp is None or (stamp - key_stamp) * demuxer.time_base < _LEAST_BLIND_SECONDS:
            return None
        if demuxer.seek(stamp):
            found = demuxer.read()
            while found is not None and not (found.is_keyframe and (found.pts or 0) >= key_stamp):
                found = demuxer.read()
            if found is not None and (found.pts or 0) <= stamp and demuxer.entry_points.kind(found):
                return found, None
        return self._back_to(key, key_stamp), None

    def _in_mp4(
        self, key: Packet, stamp: int | None, index: int | None
    ) -> tuple[Packet, int | None] | None:
        demuxer = self._demuxer
        entries = demuxer.stream.index_entries
        goal = index if stamp is None else entries.search_timestamp(stamp, any_frame=True)
        if goal is None or goal - REORDERING <= demuxer.position:
            return None
        keys, hidden = self._table
        place = keys[max(0, bisect.bisect_right(keys, goal - REORDERING * demuxer.reorders) - 1)]
        if place <= demuxer.position:
            return None
        here = keys[max(0, bisect.bisect_left(keys, demuxer.position) - 1)]
        if entries[here].pos != key.pos:
            return None
        found = self._read_entry(place)
        in_time = found is not None and (stamp is None or (found.pts or 0) <= stamp)
        if found is None or not (in_time and demuxer.entry_points.kind(found)):
            self._usable = False
            place = here
            if (found := self._read_entry(place)) is None:
                raise self._lost()
        return found, place - bisect.bisect_left(hidden, place)

    def _read_entry(self, place: int) -> Packet | None:
        demuxer = self._demuxer
        entry = demuxer.stream.index_entries[place]
        if not demuxer.seek(entry.timestamp):
            return None
        # FFmpeg allows for the delay of reordering, and so may land a keyframe early.
        while (packet := demuxer.read()) is not None and packet.pos != entry.pos:
            pass
        demuxer.position = place + 1
        return packet

    def _back_to(self, key: Packet, stamp: int) -> Packet:
        self._usable = False
        if self._demuxer.seek(stamp):
            while (packet := self._demuxer.read()) is not None:
                if packet.pos == key.pos:
                    return packet
        raise self._lost()

    def _lost(self) -> Exception:
        shown = self._demuxer.shown
        return self._demuxer.failure or DecodeError(f"cannot seek in {shown}: its index is wrong")

    @cached_property
    def _table(self) -> tuple[list[int], list[int]]:
        """The places of MP4's keyframes, and of the frames that its edit list hides."""
        flags = [entry.flags for entry in self._demuxer.stream.index_entries]
        return (
            [place for place, bits in enumerate(flags) if bits & 1] or [0],
            [place for place, bits in enumerate(flags) if bits & 2],
        )
