"""Any frame of a video, without blocking the event loop."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, SupportsIndex, TypeVar, Unpack, final

import anyio
import numpy as np
from numpy.typing import NDArray

from stages.items._color import ColorMatrix, ColorRange
from stages.items._tensor_batch import TensorBatch
from stages.media._video_info import VideoInfo
from stages.media.codec._pictures import PixelOptions
from stages.media.codec._transparency import WHITE, Background
from stages.media.io._source import VideoSource
from stages.media.write._cutting import Cut
from stages.media.write._encoding import EncodingArguments
from stages.media.write._video_file import VideoTarget
from stages.reader._arguments import OpenArguments
from stages.reader._lookup import Match
from stages.reader._reader import TransformStages, VideoReader
from streamkit import Device, DeviceQueue

T = TypeVar("T")

# Closing waits this many seconds for a read from a silent server, and then leaves it to its thread.
_ABANDON_AFTER = 0.75


@final
class AsyncVideoReader:
    """A `VideoReader` whose calls are awaited, on asyncio or trio. It has the same arguments.

    Use it in `async with`, which opens the source. Calls run one at a time, in order, on a thread
    of the reader's own. A call that is cancelled returns at once, its decoding stops within a
    packet, and the reader can go on being used.

    `await video[n]` is one frame. Python's `len` cannot wait, so that is `await video.length()`.
    """

    def __init__(
        self,
        source: VideoSource,
        *,
        transform: TransformStages | None = None,
        threads: int | None = None,
        name: str | None = None,
        stream: int | None = None,
        color_matrix: ColorMatrix | None = None,
        color_range: ColorRange | None = None,
        deblock: bool = True,
        tone_map: bool = True,
        background: Background | None = WHITE,
        **arguments: Unpack[OpenArguments],
    ) -> None:
        owner = "AsyncVideoReader"
        pixels = PixelOptions.checked(
            owner, color_matrix, color_range, deblock, tone_map, background
        )
        self._reader = VideoReader.__new__(VideoReader)
        self._reader._prepare(owner, source, transform, threads, name, stream, pixels, arguments)
        self._queue: DeviceQueue | None = None

    async def info(self) -> VideoInfo:
        """Return the video's facts, as `probe(exact=True)` gives them."""
        return await self._call(lambda: self._reader.info)

    async def length(self) -> int:
        """Return the number of frames."""
        return await self._call(lambda: len(self._reader))

    async def __getitem__(self, key: SupportsIndex | slice) -> NDArray[Any]:
        return await self._call(lambda: self._reader[key])

    # Python would otherwise iterate by `__getitem__`, and give coroutines for ever.
    __iter__ = None

    async def frames(
        self,
        indices: Iterable[SupportsIndex] | slice,
        *,
        transform: TransformStages | None = None,
    ) -> TensorBatch:
        """See `VideoReader.frames`."""
        return await self._call(lambda: self._reader.frames(indices, transform=transform))

    async def frames_at(
        self,
        times: Iterable[float],
        *,
        match: Match = "shown",
        tolerance: float | None = None,
        transform: TransformStages | None = None,
    ) -> TensorBatch:
        """See `VideoReader.frames_at`."""
        read = self._reader.frames_at
        return await self._call(
            lambda: read(times, match=match, tolerance=tolerance, transform=transform)
        )

    async def audio(
        self,
        start: float = 0.0,
        end: float | None = None,
        *,
        rate: int | None = None,
        channels: int | None = None,
    ) -> NDArray[np.float32]:
        """See `VideoReader.audio`."""
        return await self._call(
            lambda: self._reader.audio(start, end, rate=rate, channels=channels)
        )

    async def keyframes(self) -> list[float]:
        """See `VideoReader.keyframes`."""
        return await self._call(self._reader.keyframes)

    async def cut(
        self,
        target: VideoTarget,
        start: float = 0.0,
        end: float | None = None,
        *,
        widen: bool = False,
        trim: float = 0.0,
        audio: bool = True,
        format: str | None = None,
        overwrite: bool = False,
        **encoding: Unpack[EncodingArguments],
    ) -> Cut:
        """See `VideoReader.cut`."""
        cut = partial(self._reader.cut, widen=widen, trim=trim, audio=audio, format=format)
        return await self._call(lambda: cut(target, start, end, overwrite=overwrite, **encoding))

    async def aclose(self) -> None:
        """End the calls that are under way, and free everything. Even if cancelled, it does so.

        A read from a silent server is abandoned after 0.75 s.
        """
        self._reader._handle.is_closed = True  # The queue frees it, off the event loop.
        if self._queue is not None:
            with anyio.move_on_after(_ABANDON_AFTER, shield=True):
                await self._queue.aclose()

    async def __aenter__(self) -> Self:
        try:
            await self._call(self._reader._open)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return repr(self._reader)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queue": None}

    async def _call(self, call: Callable[[], T]) -> T:
        handle, cancelled = self._reader._handle, threading.Event()
        if handle.is_closed:
            raise handle.closed_error()
        if self._queue is None:
            self._queue = Device(threads=1).queue("AsyncVideoReader", kernels=False)
            self._queue.defer(handle.close)

        def run() -> T:
            handle.cancelled = cancelled
            return call()

        try:
            return await self._queue.run(run)
        finally:
            cancelled.set()  # This changes nothing if the call has returned.
