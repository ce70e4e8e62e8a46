"""The little of AV1's syntax that says whether a frame is shown, and whether it is referred to."""

from collections.abc import Iterator
from typing import NamedTuple

SEQUENCE_HEADER = 1
FRAME_HEADERS = (3, 6)
_KEY, _INTRA_ONLY, _SWITCH = 0, 2, 3
_CHOSEN_BY_EACH_FRAME = 2


def units(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Give the type and the payload of each OBU. Raise IndexError if the packet is malformed."""
    at = 0
    while at < len(data):
        header = data[at]
        at += 2 if header & 4 else 1
        size = len(data) - at
        if header & 2:
            size = shift = 0
            while True:
                size, shift, at = size | (data[at] & 127) << shift, shift + 7, at + 1
                if data[at - 1] < 128:
                    break
        if header & 0x81 or at + size > len(data):
            raise IndexError("an OBU is malformed")
        yield header >> 3 & 15, data[at : at + size]
        at += size


def unreferenced(packets: list[memoryview]) -> list[bool]:
    """Tell for each packet, from a keyframe on, whether leaving it out changes no other frame.

    All that a frame can inherit is in the eight reference slots, so this holds if it fills none.
    """
    sequence, answers = None, []
    for data in packets:
        verdicts = []
        try:
            for kind, payload in units(data):
                if kind == SEQUENCE_HEADER:
                    sequence = _read_sequence(_Bits(payload))
                    verdicts.append(False)
                elif kind in FRAME_HEADERS:
                    verdicts.append(
                        sequence is not None and _fills_no_slot(_Bits(payload), sequence)
                    )
        except IndexError:
            verdicts.append(False)
        answers.append(bool(verdicts) and all(verdicts))
    return answers


class _Sequence(NamedTuple):
    screen_content_tools: int
    integer_mv: int
    order_hint_bits: int


class _Bits:
    def __init__(self, data: memoryview) -> None:
        self._value, self._left = int.from_bytes(data[:32]), 8 * min(len(data), 32)

    def take(self, count: int = 1) -> int:
        self._left -= count
        if self._left < 0:
            raise IndexError("a header is cut short")
        return self._value >> self._left & (1 << count) - 1


def _read_sequence(bits: _Bits) -> _Sequence | None:
    """Return None for the rare kinds whose frame headers have further fields."""
    bits.take(4)  # seq_profile, still_picture
    if bits.take(2):  # reduced_still_picture_header, timing_info_present_flag
        return None
    has_display_delay = bits.take()
    if bits.take(5 + 12):  # It has several operating points, or layers.
        return None
    if bits.take(5) > 7:  # seq_level_idx
        bits.take()
    if has_display_delay and bits.take():
        bits.take(4)
    bits.take(bits.take(4) + bits.take(4) + 2)  # the largest width and height
    if bits.take():  # frame_id_numbers_present_flag
        return None
    bits.take(7)  # switches of coding tools
    if has_order_hint := bits.take():
        bits.take(2)
    screen_content_tools = _CHOSEN_BY_EACH_FRAME if bits.take() else bits.take()
    integer_mv = _CHOSEN_BY_EACH_FRAME if not screen_content_tools or bits.take() else bits.take()
    return _Sequence(screen_content_tools, integer_mv, bits.take(3) + 1 if has_order_hint else 0)


def _fills_no_slot(bits: _Bits, sequence: _Sequence) -> bool:
    if bits.take():  # show_existing_frame, which fills every slot if that frame is a keyframe
        return False
    frame_type, is_shown = bits.take(2), bits.take()
    if frame_type in (_KEY, _INTRA_ONLY, _SWITCH) or not is_shown:
        return False
    is_error_resilient = bits.take()
    bits.take()  # disable_cdf_update
    tools = sequence.screen_content_tools
    has_tools = bits.take() if tools == _CHOSEN_BY_EACH_FRAME else tools
    if has_tools and sequence.integer_mv == _CHOSEN_BY_EACH_FRAME:
        bits.take()
    bits.take(1 + sequence.order_hint_bits)  # frame_size_override_flag, order_hint
    if not is_error_resilient:
        bits.take(3)  # primary_ref_frame
    return bits.take(8) == 0  # refresh_frame_flags
