"""Sliding windows over one to three axes, and broadcasting.

Where a size is a sequence, every other argument is one number for all axes or one for each, and
the result has one entry for each axis.
"""

from collections.abc import Sequence
from typing import Any, Literal, overload

from streamkit._arguments import whole
from streamkit._errors import ArgumentError

Each = int | Sequence[int]
Pair = tuple[int, int]
Mode = Literal["valid", "same"]


@overload
def output_size(
    size: int,
    kernel: int,
    stride: int = 1,
    dilation: int = 1,
    *,
    padding: Mode | Pair = "valid",
    ceil: bool = False,
) -> int: ...
@overload
def output_size(
    size: Sequence[int],
    kernel: Each,
    stride: Each = 1,
    dilation: Each = 1,
    *,
    padding: Mode | Sequence[Pair] = "valid",
    ceil: bool = False,
) -> tuple[int, ...]: ...
def output_size(
    size: Each,
    kernel: Each,
    stride: Each = 1,
    dilation: Each = 1,
    *,
    padding: Any = "valid",
    ceil: bool = False,
) -> Any:
    """Return how many windows there are.

    Args:
        padding: "valid" for none, "same" for that of `same_padding`, or (before, after).
        ceil: Also count a last window that does not fit. It may lie wholly outside the input.
    """
    axes, single = _axes("output_size", size, kernel, stride, dilation), _is_single(size)
    pairs: Any = [padding] if single else padding
    if isinstance(padding, str) and padding in ("valid", "same"):
        pairs = [_same(*axis) if padding == "same" else (0, 0) for axis in axes]
    if not _is_pairs(pairs, len(axes)):
        raise ArgumentError(
            "output_size: padding must be 'valid', 'same', or (before, after) for each axis, "
            f"not {padding!r}"
        )
    counts = []
    for (length, reach, step), pair in zip(axes, pairs, strict=True):
        padded = length + sum(whole("output_size", "padding", side, least=0) for side in pair)
        if reach > padded:
            raise ArgumentError(f"output_size: a window of {reach} does not fit in {padded}")
        extra = ceil and padding != "same" and (padded - reach) % step > 0
        counts.append((padded - reach) // step + 1 + extra)
    return counts[0] if single else tuple(counts)


@overload
def same_padding(size: int, kernel: int, stride: int = 1, dilation: int = 1) -> Pair: ...
@overload
def same_padding(
    size: Sequence[int], kernel: Each, stride: Each = 1, dilation: Each = 1
) -> tuple[Pair, ...]: ...
def same_padding(size: Each, kernel: Each, stride: Each = 1, dilation: Each = 1) -> Any:
    """Return the (before, after) that give ceil(size / stride) windows. An odd one goes after."""
    pairs = [_same(*axis) for axis in _axes("same_padding", size, kernel, stride, dilation)]
    return pairs[0] if _is_single(size) else tuple(pairs)


def needs_broadcast(output: Sequence[int], *inputs: Sequence[int]) -> bool:
    """Return whether any input shape must be stretched to `output`; raise if one cannot be."""
    needed = False
    for shape in inputs:
        aligned = (1,) * (len(output) - len(shape)) + tuple(shape)
        pairs = zip(aligned, output, strict=False)
        if len(shape) > len(output) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ArgumentError(f"shape {tuple(shape)} cannot be broadcast to {tuple(output)}")
        needed |= aligned != tuple(output)
    return needed


def _same(length: int, reach: int, step: int) -> Pair:
    total = max(0, (length - 1) // step * step + reach - length)
    return total // 2, total - total // 2


def _is_single(value: object) -> bool:
    return not isinstance(value, Sequence)


def _is_pairs(pairs: Any, count: int) -> bool:
    if _is_single(pairs) or len(pairs) != count:
        return False
    return all(not _is_single(pair) and len(pair) == 2 for pair in pairs)


def _axes(owner: str, size: Any, kernel: Any, stride: Any, dilation: Any) -> list[tuple[int, ...]]:
    """Return each axis's length, the reach of its dilated window, and its stride."""
    count = 1 if _is_single(size) else len(size)
    if not 1 <= count <= 3:
        raise ArgumentError(f"{owner}: size must have one to three axes, not {size!r}")
    columns = []
    named = {"size": size, "kernel": kernel, "stride": stride, "dilation": dilation}
    for name, given in named.items():
        values = [given] * count if _is_single(given) else given
        if len(values) != count:
            raise ArgumentError(f"{owner}: {name} must have 1 or {count} values, not {given!r}")
        columns.append([whole(owner, name, value) for value in values])
    return [(n, (k - 1) * d + 1, s) for n, k, s, d in zip(*columns, strict=True)]
