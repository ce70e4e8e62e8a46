"""A source of frames that have a size and a time, but no picture."""

from collections import deque
from contextlib import AsyncExitStack
from typing import Never, final

import anyio
import numpy as np

from stages._arguments import MAX_SIDE, integer, is_number, positive
from stages.items._frame import Frame
from stages.items._info import FrameInfo
from stages.kernels._checks import chroma_shape
from streamkit import ArgumentError, DeviceEvent, Producer, StageContext

_MAX_THREADS = 65536


@final
class Synthetic(Producer[Frame]):
    """Stands in for a video or a camera in `streamkit.planning.plan`. Its frames are mid-gray.

    If the device's profile has a cost named "source", each frame first takes that on one core.

    Args:
        seconds: The video's length.
        live: Make each frame at its own time, as a camera does. Its `arrived` is that time, even
            if the pipeline takes it later. Otherwise frames come as fast as they are taken.
        threads: How many frames are decoded at once. By default the profile's cores.
    """

    def __init__(
        self,
        width: int,
        height: int,
        *,
        seconds: float,
        fps: float = 25,
        live: bool = False,
        threads: int | None = None,
    ) -> None:
        self._width = integer("Synthetic", "width", width, most=MAX_SIDE)
        self._height = integer("Synthetic", "height", height, most=MAX_SIDE)
        for name, value in {"seconds": seconds, "fps": fps}.items():
            positive("Synthetic", name, value)
        if not is_number(seconds * fps):
            raise ArgumentError(f"Synthetic: {seconds} seconds at {fps} fps are too many frames")
        self._count, self._fps, self._live = round(seconds * fps), fps, live
        self._threads = (
            None if threads is None else integer("Synthetic", "threads", threads, most=_MAX_THREADS)
        )

    async def work(self, context: StageContext[Never, Frame]) -> None:
        device, size = context.device, (self._height, self._width)
        shapes = size, chroma_shape(*size)
        planes = [np.broadcast_to(np.full(s[1], 128, np.uint8), s) for s in shapes]
        started, loop_started = device.now(), anyio.current_time()
        decoding: deque[tuple[DeviceEvent[None] | None, int]] = deque()

        async def emit_oldest() -> None:
            event, index = decoding[0]
            if event is not None:
                await event
            decoding.popleft()
            info = FrameInfo(
                source=context.source,
                time=index / self._fps,
                index=index,
                arrived=started + index / self._fps if self._live else device.now(),
                width=self._width,
                height=self._height,
            )
            await context.emit(Frame._from_planes(planes, "bt601", "limited", info))

        async with AsyncExitStack() as stack:
            stack.callback(lambda: context.count("discarded", len(decoding)))
            has_cost = "source" in device.profile.kernels
            decoders = (self._threads or device.profile.cores) if has_cost else 0
            queues = [
                await stack.enter_async_context(device.queue(context.name)) for _ in range(decoders)
            ]
            for index in range(self._count):
                if self._live:
                    due = loop_started + index / self._fps
                    while decoding and anyio.current_time() < due:
                        await emit_oldest()
                    if anyio.current_time() < due:
                        await anyio.sleep_until(due)
                event = None
                if queues:
                    event = await queues[index % decoders].launch(_decode, planes, kernel="source")
                decoding.append((event, index))
                if len(decoding) > 2 * decoders:
                    await emit_oldest()
            while decoding:
                await emit_oldest()


def _decode(planes: object) -> None:
    """Stands for the decoding of one frame. The profile gives the launch its cost."""
