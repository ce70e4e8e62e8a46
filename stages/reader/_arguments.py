"""The arguments that `probe` and both readers share."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from stages._arguments import integer
from stages.media.io._access import Access
from stages.media.io._options import OpenOptions
from stages.media.io._source import GivenSource, VideoSource
from streamkit import ArgumentError

_INSTEAD = (
    ("width height size transforms", "give transform=Resize(width, height)"),
    ("dimension_order layout", "give transform=Format(layout='nchw', dtype='uint8')"),
    ("num_threads num_ffmpeg_threads", "that is threads="),
    ("device ctx", "decoding is on the CPU, so move the result with torch.from_dlpack(batch).to()"),
    ("seek_mode", "leave it out, since every read is exact"),
)


class OpenArguments(TypedDict, total=False):
    """These mean the same as in `Decode`, apart from `max_bytes`, which `VideoReader` has."""

    on_damage: Literal["raise", "skip"]
    allow: Collection[Literal["files", "network"]]
    verify: bool | str | os.PathLike[str]
    open_timeout: float
    read_timeout: float
    transport: Literal["tcp", "udp"]
    format: str | None
    options: Mapping[str, object] | None
    spool_bytes: int | None
    max_bytes: int | None


@dataclass(frozen=True)
class ReaderSource:
    """A source, and how it is opened."""

    source: GivenSource
    options: OpenOptions
    stream: int | None

    @classmethod
    def checked(
        cls,
        owner: str,
        given: VideoSource,
        stream: int | None,
        arguments: OpenArguments,
        *,
        rereads: bool,
    ) -> "ReaderSource":
        if unknown := sorted(arguments.keys() - OpenArguments.__annotations__.keys()):
            advice = "".join(f"; {text}" for names, text in _INSTEAD if unknown[0] in names.split())
            raise TypeError(f"{owner}() got an unexpected keyword argument {unknown[0]!r}{advice}")
        source = GivenSource(owner, given)
        if source.is_async:
            raise ArgumentError(
                f"{owner}: an async stream can be read only once, in order; "
                "give its bytes, or use Decode"
            )
        number = None if stream is None else integer(owner, "stream", stream, least=0)
        options = OpenOptions.checked(owner, **arguments, rereads=rereads)
        # With a format, the name may be a device's. A reader takes none, and `probe` is brief.
        return cls(source.anchored() if rereads else source, options, number)

    def access(self, stopping: Callable[[], bool] = lambda: False) -> Access:
        return Access(self.source, self.options, stopping)
