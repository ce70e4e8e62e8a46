"""A processor's settings, checked and turned into what has to be done.

Frames are chosen in the processors' own order and precision of arithmetic, since a rate that is off
in its last bit can change the number of frames.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stages._arguments import MAX_SIDE, integer, is_number, positive
from stages._errors import ModelError
from stages.infer._preprocessing import interpolation_of, normalisation_of, size_of
from stages.kernels._taps import Interpolation
from stages.media.io._passwords import quoted
from stages.prompting._config import DEFAULTS, Fields, read_config, with_pixel_limits
from stages.prompting._sizes import FixedSize, PixelBudget, ShortestEdge, Size, Sizing
from stages.transform._specs import FormatSpec
from streamkit import ArgumentError

Rule = Literal["plain", "InternVL", "Qwen2VL", "Qwen3VL"]
_MOST_FRAMES = 1_000_000
_RULES: dict[str, Rule] = {"Qwen2VL": "Qwen2VL", "Qwen3VL": "Qwen3VL", "InternVL": "InternVL"}
_WITH_PLAIN_KEY = ("VideoMAE", "Timesformer", "Vivit", "InstructBlipVideo")
_STEP_SECONDS_KEYS = {
    "Qwen2_5_VLProcessor": "second_per_grid_ts",
    "Qwen2_5OmniProcessor": "video_second_per_grid",
    "Qwen3OmniMoeProcessor": "video_second_per_grid",
}


@dataclass(frozen=True, kw_only=True)
class ProcessorSampling:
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


class Patches(NamedTuple):
    """A patch has `frames` squares of `side` pixels. Groups have `merge` patches to a side."""

    side: int
    frames: int
    merge: int


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What one processor does to a video.

    Attributes:
        key: The name of the pixels in the result.
        sizing: None if the frames keep their size.
        crop: What is then cut from the middle, if anything is.
        patches: None if the frames stay whole.
        step_seconds_key: The name under which the model is told how long a patch lasts, if it is.
    """

    key: str
    sampling: ProcessorSampling
    sizing: Sizing | None
    crop: Size | None
    interpolation: Interpolation
    format: FormatSpec
    patches: Patches | None
    step_seconds_key: str | None
    returns_metadata: bool


def recipe_of(owner: str, processor: Any, overrides: Mapping[str, Any]) -> Recipe:
    """Follow `processor`, with a call's `overrides` in place of its own settings. This blocks."""
    shown = "the config" if isinstance(processor, Mapping) else f"this {type(processor).__name__}"
    if isinstance(processor, str | os.PathLike):
        shown = quoted(os.fsdecode(processor))
    try:
        name, fields = read_config(processor)
        recipe = _recipe(name, fields)
    except KeyError as error:
        raise ModelError(f"{owner} cannot follow {shown}: it lacks {error}") from None
    except (OSError, ValueError, TypeError, ArithmeticError) as error:
        raise ModelError(f"{owner} cannot follow {shown}: {error}") from error
    if unknown := sorted(overrides.keys() - DEFAULTS[name].keys()):
        raise TypeError(f"{owner}() got the argument {unknown[0]!r}, which {name} does not have")
    try:
        recipe = _recipe(name, _overruled(name, fields, overrides)) if overrides else recipe
        if "max_frames" in overrides:  # The processors heed it only when they sample by fps.
            most = integer(name, "max_frames", overrides["max_frames"], most=_MOST_FRAMES)
            recipe = replace(recipe, sampling=replace(recipe.sampling, bound=most))
        return recipe
    except (KeyError, ValueError, TypeError, ArithmeticError) as error:
        cause = f"the size lacks {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"{owner}: {cause}") from error


def _overruled(name: str, fields: Fields, overrides: Mapping[str, Any]) -> Fields:
    if any(overrides.get(key) is not None for key in ("fps", "num_frames")):
        fields = fields | {"do_sample_frames": True, "fps": None, "num_frames": None}
    fields = fields | dict(overrides)
    return with_pixel_limits(fields) if name == "Qwen2VL" else fields


def _recipe(name: str, fields: Fields) -> Recipe:
    patches, crop, sizing = None, None, None
    if name in ("Qwen2VL", "Qwen3VL"):
        keys = "patch_size", "temporal_patch_size", "merge_size"
        patches = Patches(*(integer(name, key, fields[key], most=MAX_SIDE) for key in keys))
    elif fields["do_center_crop"]:
        crop = _both_sides(name, "crop_size", size_of(fields, "crop_size"))
    if fields["do_resize"]:
        sizing = _sizing(name, fields) if patches is None else _budget(name, fields, patches)
    return Recipe(
        key="pixel_values" if name in _WITH_PLAIN_KEY else "pixel_values_videos",
        sampling=_sampling(name, fields) if fields["do_sample_frames"] else ProcessorSampling(),
        sizing=sizing,
        crop=crop,
        interpolation=interpolation_of(2 if fields["resample"] is None else fields["resample"]),
        format=_format(name, fields),
        patches=patches,
        step_seconds_key=_STEP_SECONDS_KEYS.get(str(fields.get("processor_class"))),
        returns_metadata=bool(fields["return_metadata"]),
    )


def _sampling(name: str, fields: Fields) -> ProcessorSampling:
    fps, count = fields["fps"], fields["num_frames"]
    if fps is not None and count is not None:
        raise ValueError(f"fps is {fps!r} and num_frames is {count!r}; only one may be set")
    own: dict[str, Any] = {}
    if name in ("Qwen2VL", "Qwen3VL"):
        for key in ("min_frames", "max_frames"):
            own[key] = integer(name, key, fields[key], most=_MOST_FRAMES)
    if name == "Qwen2VL":
        own["multiple"] = fields["temporal_patch_size"]
    if name == "InternVL":
        shift = own["shift"] = fields["initial_shift"]
        if not isinstance(shift, bool) and not (is_number(shift) and shift >= 0):
            raise ValueError(f"initial_shift must be True, False or a number >= 0, not {shift!r}")
    return ProcessorSampling(
        rule=_RULES.get(name, "plain"),
        fps=None if fps is None else positive(name, "fps", fps),
        num_frames=None if count is None else integer(name, "num_frames", count, most=_MOST_FRAMES),
        **own,
    )


def _sizing(name: str, fields: Fields) -> Sizing:
    size = size_of(fields, "size", fields["default_to_square"])
    if "shortest_edge" not in size:
        return FixedSize(_both_sides(name, "size", size))
    edges = {key: integer(name, key, edge, most=MAX_SIDE) for key, edge in size.items()}
    return ShortestEdge(edges["shortest_edge"], edges.get("longest_edge"))


def _budget(name: str, fields: Fields, patches: Patches) -> PixelBudget:
    size, tokens = size_of(fields, "size"), None
    if fields["cap_pixels_per_frame"]:
        tokens = integer(name, "max_video_tokens", fields["max_video_tokens"])
    return PixelBudget(
        least=integer(name, "shortest_edge", size["shortest_edge"]),
        most=integer(name, "longest_edge", size["longest_edge"]),
        factor=patches.side * patches.merge,
        is_for_video=name == "Qwen3VL",
        temporal=patches.frames,
        tokens=tokens,
    )


def _both_sides(name: str, key: str, size: Mapping[str, int]) -> Size:
    return Size(*(integer(name, f"{key}'s {s}", size[s], most=MAX_SIDE) for s in Size._fields))


def _format(name: str, fields: Fields) -> FormatSpec:
    mean, std = normalisation_of(fields)
    if name == "Vivit" and fields["do_rescale"]:  # It subtracts 1 after rescaling.
        mean = [value + 1 / (255 * fields["rescale_factor"]) for value in mean]
    if not all(map(is_number, mean + std)) or min(std) <= 0:
        raise ValueError("image_mean must be finite, and image_std and rescale_factor above 0")
    return FormatSpec(layout="nchw", mean=tuple(mean), std=tuple(std))
