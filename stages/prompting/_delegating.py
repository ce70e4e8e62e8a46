"""Lets a processor of transformers do a part of the work, by a copy with one method replaced."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.prompting._metadata import VideoMetadata

# The processors take this for a path, and hand it to the method that we have replaced.
_STAND_IN = "video"


def can_delegate(processor: Any) -> bool:
    return hasattr(getattr(processor, "video_processor", processor), "fetch_videos")


def checked_settings(owner: str, processor: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's settings as the processor takes them. It would ignore a misspelt one."""
    own = getattr(processor, "video_processor", processor)
    if unknown := sorted(overrides.keys() - own.valid_kwargs.__annotations__.keys()):
        raise TypeError(
            f"{owner}() got the argument {unknown[0]!r}, which {type(own).__name__} does not have"
        )
    if any(overrides.get(key) is not None for key in ("fps", "num_frames")):
        replaced = [key for key in ("fps", "num_frames") if getattr(own, key, None) is not None]
        return {"do_sample_frames": True, **dict.fromkeys(replaced), **overrides}
    return dict(overrides)


def process_video(
    processor: Any,
    settings: Mapping[str, Any],
    whole: VideoMetadata,
    read: Callable[[Sequence[int]], tuple[NDArray[np.uint8], VideoMetadata]],
) -> dict[str, Any]:
    """Return the video processor's own result, with "video_metadata".

    Args:
        whole: Describes all the frames among which the processor may choose.
        read: Gives those at some places among them, as (T, C, H, W) RGB.
    """
    import torch
    from transformers.video_utils import VideoMetadata as TheirMetadata

    taken: list[VideoMetadata] = []

    def theirs(ours: VideoMetadata) -> Any:
        return TheirMetadata(
            **{name: getattr(ours, name) for name in vars(ours).keys() - {"times"}}
        )

    def fetch_videos(_: object, sample_indices_fn: Callable[..., Any] | None = None) -> Any:
        places: Any = range(whole.total_num_frames)
        if sample_indices_fn is not None:
            places = sample_indices_fn(metadata=theirs(whole))
        frames, metadata = read([int(place) for place in places])
        taken.append(metadata)
        return [torch.from_numpy(frames)], [theirs(metadata)]

    twin = copy.copy(getattr(processor, "video_processor", processor))
    twin.fetch_videos = fetch_videos
    result = twin(_STAND_IN, **{**settings, "input_data_format": "channels_first"})
    return {**result, "video_metadata": taken}


def process_text(
    processor: Any, text: str, inputs: Mapping[str, Any], return_tensors: str
) -> dict[str, Any]:
    """Return the whole processor's result for a prompt, whose video has been made into `inputs`."""
    from transformers import BatchFeature

    twin = copy.copy(processor)
    twin.video_processor = copy.copy(processor.video_processor)
    twin.video_processor.preprocess = lambda *_, **__: BatchFeature(dict(inputs))
    # A chat template has the special tokens already, as `apply_chat_template` knows.
    start = processor.tokenizer.bos_token
    special = {"add_special_tokens": False} if start and text.startswith(start) else {}
    return dict(twin(text=[text], videos=[_STAND_IN], return_tensors=return_tensors, **special))
