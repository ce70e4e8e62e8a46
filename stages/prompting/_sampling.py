"""Which frames each processor takes.

The arithmetic is done in the processors' own order and precision, since a rate that is off in its
last bit can change the number of frames.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Rule = Literal["plain", "InternVL", "Qwen2VL", "Qwen3VL"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """At most one of `fps` and `num_frames` is set. The other fields serve only some rules.

    Attributes:
        multiple: Qwen2-VL's `temporal_patch_size`.
        shift: InternVL's first index, or True for half a step.
        bound: The most frames, whatever the rule would take.
    """

    rule: Rule = "plain"
    fps: float | None = None
    num_frames: int | None = None
    min_frames: int = 1
    max_frames: int = 1
    multiple: int = 1
    shift: float = 0
    bound: int | None = None

    def indices(self, total: int, rate: float) -> list[int]:
        """Choose among `total` frames, of which there are `rate` in a second on average."""
        count = self._count(total, rate)
        if self.bound is not None and count > self.bound:
            count = max(1, self.bound // self.multiple * self.multiple)
        places: NDArray[Any]
        if self.rule == "Qwen3VL":
            places = np.linspace(0, total - 1, count).round()
        elif count > total:
            raise ValueError(f"{count} frames are asked for, and it has only {total}")
        elif self.rule == "plain":
            places = np.arange(count) * total // count
        else:
            start = total / count / 2 if self.shift is True else self.shift
            places = _as_torch_arange(start, total, total / count)
        # Rounding can put a place at the very end. The processor itself then fails.
        if not (indices := [int(place) for place in places if place < total]):
            raise ValueError(f"initial_shift is {self.shift}, and it has only {total} frames")
        return indices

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
