"""What `context.source` and `context.count` mean inside a call that runs beside others."""

from contextvars import ContextVar

from streamkit.flow.engine._parcel import Parcel
from streamkit.observe._ledger import Ledger, Outcome


class CallState:
    """The item of one call of a mapped function, as that call's thread or task sees it.

    Only the event loop may write to a ledger, so counts wait here until the call has ended.

    Attributes:
        ledger: The ledger of the stage that made the call.
        source: The source of the item, or of a batch's last row.
        frames: How many of the item's frames have not been counted yet.
        counts: What the call has counted.
    """

    __slots__ = ("counts", "frames", "ledger", "source")

    def __init__(self, ledger: Ledger, parcel: Parcel) -> None:
        self.ledger = ledger
        self.source = parcel.origins[-1].source
        self.frames = parcel.frames
        self.counts: list[tuple[Outcome, int]] = []

    def record_counts(self, parcel: Parcel) -> None:
        """Move the counted frames out of `parcel` and into the ledger."""
        counts, self.counts = self.counts, []
        for outcome, frames in counts:
            self.ledger.outcomes[outcome] += frames
            parcel.frames -= frames


CURRENT_CALL: ContextVar[CallState | None] = ContextVar("streamkit_call", default=None)
