"""Loads the C kernels, on first use and symbol by symbol."""

import array
import ctypes
import itertools
import logging
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

ABI = 7
PATH = Path(__file__).parent / "c" / "libstreamkit-kernels.so"
OPERATIONS = ("resize", "format", "concat", "patches", "tone_map", "to_yuv")
INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")

_log = logging.getLogger("streamkit")
_lock = threading.Lock()
_loaded: "dict[tuple[str, str], Native] | None" = None


class Native:
    """A C kernel. It takes its structures as rows of integers, and releases the GIL."""

    def __init__(self, library: ctypes.CDLL, symbol: str) -> None:
        self.library = library
        self._symbol = symbol
        self._function = library[symbol]
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value or 0
        self._function.argtypes = (ctypes.c_void_p, ctypes.c_int64)
        self._function.restype = ctypes.c_int

    def __call__(self, rows: Sequence[Sequence[int]]) -> None:
        self.run(array.array("q", itertools.chain.from_iterable(rows)), len(rows))

    def run(self, table: "array.array[int]", rows: int) -> None:
        if self._function(table.buffer_info()[0], rows):
            raise MemoryError(f"{self._symbol} could not allocate its scratch rows")


class PictureCall(NamedTuple):
    """A kernel's call for each of several pictures, complete but for where those lie.

    Attributes:
        table: An equal share for each picture, which makes `jobs` of the kernel's structures.
        places: Where in a picture's share the address of each of its planes goes.
    """

    kernel: Native
    table: "array.array[int]"
    pictures: int
    jobs: int
    places: Sequence[int]


def repeated(
    fields: "array.array[int]", count: int, columns: Iterable[tuple[int, Sequence[int]]]
) -> "array.array[int]":
    """Return `fields` `count` times over. Each column is a field's place, and its values."""
    table, width = fields * count, len(fields)
    for place, values in columns:
        table[place::width] = array.array("q", values)
    return table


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
                    "more slowly. Install a C compiler and then reinstall streamkit-video.",
                    error,
                )
        return _loaded


def library() -> ctypes.CDLL | None:
    return next((kernel.library for kernel in natives().values()), None)


def _probe(library: ctypes.CDLL) -> dict[tuple[str, str], Native]:
    if (abi := library.sk_abi()) != ABI:
        raise OSError(f"{PATH.name} has interface version {abi}, not {ABI}")
    usable = [name for name in INSTRUCTION_SETS if getattr(library, f"sk_runs_{name}", bool)()]
    return {
        (operation, name): Native(library, symbol)
        for operation in OPERATIONS
        for name in usable
        if hasattr(library, symbol := f"sk_{operation}_{name}")
    }
