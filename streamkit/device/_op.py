"""The order of launches and copies, as the program stated it.

The checks follow what the program launched and awaited, and never what happened to have finished.
So they fail on every run, whatever the timing.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any


class Op:
    """A launch or a copy.

    Attributes:
        earlier: The operations that this one is ordered after.
        awaited: The host has waited for this operation, or for one that is ordered after it.
        host_arrays: A `PendingArray` for each host array that the checks watch until then.
        follows_host_call: The operation is, or is ordered after, a call that works on the host's
            memory. Such a call may change any host array.
    """

    __slots__ = ("__weakref__", "awaited", "earlier", "follows_host_call", "host_arrays", "label")

    def __init__(self, label: str, earlier: Iterable["Op | None"]) -> None:
        self.label = label
        self.awaited: bool = False
        self.earlier: list[Op] = [op for op in earlier if op is not None and not op.awaited]
        self.host_arrays: Sequence[Any] = ()
        self.follows_host_call: bool = any(op.follows_host_call for op in self.earlier)

    def history(self) -> set["Op"]:
        """Return this operation and all that it is ordered after, except the awaited ones."""
        seen, pending = {self}, [self]
        while pending:
            fresh = [op for op in pending.pop().earlier if op not in seen and not op.awaited]
            seen.update(fresh)
            pending += fresh
        return seen

    def mark_awaited(self) -> None:
        """Note that the host has waited. Fail if it changed the source of a copy before that."""
        history = self.history()
        for op in history:
            op.awaited, op.earlier = True, []
        release_host_arrays(history)


def release_host_arrays(ops: Iterable[Op]) -> None:
    """Give the host its arrays back, since it knows that `ops` have ended."""
    released: list[Any] = []
    for op in ops:
        released += op.host_arrays
        op.host_arrays = ()
    with ExitStack() as checks:  # Each download is handed over, even if another array fails.
        for use in reversed(released):
            checks.callback(use.check_unchanged)
