"""The order of launches and copies, as the program stated it.

The checks follow what the program launched and awaited, and never what happened to have finished.
So they fail on every run, whatever the timing.
"""

from collections.abc import Iterable


class Op:
    """A launch or a copy.

    Attributes:
        earlier: The operations that this one is ordered after.
        awaited: The host has waited for this operation, or for one that is ordered after it.
    """

    __slots__ = ("awaited", "earlier", "label")

    def __init__(self, label: str, earlier: Iterable["Op | None"]) -> None:
        self.label = label
        self.awaited: bool = False
        self.earlier: list[Op] = [op for op in earlier if op is not None and not op.awaited]

    def history(self) -> set["Op"]:
        """Return this operation and all that it is ordered after, except the awaited ones."""
        seen, pending = {self}, [self]
        while pending:
            fresh = [op for op in pending.pop().earlier if op not in seen and not op.awaited]
            seen.update(fresh)
            pending += fresh
        return seen

    def mark_awaited(self) -> None:
        for op in self.history():
            op.awaited, op.earlier = True, []
