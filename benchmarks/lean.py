"""What the library's own machinery costs: against a lean loop, and on a clip with few pixels."""

import argparse
import array
import asyncio
import os
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np
from harness import machine, race, ratio, verdict

from stages import Decode, Format, Resize, VideoReader, kernels
from stages.kernels import _format, _resize
from stages.kernels._table import native
from stages.kernels._taps import make_taps
from stages.transform._formatting import colour_table
from stages.transform._specs import FormatSpec

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH, CORES = 8, len(os.sched_getaffinity(0))


class Kernels:
    """Our resize and format of one picture, by their addresses, into eight rows that are reused."""

    def __init__(self, picture, side):
        height = side if side == 224 else round(side * picture.height / picture.width)
        y, u, v = (
            np.ndarray((p.height, p.width), np.uint8, p, 0, (p.line_size, 1))
            for p in picture.planes
        )
        luma, pairs = np.empty((height, side), np.uint8), np.empty((height // 2, side), np.uint8)
        jobs = [
            _resize.PlaneJob([y], luma, taps(y, 1, side), taps(y, 0, height), False),
            _resize.PlaneJob([u, v], pairs, taps(u, 1, side // 2), taps(u, 0, height // 2), True),
        ]
        first, second = (_resize._fields(job, _resize._check(job)) for job in jobs)
        colours = colour_table(FormatSpec(layout="nchw", mean=MEAN, std=STD), "bt601", "limited")
        rows, bar = np.empty((BATCH, 3, side, side), np.float32), (side - height) // 2
        job = _format.FormatJob([luma], [pairs], [colours], rows[:1], False, bar, bar)
        self.kept = jobs, colours, rows
        self.resize, self.format = native("resize").run, native("format").run
        self.resizing, self.chroma = array.array("q", first + second), len(first)
        self.formatting = array.array("q", _format._checked_fields(job, True)[0])
        self.rows, self.count = [row.ctypes.data for row in rows], 0

    def apply(self, picture):
        (y, u, v), resizing, chroma = picture.planes, self.resizing, self.chroma
        resizing[1], resizing[chroma + 1] = y.buffer_ptr, u.buffer_ptr
        resizing[chroma + 3] = v.buffer_ptr
        self.formatting[5] = self.rows[self.count % BATCH]
        self.resize(resizing, 2)
        self.format(self.formatting, 1)
        self.count += 1


def taps(plane, axis, count):
    return make_taps(plane.shape[axis], count, plane.shape[axis] / count, 0, "bilinear", True)


def gops_of(container):
    gop = []
    for packet in container.demux(video=0):
        if gop and (packet.is_keyframe or not packet.size):
            yield gop
            gop = []
        gop.append(packet)


def lean_loop(video, side):
    """A thread for each core takes a GOP at a time. It makes no info, and keeps no order."""
    with av.open(video) as container:
        stream = container.streams.video[0]
        is_one_gop = sum(entry.is_keyframe for entry in stream.index_entries) == 1
        gops, lock = gops_of(container), threading.Lock()

        def work(_):
            codec, ours = av.CodecContext.create(stream.codec_context.name, "r"), None
            codec.extradata = stream.codec_context.extradata
            codec.thread_type, codec.thread_count = "AUTO", 0 if is_one_gop else 1
            while True:
                with lock:
                    gop = next(gops, None)
                if gop is None:
                    return ours.count if ours else 0
                for packet in (*gop, None):
                    for picture in codec.decode(packet):
                        ours = ours or Kernels(picture, side)
                        ours.apply(picture)
                codec.flush_buffers()

        with ThreadPoolExecutor(CORES) as pool:
            return sum(pool.map(work, range(1 if is_one_gop else CORES)))


def pipeline(video, side, batch_size=BATCH):
    fit = "letterbox" if side == 640 else "stretch"
    prepare = Resize(side, side, batch_size=batch_size, fit=fit)
    prepare |= Format(layout="nchw", mean=MEAN, std=STD)

    async def consume():
        count = 0
        async with (Decode(video) | prepare).open() as batches:
            async for batch in batches:
                count += len(batch)
                del batch
        return count

    return asyncio.run(consume())


def report_lean(videos, rounds):
    found = {"224": [], "640": [], "ones": []}
    for video in videos:
        works = {"ours": partial(pipeline, video, 224), "lean": partial(lean_loop, video, 224)}
        small = race(works | {"ones": partial(pipeline, video, 224, 1)}, rounds)
        works = {"ours": partial(pipeline, video, 640), "lean": partial(lean_loop, video, 640)}
        large = race(works, rounds)
        ratios = {
            "224": ratio(small["ours"], small["lean"]),
            "640": ratio(large["ours"], large["lean"]),
            "ones": ratio(small["ours"], small["ones"]),
        }
        for name, (median, _) in ratios.items():
            found[name].append(median)
        print(
            f"{Path(video).stem}: {ratios['224'][1]} of the lean loop's speed at 224, and "
            f"{ratios['640'][1]} at 640; batches of one take {ratios['ones'][1]} times as long"
        )
    large, ones = (statistics.geometric_mean(found[name]) for name in ("640", "ones"))
    print(f"at 224, at least 0.9 on each: {verdict(min(found['224']) >= 0.9)}")
    print(f"at 640, {large:.2f} as a geometric mean; at least 0.88: {verdict(large >= 0.88)}")
    print(f"batches of one, {ones:.2f}; at most 1.15: {verdict(ones <= 1.15)}")


def plain_pyav(video):
    with av.open(video) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return sum(1 for _ in container.decode(video=0))


def whole_slice(video, transform):
    with VideoReader(video, transform=transform) as reader:
        return len(reader[:])


def report_tiny(videos, rounds):
    """With 32x32 pictures, nearly all of the time is Python's, and holds the interpreter's lock."""
    with tempfile.TemporaryDirectory() as folder:
        video = str(Path(folder, "tiny.mp4"))
        making = "-f lavfi -i testsrc2=s=32x32 -frames:v 18000 -c:v libx264 -g 60 -pix_fmt yuv420p"
        subprocess.run(["ffmpeg", "-v", "error", *making.split(), video], check=True)
        trials = {
            "batches of 8": (partial(pipeline, video, 16), 4.5),
            "batches of 1": (partial(pipeline, video, 16, 1), 15),
            "video[:]": (partial(whole_slice, video, None), 3.5),
            "video[:], resized": (partial(whole_slice, video, Resize(16, 16)), 3.5),
        }
        works = {name: work for name, (work, _) in trials.items()}
        rates = race(works | {"plain": partial(plain_pyav, video)}, rounds, time.process_time)
    print(f"plain PyAV: {1e6 / statistics.median(rates['plain']):.0f} µs of CPU a frame")
    for name, (_, most) in trials.items():
        median, text = ratio(rates["plain"], rates[name])
        micros = 1e6 / statistics.median(rates[name])
        print(f"{name}: {micros:.0f} µs, {text} of that; at most {most}: {verdict(median <= most)}")


def main():
    reports = {"tiny": report_tiny, "lean": report_lean}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", help="8-bit H.264 MP4 files in 16:9, with closed GOPs")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=reports)
    args = parser.parse_args()
    print(f"{machine()}, PyAV {av.__version__}, kernels {kernels.implementations()}")
    for name, report in reports.items():
        if args.only in (None, name):
            report(args.videos, args.rounds)


if __name__ == "__main__":
    main()
