"""Chooses the frames of a clip, and reads them into one array."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages._arguments import integer, positive
from stages._errors import DecodeError
from stages._limits import MAX_SOUND_BYTES, beyond_limit
from stages.items._info import FrameInfo
from stages.media._random_access import NoSuchFrame, RandomAccess
from stages.reader import _lookup
from stages.reader._rows import ResultRows
from stages.transform._renderer import Renderer
from stages.transform._specs import RenderSpec
from streamkit import ArgumentError, InputError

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

    def seconds(self, video: RandomAccess) -> float:
        """Return how long a clip lasts, at the video's usual rate."""
        step = 1 / self.fps if self.fps else self.stride * float(video.coding.facts.period)
        return self.frames * step

    def indices(self, video: RandomAccess, among: range, place: float) -> Iterator[int]:
        """Give the index of each frame of a clip. Past the end of `among`, that is its last.

        Args:
            place: From 0 for the first clip that fits to 1 for the last.
        """
        if self.fps is None:
            return self._by_stride(among, place)
        return self._by_rate(video, among, self.fps, place)

    def _by_stride(self, among: range, place: float) -> Iterator[int]:
        starts = max(1, len(among) - (self.frames - 1) * self.stride)
        start = among.start + min(int(place * starts), starts - 1)
        return (min(start + n * self.stride, among[-1]) for n in range(self.frames))

    def _by_rate(
        self, video: RandomAccess, among: range, fps: float, place: float
    ) -> Iterator[int]:
        facts, begin = (
            video.coding.facts,
            (video.time_of(among.start) or 0.0) if among.start else 0.0,
        )
        end = video.time_of(among.stop) or video.duration()

        def shown_at(time: float) -> int:
            later = video.first_from(math.nextafter(min(time, end) + facts.slack, math.inf))
            return min(max(later - 1, among.start), among[-1])

        start = begin + place * max(0.0, end - begin - (self.frames - 1) / fps - 2 * facts.slack)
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
    span: tuple[float, float | None] | None,
    place: float,
    transform: RenderSpec,
    *,
    channels_first: bool,
    cores: int,
) -> Clip:
    """Read the clip at `place`, as `Spacing.indices` takes it.

    Args:
        span: The seconds within which it lies, if not the whole video.
        channels_first: Make the array (C, T, H, W). The transform's layout must be "nchw".
    """
    owner, shown = video.access.options.owner, video.access.shown
    while count := video.frame_count():
        try:
            among = range(count) if span is None else _lookup.between(video, *span)
        except IndexError as error:  # That would end a loop over a dataset, with no word.
            raise InputError(str(error)) from None
        rows = ResultRows(video, spacing.frames, Renderer(transform), channels_first=channels_first)
        wanted = ((index, row) for row, index in enumerate(spacing.indices(video, among, place)))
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


def read_clip_sound(
    video: RandomAccess, start: float, seconds: float, end: float | None, rate: int, channels: int
) -> NDArray[np.float32]:
    """Return (channels, samples) for `seconds` from `start` on. They are silent from `end` on."""
    count, access = round(seconds * rate), video.access
    limit = access.options.max_bytes or MAX_SOUND_BYTES
    if excess := beyond_limit(4 * channels * count, limit, "give a lower audio_rate"):
        raise ArgumentError(
            f"{access.options.owner}: {seconds:g} s of sound from {access.shown} {excess}"
        )
    samples = np.zeros((channels, count), np.float32)
    if video.sound_format() is not None:
        video.read_sound(start, samples, rate)
    if end is not None and end < start + seconds:
        samples[:, max(0, round((end - start) * rate)) :] = 0
    return samples
