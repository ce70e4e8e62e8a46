"""Resamples 8-bit planes."""

import array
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
# The places of the addresses in the C structure `job`.
_SOURCE, _SECOND_SOURCE, _TARGET = 1, 3, 5


class PlaneJob(NamedTuple):
    """The resize of a luma plane or, with `pairs`, of chroma.

    Chroma comes from one interleaved plane or from two separate ones, and is written interleaved.
    """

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


class PreparedResize:
    """A checked call for one frame, which can be repeated on other memory with no checks."""

    def __init__(self, kernel: Native, luma: PlaneJob, chroma: PlaneJob, target: int) -> None:
        first, second = (_fields(job, _check(job)) for job in (luma, chroma))
        self._kernel = kernel
        self._taps = luma.x, luma.y, chroma.x, chroma.y  # The fields point into these.
        self._one_frame = array.array("q", first + second)
        self._fields = array.array("q")
        self._chroma_at = len(first)
        self._target_offsets = first[_TARGET] - target, second[_TARGET] - target

    @classmethod
    def of(cls, luma: PlaneJob, chroma: PlaneJob, target: int) -> "PreparedResize | None":
        """Return None if numpy does the work. Both jobs write to the buffer at `target`."""
        return None if (kernel := native("resize")) is None else cls(kernel, luma, chroma, target)

    def add(self, sources: Sequence[int], target: int) -> None:
        """Note a frame for `run` to resize into the buffer at `target`, which is like the first.

        `sources` are addresses too. The caller must see that each of those planes has the shape,
        strides and dtype of the jobs', and that all the memory stays alive until then.
        """
        fields, chroma = self._one_frame, self._chroma_at
        fields[_SOURCE], fields[chroma + _SOURCE] = sources[0], sources[1]
        fields[chroma + _SECOND_SOURCE] = sources[-1]
        fields[_TARGET] = target + self._target_offsets[0]
        fields[chroma + _TARGET] = target + self._target_offsets[1]
        self._fields += fields

    def run(self) -> None:
        """Resize the frames that have been added, in one call."""
        if fields := self._fields:
            self._fields = array.array("q")
            self._kernel.run(fields.buffer_info()[0], len(fields) // self._chroma_at)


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
