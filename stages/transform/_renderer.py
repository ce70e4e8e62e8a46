"""Applies a `Transform` to one frame after another, with little Python for each.

Checking a kernel's arguments takes tens of microseconds, which is as long as the kernel needs for
a small frame. So the checks run once for each input format, and later frames of that format only
put their addresses into the call that was prepared. Those addresses never leave the renderer.
"""

from collections.abc import Sequence
from typing import Any, Protocol, final

import numpy as np
from numpy.typing import NDArray

from stages.items._frame import Frame
from stages.items._info import FrameInfo, moved
from stages.items._resized_frame import ResizedFrame
from stages.kernels._checks import Plane, address, chroma_shape, describe
from stages.kernels._format import FormatJob, PreparedFormat, format_planes
from stages.kernels._interleave import interleave_chroma
from stages.kernels._resize import PreparedResize, resize_planes
from stages.transform._formatting import blacken_padding, colour_table
from stages.transform._geometry import lines_beside_picture
from stages.transform._pool import FrameBuffer, FramePool
from stages.transform._resizing import fill_black, frame_jobs, resize_step
from stages.transform._specs import ResizeSpec, Transform
from streamkit import InputError, UsageError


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
    """

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self._pool = None if transform.resize is None else FramePool(transform.resize)
        self._scratch: FrameBuffer | None = None
        self._input_format: object = None
        self._resize: _CompiledResize | None = None
        self._format: _CompiledFormat | None = None

    def render(self, frame: Frame, row: NDArray[Any]) -> FrameInfo:
        """Write the frame's tensor into `row`, and return its info with the new geometry.

        Args:
            row: Writable and C-contiguous, with the transform's `row_shape` and `dtype`.
        """
        planes, info = self._accept(frame), frame.info
        if self._pool is not None:
            if (scratch := self._scratch) is None:
                scratch = self._scratch = self._pool.take()
            info = self._resize_into(scratch, frame, planes)
            planes = scratch.y, scratch.uv
        if self._format is None:
            self._format = _CompiledFormat(self._transform, frame, info, planes)
        self._format.run(planes, row)
        return info

    def resize(self, frame: Frame) -> ResizedFrame:
        """Apply only the resize. The result's memory is used again once no view of it is alive."""
        if (pool := self._pool) is None:
            raise UsageError("this transform has no resize")
        planes, buffer = self._accept(frame), pool.take()
        info = self._resize_into(buffer, frame, planes)
        y, uv = pool.lend(buffer)
        return ResizedFrame(y, uv, frame.color_matrix, frame.color_range, info)

    def resize_alike(self, planes: Sequence[ForeignPlane], info: FrameInfo) -> ResizedFrame | None:
        """Resize a picture of the same format as the last frame, without making a `Frame` of it.

        That halves the Python for each picture. The caller answers for the format: `planes` must
        have the sizes of the last frame's. Return None if the picture has to go through `resize`.

        Args:
            info: For the result, with the geometry that the last result had.
        """
        compiled, pool = self._resize, self._pool
        if compiled is None or compiled.call is None or pool is None:
            return None
        if [plane.line_size for plane in planes] != compiled.strides:
            return None
        buffer = pool.take()
        compiled.prepare(buffer)
        compiled.call.run([plane.buffer_ptr for plane in planes], buffer.address)
        return ResizedFrame(*pool.lend(buffer), compiled.matrix, compiled.levels, info)

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderer, (self._transform,)

    def _accept(self, frame: Frame) -> tuple[Plane, ...]:
        """Return the frame's planes, and discard what was compiled for another input format."""
        planes, info = (frame._y, *frame._chroma), frame.info
        # The prepared calls check nothing, so this must hold all that they depend on.
        input_format = (
            [(plane.shape, plane.strides, plane.dtype) for plane in planes],
            frame.color_matrix,
            frame.color_range,
            info.width,
            info.height,
            info.pixel_aspect,
            info.geometry,
            info.region,
        )
        if input_format != self._input_format:
            self._input_format, self._resize, self._format = input_format, None, None
        return planes

    def _resize_into(
        self, buffer: FrameBuffer, frame: Frame, planes: tuple[Plane, ...]
    ) -> FrameInfo:
        if (compiled := self._resize) is None:
            assert self._transform.resize is not None
            compiled = _CompiledResize(self._transform.resize, frame, planes, buffer)
            self._resize = compiled
        compiled.prepare(buffer)
        if compiled.call is None:
            resize_planes(frame_jobs(compiled.spec, frame, buffer.y, buffer.uv))
        else:
            compiled.call.run([address(plane) for plane in planes], buffer.address)
        return moved(frame.info, compiled.step)


class _CompiledResize:
    """The resize for frames of one input format. `call` is None if numpy does the work."""

    def __init__(
        self, spec: ResizeSpec, frame: Frame, planes: tuple[Plane, ...], buffer: FrameBuffer
    ) -> None:
        luma, chroma = frame_jobs(spec, frame, buffer.y, buffer.uv)
        # Another thread that reads `frame.uv` changes the frame's planes from three to two.
        chroma = chroma._replace(sources=planes[1:])
        self.spec = spec
        self.step = resize_step(spec, frame)
        self.pads = luma.target.size < buffer.y.size
        self.call = PreparedResize.of(luma, chroma, buffer.address)
        self.strides = [plane.strides[0] for plane in planes]
        self.matrix, self.levels = frame.color_matrix, frame.color_range

    def prepare(self, buffer: FrameBuffer) -> None:
        """Fill in any letterbox padding, unless the buffer still has it from an earlier frame."""
        if self.pads and buffer.padded_for is not self:
            fill_black(buffer.y, buffer.uv, self.levels)
        buffer.padded_for = self


class _CompiledFormat:
    """The format conversion for frames of one input format, after any resize."""

    def __init__(
        self, transform: Transform, frame: Frame, info: FrameInfo, planes: tuple[Plane, ...]
    ) -> None:
        spec = transform.require_format()
        self._shape, self._dtype = transform.row_shape(frame.width, frame.height), transform.dtype
        self._planar = spec.layout == "nchw"
        self._full_chroma = transform.resize is not None and transform.resize.full_chroma
        self._colours = colour_table(spec, frame.color_matrix, frame.color_range)
        self._padding_lines = [] if self._full_chroma else lines_beside_picture(info)
        # The kernel reads interleaved chroma, so separate U and V planes pass through this one.
        self._uv = np.empty(chroma_shape(*planes[0].shape), np.uint8) if len(planes) == 3 else None
        # A resize always writes to the same scratch planes, whose addresses the call has already.
        self._planes_move = transform.resize is None
        self._call: PreparedFormat | None = None

    def run(self, planes: tuple[Plane, ...], row: NDArray[Any]) -> None:
        if row.shape != self._shape or row.dtype != self._dtype or not row.flags.carray:
            raise InputError(
                f"the row must be a writable, contiguous {self._dtype} array of shape "
                f"{self._shape}, not {describe(row)}"
            )
        y, uv = planes[0], planes[1]
        if self._uv is not None:
            uv = self._uv
            interleave_chroma(planes[1], planes[2], uv)
        if self._call is not None:
            if self._planes_move:
                self._call.read_from(y, uv)
            self._call.run(row)
        else:
            job = FormatJob([y], [uv], [self._colours], row[None], self._full_chroma)
            format_planes(job, planar=self._planar)
            self._call = PreparedFormat.of(job, planar=self._planar)
        if self._padding_lines:
            blacken_padding(self._padding_lines, y, self._colours, row, planar=self._planar)
