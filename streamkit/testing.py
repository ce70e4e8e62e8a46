"""Helpers for the tests of programs that use streamkit."""

import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import anyio

from streamkit.device._device import Device

__all__ = ["assert_no_leaks"]

# The event loops keep idle threads of their own for a while.
_POOLS = ("Trio thread", "AnyIO worker", "asyncio_")
# Windows cannot list descriptors, but it always gives out the lowest one that is free.
_WINDOWS_DESCRIPTORS = range(1024)


@asynccontextmanager
async def assert_no_leaks(
    device: Device | None = None, *, timeout: float = 1.0
) -> AsyncIterator[None]:
    """Raise `AssertionError` if the block leaves behind a task, a thread or a file descriptor.

    On Linux this sees native threads too, such as FFmpeg's. It watches the whole process, so
    nothing else may start meanwhile. If the block raises, nothing is checked. On Windows a socket
    is no descriptor, and is not seen.

    Args:
        device: Also require that no more of its memory is held. Drop the results first.
        timeout: Seconds to give threads that are ending. The event loop is held meanwhile.
    """
    before, allocated = _census(), device.stats().memory if device else 0
    yield
    deadline = time.monotonic() + timeout
    while True:
        left = [name for key, name in _census().items() if key not in before]
        if device is not None and (more := device.stats().memory - allocated) > 0:
            left.append(f"{more} bytes of device memory")
        if not left:
            return
        if time.monotonic() >= deadline:
            raise AssertionError(f"left behind: {', '.join(left)}")
        time.sleep(0.001)


def _census() -> dict[object, str]:
    found: dict[object, str] = {}
    for task in anyio.get_running_tasks():
        found["task", task.id, task.name] = f"task {task.name!r}"
    with suppress(OSError):
        for native_id in os.listdir("/proc/self/task"):
            found["thread", int(native_id)] = f"native thread {native_id}"
    for thread in threading.enumerate():
        found["thread", thread.native_id] = f"thread {thread.name!r}"
        if thread.name.startswith(_POOLS):
            del found["thread", thread.native_id]
    for number in _descriptors():
        with suppress(OSError):  # It is not open, as the listing's own is not by now.
            found["descriptor", number, os.fstat(number).st_ino] = _describe(number)
    return found


def _descriptors() -> Iterable[int]:
    if sys.platform == "win32":
        return _WINDOWS_DESCRIPTORS
    try:
        return map(int, os.listdir("/dev/fd"))
    except OSError:
        return ()


def _describe(number: int) -> str:
    target = f" ({os.path.realpath(f'/dev/fd/{number}')})" if sys.platform == "linux" else ""
    return f"descriptor {number}{target}"
