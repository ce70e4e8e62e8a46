"""How fast planning is, and how close its throughput comes to that of real runs."""

import argparse
import asyncio
import statistics
import time

import av
from harness import machine, verdict

from stages import Concat, Decode, Format, Resize, Synthetic
from streamkit import Fork, Merge
from streamkit.planning import calibrate, plan


def calibration(source):
    view = Resize(224, 224, batch_size=8) | Format()
    return source | Fork(view, view) | Concat()


PIPELINES = {
    "224x224 float32": lambda s: s | Resize(224, 224, batch_size=8) | Format(layout="nchw"),
    "1280x720 float32": lambda s: s | Resize(1280, 720, batch_size=4) | Format(),
    "two videos, 640x640 letterboxed": lambda s: (
        Merge(s, s) | Resize(640, 640, batch_size=8, fit="letterbox") | Format()
    ),
    "three views joined": lambda s: (
        s | Fork(*[Resize(416, 416, batch_size=4) | Format()] * 3) | Concat()
    ),
}


def report_speed(rounds):
    cameras = Merge(*[Synthetic(1920, 1080, seconds=60, live=True)] * 16)
    pipeline = cameras | Resize(224, 224, batch_size=8, cores=4) | Format(dtype="float16")
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        frames = plan(pipeline, "mlu").stats["consumer"].consumed
        times.append(time.perf_counter() - started)
    median = statistics.median(times)
    print(f"a minute of 16 cameras, {frames} frames, in {median:.1f} s: {verdict(median < 10)}")


def report_accuracy(video, rounds):
    with av.open(video) as container:
        stream = container.streams.video[0]
        width, height, frames = (
            stream.codec_context.width,
            stream.codec_context.height,
            stream.frames,
        )
    stand_in = Synthetic(width, height, seconds=frames, fps=1)
    errors = {name: [] for name in PIPELINES}
    for _ in range(rounds):  # the machine's speed drifts, so each round calibrates afresh
        profile = asyncio.run(calibrate(calibration(Decode(video))))
        for name, build in PIPELINES.items():
            stats = asyncio.run(build(Decode(video)).run())
            measured = stats["consumer"].consumed / stats.elapsed
            errors[name].append(plan(build(stand_in), profile).rate / measured - 1)
    for name, each in errors.items():
        median = statistics.median(each)
        spread = f"{min(each):+.0%} to {max(each):+.0%}"
        print(f"{name}: predicted {median:+.0%} ({spread}): {verdict(abs(median) <= 0.2)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", help="an MP4 file")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(machine())
    report_speed(min(args.rounds, 3))
    report_accuracy(args.video, args.rounds)


if __name__ == "__main__":
    main()
