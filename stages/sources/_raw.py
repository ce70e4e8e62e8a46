"""Sources of headerless files, as boards and their tools dump them."""

import itertools
import os
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Never, TypeVar, final

import numpy as np

from stages._arguments import MAX_SIDE, integer, one_of, positive, quantisation
from stages._errors import DecodeError, SourceNotFoundError
from stages._limits import check_size
from stages.items._color import BLACK, MATRICES, ColorMatrix, ColorRange
from stages.items._copying import frozen
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.items._tensor_batch import Layout, TensorBatch
from stages.kernels._checks import chroma_shape
from stages.media.io._passwords import quoted
from streamkit import ArgumentError, Producer, StageContext
from streamkit.tensor import Quant, TensorSpec, nv12_size, unpack4

T = TypeVar("T")


class _RawSource(Producer[T]):
    """Reads records of one size, `_per_item` at a time, once the file's length is known to fit."""

    _record_bytes: int
    _record_name: str
    _size: tuple[int, int]
    _per_item = 1

    def __init__(self, path: str | os.PathLike[str], fps: float) -> None:
        owner = type(self).__name__
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in str(path):
            raise ArgumentError(f"{owner}: path must be a file's path, not {quoted(path)}")
        self._path = os.fsdecode(path)
        self._fps = positive(owner, "fps", fps)

    @abstractmethod
    def _item(self, data: bytearray, infos: list[FrameInfo]) -> T: ...

    def default_name(self) -> str:
        return self._path

    async def work(self, context: StageContext[Never, T]) -> None:
        await context.emit_from(self._items(context))

    def _items(self, context: StageContext[Never, T]) -> Iterator[T]:
        try:
            file = Path(self._path).open("rb")  # noqa: SIM115
        except FileNotFoundError:
            raise SourceNotFoundError(
                f"cannot open {self._path!r}: there is no such file"
            ) from None
        with file:
            length = os.fstat(file.fileno()).st_size
            count, rest = divmod(length, self._record_bytes)
            if rest or not count:
                raise DecodeError(
                    f"{self._path!r} has {length:,} bytes, which is {count} times "
                    f"{self._record_name} and {rest:,} bytes over"
                )
            per_item = min(self._per_item, count)
            check_size(type(self).__name__, per_item, self._record_bytes)
            indices, (width, height) = iter(range(count)), self._size
            while group := list(itertools.islice(indices, per_item)):
                data = bytearray(len(group) * self._record_bytes)
                if file.readinto(data) != len(data):
                    raise DecodeError(f"{self._path!r} became shorter while it was read")
                source, now = context.source, context.device.now()
                infos = [
                    FrameInfo(
                        source=source,
                        time=n / self._fps,
                        index=n,
                        arrived=now,
                        width=width,
                        height=height,
                    )
                    for n in group
                ]
                yield self._item(data, infos)


@final
class RawFrames(_RawSource[Frame]):
    """Reads 8-bit 4:2:0 frames from a .yuv file. Its length must be a whole number of them.

    Args:
        pixel_format: "nv12", "nv21", or "i420", whose chroma rows are half as long as luma's.
        width_stride: The bytes from one row to the next, if rows are padded.
        height_stride: The rows that luma takes up, if the planes are padded.
        fps: Gives the frames their times.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        width: int,
        height: int,
        *,
        pixel_format: Literal["nv12", "nv21", "i420"] = "nv12",
        width_stride: int | None = None,
        height_stride: int | None = None,
        fps: float = 25,
        color_matrix: ColorMatrix = "bt601",
        color_range: ColorRange = "limited",
    ) -> None:
        super().__init__(path, fps)
        self._size = (
            integer("RawFrames", "width", width, most=MAX_SIDE),
            integer("RawFrames", "height", height, most=MAX_SIDE),
        )
        self._format = one_of("RawFrames", "pixel_format", pixel_format, ("nv12", "nv21", "i420"))
        self._matrix = one_of("RawFrames", "color_matrix", color_matrix, MATRICES)
        self._color_range = one_of("RawFrames", "color_range", color_range, BLACK)
        self._record_bytes = nv12_size(
            width, height, width_stride=width_stride, height_stride=height_stride
        )
        if pixel_format == "i420" and (width_stride or 0) % 2:
            raise ArgumentError(
                f"RawFrames: width_stride must be even for i420, not {width_stride}"
            )
        self._stored = height_stride or height, width_stride or width
        self._record_name = f"a {width}x{height} frame ({self._record_bytes:,} bytes)"

    def _item(self, data: bytearray, infos: list[FrameInfo]) -> Frame:
        flat = np.frombuffer(data, np.uint8)
        flat.flags.writeable = False
        (width, height), (stored_rows, stored_row) = self._size, self._stored
        luma, chroma = np.split(flat, [stored_rows * stored_row])
        rows, row = chroma_shape(height, width)
        planes = [luma.reshape(self._stored)[:height, :width]]
        if self._format == "i420":
            planes += list(chroma.reshape(2, (stored_rows + 1) // 2, -1)[:, :rows, : row // 2])
        else:
            pairs = chroma.reshape((stored_rows + 1) // 2, -1)[:rows, :row]
            swapped = self._format == "nv21"
            planes += [frozen(pairs[:, n::2].copy()) for n in (1, 0)] if swapped else [pairs]
        return Frame._from_planes(planes, self._matrix, self._color_range, infos[0])


@final
class RawTensors(_RawSource[TensorBatch]):
    """Reads little-endian tensors from a .bin file. Its length must be a whole number of them.

    Args:
        spec: One tensor: three axes, in the order of `layout`. 4-bit types are unpacked.
        quant: What the integers stand for.
        batch_size: The tensors in a batch. The last may be short.
        fps: Gives the tensors their times.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        spec: TensorSpec,
        *,
        layout: Layout = "nhwc",
        quant: Quant | None = None,
        batch_size: int = 1,
        fps: float = 25,
    ) -> None:
        super().__init__(path, fps)
        if not isinstance(spec, TensorSpec) or len(spec.shape) != 3 or not spec.nbytes:
            raise ArgumentError(f"RawTensors: spec must be a TensorSpec of three axes, not {spec}")
        if quant is not None and quantisation("RawTensors", quant).dtype != spec.dtype:
            raise ArgumentError(f"RawTensors: quant is for {quant.dtype}, but spec is {spec}")
        self._spec, self._quant = spec, quant
        self._layout = one_of("RawTensors", "layout", layout, ("nhwc", "nchw"))
        self._per_item = integer("RawTensors", "batch_size", batch_size)
        self._record_bytes, self._record_name = spec.nbytes, str(spec)
        self._size = spec.shape[layout.index("w") - 1], spec.shape[layout.index("h") - 1]

    def _item(self, data: bytearray, infos: list[FrameInfo]) -> TensorBatch:
        *outer, row = self._spec.shape
        if self._spec.bits == 4:
            packed = np.frombuffer(data, np.uint8).reshape(len(infos), *outer, -1)
            array = unpack4(packed, row, signed=self._spec.dtype == "int4")
        else:
            dtype = np.dtype(self._spec.dtype).newbyteorder("<")
            array = np.frombuffer(data, dtype).reshape(len(infos), *outer, row)
        return TensorBatch(array, infos, layout=self._layout, quant=self._quant)
