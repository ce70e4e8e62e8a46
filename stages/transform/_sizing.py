"""Target sizes that follow the picture's own."""

import math
from dataclasses import dataclass
from fractions import Fraction

from stages._arguments import MAX_SIDE, integer
from streamkit import ArgumentError, InputError


@dataclass(frozen=True, slots=True)
class Sizing:
    """A rule that gives the target's size. Its steps are taken in the order of these fields.

    Attributes:
        square_pixels: Start from the shape in which the picture is shown, not that of its planes.
        shortest_edge: Scale the picture until its shorter side is this long.
        multiple: Round each side to the nearest multiple of this.
        min_pixels: Enlarge a picture that has fewer pixels.
        max_pixels: Shrink a picture that has more pixels. No result exceeds this.
    """

    square_pixels: bool = True
    shortest_edge: int | None = None
    multiple: int = 1
    min_pixels: int | None = None
    max_pixels: int | None = None

    @classmethod
    def checked(
        cls,
        owner: str,
        shortest_edge: int | None,
        multiple: int | None,
        min_pixels: int | None,
        max_pixels: int | None,
    ) -> "Sizing":
        """Make a rule from a user's arguments, or raise an `ArgumentError` that names `owner`."""
        multiple = 1 if multiple is None else integer(owner, "multiple", multiple, most=MAX_SIDE)
        if shortest_edge is not None:
            shortest_edge = integer(owner, "shortest_edge", shortest_edge, most=MAX_SIDE)
        if min_pixels is not None:
            min_pixels = integer(owner, "min_pixels", min_pixels, most=MAX_SIDE**2)
        if max_pixels is not None:
            max_pixels = integer(owner, "max_pixels", max_pixels)
            if max_pixels < multiple**2:
                raise ArgumentError(
                    f"{owner}: max_pixels is {max_pixels}, but the smallest picture with "
                    f"multiple={multiple} has {multiple**2}"
                )
            if min_pixels is not None and max_pixels < min_pixels:
                raise ArgumentError(
                    f"{owner}: min_pixels is {min_pixels}, which is above max_pixels, {max_pixels}"
                )
        return cls(True, shortest_edge, multiple, min_pixels, max_pixels)

    def size_for(self, width: int, height: int, aspect: float) -> tuple[int, int]:
        """Return the target's width and height for a picture whose pixels have this aspect."""
        wide, high = Fraction(width), Fraction(height)
        if self.square_pixels:
            wide *= exact_aspect(aspect)
        if self.shortest_edge is not None:
            # The longer side is rounded down, as torchvision and Hugging Face do.
            scale = self.shortest_edge / min(wide, high)
            wide, high = Fraction(math.floor(wide * scale)), Fraction(math.floor(high * scale))
        across, down = self._within_budget(float(wide), float(high))
        if max(across, down) > MAX_SIDE:
            raise InputError(
                f"Resize: a picture of {width}x{height} would become {across}x{down}, and a side "
                f"may be at most {MAX_SIDE}; ask for a smaller size, or give a width and a height"
            )
        return across, down

    def _within_budget(self, width: float, height: float) -> tuple[int, int]:
        """The rounding is that of Qwen2-VL, so the sizes agree wherever it keeps its own budget."""
        step, area = self.multiple, width * height
        columns, rows = round(width / step), round(height / step)
        if self.min_pixels is not None and columns * rows * step**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / area)
            columns, rows = math.ceil(width * growth / step), math.ceil(height * growth / step)
        columns, rows = max(columns, 1), max(rows, 1)
        if self.max_pixels is not None and columns * rows > (cells := self.max_pixels // step**2):
            excess = math.sqrt(area / self.max_pixels)
            # Where the shorter side cannot shrink below one step, the longer side makes up for it.
            columns = min(max(math.floor(width / excess / step), 1), cells)
            rows = min(max(math.floor(height / excess / step), 1), cells // columns)
        return columns * step, rows * step


def exact_aspect(aspect: float) -> Fraction:
    """Return the ratio of small integers that a pixel aspect stands for."""
    return Fraction(aspect).limit_denominator(1 << 20) or Fraction(1)
