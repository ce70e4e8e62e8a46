"""Rows streamed into one .npy file."""

import io
import os
from pathlib import Path
from typing import Any, Never, final

import numpy as np
from numpy.lib import format as npy

from stages._tensor_batch import TensorBatch
from stages.kernels._checks import describe
from stages.sinks._partial_file import PartialFile
from streamkit import ArgumentError, InputError, Sink, StageContext

Rows = TensorBatch | np.ndarray[Any, Any]


@final
class NpySink(Sink[Rows]):
    """Writes batches, or arrays whose first axis is the rows, as one array for `numpy.load`.

    The file is `path` + ".partial" until a good end. After an error or a cancel that file stays,
    and `numpy.load` gives its finished batches. With no rows at all, the array has shape (0,).

    Args:
        overwrite: Replace `path` if it exists. Otherwise the run fails at its start.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ArgumentError(f"NpySink: path must be a file's path, not {path!r}")
        self._path = Path(path)
        self._overwrite = overwrite

    async def work(self, context: StageContext[Rows, Never]) -> None:
        file = PartialFile(self._path.absolute(), overwrite=self._overwrite)
        writer = _Writer(file)
        context.queue.defer(file.close)
        await context.queue.run(file.open)
        await context.map(writer.append)
        await context.queue.run(writer.finish)


class _Writer:
    def __init__(self, file: PartialFile) -> None:
        self._file = file
        self._dtype: np.dtype[Any] = np.dtype(np.float32)
        self._row_shape: tuple[int, ...] = ()
        self._rows = 0
        self._size = 0

    def append(self, item: Rows) -> Any:
        array = item.array if isinstance(item, TensorBatch) else item
        if not isinstance(array, np.ndarray) or not array.ndim or array.dtype.hasobject:
            raise InputError(f"NpySink takes a TensorBatch or an array of rows: {describe(array)}")
        if not self._size:
            self._dtype, self._row_shape = array.dtype, array.shape[1:]
        elif (array.dtype, array.shape[1:]) != (self._dtype, self._row_shape):
            raise InputError(
                f"NpySink: rows are {self._dtype} of shape {self._row_shape}, "
                f"but these are {array.dtype} of shape {array.shape[1:]}"
            )
        # numpy leaves room in the header for the first axis to grow, so its length is fixed.
        header = self._header(self._rows + len(array))
        start = self._size or len(header)
        try:
            self._file.write_at(start, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._file.write_at(0, header)  # last, so that it never promises rows that are missing
        except OSError:
            self._file.truncate(self._size)
            raise
        self._rows, self._size = self._rows + len(array), start + array.nbytes

    def finish(self) -> None:
        self._file.write_at(0, self._header(self._rows))
        self._file.commit()

    def _header(self, rows: int) -> bytes:
        header = io.BytesIO()
        fields = {"descr": npy.dtype_to_descr(self._dtype), "shape": (rows, *self._row_shape)}
        npy.write_array_header_1_0(header, fields | {"fortran_order": False})
        return header.getvalue()
