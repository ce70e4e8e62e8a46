"""A frame that was resized before its batch was complete."""

import functools
import math
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from stages.items._color import BLACK, ColorMatrix, ColorRange
from stages.items._copying import for_pickling, frozen
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.items._pixel_format import PixelFormat
from stages.kernels._checks import AnyPlane, Plane, chroma_shape


@dataclass(frozen=True, eq=False)
class ResizedLayout:
    """How resized frames lie in their memory: dense luma, and interleaved chroma right after it.

    A letterbox's rows above `top`, and from `bottom` on, are not stored. `Format` fills them in
    with no arithmetic.

    Attributes:
        format: 4:2:0 or 4:4:4, with no tone mapping left to do.
        is_plain: The format is the 8-bit YUV that the resize's `FrameBatch` shows as `y` and `uv`.
            Otherwise every row is stored, and the batch keeps a `Frame` of it.
        padding_lines: See `lines_beside_picture`. Rows are counted from the top of the target.
    """

    width: int
    height: int
    format: PixelFormat
    is_plain: bool
    top: int
    bottom: int
    color_matrix: ColorMatrix
    color_range: ColorRange
    padding_lines: tuple[tuple[int, int], ...]

    @functools.cached_property
    def full_chroma(self) -> bool:
        return self.format.pitch_x == 1

    @property
    def is_whole(self) -> bool:
        return self.bottom - self.top == self.height

    @property
    def chroma_shape(self) -> tuple[int, int]:
        return chroma_shape(self.height, self.width, self.full_chroma)

    @property
    def nbytes(self) -> int:
        rows = self.bottom - self.top
        samples = rows * self.width + math.prod(chroma_shape(rows, self.width, self.full_chroma))
        return samples * self.format.dtype.itemsize

    def planes(self, memory: Plane) -> tuple[AnyPlane, AnyPlane]:
        """Return the rows of Y and of UV that `memory` stores."""
        rows = self.bottom - self.top
        samples = memory if self.is_plain else memory.view(self.format.dtype)
        y, uv = samples[: rows * self.width], samples[rows * self.width :]
        return y.reshape(rows, self.width), uv.reshape(-1, self.chroma_shape[1])

    def stored_rows(self, y: Plane, uv: Plane) -> tuple[Plane, Plane]:
        """Cut planes of the full size to the rows that are stored."""
        top, bottom = self.top, self.bottom
        chroma = uv[top:bottom] if self.full_chroma else uv[top // 2 : (bottom + 1) // 2]
        return y[top:bottom], chroma


@final
class ResizedFrame:
    """A future row of a `FrameBatch`. Only the `Resize` that it was made for ever receives it.

    Attributes:
        memory: Read-only, and laid out as `layout` says.
        info: The frame's info, with the resize in its geometry.
        nbytes: The memory that it takes, with any source frame that its info keeps.
        tensors: If the frame ends a batch that has been formatted already, the infos of that
            batch and its array.
    """

    __slots__ = ("info", "layout", "memory", "nbytes", "tensors")

    def __init__(self, memory: Plane, layout: ResizedLayout, info: FrameInfo, nbytes: int) -> None:
        self.memory = memory
        self.layout = layout
        self.info = info
        self.nbytes = nbytes
        self.tensors: tuple[list[FrameInfo], NDArray[Any]] | None = None

    @property
    def color_matrix(self) -> ColorMatrix:
        return self.layout.color_matrix

    @property
    def color_range(self) -> ColorRange:
        return self.layout.color_range

    @property
    def y(self) -> Plane:
        return self.planes()[0]

    @property
    def uv(self) -> Plane:
        return self.planes()[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return ResizedFrame, (for_pickling(self.memory), self.layout, self.info, self.nbytes)

    def __copy__(self) -> "ResizedFrame":
        return ResizedFrame(self.memory, self.layout, self.info, self.nbytes)

    def planes(self) -> tuple[Plane, Plane]:
        """Return read-only Y and UV. They are views, unless black rows have to be added."""
        if self.layout.is_whole:
            return self.layout.planes(self.memory)
        y = np.empty((self.layout.height, self.layout.width), np.uint8)
        uv = np.empty(self.layout.chroma_shape, np.uint8)
        self.copy_to(y, uv)
        return frozen(y), frozen(uv)

    def to_frame(self) -> Frame:
        tags = self.color_matrix, self.color_range
        return Frame._from_planes(self.planes(), *tags, self.info, self.layout.format)

    def copy_to(self, y: Plane, uv: Plane) -> None:
        layout = self.layout
        if not layout.is_whole:
            y[:], uv[:] = BLACK[layout.color_range], 128
        stored = layout.planes(self.memory)
        for target, source in zip(layout.stored_rows(y, uv), stored, strict=True):
            target[:] = source
