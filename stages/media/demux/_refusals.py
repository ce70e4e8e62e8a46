"""Finds the true cause where FFmpeg would call a sound picture damaged."""

import struct

MAX_PIXELS = 8192 * 8192
# FFmpeg compares its limit with the size after rounding the width up for alignment.
SIZE_LIMIT = {"max_pixels": str(MAX_PIXELS + 64 * 8192)}
OVER_THE_LIMIT = f"over the limit of {MAX_PIXELS:,} pixels"

_JPEG_FRAME_HEADERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def refusal_of_size(width: int, height: int) -> str | None:
    if width * height <= MAX_PIXELS:
        return None
    return f"its frames are {width}x{height}, and the limit is {MAX_PIXELS:,} pixels"


def refusal_of_image(data: bytes) -> str | None:
    """Say why FFmpeg could not learn the size of this image file, if its header shows why."""
    if data[8:16] == b"WEBPVP8X" and len(data) > 20 and data[20] & 2:
        return "animated WebP is not supported by this PyAV; it needs PyAV 19 or later"
    if data[:4] == b"\x89PNG" and data[12:16] == b"IHDR" and len(data) >= 24:
        return refusal_of_size(*struct.unpack_from(">II", data, 16))
    at = 2 if data[:2] == b"\xff\xd8" else len(data)
    while at + 9 <= len(data) and data[at] == 0xFF:
        if data[at + 1] in _JPEG_FRAME_HEADERS:
            height, width = struct.unpack_from(">HH", data, at + 5)
            return refusal_of_size(width, height)
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None
