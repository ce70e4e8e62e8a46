"""The facts of one connection, which travel with its packets. Stored pickles name this module."""

from dataclasses import dataclass
from typing import Any

from stages.media.demux._quirks import Quirks
from stages.media.demux._streams import StreamFacts


@dataclass(frozen=True, kw_only=True)
class Opening:
    """What all the packets of one connection share, and their decoder needs besides `StreamInfo`.

    Attributes:
        start: The time of the first frame.
        is_live: The packets come at their own pace, and must never wait.
        decoder: The name of FFmpeg's decoder. `settings` are further attributes for it.
    """

    shown: str
    facts: StreamFacts
    quirks: Quirks
    start: float
    is_camera: bool
    is_live: bool
    decoder: str
    settings: tuple[tuple[str, Any], ...]
