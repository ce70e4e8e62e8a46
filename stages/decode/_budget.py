"""Counts the sources that are decoding on each device, since they share its thread budget."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from streamkit import Device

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
