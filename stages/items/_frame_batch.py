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
from stages.items._pixel_format import YUV420, YUV444
from stages.items._resized_frame import ResizedFrame
from stages.kernels._checks import Plane, chroma_shape, describe
from streamkit import InputError

Subsampling = Literal["4:2:0", "4:4:4"]
_FORMATS = {"4:2:0": YUV420, "4:4:4": YUV444}


@final
class FrameBatch(Copyable):
    """N pictures of one size, which `Resize` makes. Iterating it gives `Frame`s.

    `y` and `uv` are always 8-bit YUV. Where the resize has kept more than that, such as 10 bits,
    the frames hold it, and `Format` uses it.

    Attributes:
        infos: Each frame's info.
        color_matrices: Each frame's matrix.
        color_ranges: Each frame's range.
        subsampling: "4:2:0" is one pair of chroma for each 2x2 pixels, and "4:4:4" one for each.
    """

    # A batch holds either these, or its planes.
    _resized: tuple[ResizedFrame, ...] = ()
    # Or it holds frames that have more than 8-bit YUV can. Its planes are then made of those.
    _frames: tuple[Frame, ...] = ()
    _planes: tuple[Plane, ...] = ()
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

    @classmethod
    def _of_frames(cls, frames: Sequence[Frame], subsampling: Subsampling) -> "FrameBatch":
        """Batch frames of one size, in any formats. `subsampling` is that of `y` and `uv`."""
        batch = cls.__new__(cls)
        batch._frames, batch.subsampling = tuple(frames), subsampling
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
        if rows := self._resized:
            return rows[0].layout.width
        return self._frames[0].width if self._frames else int(self._planes[0].shape[-1])

    @property
    def height(self) -> int:
        if rows := self._resized:
            return rows[0].layout.height
        return self._frames[0].height if self._frames else int(self._planes[0].shape[-2])

    @property
    def nbytes(self) -> int:
        """The size of the planes, and of any source frames that the infos keep."""
        if rows := self._resized:
            one = self.width * self.height + math.prod(rows[0].layout.chroma_shape)
            return len(rows) * one + kept_bytes(self.infos)
        return sum([each.nbytes for each in self._frames or self._planes]) + kept_bytes(self.infos)

    def _read_only_twin(self) -> Self | None:
        """Return a read-only twin for a `Fork`, if `map_arrays` would have to copy the planes."""
        if self._frames:
            twin = self.map_arrays(frozen)
        elif not (twin := copy.copy(self))._resized:
            return None
        twin._is_shared = True
        return twin

    def map_arrays(self, fn: Callable[[Plane], Plane]) -> Self:
        """Return a copy that holds `fn(y)` and `fn(uv)`. A run moves it to a device by this.

        If its frames hold more than those, `fn` is given the planes of each frame instead.
        """
        if self._frames:
            frames = tuple([frame.map_arrays(fn) for frame in self._current_frames()])
            twin = copy.copy(self)
            twin._frames, twin._planes = frames, ()
            return twin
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
        elif frames := twin._frames[rows]:
            twin._frames, twin._planes = frames, tuple(plane[rows] for plane in twin._planes)
        else:
            y, uv = self._stacked()
            twin._planes, twin._resized, twin._frames = (y[rows], uv[rows]), (), ()
        twin.infos = self.infos[rows]
        twin.color_matrices, twin.color_ranges = self.color_matrices[rows], self.color_ranges[rows]
        return twin

    def __iter__(self) -> Iterator[Frame]:
        if self._frames:
            return iter(self._current_frames())
        if self._resized:
            return map(ResizedFrame.to_frame, self._resized)
        return map(self._frame_of_row, range(len(self)))

    def __getstate__(self) -> Any:
        twin = copy.copy(self)
        if twin._frames:
            twin._frames, twin._planes = self._current_frames(), ()
        else:
            twin._stacked()
        return for_pickling(vars(twin))

    def __repr__(self) -> str:
        return f"<FrameBatch of {len(self)}, {self.width}x{self.height}>"

    def _stacked(self) -> tuple[Plane, ...]:
        if frames := self._resized:
            layout = frames[0].layout
            y = np.empty((len(frames), layout.height, layout.width), np.uint8)
            uv = np.empty((len(frames), *layout.chroma_shape), np.uint8)
            for frame, luma, chroma in zip(frames, y, uv, strict=True):
                frame.copy_to(luma, chroma)
        elif not self._planes:
            y, uv = map(np.stack, zip(*map(self._as_row, self._frames), strict=True))
        else:
            return self._planes
        self._planes = (frozen(y), frozen(uv)) if self._is_shared else (y, uv)
        self._resized = ()
        return self._planes

    def _as_row(self, frame: Frame) -> tuple[Plane, ...]:
        return frame._picture().as_yuv(_FORMATS[self.subsampling]).planes

    def _frame_of_row(self, n: int) -> Frame:
        planes = [frozen(plane[n]) for plane in self._planes]
        tags = self.color_matrices[n], self.color_ranges[n]
        return Frame._from_planes(planes, *tags, self.infos[n], _FORMATS[self.subsampling])

    def _current_frames(self) -> tuple[Frame, ...]:
        """Return the frames. Where someone has written to `y` or `uv`, that row takes its place."""
        if planes := self._planes:
            self._frames = tuple(
                frame
                if all(map(np.array_equal, self._as_row(frame), row))
                else self._frame_of_row(n)
                for n, (frame, *row) in enumerate(zip(self._frames, *planes, strict=True))
            )
        return self._frames


def frames_of(stage: str, item: object) -> Iterable[Frame]:
    if not isinstance(item, Frame | FrameBatch):
        raise InputError(f"{stage} takes a Frame or a FrameBatch, not {type(item).__name__}")
    return [item] if isinstance(item, Frame) else item


def check_slice(batch: object, rows: object) -> None:
    if not isinstance(rows, slice):
        raise TypeError(f"a {type(batch).__name__} takes slices, as in [2:3], not {rows!r}")
