"""Pictures of equal size."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, Self, final

import numpy as np

from stages._arguments import one_of
from stages.items._color import ColorMatrix, ColorRange
from stages.items._copying import Copyable, frozen
from stages.items._frame import Frame
from stages.items._info import FrameInfo, kept_bytes
from stages.items._resized_frame import ResizedFrame
from stages.kernels._checks import Plane, chroma_shape, describe
from streamkit import InputError

Subsampling = Literal["4:2:0", "4:4:4"]
# One array with N in front, or one array for each frame.
Planes = Plane | tuple[Plane, ...]


@final
class FrameBatch(Copyable):
    """N pictures of one size, which `Resize` makes. Iterating it gives NV12 `Frame`s.

    Attributes:
        infos: Each frame's info.
        color_matrices: Each frame's matrix.
        color_ranges: Each frame's range.
        subsampling: "4:2:0" is one pair of chroma for each 2x2 pixels, and "4:4:4" one for each.
    """

    def __init__(
        self,
        y: Plane,
        uv: Plane,
        infos: Sequence[FrameInfo],
        color_matrices: Sequence[ColorMatrix],
        color_ranges: Sequence[ColorRange],
        *,
        subsampling: Subsampling = "4:2:0",
    ) -> None:
        lengths = {len(y), len(uv), len(infos), len(color_matrices), len(color_ranges)}
        is_full = one_of("FrameBatch", "subsampling", subsampling, ("4:2:0", "4:4:4")) == "4:4:4"
        if (
            y.ndim != 3
            or uv.shape[1:] != chroma_shape(y.shape[1], y.shape[2], is_full)
            or len(lengths) != 1
        ):
            raise InputError(
                f"FrameBatch: y is {describe(y)} and uv is {describe(uv)}, which do not make "
                f"{len(infos)} {subsampling} frames with a matrix and a range each"
            )
        self._planes: tuple[Planes, Planes] = y, uv
        self.infos = tuple(infos)
        self.color_matrices = tuple(color_matrices)
        self.color_ranges = tuple(color_ranges)
        self.subsampling = subsampling

    @classmethod
    def _of_resized(cls, frames: Sequence[ResizedFrame], subsampling: Subsampling) -> "FrameBatch":
        """Batch the frames with no copy.

        `Format` reads their planes where they lie, so those are stacked only when `y` or `uv` is
        read.
        """
        batch = cls.__new__(cls)
        batch._planes = tuple([f.y for f in frames]), tuple([f.uv for f in frames])
        batch.subsampling = subsampling
        batch.infos = tuple([frame.info for frame in frames])
        batch.color_matrices = tuple([frame.color_matrix for frame in frames])
        batch.color_ranges = tuple([frame.color_range for frame in frames])
        return batch

    @property
    def y(self) -> Plane:
        """Luma, (N, H, W)."""
        return self._stacked()[0]

    @property
    def uv(self) -> Plane:
        """Interleaved chroma: (N, ceil(H/2), 2 * ceil(W/2)), or in 4:4:4 (N, H, 2 * W)."""
        return self._stacked()[1]

    @property
    def width(self) -> int:
        return self._luma_shape()[-1]

    @property
    def height(self) -> int:
        return self._luma_shape()[-2]

    @property
    def nbytes(self) -> int:
        """The size of the planes, and of any source frames that the infos keep."""
        sizes = [len(p) * p[0].nbytes if isinstance(p, tuple) else p.nbytes for p in self._planes]
        return sum(sizes) + kept_bytes(self.infos)

    @property
    def _is_read_only(self) -> bool:
        """Unstacked planes come only from a decoder. A `Fork` shares those as they are."""
        return isinstance(self._planes[0], tuple)

    def map_arrays(self, fn: Callable[[Plane], Plane]) -> Self:
        """Return a copy that holds `fn(y)` and `fn(uv)`. A run moves it to a device by this."""
        y, uv = self._stacked()
        twin = copy.copy(self)
        twin._planes = fn(y), fn(uv)
        return twin

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, rows: slice) -> "FrameBatch":
        check_slice(self, rows)
        # An empty tuple of planes would not know the pictures' size.
        y, uv = self._planes if self.infos[rows] else self._stacked()
        twin = copy.copy(self)
        twin._planes, twin.infos = (y[rows], uv[rows]), self.infos[rows]
        twin.color_matrices, twin.color_ranges = self.color_matrices[rows], self.color_ranges[rows]
        return twin

    def __iter__(self) -> Iterator[Frame]:
        y, uv = self._planes
        for n, info in enumerate(self.infos):
            chroma = _subsampled(uv[n]) if self.subsampling == "4:4:4" else uv[n]
            planes = frozen(y[n]), frozen(chroma)
            yield Frame._from_planes(planes, self.color_matrices[n], self.color_ranges[n], info)

    def __repr__(self) -> str:
        return f"<FrameBatch of {len(self)}, {self.width}x{self.height}>"

    def _luma_shape(self) -> tuple[int, ...]:
        y = self._planes[0]
        return y[0].shape if isinstance(y, tuple) else y.shape

    def _stacked(self) -> tuple[Plane, Plane]:
        y, uv = self._planes
        if isinstance(y, tuple) or isinstance(uv, tuple):
            self._planes = y, uv = frozen(np.array(y)), frozen(np.array(uv))
        return y, uv


def _subsampled(uv: Plane) -> Plane:
    """Average the chroma of each 2x2 pixels."""
    pairs = uv.reshape(len(uv), -1, 2).astype(np.uint16)
    pairs = np.pad(pairs, [(0, side % 2) for side in pairs.shape], "edge")
    sums = pairs[0::2, 0::2] + pairs[0::2, 1::2] + pairs[1::2, 0::2] + pairs[1::2, 1::2]
    means: Plane = ((sums + 2) // 4).astype(np.uint8).reshape(len(sums), -1)
    return means


def frames_of(stage: str, item: object) -> Iterable[Frame]:
    if not isinstance(item, Frame | FrameBatch):
        raise InputError(f"{stage} takes a Frame or a FrameBatch, not {type(item).__name__}")
    return [item] if isinstance(item, Frame) else item


def check_slice(batch: object, rows: object) -> None:
    if not isinstance(rows, slice):
        raise TypeError(f"a {type(batch).__name__} takes slices, as in [2:3], not {rows!r}")
