"""Maps each operation to the implementation that runs it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from stages.kernels._library import INSTRUCTION_SETS, OPERATIONS, Native, natives
from streamkit import ArgumentError

_forced: str | None = None


def available() -> tuple[str, ...]:
    """Return the implementations that can run here, best first: ("avx2", "portable", "numpy")."""
    found = {name for _, name in natives()}
    return (*(name for name in INSTRUCTION_SETS if name in found), "numpy")


def implementations() -> dict[str, str]:
    """Return what runs each operation now, as {"resize": "avx2", ...}."""
    return {operation: _choose(operation) for operation in OPERATIONS}


@contextmanager
def force(name: str) -> Iterator[None]:
    """Use one implementation, in the whole process, for the length of a `with` block.

    The environment variable STREAMKIT_KERNELS does the same for the life of the process.
    """
    global _forced
    before, _forced = _forced, _checked("force: name", name)
    try:
        yield
    finally:
        _forced = before


def native(operation: str) -> Native | None:
    """Return the C kernel to use, or None for numpy."""
    name = _choose(operation)
    return None if name == "numpy" else natives()[operation, name]


def _choose(operation: str) -> str:
    wanted = _forced or os.environ.get("STREAMKIT_KERNELS")
    if wanted == "numpy":
        return wanted
    # An operation that a set would not speed up is left to the next best.
    best = INSTRUCTION_SETS.index(_checked("STREAMKIT_KERNELS", wanted)) if wanted else 0
    names = INSTRUCTION_SETS[best:]
    return next((name for name in names if (operation, name) in natives()), "numpy")


def _checked(what: str, name: str) -> str:
    if name not in available():
        raise ArgumentError(f"{what} must be one of {available()} here, not {name!r}")
    return name
