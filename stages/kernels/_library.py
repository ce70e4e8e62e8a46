"""Loads the C kernels, on first use and symbol by symbol."""

import ctypes
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

ABI = 2
PATH = Path(__file__).parent / "c" / "libstreamkit-kernels.so"
OPERATIONS = ("resize", "format", "concat")
INSTRUCTION_SETS = ("avx2", "portable")

Native = Callable[[Sequence[Sequence[int]]], None]
"""A C kernel. It takes its structures as rows of integers, and releases the GIL."""

_log = logging.getLogger("streamkit")
_lock = threading.Lock()
_loaded: dict[tuple[str, str], Native] | None = None


def natives() -> dict[tuple[str, str], Native]:
    """Return the kernels that this processor can run, by operation and instruction set."""
    global _loaded
    with _lock:
        if _loaded is None:
            try:
                _loaded = _probe(ctypes.CDLL(str(PATH)))
            except (OSError, AttributeError) as error:
                _loaded = {}
                _log.warning(
                    "streamkit's native kernels are not available (%s), so numpy does their work, "
                    "more slowly. Install a C compiler and then reinstall streamkit.",
                    error,
                )
        return _loaded


def _probe(library: ctypes.CDLL) -> dict[tuple[str, str], Native]:
    if (abi := library.sk_abi()) != ABI:
        raise OSError(f"{PATH.name} has interface version {abi}, not {ABI}")
    usable = [name for name in INSTRUCTION_SETS if getattr(library, f"sk_runs_{name}", bool)()]
    return {
        (operation, name): _bind(library, symbol)
        for operation in OPERATIONS
        for name in usable
        if hasattr(library, symbol := f"sk_{operation}_{name}")
    }


def _bind(library: ctypes.CDLL, symbol: str) -> Native:
    function = library[symbol]
    function.argtypes = (ctypes.c_void_p, ctypes.c_int64)
    function.restype = ctypes.c_int

    def call(rows: Sequence[Sequence[int]]) -> None:
        table = np.array(rows, np.int64)
        if function(table.ctypes.data, len(rows)):
            raise MemoryError(f"{symbol} could not allocate its scratch rows")

    return call
