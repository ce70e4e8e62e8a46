"""How many cores this process may really use."""

import ctypes
import functools
import math
import os
import sys
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Return the cores that the process may run on, or fewer if a container limits its CPU time."""
    return math.ceil(min(_allowed_cores() or os.cpu_count() or 1, quota(Path("/"))))


def _allowed_cores() -> int | None:
    """Return how many cores the process is confined to. None means all, as always on macOS."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    if sys.platform == "win32":
        this_process, ours, system = ctypes.c_void_p(-1), ctypes.c_size_t(), ctypes.c_size_t()
        masks = ctypes.byref(ours), ctypes.byref(system)
        ctypes.WinDLL("kernel32").GetProcessAffinityMask(this_process, *masks)
        # A mask covers one group of 64 cores, so a full one does not tell how many there are.
        if ours.value != system.value:
            return ours.value.bit_count()
    return None


@functools.cache
def quota(root: Path) -> float:
    """Return the tightest limit, in cores, of the process's control group and those above it."""
    limits = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            # In a container, the mount may be the group itself, so each of the group's parents is
            # tried.
            for folder in (inner := Path(group.lstrip("/")), *inner.parents):
                with suppress(OSError, ValueError, ZeroDivisionError):
                    text = " ".join((mount / folder / name).read_text() for name in names)
                    share, period = map(int, text.split())
                    limits.append(share / period if share > 0 else math.inf)
    return min(limits)
