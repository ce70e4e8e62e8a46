"""How fast planning is, and how close its throughput comes to that of real runs."""

import argparse
import asyncio
import statistics
import time
from collections import Counter, defaultdict

import numpy as np
from harness import machine, verdict
from onnx import TensorProto, helper, numpy_helper

from stages import Concat, Decode, Format, Infer, Resize, Synthetic, probe
from streamkit import Fork, Merge
from streamkit.planning import calibrate, plan


def two_views(source):
    view = Resize(224, 224, batch_size=8) | Format()
    return source | Fork(view, view) | Concat()


def convolutions():
    """Return an ONNX model that takes several times as long for a frame as decoding does."""
    shapes = [(32, 3, 3, 3), (32, 32, 3, 3), (16, 32, 3, 3)]
    random = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(random.normal(0, 0.1, shape).astype(np.float32), f"w{n}")
        for n, shape in enumerate(shapes)
    ]
    nodes = [helper.make_node("Conv", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(3)]
    nodes.append(helper.make_node("GlobalAveragePool", ["x3"], ["scores"]))
    pixels = helper.make_tensor_value_info("x0", TensorProto.FLOAT, ("n", 3, 224, 224))
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "convolutions", [pixels], [scores], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return model.SerializeToString()


def with_model(source, batch_size=4):
    prepare = Resize(224, 224, batch_size=batch_size) | Format(layout="nchw")
    return source | prepare | Infer(convolutions())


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


def measure(pipeline):
    """Return the statistics of a real run, and the median age of its results."""

    async def run():
        async with pipeline.open() as batches:
            ages = [time.monotonic() - info.arrived async for b in batches for info in b.infos]
        return batches.stats(), statistics.median(ages)

    return asyncio.run(run())


def compare(build, real, stand_in, profile):
    stats, latency = measure(build(real.configure(name="video")))
    predicted = plan(build(stand_in.configure(name="video")), profile)
    return {
        "error": predicted.rate * stats.elapsed / stats["consumer"].consumed - 1,
        "bottlenecks": tuple(n.partition("#")[0] for n in (predicted.bottleneck, stats.bottleneck)),
        "dropped": (predicted.dropped, sum(stage.dropped for stage in stats.stages)),
        "latency": (predicted.latency_p50, latency),
    }


def report_accuracy(video, rounds):
    info, found = probe(video, exact=True), defaultdict(list)

    def stand_in(seconds=info.duration, **how):
        return Synthetic(info.width, info.height, seconds=seconds, fps=info.fps, **how)

    for _ in range(rounds):  # The machine's speed drifts, so each round calibrates afresh.
        profile = asyncio.run(calibrate(two_views(Decode(video))))
        for name, build in PIPELINES.items():
            found[name].append(compare(build, Decode(video), stand_in(), profile))
        profile = asyncio.run(calibrate(with_model(Decode(video, end=6), batch_size=2)))
        found["a model"].append(compare(with_model, Decode(video, end=6), stand_in(6), profile))
        cameras = Decode(video, end=6, live=True), stand_in(6, live=True)
        found["four cameras overload a model"].append(
            compare(lambda s: with_model(Merge(s, s, s, s)), *cameras, profile)
        )
    for name, each in found.items():
        errors = [one["error"] for one in each]
        median, spread = statistics.median(errors), f"{min(errors):+.0%} to {max(errors):+.0%}"
        print(f"{name}: predicted {median:+.0%} ({spread}): {verdict(abs(median) <= 0.15)}")
        print(f"  bottlenecks, planned and real: {dict(Counter(o['bottlenecks'] for o in each))}")
        dropped, latency = (np.median([o[k] for o in each], 0) for k in ("dropped", "latency"))
        if dropped.any():
            print(f"  dropped: {dropped[0]:.0f} planned, {dropped[1]:.0f} real")
            print(f"  median latency: {latency[0]:.2f} s planned, {latency[1]:.2f} s real")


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
