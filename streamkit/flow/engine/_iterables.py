"""Emits the items of an iterable, reading a blocking one ahead on the node's queue."""

import math
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator
from typing import Any

import anyio
import anyio.lowlevel

from streamkit.device._event import take_result
from streamkit.device._executor import QueueJob
from streamkit.device._loop import from_any_thread
from streamkit.flow.engine._items import SCALARS, byte_size, frame_count
from streamkit.flow.engine._node import Stopped
from streamkit.flow.engine._source_node import SourceNode
from streamkit.flow.engine._stage_node import WorkNode

_AHEAD_ITEMS = 16
_AHEAD_BYTES = 12_000_000

# Waking the loop for each item of a fast iterable costs more than a small frame's kernels. So while
# items are flowing, the loop is woken when the read-ahead is half full, or after this many seconds.
# After a pause, the next item wakes the loop at once.
_GATHER_SECONDS = 0.005


class IterableEmitter:
    """Implements `context.emit_from` for one node, one iterable at a time."""

    def __init__(self, node: WorkNode) -> None:
        self._node = node
        self._ahead: _ReadAhead | None = None

    async def emit_from(self, items: Iterable[Any] | AsyncIterable[Any]) -> None:
        if isinstance(items, AsyncIterable):
            await self._emit_async(items)
        elif type(items) in (list, tuple, range):
            for item in items:
                await self._node.emit(item)
        else:
            await self._emit_blocking(items)

    async def emit_newest(self, items: Iterable[Any] | AsyncIterable[Any], backlog: int) -> None:
        for link in self._node.outputs:
            link.shrink_for_live_source()
        if isinstance(items, AsyncIterable):
            await _LiveAsyncReader(self._node, items, backlog).run()
        else:
            await self._emit_blocking(items, backlog)

    async def _emit_async(self, items: AsyncIterable[Any]) -> None:
        iterator = aiter(items)
        try:
            with self._node.interruptible():
                async for item in iterator:
                    await self._node.emit(item)
                    del item
        finally:
            if isinstance(iterator, AsyncGenerator):
                await iterator.aclose()

    async def _emit_blocking(self, items: Iterable[Any], backlog: int | None = None) -> None:
        node, queue = self._node, self._node.queue
        wake = from_any_thread(node.wake)
        if self._ahead is None:
            queue.defer(self._close)
        ahead = self._ahead = (
            _ReadAhead(items, wake)
            if backlog is None
            else _LiveReadAhead(items, wake, backlog, node)
        )
        if isinstance(node, SourceNode):
            node.unsent = ahead.take_all
        job: QueueJob | None = None
        flowing = False
        try:
            while True:
                if job is None or (job.done and job.value and not ahead.filled(0.5)):
                    if node.stopping:  # A new read could block, and would have to be abandoned.
                        raise Stopped
                    job = queue._submit(ahead.fill, ())
                    queue._executor.watch(job, wake)
                # Read this before `items`, because the thread may add a last item between the two
                # reads.
                finished = job.done and not job.value
                if ahead.items:
                    flowing = backlog is None
                    await node.emit(ahead.take())
                elif finished:
                    take_result(job)
                    return
                else:
                    ahead.wake_at = 0.5 if flowing else 0.0
                    if not ahead.items and not job.done:
                        until = anyio.current_time() + _GATHER_SECONDS if flowing else math.inf
                        await node.park("starved", deadline=until, load=1.0)
                    ahead.wake_at, flowing = None, False
        finally:
            ahead.halted = True

    def _close(self) -> None:
        if self._ahead is not None and isinstance(self._ahead.iterator, Generator):
            self._ahead.iterator.close()


class _LiveAsyncReader:
    """Reads a live source's async iterable in a task of its own, and emits the newest items."""

    def __init__(self, node: WorkNode, items: AsyncIterable[Any], backlog: int) -> None:
        self._node = node
        self._iterator = aiter(items)
        self._backlog = backlog
        self._items: deque[Any] = deque()
        self._scope = anyio.CancelScope()
        self._has_ended = False
        self._errors: list[BaseException] = []

    async def run(self) -> None:
        node = self._node
        assert isinstance(node, SourceNode)
        node.unsent = self._take_all
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._read)
            try:
                while self._items or not self._has_ended:
                    if self._items:
                        await node.emit(self._items.popleft())
                    else:
                        await node.park("starved", load=1.0)
            except (Stopped, Exception) as error:  # The group would wrap it.
                self._errors.append(error)
            self._scope.cancel()
        if self._errors:
            del self._errors[1:]
            raise self._errors.pop()

    async def _read(self) -> None:
        try:
            try:
                with self._scope:
                    async for item in self._iterator:
                        self._items.append(item)
                        del item
                        if len(self._items) > self._backlog:
                            self._node.count("dropped", frame_count(self._items.popleft()))
                        self._node.wake()
                        # The iterable may never await, and the emitting task needs its turns.
                        await anyio.lowlevel.checkpoint()
            finally:
                if isinstance(self._iterator, AsyncGenerator):
                    await self._iterator.aclose()
        except Exception as error:
            self._errors.append(error)
        self._has_ended = True
        self._node.wake()

    def _take_all(self) -> list[Any]:
        return [self._items.popleft() for _ in range(len(self._items))]


class _ReadAhead:
    """Items that a queue's thread has read and the loop has not taken yet.

    No lock is needed, because each field has one writer. The exception is `wake_at`, where a lost
    write costs only a needless wake-up or one `_GATHER_SECONDS`.

    Attributes:
        halted: The loop wants no more items.
        wake_at: How full, from 0 to 1, the read-ahead must be to wake the loop. None means that the
            loop is not waiting.
    """

    def __init__(self, iterable: Iterable[Any], wake: Callable[[], None]) -> None:
        self.iterator: Iterator[Any] | None = None
        self.items: deque[tuple[Any, int]] = deque()
        self.halted = False
        self.wake_at: float | None = None
        self._iterable = iterable
        self._wake = wake
        self._bytes_in = self._bytes_out = 0

    def filled(self, share: float) -> bool:
        return (
            len(self.items) >= _AHEAD_ITEMS * share
            or self._bytes_in - self._bytes_out >= _AHEAD_BYTES * share
        )

    def fill(self) -> bool:
        """Read until full. Return whether there may be more."""
        if self.iterator is None:
            self.iterator = iter(self._iterable)
        for item in self.iterator:
            nbytes = 0 if type(item) in SCALARS else byte_size(item)
            self._bytes_in += nbytes
            self.items.append((item, nbytes))
            del item
            if self.halted or self.filled(1.0):
                return True
            if (share := self.wake_at) is not None and self.filled(share):
                self.wake_at = None
                self._wake()
        return False

    def take(self) -> Any:
        item, nbytes = self.items.popleft()
        self._bytes_out += nbytes
        return item

    def take_all(self) -> list[Any]:
        return [self.take() for _ in range(len(self.items))]


class _LiveReadAhead(_ReadAhead):
    """A read-ahead that never stops reading, and drops its oldest items when it is full.

    Every item wakes the loop, to keep the latency low.
    """

    def __init__(
        self, iterable: Iterable[Any], wake: Callable[[], None], backlog: int, node: WorkNode
    ) -> None:
        super().__init__(iterable, wake)
        self._backlog = backlog
        self._node = node
        self._lock = threading.Lock()

    def fill(self) -> bool:
        self.iterator = iter(self._iterable)
        for item in self.iterator:
            with self._lock:
                self.items.append((item, 0))
                if len(self.items) > self._backlog:
                    # Dropping after appending means that the loop never finds the deque empty.
                    self._node.count("dropped", frame_count(self.items.popleft()[0]))
            del item
            if self.halted:
                break
            if self.wake_at is not None:
                self._wake()
        return False

    def take(self) -> Any:
        with self._lock:
            return self.items.popleft()[0]
