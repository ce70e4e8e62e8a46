"""Random crops and flips, which are drawn once for a clip and folded into its resize."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, Never, TypeVar, final

from stages._arguments import is_number, one_of
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.kernels._taps import Interpolation
from stages.transform._cropping import RandomCrop
from stages.transform._specs import FlipSpec, ResizeSpec
from streamkit import ArgumentError, Stage, StageContext, UsageError

Pictures = TypeVar("Pictures")

_MOST_RATIO = 1000


@final
class RandomResizedCrop(Stage[Frame, FrameBatch]):
    """Resizes a random part of the picture, which is the same part in each frame of a clip.

    The part is chosen as by torchvision's transform of this name, and `info.geometry` says where it
    was. This is for the `transform` of a `ClipDataset` or a reader; a pipeline refuses it.

    Args:
        scale: The least and the greatest share of the picture's area.
        ratio: The least and the greatest width over height of the part, as it is shown.
        interpolation: As in `Resize`. So are `antialias` and `full_chroma`.
    """

    def __init__(
        self,
        width: int,
        height: int,
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = "bilinear",
        antialias: bool = True,
        full_chroma: bool = False,
    ) -> None:
        resize = ResizeSpec.checked(
            "RandomResizedCrop",
            width,
            height,
            interpolation=interpolation,
            antialias=antialias,
            full_chroma=full_chroma,
        )
        crop = RandomCrop(
            _checked_range("scale", scale, 0, 1),
            _checked_range("ratio", ratio, 1 / _MOST_RATIO, _MOST_RATIO),
        )
        self._random_spec = replace(resize, crop=crop)

    async def work(self, context: StageContext[Frame, FrameBatch]) -> None:
        _refuse_pipeline("RandomResizedCrop")


@final
class RandomFlip(Stage[Pictures, Pictures]):
    """Mirrors all the frames of a clip, or none. A flip is a negative scale in `info.geometry`.

    This is for the `transform` of a `ClipDataset` or a reader; a pipeline refuses it.

    Args:
        p: The probability of a flip.
        direction: "horizontal" exchanges left and right, and "vertical" top and bottom.
    """

    def __init__(
        self, p: float = 0.5, *, direction: Literal["horizontal", "vertical"] = "horizontal"
    ) -> None:
        if not (is_number(p) and 0 <= p <= 1):
            raise ArgumentError(f"RandomFlip: p must be a probability from 0 to 1, not {p!r}")
        one_of("RandomFlip", "direction", direction, ("horizontal", "vertical"))
        self._random_spec = FlipSpec(float(p), is_vertical=direction == "vertical")

    async def work(self, context: StageContext[Pictures, Pictures]) -> None:
        _refuse_pipeline("RandomFlip")


def _refuse_pipeline(name: str) -> Never:
    raise UsageError(
        f"{name} is drawn once for a clip, so it cannot run on a pipeline's stream of frames; "
        "give it as the transform of a ClipDataset or a VideoReader"
    )


def _checked_range(
    name: str, given: Sequence[float], least: float, most: float
) -> tuple[float, float]:
    pair = list(given) if isinstance(given, Iterable) else []
    is_pair = len(pair) == 2 and all(map(is_number, pair))
    if is_pair and least <= pair[0] <= pair[1] <= most and pair[1] > 0:
        return float(pair[0]), float(pair[1])
    raise ArgumentError(
        f"RandomResizedCrop: {name} must be a pair (low, high), in that order, from {least:g} to "
        f"{most:g} and not both 0, not {given!r}"
    )
