"""The arguments of `Decode`, once they are checked."""

from collections.abc import Mapping
from dataclasses import dataclass

from stages.decode._sampling import Sampling
from stages.items._color import ColorMatrix, ColorRange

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
    allow: frozenset[str]
    live: bool | None
    loop: bool
    backlog: int
    reconnect: bool | None
    backoff: tuple[float, float]
    open_timeout: float
    read_timeout: float
    transport: str
    format: str | None
    options: Mapping[str, str]
