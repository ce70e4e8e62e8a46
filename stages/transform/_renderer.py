"""Applies a `Transform` to one frame after another, with little Python for each.

Checking a kernel's arguments takes tens of microseconds, which is as long as the kernel needs for
a small frame. So the checks run once for each input format, and later frames of that format only
put their addresses into the call that was prepared. Those addresses never leave the renderer.
"""

import functools
from collections.abc import Sequence
from typing import Any, Protocol, final

import numpy as np
from numpy.typing import NDArray

from stages.items._frame import Frame
from stages.items._info import FrameInfo, kept_bytes, moved
from stages.items._pixel_format import YUV420
from stages.items._resized_frame import ResizedFrame, ResizedLayout
from stages.kernels._checks import Plane, address, chroma_shape
from stages.kernels._format import FormatJob, PreparedFormat, format_planes
from stages.kernels._interleave import interleave_chroma
from stages.kernels._resize import PreparedResize, resize_planes
from stages.transform._formatting import (
    blacken_padding,
    blacken_resized,
    check_target,
    colour_table,
    format_frames,
    resized_job,
)
from stages.transform._geometry import lines_beside_picture, pixel_aspect_of, place
from stages.transform._pool import FrameBuffer, FramePool
from stages.transform._resizing import (
    fill_black,
    frame_jobs,
    needs_conversion,
    plain_format,
    resize_frame,
    resize_step,
    resized_format,
    spec_for,
)
from stages.transform._specs import FormatSpec, ResizeSpec, Transform
from streamkit import UsageError

# Equal layouts become one object, so that what is cached for a layout serves every decoder.
_layout = functools.lru_cache(maxsize=64)(ResizedLayout)


class ForeignPlane(Protocol):
    """A plane in a decoder's own memory."""

    @property
    def buffer_ptr(self) -> int: ...

    @property
    def line_size(self) -> int: ...


@final
class Renderer:
    """Compiles a transform for the format of its input, and again whenever that changes.

    The values are those of the `Resize` and `Format` stages, bit for bit. A renderer serves one
    thread at a time. Copying or pickling it gives a new one, with nothing compiled.

    Args:
        pool: The memory for resized frames, if other renderers are to share it.
    """

    def __init__(self, transform: Transform, pool: FramePool | None = None) -> None:
        self._transform = transform
        self._input_format: object = None
        self._resize: _CompiledResize | None = None
        self._format: _CompiledFormat | None = None
        self._pool = pool or FramePool()
        self._unfinished: list[object] = []  # This keeps alive what the prepared call points to.

    def render(self, frame: Frame, row: NDArray[Any]) -> FrameInfo:
        """Write the frame's tensor into `row`, and return its info with the new geometry.

        Args:
            row: Writable, with the transform's `row_shape` and `dtype`. It must be C-contiguous,
                except that NCHW channels may lie further apart.
        """
        planes, info, resize = self._accept(frame), frame.info, self._resize
        if resize is not None:
            info = resize.run(frame, planes, resize.scratch)
        if self._format is None:
            if not (frame._format == YUV420 if resize is None else resize.layout.is_plain):
                self._format_other(frame, info, row)
                return info
            self._format = _CompiledFormat(self._transform.require_format(), frame, resize)
        self._format.run(planes, row)
        return info

    def resize(self, frame: Frame) -> ResizedFrame:
        """Apply only the resize. The result's memory is used again once no view of it is alive."""
        planes, resize = self._accept(frame), self._resize
        if resize is None:
            raise UsageError("this transform has no resize")
        buffer = self._pool.take(resize.stored_bytes)
        info = resize.run(frame, planes, buffer)
        nbytes = resize.stored_bytes + kept_bytes((info,))
        return ResizedFrame(self._pool.lend(buffer), resize.layout, info, nbytes)

    def resize_alike(self, planes: Sequence[ForeignPlane], info: FrameInfo) -> ResizedFrame | None:
        """Resize a picture of the same format as the last frame, without making a `Frame` of it.

        That halves the Python for each picture. The caller answers for the format: `planes` must
        have the sizes of the last frame's. Return None if the picture has to go through `resize`.
        The result has no pixels until `finish` is called, so that one call can do several.

        Args:
            info: For the result, with the geometry that the last result had.
        """
        resize, pool = self._resize, self._pool
        if resize is None or resize.call is None:
            return None
        if [plane.line_size for plane in planes] != resize.strides:
            return None
        buffer = pool.take(resize.stored_bytes)
        if buffer.padded_for is not resize.token:
            resize.pad(buffer)
        memory = pool.lend(buffer)
        self._unfinished.append((planes, memory))
        resize.call.add([plane.buffer_ptr for plane in planes], buffer.address)
        return ResizedFrame(memory, resize.layout, info, resize.stored_bytes)

    def finish(self) -> None:
        """Write the pixels of what `resize_alike` has returned."""
        if self._unfinished and self._resize is not None and self._resize.call is not None:
            try:
                self._resize.call.run()
            finally:
                self._unfinished.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self._transform,)

    def _format_other(self, frame: Frame, info: FrameInfo, row: NDArray[Any]) -> None:
        """Format a frame that is not plain 8-bit YUV. No call is prepared for those."""
        spec, flags = self._transform.require_format(), row.flags
        if (resize := self._resize) is not None:
            frame = ResizedFrame(resize.scratch.memory, resize.layout, info, 0).to_frame()
        shape = spec.row_shape(frame.width, frame.height)
        check_target(row, shape, spec.storage, flags.writeable and flags.aligned)
        format_frames(spec, [frame], row[None])

    def _accept(self, frame: Frame) -> tuple[Plane, ...]:
        """Return the frame's planes, and discard what was compiled for another input format."""
        self.finish()
        planes, info = frame._planes, frame.info
        # The prepared calls check nothing, so this must hold all that they depend on.
        input_format = (
            [(plane.shape, plane.strides, plane.dtype) for plane in planes],
            frame._format,
            frame.color_matrix,
            frame.color_range,
            info.width,
            info.height,
            info.pixel_aspect,
            info.geometry,
            info.region,
        )
        if input_format != self._input_format:
            self._input_format = self._resize = self._format = None
            if (spec := self._transform.resize) is not None:
                self._resize = _CompiledResize(spec_for(spec, frame), frame, planes)
            self._input_format = input_format
        return planes


class _CompiledResize:
    """The resize for frames of one input format.

    Attributes:
        call: None if numpy does the work, or if the frames need a conversion too.
        scratch: Where a frame that is formatted at once is resized to.
    """

    def __init__(self, spec: ResizeSpec, frame: Frame, planes: tuple[Plane, ...]) -> None:
        self.spec = spec
        self.step = resize_step(spec, frame)
        self.layout = layout = _layout_for(spec, frame, moved(frame.info, self.step))
        self.scratch = FrameBuffer(layout.nbytes)
        y, uv = layout.planes(self.scratch.memory)
        self.stored_bytes = layout.nbytes
        self._has_padding = False
        self.call: PreparedResize | None = None
        if not needs_conversion(frame._format):
            luma, chroma = frame_jobs(spec, frame, y, uv, layout.top)
            self._has_padding = luma.target.size < y.size
            self.call = PreparedResize.of(luma, chroma, self.scratch.address)
        self.strides = [plane.strides[0] for plane in planes]
        # A buffer that referred to the resize itself would be in a cycle with it.
        self.token = object()

    def run(self, frame: Frame, planes: tuple[Plane, ...], buffer: FrameBuffer) -> FrameInfo:
        if buffer.padded_for is not self.token:
            self.pad(buffer)
        if self.call is None:
            y, uv = self.layout.planes(buffer.memory)
            if needs_conversion(frame._format):
                resize_frame(self.spec, frame, y, uv)
            else:
                resize_planes(frame_jobs(self.spec, frame, y, uv, self.layout.top))
        else:
            self.call.add([address(plane) for plane in planes], buffer.address)
            self.call.run()
        return moved(frame.info, self.step)

    def pad(self, buffer: FrameBuffer) -> None:
        """Fill in any letterbox padding among the stored rows. It stays for later frames."""
        if self._has_padding:
            layout = self.layout
            fill_black(*layout.planes(buffer.memory), layout.color_range, layout.format)
        buffer.padded_for = self.token


def _layout_for(spec: ResizeSpec, frame: Frame, resized: FrameInfo) -> ResizedLayout:
    _, down = place(spec, frame.width, frame.height, pixel_aspect_of(frame.info))
    top, bottom = max(0, down.offset), down.offset + down.scaled
    result = resized_format(spec, frame._format)
    is_plain = result == plain_format(spec)
    if not is_plain or needs_conversion(frame._format):
        top, bottom = 0, spec.height
    lines: list[tuple[int, int]] = []
    if result.is_420:  # Two rows that share their chroma are stored together.
        top, bottom = top - top % 2, bottom + bottom % 2
        lines = lines_beside_picture(resized)
    bottom = min(bottom, spec.height)
    stored = tuple(
        (axis, line)
        for axis, line in lines
        if (line < spec.width if axis else top <= line < bottom)
    )
    tags = frame.color_matrix, frame.color_range
    return _layout(spec.width, spec.height, result, is_plain, top, bottom, *tags, stored)


class _CompiledFormat:
    """The format conversion for frames of one input format, or for what `resize` makes of them."""

    def __init__(self, spec: FormatSpec, frame: Frame, resize: _CompiledResize | None) -> None:
        sized = frame if resize is None else resize.layout
        self._spec = spec
        self._resize = resize
        self._shape, self._dtype = spec.row_shape(sized.width, sized.height), spec.storage
        self._planar = spec.layout == "nchw"
        self._colours = colour_table(spec, frame.color_matrix, frame.color_range)
        self._padding_lines = (
            lines_beside_picture(frame.info) if resize is None else resize.layout.padding_lines
        )
        self._uv: Plane | None = None
        self._call: PreparedFormat | None = None
        self._strides: tuple[int, ...] = ()

    def run(self, planes: tuple[Plane, ...], row: NDArray[Any]) -> None:
        """Format `planes`, or if there is a resize, what that has left in its scratch buffer."""
        flags = row.flags
        check_target(row, self._shape, self._dtype, flags.writeable and flags.aligned)
        if row.strides != self._strides:
            self._call = None
        if (resize := self._resize) is None:
            self._format_planes(planes, row)
            return
        if self._call is None:
            self._prepare(resized_job(self._spec, resize.layout, resize.scratch.memory, row))
        else:
            self._call.run(row)
        if self._padding_lines:
            blacken_resized(self._spec, resize.layout, resize.scratch.memory, row)

    def _format_planes(self, planes: tuple[Plane, ...], row: NDArray[Any]) -> None:
        y, uv = planes[0], planes[1]
        if len(planes) == 3:  # The kernel reads interleaved chroma.
            if self._uv is None:
                self._uv = np.empty(chroma_shape(*y.shape), np.uint8)
            uv = self._uv
            interleave_chroma(planes[1], planes[2], uv)
        if self._call is None:
            self._prepare(FormatJob([y], [uv], [self._colours], row[None]))
        else:
            self._call.read_from(y, uv)
            self._call.run(row)
        if self._padding_lines:
            blacken_padding(self._padding_lines, y, self._colours, row, planar=self._planar)

    def _prepare(self, job: FormatJob) -> None:
        """Do `job` with all its checks, and keep the call for rows with the same strides."""
        format_planes(job, planar=self._planar)
        self._call = PreparedFormat.of(job, planar=self._planar)
        self._strides = job.target.strides[1:]
