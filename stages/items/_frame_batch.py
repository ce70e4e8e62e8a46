"""Pictures of equal size."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, final

import numpy as np

from stages._arguments import one_of
from stages.items import _showing
from stages.items._color import ColorMatrix, ColorRange
from stages.items._copying import Copyable, for_pickling, frozen
from stages.items._frame import Frame
from stages.items._frame_run import FrameRun, Stack, empty_stack
from stages.items._info import FrameInfo, Infos, kept_bytes
from stages.items._picture import Picture
from stages.items._pixel_format import YUV420, YUV444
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

    # The pictures are in these, one after another. `Format` reads them where they lie.
    _stacks: tuple[Stack, ...]
    # For pictures that 8-bit YUV cannot hold, the copy that `y` and `uv` have shown.
    _narrowed: Stack | None = None
    _is_read_only = False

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
        self._stacks = (Stack((y, uv), _FORMATS[subsampling], len(infos)),)
        self.infos: Sequence[FrameInfo] = Infos.of(infos)
        self.color_matrices = tuple(color_matrices)
        self.color_ranges = tuple(color_ranges)
        self.subsampling = subsampling

    @classmethod
    def _of(
        cls,
        stacks: Iterable[Stack],
        infos: Infos,
        color_matrices: Iterable[ColorMatrix],
        color_ranges: Iterable[ColorRange],
        subsampling: Subsampling,
    ) -> "FrameBatch":
        """Batch pictures of one size, with no copy. `subsampling` is that of `y` and `uv`."""
        batch = cls.__new__(cls)
        batch._stacks, batch.infos, batch.subsampling = tuple(stacks), infos, subsampling
        batch.color_matrices, batch.color_ranges = tuple(color_matrices), tuple(color_ranges)
        return batch

    @classmethod
    def _of_runs(cls, runs: Sequence[FrameRun], subsampling: Subsampling) -> "FrameBatch":
        stacks, infos, matrices, ranges = [], [], list[ColorMatrix](), list[ColorRange]()
        for run in runs:
            stacks.append(run.stack)
            infos.append(run.infos)
            matrices += [run.color_matrix] * run.stack.count
            ranges += [run.color_range] * run.stack.count
        return cls._of(stacks, Infos.joined(infos), matrices, ranges, subsampling)

    @property
    def y(self) -> Plane:
        """Luma, (N, H, W)."""
        y: Plane = self._shown().planes[0]
        return y

    @property
    def uv(self) -> Plane:
        """Interleaved chroma: (N, ceil(H/2), 2 * ceil(W/2)), or in 4:4:4 (N, H, 2 * W)."""
        uv: Plane = self._shown().planes[1]
        return uv

    @property
    def width(self) -> int:
        return self._stacks[0].size[0]

    @property
    def height(self) -> int:
        return self._stacks[0].size[1]

    @property
    def nbytes(self) -> int:
        """The size of the planes, and of any source frames that the infos keep."""
        nbytes = kept_bytes(self.infos)
        for stack in self._stacks:
            if stack.above or stack.below:
                width, height = stack.size
                chroma = chroma_shape(height, width, not stack.format.is_420)
                nbytes += stack.count * (width * height + math.prod(chroma))
            else:
                nbytes += stack.planes[0].nbytes + stack.planes[1].nbytes
        return nbytes

    def map_arrays(self, fn: Callable[[Plane], Plane]) -> Self:
        """Return a copy that holds `fn(y)` and `fn(uv)`. A run moves it to a device by this.

        If its frames hold more than those, `fn` is given their own planes, with N in front.
        """
        if self._is_plain():
            stacks = [self._shown()]
        else:
            stacks = [each.whole(self.color_ranges[rows]) for each, rows in self._placed()]
        return self._with(Stack([*map(fn, s.planes)], s.format, s.count) for s in stacks)

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, rows: slice) -> "FrameBatch":
        check_slice(self, rows)
        chosen = range(len(self))[rows]
        if len(self._stacks) == 1 and self._narrowed is None:
            stacks = [self._stacks[0].cut(rows)]
        else:
            stacks = []
            for stack, own in self._placed()[:: 1 if chosen.step > 0 else -1]:
                if inside := [n - own.start for n in chosen if own.start <= n < own.stop]:
                    onward = stack.cut(slice(inside[0], None, chosen.step))
                    stacks.append(onward.cut(slice(len(inside))))
        twin = self._with(stacks or [self._stacks[0].cut(slice(0))])
        twin.infos = self.infos[rows]
        twin.color_matrices, twin.color_ranges = self.color_matrices[rows], self.color_ranges[rows]
        return twin

    def __iter__(self) -> Iterator[Frame]:
        return itertools.chain.from_iterable(map(FrameRun.frames, self._runs()))

    def __getstate__(self) -> Any:
        """Stored pickles have this form: `y` and `uv`, or else frames that hold more."""
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        if self._is_plain() or not len(self):
            return for_pickling(state | {"_planes": tuple(copy.copy(self)._shown().planes)})
        return state | {"_frames": tuple(self), "_is_shared": self._is_read_only}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name[0] != "_"})
        self.infos = Infos.of(self.infos)
        if frames := state.get("_frames"):
            self._stacks = tuple(FrameRun.of(frame).stack for frame in frames)
            self._is_read_only = state.get("_is_shared", False)
        else:
            self._stacks = (Stack(state["_planes"], _FORMATS[self.subsampling], len(self)),)

    def __repr__(self) -> str:
        return f"<FrameBatch of {len(self)}, {self.width}x{self.height}>"

    def _repr_html_(self) -> str | None:
        if _showing.is_on_device(self._stacks[0].planes[0]):
            return None
        frames = (frame for n in _showing.spread(len(self)) for frame in self[n : n + 1])
        return _showing.sheet(repr(self), ((each.to_rgb(), each.info.time) for each in frames))

    def _read_only_twin(self) -> Self:
        """Return a twin for a `Fork`. `map_arrays` might have to copy the planes."""
        twin = self._with(
            Stack([*map(frozen, s.planes)], s.format, s.count, s.above, s.below)
            for s, _ in self._placed()
        )
        twin._is_read_only = True
        return twin

    def _runs(self) -> list[FrameRun]:
        """Return the frames as runs, which end where their tags or their geometry change."""
        runs, infos, start = [], Infos.of(self.infos), 0
        kinds = list(zip(self.color_matrices, self.color_ranges, infos.placements(), strict=True))
        if len(self._stacks) == 1 and self._narrowed is None and kinds == kinds[:1] * len(kinds):
            return [FrameRun(self._stacks[0], *kind[:2], infos) for kind in kinds[:1]]
        for stack, rows in self._placed():
            for (matrix, color_range, _), group in itertools.groupby(kinds[rows]):
                stop = start + len(list(group))
                own = slice(start - rows.start, stop - rows.start)
                part = stack if stop - start == stack.count else stack.cut(own)
                runs.append(FrameRun(part, matrix, color_range, infos[start:stop]))
                start = stop
        return runs

    def _with(self, stacks: Iterable[Stack]) -> Self:
        twin = copy.copy(self)
        twin._stacks, twin._narrowed = tuple(stacks), None
        return twin

    def _is_plain(self) -> bool:
        """Whether `y` and `uv` hold all that the pictures do."""
        return all(stack.format == _FORMATS[self.subsampling] for stack in self._stacks)

    def _placed(self) -> list[tuple[Stack, slice]]:
        """Return each stack with its rows. A row that was written to in `y` or `uv` prevails."""
        placed, start = [], 0
        for stack in self._stacks:
            placed.append((stack, slice(start, start := start + stack.count)))
        if (narrowed := self._narrowed) is None:
            return placed
        before, singles = self._narrow(placed), []
        for stack, rows in placed:
            for n in range(rows.start, rows.stop):
                is_same = all(map(np.array_equal, before.stored(n), narrowed.stored(n)))
                source, at = (stack, n - rows.start) if is_same else (narrowed, n)
                singles.append((source.cut(slice(at, at + 1)), slice(n, n + 1)))
        return singles

    def _shown(self) -> Stack:
        """Return the stack of `y` and `uv`. What is written to those is written to the batch."""
        first = self._stacks[0]
        if self._narrowed is not None:
            return self._narrowed
        is_plain = self._is_plain()
        if is_plain and len(self._stacks) == 1 and not (first.above or first.below):
            return first
        shown = self._narrow(self._placed())
        if self._is_read_only:
            shown.planes = [*map(frozen, shown.planes)]
        if is_plain:
            self._stacks = (shown,)
        else:
            self._narrowed = shown
        return shown

    def _narrow(self, placed: Sequence[tuple[Stack, slice]]) -> Stack:
        """Copy the pictures into one stack of 8-bit YUV."""
        plain = _FORMATS[self.subsampling]
        whole = empty_stack(len(self), self.width, self.height, plain)
        y, uv = whole.planes
        for stack, rows in placed:
            if stack.format == plain:
                stack.copy_to(y[rows], uv[rows], self.color_ranges[rows])
                continue
            for own, n in enumerate(range(rows.start, rows.stop)):
                tags = self.color_matrices[n], self.color_ranges[n]
                picture = Picture(tuple(stack.stored(own)), stack.format, *tags)
                y[n], uv[n] = picture.as_yuv(plain).planes
        return whole


def frames_of(stage: str, item: object) -> Iterable[Frame]:
    if not isinstance(item, Frame | FrameBatch):
        raise InputError(f"{stage} takes a Frame or a FrameBatch, not {type(item).__name__}")
    return [item] if isinstance(item, Frame) else item


def check_slice(batch: object, rows: object) -> None:
    if not isinstance(rows, slice):
        advice = "; index its array for one row" if hasattr(batch, "array") else ""
        raise TypeError(f"a {type(batch).__name__} takes slices, as in [2:3], not {rows!r}{advice}")
