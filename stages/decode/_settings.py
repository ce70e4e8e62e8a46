"""The arguments of `Decode`, once they are checked, grouped by the layer that uses them."""

from dataclasses import dataclass, field
from typing import Any, Self

from stages._arguments import is_number, one_of
from stages._errors import ArgumentError
from stages.media.codec._pictures import PixelOptions
from stages.media.io._options import OnDamage, OpenOptions
from stages.media.plan._sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class LiveOptions:
    loop: bool
    reconnect: bool | None
    backoff: tuple[float, float]

    @classmethod
    def checked(cls, owner: str, loop: bool, reconnect: bool | None, backoff: Any) -> Self:
        one_of(owner, "reconnect", reconnect, (None, True, False))
        match backoff:
            case [first, last] if is_number(first) and is_number(last) and 0 < first <= last:
                return cls(loop=loop, reconnect=reconnect, backoff=(first, last))
        raise ArgumentError(
            f"{owner}: backoff must be (first, longest) in seconds, not {backoff!r}"
        )


@dataclass(frozen=True, kw_only=True)
class FrameSettings:
    """What `Decode` and `DecodePackets` have in common."""

    sampling: Sampling
    pixels: PixelOptions
    keep_frame: bool
    on_damage: OnDamage | None
    backlog: int


@dataclass(frozen=True, kw_only=True)
class Settings(FrameSettings):
    opening: OpenOptions
    stream: int | None
    live: LiveOptions
    on_damage: OnDamage | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "on_damage", self.opening.on_damage)
