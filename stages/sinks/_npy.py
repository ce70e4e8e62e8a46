"""Rows streamed into one .npy file."""

import io
import os
from pathlib import Path
from typing import Any, Never, final

import numpy as np
from numpy.lib import format as npy

from stages.items._results import ResultBatch
from stages.items._tensor_batch import TensorBatch
from stages.kernels._checks import describe
from stages.sinks._json_lines import lines_of
from stages.sinks._partial_file import PartialFile, checked_path
from streamkit import InputError, Sink, StageContext

Rows = TensorBatch | ResultBatch | np.ndarray[Any, Any]


@final
class NpySink(Sink[Rows]):
    """Writes batches, or arrays whose first axis is the rows, as one array for `numpy.load`.

    The file is `path` + ".partial" until a good end. After an error or a cancel that file stays,
    and `numpy.load` gives its finished batches. With no rows at all, the array has shape (0,).

    Args:
        overwrite: Replace `path` if it exists. Otherwise the run fails at its start.
        infos: Also write each row's source, index and time, to `path` + ".jsonl".
        output: Which output of a `ResultBatch` to write, if it has several.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        infos: bool = False,
        output: str | None = None,
    ) -> None:
        self._path = checked_path("NpySink", path)
        self._overwrite = overwrite
        self._infos = infos
        self._output = output

    async def work(self, context: StageContext[Rows, Never]) -> None:
        path = self._path.absolute()
        paths = [path, Path(f"{path}.jsonl")] if self._infos else [path]
        files = [PartialFile(each, overwrite=self._overwrite) for each in paths]
        for file in files:
            context.queue.defer(file.close)
            await context.queue.run(file.open)
        writer = _Writer(self._output, *files)
        await context.map(writer.append)
        await context.queue.run(writer.finish)


class _Writer:
    def __init__(
        self, output: str | None, file: PartialFile, index: PartialFile | None = None
    ) -> None:
        self._output = output
        self._index = index
        self._file = file
        self._dtype: np.dtype[Any] = np.dtype(np.float32)
        self._row_shape: tuple[int, ...] = ()
        self._rows = 0
        self._size = 0

    def append(self, item: Rows) -> Any:
        array = self._array_of(item)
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
        indexed = 0 if self._index is None else self._index.appended
        try:
            if self._index is not None:  # first, so that every row has its line
                if isinstance(item, np.ndarray):
                    raise InputError("NpySink: infos=True needs batches, not bare arrays")
                self._index.append(lines_of(item.infos))
            self._file.write_at(start, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._file.write_at(0, header)  # last, so that it never promises rows that are missing
        except OSError:
            self._file.truncate(self._size)
            if self._index is not None:
                self._index.truncate(indexed)
            raise
        self._rows, self._size = self._rows + len(array), start + array.nbytes

    def finish(self) -> None:
        self._file.write_at(0, self._header(self._rows))
        if self._index is not None:
            self._file.make_way()  # so that an old array never stands beside the new index
            self._index.commit()
        self._file.commit()

    def _array_of(self, item: Rows) -> Any:
        if not isinstance(item, ResultBatch):
            return item.array if isinstance(item, TensorBatch) else item
        names = [name for name in item.outputs if self._output in (None, name)]
        if len(names) != 1:
            raise InputError(f"NpySink: output= must name one of {list(item.outputs)}")
        return item.outputs[names[0]]

    def _header(self, rows: int) -> bytes:
        header = io.BytesIO()
        fields = {"descr": npy.dtype_to_descr(self._dtype), "shape": (rows, *self._row_shape)}
        npy.write_array_header_1_0(header, fields | {"fortran_order": False})
        return header.getvalue()
