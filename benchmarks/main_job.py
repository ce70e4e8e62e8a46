"""Video to normalised float32 NCHW batches of 8: peak memory, and the event loop's delay."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from harness import machine, peak_megabytes, verdict

from stages import Decode, Format, Resize, kernels

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE, BATCH = 224, 8


async def consume(video, stall=0.0):
    prepare = Resize(SIDE, SIDE, batch_size=BATCH) | Format(layout="nchw", mean=MEAN, std=STD)
    count = 0
    async with (Decode(video) | prepare).open() as batches:
        async for batch in batches:
            count += len(batch)
            if stall and count % (20 * BATCH) == 0:
                await asyncio.sleep(stall)
    return count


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


def report_memory(video, rounds):
    with tempfile.TemporaryDirectory() as folder:
        long = str(Path(folder, "long.mp4"))
        repeat(video, 10, long)
        cases = {"as it is": (video, 0), "ten times as long": (long, 0), "stalling": (video, 1)}
        peaks = {name: [] for name in cases}
        for _ in range(rounds):
            for name, (path, stall) in cases.items():
                command = [sys.executable, __file__, path, "--peak-with-stall", str(stall)]
                peaks[name].append(float(subprocess.check_output(command)))
    medians = [statistics.median(values) for values in peaks.values()]
    for (name, values), median in zip(peaks.items(), medians, strict=True):
        print(f"peak memory, {name}: {median:.0f} MB ({min(values):.0f} to {max(values):.0f})")
    flat = all(abs(median / medians[0] - 1) <= 0.1 for median in medians)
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


def report_loop(video, rounds):
    late = {"idle": [], "running": []}
    for _ in range(rounds):
        late["idle"] += asyncio.run(lateness(asyncio.sleep(0.5)))
        late["running"] += asyncio.run(lateness(consume(video)))
    for name, values in late.items():
        median, p99, worst = np.percentile(values, [50, 99, 100])
        print(f"1 ms ticker, {name}: late by {median:.2f} ms, p99 {p99:.2f}, worst {worst:.2f}")
    print(f"p99 under 10 ms: {verdict(np.percentile(late['running'], 99) < 10)}")


def main():
    reports = {"memory": report_memory, "loop": report_loop}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", help="an MP4 file")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=reports)
    parser.add_argument("--peak-with-stall", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peak_with_stall is not None:
        asyncio.run(consume(args.video, args.peak_with_stall))
        print(peak_megabytes())
        return
    print(f"{machine()}, PyAV {av.__version__}, kernels {kernels.implementations()}")
    for name, report in reports.items():
        if args.only in (None, name):
            report(args.video, args.rounds)


if __name__ == "__main__":
    main()
