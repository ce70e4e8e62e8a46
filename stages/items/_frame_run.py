"""Several frames of one format, which Python handles at the cost of one."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from stages.items._color import ColorMatrix, ColorRange
from stages.items._copying import frozen
from stages.items._frame import Frame
from stages.items._info import FrameInfo, Infos, changed, kept_bytes
from stages.items._picture import Picture
from stages.items._pixel_format import PixelFormat
from stages.kernels._checks import AnyPlane, address, chroma_shape, describe
from stages.kernels._library import PictureCall
from streamkit import InputError

_ADDRESS = operator.attrgetter("buffer_ptr")

PlaneLayout = tuple[tuple[int, int], tuple[int, int], np.dtype[Any]]
Located = tuple[object, list[Sequence[int]]]
"""All that a kernel's call depends on, and for each plane its address in each picture."""


@final
class SeparatePlanes:
    """Stands for a read-only (N, H, W) array whose planes lie apart, in a decoder's own memory.

    Attributes:
        buffers: PyAV's planes.
        layout: The shape, the strides and the type of each.
    """

    __slots__ = ("buffers", "layout")

    def __init__(self, buffers: Sequence[Any], layout: PlaneLayout) -> None:
        self.buffers, self.layout = buffers, layout

    def __getitem__(self, rows: slice) -> "SeparatePlanes":
        return SeparatePlanes(self.buffers[rows], self.layout)

    def plane(self, n: int) -> AnyPlane:
        shape, strides, dtype = self.layout
        view = np.ndarray(shape, dtype, self.buffers[n], 0, strides)
        view.flags.writeable = False
        return view


Planes = AnyPlane | SeparatePlanes
"""One plane of each of N pictures."""


@final
class Stack:
    """N pictures of one size and pixel format.

    Attributes:
        above: A letterbox has this many black rows on top, which are not stored. `below` are those
            at the bottom. Only 8-bit YUV with interleaved chroma leaves them out.
        size: The width and the height of a picture.
    """

    __slots__ = ("_located", "above", "below", "count", "format", "planes", "size")

    def __init__(
        self,
        planes: Sequence[Planes],
        pixel_format: PixelFormat,
        count: int,
        above: int = 0,
        below: int = 0,
    ) -> None:
        self.planes: Sequence[Any] = planes
        self.format = pixel_format
        self.count = count
        self.above, self.below = above, below
        first = planes[0]
        shape = first.layout[0] if isinstance(first, SeparatePlanes) else first.shape
        self.size: tuple[int, int] = shape[-1], above + shape[-2] + below
        self._located: Located | None = None

    def locate(self) -> Located:
        if self._located is None:
            layouts, addresses = [], list[Sequence[int]]()
            for each in self.planes:
                if type(each) is SeparatePlanes:
                    layouts.append(each.layout)
                    addresses.append(list(map(_ADDRESS, each.buffers)))
                elif each.ndim != 3 or len(each) != self.count:
                    raise InputError(
                        f"{describe(each)} is not a plane of each of {self.count} frames"
                    )
                else:
                    layouts.append((each.shape[1:], each.strides[1:], each.dtype))
                    addresses.append(rows_at(each))
            self._located = (layouts, self.format, self.above, self.below), addresses
        return self._located

    def cut(self, rows: slice) -> "Stack":
        cut = operator.itemgetter(rows)
        count = len(range(self.count)[rows])
        part = Stack([*map(cut, self.planes)], self.format, count, self.above, self.below)
        if (located := self._located) is not None:
            part._located = located[0], [*map(cut, located[1])]
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has other addresses."""
        return Stack, (self.planes, self.format, self.count, self.above, self.below)

    def stored(self, n: int) -> list[AnyPlane]:
        """Return read-only views of the rows that are stored of one picture."""
        return [
            each.plane(n) if type(each) is SeparatePlanes else frozen(each[n])
            for each in self.planes
        ]

    def copy_to(self, y: AnyPlane, uv: AnyPlane, color_ranges: Sequence[ColorRange]) -> None:
        """Fill whole planes, with N in front, with pictures that have interleaved chroma."""
        if self.above or self.below:
            for luma, chroma, color_range in zip(y, uv, color_ranges, strict=True):
                luma[:], chroma[:] = self.format.black(color_range)
        tops = self.above, self.above // self.format.pitch_y
        for target, source, top in zip((y, uv), self.planes, tops, strict=True):
            target[:, top : top + source.shape[1]] = source

    def whole(self, color_ranges: Sequence[ColorRange]) -> "Stack":
        """Return the stack itself, or a copy with the black rows that it leaves out."""
        if not (self.above or self.below):
            return self
        whole = empty_stack(self.count, *self.size, self.format)
        self.copy_to(whole.planes[0], whole.planes[1], color_ranges)
        return whole


def empty_stack(
    count: int, width: int, height: int, pixel_format: PixelFormat, above: int = 0, below: int = 0
) -> Stack:
    """Return new memory for pictures in 4:2:0 or 4:4:4, with interleaved chroma."""
    rows, dtype = height - above - below, pixel_format.dtype
    chroma = chroma_shape(rows, width, pixel_format.pitch_x == 1)
    planes = np.empty((count, rows, width), dtype), np.empty((count, *chroma), dtype)
    return Stack(planes, pixel_format, count, above, below)


def rows_at(array: AnyPlane) -> Sequence[int]:
    """Return the address of each of `array`'s rows, along its first axis."""
    start, step = address(array), array.strides[0]
    return range(start, start + step * len(array), step) if step else [start] * len(array)


@final
class FrameRun:
    """Consecutive frames of one source. Their infos differ only in the index and the times.

    A decoder makes runs, and the renderer takes them. Once resized, a run may go to the `Resize`
    that it was made for, and no other stage ever receives one.

    Attributes:
        is_run: Tells the runtime to treat it as that many single items.
    """

    __slots__ = ("_frames", "color_matrix", "color_range", "infos", "stack")
    is_run = True

    def __init__(
        self, stack: Stack, color_matrix: ColorMatrix, color_range: ColorRange, infos: Infos
    ) -> None:
        self.stack = stack
        self.color_matrix = color_matrix
        self.color_range = color_range
        self.infos = infos
        self._frames: list[Frame] | None = None

    @classmethod
    def of(cls, frame: Frame) -> "FrameRun":
        stack = Stack([plane[None] for plane in frame._planes], frame._format, 1)
        return cls(stack, frame.color_matrix, frame.color_range, Infos((frame.info,)))

    @property
    def nbytes(self) -> int:
        """The size of a resized run, and of any source frames that its infos keep."""
        y, uv = self.stack.planes
        return int(y.nbytes + uv.nbytes) + kept_bytes(self.infos)

    def __len__(self) -> int:
        return self.stack.count

    def __getitem__(self, rows: slice) -> "FrameRun":
        return FrameRun(self.stack.cut(rows), self.color_matrix, self.color_range, self.infos[rows])

    def picture(self, n: int) -> Picture:
        """Return the rows that are stored of one frame."""
        planes = tuple(self.stack.stored(n))
        return Picture(planes, self.stack.format, self.color_matrix, self.color_range)

    def frames(self) -> list[Frame]:
        if self._frames is not None:
            return self._frames
        stack, tags = self.stack, (self.color_matrix, self.color_range)
        stack = stack.whole([self.color_range] * stack.count)
        return [
            Frame._from_planes(stack.stored(n), *tags, info, stack.format)
            for n, info in enumerate(self.infos)
        ]

    def keep_frames(self) -> None:
        """Put each frame into its own `info.frame`."""
        frames = self._frames = self.frames()
        for frame in frames:  # It keeps a twin, since a frame in its own info would be a cycle.
            frame.info = changed(frame.info, frame=copy.copy(frame))
        self.infos = Infos(tuple([frame.info for frame in frames]))


class RunKind(NamedTuple):
    """All that the frames of a decoder's run have in common.

    Attributes:
        layout: The first half of what `Stack.locate` gives.
        like: Their info, but for the index and the times.
    """

    layout: object
    color_matrix: ColorMatrix
    color_range: ColorRange
    like: FrameInfo


class ComingRun(NamedTuple):
    """A decoder expects its next frames to be of one kind. Whoever reads it may ignore this.

    Attributes:
        frames: How many it expects.
        decode: Call this at most once, before the decoder's next step. The kernel then takes each
            frame as it is decoded, and they come in no run. It returns their infos, which may be
            fewer than the call is for, or none.
    """

    kind: RunKind
    frames: int
    decode: Callable[[PictureCall], Infos]
