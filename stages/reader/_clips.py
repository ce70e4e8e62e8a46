"""Chooses the frames of a clip, and reads them into one array."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from stages._arguments import integer, positive
from stages._errors import DecodeError
from stages.items._info import FrameInfo
from stages.media._random_access import NoSuchFrame, RandomAccess
from stages.reader._rows import ResultRows
from stages.transform._renderer import Renderer
from stages.transform._specs import RenderSpec
from streamkit import ArgumentError

ClipLayout = Literal["cthw", "tchw", "thwc"]

_MOST_FRAMES = 100_000


@dataclass(frozen=True, slots=True)
class Spacing:
    """A clip has `frames` frames: every `stride`th, or else those shown at the rate `fps`."""

    frames: int
    stride: int
    fps: float | None

    @classmethod
    def checked(cls, owner: str, frames: int, stride: int | None, fps: float | None) -> "Spacing":
        if stride is not None and fps is not None:
            raise ArgumentError(f"{owner}: give stride or fps, not both")
        return cls(
            integer(owner, "frames", frames, most=_MOST_FRAMES),
            1 if stride is None else integer(owner, "stride", stride),
            None if fps is None else positive(owner, "fps", fps),
        )

    def indices(self, video: RandomAccess, place: float) -> Iterator[int]:
        """Give the index of each frame of a clip. Past the video's end, that is the last frame's.

        Args:
            place: From 0 for the video's first clip to 1 for its last.
        """
        if self.fps is None:
            return self._by_stride(video.frame_count(), place)
        return self._by_rate(video, self.fps, place)

    def _by_stride(self, count: int, place: float) -> Iterator[int]:
        starts = max(1, count - (self.frames - 1) * self.stride)
        start = min(int(place * starts), starts - 1)
        return (min(start + n * self.stride, count - 1) for n in range(self.frames))

    def _by_rate(self, video: RandomAccess, fps: float, place: float) -> Iterator[int]:
        facts, duration = video.coding.facts, video.duration()

        def shown_at(time: float) -> int:
            later = video.first_from(math.nextafter(min(time, duration) + facts.slack, math.inf))
            return max(later - 1, 0)

        start = place * max(0.0, duration - (self.frames - 1) / fps - 2 * facts.slack)
        # The clip starts where its first frame does, so that rounded timestamps cause no stutter.
        # That is left out for a frame that is held for long, or the clip might never leave it.
        shown = video.time_of(shown_at(start))
        if shown is not None and start - shown < 2 * float(facts.period):
            start = shown
        # Each time is looked up only when its turn comes, so that its GOP is read just once.
        return (shown_at(start + n / fps) for n in range(self.frames))


class Clip(NamedTuple):
    array: NDArray[Any]
    infos: Sequence[FrameInfo]


def read_clip(
    video: RandomAccess,
    spacing: Spacing,
    place: float,
    transform: RenderSpec,
    *,
    channels_first: bool,
    cores: int,
) -> Clip:
    """Read the clip at `place`, as `Spacing.indices` takes it.

    Args:
        channels_first: Make the array (C, T, H, W). The transform's layout must be "nchw".
    """
    owner, shown = video.access.options.owner, video.access.shown
    while count := video.frame_count():
        rows = ResultRows(video, spacing.frames, Renderer(transform), channels_first=channels_first)
        wanted = ((index, row) for row, index in enumerate(spacing.indices(video, place)))
        try:
            rows.read(wanted, cores)
        except NoSuchFrame as missing:
            # Reading may show that the container lists too many frames. The count is then put
            # right, and the clip is chosen again.
            if video.frame_count() >= count:
                raise DecodeError(
                    f"{owner} cannot read {shown}: it lists {count} frames, but ends before "
                    f"frame {missing.args[0]}"
                ) from None
        else:
            return Clip(rows.array, rows.infos)
    raise video.cut or DecodeError(f"{owner} cannot read {shown}: it has no frames")
