"""The back end's own queue under a `DeviceQueue`, and the thread that it may be pinned to."""

import contextvars
import logging
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from streamkit.device._after_fork import reset_in_children
from streamkit.device._executor import THREAD_NAME
from streamkit.device.backends._protocol import Backend, overrides

_log = logging.getLogger("streamkit")


class Stream:
    """Opens the back end's queue at its first use, and closes it with its last handle.

    A call on a pinned stream is handed from the pool's thread to the stream's own, and the pool's
    thread waits for it. So order, budget and timeouts work as on any other queue.

    Attributes:
        native: What the back end's `open_queue` returned, once it has been called.
        needs_closing: Whether each handle must call `release` when it closes.
    """

    def __init__(
        self, backend: Backend, name: str, pinned: bool, setup: Callable[[], object] | None
    ) -> None:
        self._backend = backend
        self._name = name
        self._pinned = pinned
        self._setup = setup
        self._handles = 0
        self._close_native: weakref.finalize[Any, Any] | None = None
        self._stop_thread: weakref.finalize[Any, Any] | None = None
        self.needs_closing = pinned or overrides(backend, "open_queue", "close_queue")
        self.reset_after_fork()
        reset_in_children(self)

    def reset_after_fork(self) -> None:
        for finalizer in (self._close_native, self._stop_thread):
            if finalizer is not None:
                finalizer.detach()
        self.native: Any = None
        self._lock = threading.Lock()
        self._thread: _PinnedThread | None = None
        self._is_open = self._is_set_up = False

    def retain(self) -> None:
        with self._lock:
            self._handles += 1

    def release(self) -> None:
        """Give up one handle. The last one closes the queue and ends its thread, which blocks."""
        with self._lock:
            self._handles -= 1
            if self._handles:
                return
        if self._thread is not None and self._stop_thread is not None:
            self._stop_thread()
            self._thread.join()
        elif self._close_native is not None:
            self._close_native()

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Return `fn(*args)`, called with the queue open, and on its thread if it has one."""
        if not self._pinned:
            return self._call_here(fn, args)
        with self._lock:
            if (thread := self._thread) is None:
                thread = self._thread = _PinnedThread()
                self._stop_thread = weakref.finalize(self, thread.stop)
                self._stop_thread.atexit = False
        return thread.call(self._call_here, fn, args)

    def _call_here(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not self._is_open:
            self.native = self._backend.open_queue(self._name)
            self._is_open = True
            closing = partial(_close_queue, self._backend, self.native, self._name)
            if self._thread is not None:
                self._thread.last_call = closing
            elif self.needs_closing:
                self._close_native = weakref.finalize(self, closing)
                self._close_native.atexit = False
        if not self._is_set_up:
            if self._setup is not None:
                self._setup()
            self._is_set_up = True
        return fn(*args)


def _close_queue(backend: Backend, native: Any, name: str) -> None:
    try:
        backend.close_queue(native)
    except Exception:
        _log.exception("%r: the back end could not close the queue", name)


class _PinnedThread(threading.Thread):
    """Makes the calls that other threads hand to it, one at a time.

    Attributes:
        last_call: What the thread calls as it ends.
    """

    def __init__(self) -> None:
        super().__init__(name=THREAD_NAME, daemon=True)
        self.last_call: Callable[[], None] | None = None
        self._calls: SimpleQueue[list[Any] | None] = SimpleQueue()
        self.start()

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        if threading.current_thread() is self:
            return fn(*args)
        reply: SimpleQueue[list[Any]] = SimpleQueue()
        self._calls.put([reply, contextvars.copy_context(), fn, args])
        outcome = reply.get()
        if outcome.pop():
            return outcome.pop()
        raise outcome.pop()

    def stop(self) -> None:
        """Have the thread end after the calls that it has. The garbage collector may call this."""
        self._calls.put(None)

    def run(self) -> None:
        # Calls and outcomes travel in lists that their receiver empties. So this thread holds no
        # array once the caller has its answer, and an error is in no reference cycle.
        while (request := self._calls.get()) is not None:
            request.pop(0).put(_outcome_of(request))
        if self.last_call is not None:
            self.last_call()


def _outcome_of(request: list[Any]) -> list[Any]:
    """Make the call in `request`. Return its value and True, or its error and False."""
    context, fn, args = request
    request.clear()
    try:
        return [context.run(fn, *args), True]
    except BaseException as error:
        return [error, False]
