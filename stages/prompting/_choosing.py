"""Which frames a processor takes, and the part of the video from which it may take them.

Frames are chosen in the processors' own order and precision of arithmetic, since a rate that is off
in its last bit can change the number of frames.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from stages.media._random_access import RandomAccess
from stages.prompting._metadata import VideoMetadata
from stages.reader import _lookup
from streamkit import ArgumentError

Rule = Literal["plain", "InternVL", "Qwen2VL", "Qwen3VL", "Glm4v", "SmolVLM"]


@dataclass(frozen=True)
class Part:
    """A call's `start`, `end` and `indices`."""

    start: float
    end: float | None
    indices: list[int] | None

    @classmethod
    def checked(
        cls,
        owner: str,
        start: float | None,
        end: float | None,
        indices: Iterable[SupportsIndex] | None,
    ) -> "Part":
        if indices is None:
            return cls(*_lookup.checked_span(owner, 0.0 if start is None else start, end), None)
        if (start, end) != (None, None):
            raise ArgumentError(f"{owner}: give indices, or start and end, not both")
        if not (listed := _lookup.checked_indices(owner, indices)):
            raise ArgumentError(f"{owner}: indices is empty")
        return cls(0.0, None, listed)

    def of(self, video: RandomAccess) -> tuple[Sequence[int], VideoMetadata]:
        """Return the indices of the part's frames, and its facts, with no frame taken yet."""
        info, total = video.info(), video.frame_count()
        duration = video.measured_duration(info.start_time)
        frames: Sequence[int] = range(total)
        count, seconds = total, duration
        if self.indices is not None:
            frames = _lookup.from_list(video, self.indices)
            if max(frames) >= total:
                raise _lookup.index_out_of_range(video, max(frames))
            # Each frame stands for as many as lie between two, so that `sampled_fps` is true.
            gaps = len(frames) - 1
            count = max(1, round((max(frames) - min(frames)) * (gaps + 1) / max(1, gaps)))
            seconds = count * duration / total
        elif (frames := _lookup.between(video, self.start, self.end)) != range(total):
            count, end = len(frames), video.time_of(frames.stop) or duration
            seconds = end - (video.time_of(frames.start) or 0.0)
        return frames, VideoMetadata(
            total_num_frames=count,
            fps=total / duration,
            width=info.width,
            height=info.height,
            duration=seconds,
            frames_indices=[],
            times=[],
        )


@dataclass(frozen=True, kw_only=True)
class ProcessorSampling:
    """Only SmolVLM has both `fps` and `num_frames`. The other fields serve only some rules.

    Attributes:
        multiple: Qwen2-VL's `temporal_patch_size`.
        shift: InternVL's first index, or True for half a step.
        max_seconds: GLM-4V takes no more frames from a longer video than from one this long.
        bound: The most frames, whatever the rule would take.
    """

    rule: Rule = "plain"
    fps: float | None = None
    num_frames: int | None = None
    min_frames: int = 1
    max_frames: int = 1
    multiple: int = 1
    shift: float = 0
    max_seconds: float = math.inf
    bound: int | None = None

    def indices(self, total: int, seconds: float) -> list[int]:
        """Choose among `total` frames, which last this long."""
        rate = total / seconds
        if self.rule == "SmolVLM":
            return self._as_smolvlm(total, seconds)
        if self.rule == "Glm4v" and self.fps is not None:
            return self._as_glm(total, seconds, self.fps)
        count = self._count(total, rate)
        if self.bound is not None and count > self.bound:
            count = max(1, self.bound // self.multiple * self.multiple)
        places: NDArray[Any]
        if self.rule == "Qwen3VL":
            places = np.linspace(0, total - 1, count).round()
        elif count > total:
            raise ValueError(f"{count} frames are asked for, and it has only {total}")
        elif self.rule in ("plain", "Glm4v"):
            places = np.arange(count) * total // count
        else:
            start = total / count / 2 if self.shift is True else self.shift
            places = _as_torch_arange(start, total, total / count)
        # Rounding can put a place at the very end. The processor itself then fails.
        if not (indices := [int(place) for place in places if place < total]):
            raise ValueError(f"initial_shift is {self.shift}, and it has only {total} frames")
        return indices

    def _as_smolvlm(self, total: int, seconds: float) -> list[int]:
        """A long video's first and last seconds are left out."""
        count = total if self.fps is None else round(self.fps * seconds)
        count = max(1, min(count, self.num_frames or count, self.bound or count))
        rate, first, last = total / seconds, 0, total - 1
        if self.fps and self.num_frames and seconds - 2 > self.num_frames * self.fps:
            first, last = int(rate), min(last, int(total - rate))
        if first >= last:
            first, last = 0, total - 1
        return sorted(set(np.linspace(first, last, count, dtype=int).tolist()))

    def _as_glm(self, total: int, seconds: float, fps: float) -> list[int]:
        """No frame is taken twice, except the last, to make their number even."""
        rate, most = total / seconds, int(self.max_seconds * fps)
        places: NDArray[Any]
        if seconds <= self.max_seconds:
            places = np.arange(max(1, math.floor(seconds * fps))) * rate / fps
        else:
            places = np.linspace(0, seconds, most) * rate if most < total else np.arange(total)
        indices: list[int] = np.unique(np.ceil(places).clip(max=total - 1).astype(int)).tolist()
        if self.bound is not None and len(indices) + len(indices) % 2 > self.bound:
            count = max(1, self.bound // 2 * 2)
            return [indices[n * len(indices) // count] for n in range(count)]
        return indices + indices[-1:] * (len(indices) % 2)

    def _count(self, total: int, rate: float) -> int:
        """Where the processor would take no frame, and fail, this gives one."""
        multiple = self.multiple
        if self.num_frames is not None:
            return max(1, round(self.num_frames / multiple) * multiple)
        if self.fps is None and self.rule != "Qwen3VL":
            return total
        if self.fps is None:
            return min(max(total, self.min_frames), self.max_frames)
        count = total / rate * self.fps
        if self.rule in ("Qwen2VL", "Qwen3VL"):
            count = min(max(count, self.min_frames), self.max_frames, total)
        return max(1, math.floor(count / multiple) * multiple)


def _as_torch_arange(start: float, stop: int, step: float) -> NDArray[np.float32]:
    """Return what `torch.arange` gives on x86, whose rounding shows after some 10,000 frames.

    It fills pairs of vectors of eight, and rounds the first value of each before it adds the steps.
    """
    numbers = np.arange(max(0, math.ceil((stop - start) / step)))
    lanes = np.where(numbers < len(numbers) // 16 * 16, numbers % 8, 0)
    firsts = (start + step * (numbers - lanes)).astype(np.float32)
    places: NDArray[np.float32] = (firsts + step * lanes).astype(np.float32)
    return places
