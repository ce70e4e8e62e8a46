"""Races contestants in turn, since single runs on a shared machine vary by 15% or more."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path


def race(
    contestants: dict[str, Callable[[], int]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Return each contestant's items a second in each round. A first round only warms up."""
    rates = {name: [] for name in contestants}
    names = list(contestants)
    for turn in range(rounds + 1):
        counts = set()
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            started = clock()
            counts.add(count := contestants[name]())
            if turn:
                rates[name].append(count / (clock() - started))
        if len(counts) != 1:
            raise SystemExit(f"the contestants did different amounts of work: {counts}")
    return rates


def ratio(ours: list[float], theirs: list[float]) -> tuple[float, str]:
    """Return the median of the paired ratios, and that with its range as text."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    median = statistics.median(ratios)
    return median, f"{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def peak_megabytes() -> float:
    """This process's peak resident memory. Unlike ru_maxrss, it starts afresh at exec."""
    return _megabytes("VmHWM")


def resident_megabytes() -> float:
    return _megabytes("VmRSS")


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024 / 1e6


def machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in cpu if "model name" in line), "unknown")
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"
