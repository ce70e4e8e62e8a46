"""Results as JSON Lines."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Never, final

import numpy as np

from stages.items._info import FrameInfo
from stages.items._results import Result, ResultBatch
from stages.sinks._partial_file import PartialFile, checked_path
from streamkit import InputError, Sink, StageContext


@final
class JsonLinesSink(Sink[Any]):
    """Writes a line of JSON for each item, or for each entry of a list or a `ResultBatch`.

    A `FrameInfo` becomes {"source", "index", "time"}, and a `Result` that with its "outputs".
    Arrays become lists, and numbers that are not finite become null.

    Args:
        overwrite: Replace `path` if it exists. Otherwise the run fails at its start.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self._path = checked_path("JsonLinesSink", path)
        self._overwrite = overwrite

    async def work(self, context: StageContext[Any, Never]) -> None:
        file = PartialFile(self._path.absolute(), overwrite=self._overwrite)

        def append(item: Any) -> Any:
            file.append(lines_of(item if isinstance(item, list | ResultBatch) else [item]))

        context.queue.defer(file.close)
        await context.queue.run(file.open)
        await context.map(append)
        await context.queue.run(file.commit)


def lines_of(records: Iterable[Any]) -> bytes:
    return "".join(f"{json.dumps(_plain(record))}\n" for record in records).encode()


def fields_of(info: FrameInfo) -> dict[str, Any]:
    return {"source": info.source, "index": info.index, "time": info.time}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        is_safe = value.dtype.kind in "biu" or (
            value.dtype.kind == "f" and np.isfinite(value).all()
        )
        return value.tolist() if is_safe else _plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, FrameInfo):
        return fields_of(value)
    if isinstance(value, Result):
        return fields_of(value.info) | {"outputs": _plain(value.outputs)}
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, BaseException):
        return repr(value)
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    raise InputError(f"JsonLinesSink cannot write a {type(value).__name__} as JSON")
