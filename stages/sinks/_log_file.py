"""A file of JSON Lines that runs add to, under its own name. Everything here blocks."""

import json
import logging
import mmap
import os
import re
from pathlib import Path

from streamkit import InputError

_log = logging.getLogger("streamkit")
# The start of a line of ours. A loss of power can leave zeros after it, or in its place.
_TORN_LINE = re.compile(rb'(?:[-\[{"][ -~]*|[a-z]{1,4}|[0-9][-+.e0-9]*)?\0*')


def prepare_log(path: Path) -> None:
    """Create the file, or see to it that it ends with a whole line."""
    with path.open("a+b") as file:
        if not (size := file.seek(0, os.SEEK_END)):
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = data.rfind(b"\n") + 1
            last_whole = data[data.rfind(b"\n", 0, max(0, end - 1)) + 1 : end]
            rest = data[end:]
        is_whole = _is_json(rest)
        if not (_is_json(last_whole) and (is_whole or _TORN_LINE.fullmatch(rest))):
            raise InputError(
                f"JsonLinesSink cannot append to {str(path)!r}: it does not end in lines of JSON "
                "in UTF-8"
            )
        if not is_whole:
            _log.warning("%r ended in a torn line; its %d bytes are cut off", str(path), size - end)
            file.truncate(end)
        elif rest.decode("utf-8-sig"):
            file.write(b"\n")


def append_to_log(path: Path, lines: bytes) -> None:
    """Add all of `lines`, or after an error none.

    The file is opened each time, so that a new one is started when the old one is moved away.
    """
    with path.open("ab", buffering=0) as file:
        written = 0
        try:
            while written < len(lines):
                written += file.write(lines[written:])
        except OSError as error:
            if written:
                file.truncate(file.tell() - written)
            error.filename = str(path)
            raise


def _is_json(line: bytes) -> bool:
    """Whether the line is JSON, or blank."""
    try:
        json.loads(line.decode("utf-8-sig").strip() or "null")
    except ValueError:
        return False
    return True
