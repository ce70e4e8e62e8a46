"""The NAL units that packets of H.264 and HEVC are made of."""

import re
from collections.abc import Iterator

_START_CODE = re.compile(b"\0\0\1")
_SLICE_HEAD = 64  # This holds the header of a keyframe's slice.


class NalSyntax:
    """Splits the packets of one stream into units.

    Attributes:
        prefix: The bytes of the length before each unit, or 0 if start codes divide the units.
        parameter_sets: The types of the SPS and the PPS.
    """

    def __init__(self, codec: str, extradata: bytes) -> None:
        is_h264 = codec == "h264"
        self.parameter_sets = (7, 8) if is_h264 else (33, 34)
        self._shift, self._mask = (0, 31) if is_h264 else (1, 63)
        self._slices = range(1, 6) if is_h264 else range(32)
        self._ordinary = (1,) if is_h264 else range(10)
        at = 4 if is_h264 else 21
        has_lengths = extradata[:1] == b"\1" and len(extradata) > at
        self.prefix = (extradata[at] & 3) + 1 if has_lengths else 0

    def is_slice(self, kind: int) -> bool:
        return kind in self._slices

    def is_one_slice(self, data: memoryview) -> bool:
        """Whether the packet is a single slice of an ordinary picture, after its length."""
        if not (prefix := self.prefix) or int.from_bytes(data[:prefix]) + prefix != len(data):
            return False
        return data[prefix] >> self._shift & self._mask in self._ordinary

    def type_of(self, first_byte: int) -> int:
        return first_byte >> self._shift & self._mask

    def head(self, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Give the type and the bytes of each unit, up to and including the first slice.

        The end of that slice is not looked for, so its bytes may run on to the end of the packet.

        Raises:
            IndexError: The packet is malformed.
        """
        if prefix := self.prefix:
            at = 0
            while at < len(data):
                start = at + prefix
                at = start + int.from_bytes(data[at:start])
                yield (kind := self.type_of(data[start])), data[start:at]
                if kind in self._slices:
                    return
            if at > len(data):
                raise IndexError("a unit is longer than its packet")
            return
        found = _START_CODE.search(data)
        while found is not None:
            start = found.end()
            if (kind := self.type_of(data[start])) in self._slices:
                yield kind, data[start:]
                return
            found = _START_CODE.search(data, start)
            yield kind, data[start : None if found is None else found.start()]

    def headers_only(self, data: memoryview) -> bytes:
        """Return a well-formed packet with all but the first bytes of its first slice cut off."""
        units = [
            unit[:_SLICE_HEAD] if self.is_slice(kind) else unit for kind, unit in self.head(data)
        ]
        marks = [len(unit).to_bytes(self.prefix) if self.prefix else b"\0\0\1" for unit in units]
        return b"".join(mark + unit for mark, unit in zip(marks, units, strict=True))

    def has_parameter_sets(self, data: memoryview) -> bool:
        """Whether a well-formed packet brings both an SPS and a PPS."""
        return {kind for kind, _ in self.head(data)} >= set(self.parameter_sets)

    def ends_a_sequence(self, data: bytes | memoryview) -> bool:
        """Whether the last unit of an HEVC packet is an end of sequence or of bitstream."""
        before = (2).to_bytes(self.prefix) if self.prefix else b"\0\0\1"
        return bytes(data[-len(before) - 2 :]) in (before + b"\x48\1", before + b"\x4a\1")


def recovers_at_once(sei: memoryview) -> bool:
    """Look in an H.264 SEI unit for a recovery point from which every frame is exact."""
    data, at = bytes(sei[1:]).replace(b"\0\0\3", b"\0\0"), 0
    while at + 2 < len(data):
        type_and_size = [0, 0]
        for field in (0, 1):
            while data[at] == 255:
                type_and_size[field] += 255
                at += 1
            type_and_size[field] += data[at]
            at += 1
        if type_and_size[0] == 6:
            return data[at] >> 6 == 3  # recovery_frame_cnt is 0, and exact_match_flag is 1.
        at += type_and_size[1]
    return False
