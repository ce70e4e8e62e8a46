"""A video as the dict that a transformers video processor would give."""

import os
import threading
from collections.abc import Mapping
from contextlib import closing
from typing import Any, Literal

import anyio
import numpy as np

from stages._arguments import integer, one_of
from stages._errors import DecodeError
from stages._limits import MAX_MODEL_INPUT_BYTES
from stages.decode._background import background
from stages.decode._reaching import pump
from stages.media._random_access import NoSuchFrame, RandomAccess
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE
from stages.media.io._source import GivenSource, VideoSource
from stages.media.io._upload import Upload
from stages.prompting._metadata import VideoMetadata
from stages.prompting._pixels import Pixels
from stages.prompting._recipe import recipe_of
from stages.reader._arguments import OpenArguments, ReaderSource
from stages.reader._handle import Handle
from streamkit import ArgumentError, Device, InputError

Processor = str | os.PathLike[str] | Mapping[str, Any] | Any

# A cancelled call waits this many seconds for a silent server, and then leaves it to its thread.
_ABANDON_AFTER = 0.75


def video_inputs(
    processor: Processor,
    source: VideoSource,
    *,
    return_tensors: Literal["np", "pt"] = "np",
    threads: int | None = None,
    stream: int | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """Return what `processor(videos=source)` would, as a dict of float32 pixels. It blocks.

    Qwen's processors give "pixel_values_videos" and "video_grid_thw", and Qwen2.5-VL's also
    "second_per_grid_ts". The others give one array of (1, T, C, H, W), under their own key.
    Neither torch nor transformers is needed.

    Args:
        processor: A transformers video processor, or a processor that has one; or its folder, its
            config file, or that file's contents.
        source: Anything that `VideoReader` takes.
        return_tensors: "pt" gives torch tensors, with no copy.
        threads: The cores that the call may keep busy. By default, all that the process may use.
        stream: Which of the video streams, from 0.
        arguments: Settings in place of the processor's own, by its names. `fps` or `num_frames`
            turns sampling on. `return_metadata=True` adds "video_metadata", a list of one
            `VideoMetadata`, which has the frames' indices and times. Also `allow`, `verify`,
            `on_damage` and the other arguments with which `VideoReader` opens a source; here
            `max_bytes` is 2 GiB by default.

    Raises:
        ModelError: The processor is not one of those known, or its config cannot be followed.
        InputError: The processor cannot take this video, as when it has too few frames.
        DecodeError: The video cannot be opened, or is cut short, or a frame that is needed is
            damaged.
    """
    if GivenSource("video_inputs", source).is_async:
        raise ArgumentError("video_inputs: source is an async stream; use async_video_inputs")
    call = _Call("video_inputs", processor, return_tensors, threads, stream, arguments)
    return call.run(source)


async def async_video_inputs(
    processor: Processor,
    source: VideoSource,
    *,
    return_tensors: Literal["np", "pt"] = "np",
    threads: int | None = None,
    stream: int | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """Do what `video_inputs` does, on threads of its own, for asyncio or trio.

    `source` may also be an upload or another async stream of bytes, which is first copied to a
    temporary file. If the call is cancelled, decoding stops within a packet and nothing is left.
    """
    owner = "async_video_inputs"
    given, cancelled = GivenSource(owner, source), threading.Event()
    device, upload = Device(threads=1), Upload()
    queue = device.queue(owner, kernels=False)
    try:
        call = await queue.run(_Call, owner, processor, return_tensors, threads, stream, arguments)
        if not given.is_async:
            return await queue.run(call.run, source, given.name, cancelled)
        async with device.queue(owner, kernels=False) as waiting, background() as start:
            start(lambda: pump(owner, source, upload, waiting))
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
        self._recipe = recipe_of(owner, processor, rest)
        self._wrap: Any = np.asarray
        if one_of(owner, "return_tensors", return_tensors, ("np", "pt")) == "pt":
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
            return handle.call(self._read)

    def _read(self, video: RandomAccess) -> dict[str, Any]:
        recipe, info, total = self._recipe, video.info(), video.frame_count()
        duration = video.measured_duration(info.start_time)
        limit = video.access.options.max_bytes or MAX_MODEL_INPUT_BYTES
        refusal = f"{self._owner} cannot prepare {video.access.shown}"
        try:
            indices = recipe.sampling.indices(total, total / duration)
            pixels = Pixels(recipe, info, indices, limit)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{refusal}: {error}") from None
        try:
            video.read(dict.fromkeys(indices), pixels.write, self._cores)
        except NoSuchFrame as missing:
            cause = f"it lists {total} frames, but ends before frame {missing.args[0]}"
            raise video.cut or DecodeError(f"{refusal}: {cause}") from None
        inputs = {recipe.key: self._wrap(pixels.array)}
        if pixels.grid is not None:
            inputs["video_grid_thw"] = self._wrap(np.array([pixels.grid], np.int64))
        metadata = VideoMetadata(
            total_num_frames=total,
            fps=total / duration,
            width=info.width,
            height=info.height,
            duration=duration,
            frames_indices=indices,
            times=[pixels.times[index] for index in indices],
        )
        if recipe.step_seconds_key is not None and recipe.patches is not None:
            seconds = recipe.patches.frames / metadata.sampled_fps
            inputs[recipe.step_seconds_key] = self._wrap(np.array([seconds], np.float32))
        if recipe.returns_metadata:
            inputs["video_metadata"] = [metadata]
        return inputs
