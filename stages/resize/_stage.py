"""The resize as a stage."""

from typing import final

from stages._arguments import integer, seconds
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.kernels._taps import Interpolation
from stages.resize._operator import ResizeOperator
from stages.resize._resizing import Resizing
from stages.transform._specs import Fit, ResizeSpec
from streamkit import Stage, StageContext


@final
class Resize(Stage[Frame, FrameBatch]):
    """Resizes frames, in batches. A source's last batch may be short.

    Give `width` and `height` for one size. Or let the size follow each picture's shape, with the
    next four arguments; a batch then also ends where that size changes.

    Args:
        shortest_edge: Scale until the shorter side is this long.
        min_pixels: Enlarge a picture that has fewer pixels than this.
        max_pixels: Shrink a picture that has more pixels than this. No result exceeds it.
        multiple: Make each side a multiple of this, such as a model's patch size.
        batch_size: The frames in a batch.
        batch_timeout: Emit a short batch this many seconds after its first frame arrived.
        fit: "stretch" fills the target; "letterbox" keeps the aspect and pads with black; "crop"
            keeps the aspect and takes the centre.
        crop_fraction: Scale as if to a target larger by 1 / this, and take its centre. 224 / 256
            with "crop" is the usual rule for ImageNet.
        interpolation: "bilinear", "bicubic" or "nearest", all with half-pixel centres. "nearest"
            copies the source's own values, which suits masks and depth.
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
        )
        channel = None if channel is None else integer("Resize", "channel", channel, least=0)
        self._op = ResizeOperator(self._spec, integer("Resize", "cores", cores), channel)
        self._batch_size = integer("Resize", "batch_size", batch_size)
        seconds("Resize", "batch_timeout", batch_timeout)
        self._batch_timeout = batch_timeout

    async def work(self, context: StageContext[Frame, FrameBatch]) -> None:
        await Resizing(self._op, self._batch_size, context).run(self._batch_timeout)
