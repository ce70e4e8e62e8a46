"""What `Shots` emits."""

from dataclasses import dataclass
from typing import final


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class Shot:
    """The frames between two cuts or fades.

    The scores are means over its frames, as shares of the range from black to white. They are taken
    from small copies of the luma, so those of videos with different sizes can be compared.

    Attributes:
        start: The time of its first frame.
        end: The next shot's `start`. A last frame is taken to last as long as the one before it.
        indices: Those of its frames, as a whole read counts them; None if they are unknown.
        brightness: From 0 for black to 1 for white.
        sharpness: The root mean square of the Laplacian, at 192x108. Most footage has over 0.03.
        motion: By how much a pixel changes in a second, at 64x36. A still picture has under 0.01.
        wall_time: For a live source, `start` in Unix seconds.
    """

    source: str
    start: float
    end: float
    indices: range | None
    brightness: float
    sharpness: float
    motion: float
    wall_time: float | None = None

    @property
    def span(self) -> tuple[float, float]:
        """`start` and `end`, as `VideoReader.cut` and the `spans` of a `ClipDataset` take them."""
        return self.start, self.end
