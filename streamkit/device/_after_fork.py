"""Lets a forked child use the devices that it inherits.

A child has only the thread that forked. The parent's other threads may have held locks or been
running calls, and in the child they will never finish.
"""

import os
import weakref
from typing import Protocol


class Resettable(Protocol):
    def reset_after_fork(self) -> None:
        """Replace every lock, and forget the parent's threads and their work."""


_registered: weakref.WeakSet[Resettable] = weakref.WeakSet()


def reset_in_children(state: Resettable) -> None:
    """Have `state` reset in each child that is forked while it lives."""
    _registered.add(state)


def _reset_all() -> None:
    for state in list(_registered):
        state.reset_after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_reset_all)
