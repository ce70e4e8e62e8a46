"""Finds the packets at which a new decoder gives the same frames as one that read all before.

A container's keyframe flag does not say so: it is also set on the start of a gradual refresh, and
on every packet by some muxers. So the packet's own headers are read.
"""

import re
from collections.abc import Callable, Iterator
from typing import Literal

import av

Entry = Literal["closed", "open"]
"""After an "open" one may come frames that are shown before it, and need the frames before."""

_INTRA = (
    *("mjpeg", "png", "bmp", "tiff", "webp", "jpeg2000", "exr", "dpx"),
    *("prores", "dnxhd", "dvvideo", "rawvideo"),
)
_START_CODE = re.compile(b"\0\0\1")


class EntryPoints:
    """Serves one stream, whose keyframes it is shown in order.

    Attributes:
        known: Whether it can read this codec, and each packet is one frame or `is_hidden`.
        needs_first_packet: A decoder may learn parameters or the encoder's quirks only there.
        sets_changed: The stream has new parameters. A decoder keeps such colour tags as they
            leave out, so its frames would then depend on which segments it had before.
        skips_unreferenced: Leaving out what the decoder calls non-reference frames is exact. In
            HEVC it is not, as a higher temporal layer may refer to them.
    """

    def __init__(self, codec: str, extradata: bytes, interlaced: bool) -> None:
        self._codec = codec
        # H.264 and HEVC may put each field in a packet of its own.
        by_fields = interlaced and codec in ("h264", "hevc")
        self.known = codec in ("h264", "hevc", *_READERS, *_INTRA) and not by_fields
        self.needs_first_packet = codec in ("h264", "hevc", "mpeg4")
        self.skips_unreferenced = codec in ("h264", "mpeg1video", "mpeg2video")
        self._prefix = 0  # the bytes of a NAL unit's length, or 0 where start codes divide them
        place = 4 if codec == "h264" else 21
        if extradata[:1] == b"\1" and len(extradata) > place:
            self._prefix = (extradata[place] & 3) + 1
        self._first_sets: list[bytes] | None = None
        self.sets_changed = False

    def kind(self, packet: "av.Packet[av.VideoStream]") -> Entry | None:
        if packet.has_sidedata("new_extradata") or packet.has_sidedata("palette"):
            self.known = False  # only the decoder that is given this packet hears of it
        if not self.known:
            return None
        try:
            if self._codec in _INTRA:
                return "closed"
            read = {"h264": self._h264, "hevc": self._hevc, **_READERS}[self._codec]
            return read(memoryview(packet))
        except IndexError:
            return None

    def is_hidden(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """Whether it is decoded only for later frames to refer to."""
        return packet.is_discard or (self._codec == "vp8" and not memoryview(packet)[0] & 0x10)

    def follows(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """Whether its own header shows that it comes after the keyframe that was stored before."""
        if not self._codec.startswith("mpeg"):
            return False
        return _picture_type(bytes(memoryview(packet)[:1024]), self._codec == "mpeg4") in ("I", "P")

    def may_be_empty(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """MPEG-4 has short packets that only repeat a frame, and decoders differ on them."""
        return self._codec == "mpeg4" and packet.size < 9

    def _h264(self, data: memoryview) -> Entry | None:
        sets, recovers = [], False
        for unit in self._units(data):
            kind = unit[0] & 31
            if kind in (7, 8):
                sets.append(bytes(unit))
            elif kind == 6:
                recovers = recovers or _recovers_at_once(bytes(unit[1:]))
            elif kind in (1, 5):
                return self._given(sets, "closed" if kind == 5 else "open" if recovers else None)
        return None

    def _hevc(self, data: memoryview) -> Entry | None:
        sets = []
        for unit in self._units(data):
            kind = unit[0] >> 1 & 63
            if kind in (33, 34):
                sets.append(bytes(unit))
            elif kind < 32:
                kinds: dict[int, Entry] = {19: "closed", 20: "closed", 21: "open"}
                return self._given(sets, kinds.get(kind))
        return None

    def _given(self, sets: list[bytes], entry: Entry | None) -> Entry | None:
        """Once the parameter sets have changed, an entry point must bring its own."""
        if self._first_sets is None:
            self._first_sets = sets
        elif sets and sets != self._first_sets:
            self.sets_changed = True
        return entry if sets or not self.sets_changed else None

    def _units(self, data: memoryview) -> Iterator[memoryview]:
        at, prefix = 0, self._prefix
        while prefix and at + prefix < len(data):
            size = int.from_bytes(data[at : at + prefix])
            yield data[at + prefix : at + prefix + size]
            at += prefix + size
        if not prefix:
            head = data[:8192]  # the first slice starts long before, and its end does not matter
            starts = [found.end() for found in _START_CODE.finditer(head)]
            for start, stop in zip(starts, [*starts[1:], len(head) + 3], strict=False):
                yield head[start : stop - 3]


def _recovers_at_once(messages: bytes) -> bool:
    """Look for a recovery point with recovery_frame_cnt 0 and exact_match_flag 1."""
    data, at = messages.replace(b"\0\0\3", b"\0\0"), 0
    while at + 2 < len(data):
        kind_and_size = [0, 0]
        for place in (0, 1):
            while data[at] == 255:
                kind_and_size[place] += 255
                at += 1
            kind_and_size[place] += data[at]
            at += 1
        if kind_and_size[0] == 6:
            return data[at] >> 6 == 3
        at += kind_and_size[1]
    return False


def _picture_type(head: bytes, is_mpeg4: bool) -> str:
    at = head.find(b"\0\0\1\xb6" if is_mpeg4 else b"\0\0\1\0")
    if not 0 <= at < len(head) - 5:
        return "?"
    return "IPBS"[head[at + 4] >> 6] if is_mpeg4 else "?IPB????"[head[at + 5] >> 3 & 7]


def _mpeg2(data: memoryview) -> Entry | None:
    head = bytes(data[:1024])
    has_sequence_header = b"\0\0\1\xb3" in head
    return "open" if has_sequence_header and _picture_type(head, False) == "I" else None


def _mpeg4(data: memoryview) -> Entry | None:
    return "open" if _picture_type(bytes(data[:1024]), True) == "I" else None


def _vp8(data: memoryview) -> Entry | None:
    return "closed" if data[0] & 0x11 == 0x10 else None


def _vp9(data: memoryview) -> Entry | None:
    # After the profile come show_existing_frame, frame_type and show_frame.
    flags = data[0] if data[0] & 0x30 == 0x30 else data[0] >> 1
    return "closed" if flags & 7 == 1 else None


def _av1(data: memoryview) -> Entry | None:
    at, has_sequence_header = 0, False
    while data[at] & 2:  # the unit has a size
        kind = data[at] >> 3 & 15
        at += 2 if data[at] & 4 else 1
        size = shift = 0
        while True:
            size, shift, at = size | (data[at] & 127) << shift, shift + 7, at + 1
            if data[at - 1] < 128:
                break
        if kind in (3, 6):  # a frame's header: not an existing frame, a keyframe, and shown
            return "closed" if has_sequence_header and data[at] >> 4 == 1 else None
        has_sequence_header = has_sequence_header or kind == 1
        at += size
    return None


_READERS: dict[str, Callable[[memoryview], Entry | None]] = {
    "mpeg1video": _mpeg2,
    "mpeg2video": _mpeg2,
    "mpeg4": _mpeg4,
    "vp8": _vp8,
    "vp9": _vp9,
    "av1": _av1,
}
