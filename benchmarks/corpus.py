"""200 short clips on a local Ray cluster, against one local pipeline and against plain readers.

It needs the repository's root on PYTHONPATH. A first round starts Ray's workers, and is not timed.
"""

import argparse
import asyncio
import itertools
import json
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from harness import machine, race, ratio, verdict

from benchmarks.race.contestants import BATCH, MEAN, PEERS, STD
from stages import Decode, Format, Infer, Resize
from streamkit import Merge
from tests.support.cluster import local_cluster

PREPARE = Resize(224, 224, batch_size=BATCH) | Format(layout="nchw", mean=MEAN, std=STD)
# PyAV is faster with planar RGB than with packed.
READERS = {"PyAV": ("PyAV", {"planar": True}), "decord": ("decord", {})}


def write_clips(videos, folder, count, frames):
    """Copy `frames` packets from each of the videos' keyframes in turn."""
    paths = []
    for n in range(count):
        paths.append(str(Path(folder, f"{n:03}.mp4")))
        with av.open(videos[n % len(videos)]) as old, av.open(paths[-1], "w") as new:
            packets = [packet for packet in old.demux(video=0) if packet.size]
            keys = [at for at, packet in enumerate(packets[:-frames]) if packet.is_keyframe]
            start = keys[n // len(videos) % len(keys)]
            stream = new.add_stream_from_template(old.streams.video[0])
            for packet in packets[start : start + frames]:
                packet.stream = stream
                new.mux(packet)
    return paths


def small_model(array):
    """It costs next to nothing, and returns as much as an embedding: 588 numbers a frame."""
    return array[:, :, ::16, ::16].reshape(len(array), -1).copy()


def plain_reader(batch, peer, settings, model):
    scale, bias = (np.float32(values)[:, None, None] for values in (1 / (255 * STD), -MEAN / STD))
    for path in json.loads(batch["item"][0]):
        pictures = PEERS[peer][0]({"path": path}, (224, 224), None, threads=1, **settings)
        results, array = [], None
        while True:
            if array is None or model is None:  # Ray keeps what it is given
                array = np.empty((BATCH, 3, 224, 224), np.float32)
            count = 0
            for count, picture in enumerate(itertools.islice(pictures, BATCH), 1):
                for plane, out, times, plus in zip(
                    picture, array[count - 1], scale, bias, strict=True
                ):
                    np.multiply(plane, times, out=out)
                    out += plus
            if not count:
                break
            if model is None:
                yield {"source": [path] * count, "array": array[:count]}
            else:
                results.append(model(array[:count]))
        if results:
            rows = np.concatenate(results)
            yield {"source": [path] * len(rows), "array": rows}


def rows_in(dataset):
    """Take every block in the driver, as a consumer would."""
    return sum(map(len, dataset.iter_batches(batch_size=None, batch_format="pyarrow")))


def report(ray, paths, model, rounds):
    from stages.corpus._datasource import in_groups
    from stages.ray import read_videos

    stages = PREPARE if model is None else PREPARE | Infer(model)
    cores = len(os.sched_getaffinity(0))

    async def local():
        """More files at a time than cores are no faster."""
        frames = 0
        async with (Merge(*map(Decode, paths), concurrency=cores) | stages).open() as run:
            async for batch in run:
                frames += len(batch)
                del batch
        return frames

    def plain(peer, settings):
        """It has the same tasks, which are the fastest division that we found."""
        groups = [json.dumps(group) for group in in_groups(paths, 1, None)]
        dataset = ray.data.from_items(groups, override_num_blocks=len(groups))
        return rows_in(dataset.map_batches(plain_reader, fn_args=(peer, settings, model)))

    contestants = {"read_videos": lambda: rows_in(read_videos(paths, stages))}
    contestants["local"] = lambda: asyncio.run(local())
    for name, reader in READERS.items():
        contestants[f"Ray with {name}"] = lambda reader=reader: plain(*reader)
    rates = race(contestants, rounds)
    ours = rates.pop("read_videos")
    print(f"  read_videos: {statistics.median(ours):.0f} frames a second")
    for name, theirs in rates.items():
        median, text = ratio(ours, theirs)
        least = {"local": 0.8, "Ray with PyAV": 1.25}.get(name)
        met = verdict(median > 1 if least is None else median >= least)
        print(f"  against {name} ({statistics.median(theirs):.0f}): {text}, {met}", flush=True)


def report_driver(ray, path):
    """What one task costs the driver's process, which is what bounds a large cluster."""
    from stages.ray import read_videos

    videos, before = [Decode(path, end=0.001)] * 4000, time.process_time()
    dataset = read_videos(videos, PREPARE | Infer(small_model), override_num_blocks=250)
    tasks = dataset.materialize().num_blocks()
    spent = (time.process_time() - before) / tasks
    print(f"the driver: {spent * 1000:.1f} ms of CPU for each of {tasks} tasks of 16 videos")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", help="MP4 files to cut the clips from")
    parser.add_argument("--clips", type=int, default=200)
    parser.add_argument("--frames", type=int, default=60, help="in each clip")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["small", "tensors", "driver"])
    args = parser.parse_args()

    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        paths = write_clips(args.videos, folder, args.clips, args.frames)
        with local_cluster(len(os.sched_getaffinity(0)), memory=4 * 2**30) as ray:
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            for name, model in [("small", small_model), ("tensors", None)]:
                if args.only in (None, name):
                    print(f"{len(paths)} clips, {name} results:")
                    report(ray, paths, model, args.rounds)
            if args.only in (None, "driver"):
                report_driver(ray, paths[-1])


if __name__ == "__main__":
    main()
