"""Rows as the Arrow tables that Ray stores."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from ray.data.block import BlockAccessor, BlockType

from stages.corpus._rows import Rows, joined

_MOST_BYTES, _MOST_ROWS = 8_000_000, 1024
FIXED = pa.schema(
    {"source": pa.string(), "index": pa.int64(), "time": pa.float64(), "error": pa.string()}
)


def tables_of(source: str, pieces: Iterable[Rows]) -> Iterator[Any]:
    """Cut one video's rows at the same places however they were batched.

    When Ray runs a task again it skips as many blocks as it had already got, so a cut that
    depended on timing would lose or repeat rows.
    """
    held: list[Rows] = []
    size = count = 0
    for piece in pieces:
        size = size or _rows_in_a_table(piece)
        while count + len(piece) >= size:
            yield _table(source, joined([*held, piece[: size - count]]))
            piece, held, count = piece[size - count :], [], 0
        if len(piece):
            held.append(piece)
            count += len(piece)
    if held:
        yield _table(source, joined(held))


def failure_table(errors: list[tuple[str, str]], schema: Any) -> Any:
    """Make a row of each source and message, with nulls in the other columns of `schema`."""
    given = {
        name: pa.array([_text(error[place]) for error in errors], pa.string())
        for place, name in enumerate(("source", "error"))
    }
    columns = [given.get(field.name, pa.nulls(len(errors), field.type)) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def _rows_in_a_table(rows: Rows) -> int:
    """A power of two, as most batch sizes are: a batch that is a whole table is not copied."""
    nbytes = sum(_size(column[0]) for column in rows.columns.values())
    fitting = max(1, min(_MOST_ROWS, _MOST_BYTES // max(1, nbytes)))
    return 1 << (fitting.bit_length() - 1)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, bytes | str) else int(getattr(value, "nbytes", 8))


def _table(source: str, rows: Rows) -> Any:
    values = BlockAccessor.batch_to_block(rows.columns, BlockType.ARROW)
    return pa.table(
        {
            "source": pa.repeat(_text(source), len(rows)),
            "index": pa.array(rows.indices, pa.int64()),
            "time": pa.array(rows.times, pa.float64()),
            **dict(zip(values.column_names, values.columns, strict=True)),
            "error": pa.nulls(len(rows), pa.string()),
        }
    )


def _text(text: str) -> str:
    """Arrow takes only UTF-8, and a file's name may be any bytes."""
    return text.encode(errors="backslashreplace").decode()
