"""Pictures of equal size."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, final

import numpy as np

from stages._arguments import one_of
from stages.items._color import ColorMatrix, ColorRange
from stages.items._copying import Copyable, for_pickling, frozen
from stages.items._frame import Frame
from stages.items._info import FrameInfo, kept_bytes
from stages.items._resized_frame import ResizedFrame
from stages.kernels._checks import Plane, chroma_shape, describe
from streamkit import InputError

Subsampling = Literal["4:2:0", "4:4:4"]


@final
class FrameBatch(Copyable):
    """N pictures of one size, which `Resize` makes. Iterating it gives NV12 `Frame`s.

    Attributes:
        infos: Each frame's info.
        color_matrices: Each frame's matrix.
        color_ranges: Each frame's range.
        subsampling: "4:2:0" is one pair of chroma for each 2x2 pixels, and "4:4:4" one for each.
    """

    # A batch holds either these, or its planes.
    _resized: tuple[ResizedFrame, ...] = ()
    _is_shared = False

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
        self._planes = y, uv
        self.infos = tuple(infos)
        self.color_matrices = tuple(color_matrices)
        self.color_ranges = tuple(color_ranges)
        self.subsampling = subsampling

    @classmethod
    def _of_resized(cls, frames: Sequence[ResizedFrame]) -> "FrameBatch":
        """Batch frames of one size with no copy.

        `Format` reads them where they lie, so they are stacked only when `y` or `uv` is read.
        """
        batch = cls.__new__(cls)
        batch._resized = tuple(frames)
        batch.subsampling = "4:4:4" if frames[0].layout.full_chroma else "4:2:0"
        batch.infos = tuple([frame.info for frame in frames])
        batch.color_matrices = tuple([frame.layout.color_matrix for frame in frames])
        batch.color_ranges = tuple([frame.layout.color_range for frame in frames])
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
        return rows[0].layout.width if (rows := self._resized) else int(self._planes[0].shape[-1])

    @property
    def height(self) -> int:
        return rows[0].layout.height if (rows := self._resized) else int(self._planes[0].shape[-2])

    @property
    def nbytes(self) -> int:
        """The size of the planes, and of any source frames that the infos keep."""
        if rows := self._resized:
            one = self.width * self.height + math.prod(rows[0].layout.chroma_shape)
            return len(rows) * one + kept_bytes(self.infos)
        return sum([plane.nbytes for plane in self._planes]) + kept_bytes(self.infos)

    def _read_only_twin(self) -> Self | None:
        """Return a read-only twin for a `Fork`, if `map_arrays` would have to copy the planes."""
        if not (twin := copy.copy(self))._resized:
            return None
        twin._is_shared = True
        return twin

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
        twin = copy.copy(self)
        if resized := twin._resized[rows]:
            twin._resized = resized
        else:
            y, uv = self._stacked()
            twin._planes, twin._resized = (y[rows], uv[rows]), ()
        twin.infos = self.infos[rows]
        twin.color_matrices, twin.color_ranges = self.color_matrices[rows], self.color_ranges[rows]
        return twin

    def __iter__(self) -> Iterator[Frame]:
        resized = self._resized
        pairs = map(ResizedFrame.planes, resized) if resized else zip(*self._planes, strict=True)
        for n, (y, uv) in enumerate(pairs):
            planes = frozen(y), frozen(_subsampled(uv) if self.subsampling == "4:4:4" else uv)
            tags = self.color_matrices[n], self.color_ranges[n]
            yield Frame._from_planes(planes, *tags, self.infos[n])

    def __getstate__(self) -> Any:
        (twin := copy.copy(self))._stacked()
        return for_pickling(vars(twin))

    def __repr__(self) -> str:
        return f"<FrameBatch of {len(self)}, {self.width}x{self.height}>"

    def _stacked(self) -> tuple[Plane, Plane]:
        if frames := self._resized:
            layout = frames[0].layout
            y = np.empty((len(frames), layout.height, layout.width), np.uint8)
            uv = np.empty((len(frames), *layout.chroma_shape), np.uint8)
            for frame, luma, chroma in zip(frames, y, uv, strict=True):
                frame.copy_to(luma, chroma)
            self._planes = (frozen(y), frozen(uv)) if self._is_shared else (y, uv)
            self._resized = ()
        return self._planes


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
