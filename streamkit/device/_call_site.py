"""Finds the line of the program that asked the device for something."""

import sys
from types import FrameType

# A call passes through these packages on its way from the program to the device.
_PASSED = frozenset({"streamkit", "numpy", "contextlib"})
# If one of these comes next, the run made the call by itself.
_SCHEDULERS = frozenset({"asyncio", "trio", "anyio", "outcome", "threading", "uvloop"})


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
