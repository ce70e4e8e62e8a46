"""Applies a `RenderSpec` to runs of frames, with one call of each kernel for a whole run.

Checking a kernel's arguments takes tens of microseconds, which is as long as the kernel needs for
a small frame. So the checks run once for each input format, and later runs of that format only
put their addresses into the call that was prepared. Only a `ComingRun` is given such a call, and
only if the call was prepared for its kind of picture.
"""

import array
from collections.abc import Iterable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from stages.items._frame_run import (
    ComingRun,
    FrameRun,
    RunKind,
    SeparatePlanes,
    Stack,
    empty_stack,
    rows_at,
)
from stages.items._info import PLACEMENT, Infos
from stages.kernels._checks import AnyPlane, address, describe
from stages.kernels._format import FormatJob, PreparedFormat, interleave_chroma
from stages.kernels._resize import PreparedResize
from stages.kernels._table import native
from stages.transform._formatting import colour_table, format_picture, untint_bars
from stages.transform._geometry import lines_beside_picture, pixel_aspect_of, place
from stages.transform._resizing import (
    bar_samples,
    fill_bars,
    frame_jobs,
    needs_conversion,
    plain_format,
    resize_batch,
    resize_step,
    resized_format,
    spec_for,
)
from stages.transform._specs import BLACK_RGB, FormatSpec, RenderSpec, ResizeSpec
from streamkit import InputError, UsageError

# A resized run is one block of memory, which any one of its frames keeps alive.
_RESIZED_BYTES = 2_000_000
# Runs are joined up to these many frames and source pixels, so that no frame waits for long.
_JOINED_FRAMES, _JOINED_PIXELS = 64, 11_000_000


@final
class Renderer:
    """Compiles a transform for the format of its input, and again whenever that changes.

    Any number of threads may use it. Copying or pickling it gives a new one, with nothing compiled.
    """

    def __init__(self, transform: RenderSpec) -> None:
        self.transform = transform
        self._resize: _CompiledResize | None = None
        self._format: _CompiledFormat | None = None
        self._lines: tuple[object, list[tuple[int, int]]] = None, []  # with the placement they fit

    def render(self, run: FrameRun, rows: NDArray[Any]) -> Infos:
        """Write the tensor of each frame into one of `rows`, and return the new infos.

        Args:
            rows: Writable, with the transform's `row_shape` and `dtype`. Each must be C-contiguous,
                except that NCHW channels may lie further apart.
        """
        if self.transform.resize is None:
            self.format([(run, rows)])
            return run.infos
        infos, start = [], 0
        for piece in self.pieces(run):
            resized = self.resize(piece)
            self.format([(resized, rows[start : (start := start + len(piece))])])
            infos.append(resized.infos)
        return Infos.joined(infos)

    def pieces(self, run: FrameRun) -> list[FrameRun]:
        """Cut `run` where its resized frames would be too large to share their memory."""
        if (count := run.stack.count) == 1:
            return [run]
        try:
            most = self._resize_for(run).most_frames
        except (InputError, MemoryError):
            return [run]  # `resize` will raise it again.
        if count <= most:
            return [run]
        return [run[start : start + most] for start in range(0, count, most)]

    def resize(self, run: FrameRun) -> FrameRun:
        """Apply only the resize."""
        compiled = self._resize_for(run)
        compiled.fill(run, block := compiled.allocate(run.stack.count), 0)
        return FrameRun(block, run.color_matrix, run.color_range, run.infos.moved(compiled.step))

    def format(self, work: Iterable[tuple[FrameRun, NDArray[Any]]]) -> None:
        """Apply only the format. Each run comes with its rows, as for `render`."""
        spec, table, count = self.transform.require_format(), array.array("q"), 0
        # The table points to these.
        started: list[tuple[_CompiledFormat, Stack, NDArray[Any]]] = []
        compiled, (placement, lines) = self._format, self._lines
        for run, rows in work:
            flags, stack = rows.flags, run.stack
            if not (flags.writeable and flags.aligned and len(rows) == stack.count):
                raise _wrong_rows(spec, run, rows)
            if len(stack.planes) == 3 and stack.format.is_420:
                run = FrameRun(
                    stack := _interleaved(stack), run.color_matrix, run.color_range, run.infos
                )
            layout, addresses = stack.locate()
            if placement != (placement := PLACEMENT(run.infos.like)):
                lines = lines_beside_picture(run.infos.like)
                self._lines = placement, lines
            tags = run.color_matrix, run.color_range, lines
            key = layout, tags, rows.shape[1:], rows.strides[1:], rows.dtype
            if compiled is None or compiled.key != key:
                compiled = self._format = _CompiledFormat(spec, run, rows, key)
            if compiled.call is None:
                for frame, row in zip(run.frames(), rows, strict=True):
                    format_picture(spec, frame._picture(), row, compiled.lines)
                continue
            table += compiled.call.table(addresses[0], addresses[1], rows_at(rows))
            count += stack.count
            started.append((compiled, stack, rows))
        if started and (kernel := started[0][0].kernel) is not None:
            kernel.run(table, count)
        for each, stack, rows in started:
            if each.lines:
                each.untint(stack, rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self.transform,)

    def _resize_for(self, run: FrameRun) -> "_CompiledResize":
        key = run.stack.locate()[0], pixel_aspect_of(run.infos.like)
        if (compiled := self._resize) is None or compiled.key != key:
            if (spec := self.transform.resize) is None:
                raise UsageError("this transform has no resize")
            compiled = self._resize = _CompiledResize(spec, run, key)
        return compiled


@final
class RunJoiner:
    """Resizes one decoder's runs as they come, and joins them in one block of memory.

    A decoder's run must be short, so that it is still in the cache. The resized frames are small,
    and each later stage then pays for one run in place of several.

    Attributes:
        count: How many frames are in the block.
        room: How many more it can take.
        taken: How many frames were in the earlier blocks.
    """

    _block: Stack

    def __init__(self, renderer: Renderer) -> None:
        self.count = self.room = self.taken = 0
        self._renderer = renderer
        self._kind: tuple[Any, ...] = ()
        self._infos: list[Infos] = []

    def add(self, run: FrameRun, most: int) -> bool:
        """Resize one of `Renderer.pieces`. Return False if it must wait for a new block.

        Args:
            most: A new block is for no more frames than this, or than `run` has.
        """
        compiled = self._renderer._resize_for(run)
        kind = compiled, run.color_matrix, run.color_range, run.infos.like
        if not self._makes_room(kind, run.stack.count, most):
            return False
        compiled.fill(run, self._block, self.count)
        self._note(run.infos)
        return True

    def add_coming(self, coming: ComingRun, most: int) -> bool:
        """Have frames resized as they are decoded. The rest is as for `add`.

        Unless the resize is compiled for their kind, they are left to come as a run.
        """
        compiled, (layout, matrix, levels, like) = self._renderer._resize, coming.kind
        key = layout, pixel_aspect_of(like)
        if compiled is None or compiled.call is None or compiled.key != key:
            return True
        try:
            if not self._makes_room((compiled, matrix, levels, like), 1, most):
                return False
        except MemoryError:
            return True  # `add` meets it again.
        rows = slice(self.count, self.count + coming.frames)
        targets = compiled.targets(self._block, rows, coming.kind)
        if infos := coming.decode(compiled.call.for_each(targets)):
            self._note(infos)
        elif not self.count:
            del self._block
        return True

    def _makes_room(self, kind: tuple[Any, ...], least: int, most: int) -> bool:
        if self.count:
            return least <= self.room and kind == self._kind
        compiled, self._kind = kind[0], kind
        self._block = compiled.allocate(max(least, min(most, compiled.most_joined)))
        return True

    def _note(self, infos: Infos) -> None:
        self._infos.append(infos)
        self.count += len(infos)
        self.room = self._block.count - self.count

    def take(self) -> FrameRun:
        """Return the frames in the block as one run. There must be some."""
        compiled, matrix, levels, _ = self._kind
        stack = self._block.cut(slice(self.count)) if self.room else self._block
        if self.room > self.count:  # A few frames must not keep a whole block alive.
            planes = [plane.copy() for plane in stack.planes]
            stack = Stack(planes, stack.format, stack.count, stack.above, stack.below)
        infos = Infos.joined(self._infos).moved(compiled.step)
        self.taken += self.count
        self._infos, self.count, self.room = [], 0, 0
        del self._block
        return FrameRun(stack, matrix, levels, infos)


class _CompiledResize:
    """The resize for one input format. It never changes, so threads can share it.

    Attributes:
        key: All that the prepared call depends on, since that checks nothing.
        call: None if numpy does the work, or if each frame needs a conversion first.
    """

    def __init__(self, spec: ResizeSpec, run: FrameRun, key: object) -> None:
        (frame,) = run[:1].frames()
        self.key = key
        self._spec = spec = spec_for(spec, frame)
        self.step = resize_step(spec, frame)
        self._format = result = resized_format(spec, frame._format)
        self.call: PreparedResize | None = None
        kernel = None if needs_conversion(frame._format) else native("resize")
        top, bottom = 0, spec.height
        is_plain = result == plain_format(spec) and spec.bar_color == BLACK_RGB
        if kernel is not None and is_plain:
            _, down = place(spec, frame.width, frame.height, pixel_aspect_of(frame.info))
            top, bottom = max(0, down.offset), down.offset + down.scaled
            if result.is_420:  # Two rows that share their chroma are stored together.
                top, bottom = top - top % 2, bottom + bottom % 2
        self._bars = top, max(0, spec.height - bottom)
        y, uv = self.allocate(1).planes
        self.most_frames = max(1, _RESIZED_BYTES // int(y[0].nbytes + uv[0].nbytes))
        by_pixels = _JOINED_PIXELS // (frame.width * frame.height)
        self.most_joined = min(self.most_frames, _JOINED_FRAMES, by_pixels)
        if kernel is not None:
            luma, chroma = frame_jobs(spec, frame, y[0], uv[0], top)
            self._has_padding = luma.target.size < y[0].size
            self.call = PreparedResize(kernel, luma, chroma, (address(y), address(uv)))

    def fill(self, run: FrameRun, block: Stack, start: int) -> None:
        """Resize `run` into the pictures of `block` from `start` on."""
        rows = slice(start, start + run.stack.count)
        if self.call is None:
            resize_batch(self._spec, run.frames(), *block.cut(rows).planes)
        else:
            self.call.run(run.stack.locate()[1], self.targets(block, rows, run))

    def targets(self, block: Stack, rows: slice, tags: FrameRun | RunKind) -> list[Sequence[int]]:
        """Paint any bars of these pictures of `block`, and return their planes' addresses."""
        if self._has_padding:
            samples = bar_samples(
                self._spec.bar_color, self._format, tags.color_matrix, tags.color_range
            )
            fill_bars(block.planes[0][rows], block.planes[1][rows], samples)
        y, uv = block.locate()[1]
        return [y[rows], uv[rows]]

    def allocate(self, count: int) -> Stack:
        return empty_stack(count, self._spec.width, self._spec.height, self._format, *self._bars)


class _CompiledFormat:
    """The format conversion for one input format and one kind of row. It never changes either.

    Attributes:
        call: None if numpy does the work, or if each frame needs a conversion first.
        lines: See `untint_bars`.
    """

    def __init__(self, spec: FormatSpec, run: FrameRun, rows: NDArray[Any], key: object) -> None:
        stack, own = run.stack, run.stack.format
        if (rows.shape[1:], rows.dtype) != (spec.row_shape(*stack.size), spec.storage):
            raise _wrong_rows(spec, run, rows)
        self.key, self.kernel = key, native("format")
        self.lines = lines_beside_picture(run.infos.like)
        self.call: PreparedFormat | None = None
        is_readable = len(stack.planes) == 2 and own.pitch_x == own.pitch_y
        if self.kernel is None or not is_readable or own.tone_mapping is not None:
            return
        self._planar = spec.layout == "nchw"
        self._colours = colour_table(spec, run.color_matrix, run.color_range, own)
        (y, uv), is_full = stack.stored(0), not own.is_420
        job = FormatJob([y], [uv], [self._colours], rows[:1], is_full, stack.above, stack.below)
        self.call = PreparedFormat(job, planar=self._planar)
        stored = [(axis, line if axis else line - stack.above) for axis, line in self.lines]
        self.lines = [] if is_full else [(axis, line) for axis, line in stored if line >= 0]

    def untint(self, stack: Stack, rows: NDArray[Any]) -> None:
        stored = slice(stack.above, stack.size[1] - stack.below)
        for n, row in enumerate(rows[:, :, stored] if self._planar else rows[:, stored]):
            untint_bars(self.lines, stack.stored(n)[0], self._colours, row, planar=self._planar)


def _interleaved(stack: Stack) -> Stack:
    """The format kernel reads chroma from one plane."""
    u, v = map(_as_array, stack.planes[1:])
    uv = np.empty((*u.shape[:2], 2 * u.shape[2]), u.dtype)
    interleave_chroma(u, v, uv)
    return Stack((stack.planes[0], uv), stack.format, stack.count)


def _as_array(planes: AnyPlane | SeparatePlanes) -> AnyPlane:
    if not isinstance(planes, SeparatePlanes):
        return planes
    shape, strides, dtype = planes.layout
    views = [np.ndarray(shape, dtype, buffer, 0, strides) for buffer in planes.buffers]
    return views[0][None] if len(views) == 1 else np.array(views)


def _wrong_rows(spec: FormatSpec, run: FrameRun, rows: NDArray[Any]) -> InputError:
    shape = len(run), *spec.row_shape(*run.stack.size)
    return InputError(
        f"the rows must be a writable, contiguous {spec.storage} array of shape {shape}, "
        f"not {describe(rows)}"
    )
