"""Frames to the tensors that a model takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import Align, aligned, alignment, is_number, one_of, quantisation
from stages.items._color import ColorMatrix, ColorRange, conversion
from stages.items._frame import Frame, frozen
from stages.items._frame_batch import FrameBatch
from stages.items._info import Box, FrameInfo, Geometry
from stages.items._tensor_batch import Layout, TensorBatch
from stages.kernels._checks import describe
from stages.kernels._format import COLUMNS, FormatJob, finish, format_frames
from stages.tensors._base import Form, store
from streamkit import ArgumentError, InputError, Stage, StageContext
from streamkit.tensor import Quant, needs_broadcast

Formattable = FrameBatch | Frame | TensorBatch | np.ndarray[Any, Any]


@final
class Format(Stage[Formattable, TensorBatch]):
    """Converts NV12 to tensors, by each frame's own matrix and range.

    It also takes float CHW tensors, as an array (C, H, W) or (N, C, H, W) or as a `TensorBatch`.
    Like the FPGA's `format_image`, it then reorders and pads them, and keeps their values unless
    `mean` or `std` is given.

    Args:
        color: "rgb", "bgr" or "gray", which is luma.
        layout: "nhwc" or "nchw".
        dtype: "float32" and "float16" are in 0..1 before `mean` and `std`; "uint8" is 0..255.
        mean: Subtracted from each channel, in the order of the output. One number serves all.
        std: Then divides each channel.
        align: Pad the channels with zeros to a multiple of this, or by the FPGA's rule: "fpga".
        quant: Quantise the float32 values, in the same kernel. It then decides the type.
    """

    input_memory = "device"

    def __init__(
        self,
        *,
        color: Literal["rgb", "bgr", "gray"] = "rgb",
        layout: Layout = "nhwc",
        dtype: Literal["float32", "float16", "uint8"] = "float32",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        align: Align = 1,
        quant: Quant | None = None,
    ) -> None:
        self._color = one_of("Format", "color", color, ("rgb", "bgr", "gray"))
        self._layout = one_of("Format", "layout", layout, ("nhwc", "nchw"))
        self._dtype = np.dtype(one_of("Format", "dtype", dtype, ("float32", "float16", "uint8")))
        self._align = alignment("Format", align)
        self._quant = None if quant is None else quantisation("Format", quant)
        if quant is not None and self._dtype != np.float32:
            raise ArgumentError(f"Format: quant decides the type, so it cannot go with {dtype!r}")
        self._channels = 1 if color == "gray" else 3
        self._normalises = mean is not None or std is not None
        if self._normalises and self._dtype == np.uint8:
            raise ArgumentError("Format: mean and std need a float dtype, not 'uint8'")
        self._mean = _per_channel("mean", 0.0 if mean is None else mean, self._channels)
        self._std = _per_channel("std", 1.0 if std is None else std, self._channels)
        if min(self._std) <= 0:
            raise ArgumentError(f"Format: std must be above 0, not {std!r}")

    async def work(self, context: StageContext[Formattable, TensorBatch]) -> None:
        colours = functools.cache(self._colours)
        tensors_seen = 0

        async def allocate(
            infos: Sequence[FrameInfo], channels: int, height: int, width: int
        ) -> TensorBatch:
            return await Form(
                infos=infos,
                layout=self._layout,
                height=height,
                width=width,
                channels=channels,
                lanes=aligned(channels, self._align),
                dtype=self._dtype,
                quant=self._quant,
            ).allocate(context.device)

        def from_nv12(item: Frame | FrameBatch, out: TensorBatch) -> None:
            planar, job = self._layout == "nchw", _job(item, colours, out.array)
            format_frames(job, planar=planar)
            if not job.full_chroma:
                _blacken_borders(job, out.infos, planar)

        async def format_item(item: Formattable) -> TensorBatch:
            nonlocal tensors_seen
            if isinstance(item, Frame | FrameBatch):
                infos = (item.info,) if isinstance(item, Frame) else item.infos
                out = await allocate(infos, self._channels, item.height, item.width)
                await context.queue.run(from_nv12, item, out, writes=out, kernel="Format")
                return out
            array = self._checked_tensors(item)
            count, channels, height, width = array.shape
            if isinstance(item, TensorBatch):
                infos = item.infos
            else:
                known: dict[str, Any] = {"width": width, "height": height}
                known |= {"source": context.source, "arrived": context.device.now()}
                infos = tuple(FrameInfo(index=tensors_seen + n, **known) for n in range(count))
            out = await allocate(infos, channels, height, width)
            await context.queue.run(
                self._from_tensors, array, out, writes=out, kernel="Format", reformats=True
            )
            tensors_seen += count
            return out

        await context.map(format_item)

    def _colours(self, matrix: ColorMatrix, levels: ColorRange) -> NDArray[np.float32]:
        top = 1 if self._dtype == np.uint8 else 255
        channels = zip(conversion(self._color, matrix, levels), self._mean, self._std, strict=True)
        table = np.zeros((self._channels, COLUMNS), np.float32)
        table[:, :6] = [(*row, 1 / (top * std), (0 - mean) / std) for row, mean, std in channels]
        if (quant := self._quant) is not None:
            for column, values in enumerate((quant.scale, quant.zero_point, *quant.clamp_range), 6):
                table[:, column] = values
        return frozen(table)

    def _checked_tensors(self, item: object) -> NDArray[Any]:
        array = item._data() if isinstance(item, TensorBatch) else item
        if not (
            isinstance(array, np.ndarray)
            and array.dtype.kind == "f"
            and array.ndim in (3, 4)
            and array.size
        ):
            raise InputError(f"Format takes frames, or float CHW tensors, not {describe(array)}")
        if self._color != "rgb" or self._dtype == np.uint8:
            raise InputError("Format: color and dtype='uint8' apply to frames, not to tensors")
        try:
            needs_broadcast(array.shape, *(values.shape for values in self._tensor_scaling()))
        except ArgumentError:
            message = f"Format: mean and std have 3 values, for {array.shape[-3]} channels"
            raise InputError(message) from None
        return array if array.ndim == 4 else array[None]

    def _tensor_scaling(self) -> list[NDArray[np.float64]]:
        """Return the mean and the std, each as one value if it is the same for all channels."""
        return [
            np.reshape(v[:1] if len({*v}) == 1 else v, (-1, 1, 1)) for v in (self._mean, self._std)
        ]

    def _from_tensors(self, array: NDArray[Any], out: TensorBatch) -> None:
        if self._normalises:
            mean, std = self._tensor_scaling()
            array = (array - mean) / std
        store(out, array if self._quant is None else self._quant.quantize(array, axis=1))


def _job(
    item: Frame | FrameBatch,
    colours: Callable[[ColorMatrix, ColorRange], NDArray[np.float32]],
    target: NDArray[Any],
) -> FormatJob:
    if isinstance(item, Frame):
        return FormatJob(
            [item.y], [item.uv], [colours(item.color_matrix, item.color_range)], target
        )
    tables = list(map(colours, item.color_matrices, item.color_ranges))
    y, uv = item._planes  # the addresses are those of the separate planes, until they are stacked
    addresses = item._addresses if isinstance(y, tuple) else ()
    return FormatJob(y, uv, tables, target, item.subsampling == "4:4:4", addresses)


def _blacken_borders(job: FormatJob, infos: Sequence[FrameInfo], planar: bool) -> None:
    """Where a letterboxed picture ends on an odd line, the padding has taken its chroma."""
    geometry: Geometry | None = None
    lines: list[tuple[int, int]] = []
    for n, (y, info, colours) in enumerate(zip(job.y, infos, job.colours, strict=True)):
        if info.geometry is not geometry or info.region is not None:
            geometry = info.geometry
            lines = _lines_beside(geometry, info.region or (0, 0, info.width, info.height))
        for axis, line in lines:
            if line < y.shape[axis] and (y.take(line, axis) == colours[0, 0]).all():
                planes = job.target[n] if planar else job.target[n].transpose(2, 0, 1)
                black = [[finish(np.float32(0), colour)] for colour in colours]
                planes.swapaxes(1, 1 + axis)[: len(black), line] = black


def _lines_beside(geometry: Geometry, box: Box) -> list[tuple[int, int]]:
    """Return the rows (axis 0) and columns outside the picture that share chroma with it."""
    left, top, right, bottom = box
    lines = []
    for axis, low, high, scale, offset in (
        (0, top, bottom, geometry.scale_y, geometry.offset_y),
        (1, left, right, geometry.scale_x, geometry.offset_x),
    ):
        start, stop = round(low * scale + offset), round(high * scale + offset)
        lines += [
            (axis, n) for edge, n in ((start, start - 1), (stop, stop)) if edge % 2 and n >= 0
        ]
    return lines


def _per_channel(name: str, given: Any, channels: int) -> tuple[float, ...]:
    values = list(given) if isinstance(given, Sequence | np.ndarray) else [given] * channels
    if len(values) != channels or not all(map(is_number, values)):
        raise ArgumentError(
            f"Format: {name} must be one finite number, or {channels} of them, not {given!r}"
        )
    return tuple(map(float, values))
