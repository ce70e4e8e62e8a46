"""The limits on sizes, which are checked before any memory is taken."""

import ctypes
import functools
import os
import sys
from contextlib import suppress
from pathlib import Path

from streamkit import ArgumentError

MAX_TENSOR_BYTES = 8 << 30  # The limit is for one frame's tensor, not for a batch.
# What one call may return, unless it is given `max_bytes`. That is a minute and a half of 1080p RGB
# at 30 fps; three hours of stereo at 48 kHz; and over 100,000 of Qwen2-VL's tokens.
MAX_FRAMES_BYTES, MAX_SOUND_BYTES, MAX_MODEL_INPUT_BYTES = 16 << 30, 4 << 30, 2 << 30
MOST_SAMPLE_RATE, MOST_CHANNELS = 768_000, 8
MAX_SPOOL_BYTES = 8 << 30

# A smaller array is not worth asking the system how much memory is left.
_SMALL = 32 << 20
_NO_LIMIT = 1 << 62


def check_size(owner: str, frames: int, frame_bytes: int) -> None:
    """Refuse a batch that is too large for host memory."""
    if frame_bytes > MAX_TENSOR_BYTES:
        raise ArgumentError(
            f"{owner}: one frame's tensor would take {frame_bytes:,} bytes, and the limit is "
            f"{MAX_TENSOR_BYTES >> 30} GiB; use a smaller size, a narrower dtype or less padding"
        )
    if (excess := beyond_memory(frames * frame_bytes)) is not None:
        raise ArgumentError(f"{owner}: a batch of {frames:,} {excess}; use a smaller batch or size")


def beyond_limit(nbytes: int, limit: int, advice: str) -> str | None:
    """Say why one call may not return this much, if it may not."""
    if nbytes > limit:
        return (
            f"would take {nbytes:,} bytes, and the limit for one call is {limit:,}; "
            f"{advice}, or raise max_bytes"
        )
    excess = beyond_memory(nbytes)
    return excess and f"{excess}; {advice}"


def beyond_memory(nbytes: int) -> str | None:
    """Say why the process cannot take this much more memory, if it cannot."""
    if nbytes <= min(_SMALL, total_memory()[0]):
        return None
    left, whose = memory_left()
    if nbytes <= left:
        return None
    return f"would take {nbytes:,} bytes, and {whose} leaves this process {left:,}"


def gather_limit(batch_size: int, frame_bytes: int) -> int:
    """Return `batch_size`, or else a count that `check_size` is sure to refuse.

    A huge `batch_size` is a fair way to ask for a whole short video, so it is no error by itself.
    A stage that gathers only this many fails as soon as a batch cannot fit.
    """
    most = min([total_memory()[0], *(limit for limit, _, _ in _process_limits())])
    return min(batch_size, most // frame_bytes + 1)


def memory_left() -> tuple[int, str]:
    """Return how many more bytes the process may take, and the limit that decides it."""
    pages = [0] * 6
    with suppress(OSError):  # Only Linux tells what the process holds.
        pages = [int(field) for field in Path("/proc/self/statm").read_text().split()]
    page = os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    total, whose = total_memory()
    rooms = [(total - (pages[1] - pages[2]) * page, whose)]
    rooms += [(limit - pages[field] * page, name) for limit, field, name in _process_limits()]
    left, whose = min(rooms)
    return max(left, 0), whose


@functools.cache
def total_memory() -> tuple[int, str]:
    """Return the bytes of the machine, or of the container if that has fewer, and say which."""
    machine = _physical_memory(), "the machine's memory"
    return min(machine, (container_memory(Path("/")), "the container's memory limit"))


def container_memory(root: Path) -> int:
    """Return the tightest limit of the process's control group and those above it."""
    limits = [_NO_LIMIT]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in ("", "memory"):
                name = "memory.limit_in_bytes" if controller else "memory.max"
                # In a container, the mount may be the group itself, so its parents are tried too.
                for folder in (inner := Path(group.lstrip("/")), *inner.parents):
                    with suppress(OSError, ValueError):
                        path = root / "sys/fs/cgroup" / controller / folder / name
                        limits.append(int(path.read_text()))
    return min(limits)


def _process_limits() -> list[tuple[int, int, str]]:
    """Return each limit that is set, with the field of /proc/self/statm that counts against it."""
    if sys.platform == "win32":
        return []
    import resource

    kinds = (resource.RLIMIT_AS, 0, "ulimit -v"), (resource.RLIMIT_DATA, 5, "ulimit -d")
    limits = [(resource.getrlimit(kind)[0], field, name) for kind, field, name in kinds]
    return [each for each in limits if each[0] != resource.RLIM_INFINITY]


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX starts with its own size.
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        nbytes = status[1]
    else:
        try:
            nbytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (OSError, ValueError):
            nbytes = 0
    return nbytes if nbytes > 0 else _NO_LIMIT
