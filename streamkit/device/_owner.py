"""Tells the device which stage is using it."""

import itertools
import sys
from collections import deque
from contextvars import ContextVar
from types import FrameType
from typing import Any

from streamkit.device._errors import DeviceCheckError
from streamkit.device._op import Op

_numbers = itertools.count(1)
# A call passes through these packages on its way from the program to the device.
_PASSED = frozenset({"streamkit", "numpy", "contextlib"})
# If one of these comes next, the run made the call by itself.
_SCHEDULERS = frozenset({"asyncio", "trio", "anyio", "outcome", "threading", "uvloop"})


class Owner:
    """A stage of one run, as the device knows it.

    Attributes:
        run: The same object for all the stages of a run.
        check_error: The first check that the stage failed. The run raises it even if the stage
            caught it, or never awaited the launch.
        largest: The size of the stage's largest allocation.
        held: The bytes that the stage holds of a device's own memory.
        peak: The most bytes that the stage has held at once.
        background_threads: Those of the background calls that the stage is waiting for.
        spans: Where the calls on the stage's queues are recorded, if the run is traced.
        downloads: The stage's copies to host arrays, of which some may not have been awaited.
        uses_device_memory: The stage has used a device's own memory, so its results are checked.
    """

    def __init__(self, name: str, run: object) -> None:
        self.name = name
        self.run = run
        self.number = next(_numbers)
        self.check_error: DeviceCheckError | None = None
        self.largest = self.held = self.peak = 0
        self.background_threads = 0
        self.spans: deque[Any] | None = None
        self.downloads: list[Op] = []
        self.uses_device_memory = False

    def note_download(self, op: Op) -> None:
        """Remember a copy to a host array, so that the stage cannot pass that on too early."""
        if self.run is not None:
            self.downloads = [*(each for each in self.downloads if each.host_arrays), op]
            self.uses_device_memory = True

    def set_waiting(self, waiting: bool) -> None:
        """Called with True and then False around each wait for memory."""

    def add_background_threads(self, threads: int) -> None:
        """Called around each wait for a background call, the second time with a negative number."""
        self.background_threads += threads

    def record_start_delay(self, seconds: float) -> None:
        """Called with the seconds that one of the stage's calls waited for the thread budget."""

    def will_retire_threads(self, device: object) -> bool:
        """Whether the stage's run ends the idle threads of `device` later, when it is left."""
        return False

    def should_hold_back(self, spare: int) -> bool:
        """Whether to hold back an allocation that fits, and would leave `spare` bytes."""
        return False


_NO_STAGE = Owner("code outside any stage", None)
OWNER: ContextVar[Owner] = ContextVar("streamkit_owner", default=_NO_STAGE)


def attributed(action: str, fn: object = None) -> str:
    """Return `action` with the current stage's name and the program's line added, for a message.

    Args:
        fn: The function whose first line is given if the run is acting by itself.
    """
    owner = OWNER.get()
    return f"{action} by {owner.name if owner is _NO_STAGE else repr(owner.name)}{call_site(fn)}"


def check_failed(check: str, details: str) -> DeviceCheckError:
    """Return the error for a failed check, and record it on the current stage."""
    error, owner = DeviceCheckError(check, details), OWNER.get()
    if owner is not _NO_STAGE and owner.check_error is None:
        owner.check_error = error
    return error


def _calling_frame() -> FrameType | None:
    """Return the program's innermost frame, or None if the run is acting by itself."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _PASSED:
            return None if package in _SCHEDULERS else frame
        frame = frame.f_back
    return None


def call_site(fn: object = None) -> str:
    """Return " at file:line" for a message, or "" if there is no such line.

    Args:
        fn: The function whose first line is given if the run is acting by itself.
    """
    if (frame := _calling_frame()) is not None:
        return f" at {frame.f_code.co_filename}:{frame.f_lineno}"
    code = getattr(fn, "__code__", None)
    return "" if code is None else f" at {code.co_filename}:{code.co_firstlineno}"
