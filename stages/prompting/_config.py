"""Finds a video processor's settings, and reads them as transformers 5 does."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.infer._preprocessing import read_json_object

Fields = dict[str, Any]

_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_COMMON = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "do_convert_rgb": True,
    "do_center_crop": False,
    "do_sample_frames": False,
    "default_to_square": True,
    "return_metadata": False,
    "rescale_factor": 1 / 255,
    "resample": 3,
    "crop_size": None,
    "fps": None,
    "num_frames": None,
}
_CROPPING = {"size": 224, "default_to_square": False, "do_center_crop": True, "crop_size": 224}
_QWEN = {
    "temporal_patch_size": 2,
    "merge_size": 2,
    "min_frames": 4,
    "max_frames": 768,
    "cap_pixels_per_frame": False,
}

# What each processor does where its file is silent. A call may overrule any of these keys.
DEFAULTS: dict[str, Fields] = {
    name: _COMMON | own
    for name, own in dict[str, Fields](
        Qwen2VL={
            **_QWEN,
            **_CLIP,
            "size": {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2},
            "min_pixels": None,
            "max_pixels": None,
            "patch_size": 14,
            "max_video_tokens": 128_000,
        },
        Qwen3VL={
            **_QWEN,
            **_HALVES,
            "size": {"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2},
            "patch_size": 16,
            "max_video_tokens": 768,
            "do_sample_frames": True,
            "fps": 2,
        },
        Glm4v={
            **_CLIP,
            "size": {"shortest_edge": 112**2, "longest_edge": 60_000 * 28**2},
            "patch_size": 14,
            "temporal_patch_size": 2,
            "merge_size": 2,
            "do_sample_frames": True,
            "fps": 2,
            "max_duration": 300,
        },
        SmolVLM={
            **_HALVES,
            "resample": 1,
            "size": {"longest_edge": 4 * 364},
            "max_image_size": {"longest_edge": 364},
            "do_pad": True,
        },
        VideoMAE={**_CROPPING, **_HALVES, "resample": 2},
        Timesformer={**_CROPPING, **_IMAGENET, "resample": 2},
        Vivit={**_CROPPING, **_HALVES, "resample": 2, "size": 256, "rescale_factor": 1 / 127.5},
        VJEPA2={**_IMAGENET, "resample": 2, "size": None, "do_center_crop": True, "crop_size": 256},
        LlavaOnevision={**_CLIP, "size": (384, 384), "default_to_square": False},
        LlavaNextVideo={**_CROPPING, **_CLIP},
        VideoLlava={**_CROPPING, **_CLIP},
        InstructBlipVideo={**_CLIP, "size": (384, 384)},
        InternVL={**_CLIP, "size": (384, 384), "initial_shift": True},
        PerceptionLM={**_HALVES, "size": (448, 448)},
    ).items()
}
_TYPE_KEYS = ("video_processor_type", "image_processor_type", "feature_extractor_type")
_WHOLE_KEY = "processor_class"  # It names the processor that has the video processor.


def read_config(processor: Any) -> tuple[str, Fields]:
    """Return the processor's key in `DEFAULTS`, and all its settings. This may read files."""
    whole, processor = processor, getattr(processor, "video_processor", processor)
    if isinstance(processor, str | os.PathLike):
        given = _from_files(Path(processor))
    elif isinstance(processor, Mapping):
        given = _nested(processor) or processor
    else:
        # An object has been through its constructor, so its attributes stand as they are.
        name = _known_name(type(processor).__name__, "VideoProcessor")
        return name, DEFAULTS[name] | processor.to_dict() | {_WHOLE_KEY: type(whole).__name__}
    full_name = next(filter(None, map(given.get, _TYPE_KEYS)), None)
    if not isinstance(full_name, str):
        raise ValueError("it has no video_processor_type, to say which processor it is for")
    # A model that is older than video processors has only its image processor's file.
    name = _known_name(full_name, "VideoProcessor|ImageProcessor(Fast|Pil)?|FeatureExtractor")
    fields = DEFAULTS[name] | dict(given)
    if name == "Qwen2VL":
        fields = with_pixel_limits(fields | {"size": fields["size"] or DEFAULTS[name]["size"]})
    elif name == "SmolVLM" and (sampling := given.get("video_sampling")):
        fields |= {"num_frames": sampling["max_frames"], "fps": sampling["fps"]}
        fields["size"] = given["size"] if "size" in given else sampling["video_size"]
    elif name == "VJEPA2":
        crop = fields["crop_size"]
        side = crop["height"] if isinstance(crop, Mapping) else crop
        fields["size"] = {"shortest_edge": int(side * 256 / 224)}
    return name, fields


def with_pixel_limits(fields: Fields) -> Fields:
    """Move Qwen2-VL's `min_pixels` and `max_pixels`, which overrule its `size`, into that."""
    limits = {"shortest_edge": fields.get("min_pixels"), "longest_edge": fields.get("max_pixels")}
    size = dict(fields["size"]) | {key: n for key, n in limits.items() if n is not None}
    return fields | {"size": size, "min_pixels": None, "max_pixels": None}


def _known_name(full_name: str, suffixes: str) -> str:
    found = re.fullmatch(f"(.*)(?:{suffixes})", full_name.replace("Qwen2_5_VL", "Qwen2VL"))
    if found is None or found[1] not in DEFAULTS:
        raise ValueError(
            f"{full_name} is none of the video processors that are followed by their settings "
            f"({', '.join(DEFAULTS)}); give any other as the object that transformers loads"
        )
    return found[1]


def _from_files(path: Path) -> Mapping[str, Any]:
    if not path.exists():
        raise ValueError("there is no such file or folder; a model on the Hub must be loaded first")
    if not path.is_dir():
        fields = read_json_object(path)
        return _nested(fields) or fields
    # This is the order that transformers looks in.
    whole = path / "processor_config.json"
    if whole.exists() and (nested := _nested(read_json_object(whole))):
        return nested
    for name in ("video_preprocessor_config.json", "preprocessor_config.json"):
        if (path / name).exists():
            return read_json_object(path / name)
    raise ValueError(
        "it has no video_preprocessor_config.json, nor a processor_config.json with one"
    )


def _nested(fields: Mapping[str, Any]) -> Mapping[str, Any] | None:
    nested = fields.get("video_processor")
    if nested is not None and not isinstance(nested, Mapping):
        raise ValueError("its video_processor is not a JSON object")
    return nested and {_WHOLE_KEY: fields.get(_WHOLE_KEY), **nested}
