"""Shares a device's thread budget among the sources that are decoding on it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from streamkit import Device

# FFmpeg advises against more.
_MOST_FRAME_THREADS = 16

_sources: weakref.WeakKeyDictionary[Device, list[None]] = weakref.WeakKeyDictionary()


@contextmanager
def decoding_on(device: Device) -> Iterator[None]:
    sources = _sources.setdefault(device, [])
    sources.append(None)
    try:
        yield
    finally:
        sources.pop()


def share_of(device: Device) -> int:
    """Return the cores that each source may keep busy now."""
    return max(1, device.threads // max(1, len(_sources.get(device, ()))))


def is_crowded(device: Device) -> bool:
    return len(_sources.get(device, ())) > device.threads


def frame_threads(cores: int) -> int:
    """Frame threads often wait for each other, so it takes one more to keep the cores busy."""
    return min(cores + 1, _MOST_FRAME_THREADS) if cores > 1 else 1
