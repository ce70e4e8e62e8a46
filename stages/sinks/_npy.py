"""Rows streamed into one .npy file."""

import contextlib
import io
import itertools
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, Never, final

import numpy as np
from numpy.lib import format as npy

from stages._arguments import one_of
from stages._errors import OutputExistsError
from stages.items._clip_batch import ClipBatch
from stages.items._info import FrameInfo
from stages.items._results import ResultBatch
from stages.items._tensor_batch import TensorBatch
from stages.kernels._checks import describe
from stages.media.write._partial_file import (
    PartialFile,
    checked_path,
    has_data,
    log_kept,
    partial_of,
    refuse_to_replace,
    unused_path,
)
from stages.sinks._json_lines import lines_of
from stages.sinks._resume import (
    RowKey,
    StoredRows,
    cannot_resume,
    check_resumes,
    file_to_resume,
    write_all,
)
from streamkit import InputError, Sink, StageContext

Rows = TensorBatch | ClipBatch | ResultBatch | np.ndarray[Any, Any]


@final
class NpySink(Sink[Rows]):
    """Writes batches, or arrays whose first axis is the rows, as one array for `numpy.load`.

    The file is `path` + ".partial" until a good end. After an error or a cancel that file stays,
    and `numpy.load` gives its finished batches. With no rows at all, the array has shape (0,).

    Line n of the index belongs to row n. After a kill it may be a batch ahead, which resuming
    mends. Resuming with rows of another shape or dtype is an `InputError`. See `JsonLinesSink` for
    the fields, partial files and resuming.

    Args:
        overwrite: Replace `path` if it exists. Otherwise the run fails at its start.
        infos: Also write each row's source, index and time, to `path` + ".jsonl".
        output: Which output of a `ResultBatch` to write, if it has several.
        resume: Add to the file of an earlier run, and pass over the rows that it has. This needs
            the index, so it implies `infos`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        infos: bool = False,
        output: str | None = None,
        resume: bool = False,
    ) -> None:
        self._path = checked_path("NpySink", path)
        self._overwrite = overwrite
        self._resume = one_of("NpySink", "resume", resume, (True, False))
        self._infos = infos or resume
        self._output = output

    def stopped_at(self) -> dict[str, float]:
        """Return the time of each source's latest row in the array that a run would resume.

        This reads the whole index, so it blocks. It changes nothing.
        """
        check_resumes("NpySink", self._resume)
        earlier = array_to_resume(self._path.absolute(), self._overwrite)
        return {} if earlier is None else earlier.rows.last_times()

    async def work(self, context: StageContext[Rows, Never]) -> None:
        writer = _NpyWriter(self._path.absolute(), self._output, self._overwrite, self._infos)
        context.queue.defer(writer.close)
        await context.queue.run(writer.resume if self._resume else writer.open)
        await write_all(context, writer.append, writer.stored)
        await context.queue.run(writer.finish)


class _NpyWriter:
    def __init__(self, path: Path, output: str | None, overwrite: bool, infos: bool) -> None:
        self.stored = StoredRows()
        self._output = output
        self._overwrite = overwrite
        self._infos = infos
        self._file = PartialFile(path, overwrite=overwrite)
        self._index = PartialFile(index_of(path), overwrite=overwrite)
        self._header = NO_ROWS
        self._size = 0

    def open(self) -> None:
        """Start afresh. An earlier run's array and index are kept together, or erased together."""
        files = [self._index, self._file] if self._infos else [self._file]
        for file in reversed(files):
            file.refuse_to_replace()
            file.lock()
        if not self._infos and has_data(self._file.partial) and has_data(self._index.partial):
            # If another sink is writing a file of that name, it is not this array's index.
            with contextlib.suppress(OutputExistsError):
                self._index.lock()
                files.insert(0, self._index)
        if not self._overwrite and (left := [file for file in files if has_data(file.partial)]):
            path = unused_path(self._file.path, ".jsonl", ".jsonl.partial")
            kept = [file.set_aside(path if file is self._file else index_of(path)) for file in left]
            log_kept(self._file.path, kept[-1])
        for file in reversed(files):
            file.truncate(0)
        if not self._infos:
            self._index.close()

    def resume(self) -> None:
        self._file.lock()
        self._index.lock()
        if (earlier := array_to_resume(self._file.path, self._overwrite)) is None:
            self.open()
            return
        self._header, self.stored = earlier.header, earlier.rows
        self._size = earlier.header.file_size()
        self._file.resume(earlier.path, self._size)
        self.stored.continue_in(self._index)

    def close(self) -> None:
        try:
            self._index.close()
        finally:
            self._file.close()

    def append(self, item: Rows) -> None:
        array, header = self._array_of(item), self._header
        if not isinstance(array, np.ndarray) or not array.ndim or array.dtype.hasobject:
            raise InputError(f"NpySink takes a TensorBatch or an array of rows: {describe(array)}")
        if header != NO_ROWS and (array.dtype, array.shape[1:]) != (
            header.dtype,
            header.row_shape,
        ):
            raise InputError(
                f"NpySink: rows are {header.dtype} of shape {header.row_shape}, but these are "
                f"{array.dtype} of shape {array.shape[1:]}, for {str(self._file.path)!r}"
            )
        if not self._infos:
            self._write(array, ())
            return
        if isinstance(item, np.ndarray):
            raise InputError("NpySink: with infos or resume it needs batches, not bare arrays")
        with self.stored.passing_over(map(RowKey.of, item.infos)) as is_new:
            if all(is_new):
                self._write(array, item.infos)
            elif any(is_new):
                self._write(array[is_new], itertools.compress(item.infos, is_new))

    def finish(self) -> None:
        self._file.write_at(0, self._header.encoded())
        if self._infos:
            self._file.make_way()  # so that an old array never stands beside the new index
            self._index.commit()
        self._file.commit()

    def _write(self, array: np.ndarray[Any, Any], infos: Iterable[FrameInfo]) -> None:
        header = Header(array.dtype, self._header.count + len(array), array.shape[1:])
        encoded = header.encoded()
        start = self._size if self._header.count else len(encoded)
        indexed = self._index.appended
        try:
            if self._infos:  # first, so that every row has its line
                self._index.append(lines_of(infos))
            self._file.write_at(start, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._file.write_at(0, encoded)  # last, so that it never promises rows that are missing
        except OSError:
            self._file.truncate(self._size)
            if self._infos:
                self._index.truncate(indexed)
            raise
        self._header, self._size = header, start + array.nbytes

    def _array_of(self, item: Rows) -> Any:
        if not isinstance(item, ResultBatch):
            return item.array if isinstance(item, TensorBatch | ClipBatch) else item
        names = [name for name in item.outputs if self._output in (None, name)]
        if len(names) != 1:
            raise InputError(f"NpySink: output= must name one of {list(item.outputs)}")
        return item.outputs[names[0]]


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
