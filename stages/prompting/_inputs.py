"""A video as the dict that a transformers video processor would give."""

import os
import tempfile
import threading
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, closing
from typing import IO, Any, Literal

import anyio
import numpy as np

from stages._arguments import integer, one_of
from stages._errors import DecodeError
from stages.media._random_access import NoSuchFrame, RandomAccess
from stages.media.codec._pictures import PixelOptions
from stages.media.io._source import Source, VideoSource
from stages.prompting._metadata import VideoMetadata, measured_duration
from stages.prompting._pixels import Pixels
from stages.prompting._recipe import recipe_of
from stages.reader._arguments import OpenArguments, Opening
from stages.reader._handle import Handle
from streamkit import ArgumentError, Device, DeviceQueue, InputError

Processor = str | os.PathLike[str] | Mapping[str, Any] | Any

_CHUNK = 1 << 20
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

    Qwen's processors give "pixel_values_videos" and "video_grid_thw". The others give one array of
    (1, T, C, H, W), under their own key. Neither torch nor transformers is needed.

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
            `tone_map` and the other arguments with which `VideoReader` opens a source.

    Raises:
        ModelError: The processor is not one of those known, or its config cannot be followed.
        InputError: The processor cannot take this video, as when it has too few frames.
        DecodeError: The video cannot be opened, or a frame that is needed is damaged.
    """
    if Source("video_inputs", source).is_async:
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
    given, cancelled = Source(owner, source), threading.Event()
    queue = Device(threads=1).queue(owner, kernels=False)
    try:
        call = await queue.run(_Call, owner, processor, return_tensors, threads, stream, arguments)
        if given.is_async:
            source = await _copied_to_disk(owner, source, queue)
        return await queue.run(call.run, source, given.name, cancelled)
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
            rest.pop("tone_map", False),
            rest.pop("background", None),
        )
        self._cores = Device().threads if threads is None else integer(owner, "threads", threads)
        self._recipe = recipe_of(owner, processor, rest)
        self._wrap: Any = np.asarray
        if one_of(owner, "return_tensors", return_tensors, ("np", "pt")) == "pt":
            import torch

            self._wrap = torch.from_numpy

    def run(
        self, source: VideoSource, name: str = "", cancelled: threading.Event | None = None
    ) -> dict[str, Any]:
        opening = Opening.checked(self._owner, source, self._stream, self._opening, rereads=True)
        opening.source.name = name or opening.source.name
        with closing(Handle(opening, self._pixel_options, opening.source.name)) as handle:
            handle.cancelled = cancelled or handle.cancelled
            return self._read(handle.video())

    def _read(self, video: RandomAccess) -> dict[str, Any]:
        recipe, info, total = self._recipe, video.info(), video.frame_count()
        duration = measured_duration(video)
        refusal = f"{self._owner} cannot prepare {video.access.shown}"
        try:
            indices = recipe.sampling.indices(total, total / duration)
            pixels = Pixels(recipe, info, indices)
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
        if recipe.returns_metadata:
            metadata = VideoMetadata(
                total_num_frames=total,
                fps=total / duration,
                width=info.width,
                height=info.height,
                duration=duration,
                frames_indices=indices,
                times=[pixels.times[index] for index in indices],
            )
            inputs["video_metadata"] = [metadata]
        return inputs


async def _copied_to_disk(owner: str, upload: Any, queue: DeviceQueue) -> IO[bytes]:
    """Frames are chosen from the whole video's length, so all of it has to arrive first."""
    files: list[IO[bytes]] = []
    queue.defer(lambda: [file.close() for file in files])
    await queue.run(lambda: files.append(tempfile.TemporaryFile()))  # noqa: SIM115
    async with aclosing(_chunks_of(upload)) as chunks:
        async for chunk in chunks:
            if not isinstance(chunk, bytes | bytearray | memoryview):
                raise InputError(f"{owner}: its stream must give bytes, not {type(chunk).__name__}")
            await queue.run(files[0].write, chunk)
    await queue.run(files[0].seek, 0)
    return files[0]


async def _chunks_of(upload: Any) -> AsyncGenerator[Any, None]:
    if hasattr(upload, "read"):
        while chunk := await upload.read(_CHUNK):
            yield chunk
        return
    chunks = aiter(upload)
    try:
        async for chunk in chunks:
            yield chunk
    finally:
        if isinstance(chunks, AsyncGenerator):
            await chunks.aclose()
