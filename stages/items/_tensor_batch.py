"""A batch of tensors with the infos of their frames."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, Self, final

import numpy as np
from numpy.typing import NDArray

from stages._advice import advising
from stages._arguments import integer, one_of, quantisation
from stages.items import _showing
from stages.items._any_array import describe_array, is_array, to_numpy, with_dlpack
from stages.items._copying import Copyable, frozen
from stages.items._frame_batch import check_slice
from stages.items._info import FrameInfo, Infos, kept_bytes
from streamkit import InputError
from streamkit.tensor import Quant, pack4

Layout = Literal["nhwc", "nchw"]


@final
@advising(
    {
        "data numpy asnumpy astype": "its values are in the numpy array batch.array",
        "to cuda float permute": "torch.from_dlpack(batch) gives a tensor, with no copy",
        "pts_seconds": "each frame's time is in its info: [info.time for info in batch.infos]",
    }
)
class TensorBatch(Copyable):
    """N tensors in one array. Iterating it gives batches of one.

    `numpy.asarray` and `torch.from_dlpack` take it as its array, with no copy. The array may be
    in a device's memory, or be a back end's own. It then has DLPack if the back end's arrays do.

    Attributes:
        array: (N, H, W, C) or (N, C, H, W), where C includes any padding.
        infos: Each frame's info.
        layout: "nhwc" or "nchw".
        channels: The channels that hold data; by default all.
        quant: What the integers stand for, or None if the values are not quantised.
    """

    _made_by = "Format"

    def __init__(
        self,
        array: NDArray[Any],
        infos: Sequence[FrameInfo],
        *,
        layout: Layout = "nhwc",
        channels: int | None = None,
        quant: Quant | None = None,
    ) -> None:
        if not is_array(array) or array.ndim != 4 or array.shape[0] != len(infos):
            raise InputError(
                f"TensorBatch: needs a 4-D array with a row for each of the {len(infos)} infos, "
                f"not {describe_array(array)}"
            )
        self.array = array
        self.infos: Sequence[FrameInfo] = Infos.of(infos)
        self.layout = one_of("TensorBatch", "layout", layout, ("nhwc", "nchw"))
        lanes = array.shape[layout.index("c")]
        self.channels = integer(
            "TensorBatch", "channels", lanes if channels is None else channels, most=lanes
        )
        self.quant = None if quant is None else quantisation("TensorBatch", quant)
        if quant is not None and quant.storage != array.dtype:
            raise InputError(f"{quant.dtype} is held in {quant.storage}, not in {array.dtype}")
        if quant is not None and quant.channels not in (None, self.channels):
            raise InputError(f"quant has {quant.channels} scales, for {self.channels} channels")

    @classmethod
    def _of(
        cls,
        array: NDArray[Any],
        infos: Sequence[FrameInfo],
        layout: Layout,
        channels: int,
        quant: Quant | None,
    ) -> "TensorBatch":
        """Wrap what the renderer has made, with no checks."""
        batch = cls.__new__(cls)
        batch.array, batch.infos, batch.layout = array, infos, layout
        batch.channels, batch.quant = channels, quant
        return batch

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self.array.shape

    @property
    def width(self) -> int:
        return int(self.array.shape[self.layout.index("w")])

    @property
    def height(self) -> int:
        return int(self.array.shape[self.layout.index("h")])

    @property
    def nbytes(self) -> int:
        """The size of the array, and of any source frames that the infos keep."""
        return self.array.nbytes + kept_bytes(self.infos)

    @cached_property
    def fpga_scale(self) -> NDArray[np.float32]:
        """(N, 2): each frame's max|x| / 127 and its reciprocal, or (0, 0) for a frame of zeros.

        It is computed on the first read, from the real values of the channels that hold data.
        """
        data, axes = self._real(), (1, 2, 3)
        high, low = data.max(axes).astype(np.float64), data.min(axes).astype(np.float64)
        largest = np.maximum(np.abs(high), np.abs(low))
        inverse = np.divide(127, largest, out=np.zeros_like(largest), where=largest != 0)
        return frozen(np.stack([largest / 127, inverse], axis=1).astype(np.float32))

    def tobytes(self) -> bytes:
        """Return the array as a board stores it: dense, with 4-bit values packed row by row."""
        packed = self.quant is not None and self.quant.dtype.endswith("int4")
        return (pack4(self.array) if packed else self.array).tobytes()

    def map_arrays(self, fn: Callable[[NDArray[Any]], NDArray[Any]]) -> Self:
        """Return a copy that holds `fn(array)`. A run moves batches to a device by this.

        If `fn` changes the number of channels, `channels` follows, and padding stays padding.
        """
        twin = copy.copy(self)
        vars(twin).pop("fpga_scale", None)
        twin.array = fn(self.array)
        if getattr(self.array, "ndim", None) == getattr(twin.array, "ndim", None) == 4:
            before, after = (batch.shape[self.layout.index("c")] for batch in (self, twin))
            twin.channels = after if self.channels == before else min(self.channels, after)
        return twin

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return to_numpy(self.array, dtype, copy)

    def __dlpack__(self, **options: Any) -> Any:
        return with_dlpack(self.array).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        place: tuple[int, int] = with_dlpack(self.array).__dlpack_device__()
        return place

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, rows: slice) -> "TensorBatch":
        check_slice(self, rows)
        return TensorBatch(
            self.array[rows],
            self.infos[rows],
            layout=self.layout,
            channels=self.channels,
            quant=self.quant,
        )

    def __iter__(self) -> Iterator["TensorBatch"]:
        return (self[n : n + 1] for n in range(len(self)))

    def __repr__(self) -> str:
        return f"<TensorBatch {self.layout} {describe_array(self.array)}, {self.channels} channels>"

    def _repr_html_(self) -> str | None:
        if _showing.is_on_device(self.array):
            return None
        rows = _showing.spread(len(self))
        tensors = [self[n : n + 1]._real()[0] for n in rows]
        return _showing.tensor_sheet(repr(self), tensors, [self.infos[n].time for n in rows])

    def _as_nchw(self) -> NDArray[Any]:
        return self.array if self.layout == "nchw" else self.array.transpose(0, 3, 1, 2)

    def _data(self) -> NDArray[Any]:
        """Return an NCHW view without the padding."""
        return self._as_nchw()[:, : self.channels]

    def _real(self) -> NDArray[Any]:
        return self._data() if self.quant is None else self.quant.dequantize(self._data(), axis=1)
