"""The list of videos and the stages, as they are sent to workers."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

from stages._arguments import one_of
from stages.decode._stage import Decode
from stages.items._frame import Frame
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE, Background
from stages.media.io._options import OnDamage
from stages.media.io._passwords import quoted
from streamkit import ArgumentError, Sink, Stage

Video: TypeAlias = str | os.PathLike[str] | Decode
Stages: TypeAlias = Stage[Frame, Any] | Callable[[], Stage[Frame, Any]]


def checked_videos(owner: str, videos: Iterable[Video], *, is_local: bool = True) -> list[Decode]:
    """Where the videos are local, anchor their paths: a worker may have another directory."""
    if isinstance(videos, str | bytes) or not isinstance(videos, Iterable):
        raise ArgumentError(
            f"{owner}: videos must be a list of paths, URLs or Decodes, "
            f"not one {type(videos).__name__}"
        )
    if isinstance(videos, set | frozenset):
        raise ArgumentError(f"{owner}: videos must be a list; each process orders a set anew")
    checked = [_checked_video(owner, place, video) for place, video in enumerate(videos)]
    return list(map(_anchored, checked)) if is_local else checked


def with_settings(
    owner: str,
    videos: list[Decode],
    tone_map: bool,
    background: Background | None,
    on_damage: OnDamage,
) -> list[Decode]:
    """Give these settings to every video. A `Decode` keeps any of its own that is not the usual."""
    given = PixelOptions.checked(owner, None, None, True, tone_map, background)
    one_of(owner, "on_damage", on_damage, ("raise", "skip"))
    if (given.tone_map, given.background, on_damage) == (True, WHITE, "raise"):
        return videos
    twins = [copy.copy(video) for video in videos]
    for twin in twins:
        own, opening = twin._settings.pixels, twin._settings.opening
        pixels = replace(
            own,
            tone_map=own.tone_map and given.tone_map,
            background=given.background if own.background == WHITE else own.background,
        )
        opening = replace(opening, on_damage=opening.on_damage or on_damage)
        twin._settings = replace(twin._settings, pixels=pixels, opening=opening)
    return twins


def checked_stages(owner: str, stages: object) -> Stage[Frame, Any]:
    if not isinstance(stages, Stage):
        raise ArgumentError(
            f"{owner}: stages must be those that follow Decode, such as Resize(224, 224) | "
            f"Format(), or a function that returns them, not {quoted(stages)}"
        )
    if isinstance(stages, Sink):
        raise ArgumentError(f"{owner}: {stages.name} ends in a sink, so it gives no rows")
    Decode("video") | stages  # raises if they do not take frames
    return stages


def _checked_video(owner: str, place: int, video: object) -> Decode:
    if isinstance(video, str | os.PathLike):
        return Decode(video)
    if not isinstance(video, Decode):
        raise ArgumentError(
            f"{owner}: video {place} must be a path, a URL or a Decode, not {quoted(video)}"
        )
    if video._settings.opening.live:
        raise ArgumentError(f"{owner}: {video.name!r} is live, so it would drop frames")
    if not video._source.can_travel:
        raise ArgumentError(f"{owner}: {video.name!r} is an open file; give its path or its bytes")
    return video


def _anchored(video: Decode) -> Decode:
    location = video._source.location
    if video._settings.opening.format is not None and location and not os.path.exists(location):
        return video  # a device's name
    twin = copy.copy(video)
    twin._source = video._source.anchored()
    return twin


@contextmanager
def opened(video: Decode, filesystem: Any) -> Iterator[Decode]:
    """Give `video` as it is, or a copy that looks for its path in `filesystem`."""
    if filesystem is not None:
        video = copy.copy(video)
        video._source = copy.copy(video._source)
        video._source.filesystem = filesystem
    yield video
