"""The resize as a stage."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, final

import anyio.lowlevel

from stages._advice import advising
from stages._arguments import integer, seconds
from stages._limits import check_size, gather_limit
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._frame_run import FrameRun
from stages.kernels._taps import Interpolation
from stages.resize._operator import ResizeOperator
from stages.transform._renderer import Renderer
from stages.transform._resizing import spec_for
from stages.transform._specs import BLACK_RGB, Fit, FormatSpec, RenderSpec, ResizeOffer, ResizeSpec
from streamkit import InputError, Stage, StageContext


@final
@advising({}, "write Resize(width, height, batch_size=8)")
class Resize(Stage[Frame, FrameBatch]):
    """Resizes frames, in batches. A source's last batch may be short.

    Give `width` and `height` for one size. Or let the size follow each picture's shape, with the
    next four arguments; a batch then also ends where that size changes.

    One batch may mix the sources' sizes, matrices and ranges, and any size may be odd. The depth is
    kept. Values are within one level of a float64 calculation.

    Args:
        shortest_edge: Scale until the shorter side is this long.
        min_pixels: Enlarge a picture that has fewer pixels than this.
        max_pixels: Shrink a picture that has more pixels than this. No result exceeds it.
        multiple: Make each side a multiple of this, such as a model's patch size.
        batch_size: The frames in a batch.
        batch_timeout: Emit a short batch this many seconds after its first frame arrived.
        fit: "stretch" fills the target; "letterbox" keeps the aspect and pads with bars; "crop"
            keeps the aspect and takes the centre.
        crop_fraction: Scale as if to a target larger by 1 / this, and take its centre. 224 / 256
            with "crop" is the usual rule for ImageNet.
        interpolation: "bilinear", "bicubic" or "nearest", all with half-pixel centres. "nearest"
            copies the source's own values, which suits masks and depth.
        antialias: Widen the filter when shrinking, as Pillow and torchvision do. If false, the
            filter is that of OpenCV and the MLU.
        full_chroma: Keep chroma for every pixel of the target. It costs a little more, and comes
            closer to resizing in RGB.
        bar_color: The (red, green, blue) of a letterbox's bars. YOLO is trained with 114 in each.
        cores: How many of a card's cores share each launch.
        channel: The card's memory channel that launches are pinned to.

    Sizes:
        The shape that is kept is the shown one, by `info.pixel_aspect`. Once resized, pixels are
        taken to be square. A letterbox's size is rounded half up and centred, and its black is
        Y=16, or 0 in full range. A crop's size and the longer side after `shortest_edge` are
        rounded down, as in torchvision.

        `shortest_edge`, `multiple`, `min_pixels` and `max_pixels` apply in that order, and `fit`
        deals with the small change of shape that rounding makes. A budget with a multiple gives
        Qwen2-VL's sizes, wherever those keep to the budget.

    Filters:
        "bicubic" has a = -0.5 with `antialias`, as in Pillow, and -0.75 without, as in OpenCV.
        Chroma is resized at its own resolution, unless `full_chroma` makes the batch 4:4:4. A mask
        in colour needs that too.
    """

    input_memory = "device"

    def __init__(
        self,
        width: int | None = None,
        height: int | None = None,
        *,
        shortest_edge: int | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        multiple: int | None = None,
        batch_size: int = 1,
        batch_timeout: float | None = None,
        fit: Fit = "stretch",
        crop_fraction: float = 1.0,
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
        full_chroma: bool = False,
        bar_color: Sequence[int] = BLACK_RGB,
        cores: int = 1,
        channel: int | None = None,
    ) -> None:
        self._spec = ResizeSpec.checked(
            "Resize",
            width,
            height,
            shortest_edge=shortest_edge,
            min_pixels=min_pixels,
            max_pixels=max_pixels,
            multiple=multiple,
            fit=fit,
            crop_fraction=crop_fraction,
            interpolation=interpolation,
            antialias=antialias,
            full_chroma=full_chroma,
            bar_color=bar_color,
        )
        channel = None if channel is None else integer("Resize", "channel", channel, least=0)
        self._op = ResizeOperator(self._spec, integer("Resize", "cores", cores), channel)
        self._batch_size = integer("Resize", "batch_size", batch_size)
        seconds("Resize", "batch_timeout", batch_timeout)
        self._batch_timeout = batch_timeout

    async def work(self, context: StageContext[Frame, FrameBatch]) -> None:
        await Resizing(self._op, self._batch_size, context).run(self._batch_timeout)


class Resizing:
    """A frame is resized at the first of three chances, so that few whole frames are ever held.

    The decoder does it if it takes the stage's offer. Otherwise, on the host, it is done while the
    stage waits for the rest of the batch. What is left is done in one launch for the batch.
    """

    def __init__(
        self, operator: ResizeOperator, batch_size: int, context: StageContext[Frame, FrameBatch]
    ) -> None:
        self._operator = operator
        self._spec = operator.spec
        self._batch_size = batch_size
        self._context = context
        self._is_on_host = context.device.profile.memory is None
        self._renderer = Renderer(RenderSpec(self._spec, None))
        self._resized_here = 0  # of the frames in the batch that is being gathered
        self._next_format: FormatSpec | None = None
        self._checked: object = None

    async def run(self, batch_timeout: float | None) -> None:
        context, spec, batch_size = self._context, self._spec, self._batch_size
        may_move = context.offer(ResizeOffer(spec, batch_size))
        await anyio.lowlevel.checkpoint()  # The next stage makes its offer meanwhile.
        self._next_format = context.take_offer(FormatSpec)
        if self._is_on_host and spec.sizing is None:
            batch_size = gather_limit(batch_size, self._check_size(spec.width, spec.height, 1))
        await context.map_batches(
            self._resize_batch,
            batch_size,
            timeout=batch_timeout,
            key=None if spec.sizing is None else self._target_size,
            prepare=self._shrink if may_move else None,
        )

    async def _resize_batch(self, items: list[Any]) -> FrameBatch:
        frames, resized, size = [], 0, None
        resized_here, self._resized_here = self._resized_here, 0
        for item in items:
            if type(item) is FrameRun:
                resized, size = resized + item.stack.count, item.stack.size
            elif isinstance(item, Frame):
                frames.append(item)
            else:
                advice = "; Frame.from_rgb makes one of an array" * hasattr(item, "dtype")
                raise InputError(f"Resize takes a Frame, not {type(item).__name__}{advice}")
        if size is None:
            spec = spec_for(self._spec, frames[0])
            if self._is_on_host:
                self._check_size(spec.width, spec.height, len(frames))
            return await replace(self._operator, spec=spec).run(self._context.queue, frames)
        self._context.count_fused(max(0, resized - resized_here))
        if frames or self._checked != (size, resized):  # A batch like the last one fits too.
            self._check_size(*size, resized + len(frames))
            self._checked = size, resized
        if frames:
            items = await self._context.queue.run(self._resize_the_rest, items)
        return FrameBatch._of_runs(items, self._spec.subsampling)

    def _resize_the_rest(self, items: list[Frame | FrameRun]) -> list[FrameRun]:
        resize = self._renderer.resize
        return [resize(FrameRun.of(item)) if isinstance(item, Frame) else item for item in items]

    async def _shrink(self, items: list[Any]) -> list[Any]:
        """Resize the frames that are then smaller. One that fails is left for its batch."""
        places = [
            n
            for n, item in enumerate(items)
            if type(item) is Frame
            and item.info.frame is None  # Otherwise its pixels are kept in any case.
            and (spec := self._spec_of(item))
            and spec.frame_bytes < item.nbytes
        ]
        if not places:
            return items
        return await self._context.queue.run(self._resize_singly, list(items), places)

    def _resize_singly(self, items: list[Any], places: list[int]) -> list[Any]:
        for n in places:
            with contextlib.suppress(InputError, MemoryError):
                items[n] = self._renderer.resize(FrameRun.of(items[n]))
                self._resized_here += 1
        return items

    def _spec_of(self, frame: Frame) -> ResizeSpec | None:
        try:
            return spec_for(self._spec, frame)
        except InputError:
            return None

    def _target_size(self, item: object) -> tuple[int, int] | None:
        if isinstance(item, FrameRun):
            return item.stack.size
        spec = self._spec_of(item) if isinstance(item, Frame) else None
        return None if spec is None else (spec.width, spec.height)

    def _check_size(self, width: int, height: int, frames: int) -> int:
        """Return the bytes that each frame will need, or refuse a batch that cannot fit.

        A size that the next `Format` would refuse is refused here, before frames are resized to it.
        """
        owner, nbytes = _bytes_needed(width, height, self._spec.full_chroma, self._next_format)
        check_size(owner, frames, nbytes)
        return nbytes


@functools.lru_cache(maxsize=16)
def _bytes_needed(
    width: int, height: int, full_chroma: bool, next_format: FormatSpec | None
) -> tuple[str, int]:
    nbytes = ResizeSpec(width, height, full_chroma=full_chroma).frame_bytes
    if next_format is None:
        return "Resize", nbytes
    return "Resize | Format", max(nbytes, next_format.row_bytes(width, height))
