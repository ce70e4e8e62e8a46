"""One NV12 picture."""

import math
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stages._arguments import one_of
from stages.items._color import BLACK, MATRICES, ColorMatrix, ColorRange
from stages.items._copying import for_pickling, frozen
from stages.items._info import FrameInfo, Geometry, moved, with_values
from stages.items._rgb import from_rgb, to_rgb
from stages.kernels._checks import Plane, check_plane, chroma_shape, describe
from stages.kernels._interleave import interleave_chroma
from streamkit import ArgumentError, InputError


@final
class Frame:
    """One NV12 picture. Its planes are read-only, and their rows may be padded.

    `numpy.asarray(frame)` is `frame.to_rgb()`.

    Args:
        y: Luma, uint8 of shape (H, W). It is not copied.
        uv: Interleaved chroma, uint8 of shape (ceil(H/2), 2 * ceil(W/2)). It is not copied.

    Attributes:
        nbytes: The size of both planes, without row padding.
    """

    __slots__ = ("_chroma", "_y", "color_matrix", "color_range", "info", "nbytes")

    def __init__(
        self,
        y: Plane,
        uv: Plane,
        *,
        color_matrix: ColorMatrix = "bt601",
        color_range: ColorRange = "limited",
        info: FrameInfo | None = None,
    ) -> None:
        if not isinstance(y, np.ndarray) or y.ndim != 2 or not y.size:
            raise InputError(f"Frame: y must be a 2-D uint8 array, not {describe(y)}")
        height, width = y.shape
        check_plane("Frame: y", y, (height, width))
        check_plane("Frame: uv", uv, chroma_shape(height, width))
        self.nbytes: int = y.size + uv.size
        self._y: Plane = frozen(y)
        self._chroma: tuple[Plane, ...] = (frozen(uv),)
        self.color_matrix = one_of("Frame", "color_matrix", color_matrix, MATRICES)
        self.color_range = one_of("Frame", "color_range", color_range, BLACK)
        self.info = info or FrameInfo(source="Frame", width=width, height=height)

    @classmethod
    def _from_planes(
        cls, planes: Sequence[Plane], matrix: ColorMatrix, color_range: ColorRange, info: FrameInfo
    ) -> "Frame":
        """Wrap read-only Y and UV, or Y, U and V, with no checks.

        The resize kernel reads either form, so U and V are interleaved only when `uv` is read.
        """
        frame = cls.__new__(cls)
        frame._y, frame._chroma = planes[0], tuple(planes[1:])
        frame.nbytes = planes[0].nbytes + planes[1].nbytes * (len(planes) - 1)
        frame.color_matrix, frame.color_range, frame.info = matrix, color_range, info
        return frame

    @property
    def y(self) -> Plane:
        """Luma, (H, W). `y.strides[0]` is the distance between its rows."""
        return self._y

    @property
    def uv(self) -> Plane:
        """Chroma as U, V, U, V, of shape (ceil(H/2), 2 * ceil(W/2))."""
        if len(chroma := self._chroma) == 2:
            uv = np.empty(chroma_shape(self.height, self.width), np.uint8)
            interleave_chroma(chroma[0], chroma[1], uv)
            chroma = self._chroma = (frozen(uv),)
        return chroma[0]

    @property
    def width(self) -> int:
        return int(self._y.shape[1])

    @property
    def height(self) -> int:
        return int(self._y.shape[0])

    def to_rgb(self) -> Plane:
        """Return a new (H, W, 3) uint8 array. This and `with_rgb` block, so use them in a `Map`."""
        return to_rgb(self._y, self.uv, self.color_matrix, self.color_range)

    def with_rgb(self, rgb: ArrayLike) -> "Frame":
        """Return a frame with this one's info, colour tags and size, and another picture."""
        picture, shape = np.asarray(rgb), (self.height, self.width, 3)
        if picture.dtype != np.uint8 or picture.shape != shape:
            raise InputError(f"with_rgb: needs uint8 of shape {shape}, not {describe(picture)}")
        planes = [frozen(p) for p in from_rgb(picture, self.color_matrix, self.color_range)]
        return Frame._from_planes(planes, self.color_matrix, self.color_range, self.info)

    def with_values(self, /, **values: Any) -> "Frame":
        """Return the same picture with `values` added to `info.values`, which every stage keeps."""
        planes, info = (self._y, *self._chroma), with_values(self.info, values)
        return Frame._from_planes(planes, self.color_matrix, self.color_range, info)

    def crop(self, box: ArrayLike) -> "Frame":
        """Return a view of (left, top, right, bottom), whose info maps back to the source frame.

        The box is clipped to the frame, and grown to even edges, since chroma can only be cut
        there. `info.region` of the result says what was taken.
        """
        edges = np.asarray(box, np.float64)
        if edges.shape != (4,) or not np.isfinite(edges).all():
            raise ArgumentError(f"crop: box must be (left, top, right, bottom), not {box!r}")
        left, top = (max(0, math.floor(edge / 2) * 2) for edge in edges[:2])
        # A detector may give a box of no width, which then gets the pixels that it lies on.
        right, bottom = (
            min(side, 2 * max(math.ceil(high / 2), math.floor(low / 2) + 1))
            for side, low, high in zip((self.width, self.height), edges[:2], edges[2:], strict=True)
        )
        if left >= right or top >= bottom or (edges[2:] < edges[:2]).any():
            raise ArgumentError(
                f"crop: {edges.tolist()} holds no pixel of a {self.width}x{self.height} frame"
            )
        lanes = 2 if len(chroma := self._chroma) == 1 else 1
        halves = (
            slice(top // 2, (bottom + 1) // 2),
            slice(left // 2 * lanes, (right + 1) // 2 * lanes),
        )
        planes = [self._y[top:bottom, left:right], *(plane[halves] for plane in chroma)]
        x0, y0, x1, y1 = self.info.geometry.to_source((left, top, right, bottom)).tolist()
        info = moved(self.info, Geometry(offset_x=-left, offset_y=-top), (x0, y0, x1, y1))
        return Frame._from_planes(planes, self.color_matrix, self.color_range, info)

    def _read_only_twin(self) -> "Frame | None":
        """Return a twin for a `Fork`, if `map_arrays` would have to interleave U and V."""
        return self.__copy__() if len(self._chroma) == 2 else None

    def map_arrays(self, fn: Callable[[Plane], Plane]) -> "Frame":
        """Return a copy that holds `fn(y)` and `fn(uv)`. A run moves frames to a device by this."""
        planes = fn(self._y), fn(self.uv)
        return Frame._from_planes(planes, self.color_matrix, self.color_range, self.info)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Frame holds NV12, so it cannot become RGB without a copy")
        return np.asarray(self.to_rgb(), dtype)

    def __copy__(self) -> "Frame":
        planes = self._y, *self._chroma
        return Frame._from_planes(planes, self.color_matrix, self.color_range, self.info)

    def __reduce__(self) -> tuple[Any, ...]:
        planes = for_pickling((self._y, *self._chroma))
        return Frame._from_planes, (planes, self.color_matrix, self.color_range, self.info)

    def __repr__(self) -> str:
        return (
            f"<Frame {self.width}x{self.height} {self.color_matrix} {self.color_range}, "
            f"{self.info.source!r} at {self.info.time:.3f} s>"
        )
