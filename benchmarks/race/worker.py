"""One contestant in a process of its own. It reads jobs as JSON lines, and answers each."""

import asyncio
import functools
import json
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import contestants
import numpy as np

CORES = len(os.sched_getaffinity(0))


@functools.cache
def pool_of(kind):
    if kind == "thread":
        return ThreadPoolExecutor(CORES)
    return ProcessPoolExecutor(CORES, get_context("spawn"))


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def in_pool(name, clip, side, settings):
    """The batches stay in the pool's process, which spares the peers the cost of sending them."""
    started, first, count = cpu_seconds(), None, 0
    for batch in contestants.peer_batches(name, clip, side, None, settings):
        count, first = count + len(batch), first or time.monotonic()
    return count, first, cpu_seconds() - started


def run(name, clips, side, sampling, wanted, settings, thumbnails):
    count, first, small, more_cpu = 0, None, [], 0.0

    def take(batch):
        nonlocal count, first
        count, first = count + len(batch), first or time.monotonic()
        if thumbnails:
            blocks = batch.reshape(len(batch), 3, 16, side // 16, 16, side // 16)
            small.append(blocks.mean(axis=(3, 5)))

    kind = settings.pop("pool", None)
    started, cpu = time.monotonic(), cpu_seconds()
    if name == "streamkit":
        asyncio.run(contestants.streamkit(clips, side, sampling, take))
    elif name == "decode-only":
        count = contestants.decode_only(clips[0])
    elif name == "limit":
        count = min(pool_of("process").map(contestants.decode_only, clips * CORES, [1] * CORES))
    elif kind:
        futures = [pool_of(kind).submit(in_pool, name, clip, side, settings) for clip in clips]
        counts, firsts, seconds = zip(*(future.result() for future in futures), strict=True)
        count, first, more_cpu = sum(counts), min(firsts), sum(seconds) * (kind == "process")
    else:
        for batch in contestants.peer_batches(name, clips[0], side, wanted, settings):
            take(batch)
    answer = {"frames": count, "seconds": time.monotonic() - started}
    if name == "limit":  # Every core has decoded the whole clip.
        answer["seconds"] /= CORES
    answer |= {"cpu": cpu_seconds() - cpu + more_cpu, "first": (first or started) - started}
    if thumbnails:
        np.save(thumbnails, np.concatenate(small))
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    # A child's own figure starts at its parent's size, so the larger of the two is a lower bound.
    child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return answer | {"megabytes": max(peak, child) * 1024 / 1e6}


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some peers print
    for line in sys.stdin:
        try:
            answer = run(**json.loads(line))
        except Exception as error:
            answer = {"error": repr(error)}
        print(json.dumps(answer), file=answers)
