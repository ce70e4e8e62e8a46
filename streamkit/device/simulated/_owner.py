"""Who is using the device."""

import itertools
from collections import deque
from contextvars import ContextVar
from typing import Any

from streamkit.device._errors import DeviceCheckError

_numbers = itertools.count(1)


class Owner:
    """A stage of one run, as the device knows it.

    Attributes:
        run: The same object for all the stages of a run.
        finding: The first thing that a check found, in case the stage never looks.
        largest: The most memory that it has asked for at once.
        held: The bytes that it holds of a simulated card's own memory.
        peak: The most that it has held.
        spans: Where its queues' calls are recorded, if the run is traced.
    """

    def __init__(self, name: str, run: object) -> None:
        self.name = name
        self.run = run
        self.number = next(_numbers)
        self.finding: DeviceCheckError | None = None
        self.largest = self.held = self.peak = 0
        self.spans: deque[Any] | None = None

    def waits(self, waiting: bool) -> None:
        """Called with True and then False around each wait for memory."""

    def was_held_up(self, seconds: float) -> None:
        """A call of its own has waited this long to start."""

    def yields(self, spare: int) -> bool:
        """Whether to hold back an allocation that fits, and would leave `spare` bytes."""
        return False


_NOBODY = Owner("code outside any stage", None)
OWNER: ContextVar[Owner] = ContextVar("streamkit_owner", default=_NOBODY)


def by(action: str) -> str:
    owner = OWNER.get()
    return f"{action} by {owner.name if owner is _NOBODY else repr(owner.name)}"


def found(check: str, details: str) -> DeviceCheckError:
    error, owner = DeviceCheckError(check, details), OWNER.get()
    if owner is not _NOBODY and owner.finding is None:
        owner.finding = error
    return error
