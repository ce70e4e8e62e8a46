"""What `StreamSink` needs of the place that it sends to."""

from typing import Protocol

from stages.items._packet import Packet, StreamInfo
from stages.media.write._containers import Container


class OutputError(Exception):
    """The output has failed, and is closed. The message is the cause, and holds no password."""


class StreamOutput(Protocol):
    """Every method but `interrupt` blocks, and one thread calls them.

    Attributes:
        shown: Its name in messages.
        container: What it can carry.
    """

    shown: str
    container: Container

    def prepare(self) -> None:
        """Do what can be done before the first packet. An error here fails the run."""

    def open(self, streams: tuple[StreamInfo, ...], origin: float) -> None:
        """Start a stream, in which the time `origin` is 0. One that is open is ended first."""

    def write(self, packet: Packet, count: int) -> None:
        """Unless this raises, the output counts `count` packets, once their outcome is known."""

    def finish(self) -> None:
        """End for good. This raises no `OutputError`."""

    def interrupt(self) -> None:
        """Make a call that waits for the network fail at once, and all later ones too."""
