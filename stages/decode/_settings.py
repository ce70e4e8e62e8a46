"""The arguments of `Decode`, once they are checked, grouped by the layer that uses them."""

from dataclasses import dataclass

from stages.media.codec._pictures import PixelOptions
from stages.media.io._options import OpenOptions
from stages.media.plan._sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class LiveOptions:
    loop: bool
    backlog: int
    reconnect: bool | None
    backoff: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Settings:
    opening: OpenOptions
    stream: int | None
    sampling: Sampling
    pixels: PixelOptions
    live: LiveOptions
    keep_frame: bool
    on_damage: str | None
