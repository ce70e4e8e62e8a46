"""Tells from a file's first bytes how FFmpeg must be given it.

FFmpeg goes by the suffix where the bytes leave it in doubt, and reads some formats only from a file
that can seek. Bytes and streams have neither, and must give the same frames as a path.
"""

import os
import re
import struct
from collections.abc import Callable

Peek = Callable[[int], bytes]

HEAD_SIZE = 64
HLS = b"#EXTM3U"
_PLAYLIST = re.compile(rb"\s*(\xef\xbb\xbf)?(#EXTM3U|ffconcat |v=0\s|(<\?xml[^>]*>\s*)?<MPD)")

JPEG = b"\xff\xd8\xff"
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jps", ".mpo")
_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_APP2 = 0xE2
# Images that FFmpeg knows only by their suffix. It never overrules another format's signature.
_SUFFIXES = {
    ".pam": re.compile(rb"P7\s"),
    ".tga": re.compile(
        rb".(\0[\x02\x03\x0a\x0b]\0{5}|\x01[\x01\x09].{5}).{8}[\x08\x0f\x10\x18\x20]", re.S
    ),
}
# FFmpeg has no parser that finds where a TIFF, EXR, DDS, Sun, SGI, PCX or PSD image ends.
_UNDELIMITED = re.compile(
    rb"II\*\0|MM\0\*|v/1\x01|DDS |\x59\xa6\x6a\x95|\x01\xda[\0\x01][\x01\x02]"
    rb"|\x0a[\0-\x05]\x01[\x01\x02\x04\x08]|8BPS"
)
_RAW_SUFFIXES = (".yuv", ".rgb", ".cif", ".qcif", ".y")  # Their pixels may look like a signature.
_BOXES_BEFORE_MEDIA = (b"ftyp", b"free", b"skip", b"wide", b"uuid", b"pdin")
_EBML, _SEGMENT, _ASF = b"\x1a\x45\xdf\xa3", 0x18538067, b"\x30\x26\xb2\x75"
_FLV_LENGTH = re.compile(rb"\0\x08filesize\0(.{8})", re.S)
_ASF_LENGTH = re.compile(rb"\xa1\xdc\xab\x8c\x47\xa9.{34}(.{8}).{40}(.)", re.S)
_HEADER_BYTES = 1024
_LONGEST_HEADER = 1 << 20
_LARGEST_MJPEG_FRAME = 1 << 24


def is_playlist(peek: Peek) -> bool:
    """Whether the file only names other files or addresses."""
    return bool(_PLAYLIST.match(peek(HEAD_SIZE)))


def suffix_for(peek: Peek, name: str, format_name: str | None) -> str:
    """Return the suffix to show FFmpeg: the one in `name`, unless the bytes know better."""
    head, given = peek(HEAD_SIZE), os.path.splitext(name)[1]
    given = given if given[1:].isalnum() else ""
    if format_name not in (None, "image2") or given.lower() in _RAW_SUFFIXES:
        return given
    if head.startswith(JPEG):
        return _jpeg_suffix(peek, given)
    return next((suffix for suffix, signature in _SUFFIXES.items() if signature.match(head)), given)


def needs_seeking(peek: Peek, name: str, format_name: str | None) -> bool:
    """Whether a stream has to be copied to a file before FFmpeg can read it."""
    if format_name not in (None, "image2"):
        return _has_index_last(peek)
    head, suffix = peek(HEAD_SIZE), suffix_for(peek, name, format_name).lower()
    if head.startswith(JPEG):
        return suffix in _JPEG_SUFFIXES
    return suffix in _SUFFIXES or bool(_UNDELIMITED.match(head)) or _has_index_last(peek)


def declared_length(peek: Peek) -> int:
    """Return the bytes that a Matroska, AVI, FLV or ASF file says it has, or else 0."""
    head = peek(HEAD_SIZE)
    if head.startswith(_EBML):
        _, start, size = ebml_element(head, 0)
        kind, start, size = ebml_element(peek(min(start + size, _HEADER_BYTES) + 12), start + size)
        return start + size if kind == _SEGMENT and size else 0
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        size = int.from_bytes(head[4:8], "little", signed=True)  # A pipe's muxer leaves -1 or 0.
        return 8 + size if size > 0 else 0
    if head.startswith(b"FLV") and (found := _FLV_LENGTH.search(peek(_HEADER_BYTES))):
        (length,) = struct.unpack(">d", found[1])
        return int(length) if 0 < length < 2**62 else 0
    if head.startswith(_ASF) and (found := _ASF_LENGTH.search(peek(_HEADER_BYTES))):
        is_broadcast = found[2][0] & 1
        return 0 if is_broadcast else int.from_bytes(found[1], "little")
    return 0


def ebml_element(data: bytes, at: int) -> tuple[int, int, int]:
    """Return the id of Matroska's element at `at`, and its content's start and size, or 0."""
    fields = []
    for _ in range(2):
        width = 9 - data[at].bit_length() if at < len(data) else 1
        fields.append(int.from_bytes(data[at : at + width]))
        at += width
    unknown = (1 << 7 * width) - 1  # A live muxer leaves all the bits of a size set.
    return fields[0], at, (fields[1] & unknown) % unknown


def _jpeg_suffix(peek: Peek, given: str) -> str:
    """FFmpeg reads one picture from a ".jpg", and every picture from a JPEG with no such suffix."""
    at = 2
    while at < _LONGEST_HEADER and len(segment := peek(at + 10)[at:]) == 10 and segment[0] == 0xFF:
        if segment[1] == _APP2 and segment[4:8] == b"MPF\0":
            return ".jpg"  # A photo, which declares that a gain map or a preview follows it.
        if segment[1] in _FRAME_HEADERS:
            is_mjpeg = given.lower() in _JPEG_SUFFIXES and _recurs(peek, segment, at + 10)
            return "" if is_mjpeg else given
        at += 2 + int.from_bytes(segment[2:4])
    return given


def _recurs(peek: Peek, frame_header: bytes, start: int) -> bool:
    """Whether another picture of the same size follows."""
    size = start
    while size < _LARGEST_MJPEG_FRAME:
        size *= 4
        data = peek(size)
        if data.find(frame_header, start) >= 0:
            return True
        if len(data) < size:
            break
    return False


def _has_index_last(peek: Peek) -> bool:
    """Whether it is an MP4 whose frames come before the table that says where they are."""
    at = 0
    while at < _LONGEST_HEADER:
        box = peek(at + 8)[at:]
        size, kind = int.from_bytes(box[:4]), box[4:]
        if kind not in _BOXES_BEFORE_MEDIA or size < 8:
            return kind == b"mdat"
        at += size
    return True
