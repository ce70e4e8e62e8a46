"""The list of videos and the stages, as they are sent to workers."""

import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from stages.decode._stage import Decode
from stages.items._frame import Frame
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import Background
from stages.media.io._passwords import URL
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


def with_pixel_options(
    owner: str, videos: list[Decode], tone_map: bool, background: Background | None
) -> list[Decode]:
    """Give these settings to every video. One that is a `Decode` keeps any that it has itself."""
    given = PixelOptions.checked(owner, None, None, True, tone_map, background)
    if given == PixelOptions():
        return videos
    twins = [copy.copy(video) for video in videos]
    for twin in twins:
        own = twin._settings.pixels
        pixels = replace(
            own,
            tone_map=own.tone_map or given.tone_map,
            background=own.background or given.background,
        )
        twin._settings = replace(twin._settings, pixels=pixels)
    return twins


def checked_stages(owner: str, stages: object) -> Stage[Frame, Any]:
    if not isinstance(stages, Stage):
        raise ArgumentError(
            f"{owner}: stages must be those that follow Decode, such as Resize(224, 224) | "
            f"Format(), or a function that returns them, not {stages!r:.80}"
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
            f"{owner}: video {place} must be a path, a URL or a Decode, not {video!r:.80}"
        )
    if video._settings.opening.live:
        raise ArgumentError(f"{owner}: {video.name!r} is live, so it would drop frames")
    if not video._source.can_travel:
        raise ArgumentError(f"{owner}: {video.name!r} is an open file; give its path or its bytes")
    return video


def _anchored(video: Decode) -> Decode:
    location = video._source.location
    if location is None or URL.match(location) or os.path.isabs(location):
        return video
    if video._settings.opening.format is not None and not os.path.exists(location):
        return video  # a device's name
    twin = copy.copy(video)
    twin._source = copy.copy(video._source)
    twin._source.location = os.path.join(os.getcwd(), location)
    return twin
