"""Packs jobs into the arguments of a kernel in `kernels.cl`. Nothing here depends on a driver."""

import array
from collections.abc import Hashable, Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

from numpy.typing import NDArray

SLOTS = 72  # The buffers that a kernel takes.
_MOST_JOBS = 65535  # CUDA's limit on a grid's third axis.


def kernel_source() -> str:
    """Return the kernels' text, which is both OpenCL C and CUDA."""
    return (resources.files(__package__) / "kernels.cl").read_text("utf-8")


class View(NamedTuple):
    """The structure `view`, with the buffer itself in place of its slot. Steps are in bytes."""

    buffer: Hashable | None
    offset: int = 0
    x_step: int = 0
    y_step: int = 0
    z_step: int = 0


class GridJob(NamedTuple):
    """One of the kernels' job structures, which all begin with their views and their size.

    Attributes:
        fields: Those that follow. A host array among them is copied into the tables, and the
            kernel gets its offset there.
    """

    views: Sequence[View]
    width: int
    height: int
    fields: Sequence[int | NDArray[Any]]


class Grid(NamedTuple):
    """One launch of a kernel.

    Attributes:
        size: The least number of work-items along x, y and z. There may be more along x and y.
        tables: The contents of the first argument.
        buffers: The arguments that follow. The remaining slots are never read.
    """

    kernel: str
    size: tuple[int, int, int]
    tables: bytes
    buffers: Sequence[Any]


def grids(kernel: str, jobs: Sequence[GridJob]) -> Iterator[Grid]:
    """Yield one launch for all the jobs, or several if they use more buffers than one takes."""
    slots: dict[Hashable, int] = {}
    start = 0
    for n, job in enumerate(jobs):
        used = dict.fromkeys(view.buffer for view in job.views if view.buffer is not None)
        if len(slots) + len(used.keys() - slots.keys()) > SLOTS or n - start == _MOST_JOBS:
            yield _packed(kernel, jobs[start:n], slots)
            slots, start = {}, n
        for buffer in used:
            slots.setdefault(buffer, len(slots))
    if jobs:
        yield _packed(kernel, jobs[start:], slots)


def _packed(kernel: str, jobs: Sequence[GridJob], slots: dict[Hashable, int]) -> Grid:
    words, constants = array.array("q"), bytearray()
    job_words = len(jobs[0].views) * len(View._fields) + 2 + len(jobs[0].fields)
    constants_at = len(jobs) * job_words * words.itemsize
    offsets: dict[int, int] = {}

    def offset_of(table: NDArray[Any]) -> int:
        if id(table) not in offsets:
            offsets[id(table)] = constants_at + len(constants)
            constants.extend(table.tobytes() + bytes(-table.nbytes % words.itemsize))
        return offsets[id(table)]

    for job in jobs:
        for buffer, *place in job.views:
            words.extend((-1 if buffer is None else slots[buffer], *place))
        words.extend((job.width, job.height))
        words.extend([each if isinstance(each, int) else offset_of(each) for each in job.fields])
    size = max(job.width for job in jobs), max(job.height for job in jobs), len(jobs)
    return Grid(kernel, size, words.tobytes() + constants, list(slots))
