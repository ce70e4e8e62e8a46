"""What the engine costs for each item, beside asyncio.Queue, aiostream and streamable."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from importlib.metadata import version

import anyio.to_thread
from harness import machine, peak_megabytes, race, ratio, verdict

from streamkit import Batcher, Inlet, Map, Source

STAGES = 4


async def nothing(item):
    return item


def nothing_blocking(item):
    return item


async def count(items):
    total = 0
    async for _ in items:
        total += 1
    return total


async def with_streamkit(items, fn):
    pipeline = Source(range(items))
    for _ in range(STAGES):
        pipeline |= Map(fn)
    async with pipeline.open() as run:
        return await count(run)


async def with_queues(items):
    queues = [asyncio.Queue(16) for _ in range(STAGES + 1)]

    async def feed():
        for item in range(items):
            await queues[0].put(item)

    async def stage(source, target):
        for _ in range(items):
            await target.put(await nothing(await source.get()))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(feed())
        for n in range(STAGES):
            tasks.create_task(stage(queues[n], queues[n + 1]))
        for _ in range(items):
            await queues[-1].get()
    return items


async def with_aiostream(items):
    from aiostream import stream

    async def numbers():  # given a plain iterable, aiostream would sleep after every item
        for item in range(items):
            yield item

    flow = stream.iterate(numbers())
    for _ in range(STAGES):
        flow = stream.map(flow, nothing, task_limit=1)  # its fastest: no task for each item
    async with flow.stream() as results:
        return await count(results)


async def with_streamable(items):
    from streamable import stream

    flow = stream(range(items))
    for _ in range(STAGES):
        flow = flow.map(nothing)
    return await count(flow)


async def with_threads(items, to_thread):
    for item in range(items):
        for _ in range(STAGES):
            await to_thread(nothing_blocking, item)
    return items


def compare(contestants, rounds):
    rates = race({name: lambda f=f: asyncio.run(f()) for name, f in contestants.items()}, rounds)
    costs = {}
    for name, values in rates.items():
        costs[name], text = ratio(values, rates["streamkit"])
        micros = 1e6 / statistics.median(values)
        print(f"  {name:20} {micros:7.1f} us an item; streamkit costs {text} of that")
    return costs


def report_async(rounds, items=50_000):
    print("four async no-op stages")
    contestants = {
        "streamkit": lambda: with_streamkit(items, nothing),
        "asyncio.Queue": lambda: with_queues(items),
        "aiostream": lambda: with_aiostream(items),
        "streamable": lambda: with_streamable(items),
    }
    print(f"no more than aiostream: {verdict(compare(contestants, rounds)['aiostream'] <= 1)}")


def report_blocking(rounds, items=5_000):
    print("four blocking no-op stages")
    contestants = {
        "streamkit": lambda: with_streamkit(items, nothing_blocking),
        "asyncio.to_thread": lambda: with_threads(items, asyncio.to_thread),
        "anyio.to_thread": lambda: with_threads(items, anyio.to_thread.run_sync),
    }
    costs = compare(contestants, rounds)
    worst = max(cost for name, cost in costs.items() if name != "streamkit")
    print(f"under a quarter of four to_thread calls: {verdict(worst < 0.25)}")


async def idle_seconds(seconds):
    pipeline = Inlet() | Map(nothing_blocking) | Batcher(8, timeout=0.01) | Map(nothing)
    async with pipeline.open() as run:
        await run.call(0)
        await asyncio.sleep(0.1)
        started = time.process_time()
        await asyncio.sleep(seconds)
        return time.process_time() - started


def report_idle(rounds):
    used = asyncio.run(idle_seconds(5))
    print(f"an idle pipeline used {used * 1000:.2f} ms of CPU in 5 s: {verdict(used < 0.005)}")


def report_scaling(rounds):
    runs = {100_000: [], 1_000_000: []}
    for _ in range(rounds):
        for items, results in runs.items():
            output = subprocess.check_output([sys.executable, __file__, "--items", str(items)])
            results.append([float(word) for word in output.split()])
    medians = [[*map(statistics.median, zip(*each, strict=True))] for each in runs.values()]
    for items, (micros, megabytes) in zip(runs, medians, strict=True):
        print(f"{items:9,} items: {micros:.1f} us an item, peak memory {megabytes:.1f} MB")
    flat = all(long <= 1.1 * short for short, long in zip(*medians, strict=True))
    print(f"flat within 10%: {verdict(flat)}")


def main():
    reports = {
        "async": report_async,
        "blocking": report_blocking,
        "idle": report_idle,
        "scaling": report_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=reports)
    parser.add_argument("--items", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.items:
        started = time.perf_counter()
        asyncio.run(with_streamkit(args.items, nothing))
        print((time.perf_counter() - started) / args.items * 1e6, peak_megabytes())
        return
    peers = ", ".join(f"{name} {version(name)}" for name in ("anyio", "aiostream", "streamable"))
    print(f"{machine()}, {peers}")
    for name, report in reports.items():
        if args.only in (None, name):
            report(args.rounds)


if __name__ == "__main__":
    main()
