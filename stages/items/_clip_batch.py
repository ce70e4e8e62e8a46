"""Runs of consecutive tensors, as a video model takes them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import one_of
from stages.items._copying import Copyable
from stages.items._frame_batch import check_slice
from stages.items._info import FrameInfo, kept_bytes
from stages.kernels._checks import describe
from streamkit import InputError

ClipLayout = Literal["ntchw", "ncthw", "nthwc"]
CLIP_LAYOUTS: tuple[ClipLayout, ...] = ("ntchw", "ncthw", "nthwc")


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class ClipInfo(FrameInfo):
    """The info of a clip's first frame, with the `times` and `indices` of all its frames."""

    times: tuple[float, ...]
    indices: tuple[int | None, ...]

    @property
    def span(self) -> tuple[float, float]:
        """The times of the clip's first and last frames."""
        return self.times[0], self.times[-1]


def clip_info(frames: Sequence[FrameInfo]) -> ClipInfo:
    return ClipInfo(
        **{field.name: getattr(frames[0], field.name) for field in fields(FrameInfo) if field.init},
        times=tuple(frame.time for frame in frames),
        indices=tuple(frame.index for frame in frames),
    )


@final
class ClipBatch(Copyable):
    """N clips of T frames in one array. Iterating it gives batches of one.

    `numpy.asarray` and `torch.from_dlpack` take it as its array, with no copy.

    Attributes:
        array: Its five axes are in the order of `layout`. C includes any padding.
        infos: Each clip's info.
        layout: "ntchw", "ncthw" or "nthwc".
    """

    def __init__(
        self, array: NDArray[Any], infos: Sequence[ClipInfo], *, layout: ClipLayout
    ) -> None:
        if not isinstance(array, np.ndarray) or array.ndim != 5 or len(array) != len(infos):
            raise InputError(
                f"ClipBatch: needs a 5-D array with a row for each of the {len(infos)} infos, "
                f"not {describe(array)}"
            )
        self.array = array
        self.infos = tuple(infos)
        self.layout = one_of("ClipBatch", "layout", layout, CLIP_LAYOUTS)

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

    def map_arrays(self, fn: Callable[[NDArray[Any]], NDArray[Any]]) -> "ClipBatch":
        """Return a copy that holds `fn(array)`. A run moves batches to a device by this."""
        twin = self.__copy__()
        twin.array = fn(self.array)
        return twin

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and dtype not in (None, self.array.dtype):
            raise ValueError(f"{self.array.dtype} cannot become {dtype} without a copy")
        return self.array.astype(self.array.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, rows: slice) -> "ClipBatch":
        check_slice(self, rows)
        return ClipBatch(self.array[rows], self.infos[rows], layout=self.layout)

    def __iter__(self) -> Iterator["ClipBatch"]:
        return (self[n : n + 1] for n in range(len(self)))

    def __repr__(self) -> str:
        return f"<ClipBatch {self.layout} {describe(self.array)}>"
