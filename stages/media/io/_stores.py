"""Files in S3, in Google Cloud Storage or in any filesystem of pyarrow's."""

import functools
import io
import os
from typing import Any

from stages.media.io._passwords import URL, without_password
from stages.media.io._ranges import LONG_RUN, Reply
from stages.media.io._transfer import Phase, TransferError

STORE_SCHEMES = ("s3", "gs", "gcs")


class StoredFile:
    """The file at `location`: in `filesystem` if one is given, and else where its URL says."""

    def __init__(self, location: str, filesystem: Any) -> None:
        found = URL.match(location)
        path, bucket = location[found.end() :] if found else location, ""
        try:
            if found and filesystem is None:
                path, mark, settings = path.partition("?")
                bucket = found[0].lower() + path.partition("/")[0] + mark + settings
                filesystem = _filesystem_of(bucket, os.getpid())
                if "@" in path.partition("/")[0]:  # The bucket's name follows a login.
                    path = path.partition("@")[2]
            self._file = filesystem.open_input_file(path)
            self.size: int = self._file.size()
        except FileNotFoundError:
            raise TransferError("there is no such file", "missing") from None
        except (OSError, ValueError, NotImplementedError) as error:
            raise TransferError(str(error).replace(bucket, without_password(bucket))) from None
        self.header: dict[int, bytes] = {}

    def fetch(self, start: int, stop: int, phase: Phase) -> Reply:
        """pyarrow has its own timeouts and retries. It holds each range in memory."""
        try:
            data = self._file.read_at(min(stop - start, LONG_RUN // 2), start)
        except OSError as error:
            raise TransferError(str(error)) from error
        return Reply(io.BytesIO(data), start, start + len(data))

    def close(self) -> None:
        self._file.close()


@functools.lru_cache(64)
def _filesystem_of(bucket: str, _pid: int) -> Any:
    """Making one may take a request, to learn the region. A forked child needs its own."""
    try:
        from pyarrow import fs
    except ImportError:
        raise TransferError("object stores are read through pyarrow: pip install pyarrow") from None
    return fs.FileSystem.from_uri(bucket)[0]
