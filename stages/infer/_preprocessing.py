"""The stages that a Hugging Face image processor stands for."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from stages._arguments import is_number, positive
from stages._errors import ModelError
from stages.items._frame import Frame
from stages.items._tensor_batch import Layout, TensorBatch
from stages.media.io._passwords import URL, quoted
from stages.resize._stage import Resize
from stages.tensors._format import Format
from streamkit import ArgumentError, Stage


class _ProcessorDefaults(NamedTuple):
    """What a processor of transformers 5 does where its file is silent.

    Attributes:
        ignores: The keys that this processor does not read, though others do.
    """

    resample: int
    default_to_square: bool
    do_center_crop: bool = False
    do_normalize: bool = True
    do_pad: bool = False
    ignores: tuple[str, ...] = ()


_KINDS = {
    "ViT": _ProcessorDefaults(2, True),
    "DeiT": _ProcessorDefaults(3, True, do_center_crop=True),
    "Siglip": _ProcessorDefaults(3, False),
    "Segformer": _ProcessorDefaults(2, True, ignores=("do_center_crop", "do_pad")),
    "RTDetr": _ProcessorDefaults(
        2, True, do_normalize=False, ignores=("do_center_crop", "default_to_square")
    ),
    "CLIP": _ProcessorDefaults(3, False, do_center_crop=True),
    "Bit": _ProcessorDefaults(3, False, do_center_crop=True),
    "MobileNetV2": _ProcessorDefaults(2, False, do_center_crop=True, ignores=("do_pad",)),
    "ConvNext": _ProcessorDefaults(3, False, ignores=("do_pad", "default_to_square")),
    "Detr": _ProcessorDefaults(
        2, False, do_pad=True, ignores=("do_center_crop", "default_to_square")
    ),
}
_FILTERS: dict[int, Literal["bilinear", "bicubic"]] = {2: "bilinear", 3: "bicubic"}
_STEPS = ("resize", "center_crop", "rescale", "normalize", "convert_rgb", "pad")
_NOT_FOR_PIXELS = ("convert_annotations", "reduce_labels")


def preprocessing(
    config: str | os.PathLike[str] | Mapping[str, Any] | Any,
    *,
    batch_size: int = 1,
    batch_timeout: float | None = None,
    size: tuple[int, int] | None = None,
    dtype: Literal["float32", "float16"] = "float32",
    layout: Layout = "nchw",
) -> Stage[Frame, TensorBatch]:
    """Return the `Resize | Format` that match a Hugging Face image processor.

    It follows the size, the crop, the filter, the rescaling, the mean and the std, with full
    chroma. In a folder, `processor_config.json` comes first if it has an `image_processor`.

    Args:
        config: The image processor, or a processor that has one. Or its `preprocessor_config.json`
            or `processor_config.json`, the folder with either, or the contents of either.
        size: (width, height), for a processor such as DETR's, whose size follows each picture's.
            Frames are letterboxed to it. Without it, that is what the processor would make of a
            16:9 picture, and a warning says so.

    Raises:
        ModelError: The file cannot be read, or asks for what these stages cannot do.

    Processors:
        ViT, DeiT, Siglip, Segformer, RT-DETR, CLIP, BiT, MobileNetV2 and ConvNeXt, which ResNet
        uses, are matched. DETR, and any other with a `shortest_edge` and no crop, is letterboxed
        with black bars and no mask. Other processors are refused. So are filters other than
        bilinear and bicubic, no resizing, `max_height`, and a crop that is not the same share of
        both sides.

    Keys:
        Keys are read as transformers 5 reads them, and one that the processor ignores is ignored. A
        switch that is null is off, and a missing one has the processor's default.
        `default_to_square` says whether a lone number is both sides or the shorter one. Padding is
        refused, and DETR pads by default.

        Where transformers 4 and 5 differ, the config is refused: CLIP's `use_square_size` at any
        size but 224, and a ConvNeXt `do_center_crop` that would crop again.
    """
    if callable(to_dict := getattr(getattr(config, "image_processor", config), "to_dict", None)):
        config = to_dict()
    if not isinstance(config, str | os.PathLike | Mapping):
        raise ArgumentError(
            "preprocessing: config must be an image processor, its folder, its file or that "
            f"file's contents, not {type(config).__name__}"
        )
    shown = (
        "the preprocessor config" if isinstance(config, Mapping) else quoted(os.fsdecode(config))
    )
    try:
        if isinstance(config, str) and URL.search(config):
            raise ValueError("nothing is downloaded; give a file or a folder")
        if isinstance(config, str) and not os.path.exists(config):
            raise ValueError(
                "there is no such file or folder, and nothing is downloaded; for a name on Hugging "
                "Face, give AutoImageProcessor.from_pretrained(name)"
            )
        name, fields = _with_defaults(_read(config))
        interpolation = interpolation_of(fields["resample"])
        geometry = _geometry(fields, name, size)
        _refuse_padding(fields, geometry)
        mean, std = normalisation_of(fields)
        Resize(**geometry) | Format(mean=mean, std=std)  # so that bad values are the file's fault
    except KeyError as error:
        raise ModelError(f"cannot follow {shown}: it lacks {error}") from None
    except (OSError, ValueError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"cannot follow {shown}: {error}") from error
    if geometry["fit"] == "letterbox" and size is None:
        raise ModelError(
            f"cannot follow {shown}: {name}'s size follows each picture's, and a batch has one; "
            f"give size=(width, height) to letterbox to. A 16:9 picture gets "
            f"size=({geometry['width']}, {geometry['height']})"
        )
    batching: dict[str, Any] = {"batch_size": batch_size, "batch_timeout": batch_timeout}
    resize = Resize(**geometry, **batching, interpolation=interpolation, full_chroma=True)
    return resize | Format(layout=layout, dtype=dtype, mean=mean, std=std)


def _read(config: str | os.PathLike[str] | Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the image processor's fields. A whole processor has them under a key of its own."""
    if isinstance(config, Mapping):
        fields = config
    elif not (path := Path(config)).is_dir():
        fields = read_json_object(path)
    else:
        whole = path / "processor_config.json"
        fields = read_json_object(whole) if whole.exists() else {}
        if fields.get("image_processor") is None:  # This is the order that transformers looks in.
            fields = read_json_object(path / "preprocessor_config.json")
    if (nested := fields.get("image_processor")) is not None:
        if not isinstance(nested, Mapping):
            raise ValueError("its image_processor is not a JSON object")
        return nested
    if "processor_class" in fields and not any(key.startswith(("do_", "size")) for key in fields):
        raise ValueError("it has no image_processor; give the preprocessor_config.json instead")
    return fields


def read_json_object(path: Path) -> Mapping[str, Any]:
    fields = json.loads(path.read_bytes())
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return fields


def _with_defaults(given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the processor's name, and the fields as that processor reads them."""
    fields: dict[str, Any] = {}
    for key, value in given.items():
        if key.startswith("do_") or key in ("default_to_square", "use_square_size"):
            fields[key] = bool(value)  # A switch that is null is off, whatever its default.
        elif value is not None:
            fields[key] = value
    kind = _KINDS[name := _name_of(fields)]
    if name == "Detr" and "pad_and_return_pixel_mask" in fields:  # the older name of do_pad
        fields.setdefault("do_pad", fields["pad_and_return_pixel_mask"])
    defaults = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255} | kind._asdict()
    fields = defaults | {key: value for key, value in fields.items() if key not in kind.ignores}
    for key, value in fields.items():
        if key.startswith("do_") and value and key[3:] not in (*_STEPS, *_NOT_FOR_PIXELS):
            raise ValueError(f"{key} is not supported")
    if not fields["do_resize"]:
        raise ValueError("do_resize is false or null, and a batch needs one size")
    return name, fields


def _name_of(fields: Mapping[str, Any]) -> str:
    # The oldest files name no class. They are ViT's, unless they say how to crop.
    plain = "ViT" if {"crop_size", "crop_pct", "max_size"}.isdisjoint(fields) else "unnamed"
    full_name = fields.get("image_processor_type") or fields.get("feature_extractor_type") or plain
    name = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", full_name)
    if name not in _KINDS:
        raise ValueError(f"its processor is {full_name}, and those known are {', '.join(_KINDS)}")
    return name


def _geometry(
    fields: Mapping[str, Any], name: str, fixed: tuple[int, int] | None
) -> dict[str, Any]:
    size = size_of(fields, "size", fields["default_to_square"])
    crop = size_of(fields, "crop_size") if fields["do_center_crop"] else None
    if name == "CLIP" and fields.get("use_square_size"):
        size = _square(size["shortest_edge"]) if "shortest_edge" in size else size
        if size != _square(224):
            raise _versions_differ("use_square_size", size, _square(224))
    if name == "ConvNext":  # From 384 on it stretches. Below that it makes a crop of its own.
        side = size["shortest_edge"]
        if crop not in (None, _square(side)):
            raise _versions_differ("do_center_crop", _square(side), crop)
        crop = _square(side)
        size = crop
        if side < 384:
            share = positive("ConvNext", "crop_pct", fields.get("crop_pct", 0.875))
            size = {"shortest_edge": int(side / share)}
    short = size.get("shortest_edge")
    if crop is None and short is not None:
        longest = size.get("longest_edge")
        if name == "Detr":
            longest = longest or fields.get("max_size") or 1333
        width, height = short * 16 // 9, short
        if longest and longest < width:
            width, height = longest, round(longest * 9 / 16)
        width, height = fixed or (width, height)
        return {"width": width, "height": height, "fit": "letterbox"}
    crop = crop or size
    if fixed is not None and tuple(fixed) != (crop["width"], crop["height"]):
        own = f"{crop['width']}x{crop['height']}"
        raise ValueError(f"it fixes the size itself, so size= does not apply unless it is {own}")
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


def interpolation_of(resample: Any) -> Literal["bilinear", "bicubic"]:
    """Return the filter that has this number in Pillow."""
    if resample not in _FILTERS:
        raise ValueError(f"resample is {resample!r}; only 2 and 3 are supported")
    return _FILTERS[resample]


def _versions_differ(key: str, in_4: object, in_5: object) -> ValueError:
    return ValueError(
        f"its {key} gives {in_4} in transformers 4, and {in_5} in 5; "
        "pass the config's contents without that key, and with the size that the model wants"
    )


def _refuse_padding(fields: Mapping[str, Any], geometry: Mapping[str, Any]) -> None:
    """Without a pad_size, pictures are padded to the largest in the batch, which adds nothing."""
    if fields["do_pad"] and "pad_size" in fields:
        size = {side: geometry[side] for side in ("height", "width")}
        if geometry["fit"] == "letterbox" or size_of(fields, "pad_size") != size:
            raise ValueError(f"padding to a pad_size of {fields['pad_size']} is not supported")


def size_of(fields: Mapping[str, Any], key: str, is_square: bool = True) -> dict[str, int]:
    """A lone number is both sides if `is_square`, and otherwise the shorter."""
    given = fields[key]
    if isinstance(given, Mapping):
        size = {side: value for side, value in given.items() if value is not None}
    elif isinstance(given, list | tuple):
        size = dict(zip(("height", "width"), given, strict=True))
    else:
        size = _square(given) if is_square else {"shortest_edge": given}
    if "max_height" in size or not all(map(is_number, size.values())):
        raise ValueError(f"a {key} of {given!r} is not supported")
    return size


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def normalisation_of(fields: Mapping[str, Any]) -> list[Any]:
    """Return the mean and the std for values in 0..1."""
    top = 255 * fields["rescale_factor"] if fields["do_rescale"] else 255
    pair = (fields["image_mean"], fields["image_std"]) if fields["do_normalize"] else (0, 1)
    return [(np.broadcast_to(np.asarray(values, float), 3) * (1 / top)).tolist() for values in pair]
