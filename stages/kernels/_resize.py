"""Resamples planes of 8 to 16 bits."""

import array
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from stages.kernels._checks import (
    BYTES,
    AnyPlane,
    Plane,
    address,
    check_plane,
    sample_type,
    type_of,
)
from stages.kernels._library import Native, PictureCall, repeated
from stages.kernels._table import native
from stages.kernels._taps import WEIGHT_BITS, Taps
from streamkit import InputError

Levels = Literal["limited", "full", "full_centred"]

_ROW_BITS = 6
# Up to this depth, the row between the two passes is scaled to `_SHORT_BITS` and stored as int16.
_MOST_SHORT_DEPTH, _SHORT_BITS = 12, 14
_GAIN_SHIFT = 22
_ONE_PLANE, _TWO_PLANES, _INTERLEAVED = range(3)
# The places of the addresses in the C structure `job`.
_SOURCE, _SECOND_SOURCE, _TARGET = 1, 3, 5


class PlaneJob(NamedTuple):
    """The resize of a luma plane or, with `pairs`, of chroma.

    Chroma comes from one interleaved plane or from two separate ones, and is written interleaved.
    Any other plane is resized as luma is, and any other two planes as chroma is.

    Attributes:
        target: uint8, or for deep sources also uint16, which gets values of the sources' depth.
        depth: The bits of a source's sample. Above 8 the sources are uint16, with their values in
            the low bits and zeros above those.
        levels: How deep values become the bytes of a uint8 target. "limited" divides by a power of
            two. "full" takes the largest value to 255, for full-range luma and RGB. "full_centred"
            has the same gain and takes the middle value to 128, for full-range chroma.
    """

    sources: Sequence[AnyPlane]
    target: AnyPlane
    x: Taps
    y: Taps
    pairs: bool
    depth: int = 8
    levels: Levels = "limited"


def resize_planes(jobs: Sequence[PlaneJob]) -> None:
    kinds = [_check(job) for job in jobs]
    if (kernel := native("resize")) is not None:
        kernel([_fields(job, kind) for job, kind in zip(jobs, kinds, strict=True)])
        return
    for job, kind in zip(jobs, kinds, strict=True):
        sources = job.sources
        if kind == _INTERLEAVED:
            sources = sources[0][:, 0::2], sources[0][:, 1::2]
        for lane, source in enumerate(sources):
            job.target[:, lane :: 1 + job.pairs] = (
                _resample(source, job.x, job.y) if job.depth == 8 else _resample_deep(source, job)
            )


class PreparedResize:
    """A checked call for one frame, which can be repeated on other memory with no checks.

    Args:
        origins: The addresses of the two planes that the jobs' targets are parts of.
    """

    def __init__(
        self, kernel: Native, luma: PlaneJob, chroma: PlaneJob, origins: Sequence[int]
    ) -> None:
        first, second = (_fields(job, _check(job)) for job in (luma, chroma))
        self._kernel = kernel
        self._taps = luma.x, luma.y, chroma.x, chroma.y  # The fields point into these.
        self._fields = array.array("q", first + second)
        self._offsets = first[_TARGET] - origins[0], second[_TARGET] - origins[1]
        at = len(first)
        self._targets = _TARGET, at + _TARGET
        self._sources = (_SOURCE, at + _SOURCE, at + _SECOND_SOURCE)[: 1 + len(chroma.sources)]

    def run(self, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> None:
        """Resize several frames. Both arguments have, for each plane, its address in each frame.

        The caller must see that those planes have the shapes, strides and dtypes of the first.
        """
        table = self._table(targets, zip(self._sources, sources, strict=True))
        self._kernel.run(table, 2 * len(targets[0]))

    def for_each(self, targets: Sequence[Sequence[int]]) -> PictureCall:
        """Return the call for frames that do not exist yet. The rest is as for `run`."""
        return PictureCall(
            self._kernel, self._table(targets, ()), len(targets[0]), 2, self._sources
        )

    def _table(
        self, targets: Sequence[Sequence[int]], sources: Iterable[tuple[int, Sequence[int]]]
    ) -> "array.array[int]":
        if any(self._offsets):
            pairs = zip(targets, self._offsets, strict=True)
            targets = [[start + offset for start in starts] for starts, offset in pairs]
        columns = *zip(self._targets, targets, strict=True), *sources
        return repeated(self._fields, len(targets[0]), columns)


def _check(job: PlaneJob) -> int:
    sources, target, x, y, pairs, depth, _ = job
    if not 1 <= len(sources) <= 1 + pairs:
        raise InputError(f"a resize cannot take {len(sources)} source planes")
    kind = _ONE_PLANE if not pairs else _TWO_PLANES if len(sources) == 2 else _INTERLEAVED
    shape, dtype = (y.size, x.size * (1 + (kind == _INTERLEAVED))), sample_type(depth)
    for source in sources:
        check_plane("a source plane", source, shape, dtype=dtype)
    shape, dtype = (y.count, x.count * (1 + pairs)), BYTES if depth == 8 else type_of(target)
    check_plane("a target plane", target, shape, output=True, dtype=dtype)
    return kind


def _fields(job: PlaneJob, kind: int) -> list[int]:
    fields = [kind]
    for plane in (job.sources[0], job.sources[1] if kind == _TWO_PLANES else None, job.target):
        fields += (0, 0) if plane is None else (address(plane), plane.strides[0])
    return [*fields, *job.x.fields, *job.y.fields, job.depth, *_narrowing(job)]


def _narrowing(job: PlaneJob) -> tuple[int, int]:
    """Return the gain and offset that make bytes of `_SHORT_BITS` values, or zeros if none are."""
    if job.depth == 8 or job.target.itemsize == 2:
        return 0, 0
    unit = 1 << _GAIN_SHIFT + 8 - _SHORT_BITS
    gain = unit
    if job.levels != "limited":
        gain = round(unit * (255 << job.depth - 8) / (2**job.depth - 1))
    fixed_point = 1 << _SHORT_BITS - 1 if job.levels == "full_centred" else 0
    return gain, (unit - gain) * fixed_point + (1 << _GAIN_SHIFT - 1)


def _resample(source: Plane, x: Taps, y: Taps) -> Plane:
    source = source[y.first :, x.first : x.first + x.span]
    shift = WEIGHT_BITS - _ROW_BITS
    rows = np.full((y.count, x.span), 1 << shift - 1, np.int32)
    for tap in range(y.taps):
        rows += source[y.starts[: y.count] + tap] * y.weights[: y.count, tap, None].astype(np.int32)
    rows >>= shift
    shift = WEIGHT_BITS + _ROW_BITS
    sums = np.full((y.count, x.count), 1 << shift - 1, np.int32)
    for tap in range(x.taps):
        sums += rows.take(x.starts[: x.count] + tap, axis=1) * x.weights[: x.count, tap]
    result: Plane = (sums >> shift).clip(0, 255).astype(np.uint8)
    return result


def _resample_deep(source: AnyPlane, job: PlaneJob) -> AnyPlane:
    x, y, depth, (gain, offset) = job.x, job.y, job.depth, _narrowing(job)
    is_short = depth <= _MOST_SHORT_DEPTH
    row_bits = _SHORT_BITS if is_short else depth + _ROW_BITS
    result_bits = _SHORT_BITS if gain else depth
    source = source[y.first :, x.first : x.first + x.span]
    if is_short:  # The vector kernels multiply signed words. Only stray high bits can show it.
        source = source.view(np.int16)
    shift = WEIGHT_BITS + depth - row_bits
    rows = np.full((y.count, x.span), 1 << shift - 1, np.int32)
    for tap in range(y.taps):
        rows += source[y.starts[: y.count] + tap] * y.weights[: y.count, tap, None].astype(np.int32)
    rows >>= shift
    if is_short:
        rows = rows.clip(-(2**15), 2**15 - 1)
    shift = WEIGHT_BITS + row_bits - result_bits
    sums = np.full((y.count, x.count), 1 << shift - 1, np.int64)
    for tap in range(x.taps):
        weights = x.weights[: x.count, tap].astype(np.int64)
        sums += rows.take(x.starts[: x.count] + tap, axis=1) * weights
    result: AnyPlane = (sums >> shift).clip(0, 2**result_bits - 1)
    return np.minimum(result * gain + offset >> _GAIN_SHIFT, 255) if gain else result
