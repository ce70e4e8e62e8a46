"""Gives a video the pyarrow filesystem that a dataset was told to read from."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stages.decode._stage import Decode


@contextmanager
def opened(video: Decode, filesystem: Any) -> Iterator[Decode]:
    """Give `video` as it is, or a copy that looks for its path in `filesystem`."""
    if filesystem is not None:
        video = copy.copy(video)
        video._source = copy.copy(video._source)
        video._source.filesystem = filesystem
    yield video
