"""A pipeline's results as named columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.items._clip_batch import ClipBatch, ClipInfo
from stages.items._info import FrameInfo
from stages.items._results import Result, ResultBatch
from stages.items._shot import Shot
from stages.items._tensor_batch import TensorBatch
from streamkit import InputError, Reduced

Column = NDArray[Any] | list[Any]
RESERVED = ("source", "index", "time", "error")


@dataclass(frozen=True)
class Rows:
    """Rows of one video. A row that sums up many frames has neither an index nor a time."""

    indices: list[int | None]
    times: list[float | None]
    columns: dict[str, Column]

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice) -> "Rows":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Rows(self.indices[rows], self.times[rows], columns)


def rows_of(item: Any) -> Iterator[Rows]:
    if isinstance(item, list):
        for entry in item:
            yield from rows_of(entry)
    elif isinstance(item, Shot):
        names = "end", "brightness", "sharpness", "motion"
        columns: dict[str, Column] = {name: np.array([getattr(item, name)]) for name in names}
        yield Rows([item.indices.start if item.indices else None], [item.start], columns)
    elif isinstance(item, Reduced):
        yield Rows([None], [None], {"value": [item.value]})
    else:
        infos, columns = _split(item)
        spans = [info.span for info in infos if isinstance(info, ClipInfo)]
        if taken := [name for name in RESERVED + ("span",) * bool(spans) if name in columns]:
            raise InputError(f"a result is named {taken[0]!r}, as a fixed column is; rename it")
        if spans:
            columns = {"span": np.array(spans, np.float64), **columns}
        if any(info.region for info in infos):
            regions = [info.region or (0, 0, info.width, info.height) for info in infos]
            columns = {"region": np.array(regions, np.float64), **columns}
        if infos:
            yield Rows([info.index for info in infos], [info.time for info in infos], columns)


def joined(pieces: Sequence[Rows]) -> Rows:
    """A piece that lacks a column has None there. One piece alone is not copied."""
    if len(pieces) == 1:
        return pieces[0]
    columns: dict[str, Column] = {}
    for name in dict.fromkeys(name for piece in pieces for name in piece.columns):
        parts = [piece.columns.get(name, [None] * len(piece)) for piece in pieces]
        arrays = [part for part in parts if isinstance(part, np.ndarray)]
        if len(arrays) == len(parts) and len({array.shape[1:] for array in arrays}) == 1:
            columns[name] = np.concatenate(arrays)
        else:
            columns[name] = [value for part in parts for value in part]
    indices = [index for piece in pieces for index in piece.indices]
    return Rows(indices, [time for piece in pieces for time in piece.times], columns)


def _split(item: Any) -> tuple[Sequence[FrameInfo], dict[str, Column]]:
    if isinstance(item, TensorBatch | ClipBatch):
        return item.infos, {"array": item.array}
    if isinstance(item, ResultBatch):
        return item.infos, dict(item.outputs)
    if isinstance(item, Result):
        return [item.info], {name: row[None] for name, row in item.outputs.items()}
    if isinstance(item, Mapping):
        infos = [value for value in item.values() if isinstance(value, FrameInfo)]
        if len(infos) == 1:
            return infos, {str(key): [v] for key, v in item.items() if v is not infos[0]}
    if isinstance(item, tuple) and item:
        members = [_split(member) for member in item]
        if len({len(infos) for infos, _ in members}) == 1:
            return members[0][0], {
                f"{name}_{n}": column
                for n, (_, columns) in enumerate(members)
                for name, column in columns.items()
            }
    raise InputError(
        f"cannot make rows of this {type(item).__name__}: end the stages with Format or Infer, or "
        "give a dict for each frame with its one FrameInfo among the values"
    )
