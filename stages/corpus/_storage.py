"""Opens videos in object stores, through pyarrow."""

import copy
import functools
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyarrow import fs

from stages._errors import DecodeError, SourceNotFoundError
from stages.decode._stage import Decode
from stages.media.io._passwords import URL
from stages.media.io._source import Source

_STORES = ("s3", "gs", "gcs")
# Each read is a request, and FFmpeg reads 32 kB at a time.
_BUFFER = 2_000_000


@contextmanager
def opened(video: Decode, filesystem: Any) -> Iterator[Decode]:
    """Give `video` as it is, or a twin that reads the open object."""
    location = video._source.location
    found = URL.match(location or "")
    in_store = found[1].lower() in _STORES if found else filesystem is not None
    if location is None or not in_store:
        yield video
        return
    try:
        path = location[found.end() :] if found else location
        if found and filesystem is None:
            path, mark, settings = path.partition("?")
            bucket = path.partition("/")[0]
            filesystem = _filesystem_of(found[0] + bucket + mark + settings)
        file = io.BufferedReader(filesystem.open_input_file(path), _BUFFER)
    except FileNotFoundError:
        raise SourceNotFoundError(f"cannot open {video.name!r}: there is no such file") from None
    except (OSError, ValueError) as error:
        raise DecodeError(f"cannot open {video.name!r}: {error}") from error
    with file:
        twin = copy.copy(video)
        twin._source = Source("Decode", file)
        twin._source.name = video._source.name
        yield twin


@functools.lru_cache(64)
def _filesystem_of(bucket: str) -> Any:
    """Making one may take a request, to learn the bucket's region."""
    return fs.FileSystem.from_uri(bucket)[0]
