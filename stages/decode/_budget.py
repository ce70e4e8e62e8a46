"""How the sources on one device share its thread budget."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

from stages.decode._background import background
from streamkit import Device, DeviceQueue

T = TypeVar("T")

# An opening that takes longer than this many seconds is waiting for something, as on a pipe.
_LONGEST_OPENING = 0.05
_permits = RunVar[anyio.Semaphore]("streamkit openings")

# These are lists because appending and popping are safe from the loops of several threads.
_sources: weakref.WeakKeyDictionary[Device, list[None]] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # A child runs none of its parent's sources.
    os.register_at_fork(after_in_child=_sources.clear)


@contextmanager
def decoding_on(device: Device) -> Iterator[None]:
    sources = _sources.setdefault(device, [])
    sources.append(None)
    try:
        yield
    finally:
        sources.pop()


def sources_on(device: Device) -> int:
    return len(_sources.get(device, ()))


async def open_with_few_others(queue: DeviceQueue, open: Callable[[], T]) -> T:
    """Open a local source. Only a few on each event loop do so at once, since each takes a thread.

    The thread budget cannot do this, since an opening that hangs would keep its share for ever.
    """
    if (permits := _permits.get(None)) is None:
        _permits.set(permits := anyio.Semaphore(queue.device.threads, fast_acquire=True))
    await permits.acquire()
    with ExitStack() as permit:
        permit.callback(permits.release)

        async def give_permit_back() -> None:
            await anyio.sleep(_LONGEST_OPENING)
            permit.close()

        async with background() as start:
            start(give_permit_back)
            return await queue.run(open)
