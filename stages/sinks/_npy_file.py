"""The header of an .npy file, and what an earlier run left of an array and its index."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from stages.sinks._partial_file import (
    has_data,
    partial_of,
    refuse_to_replace,
)
from stages.sinks._resume import StoredRows, cannot_resume, file_to_resume


@dataclass(frozen=True)
class Header:
    """What an .npy file says of its array."""

    dtype: np.dtype[Any]
    count: int
    row_shape: tuple[int, ...]

    def encoded(self) -> bytes:
        """numpy leaves room in the header for the first axis to grow, so its length is fixed."""
        header = io.BytesIO()
        fields = {"descr": npy.dtype_to_descr(self.dtype), "shape": (self.count, *self.row_shape)}
        npy.write_array_header_1_0(header, fields | {"fortran_order": False})
        return header.getvalue()

    def file_size(self) -> int:
        return len(self.encoded()) + self.count * math.prod(self.row_shape) * self.dtype.itemsize


NO_ROWS = Header(np.dtype(np.float32), 0, ())


@dataclass(frozen=True)
class StoredArray:
    """The array of an earlier run, and the lines of its index that have a row."""

    path: Path
    header: Header
    rows: StoredRows


def index_of(path: Path) -> Path:
    return Path(f"{path}.jsonl")


def array_to_resume(path: Path, overwrite: bool) -> StoredArray | None:
    if (found := file_to_resume(path, overwrite)) is None:
        return None
    is_partial, index = found != path, index_of(path)
    if (header := _read_header(found, is_partial)) is None:
        return None
    if is_partial and has_data(partial_of(index)):
        if not overwrite:
            refuse_to_replace(index)
        index = partial_of(index)
    # A kill between the two last renames leaves a partial array with a finished index. Beside a
    # finished array, though, a finished index is that array's.
    elif not index.is_file() or (is_partial and path.exists()):
        if is_partial and not header.count:
            return None
        raise cannot_resume("NpySink", found, "it has no index; infos=True writes one")
    may_be_ahead = index != index_of(path)
    most = header.count if may_be_ahead else math.inf
    rows = StoredRows.read("NpySink", index, is_partial=may_be_ahead, most=most)
    if rows.count != header.count:
        cause = f"it has {header.count} rows, but {index.name!r} lists {rows.count}"
        raise cannot_resume("NpySink", found, cause)
    return StoredArray(found, header, rows)


def _read_header(path: Path, is_partial: bool) -> Header | None:
    """Return None if the run was killed in its first batch, before it wrote the header."""
    with path.open("rb") as file:
        if is_partial and not any(file.read(npy.MAGIC_LEN)):
            return None
        file.seek(0)
        try:
            if npy.read_magic(file) != (1, 0):
                raise ValueError("its header is of a later version")
            (count, *row_shape), is_by_column, dtype = npy.read_array_header_1_0(file)
        except (ValueError, TokenError) as error:
            raise cannot_resume("NpySink", path, f"it is no array of rows ({error})") from None
        header = Header(dtype, count, tuple(row_shape))
        if is_by_column or dtype.hasobject or file.tell() != len(header.encoded()):
            raise cannot_resume("NpySink", path, "it is not laid out as this sink writes it")
    size = path.stat().st_size
    if size < header.file_size() or (size > header.file_size() and not is_partial):
        cause = f"it has {size} bytes, but its {count} rows take {header.file_size()}"
        raise cannot_resume("NpySink", path, cause)
    return header
