"""Results as JSON Lines."""

import dataclasses
import itertools
import json
import logging
import math
import mmap
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Never, final

import numpy as np

from stages._arguments import one_of
from stages.items._clip_batch import ClipInfo
from stages.items._detections import Detections, pixels_of
from stages.items._info import FrameInfo
from stages.items._results import Result, ResultBatch
from stages.items._shot import Shot
from stages.media.write._partial_file import PartialFile, checked_path
from stages.sinks._resume import (
    RowKey,
    StoredRows,
    check_resumes,
    file_to_resume,
    key_of,
    write_all,
)
from streamkit import ArgumentError, InputError, Sink, StageContext

_log = logging.getLogger("streamkit")
# The start of a line of ours. A loss of power can leave zeros after it, or in its place.
_TORN_LINE = re.compile(rb'(?:[-\[{"][ -~]*|[a-z]{1,4}|[0-9][-+.e0-9]*)?\0*')


@final
class JsonLinesSink(Sink[Any]):
    """Writes a line of JSON for each item, or for each entry of a list or a `ResultBatch`.

    A `FrameInfo` becomes {"source", "index", "time"}, and a `Result` that with its "outputs".
    The info's "wall_time", "sender_time" and "values" are added where it has them. A `Shot` has
    its fields, with "indices" as [first, stop], and its start again as "time".
    The masks of `Detections` are written as COCO's run lengths.
    Arrays become lists, and numbers that are not finite become null.

    All JSON is strict, and in ASCII. A clip's info also has its "span". One of the `values` that
    JSON cannot hold is its type's name, such as "<Tracker>".

    Args:
        overwrite: Replace `path` if it exists. Otherwise the run fails at its start.
        resume: Add to the file of an earlier run, and pass over the rows that it has. Each line
            then needs a source and a time, as a `Result` or a `FrameInfo` gives it.
        append: Add every line to the end of `path`, as to a log. The file keeps its name
            meanwhile, and a last line that an earlier run left torn is cut off first.

    Partial files:
        This holds for `NpySink`, `ImageSink` and `VideoSink` too. Paths are on this machine. A sink
        writes NAME.partial, and renames it at a good end, which a drain is too. After an error, a
        cancel, a full disk or a kill, the partial file has every finished result; with none there
        is no file. After a kill, a last line with no newline is torn. Only a finished file is
        synced to the disk, with its folder, so a loss of power may cost more.

        If the final name exists, or another sink is writing it, the run fails at its start. With
        `overwrite` the old file stays until the new one is whole. A forked child neither holds the
        lock nor touches the files. Without `overwrite`, an earlier run's partial file is kept with
        a warning, as `a.unfinished-1.jsonl.partial`, and can be resumed under that name.

    Resuming:
        This holds for `NpySink` and `ImageSink` too. Rows that the file has count as filtered. The
        sink holds 12 bytes for each.

        - A row is known by its source's name and its time. The rows of one frame, such as tiles,
          must come in the same order. A row with a `wall_time` is always added.
        - Different videos share the names of bytes, of streams and of URLs with `***`. Meeting such
          a name again is an `InputError`, so give those a `name`.
        - A line needs an object with "source" and "time", at any depth. The first one counts.
        - A partial file is continued. So is a finished one, which is partial again until the run
          ends well or adds nothing; with `overwrite` it is replaced. Both together are an
          `OutputExistsError`, but with `overwrite` the partial one is continued.
        - A file that cannot be continued is left as it is, and an `InputError` gives the cause.

    Where to start again:
        For a source that `stopped_at` a time, give `start=time` if it had no sampling, `keyframes`
        or `every`. With `fps`, give its last tick: `first + max(0, floor((time - first) * fps)) /
        fps`, where `first` is the first run's `start`.

        Keep the first run's `start` with `count` or `times`, and with stages that reorder frames or
        remember earlier ones. Keep it with `every` too, if two frames may lie within 2 ms.

    Appending:
        `append` goes with neither `overwrite` nor `resume`. A file that does not end in lines of
        JSON in UTF-8 is left alone, and is an `InputError`. A full disk raises `OSError`, which a
        policy may skip, and leaves whole lines. If the file is moved away, as logrotate does, a new
        one is begun.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        resume: bool = False,
        append: bool = False,
    ) -> None:
        self._path = checked_path("JsonLinesSink", path)
        self._overwrite = overwrite
        self._resume = one_of("JsonLinesSink", "resume", resume, (True, False))
        self._append = one_of("JsonLinesSink", "append", append, (True, False))
        if append and (overwrite or resume):
            raise ArgumentError("JsonLinesSink: append cannot be combined with overwrite or resume")

    def stopped_at(self) -> dict[str, float]:
        """Return the time of each source's latest row in the file that a run would resume.

        This reads the whole file, so it blocks. It changes nothing.
        """
        check_resumes("JsonLinesSink", self._resume)
        return self._stored_rows(self._path.absolute()).last_times()

    async def work(self, context: StageContext[Any, Never]) -> None:
        if self._append:
            await self._keep_log(context)
            return
        file = PartialFile(self._path.absolute(), overwrite=self._overwrite)
        context.queue.defer(file.close)
        stored = await context.queue.run(self._open, file)

        def append(item: Any) -> None:
            entries = _entries(item)
            if not self._resume:
                file.append(lines_of(entries))
                return
            records = [_plain(entry) for entry in entries]
            with stored.passing_over([_checked_key(record) for record in records]) as is_new:
                file.append(_encoded(itertools.compress(records, is_new)))

        await write_all(context, append, stored)
        await context.queue.run(file.commit)

    async def _keep_log(self, context: StageContext[Any, Never]) -> None:
        path = self._path.absolute()

        def append(item: Any) -> Any:
            append_to_log(path, lines_of(_entries(item)))

        await context.queue.run(prepare_log, path)
        await context.map(append)

    def _open(self, file: PartialFile) -> StoredRows:
        if self._resume:
            file.lock()
            if (stored := self._stored_rows(file.path)).path is not None:
                stored.continue_in(file)
                return stored
        file.open()
        return StoredRows()

    def _stored_rows(self, path: Path) -> StoredRows:
        if (found := file_to_resume(path, self._overwrite)) is None:
            return StoredRows()
        return StoredRows.read("JsonLinesSink", found, is_partial=found != path)


def lines_of(records: Iterable[Any]) -> bytes:
    return _encoded(map(_plain, records))


def fields_of(info: FrameInfo) -> dict[str, Any]:
    fields: dict[str, Any] = {"source": info.source, "index": info.index, "time": info.time}
    if isinstance(info, ClipInfo):
        fields["span"] = list(info.span)
    if info.wall_time is not None:
        fields["wall_time"] = info.wall_time
    if info.sender_time is not None:
        fields["sender_time"] = info.sender_time
    if info.values:
        fields["values"] = {name: _plain_or_named(value) for name, value in info.values.items()}
    return fields


def _plain_or_named(value: Any) -> Any:
    """A frame may carry any object for a later stage, and that must not stop its line."""
    try:
        return _plain(value)
    except InputError:
        return f"<{type(value).__name__}>"


def _entries(item: Any) -> Iterable[Any]:
    return item if isinstance(item, list | ResultBatch) else [item]


def _encoded(records: Iterable[Any]) -> bytes:
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def _checked_key(record: Any) -> RowKey:
    if (key := key_of(record)) is None:
        raise InputError(
            "JsonLinesSink: resume=True needs a source and a time in each line, as a Result or a "
            f"FrameInfo gives them, but this has none: {json.dumps(record):.80}"
        )
    return key


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        kind = value.dtype.kind
        is_safe = kind in "biu" or (kind == "f" and np.isfinite(np.asarray(value)).all())
        return value.tolist() if is_safe else _plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, FrameInfo):
        return fields_of(value)
    if isinstance(value, Result):
        return fields_of(value.info) | {"outputs": _plain(value.outputs)}
    if isinstance(value, Detections):
        return _of_detections(value)
    if isinstance(value, Shot):
        indices = value.indices and [value.indices.start, value.indices.stop]
        return dataclasses.asdict(value) | {"time": value.start, "indices": indices}
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, BaseException):
        return repr(value)
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    advice = "; NpySink stores tensors" if hasattr(value, "array") else ""
    raise InputError(f"JsonLinesSink cannot write a {type(value).__name__} as JSON{advice}")


def _of_detections(found: Detections) -> dict[str, Any]:
    fields = {name: each for name, each in vars(found).items() if each is not None}
    if (masks := fields.pop("box_masks", None)) is not None:
        size = found.info.height, found.info.width
        fields["masks"] = [
            _run_lengths(box, mask, size) for box, mask in zip(found.boxes, masks, strict=True)
        ]
    return {name: _plain(each) for name, each in fields.items()}


def _run_lengths(box: Any, inside: Any, size: tuple[int, int]) -> dict[str, Any]:
    """COCO's form counts the pixels outside and inside in turn, column by column."""
    mask = np.zeros(size, np.bool_, order="F")
    mask[pixels_of(box)] = inside
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {"size": size, "counts": np.diff(edges, prepend=0, append=mask.size)}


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
