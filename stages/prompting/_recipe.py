"""A processor's settings, checked and turned into what has to be done."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

from stages._arguments import MAX_SIDE, integer, is_number, positive
from stages._errors import ModelError
from stages.infer._preprocessing import interpolation_of, normalisation_of, size_of
from stages.kernels._taps import Filter
from stages.media.io._passwords import quoted
from stages.prompting._choosing import ProcessorSampling, Rule
from stages.prompting._config import DEFAULTS, Fields, read_config, with_pixel_limits
from stages.prompting._sizes import FixedSize, LongestEdge, PixelBudget, ShortestEdge, Size, Sizing
from stages.transform._specs import FormatSpec
from streamkit import ArgumentError

_MOST_FRAMES = 1_000_000
_RULES: dict[str, Rule] = {rule: rule for rule in get_args(Rule)}
_WITH_PATCHES = ("Qwen2VL", "Qwen3VL", "Glm4v")
_WITH_PLAIN_KEY = ("VideoMAE", "Timesformer", "Vivit", "InstructBlipVideo", "SmolVLM")
_STEP_SECONDS_KEYS = {
    "Qwen2_5_VLProcessor": "second_per_grid_ts",
    "Qwen2_5OmniProcessor": "video_second_per_grid",
    "Qwen3OmniMoeProcessor": "video_second_per_grid",
}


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
        stretch: The size that they are resized to after that, if any.
        crop: What is then cut from the middle, if anything is.
        patches: None if the frames stay whole.
        has_mask: The result also says which pixels are not padding, which is all of them.
        step_seconds_key: The name under which the model is told how long a patch lasts, if it is.
    """

    key: str
    sampling: ProcessorSampling
    sizing: Sizing | None
    stretch: Size | None
    crop: Size | None
    interpolation: Filter
    format: FormatSpec
    patches: Patches | None
    has_mask: bool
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
        fields = fields | {"do_sample_frames": True}
        if name != "SmolVLM":  # Its `num_frames` is the most that its `fps` may take.
            fields |= {"fps": None, "num_frames": None}
    fields = fields | dict(overrides)
    return with_pixel_limits(fields) if name == "Qwen2VL" else fields


def _recipe(name: str, fields: Fields) -> Recipe:
    patches = crop = sizing = stretch = None
    if name in _WITH_PATCHES:
        keys = "patch_size", "temporal_patch_size", "merge_size"
        patches = Patches(*(integer(name, key, fields[key], most=MAX_SIDE) for key in keys))
    elif fields["do_center_crop"]:
        crop = _both_sides(name, "crop_size", size_of(fields, "crop_size"))
    if fields["do_resize"]:
        sizing = _sizing(name, fields) if patches is None else _budget(name, fields, patches)
        if name == "SmolVLM":
            side = size_of(fields, "max_image_size")["longest_edge"]
            stretch = _both_sides(name, "max_image_size", {"width": side, "height": side})
    resample = 2 if fields["resample"] is None else fields["resample"]
    return Recipe(
        key="pixel_values" if name in _WITH_PLAIN_KEY else "pixel_values_videos",
        sampling=_sampling(name, fields) if fields["do_sample_frames"] else ProcessorSampling(),
        sizing=sizing,
        stretch=stretch,
        crop=crop,
        interpolation="lanczos" if resample == 1 else interpolation_of(resample),
        format=_format(name, fields),
        patches=patches,
        has_mask=name == "SmolVLM" and bool(fields["do_pad"]),
        step_seconds_key=_STEP_SECONDS_KEYS.get(str(fields.get("processor_class"))),
        returns_metadata=bool(fields["return_metadata"]),
    )


def _sampling(name: str, fields: Fields) -> ProcessorSampling:
    fps, count = fields["fps"], fields["num_frames"]
    if name == "Glm4v" and fps is not None:
        count = None  # Its files have one, which it never uses.
    if fps is not None and count is not None and name != "SmolVLM":
        raise ValueError(f"fps is {fps!r} and num_frames is {count!r}; only one may be set")
    own: dict[str, Any] = {}
    if name in ("Qwen2VL", "Qwen3VL"):
        for key in ("min_frames", "max_frames"):
            own[key] = integer(name, key, fields[key], most=_MOST_FRAMES)
    if name == "Qwen2VL":
        own["multiple"] = fields["temporal_patch_size"]
    if name == "Glm4v":
        own["max_seconds"] = positive(name, "max_duration", fields["max_duration"])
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
    if name == "SmolVLM" and "longest_edge" in size:
        return LongestEdge(integer(name, "longest_edge", size["longest_edge"]))
    if "shortest_edge" not in size:
        return FixedSize(_both_sides(name, "size", size))
    edges = {key: integer(name, key, edge, most=MAX_SIDE) for key, edge in size.items()}
    return ShortestEdge(edges["shortest_edge"], edges.get("longest_edge"))


def _budget(name: str, fields: Fields, patches: Patches) -> PixelBudget:
    size, tokens = size_of(fields, "size"), None
    if fields.get("cap_pixels_per_frame"):
        tokens = integer(name, "max_video_tokens", fields["max_video_tokens"])
    return PixelBudget(
        least=integer(name, "shortest_edge", size["shortest_edge"]),
        most=integer(name, "longest_edge", size["longest_edge"]),
        factor=patches.side * patches.merge,
        is_for_video=name != "Qwen2VL",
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
