"""Cameras on a real RTSP server: a soak with outages, frame age, closing, and many short files.

It needs ffmpeg and mediamtx, and the repository's root on PYTHONPATH.
"""

import argparse
import asyncio
import gc
import logging
import os
import socket
import statistics
import tempfile
import threading
import time
from pathlib import Path

import av
import numpy as np
from harness import machine, resident_megabytes, verdict

from stages import Decode, Format, Resize
from streamkit import Merge
from tests.support.clips import write_moving
from tests.support.servers import CameraServer


def census():
    return resident_megabytes(), *(len(os.listdir(f"/proc/self/{d}")) for d in ("task", "fd"))


async def soak(server, args):
    names = [f"camera {n}" for n in range(16)]
    cameras = [Decode(server.url(), name=name, read_timeout=3, open_timeout=3) for name in names]
    prepare = Resize(224, 224, batch_size=16, batch_timeout=0.05) | Format(layout="nchw")
    latest, taken, samples, recoveries = {}, 0, [], []

    async def consume():
        nonlocal taken
        async for batch in run:
            taken += len(batch)
            latest.update((info.source, info.arrived) for info in batch.infos)

    async def all_give_frames():
        since = time.monotonic()
        async with asyncio.timeout(60):
            while not all(latest.get(name, 0) > since for name in names):
                await asyncio.sleep(0.05)
        return time.monotonic() - since

    async with (Merge(*cameras) | prepare).open() as run:
        consumer, end = asyncio.create_task(consume()), time.monotonic() + 60 * args.minutes
        await all_give_frames()
        while time.monotonic() < end:
            await asyncio.sleep(20)
            samples.append(census())
            outage = ("kill", "freeze", "freeze and kill")[len(samples) % 3]
            (server.kill if outage == "kill" else server.freeze)()
            await asyncio.sleep(8)
            if outage == "freeze":
                server.thaw()
            else:
                server.kill()
                await asyncio.to_thread(server.start)
            recoveries.append(await all_give_frames())
        await run.drain()
        await consumer
    stats = run.stats()
    sources = [stats[f"Decode({name})"] for name in names]
    read = sum(row.entered for row in sources)
    fates = {"taken": taken} | {
        field: sum(getattr(row, field) for row in sources)
        for field in ("filtered", "dropped", "failed", "discarded")
    }
    print(f"{stats.elapsed:.0f} s, {len(recoveries)} outages; all were back after a median of")
    print(f"  {statistics.median(recoveries):.1f} s, and {max(recoveries):.1f} s at most")
    print(f"{read} read: {', '.join(f'{count} {fate}' for fate, count in fates.items())}")
    balanced = read == sum(fates.values())
    print(
        f"the accounts balance: {verdict(balanced and not any(s.in_flight for s in stats.stages))}"
    )
    for name, values in zip(
        ("MB", "threads", "descriptors"), zip(*samples, strict=True), strict=True
    ):
        third = max(1, len(values) // 3)
        before, after = max(values[:third]), max(values[-third:])
        print(f"{name} before each outage: {[round(value) for value in values]}")
        print(f"  within 10% from the first third to the last: {verdict(after <= 1.1 * before)}")


async def age(server, args):
    """The consumer takes a fifth of the frames."""
    period = 1 / frame_rate(args.video)
    for cameras, batch_size in [(1, 1), (4, 4)]:
        sources = [Decode(server.url()) for _ in range(cameras)]
        source = sources[0] if cameras == 1 else Merge(*sources)
        ages, step = [], 5 * period
        async with (source | Resize(224, 224, batch_size=batch_size) | Format()).open() as run:
            async for batch in run:
                ages.append(max(time.monotonic() - info.arrived for info in batch.infos))
                if len(ages) * step >= 40:
                    break
                await asyncio.sleep(step)
        links = 3 + (cameras > 1)
        bound = links * step + 5 * period
        early, late = (max(half) for half in np.array_split(ages, 2))
        print(f"{cameras} cameras, a batch each {step:.2f} s: oldest frame {early:.2f} s in the")
        print(f"  first 20 s, then {late:.2f} s; under {bound:.2f} s: {verdict(max(ages) < bound)}")


async def closing(server, args):
    async def close(what, url, ready):
        async with Decode(url, open_timeout=2, read_timeout=2).open() as run:
            await ready(run)
            await asyncio.sleep(0.3)
            started = time.monotonic()
        closed = time.monotonic() - started
        while any("streamkit" in thread.name for thread in threading.enumerate()):
            await asyncio.sleep(0.01)
        gone = time.monotonic() - started
        print(f"{what}: closed in {closed:.2f} s, under 1 s: {verdict(closed < 1)}; with")
        print(f"  timeouts of 2 s, its thread was gone after {gone:.2f} s")

    async def fall_silent(run):
        await anext(run)
        server.freeze()

    await close("silent", server.url(), fall_silent)
    server.thaw()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"rtsp://127.0.0.1:{mute.getsockname()[1]}/cam"
        await close("connecting", url, lambda run: asyncio.sleep(0))


async def files(server, args):
    clip = write_moving(Path(server.folder, "h264.mp4"), frames=30, size=(768, 432))
    prepare = Resize(224, 224, batch_size=8) | Format()
    gc.disable()
    try:
        in_one, apart, frames = [], [], 0
        async with (Merge(*[Decode(clip)] * 1000, concurrency=2) | prepare).open() as run:
            async for batch in run:
                frames += len(batch)
                if frames >= 3000 * (len(in_one) + 1):
                    in_one.append(resident_megabytes())
        for n in range(1, 1001):
            await (Decode(clip) | prepare).run()
            if n % 100 == 0:
                apart.append(resident_megabytes())
    finally:
        gc.enable()
    for what, values in {"in one run": in_one, "a run for each": apart}.items():
        flat = max(values[-3:]) <= 1.1 * max(values[:3])
        print(f"MB after each 100 files, {what}: {[round(value) for value in values]}")
        print(f"  flat within 10%: {verdict(flat)}")


def frame_rate(video):
    with av.open(video) as container:
        return float(container.streams.video[0].average_rate)


def main():
    reports = {"soak": soak, "age": age, "closing": closing, "files": files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=os.path.abspath, help="what the cameras show, in H.264")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", choices=reports)
    args = parser.parse_args()
    logging.getLogger("streamkit").setLevel(logging.ERROR)
    print(machine())
    with tempfile.TemporaryDirectory() as folder, CameraServer(folder, args.video) as server:
        for name, report in reports.items():
            if args.only in (None, name):
                asyncio.run(report(server, args))


if __name__ == "__main__":
    main()
