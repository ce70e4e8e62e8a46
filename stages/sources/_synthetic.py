"""A source of frames that have a size and a time, but no picture."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Never, final

import anyio
import numpy as np

from stages._arguments import MAX_SIDE, integer, is_number, positive
from stages.items._frame import Frame
from stages.items._frame_run import FrameRun
from stages.items._info import FrameInfo, Infos
from stages.kernels._checks import chroma_shape
from stages.transform._renderer import Renderer
from stages.transform._specs import RenderSpec, ResizeOffer
from streamkit import (
    ArgumentError,
    DeviceEvent,
    DeviceQueue,
    InputError,
    Producer,
    StageContext,
)

_MAX_THREADS = 65536
# Each decoder has this many frames in hand. Those of a stored video read further ahead, so that
# none stands idle while another does the resizing for a batch.
_AHEAD, _LIVE_AHEAD = 8, 2


@final
class Synthetic(Producer[Frame]):
    """Stands in for a video or a camera in `streamkit.planning.plan`. Its frames are mid-gray.

    If the device's profile has a cost named "source", each frame first takes that on one core. On
    the host it then also does the work of a `Resize` that comes next, as a decoder does.

    Live ones all tick together, so batch sizes that divide their number look best. `threads` may be
    up to 65,536.

    Args:
        seconds: The video's length.
        live: Make each frame at its own time, as a camera does. Its `arrived` is that time, even
            if the pipeline takes it later. Otherwise frames come as fast as they are taken.
        backlog: The frames that a live source keeps for a slow pipeline. It drops older ones.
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
        backlog: int = 4,
        threads: int | None = None,
    ) -> None:
        self._width = integer("Synthetic", "width", width, most=MAX_SIDE)
        self._height = integer("Synthetic", "height", height, most=MAX_SIDE)
        for name, value in {"seconds": seconds, "fps": fps}.items():
            positive("Synthetic", name, value)
        if not is_number(seconds * fps):
            raise ArgumentError(f"Synthetic: {seconds} seconds at {fps} fps are too many frames")
        self._count, self._fps, self._live = round(seconds * fps), fps, live
        self._backlog = integer("Synthetic", "backlog", backlog)
        self._threads = (
            None if threads is None else integer("Synthetic", "threads", threads, most=_MAX_THREADS)
        )

    async def work(self, context: StageContext[Never, Frame]) -> None:
        device = context.device
        has_cost = "source" in device.profile.kernels
        decoders = (self._threads or device.profile.cores) if has_cost else 0
        async with AsyncExitStack() as stack:
            queues = [
                await stack.enter_async_context(device.queue(context.name)) for _ in range(decoders)
            ]
            frames = self._frames(context, queues)
            await context.emit_from(frames, backlog=self._backlog if self._live else None)

    async def _frames(
        self, context: StageContext[Never, Frame], queues: list[DeviceQueue]
    ) -> AsyncIterator[Any]:
        device, size = context.device, (self._height, self._width)
        shapes = size, chroma_shape(*size)
        planes = [np.broadcast_to(np.full(s[1], 128, np.uint8), s) for s in shapes]
        info = FrameInfo(source=context.source, width=self._width, height=self._height)
        frame = Frame._from_planes(planes, "bt601", "limited", info)
        offer = context.take_offer(ResizeOffer) if queues else None
        resized = _resized(frame, offer)
        ahead = (_LIVE_AHEAD if self._live else _AHEAD) * len(queues)
        # Cameras are decoded outside the thread budget, and stored videos on its idle cores.
        how: dict[str, Any] = {"threads": 0} if self._live else {"background": True}
        started, loop_started = device.now(), anyio.current_time()
        decoding: deque[tuple[DeviceEvent[None] | None, int]] = deque()

        async def decode(queue: DeviceQueue, index: int) -> DeviceEvent[None]:
            event = await queue.launch(_nothing, planes, kernel="source", **how)
            if offer is None or resized is None:
                return event
            # A `Resize` has its fixed cost once for a batch, so a batch's last frame pays for all.
            count = index % offer.batch_size + 1
            if count < offer.batch_size and index + 1 < self._count:
                return event
            arrays = [*planes, *resized.stack.planes] * count
            queue = queues[index // offer.batch_size % len(queues)]  # The decoders take turns.
            return await queue.launch(_nothing, arrays, kernel="Resize", after=[event], **how)

        async def take_oldest() -> Frame | FrameRun:
            event, index = decoding[0]
            if event is not None:
                await event
            decoding.popleft()
            time = index / self._fps
            arrived = started + time if self._live else device.now()
            if resized is None:
                stamped = replace(info, time=time, index=index, arrived=arrived)
                return Frame._from_planes(planes, "bt601", "limited", stamped)
            infos = Infos.alike(resized.infos.like, [index], [time], arrived)
            return FrameRun(resized.stack, "bt601", "limited", infos)

        try:
            for index in range(self._count):
                if self._live:
                    due = loop_started + index / self._fps
                    while decoding and anyio.current_time() < due:
                        yield await take_oldest()
                    if anyio.current_time() < due:
                        await anyio.sleep_until(due)
                event = await decode(queues[index % len(queues)], index) if queues else None
                decoding.append((event, index))
                if len(decoding) > ahead:
                    yield await take_oldest()
            while decoding:
                yield await take_oldest()
        finally:
            context.count("discarded", len(decoding))


def _resized(frame: Frame, offer: ResizeOffer | None) -> FrameRun | None:
    """Return what a decoder would emit for `frame`, or None to leave the work to the `Resize`."""
    if offer is None:
        return None
    try:
        return Renderer(RenderSpec(offer.spec, None)).resize(FrameRun.of(frame))
    except (InputError, MemoryError):
        return None


def _nothing(*arrays: object) -> None:
    """Stands for the work on one frame. The profile gives the launch its cost."""
