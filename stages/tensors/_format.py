"""Frames to the tensors that a model takes."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

from stages._advice import advising
from stages._arguments import Align, aligned, integer, seconds
from stages._limits import check_size
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._frame_run import FrameRun
from stages.items._info import FrameInfo
from stages.items._tensor_batch import Layout, TensorBatch
from stages.kernels._checks import describe
from stages.tensors._base import BatchPlan, checked_batch, store
from stages.transform._renderer import Renderer
from stages.transform._specs import FormatSpec, RenderSpec
from streamkit import ArgumentError, Device, InputError, Stage, StageContext
from streamkit.tensor import Quant, needs_broadcast

Formattable = FrameBatch | Frame | TensorBatch | np.ndarray[Any, Any]

# One launch takes further batches only up to this size in all.
_LAUNCH_BYTES = 10_000_000


@final
@advising({}, "name its arguments, as in Format(layout='nchw', dtype='float32', mean=, std=)")
class Format(Stage[Formattable, TensorBatch]):
    """Converts frames to tensors, by each frame's own planes, matrix and range.

    It also takes float CHW tensors, as an array (C, H, W) or (N, C, H, W) or as a `TensorBatch`.
    Like the FPGA's `format_image`, it then reorders and pads them, and keeps their values unless
    `mean` or `std` is given.

    In 4:2:0, each 2x2 block of pixels shares its chroma. Whole frames in lossless RGB come back
    exactly, 4:2:2 and 4:4:4 within one level of a float64 calculation, and floats get the full
    depth. A `mean` above 16 is refused for frames, since it was meant for levels of 0 to 255.

    Frames of different sizes in one batch are an `InputError`. With `on_error="skip"` they come out
    one by one instead.

    Args:
        color: "rgb", "bgr" or "gray", which is luma.
        layout: "nhwc" or "nchw".
        dtype: "float32" and "float16" are in 0..1 before `mean` and `std`; "uint8" is 0..255, and
            "uint16" is 0..65535.
        mean: Subtracted from each channel, in the order of the output. One number serves all.
        std: Then divides each channel.
        align: Pad the channels with zeros to a multiple of this, or by the FPGA's rule: "fpga".
        quant: Quantise the float32 values, in the same kernel. It then decides the type.
        batch_size: Gather this many single `Frame`s into each batch, where no `Resize` does. The
            frames of a batch must have one size. With 1, each item gives one batch.
        batch_timeout: Emit a short batch this many seconds after its first frame arrived.
    """

    input_memory = "device"

    def __init__(
        self,
        *,
        color: Literal["rgb", "bgr", "gray"] = "rgb",
        layout: Layout = "nhwc",
        dtype: Literal["float32", "float16", "uint8", "uint16"] = "float32",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        align: Align = 1,
        quant: Quant | None = None,
        batch_size: int = 1,
        batch_timeout: float | None = None,
    ) -> None:
        self._spec = FormatSpec.checked(
            "Format",
            color=color,
            layout=layout,
            dtype=dtype,
            mean=mean,
            std=std,
            align=align,
            quant=quant,
        )
        self._batch_size = integer("Format", "batch_size", batch_size)
        seconds("Format", "batch_timeout", batch_timeout)
        self._batch_timeout = batch_timeout

    async def work(self, context: StageContext[Formattable, TensorBatch]) -> None:
        tensors_seen, renderer = 0, Renderer(RenderSpec(None, self._spec))
        is_on_host = context.offer(self._spec, moves=False)

        async def from_frames(frames: FrameBatch | list[Frame]) -> TensorBatch:
            infos = frames.infos if isinstance(frames, FrameBatch) else [f.info for f in frames]
            sized = frames if isinstance(frames, FrameBatch) else frames[0]
            shape = self._spec.channels, sized.height, sized.width
            out = await self._allocate(context.device, infos, *shape)
            await context.queue.run(
                format_batch, self._spec, frames, out, writes=out, kernel="Format"
            )
            return out

        async def format_item(item: Formattable) -> TensorBatch:
            nonlocal tensors_seen
            if isinstance(item, Frame | FrameBatch):
                return await from_frames([item] if isinstance(item, Frame) else item)
            array = self._checked_tensors(item)
            count, channels, height, width = array.shape
            if isinstance(item, TensorBatch):
                infos = item.infos
            else:
                known: dict[str, Any] = {"width": width, "height": height}
                known |= {"source": context.source, "arrived": context.device.now()}
                infos = tuple(FrameInfo(index=tensors_seen + n, **known) for n in range(count))
            out = await self._allocate(context.device, infos, channels, height, width)
            await context.queue.run(
                self._from_tensors, array, out, writes=out, kernel="Format", reformats=True
            )
            tensors_seen += count
            return out

        async def format_waiting(items: list[Any]) -> list[TensorBatch]:
            if type(items[0]) is not FrameBatch:
                return [await format_item(items[0])]
            if len(batches := self._for_one_launch(items)) > 1:
                with contextlib.suppress(Exception):  # The batch at fault raises it in its turn.
                    return await _format_together(renderer, batches, context)
            return await _format_together(renderer, batches[:1], context)

        async def format_gathered(items: list[Formattable]) -> TensorBatch:
            return await from_frames(_frames_of_one_size(items))

        if self._batch_size == 1:
            await (context.map_waiting(format_waiting) if is_on_host else context.map(format_item))
        else:
            await context.map_batches(
                format_gathered, self._batch_size, timeout=self._batch_timeout
            )

    def _for_one_launch(self, items: list[Any]) -> list[FrameBatch]:
        """Return the first batch, and those after it that have its size and fit beside it."""
        size, batches = items[0]._stacks[0].size, items[:1]
        room = _LAUNCH_BYTES // max(1, self._spec.row_bytes(*size)) - len(items[0])
        for item in items[1:]:
            is_alike = type(item) is FrameBatch and item._stacks[0].size == size
            if not is_alike or (room := room - len(item.color_ranges)) < 0:
                break
            batches.append(item)
        return batches

    async def _allocate(
        self, device: Device, infos: Sequence[FrameInfo], channels: int, height: int, width: int
    ) -> TensorBatch:
        spec = self._spec
        return await BatchPlan(
            infos=infos,
            layout=spec.layout,
            height=height,
            width=width,
            channels=channels,
            lanes=aligned(channels, spec.align),
            dtype=spec.storage,
            quant=spec.quant,
        ).allocate("Format", device)

    def _checked_tensors(self, item: object) -> NDArray[Any]:
        array = checked_batch("Format", item)._data() if isinstance(item, TensorBatch) else item
        if not (
            isinstance(array, np.ndarray)
            and array.dtype.kind == "f"
            and array.ndim in (3, 4)
            and array.size
        ):
            raise InputError(f"Format takes frames, or float CHW tensors, not {describe(array)}")
        if self._spec.color != "rgb" or self._spec.dtype in ("uint8", "uint16"):
            raise InputError(
                "Format: color and dtype='uint8' or 'uint16' apply to frames, not to tensors"
            )
        try:
            needs_broadcast(array.shape, *(values.shape for values in self._tensor_scaling()))
        except ArgumentError:
            message = f"Format: mean and std have 3 values, for {array.shape[-3]} channels"
            raise InputError(message) from None
        return array if array.ndim == 4 else array[None]

    def _tensor_scaling(self) -> list[NDArray[np.float64]]:
        """Return the mean and the std, each as one value if it is the same for all channels."""
        return [
            np.reshape(v[:1] if len({*v}) == 1 else v, (-1, 1, 1)) for v in self._spec.mean_and_std
        ]

    def _from_tensors(self, array: NDArray[Any], out: TensorBatch) -> None:
        if self._spec.normalises:
            mean, std = self._tensor_scaling()
            array = (array - mean) / std
        store(out, array if out.quant is None else out.quant.quantize(array, axis=1))


async def _format_together(
    renderer: Renderer, batches: list[FrameBatch], context: StageContext[Any, TensorBatch]
) -> list[TensorBatch]:
    """Format batches of one size on the host, in one launch."""
    spec, empty = renderer.transform.require_format(), context.device.empty
    shape, dtype = spec.row_shape(batches[0].width, batches[0].height), spec.storage
    check_size("Format", len(batches[0]), math.prod(shape) * dtype.itemsize)
    results, arrays, runs, channels = [], [], [], spec.channels
    for batch in batches:  # Each has its own memory, so that keeping one pins no other.
        (array,) = await empty(((len(batch.color_ranges), *shape), dtype))
        arrays.append(array)
        runs.append(batch._runs())
        results.append(TensorBatch._of(array, batch.infos, spec.layout, channels, spec.quant))
    await context.queue.run(_format_runs, renderer, runs, arrays, writes=arrays, kernel="Format")
    return results


def format_batch(spec: FormatSpec, frames: FrameBatch | list[Frame], out: TensorBatch) -> None:
    """The host's form of the kernel "Format", for frames."""
    runs = frames._runs() if isinstance(frames, FrameBatch) else list(map(FrameRun.of, frames))
    _format_runs(Renderer(RenderSpec(None, spec)), [runs], [out.array])


def _format_runs(
    renderer: Renderer, batches: list[list[FrameRun]], arrays: list[NDArray[Any]]
) -> None:
    work = []
    for runs, array in zip(batches, arrays, strict=True):
        start = 0
        for run in runs:
            work.append((run, array[start : (start := start + run.stack.count)]))
    renderer.format(work)


def _frames_of_one_size(items: Sequence[object]) -> list[Frame]:
    frames: list[Frame] = []
    for item in items:
        if not isinstance(item, Frame):
            raise InputError(
                f"Format: batch_size gathers single Frames, not {type(item).__name__}; leave it "
                "out, or give it to the Resize before"
            )
        frames.append(item)
        if item._planes[0].shape != frames[0]._planes[0].shape:
            first, other = (
                f"{frame.width}x{frame.height} (frame {frame.info.index} of {frame.info.source!r})"
                for frame in (frames[0], item)
            )
            raise InputError(
                f"Format: frames of {first} and {other} cannot share a batch; put a Resize before "
                "it, or leave batch_size out"
            )
    return frames
