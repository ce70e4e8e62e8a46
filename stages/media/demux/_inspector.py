"""Reads from a packet's own headers what its container does not say, or says wrongly.

An entry point is a packet from which a new decoder gives the same frames as one that has read all
before it. A container's keyframe flag does not say so: it is also set on the start of a gradual
refresh, and on every packet by some muxers. Nor does every packet show a frame.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from stages.media.demux import _av1
from stages.media.demux._demuxer import Packet, is_hidden
from stages.media.demux._nal import NalSyntax, recovers_at_once
from stages.media.demux._streams import StreamFacts

Entry = Literal["closed", "open"]
"""Leading frames may follow an open one. They are shown before it, and need the GOP before."""

_INTRA_ONLY = (
    *("mjpeg", "png", "bmp", "tiff", "webp", "jpeg2000", "exr", "dpx"),
    *("prores", "dnxhd", "dvvideo", "rawvideo"),
)
_HEVC_ENTRIES: dict[int, Entry] = {19: "closed", 20: "closed", 21: "open"}
HEVC_BROKEN_LINKS, HEVC_SEQUENCE_ENDS, HEVC_CRA = (16, 17, 18), (36, 37), 21


class CodedFrame(NamedTuple):
    """A packet, with what was found out about it.

    Attributes:
        pts: The packet's best timestamp.
        entry: The kind of entry point that it is, if it is one.
        hidden: It shows no frame, though later frames may refer to it.
    """

    packet: Packet
    pts: int | None
    entry: Entry | None
    hidden: bool


class Inspector:
    """Is shown the packets of one stream, in the order that they are stored.

    Attributes:
        predictable: So far, the headers tell exactly which frames a decoder will give.
        parameters_changed: The stream has sent parameter sets other than its first. A decoder
            keeps such colour tags as they leave out, so it must not be used again after a seek.
        needs_first_packet: A decoder may learn parameters, or the encoder's quirks, only there.
        hides_frames: A packet has been seen that is hidden by its headers, not by an edit list.
        least_size: A shorter packet may only repeat a frame, as in MPEG-4. Decoders differ on that.
        nal: The syntax of the packets, in H.264 and HEVC.
    """

    def __init__(self, facts: StreamFacts) -> None:
        self._codec = codec = facts.codec
        self._extradata, self._reorders = facts.extradata, facts.reorders
        self.nal = NalSyntax(codec, facts.extradata) if codec in ("h264", "hevc") else None
        # H.264 and HEVC may put each field in a packet of its own.
        by_fields = facts.interlaced and self.nal is not None
        self.predictable = codec in ("h264", "hevc", *_READERS, *_INTRA_ONLY) and not by_fields
        self.needs_first_packet = codec in ("h264", "hevc", "mpeg4")
        self.parameters_changed = self.hides_frames = False
        self.least_size = 9 if codec == "mpeg4" else 0
        self._first_parameters: list[bytes] | None = None
        self._after_sequence_end = False
        self._latest_key_has_parameters = True

    def inspect(self, packet: Packet, pts: int | None) -> CodedFrame:
        is_key = packet.is_keyframe
        if is_key and (packet.has_sidedata("new_extradata") or packet.has_sidedata("palette")):
            self.predictable = False  # Only the decoder that is given this packet hears of it.
        entry: Entry | None = None
        hidden = False
        try:
            if (nal := self.nal) is not None:
                data = memoryview(packet)
                # Most packets are one slice, so this saves a third of a scan's time.
                if is_key or self._after_sequence_end or not nal.is_one_slice(data):
                    entry, hidden = self._read_units(nal, data, is_key)
            elif (read := _READERS.get(self._codec)) is not None:
                entry, hidden = read(memoryview(packet))
            elif self._codec in _INTRA_ONLY:
                entry = "closed"
        except IndexError:
            pass  # The packet is damaged, which its decoder will report.
        self.hides_frames |= hidden
        if not (is_key and self.predictable):
            entry = None
        return CodedFrame(packet, pts, entry, hidden or is_hidden(packet))

    def resume(self, parameters_changed: bool) -> None:
        """After a seek, go on as from an entry point that was reached in this state."""
        self.predictable, self.parameters_changed = True, parameters_changed
        self._after_sequence_end = False

    def are_new(self, parameters: Sequence[bytes]) -> bool:
        """Whether these parameter sets differ from those that the stream began with."""
        first = self._first_parameters
        return any(
            each not in first if first else each not in self._extradata for each in parameters
        )

    def is_worth_skimming(self, *, is_local: bool) -> bool:
        """Whether a seek should look at the keyframes that it passes over.

        Each look at a remote source is a request. So there it takes a sign that parameter sets are
        sent only now and then: the first keyframe has them, and the latest has none.
        """
        return is_local or (bool(self._first_parameters) and not self._latest_key_has_parameters)

    def is_never_leading(self, packet: Packet) -> bool:
        """Whether its own header shows that it is shown after the keyframe stored before it."""
        if not self._codec.startswith("mpeg"):
            return False
        return _picture_type(bytes(memoryview(packet)[:1024]), self._codec == "mpeg4") in ("I", "P")

    def _read_units(
        self, nal: NalSyntax, data: memoryview, is_key: bool
    ) -> tuple[Entry | None, bool]:
        parameters, recovers, kind = [], False, -1
        is_h264, is_spliced = self._codec == "h264", self._after_sequence_end
        for kind, unit in nal.head(data):
            if kind in nal.parameter_sets:
                parameters.append(bytes(unit).rstrip(b"\0"))
            elif is_h264:
                recovers = recovers or (is_key and kind == 6 and recovers_at_once(unit))
            elif kind in HEVC_SEQUENCE_ENDS:
                is_spliced = True
        if is_key:
            self._latest_key_has_parameters = bool(parameters)
        if self._first_parameters is not None:
            self.parameters_changed = self.parameters_changed or self.are_new(parameters)
        elif is_key:
            self._first_parameters = parameters
        if not nal.is_slice(kind):
            self._after_sequence_end = is_spliced
            return None, kind in (range(6, 13) if is_h264 else range(32, 41))
        entry: Entry | None
        if is_h264:
            entry = "closed" if kind == 5 else "open" if recovers else None
        else:
            entry, self._after_sequence_end = _HEVC_ENTRIES.get(kind), nal.ends_a_sequence(data)
            # At a splice, a decoder drops the leading frames, and may drop frames that it holds.
            drops_prior = self._reorders and kind in (19, 20) and unit[2] & 0x40
            if kind in HEVC_BROKEN_LINKS or (is_spliced and kind == HEVC_CRA) or drops_prior:
                self.predictable = False
        # Once the parameter sets have changed, an entry point must bring its own.
        return (entry if parameters or not self.parameters_changed else None), False


def _picture_type(head: bytes, is_mpeg4: bool) -> str:
    at = head.find(b"\0\0\1\xb6" if is_mpeg4 else b"\0\0\1\0")
    if not 0 <= at < len(head) - 5:
        return "?"
    return "IPBS"[head[at + 4] >> 6] if is_mpeg4 else "?IPB????"[head[at + 5] >> 3 & 7]


# Each of these returns the kind of entry point, and whether the packet is hidden.


def _mpeg2(data: memoryview) -> tuple[Entry | None, bool]:
    head = bytes(data[:1024])
    has_sequence_header = b"\0\0\1\xb3" in head
    return ("open" if has_sequence_header and _picture_type(head, False) == "I" else None), False


def _mpeg4(data: memoryview) -> tuple[Entry | None, bool]:
    return ("open" if _picture_type(bytes(data[:1024]), True) == "I" else None), False


def _vp8(data: memoryview) -> tuple[Entry | None, bool]:
    return ("closed" if data[0] & 0x11 == 0x10 else None), not data[0] & 0x10


def _vp9(data: memoryview) -> tuple[Entry | None, bool]:
    # A superframe holds several frames, and ends in the list of their sizes.
    starts, marker = [0], data[-1]
    width, count = (marker >> 3 & 3) + 1, (marker & 7) + 1
    if marker >> 5 == 6 and data[(at := len(data) - width * count - 1) - 1] == marker:
        for size in range(at, at + width * (count - 1), width):
            starts.append(starts[-1] + int.from_bytes(data[size : size + width], "little"))
    heads = [data[start] for start in starts]
    if any(head >> 6 != 2 for head in heads):
        return None, False
    # After the profile come show_existing_frame, frame_type and show_frame.
    flags = [(head if head & 0x30 == 0x30 else head >> 1) & 7 for head in heads]
    return ("closed" if flags[0] == 1 else None), not any(bits & 5 for bits in flags)


def _av1_packet(data: memoryview) -> tuple[Entry | None, bool]:
    has_sequence_header, heads = False, list[int]()
    for kind, payload in _av1.units(data):
        if kind == _av1.SEQUENCE_HEADER:
            if payload[0] & 8:  # A still picture's frame header has none of these flags.
                return "closed", False
            has_sequence_header = has_sequence_header or not heads
        elif kind in _av1.FRAME_HEADERS:
            heads.append(payload[0] >> 4)  # show_existing_frame, frame_type and show_frame
    is_entry = has_sequence_header and heads[:1] == [1]
    return ("closed" if is_entry else None), bool(heads) and not any(bits & 9 for bits in heads)


_READERS: dict[str, Callable[[memoryview], tuple[Entry | None, bool]]] = {
    "mpeg1video": _mpeg2,
    "mpeg2video": _mpeg2,
    "mpeg4": _mpeg4,
    "vp8": _vp8,
    "vp9": _vp9,
    "av1": _av1_packet,
}
