"""All that the runtime knows about items: their size, and whether they are batches.

A batch has a length, takes slices and has `infos`. A tuple of equally long batches is one too.
A batch whose `is_run` is true is only a cheap way to pass on its rows, each of which is an item.
"""

from collections.abc import Mapping
from typing import Any

from streamkit.device._arrays import frozen, map_arrays

SCALARS = frozenset({int, float, bool, type(None)})
_SAMPLE = 32


def byte_size(item: Any, depth: int = 3) -> int:
    """Estimate the memory behind `item`. Long containers are sampled; unknown types are 0."""
    if isinstance(nbytes := getattr(item, "nbytes", None), int):
        return nbytes
    if isinstance(item, bytes | bytearray | str):
        return len(item)
    if depth and isinstance(item, tuple | list | dict) and item:
        members = item.values() if isinstance(item, dict) else item
        sizes = [byte_size(m, depth - 1) for _, m in zip(range(_SAMPLE), members, strict=False)]
        return sum(sizes) * len(item) // len(sizes)
    return 0


def infos_of(item: Any) -> Any:
    """Return the infos of a batch, or None for anything else."""
    if type(item) is tuple:
        if not item or (first := infos_of(item[0])) is None:
            return None
        others = map(infos_of, item[1:])
        return first if all(i is not None and len(i) == len(first) for i in others) else None
    return item.infos if hasattr(item, "infos") and hasattr(item, "__len__") else None


def is_run(item: Any) -> bool:
    return getattr(item, "is_run", False) is True


def frame_count(item: Any) -> int:
    """Return how many frames a source's item counts as."""
    return 1 if (infos := infos_of(item)) is None else max(1, len(infos))


def row_count(item: Any) -> int | None:
    """Return how many rows `item` could be sliced into, or None if it has no rows.

    A tuple has rows if all its members have the same number: row i is row i of each member.
    """
    if type(item) is tuple:
        counts = {row_count(member) for member in item}
        return counts.pop() if len(counts) == 1 else None
    if isinstance(item, tuple) and hasattr(item, "__match_args__"):
        return None  # A named tuple's length is its number of fields, whatever the batch size.
    if isinstance(item, str | bytes | Mapping) or not hasattr(item, "__getitem__"):
        return None
    try:
        return len(item)
    except TypeError:
        return None


def slice_rows(item: Any, start: int, stop: int) -> Any:
    if type(item) is tuple:
        return tuple(slice_rows(member, start, stop) for member in item)
    return item[start:stop]


def read_only(item: Any) -> Any:
    """Return `item` with its arrays as read-only views, and plain containers copied."""
    # For a frame that a decoder has just made, `map_arrays` would rearrange its pixels.
    if hasattr(type(item), "_read_only_twin") and (twin := item._read_only_twin()) is not None:
        return twin
    return map_arrays(item, frozen)
