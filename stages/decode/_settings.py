"""The arguments of `Decode`, once they are checked."""

from dataclasses import dataclass

from stages.decode._sampling import Sampling
from stages.items._color import ColorMatrix, ColorRange
from stages.media.io._options import OpenOptions

MAX_PIXELS = 8192 * 8192


@dataclass(frozen=True, kw_only=True)
class Settings:
    sampling: Sampling
    keep_frame: bool
    color_matrix: ColorMatrix | None
    color_range: ColorRange | None
    deblock: bool
    stream: int | None
    on_damage: str | None
    loop: bool
    backlog: int
    reconnect: bool | None
    backoff: tuple[float, float]
    opening: OpenOptions
