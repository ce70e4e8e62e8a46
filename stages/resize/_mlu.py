"""The resize as a queued operator after Cambricon's MluResize, for use without a pipeline."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, final

import anyio
import numpy as np

from stages._arguments import MAX_SIDE, integer, one_of
from stages._limits import check_size
from stages.items._frame import Frame
from stages.kernels._checks import Plane, chroma_shape, describe
from stages.kernels._taps import Interpolation
from stages.resize._operator import ResizeOperator
from stages.transform._specs import ResizeSpec
from streamkit import ArgumentError, ClosedError, Device, DeviceQueue, InputError, UsageError

Memory = Plane | bytes | bytearray | memoryview


@dataclass(frozen=True, kw_only=True)
class ResizeAttr:
    """The fixed geometry of an `MluResize`. Sizes may be odd, and the target may be larger.

    Attributes:
        src_stride_y: Bytes from one luma row to the next; 0 means no padding.
        src_stride_uv: The same for chroma.
        core: How many of a card's cores share each launch: 1, 4 or 8.
        channel_id: The card's memory channel that launches are pinned to, 0 to 3.
    """

    src_w: int
    src_h: int
    src_stride_y: int = 0
    src_stride_uv: int = 0
    dst_w: int
    dst_h: int
    batch_size: int = 1
    core: int = 4
    channel_id: int = 0

    def __post_init__(self) -> None:
        for name in ("src_w", "src_h", "dst_w", "dst_h"):
            integer("ResizeAttr", name, getattr(self, name), most=MAX_SIDE)
        rows = {"src_stride_y": self.src_w, "src_stride_uv": chroma_shape(1, self.src_w)[1]}
        for name, row in rows.items():
            if integer("ResizeAttr", name, getattr(self, name), least=0):
                integer("ResizeAttr", name, getattr(self, name), least=row)
        integer("ResizeAttr", "batch_size", self.batch_size)
        one_of("ResizeAttr", "core", integer("ResizeAttr", "core", self.core), (1, 4, 8))
        integer("ResizeAttr", "channel_id", self.channel_id, least=0, most=3)


@final
class MluResize:
    """Collects NV12 frames in a bounded FIFO, and resizes them a batch at a time on a queue.

    End it with `destroy`, or use it in `async with`.

    Args:
        device: Where the operator's own queue lives. Planes are copied there and back.
        queue: A queue to use in place of its own; see `set_queue`.
        exclusive: Whether `queue` becomes the operator's, to be closed with it.
        max_pending: The bound of the FIFO, by default four batches.
        interpolation: "bilinear", "bicubic" or "nearest".
        antialias: See `Resize`. The default is the original's two-tap filter.
    """

    def __init__(
        self,
        attr: ResizeAttr,
        *,
        device: Device | None = None,
        queue: DeviceQueue | None = None,
        exclusive: bool = False,
        max_pending: int | None = None,
        interpolation: Interpolation = "bilinear",
        antialias: bool = False,
    ) -> None:
        if not isinstance(attr, ResizeAttr):
            raise ArgumentError(f"MluResize: attr must be a ResizeAttr, not {attr!r}")
        self._attr = attr
        spec = ResizeSpec.checked(
            "MluResize", attr.dst_w, attr.dst_h, interpolation=interpolation, antialias=antialias
        )
        self._op = ResizeOperator(spec, attr.core, attr.channel_id)
        max_pending = 4 * attr.batch_size if max_pending is None else max_pending
        self._max_pending = integer("MluResize", "max_pending", max_pending, attr.batch_size)
        self._fifo: deque[Frame] = deque()
        self._last_error: Exception | None = None
        self._launching = self._destroyed = False
        self._changed: anyio.Event | None = None
        self._use(
            (device or Device()).queue("MluResize") if queue is None else queue,
            exclusive or not queue,
        )

    @property
    def attr(self) -> ResizeAttr:
        return self._attr

    @property
    def queue(self) -> DeviceQueue:
        """The queue in use."""
        return self._queue

    @property
    def pending(self) -> int:
        """The frames in the FIFO."""
        return len(self._fifo)

    @property
    def last_error(self) -> Exception | None:
        """The last error that a method raised. Success does not clear it."""
        return self._last_error

    async def batch_up(self, y: Memory, uv: Memory, *, wait: bool = False) -> None:
        """Add one frame. Its planes are held, not copied: leave them unchanged until it is out.

        A plane is flat bytes with the attribute's stride, or a 2-D array whose rows are as long
        as the picture's or as the stride. If the FIFO is full this raises `UsageError`, or with
        `wait` it waits for another task to take a batch. If cancelled, nothing was added.
        """
        with self._recording():
            attr = self._attr
            frame = Frame(
                _plane("y", y, (attr.src_h, attr.src_w), attr.src_stride_y),
                _plane("uv", uv, chroma_shape(attr.src_h, attr.src_w), attr.src_stride_uv),
            )
            await self._until(lambda: not wait or self.pending < self._max_pending)
            if self.pending >= self._max_pending:
                raise UsageError(f"MluResize: the FIFO is full with {self.pending} frames")
            self._fifo.append(frame)
            self._notify()

    async def sync_one_output(
        self, y: Plane | None = None, uv: Plane | None = None, *, wait: bool = False
    ) -> tuple[Plane, Plane]:
        """Resize the oldest `batch_size` frames, and return their Y and UV when they are done.

        Y is (N, dst_h, dst_w) and UV is (N, ceil(dst_h/2), 2 * ceil(dst_w/2)). They are views of
        `y` and `uv` if those are given: contiguous uint8 arrays of any shape that are large
        enough. With too few frames this raises `UsageError`, or with `wait` it waits for another
        task to add them. After an error or a cancellation the frames are still in the FIFO; after
        a cancellation the queue may still be writing to `y` and `uv`.
        """
        with self._recording():
            size = self._attr.batch_size
            await self._until(lambda: not self._launching and (not wait or self.pending >= size))
            if self.pending < size:
                raise UsageError(
                    f"MluResize: a batch needs {size} frames, and {self.pending} are pending; "
                    "add more, or flush"
                )
            return await self._launch(size, y, uv)

    async def flush(self, y: Plane | None = None, uv: Plane | None = None) -> tuple[Plane, Plane]:
        """Like `sync_one_output`, but the batch may be short, or empty."""
        with self._recording():
            await self._until(lambda: not self._launching)
            return await self._launch(min(self.pending, self._attr.batch_size), y, uv)

    async def set_queue(self, queue: DeviceQueue, *, exclusive: bool = False) -> None:
        """Use `queue` from now on. The one before is closed if it was the operator's."""
        with self._recording():
            await self._until(lambda: not self._launching)
            before, owned, handle = self._queue, self._exclusive, self._handle
            self._use(queue, exclusive)
            await _close(handle, before if owned and before is not queue else None)

    async def destroy(self) -> None:
        """Drop the pending frames, and close the queue if it is the operator's. Safe to repeat."""
        self._destroyed = True
        self._fifo.clear()
        self._notify()
        await _close(self._handle, self._queue if self._exclusive else None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.destroy()

    def _use(self, queue: DeviceQueue, exclusive: bool) -> None:
        if not isinstance(queue, DeviceQueue):
            raise ArgumentError(f"MluResize: queue must be a DeviceQueue, not {queue!r}")
        self._handle = queue.share()
        self._queue, self._exclusive = queue, exclusive

    async def _launch(self, count: int, y: Plane | None, uv: Plane | None) -> tuple[Plane, Plane]:
        height, width = self._attr.dst_h, self._attr.dst_w
        shapes = (count, height, width), (count, *chroma_shape(height, width))
        into = None
        if y is not None or uv is not None:
            into = _output("y", y, shapes[0]), _output("uv", uv, shapes[1])
            if np.may_share_memory(*into):
                raise InputError(f"MluResize: the outputs y and uv overlap for {count} frames")
        if not count:
            return into or (np.empty(shapes[0], np.uint8), np.empty(shapes[1], np.uint8))
        self._launching = True
        try:
            frames = list(itertools.islice(self._fifo, count))
            into = await self._resize(frames, into)
            for _ in range(min(count, self.pending)):  # `destroy` may have emptied the FIFO.
                self._fifo.popleft()
            return into
        finally:
            self._launching = False
            self._notify()

    async def _resize(
        self, frames: list[Frame], into: tuple[Plane, Plane] | None
    ) -> tuple[Plane, Plane]:
        queue = self._handle
        on_host = queue.device.profile.memory is None
        if on_host and into is None:
            check_size("MluResize", len(frames), self._op.spec.frame_bytes)
        direct = into if into and on_host else ()
        batch = await self._op.run(queue, await queue.upload(frames), direct)
        if into is None:
            return await queue.download((batch.y, batch.uv))
        if not direct:
            for target, source in zip(into, (batch.y, batch.uv), strict=True):
                await (await queue.copy(target, source))
        return into

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not self._destroyed:
            if ready():
                return
            self._changed = self._changed or anyio.Event()
            await self._changed.wait()
        raise ClosedError("MluResize: the operator has been destroyed")

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._last_error = error
            raise


async def _close(*queues: DeviceQueue | None) -> None:
    with anyio.CancelScope(shield=True):  # At most one kernel is left to wait for.
        for queue in queues:
            if queue is not None:
                await queue.aclose()


def _plane(name: str, given: Any, shape: tuple[int, int], stride: int) -> Plane:
    (rows, row), stride = shape, stride or shape[1]
    if isinstance(given, bytes | bytearray | memoryview):
        given = np.frombuffer(given, np.uint8)
    size = (rows - 1) * stride + row
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:
        if given.shape in ((rows, row), (rows, stride)):
            return given[:, :row]
        if given.ndim == 1 and given.size >= size and given.flags.c_contiguous:
            return np.ndarray(shape, np.uint8, given, strides=(stride, 1))
    raise InputError(
        f"MluResize: {name} must be uint8, with {rows} rows of {row} at a stride of {stride} "
        f"({size} bytes or more if flat), not {describe(given)}"
    )


def _output(name: str, given: Plane | None, shape: tuple[int, int, int]) -> Plane:
    size = shape[0] * shape[1] * shape[2]
    usable = isinstance(given, np.ndarray) and given.flags.c_contiguous and given.flags.writeable
    if given is None or not usable or given.dtype != np.uint8 or given.size < size:
        raise InputError(
            f"MluResize: the output {name} must be a writable, contiguous uint8 array of at least "
            f"{size} bytes, not {describe(given)}"
        )
    return given.reshape(-1)[:size].reshape(shape)
