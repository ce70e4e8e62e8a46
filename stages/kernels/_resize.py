"""Resamples 8-bit planes."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stages.kernels._checks import Plane, address, check_plane
from stages.kernels._library import Native
from stages.kernels._table import native
from stages.kernels._taps import WEIGHT_BITS, Taps
from streamkit import InputError

_ROW_BITS = 6
_ONE_PLANE, _TWO_PLANES, _INTERLEAVED = range(3)


class PlaneJob(NamedTuple):
    """Luma, or with `pairs` chroma: from one interleaved plane or two, to an interleaved one."""

    sources: Sequence[Plane]
    target: Plane
    x: Taps
    y: Taps
    pairs: bool


def resize_planes(jobs: Sequence[PlaneJob]) -> None:
    kinds = [_check(job) for job in jobs]
    if (kernel := native("resize")) is not None:
        kernel([_fields(job, kind) for job, kind in zip(jobs, kinds, strict=True)])
        return
    for (sources, target, x, y, pairs), kind in zip(jobs, kinds, strict=True):
        if kind == _INTERLEAVED:
            sources = sources[0][:, 0::2], sources[0][:, 1::2]
        for lane, source in enumerate(sources):
            target[:, lane :: 1 + pairs] = _resample(source, x, y)


class Repeater:
    """The jobs of one frame, for others of the same shapes. It checks nothing, and so saves the
    tens of microseconds that the checks take: the caller answers for the shapes."""

    def __init__(self, kernel: Native, jobs: Sequence[PlaneJob], target: int) -> None:
        luma, chroma = (_fields(job, _check(job)) for job in jobs)
        self._kernel = kernel
        self._taps = [(job.x, job.y) for job in jobs]  # the table points into them
        self._table = (ctypes.c_int64 * (2 * len(luma)))(*luma, *chroma)
        self._second = len(luma)
        self._offsets = luma[5] - target, chroma[5] - target

    @classmethod
    def of(cls, jobs: Sequence[PlaneJob], target: int) -> "Repeater | None":
        """`jobs` are for luma and chroma, and write to memory that starts at `target`."""
        return None if (kernel := native("resize")) is None else cls(kernel, jobs, target)

    def run(self, sources: Sequence[tuple[int, int]], target: int) -> None:
        """`sources` has each plane's address and stride."""
        table, second = self._table, self._second
        for place, source in zip((1, second + 1, second + 3), sources, strict=False):
            table[place], table[place + 1] = source
        table[5], table[second + 5] = target + self._offsets[0], target + self._offsets[1]
        self._kernel.run(ctypes.addressof(table), 2)


def _check(job: PlaneJob) -> int:
    sources, target, x, y, pairs = job
    if not 1 <= len(sources) <= 1 + pairs:
        raise InputError(f"a resize cannot take {len(sources)} source planes")
    kind = _ONE_PLANE if not pairs else _TWO_PLANES if len(sources) == 2 else _INTERLEAVED
    for source in sources:
        check_plane("a source plane", source, (y.size, x.size * (1 + (kind == _INTERLEAVED))))
    check_plane("a target plane", target, (y.count, x.count * (1 + pairs)), output=True)
    return kind


def _fields(job: PlaneJob, kind: int) -> list[int]:
    fields = [kind]
    for plane in (job.sources[0], job.sources[1] if kind == _TWO_PLANES else None, job.target):
        fields += (0, 0) if plane is None else (address(plane), plane.strides[0])
    return [*fields, *job.x.fields, *job.y.fields]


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
