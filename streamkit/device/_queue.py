"""Device queues."""

import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Self,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    Unpack,
    cast,
    final,
)

import numpy as np
from numpy.typing import NDArray

from streamkit._arguments import whole
from streamkit._errors import ArgumentError, ClosedError
from streamkit.device._arrays import arrays_in, can_upload, map_arrays
from streamkit.device._device_array import on_device
from streamkit.device._errors import DeviceCheckError
from streamkit.device._event import (
    DeviceEvent,
    FailureWatch,
    mark_awaited,
    retire_threads,
    take_result,
    wait_done,
    wait_in_line,
)
from streamkit.device._executor import JobSequence, QueueJob
from streamkit.device._host_arrays import hand_over
from streamkit.device._launching import LaunchSettings
from streamkit.device._op import Op
from streamkit.device._owner import OWNER
from streamkit.device._profile import Cost
from streamkit.device._stream import Stream
from streamkit.device._work import Work

if TYPE_CHECKING:
    from streamkit.device._device import Device

T = TypeVar("T")
Args = TypeVarTuple("Args")

_log = logging.getLogger("streamkit")

# The seconds that each deferred call gets, from its own start, when a stopped run closes a queue.
_DEFERRED_SECONDS = 0.75


class LaunchOptions(TypedDict, total=False):
    writes: object
    kernel: str
    cores: int
    channel: int | None
    reformats: bool
    threads: int
    background: bool
    native: bool


_OPTIONS = LaunchOptions.__optional_keys__


@final
class DeviceQueue:
    """Runs blocking calls in order, off the event loop. `Device.queue` makes one.

    A queue borrows its device's threads, so successive calls may run on different threads, though
    never at once, or all on one if it is pinned. The calls see the context variables of whoever
    launched them.
    """

    def __init__(
        self,
        device: "Device",
        sequence: JobSequence,
        name: str,
        depth: int,
        stream: Stream | None,
        *,
        kernels: bool,
        pinned: bool,
    ) -> None:
        self._device = device
        self._executor = device._executor
        self._driver = device._driver if kernels else None
        self._stream = stream
        self._pinned_to = stream if pinned else None
        self._last_op: Op | None = None
        self._sequence = sequence
        self._name = name
        self._depth = depth
        self._unfinished: dict[QueueJob, None] = {}
        self._abandoned_jobs: list[QueueJob] = []
        self._abandoned_count = 0
        self._cleanup = ExitStack()
        self._has_cleanup = False
        self._closed = False
        # No call counts as stuck before this time, which is on the clock of `time.monotonic`.
        self._alive_until = 0.0
        if stream is not None and stream.needs_closing:
            stream.retain()
            self._cleanup.callback(self._run_deferred, stream.release, None)
            self._has_cleanup = True

    def __repr__(self) -> str:
        return f"<DeviceQueue {self._name!r}{' closed' * self._closed}>"

    @property
    def closed(self) -> bool:
        """Whether `aclose` has been called."""
        return self._closed

    @property
    def device(self) -> "Device":
        """The device that the queue belongs to."""
        return self._device

    @property
    def native(self) -> Any:
        """The back end's own queue, for use inside a launch with `native=True`, or None."""
        return None if self._stream is None else self._stream.native

    async def launch(
        self,
        fn: Callable[[*Args], T],
        *args: *Args,
        after: Iterable[DeviceEvent[Any]] = (),
        **how: Unpack[LaunchOptions],
    ) -> DeviceEvent[T]:
        """Queue `fn(*args)` and return its event, waiting first while the queue is full.

        The call, and all that follows it on this queue, starts only once the events in `after`
        are done. Device arrays among `args`, also inside batches, reach `fn` as numpy arrays.
        If cancelled, nothing was queued.

        Args:
            fn: The function for numpy arrays.
            *args: Its arguments.
            after: Events of any queue, also on another device.

        Keyword Args:
            writes (object): The arguments that `fn` writes. On a device with its own memory, the
                others are read-only.
            kernel (str): The kernel's name. A back end's kernel of this name runs in place of `fn`.
                The profile's costs go by this name too, or else by the stage's.
            native (bool): `fn` takes the back end's own arrays, and so needs no copies on the host.
                The launch is done when `fn` has returned and the back end's queue is idle.
            cores (int): How many of the device's cores share the work.
            channel (int | None): The memory channel that the kernel is pinned to.
            reformats (bool): Whether the kernel can read tensors with any number of channels.
            threads (int): How many of the host's cores the call keeps busy. It waits for that much
                of the thread budget. By default a kernel takes one, and any other call none.
            background (bool): Start the call only while the budget has a thread idle, and make no
                other call wait for it. This is for reading ahead, some milliseconds at a time.
                Kernels on a card ignore this and `threads`.
        """
        if not how.keys() <= _OPTIONS:
            raise TypeError(f"launch got an unexpected keyword argument {min({*how} - _OPTIONS)!r}")
        threads, background = None, how.pop("background", False)
        if "threads" in how:
            threads = min(whole("launch", "threads", how.pop("threads"), 0), self._device.threads)
        if (cores := how.get("cores", 1)) != 1:
            whole("launch", "cores", cores)
        events = await self._make_room(after)
        if self._driver is None or self._stream is None:
            return self._enqueue(fn, args, events, None, threads, background)
        settings, earlier = LaunchSettings(**cast(Any, how)), self._earlier(events)
        work = self._driver.launch(self._stream, fn, args, settings, self._name, earlier)
        if not self._device._acts_as_host:
            threads, background = None, False
        return self._enqueue(work.call, (), events, work, threads, background)

    async def run(self, fn: Callable[[*Args], T], *args: *Args, **how: Unpack[LaunchOptions]) -> T:
        """Launch `fn(*args)` and return its result.

        If cancelled, a call that has not started is withdrawn, and one that has runs on.
        """
        return cast(T, await self._result(await self.launch(fn, *args, **how)))

    async def copy(
        self, target: NDArray[Any], source: NDArray[Any], *, after: Iterable[DeviceEvent[Any]] = ()
    ) -> DeviceEvent[None]:
        """Queue a copy to, from or within the device, as `launch` queues a call.

        Await the event that this returns before you read `target` or change `source`.
        """
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise ArgumentError(
                f"copy: the source is {source.dtype} {source.shape}, "
                f"but the target is {target.dtype} {target.shape}"
            )
        return await self._copy([(target, source)], after, False)

    async def upload(self, item: T) -> T:
        """Return `item` with its arrays in device memory. On the host, it is `item` itself."""
        if self._device.uses_host_memory:
            return item
        sources = [a for a in arrays_in(item) if not on_device(a) and can_upload(a)]
        if not sources:
            return item
        targets = await self._device.empty(*((array.shape, array.dtype) for array in sources))
        try:
            return await self._move(item, targets, sources)
        except Exception:
            targets[0].allocation.release()  # type: ignore[attr-defined]
            raise

    async def download(self, item: T) -> T:
        """Return `item` with its arrays on the host, or `item` itself if they are there already."""
        if not (sources := [array for array in arrays_in(item) if on_device(array)]):
            return item
        return await self._move(item, [np.empty(a.shape, a.dtype) for a in sources], sources)

    async def synchronize(self) -> None:
        """Wait for all that has been launched so far. Errors stay with their events."""
        last = self._last_op
        for job in list(self._unfinished):
            await wait_done(self._executor, job)
        mark_awaited(last)

    def defer(self, fn: Callable[[], object]) -> None:
        """Have the blocking `fn()` run when the queue closes, after the call that is running.

        `fn` runs even if the caller is cancelled, and after a stuck call once that returns. So this
        is the way to close what queued work uses. Deferred calls run last in, first out.
        """
        self._check_open()
        self._cleanup.callback(self._run_deferred, fn, self._pinned_to)
        self._has_cleanup = True

    def share(self) -> "DeviceQueue":
        """Return another handle to this queue, with the same order and a lifetime of its own.

        Closing a handle ends only the work that was launched through it.
        """
        self._check_open()
        kernels, pinned = self._driver is not None, self._pinned_to is not None
        shared = (self._device, self._sequence, self._name, self._depth, self._stream)
        return DeviceQueue(*shared, kernels=kernels, pinned=pinned)

    async def aclose(self) -> None:
        """Withdraw waiting work, wait for the running call, run deferred calls, end idle threads.

        If cancelled, the running call is left to its daemon thread, which then runs the deferred
        calls and ends. Closing twice is harmless.
        """
        await self._close(partial(wait_done, self._executor))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _close(self, wait_for: Callable[[QueueJob], Awaitable[None]]) -> None:
        """Close the queue. A call that is still running when `wait_for` ends is abandoned."""
        if self._closed:
            return
        self._closed = True
        for job in reversed(list(self._unfinished)):
            self._executor.withdraw(job)
        failed_check = None
        try:
            try:
                for job in list(self._unfinished):
                    await wait_for(job)
                if not self._unfinished:
                    mark_awaited(self._last_op)
            except DeviceCheckError as error:
                failed_check = error
            finally:
                self._abandon_running()
                cleanup = self._start_cleanup()
            if cleanup is not None:
                try:
                    await wait_for(cleanup)
                finally:
                    self._abandon_running()
                take_result(cleanup)
        finally:
            # The later stages of a run would only have to start new threads.
            if not OWNER.get().will_retire_threads(self._device):
                await retire_threads(self._executor)
        if failed_check is not None:
            raise failed_check

    def _keep_alive(self, seconds: float) -> None:
        self._alive_until = time.monotonic() + seconds

    def _run_deferred(self, fn: Callable[[], object], pinned_to: Stream | None) -> None:
        self._keep_alive(_DEFERRED_SECONDS)
        if pinned_to is None:
            fn()
        else:
            pinned_to.call(fn)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"the queue {self._name!r} is closed")

    async def _make_room(self, after: Iterable[DeviceEvent[Any]]) -> list[DeviceEvent[Any]]:
        while len(self._unfinished) >= self._depth:
            for oldest in list(self._unfinished)[:1]:
                await wait_done(self._executor, oldest)
        self._check_open()
        return list(after)

    def _earlier(self, events: Sequence[DeviceEvent[Any]]) -> list[Op | None]:
        """Return the operations that a new one is ordered after, for the checks."""
        earlier = [self._sequence.last_op, *(event._job.op for event in events)]
        jobs = *self._unfinished.copy(), *(event._job for event in events)
        if any(job.op is None and not job.done for job in jobs):
            # A call that is no kernel has no operation of its own, so this one stands for it.
            earlier.append(host_call := Op("a call on the host", ()))
            host_call.follows_host_call = True
        return earlier

    def _enqueue(
        self,
        fn: Callable[..., object],
        args: tuple[object, ...],
        events: Sequence[DeviceEvent[Any]],
        work: Work | None = None,
        threads: int | None = None,
        background: bool = False,
    ) -> DeviceEvent[Any]:
        earlier = [e._job for e in events if e._executor.watch(e._job, self._executor.recheck)]
        watch = None
        if work is not None:
            watch = FailureWatch(work.op.label)
            fn = partial(watch.call, fn)
        elif events or self._sequence.last_op is not None:
            hand_over([self._sequence.last_op, *(event._job.op for event in events)])
        job = self._submit(fn, args, earlier, work, threads, background)
        return DeviceEvent(self._executor, job, watch)

    def _submit(
        self,
        fn: Callable[..., object],
        args: tuple[object, ...],
        after: Sequence[QueueJob] = (),
        work: Work | None = None,
        threads: int | None = None,
        background: bool = False,
    ) -> QueueJob:
        self._check_open()
        if (owner := OWNER.get()).spans is not None:
            label = getattr(fn, "__name__", "call").strip("_")
            if work is not None:
                label = "copy" if work.is_copy else work.name
            title = (owner.name, self._sequence.number, label)
            fn = _traced(fn, owner.spans, title, self._executor.clock)
        if self._pinned_to is not None:
            fn, args = self._pinned_to.call, (fn, *args)
        job = QueueJob(self._sequence, self._unfinished, fn, args, after)
        job.background = background
        if threads is not None:
            job.threads = threads
        if work is not None:
            job.needs, job.seconds = work.needs, work.seconds
            job.op = self._last_op = self._sequence.last_op = work.op
        elif kernels := self._device.profile.kernels:
            job.seconds = kernels.get(self._name, Cost()).seconds
        self._executor.submit(job)
        return job

    async def _run_on_host(self, fn: Callable[..., object], *args: object) -> Any:
        """Run a call that is no kernel, even on a queue of kernels."""
        return await self._result(self._enqueue(fn, args, await self._make_room(())))

    async def _result(self, event: DeviceEvent[Any]) -> Any:
        """Wait for a job's result. If cancelled, the job is withdrawn unless it has started."""
        job = event._job
        if event._watch is not None:
            event._watch.is_awaited = True
        try:
            await wait_in_line(self._executor, job)
        except BaseException:
            self._executor.withdraw(job)
            raise
        mark_awaited(job.op)
        return take_result(job)

    async def _copy(
        self,
        pairs: Sequence[tuple[Any, Any]],
        after: Iterable[DeviceEvent[Any]],
        is_awaited_at_once: bool,
    ) -> DeviceEvent[None]:
        events = await self._make_room(after)
        if (driver := self._device._driver) is None or self._stream is None:
            return self._enqueue(np.copyto, pairs[0], events)
        channel, earlier = self._sequence.channel, self._earlier(events)
        work = driver.copy(self._stream, pairs, self._name, channel, earlier, is_awaited_at_once)
        return self._enqueue(work.call, (), events, work)

    async def _move(self, item: T, targets: list[Any], sources: list[Any]) -> T:
        await self._result(await self._copy(list(zip(targets, sources, strict=True)), (), True))
        moved = dict(zip(map(id, sources), targets, strict=True))
        return cast(T, map_arrays(item, lambda array: moved.get(id(array), array)))

    def _abandon(self, job: QueueJob) -> bool:
        if not self._executor.abandon(job):
            return False
        self._abandoned_jobs = [*(stuck for stuck in self._abandoned_jobs if not stuck.done), job]
        self._abandoned_count += 1
        _log.warning("%r: a blocking call has not returned; left to a daemon thread", self._name)
        return True

    def _abandon_running(self) -> None:
        for job in reversed(list(self._unfinished)):
            self._abandon(job)

    def _start_cleanup(self) -> QueueJob | None:
        """Start the deferred calls and return their job.

        If an abandoned call is still running, return None; its thread will run them afterwards.
        """
        if not self._has_cleanup:
            return None
        stuck, once = self._abandoned_jobs, threading.Lock()

        def clean_up_late() -> None:
            if all(job.done for job in stuck) and once.acquire(blocking=False):
                try:
                    self._cleanup.close()
                except Exception:
                    _log.exception("%r: the clean-up after an abandoned call failed", self._name)

        watched = [self._executor.watch(job, clean_up_late) for job in stuck]
        if any(watched):
            return None
        self._keep_alive(_DEFERRED_SECONDS)
        # The clean-up gets a sequence of its own, so that it waits neither for the thread budget
        # nor for the work of other handles to a shared queue.
        job = QueueJob(JobSequence(budgeted=False), self._unfinished, self._cleanup.close, (), ())
        self._executor.submit(job)
        return job


def _traced(
    fn: Callable[..., object],
    spans: deque[Any],
    title: tuple[str, int, str],
    clock: Callable[[], float],
) -> Callable[..., object]:
    def call(*args: object) -> object:
        started = clock()
        try:
            return fn(*args)
        finally:
            spans.append((*title, started, clock()))

    return call
