"""Video to normalised float32 NCHW batches: other ways to ask, memory, and the loop's delay."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import av
import numpy as np
from harness import machine, peak_megabytes, race, ratio, verdict

from stages import Decode, Format, Resize, kernels
from streamkit import Filter

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE, BATCH = 224, 8


async def consume(video, stall=0.0, batch_size=BATCH, filters=False, **sampling):
    prepare = Resize(SIDE, SIDE, batch_size=batch_size) | Format(layout="nchw", mean=MEAN, std=STD)
    if filters:
        prepare = Filter(bool) | prepare
    count = 0
    async with (Decode(video, **sampling) | prepare).open() as batches:
        async for batch in batches:
            count += len(batch)
            if stall and count % (20 * BATCH) == 0:
                await asyncio.sleep(stall)
    return count


async def from_file_object(video):
    with open(video, "rb") as file:
        return await consume(file)


async def from_upload(video):
    async def chunks():
        with open(video, "rb") as file:
            while chunk := file.read(1 << 16):
                yield chunk

    return await consume(chunks())


def report_ways(videos, rounds):
    ways = {
        "usual": consume,
        "batch_size=1": lambda video: consume(video, batch_size=1),
        "a file object": from_file_object,
        "an upload": from_upload,
    }
    medians = {name: [] for name in list(ways)[1:]}
    for video in videos:
        works = {name: lambda w=way, v=video: asyncio.run(w(v)) for name, way in ways.items()}
        rates = race(works, rounds)
        for name, found in medians.items():
            median, text = ratio(rates["usual"], rates[name])
            found.append(median)
            print(f"{Path(video).stem}, {name}: {text} of the usual time")
    for name, found in medians.items():
        mean = statistics.geometric_mean(found)
        print(f"{name}: {mean:.2f} of the usual time; at most 1.1: {verdict(mean <= 1.1)}")


def report_hundred(videos, rounds):
    """A hundred pipelines in one loop, each on the default device."""

    async def hundred():
        work = asyncio.gather(*(consume(videos[-1], end=3) for _ in range(100)))
        while not work.done():
            threads.append(threading.active_count())
            await asyncio.sleep(0.002)

    threads, late = [], []
    for _ in range(min(rounds, 3)):
        late += asyncio.run(lateness(hundred()))
    median, p99, worst = np.percentile(late, [50, 99, 100])
    print(f"a hundred pipelines: at most {max(threads)} Python threads")
    print(f"1 ms ticker: late by {median:.2f} ms, p99 {p99:.2f}, worst {worst:.2f}")


def repeat(video, times, target):
    """Write the video's packets `times` over, without coding them again."""
    with av.open(target, "w") as output:
        stream, shift = None, 0
        for _ in range(times):
            with av.open(video) as source:
                original = source.streams.video[0]
                stream = stream or output.add_stream_from_template(original)
                for packet in source.demux(original):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        output.mux(packet)
                shift += original.duration


def report_memory(videos, rounds):
    video = videos[0]
    with tempfile.TemporaryDirectory() as folder:
        long = str(Path(folder, "long.mp4"))
        repeat(video, 10, long)
        cases = {
            "as it is": [video, "--weigh", "plain"],
            "ten times as long": [long, "--weigh", "plain"],
            "stalling": [video, "--weigh", "stalling"],
            "after a Filter": [video, "--weigh", "filtered"],
        }
        peaks = {name: [] for name in cases}
        for _ in range(rounds):
            for name, arguments in cases.items():
                command = [sys.executable, __file__, *arguments]
                peaks[name].append(float(subprocess.check_output(command)))
    medians = [statistics.median(values) for values in peaks.values()]
    for (name, values), median in zip(peaks.items(), medians, strict=True):
        print(f"peak memory, {name}: {median:.0f} MB ({min(values):.0f} to {max(values):.0f})")
    flat = all(abs(median / medians[0] - 1) <= 0.1 for median in medians[:3])
    print(f"under 300 MB, and the same within 10%: {verdict(max(medians) < 300 and flat)}")


async def lateness(work):
    """Return by how many milliseconds each 1 ms sleep overran while `work` ran."""
    task, late = asyncio.ensure_future(work), []
    while not task.done():
        started = time.perf_counter()
        await asyncio.sleep(0.001)
        late.append((time.perf_counter() - started) * 1000 - 1)
    await task
    return late


def report_loop(videos, rounds):
    late = {"idle": [], "running": []}
    for _ in range(rounds):
        late["idle"] += asyncio.run(lateness(asyncio.sleep(0.5)))
        late["running"] += asyncio.run(lateness(consume(videos[0])))
    for name, values in late.items():
        median, p99, worst = np.percentile(values, [50, 99, 100])
        print(f"1 ms ticker, {name}: late by {median:.2f} ms, p99 {p99:.2f}, worst {worst:.2f}")
    print(f"p99 under 10 ms: {verdict(np.percentile(late['running'], 99) < 10)}")


def main():
    reports = {
        "ways": report_ways,
        "memory": report_memory,
        "loop": report_loop,
        "hundred": report_hundred,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", help="MP4 files; a 1080p one first, a small one last")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=reports)
    parser.add_argument("--weigh", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.weigh:
        stall, filters = float(args.weigh == "stalling"), args.weigh == "filtered"
        asyncio.run(consume(args.videos[0], stall, filters=filters))
        print(peak_megabytes())
        return
    print(f"{machine()}, PyAV {av.__version__}, kernels {kernels.implementations()}")
    for name, report in reports.items():
        if args.only in (None, name):
            report(args.videos, args.rounds)


if __name__ == "__main__":
    main()
