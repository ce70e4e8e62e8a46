"""The resize as a stage."""

from typing import Any, final

from stages._arguments import check_size, gather_limit, integer, seconds
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._resized_frame import ResizedFrame
from stages.kernels._taps import Interpolation
from stages.resize._operator import ResizeOperator
from stages.transform._specs import Fit, FormatSpec, ResizeSpec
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
        self._spec = ResizeSpec.checked(
            "Resize",
            width,
            height,
            fit=fit,
            crop_fraction=crop_fraction,
            interpolation=interpolation,
            antialias=antialias,
            full_chroma=full_chroma,
        )
        channel = None if channel is None else integer("Resize", "channel", channel, least=0)
        self._op = ResizeOperator(self._spec, integer("Resize", "cores", cores), channel)
        self._batch_size = integer("Resize", "batch_size", batch_size)
        seconds("Resize", "batch_timeout", batch_timeout)
        self._batch_timeout = batch_timeout

    async def work(self, context: StageContext[Frame, FrameBatch]) -> None:
        spec, batch_size = self._spec, self._batch_size
        owner, frame_bytes = "Resize", spec.frame_bytes
        # A size that the next Format would refuse is refused here, before frames are resized to it.
        if isinstance(next_spec := getattr(context.next_stage, "_spec", None), FormatSpec):
            owner = "Resize | Format"
            frame_bytes = max(frame_bytes, next_spec.row_bytes(spec.width, spec.height))
        if on_host := context.device.profile.memory is None:
            check_size(owner, 1, frame_bytes)
            batch_size = gather_limit(batch_size, frame_bytes)

        async def resize(frames: list[Any]) -> FrameBatch:
            if on_host:
                check_size(owner, len(frames), frame_bytes)
            if set(map(type, frames)) == {ResizedFrame}:
                return FrameBatch._of_resized(frames, spec.subsampling)
            for frame in frames:
                if not isinstance(frame, Frame | ResizedFrame):
                    raise InputError(f"Resize takes a Frame, not {type(frame).__name__}")
            return await self._op.run(context.queue, frames)

        await context.map_batches(resize, batch_size, timeout=self._batch_timeout)
