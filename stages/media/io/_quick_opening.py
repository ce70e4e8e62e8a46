"""Opens an H.264 movie without the picture that FFmpeg would decode in order to describe it.

That picture is a keyframe, which costs as much as several ordinary frames. FFmpeg learns all that
it wants from the headers before it, so its decoder is refused the memory for the picture itself.
"""

import re
import struct
from collections.abc import Callable

import av.logging
from av.container import InputContainer

from stages._errors import DecodeError
from stages.media.io._bytes import SeekableFile
from stages.media.io._target import Target

# The decoder must open, or FFmpeg forgets the container's side data, such as a rotation. So it is
# told of a size that is within its limit, and meets the true one only in the first packet.
_NO_PICTURES = {"video_size": "128x128", "max_pixels": str(128 * 128)}
# This matches the description of an H.264 track, and gives its width and height.
_H264_ENTRY = re.compile(rb"stsd.{12}avc[13].{24}(..)(..)", re.DOTALL)
# The index of a longer movie takes more time to read again than the picture takes to decode.
_MOST_INDEX_BYTES = 256_000
# The index comes within this many boxes, and names its first track's codec within this many bytes.
_MOST_BOXES, _CODEC_WITHIN = 8, 2048


def open_quickly(
    target: Target, open_with: Callable[[dict[str, str]], InputContainer]
) -> InputContainer | None:
    """Return the container, or None if it must be opened as usual.

    Args:
        open_with: Opens `target`, and gives these further options to FFmpeg's decoders.
    """
    # Looking for the index of a remote file could take further requests.
    if target.kind != "local" or not isinstance(file := target.file, SeekableFile):
        return None
    entry = _H264_ENTRY.search(_start_of_index(file))
    file.seek(0)
    if entry is None:
        return None
    try:
        with av.logging.Capture():  # FFmpeg logs the refusal as an error.
            container = open_with(_NO_PICTURES)
    except DecodeError:
        pass
    else:
        if _is_fully_described(container, *map(int.from_bytes, entry.groups())):
            return container
        container.close()
    file.seek(0)
    return None


def _start_of_index(file: SeekableFile) -> bytes:
    """Return the first bytes of a movie's `moov` box, if it has a short one."""
    at = 0
    for _ in range(_MOST_BOXES):
        file.seek(at)
        if len(header := file.read(16)) < 16:
            break
        size, kind, long_size = struct.unpack(">I4sQ", header)
        if kind == b"moov":
            return file.read(_CODEC_WITHIN) if size <= _MOST_INDEX_BYTES else b""
        if not (at or kind == b"ftyp"):
            break
        at += long_size if size == 1 else size
    return b""


def _is_fully_described(container: InputContainer, width: int, height: int) -> bool:
    if len(videos := container.streams.video) != 1 or (codec := videos[0].codec_context) is None:
        return False
    # A decoder that knows the container's size would crop the pictures to it.
    if (
        codec.name != "h264"
        or codec.format is None
        or (codec.width, codec.height) != (width, height)
    ):
        return False
    # While FFmpeg waits for another stream's first packet, it decodes further pictures. Those may
    # show B-frames that no header has declared. The Baseline profiles have none.
    is_baseline = "Baseline" in (codec.profile or "")
    return len(container.streams) == 1 or bool(codec.has_b_frames) or is_baseline
