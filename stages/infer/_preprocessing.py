"""The stages that a Hugging Face image processor stands for."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from stages._errors import ModelError
from stages.items._frame import Frame
from stages.items._tensor_batch import TensorBatch
from stages.resize._stage import Resize
from stages.tensors._format import Format
from streamkit import Stage


class _Kind(NamedTuple):
    """What a processor does where its file is silent, and what a lone number means as its size."""

    resample: int
    crops: bool
    number_is: Literal["side", "shortest_edge"]
    normalises: bool = True


_KINDS = {
    "ViT": _Kind(2, False, "side"),
    "DeiT": _Kind(3, True, "side"),
    "Siglip": _Kind(3, False, "side"),
    "Segformer": _Kind(2, False, "side"),
    "RTDetr": _Kind(2, False, "side", normalises=False),
    "CLIP": _Kind(3, True, "shortest_edge"),
    "Bit": _Kind(3, True, "shortest_edge"),
    "MobileNetV2": _Kind(2, True, "shortest_edge"),
    "ConvNext": _Kind(3, False, "shortest_edge"),
    "Detr": _Kind(2, False, "shortest_edge"),
}
_FILTERS: dict[int, Literal["bilinear", "bicubic"]] = {2: "bilinear", 3: "bicubic"}
_STEPS = ("resize", "center_crop", "rescale", "normalize", "convert_rgb")
_NOT_FOR_PIXELS = ("convert_annotations", "reduce_labels")


def preprocessing(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    batch_size: int = 1,
    batch_timeout: float | None = None,
    size: tuple[int, int] | None = None,
    dtype: Literal["float32", "float16"] = "float32",
) -> Stage[Frame, TensorBatch]:
    """Return the `Resize | Format` that match a Hugging Face `preprocessor_config.json`.

    Args:
        config: That file, its folder, or its contents.
        size: (width, height), for a processor such as DETR's, whose size follows each picture's.
            Frames are letterboxed to it. Without it, that is what the processor would make of a
            16:9 picture, and a warning says so.

    Raises:
        ModelError: The file cannot be read, or asks for what these stages cannot do.
    """
    shown = "the preprocessor config" if isinstance(config, Mapping) else repr(os.fsdecode(config))
    try:
        fields = {k: v for k, v in _read(config).items() if v is not None}
        name, kind = _kind_of(fields)
        if (interpolation := _FILTERS.get(fields.get("resample", kind.resample))) is None:
            raise ValueError(f"resample is {fields['resample']!r}; only 2 and 3 are supported")
        geometry = _geometry(fields, name, kind, size)
        mean, std = _normalisation(fields, kind)
        Resize(**geometry) | Format(mean=mean, std=std)  # so that bad values are the file's fault
    except KeyError as error:
        raise ModelError(f"cannot follow {shown}: it lacks {error}") from None
    except (OSError, ValueError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"cannot follow {shown}: {error}") from error
    if geometry["fit"] == "letterbox" and size is None:
        warnings.warn(
            f"{name}'s size follows each picture's. Frames are letterboxed to "
            f"{geometry['width']}x{geometry['height']}, which matches only for 16:9; see size=",
            stacklevel=2,
        )
    batching: dict[str, Any] = {"batch_size": batch_size, "batch_timeout": batch_timeout}
    resize = Resize(**geometry, **batching, interpolation=interpolation, full_chroma=True)
    return resize | Format(layout="nchw", dtype=dtype, mean=mean, std=std)


def _read(config: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    path = Path(config)
    fields = json.loads((path / "preprocessor_config.json" if path.is_dir() else path).read_bytes())
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    return fields


def _kind_of(fields: Mapping[str, Any]) -> tuple[str, _Kind]:
    # The oldest files name no class. They are ViT's, unless they say how to crop.
    plain = "ViT" if {"crop_size", "crop_pct", "max_size"}.isdisjoint(fields) else "unnamed"
    full_name = fields.get("image_processor_type") or fields.get("feature_extractor_type") or plain
    name = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", full_name)
    if name not in _KINDS:
        raise ValueError(f"its processor is {full_name}, and those known are {', '.join(_KINDS)}")
    known = (*_STEPS, *_NOT_FOR_PIXELS, *["pad"] * (name == "Detr" and "pad_size" not in fields))
    for key, value in fields.items():
        if key.startswith("do_") and value and key[3:] not in known:
            raise ValueError(f"{key} is not supported")
    if not fields.get("do_resize", True):
        raise ValueError("do_resize is false, and a batch needs one size")
    return name, _KINDS[name]


def _geometry(
    fields: Mapping[str, Any], name: str, kind: _Kind, fixed: tuple[int, int] | None
) -> dict[str, Any]:
    size = _size(fields["size"], kind.number_is)
    short = size.get("shortest_edge")
    crop = _size(fields["crop_size"], "side") if fields.get("do_center_crop", kind.crops) else None
    if name == "ConvNext":  # from 384 on it stretches
        side = size["shortest_edge"]
        crop = {"width": side, "height": side}
        size = {"shortest_edge": int(side / fields.get("crop_pct", 0.875))} if side < 384 else crop
        short = size.get("shortest_edge")
    if crop is None and short is not None:
        longest = (
            size.get("longest_edge") or fields.get("max_size") or (1333 if name == "Detr" else 0)
        )
        wide = min(short * 16 // 9, longest or short * 2)
        width, height = fixed or (wide, round(wide * 9 / 16))
        return {"width": width, "height": height, "fit": "letterbox"}
    if fixed is not None:
        raise ValueError("it fixes the size itself, so size= does not apply")
    crop = crop or size
    shares = {crop[side] / (short or size[side]) for side in ("width", "height")}
    if len(shares) > 1 or max(shares) > 1 or "longest_edge" in size:
        raise ValueError(f"a crop of {crop} from a size of {size} is not supported")
    fit = "stretch" if short is None else "crop"
    return {
        "width": crop["width"],
        "height": crop["height"],
        "fit": fit,
        "crop_fraction": min(shares),
    }


def _size(given: Any, number_is: str) -> dict[str, int]:
    if isinstance(given, Mapping):
        return {key: value for key, value in given.items() if value is not None}
    if isinstance(given, list | tuple):
        return dict(zip(("height", "width"), given, strict=True))
    return {"height": given, "width": given} if number_is == "side" else {number_is: given}


def _normalisation(fields: Mapping[str, Any], kind: _Kind) -> list[Any]:
    """Return the mean and the std for values in 0..1."""
    top = 255 * fields.get("rescale_factor", 1 / 255) if fields.get("do_rescale", True) else 255
    normalises = fields.get("do_normalize", kind.normalises)
    pair = (fields["image_mean"], fields["image_std"]) if normalises else (0, 1)
    return [(np.broadcast_to(np.asarray(values, float), 3) * (1 / top)).tolist() for values in pair]
