"""Runs of consecutive tensors, as a video model takes them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, final

from numpy.typing import NDArray

from stages._arguments import one_of
from stages.items import _showing
from stages.items._any_array import describe_array, is_array, to_numpy, with_dlpack
from stages.items._copying import Copyable
from stages.items._frame_batch import check_slice
from stages.items._info import FrameInfo, kept_bytes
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

    `numpy.asarray` and `torch.from_dlpack` take it as its array, with no copy. The array may be
    in a device's memory, or be a back end's own. It then has DLPack if the back end's arrays do.

    Attributes:
        array: Its five axes are in the order of `layout`. C includes any padding.
        infos: Each clip's info.
        layout: "ntchw", "ncthw" or "nthwc".
    """

    def __init__(
        self, array: NDArray[Any], infos: Sequence[ClipInfo], *, layout: ClipLayout
    ) -> None:
        if not is_array(array) or array.ndim != 5 or array.shape[0] != len(infos):
            raise InputError(
                f"ClipBatch: needs a 5-D array with a row for each of the {len(infos)} infos, "
                f"not {describe_array(array)}"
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
        return to_numpy(self.array, dtype, copy)

    def __dlpack__(self, **options: Any) -> Any:
        return with_dlpack(self.array).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        place: tuple[int, int] = with_dlpack(self.array).__dlpack_device__()
        return place

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, rows: slice) -> "ClipBatch":
        check_slice(self, rows)
        return ClipBatch(self.array[rows], self.infos[rows], layout=self.layout)

    def __iter__(self) -> Iterator["ClipBatch"]:
        return (self[n : n + 1] for n in range(len(self)))

    def _repr_html_(self) -> str | None:
        if _showing.is_on_device(self.array):
            return None
        clips = self.array.transpose([self.layout.index(axis) for axis in "ntchw"])
        count, length = clips.shape[:2]
        places = [divmod(n, length) for n in _showing.spread(count * length)]
        times = [self.infos[n].times[t] for n, t in places]
        return _showing.tensor_sheet(repr(self), [clips[place] for place in places], times)

    def __repr__(self) -> str:
        return f"<ClipBatch {self.layout} {describe_array(self.array)}>"
