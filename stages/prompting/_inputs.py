"""A video as the dict that a transformers video processor would give."""

import itertools
import math
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, SupportsIndex

import anyio
import numpy as np
from numpy.typing import NDArray

from stages._arguments import integer, one_of
from stages._errors import DecodeError, ModelError
from stages._limits import MAX_MODEL_INPUT_BYTES, beyond_limit
from stages.decode._background import background
from stages.decode._reaching import pump
from stages.media._random_access import NoSuchFrame, RandomAccess
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE
from stages.media.io._source import GivenSource, VideoSource
from stages.media.io._upload import Upload
from stages.prompting._choosing import Part
from stages.prompting._delegating import can_delegate, checked_settings, process_text, process_video
from stages.prompting._metadata import VideoMetadata
from stages.prompting._pixels import FEWER_FRAMES, Pixels
from stages.prompting._recipe import Recipe, recipe_of
from stages.reader._arguments import OpenArguments, ReaderSource
from stages.reader._handle import Handle
from stages.reader._rows import ResultRows
from stages.transform._renderer import Renderer
from stages.transform._specs import FormatSpec, RenderSpec
from streamkit import ArgumentError, Device, InputError

Processor = str | os.PathLike[str] | Mapping[str, Any] | Any

# A cancelled call waits this many seconds for a silent server, and then leaves it to its thread.
_ABANDON_AFTER = 0.75
_PLANAR_RGB = FormatSpec(layout="nchw", dtype="uint8")


def video_inputs(
    processor: Processor,
    source: VideoSource,
    *,
    text: str | None = None,
    start: float | None = None,
    end: float | None = None,
    indices: Iterable[SupportsIndex] | None = None,
    return_tensors: Literal["np", "pt"] = "np",
    threads: int | None = None,
    stream: int | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """Return what `processor(videos=source)` would, as a dict of float32 pixels. It blocks.

    The processors of Qwen and GLM-4V give "pixel_values_videos" and "video_grid_thw", and
    Qwen2.5-VL's also "second_per_grid_ts". The others that have a fast path give one array of
    (1, T, C, H, W), under their own key. Those need neither torch nor transformers. Any other
    processor is given the frames that it samples, and does the rest itself.

    A folder is searched as transformers does: `processor_config.json`,
    `video_preprocessor_config.json`, `preprocessor_config.json`. Nothing is downloaded. With
    neither `fps` nor `num_frames`, a processor that does not sample takes every frame. A setting
    that the processor does not have is a `TypeError`.

    Args:
        processor: A transformers video processor, or a processor that has one. For a fast path,
            also its folder, its config file, or that file's contents.
        source: Anything that `VideoReader` takes.
        text: A prompt with the place of one video, as `apply_chat_template` gives it. The result
            then has its tokens too, and is all that `model.generate` needs.
        start: Choose among the frames from this many seconds on, as if there were no earlier ones.
            The times in a prompt stay those of the whole video.
        end: Likewise, take no frame from this time on.
        indices: Take just these frames, in this order, in place of the processor's choice.
        return_tensors: "pt" gives torch tensors, with no copy.
        threads: The cores that the call may keep busy. By default, all that the process may use.
        stream: Which of the video streams, from 0.
        arguments: Settings in place of the processor's own, by its names. `fps` or `num_frames`
            turns sampling on. `return_metadata=True` adds "video_metadata", a list of one
            `VideoMetadata`, which has the frames' indices and times. Also `allow`, `verify`,
            `on_damage` and the other arguments with which `VideoReader` opens a source; here
            `max_bytes` is 2 GiB by default.

    Raises:
        ModelError: The processor's files or settings have no fast path.
        IndexError: The video has no frame at one of `indices`, or none from `start` to `end`.
        InputError: The processor cannot take this video, as when it has too few frames.
        DecodeError: The video cannot be opened, or is cut short, or a frame that is needed is
            damaged.

    Fast paths:
        - Qwen2VL and Qwen3VL, with "video_second_per_grid" for Omni; and Glm4v, for which we spread
          `num_frames` evenly, though the processor ignores it.
        - SmolVLM, with "pixel_values" and "pixel_attention_mask". Its `num_frames` is the most that
          its `fps` may take.
        - VJEPA2, LlavaOnevision, LlavaNextVideo, VideoLlava, InternVL and PerceptionLM, with
          "pixel_values_videos".
        - VideoMAE, Timesformer, Vivit and InstructBlipVideo, with "pixel_values".

        A subclass has none, nor has a filter other than bilinear, bicubic and Lanczos. The
        reference is transformers 5.27 with torchcodec. The frames and the shapes are the same, and
        the values are within 1.5 of 255 levels on average, mostly by FFmpeg's rounding down to RGB.

    Corners of a fast path:
        - `max_frames` bounds the frames, with or without sampling.
        - Pixels are taken for square, as the processors do. If the video changes its size, every
          frame is stretched to the size that the first gets.
        - For Qwen, a single frame is repeated to fill its patches, where the processors fail. More
          `num_frames` than there are is an error, but Qwen3-VL repeats frames.
        - A crop larger than the resized frame is an error, before any frame is decoded.
        - In MPEG-TS we give the frames with the chosen indices, where torchcodec 1.0 can seek to
          others. In a stream that starts between keyframes we count frames, and it counts packets.
        - Sharp, saturated colours can be several levels off, since we clip after the resize.
    """
    if GivenSource("video_inputs", source).is_async:
        raise ArgumentError("video_inputs: source is an async stream; use async_video_inputs")
    part = Part.checked("video_inputs", start, end, indices)
    call = _Call("video_inputs", processor, text, part, return_tensors, threads, stream, arguments)
    return call.run(source)


async def async_video_inputs(
    processor: Processor,
    source: VideoSource,
    *,
    text: str | None = None,
    start: float | None = None,
    end: float | None = None,
    indices: Iterable[SupportsIndex] | None = None,
    return_tensors: Literal["np", "pt"] = "np",
    threads: int | None = None,
    stream: int | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """Do what `video_inputs` does, on threads of its own, for asyncio or trio.

    `source` may also be an upload or another async stream of bytes, which is first copied to a
    temporary file. If the call is cancelled, decoding stops within a packet and nothing is left.

    Each call holds its whole output, and may use every core unless it is given `threads`. An
    `anyio.CapacityLimiter` bounds the calls at once.
    """
    owner = "async_video_inputs"
    given, cancelled = GivenSource(owner, source), threading.Event()
    part = Part.checked(owner, start, end, indices)
    device, upload = Device(threads=1), Upload()
    queue = device.queue(owner, kernels=False)
    try:
        call = await queue.run(
            _Call, owner, processor, text, part, return_tensors, threads, stream, arguments
        )
        if not given.is_async:
            return await queue.run(call.run, source, given.name, cancelled)
        async with device.queue(owner, kernels=False) as waiting, background() as spawn:
            spawn(lambda: pump(owner, source, upload, waiting))
            try:
                return await queue.run(call.run, upload, given.name, cancelled)
            finally:
                cancelled.set()
                upload.end()
    finally:
        cancelled.set()
        with anyio.move_on_after(_ABANDON_AFTER, shield=True):
            await queue.aclose()


class _Call:
    """Checks all the arguments but the source. That may read the processor's files."""

    def __init__(
        self,
        owner: str,
        processor: Processor,
        text: str | None,
        part: Part,
        return_tensors: str,
        threads: int | None,
        stream: int | None,
        arguments: Mapping[str, Any],
    ) -> None:
        rest = dict(arguments)
        self._owner, self._stream = owner, stream
        self._opening: Any = {
            key: rest.pop(key) for key in OpenArguments.__annotations__ if key in rest
        }
        self._pixel_options = PixelOptions.checked(
            owner,
            rest.pop("color_matrix", None),
            rest.pop("color_range", None),
            rest.pop("deblock", True),
            rest.pop("tone_map", True),
            rest.pop("background", WHITE),
        )
        self._cores = Device().threads if threads is None else integer(owner, "threads", threads)
        self._processor, self._text, self._part = processor, text, part
        if text is not None and not (isinstance(text, str) and hasattr(processor, "tokenizer")):
            raise ArgumentError(
                f"{owner}: text must be one string, and needs the whole processor with its "
                "tokenizer, as AutoProcessor.from_pretrained gives it"
            )
        if part.indices is not None:
            if given := sorted(rest.keys() & {"fps", "num_frames", "max_frames"}):
                raise ArgumentError(f"{owner}: give indices or {given[0]}, not both")
            rest["do_sample_frames"] = False
        self._recipe: Recipe | None = None
        try:
            self._recipe = recipe_of(owner, processor, rest)
            self._returns_metadata = self._recipe.returns_metadata
        except ModelError:
            if not can_delegate(processor):
                raise
            self._settings = checked_settings(owner, processor, rest)
            self._returns_metadata = bool(rest.get("return_metadata"))
        self._tensors = one_of(owner, "return_tensors", return_tensors, ("np", "pt"))
        self._wrap: Any = np.asarray
        if self._tensors == "pt":
            import torch

            self._wrap = torch.from_numpy

    def run(
        self, source: Any, name: str = "", cancelled: threading.Event | None = None
    ) -> dict[str, Any]:
        opening = ReaderSource.checked(
            self._owner, source, self._stream, self._opening, rereads=True
        )
        name = opening.source.name = name or opening.source.name
        # Frames are chosen from the whole video's length, so all of an upload has to arrive first.
        is_upload = isinstance(source, Upload)
        with closing(Handle(opening, self._pixel_options, name, takes_streams=is_upload)) as handle:
            handle.cancelled = cancelled or handle.cancelled
            inputs = handle.call(self._prepare)
        metadata = inputs["video_metadata"]
        if self._text is not None:
            inputs |= process_text(self._processor, self._text, inputs, self._tensors)
        del inputs["video_metadata"]
        return inputs | {"video_metadata": metadata} if self._returns_metadata else inputs

    def _prepare(self, video: RandomAccess) -> dict[str, Any]:
        frames, whole = self._part.of(video)
        refusal = f"{self._owner} cannot prepare {video.access.shown}"
        try:
            if self._recipe is None:
                return self._by_processor(video, frames, whole)
            return self._by_recipe(self._recipe, video, frames, whole)
        except NoSuchFrame as missing:
            cause = f"it lists more frames, but ends before frame {missing.args[0]}"
            raise video.cut or DecodeError(f"{refusal}: {cause}") from None
        except (DecodeError, ArgumentError, InputError):
            raise
        except (ValueError, OverflowError) as error:
            raise InputError(f"{refusal}: {error}") from error

    def _by_recipe(
        self, recipe: Recipe, video: RandomAccess, frames: Sequence[int], whole: VideoMetadata
    ) -> dict[str, Any]:
        places: Sequence[int] = range(len(frames))
        if self._part.indices is None:
            places = recipe.sampling.indices(len(frames), whole.duration)
        indices = [frames[place] for place in places]
        limit = video.access.options.max_bytes or MAX_MODEL_INPUT_BYTES
        pixels = Pixels(recipe, video.info(), indices, limit)
        video.read(sorted(set(indices)), pixels.write, self._cores)
        arrays: dict[str, NDArray[Any]] = {recipe.key: pixels.array}
        if pixels.grid is not None:
            arrays["video_grid_thw"] = np.array([pixels.grid], np.int64)
        if recipe.has_mask:
            arrays["pixel_attention_mask"] = np.ones(pixels.array[:, :, 0].shape, np.int64)
        metadata = replace(whole, frames_indices=indices, times=[pixels.times[n] for n in indices])
        if recipe.step_seconds_key is not None and recipe.patches is not None:
            seconds = recipe.patches.frames / metadata.sampled_fps
            arrays[recipe.step_seconds_key] = np.array([seconds], np.float32)
        inputs = {key: self._wrap(array) for key, array in arrays.items()}
        return inputs | {"video_metadata": [metadata]}

    def _by_processor(
        self, video: RandomAccess, frames: Sequence[int], whole: VideoMetadata
    ) -> dict[str, Any]:
        def read(places: Sequence[int]) -> tuple[NDArray[np.uint8], VideoMetadata]:
            # A processor's rounding can put a place just past the end.
            indices = [frames[min(place, len(frames) - 1)] for place in places]
            size, limit = (whole.width, whole.height), video.access.options.max_bytes
            nbytes = 3 * len(indices) * math.prod(size)
            if excess := beyond_limit(nbytes, limit or MAX_MODEL_INPUT_BYTES, FEWER_FRAMES):
                raise ValueError(f"{len(indices):,} frames of {size[0]}x{size[1]} {excess}")
            rows = ResultRows(video, len(indices), Renderer(RenderSpec(None, _PLANAR_RGB)))
            rows.read(sorted(zip(indices, itertools.count())), self._cores)
            times = [info.time for info in rows.infos]
            return rows.array, replace(whole, frames_indices=indices, times=times)

        settings = self._settings | {"return_tensors": self._tensors}
        offered = replace(whole, total_num_frames=len(frames), fps=len(frames) / whole.duration)
        return process_video(self._processor, settings, offered, read)
