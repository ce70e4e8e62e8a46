"""Chooses the part of a picture that a random crop keeps."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

_ATTEMPTS = 10


class Rectangle(NamedTuple):
    """A rectangle of whole pixels on a picture."""

    left: int
    top: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class RandomCrop:
    """One draw of a crop. It gives the same window for every picture of one size.

    Attributes:
        scale: The least and the greatest share of the picture's area.
        ratio: The least and the greatest width over height, as the window is shown.
    """

    scale: tuple[float, float]
    ratio: tuple[float, float]
    seed: int = 0

    def window_on(self, width: int, height: int, aspect: float) -> Rectangle:
        """Return a window with the distribution of torchvision's `RandomResizedCrop`.

        The area is uniform, and so is the ratio's logarithm. If several such windows in a row do
        not fit, the result is the largest central one whose ratio is allowed.
        """
        draw = random.Random(self.seed)
        narrowest, widest = (ratio / aspect for ratio in self.ratio)
        for _ in range(_ATTEMPTS):
            area = width * height * draw.uniform(*self.scale)
            ratio = narrowest * (widest / narrowest) ** draw.random()
            # These are drawn as shares, so that a clip whose size changes keeps its view.
            x, y = draw.random(), draw.random()
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                left, top = int(x * (width - across + 1)), int(y * (height - down + 1))
                return Rectangle(left, top, across, down)
        across = max(1, min(width, round(height * widest)))
        down = max(1, min(height, round(width / narrowest)))
        return Rectangle((width - across) // 2, (height - down) // 2, across, down)
