"""The marks with which a `When` or a `ForEach` learns what its stage has finished."""

from streamkit.flow.engine._node import Node
from streamkit.flow.engine._parcel import Mark, SourceState


class Barrier(Mark):
    """A mark that comes out of a stage only after the results of all the items before it.

    As a "probe", it waits behind a batch that is being gathered. As an "end", it is the end of a
    source that never had an item, and so does nothing but send part-filled batches on.
    """

    __slots__ = ()
    # A barrier takes no room on a link, where it would keep the next item out. There are at most
    # two for each item that its sender holds.
    frames = 0


class BarrierSource(SourceState):
    """Identifies one barrier, also in the copies that a `Fork` makes of it.

    Attributes:
        sender: The node that sent the barrier.
        number: The number of the last item before it.
    """

    __slots__ = ("number", "sender")

    def __init__(self, sender: Node, number: int) -> None:
        super().__init__(sender.name)
        self.sender = sender
        self.number = number
