"""The resize as a stage."""

from typing import final

from stages._arguments import integer, seconds
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.kernels._taps import Interpolation
from stages.resize._operator import Fit, ResizeOperator
from streamkit import InputError, Stage, StageContext


@final
class Resize(Stage[Frame, FrameBatch]):
    """Resizes frames of any sizes to one, in batches. A source's last batch may be short.

    Args:
        batch_size: The frames in a batch.
        batch_timeout: Emit a short batch this many seconds after its first frame arrived.
        fit: "stretch" fills the target; "letterbox" keeps the aspect and pads with black; "crop"
            keeps the aspect and takes the centre.
        crop_fraction: Scale as if to a target larger by 1 / this, and take its centre. 224 / 256
            with "crop" is the usual rule for ImageNet.
        interpolation: "bilinear" or "bicubic", both with half-pixel centres.
        antialias: Widen the filter when shrinking, as Pillow and torchvision do. If false, the
            filter is that of OpenCV and the MLU.
        full_chroma: Keep chroma for every pixel of the target. It costs a little more, and comes
            closer to resizing in RGB.
        cores: How many of a card's cores share each launch.
        channel: The card's memory channel that launches are pinned to.
    """

    input_memory = "device"

    def __init__(
        self,
        width: int,
        height: int,
        *,
        batch_size: int = 1,
        batch_timeout: float | None = None,
        fit: Fit = "stretch",
        crop_fraction: float = 1.0,
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
        full_chroma: bool = False,
        cores: int = 1,
        channel: int | None = None,
    ) -> None:
        self._op = ResizeOperator.checked(
            "Resize",
            width,
            height,
            fit,
            interpolation,
            antialias,
            cores,
            channel,
            full_chroma,
            crop_fraction,
        )
        self._batch_size = integer("Resize", "batch_size", batch_size)
        seconds("Resize", "batch_timeout", batch_timeout)
        self._batch_timeout = batch_timeout

    async def work(self, context: StageContext[Frame, FrameBatch]) -> None:
        async def resize(frames: list[Frame]) -> FrameBatch:
            for frame in frames:
                if not isinstance(frame, Frame):
                    raise InputError(f"Resize takes a Frame, not {type(frame).__name__}")
            return await self._op.run(context.queue, frames)

        await context.map_batches(resize, self._batch_size, timeout=self._batch_timeout)
