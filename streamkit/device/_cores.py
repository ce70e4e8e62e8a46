"""How many cores this process may really use."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Return the cores that the process may run on, or fewer if a container limits its CPU time."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(allowed or 1, quota(Path("/"))))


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
