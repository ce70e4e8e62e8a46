"""What an earlier run stored, so that a resumed sink writes each row once.

A row is known by its source and its time. Its index would not do, since a seek can leave that
unknown. Rows that share both, such as a frame's tiles, are told apart by their order. A live
source never gives a frame again, so its rows are always new.
"""

import contextlib
import json
import logging
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Never, TypeVar

import numpy as np
from numpy.typing import NDArray

from stages._arguments import is_number
from stages.items._info import FrameInfo
from stages.media.write._partial_file import PartialFile, has_data, partial_of, refuse_to_replace
from streamkit import InputError, StageContext, UsageError

T = TypeVar("T")


class RowKey(NamedTuple):
    source: str
    time: float
    is_live: bool

    @classmethod
    def of(cls, info: FrameInfo) -> "RowKey":
        return cls(info.source, info.time, info.wall_time is not None)


_log = logging.getLogger("streamkit")
# The start of a line of ours. A loss of power can leave zeros after it.
_TORN_LINE = re.compile(rb"[ -~]*\0*")
# Different videos get these names: all bytes, all streams, and URLs that differ only in a secret.
_SHARED_NAME = re.compile(r"(bytes|stream)(#\d+)?|.*://.*\*\*\*.*")


def file_to_resume(path: Path, overwrite: bool) -> Path | None:
    """Return the partial file, or else a finished one that is not to be replaced, or else None."""
    if has_data(partial := partial_of(path)):
        if not overwrite:
            refuse_to_replace(path)
        return partial
    return path if path.is_file() and not overwrite else None


def check_resumes(sink: str, resume: bool) -> None:
    if not resume:
        raise UsageError(f"{sink}: stopped_at() needs resume=True; without it a run starts afresh")


def cannot_resume(sink: str, path: Path, cause: str) -> InputError:
    return InputError(f"{sink} cannot resume {str(path)!r}: {cause}")


def key_of(record: Any) -> RowKey | None:
    """Return the source and time of the first object in a line's JSON that has both."""
    if isinstance(record, dict):
        if isinstance(record.get("source"), str) and is_number(record.get("time")):
            is_live = is_number(record.get("wall_time"))
            return RowKey(record["source"], float(record["time"]), is_live)
        record = list(record.values())
    if not isinstance(record, list):
        return None
    return next(filter(None, (key_of(v) for v in record if isinstance(v, dict | list))), None)


class StoredRows:
    """The rows that a file of JSON Lines lists. It keeps 12 bytes for each frame.

    Attributes:
        path: The file, or None if there is none to resume.
        count: The number of rows.
        offered: How many rows `passing_over` has been shown.
        passed_over: How many of those were stored already.
    """

    def __init__(self) -> None:
        self.path: Path | None = None
        self.count = self.offered = self.passed_over = 0
        self._size = 0
        self._lacks_newline = False
        # For each source: its times, sorted, and how many rows at each have yet to come again.
        self._times: dict[str, NDArray[np.float64]] = {}
        self._awaited: dict[str, NDArray[np.int32]] = {}

    @classmethod
    def read(
        cls,
        sink: str,
        path: Path,
        *,
        is_partial: bool,
        most: float = math.inf,
        visit: Callable[[Any], None] = lambda record: None,
    ) -> "StoredRows":
        """Read up to `most` rows, and show each to `visit`, which may raise a `ValueError`."""
        rows = cls()
        rows.path = path
        times: dict[str, array[float]] = defaultdict(lambda: array("d"))
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if rows.count >= most:
                    break
                if line.strip():
                    try:
                        record = json.loads(line.decode("utf-8-sig"))
                    except ValueError as error:
                        if is_partial and _TORN_LINE.fullmatch(line):
                            break
                        cause = f"line {number} is not JSON in UTF-8 ({error})"
                        raise cannot_resume(sink, path, cause) from None
                    try:
                        if (key := key_of(record)) is None:
                            raise ValueError('has no "source" with a "time" in seconds')
                        visit(record)
                    except ValueError as error:
                        raise cannot_resume(sink, path, f"line {number} {error}") from None
                    times[key.source].append(key.time)
                    rows.count += 1
                rows._size += len(line)
                rows._lacks_newline = not line.endswith(b"\n")
        for source, each in times.items():
            rows._times[source], counts = np.unique(np.asarray(each), return_counts=True)
            rows._awaited[source] = counts.astype(np.int32)
        return rows

    def last_times(self) -> dict[str, float]:
        return {source: float(times[-1]) for source, times in self._times.items()}

    def continue_in(self, file: PartialFile) -> None:
        """Have the locked `file` append after the last of these rows."""
        assert self.path is not None
        file.resume(self.path, self._size, b"\n" if self._lacks_newline else b"")
        _log.info("resuming %r after its %d rows", str(file.path), self.count)

    @contextlib.contextmanager
    def passing_over(self, keys: Iterable[RowKey]) -> Iterator[list[bool]]:
        """Say for each row whether it is new, and so is to be written in the block.

        If the block fails, the rows count as not yet seen, so that the item can be tried again.
        """
        is_new, found = [], []
        keys = list(keys)
        for source in {key.source for key in keys if not key.is_live} & self._times.keys():
            if _SHARED_NAME.fullmatch(source):
                raise InputError(
                    f"cannot resume {str(self.path)!r}: it has rows of {source!r}, a name that "
                    "different videos share; give each video a name of its own, with name="
                )
        for source, time, is_live in keys:
            place = None if is_live else self._place_of(source, time)
            is_new.append(place is None)
            if place is not None:
                self._awaited[source][place] -= 1
                found.append((source, place))
        try:
            yield is_new
        except BaseException:
            for source, place in found:
                self._awaited[source][place] += 1
            raise
        self.offered += len(is_new)
        self.passed_over += len(found)

    def _place_of(self, source: str, time: float) -> int | None:
        if (times := self._times.get(source)) is None or time > times[-1]:
            return None
        place = int(times.searchsorted(time))
        return place if times[place] == time and self._awaited[source][place] else None


async def write_all(
    context: StageContext[T, Never], append: Callable[[T], Any], stored: StoredRows
) -> None:
    """Call the blocking `append` on each item, and count what it passes over as filtered."""

    def append_and_count(item: T) -> Any:
        offered, passed_over = stored.offered, stored.passed_over
        append(item)
        offered, passed_over = stored.offered - offered, stored.passed_over - passed_over
        if passed_over:
            # A list that was made from one frame is one frame, however many rows it has.
            with contextlib.suppress(UsageError):
                context.count("filtered", None if passed_over == offered else passed_over)

    await context.map(append_and_count)
