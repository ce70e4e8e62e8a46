"""Races random access against bare decoding and torchcodec, by CPU time on one thread.

"Bare" is PyAV seeking and decoding only what is needed, with unreferenced frames skipped, and
converting nothing. It is told each frame's timestamp and keyframe for nothing. Each contestant has
a process of its own, and they take turns.
"""

import argparse
import bisect
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from harness import machine, peak_megabytes, ratio

SIDE, FRAMES, STRIDE = 224, 16, 4
CLIPS = {
    "256p H.264": "-vf scale=-2:256 -c:v libx264",
    "720p H.264": "-vf scale=-2:720 -c:v libx264",
    "1080p HEVC": "-c:v libx265 -preset fast -x265-params log-level=none",
    "480p AV1, keyframe every 2": "-t 6 -s 640x480 -c:v libaom-av1 -b:v 2M -cpu-used 8 -g 2",
    "480p H.264, keyframe every 2": "-t 6 -s 640x480 -c:v libx264 -g 2",
}


def bare_frames(container, clip, indices):
    stream = container.streams.video[0]
    codec, stamps = stream.codec_context, clip["stamps"]
    wanted = {stamps[index] for index in indices}
    container.seek(stamps[clip["keys"][bisect.bisect(clip["keys"], indices[0]) - 1]], stream=stream)
    for packet in container.demux(stream):
        if codec.name != "libdav1d":
            codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        wanted -= {frame.pts for frame in packet.decode()}
        if not wanted:
            return len(indices)
    raise SystemExit("bare decoding missed a frame")


def bare(clip, reads, reopens):
    import av

    def opened():
        container = av.open(clip["path"])
        container.streams.video[0].codec_context.thread_count = 1
        return container

    if not reopens:
        container = opened()
        return lambda: sum(bare_frames(container, clip, indices) for indices in reads)

    def run():
        count = 0
        for indices in reads:
            with opened() as container:
                count += bare_frames(container, clip, indices)
        return count

    return run


def streamkit(clip, reads, reopens):
    from stages import Resize, VideoReader

    if not reopens:
        video = VideoReader(clip["path"], threads=1)
        return lambda: sum(len(video.frames(indices)) for indices in reads)

    def run():
        count = 0
        for indices in reads:
            with VideoReader(clip["path"], transform=Resize(SIDE, SIDE), threads=1) as video:
                count += len(video.frames(indices))
        return count

    return run


def torchcodec(clip, reads, reopens, mode="approximate"):
    import torch
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    torch.set_num_threads(1)
    settings = {"num_ffmpeg_threads": 1, "seek_mode": mode}
    if not reopens:
        video = VideoDecoder(clip["path"], dimension_order="NHWC", **settings)
        return lambda: sum(len(video.get_frames_at(indices).data) for indices in reads)
    settings["transforms"] = [Resize((SIDE, SIDE))]
    return lambda: sum(
        len(VideoDecoder(clip["path"], **settings).get_frames_at(indices).data) for indices in reads
    )


def torchcodec_exact(clip, reads, reopens):
    return torchcodec(clip, reads, reopens, "exact")


def probing(clip, reads, _):
    from stages import probe

    return lambda: sum(probe(clip["path"]).width > 0 for _ in reads)


def plain_open(clip, reads, _):
    import av

    return lambda: sum(av.open(clip["path"]).close() is None for _ in reads)


def serve():
    """Answer each order with the CPU seconds that it took. The first run of one only warms up."""
    runs = {}
    for line in sys.stdin:
        if line not in runs:
            name, *arguments = json.loads(line)
            runs[line] = globals()[name](*arguments)
            runs[line]()
        started = time.process_time()
        count = runs[line]()
        print(json.dumps([count, time.process_time() - started]), flush=True)


class Worker:
    def __init__(self, python, **environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        command = [python, __file__, "--serve"]
        self.process = subprocess.Popen(command, env=os.environ | environment, **pipes)

    def milliseconds(self, name, clip, reads, reopens):
        print(json.dumps([name, clip, reads, reopens]), file=self.process.stdin)
        count, seconds = json.loads(self.process.stdout.readline() or sys.exit(f"{name} failed"))
        assert count == sum(map(len, reads))
        return 1000 * seconds / len(reads)


def in_turn(entries, rounds):
    """Return the milliseconds of each entry, which is a worker and its order, in each round."""
    times, names = {name: [] for name in entries}, list(entries)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            worker, *order = entries[name]
            times[name].append(worker.milliseconds(*order))
    return times


def describe(path, with_stamps=True):
    import av

    with av.open(str(path)) as container:
        packets = container.demux(video=0) if with_stamps else ()
        shown = sorted((packet.pts, packet.is_keyframe) for packet in packets if packet.size)
    keys = [n for n, (_, is_key) in enumerate(shown) if is_key]
    return {"path": str(path), "stamps": [stamp for stamp, _ in shown], "keys": keys}


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", *map(str, arguments)], check=True)


def made(path, *arguments):
    if not path.exists():
        ffmpeg(*arguments, path)
    return path


def clips_from(first, count, chance):
    starts = [first + chance.randrange(count - FRAMES * STRIDE) for _ in range(6)]
    return [list(range(start, start + FRAMES * STRIDE, STRIDE)) for start in starts]


def report_reads(video, folder, workers, rounds):
    print("| Work | Ours, ms | Against bare | torchcodec against us |\n|---|---|---|---|")
    for name, coding in CLIPS.items():
        path = made(folder / f"{name}.mp4", "-i", video, "-an", *coding.split())
        clip, chance, reopens = describe(path), random.Random(0), "every 2" not in name
        count = len(clip["stamps"])
        reads = [[chance.randrange(count)] for _ in range(60)]
        reads = clips_from(0, count, chance) if reopens else reads
        entries = {each: (worker, each, clip, reads, reopens) for each, worker in workers.items()}
        times = in_turn(entries, rounds)
        ours, peers = times["streamkit"], [times[n] for n in times if n.startswith("torchcodec")]
        peer = ratio(min(peers, key=statistics.median), ours)[1] if peers else "not run"
        cells = name, f"{statistics.median(ours):.1f}", ratio(ours, times["bare"])[1], peer
        print(f"| {' | '.join(cells)} |", flush=True)


def report_probe(video, worker, rounds):
    clip, reads = describe(video, with_stamps=False), [[0]] * 20
    times = in_turn({n: (worker, n, clip, reads, True) for n in ("probing", "plain_open")}, rounds)
    share = ratio(times["probing"], times["plain_open"])[1]
    print(f"probe: {statistics.median(times['probing']):.1f} ms, {share} of a plain av.open")


def report_length(folder, worker, rounds):
    """The long file is the short one over and over, so the same frames are decoded in both."""
    short = folder / "256p H.264.mp4"
    count = len(describe(short)["stamps"])
    times_over = 2 * 3600 * 25 // count
    long = made(folder / "long.mp4", "-stream_loop", times_over - 1, "-i", short, "-c", "copy")
    firsts = {short: 0, long: (times_over - 2) * count}
    for reopens in (False, True):
        entries = {
            path: (
                worker,
                "streamkit",
                describe(path, with_stamps=False),
                clips_from(first, count, random.Random(0)),
                reopens,
            )
            for path, first in firsts.items()
        }
        times = in_turn(entries, rounds)
        work = "opening and a read" if reopens else "a read"
        print(f"two hours against {count} frames, {work}: {ratio(times[long], times[short])[1]}")


def memory_over_result(video):
    from stages import VideoReader

    before = peak_megabytes()
    with VideoReader(video) as reader:
        frames = reader[:]
    return peak_megabytes() - before - frames.nbytes / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path, help="1080p H.264 at 25 frames a second")
    parser.add_argument("--peers", type=Path, help="an environment that has torchcodec")
    parser.add_argument("--clips", type=Path, help="keep the clips that are made in this folder")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve()
    print(machine())
    workers = {name: Worker(sys.executable) for name in ("streamkit", "bare")}
    if args.peers:
        peer = Worker(args.peers / "bin" / "python", LD_LIBRARY_PATH=str(args.peers / "lib"))
        workers |= {"torchcodec": peer, "torchcodec_exact": peer}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = args.clips or Path(scratch)
            folder.mkdir(exist_ok=True)
            report_reads(args.video, folder, workers, args.rounds)
            report_probe(args.video, workers["streamkit"], args.rounds)
            report_length(folder, workers["streamkit"], args.rounds)
    finally:
        for worker in set(workers.values()):
            worker.process.communicate()
    print(f"peak memory of video[:] over its result: {memory_over_result(args.video):.0f} MB")
    return None


if __name__ == "__main__":
    main()
