"""Races streamkit against its peers, each in its own process, in turn.

A heat finds each peer's best settings for a job, and checks its frames. Then all run in turn. After
two rounds the two fastest peers stay in, and after four the fastest.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from contestants import PEERS, STD

KINDS = ("one file", "eight files", "sampling", "memory")


class Worker:
    def __init__(self, name, peers):
        self.name, environment = name, dict(os.environ)
        python = sys.executable
        if name not in ("streamkit", "decode-only"):
            python = peers / "bin" / "python"
        if name == "SPDL":
            environment["LD_LIBRARY_PATH"] = str(peers / "lib")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        script = Path(__file__).with_name("worker.py")
        self.process = subprocess.Popen([python, script], env=environment, **pipes)

    def run(self, job, settings, thumbnails=None):
        fields = {key: job[key] for key in ("clips", "side", "sampling", "wanted")}
        order = {"name": self.name, "settings": settings, "thumbnails": thumbnails, **fields}
        print(json.dumps(order), file=self.process.stdin)
        answer = json.loads(self.process.stdout.readline() or sys.exit(f"{self.name} failed"))
        if answer["frames"] != job["frames"]:
            sys.exit(f"{self.name} gave {answer['frames']} of {job['frames']} frames")
        return answer

    def close(self):
        self.process.communicate()


def describe(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        packets = sorted((p.pts, p.is_keyframe) for p in container.demux(stream) if p.size)
        return {
            "path": str(path.absolute()),
            "width": stream.codec_context.width,
            "height": stream.codec_context.height,
            "stamps": [stamp for stamp, _ in packets],
            "keys": [n for n, (_, is_key) in enumerate(packets) if is_key],
            "tick": [stream.time_base.numerator, stream.time_base.denominator],
        }


def jobs_of(kind, clips):
    def job(name, clips, side, sampling=None, wanted=None):
        frames = len(wanted) if wanted else sum(len(clip["stamps"]) for clip in clips)
        fields = {"sampling": sampling or {}, "wanted": wanted, "frames": frames}
        return {"kind": kind, "name": name, "clips": clips, "side": side, **fields}

    if kind == "eight files":  # the largest first, which suits a pool
        eight = sorted((clips * 8)[:8], key=lambda c: -len(c["stamps"]) * c["width"] * c["height"])
        yield from (job(f"to {side}", eight, side) for side in (224, 640))
        return
    for clip in clips[:1] if kind == "memory" else clips:
        name, stamps = Path(clip["path"]).stem, clip["stamps"]
        if kind != "sampling":
            yield from (job(f"{name} to {side}", [clip], side) for side in (224, 640))
            continue
        seconds = [int((stamp - stamps[0]) * Fraction(*clip["tick"])) for stamp in stamps]
        ticks = [seconds.index(second) for second in sorted(set(seconds))]
        spread = [int(Fraction(n * (len(stamps) - 1), 7) + Fraction(1, 2)) for n in range(8)]
        yield job(f"{name}, 1 a second", [clip], 224, {"fps": 1}, ticks)
        yield job(f"{name}, 8 frames", [clip], 224, {"count": 8}, spread)


def settings_of(name, job):
    if name not in PEERS:
        return [{}]
    ways = [{"threads": 0}, {"threads": 1}]
    if job["kind"] == "eight files":
        ways = [{"threads": 1, "pool": "thread"}, {"threads": 1, "pool": "process"}]
    elif job["wanted"] and name in ("PyAV", "OpenCV"):
        ways = [way | {"seek": seek} for way in ways for seek in (False, True)]
    elif not job["wanted"]:  # one thread cannot win on a whole file
        ways = ways[:1]
    return [a | b for a, b in itertools.product(ways, PEERS[name][1])]


def check_frames(name, job, ours, theirs):
    """Filters differ, so compare small pictures, and require that no shift in time fits better."""
    levels = 255 * STD[:, None, None]
    ours, theirs = ours * levels, theirs * levels
    error = abs(ours - theirs).mean()
    steps = np.diff(ours, axis=0), np.diff(theirs, axis=0)
    misfits = [abs(np.roll(steps[0], shift, 0) - steps[1]).mean() for shift in (0, -1, 1)]
    if error > 3 or misfits[0] > min(misfits):
        sys.exit(f"{name} gave other frames on {job['name']}: off by {error:.1f}, {misfits}")


def timer(worker, job):
    """Return a function that times some settings. Of eight files, it takes each second one."""
    clips = job["clips"][::2]
    if len(clips) > 1:
        job = job | {"clips": clips, "frames": sum(len(clip["stamps"]) for clip in clips)}

    def seconds(settings):
        if "pool" in settings:  # start it
            worker.run(
                job | {"clips": clips[-1:] * 2, "frames": 2 * len(clips[-1]["stamps"])}, settings
            )
        times = [worker.run(job, settings)["seconds"]]
        while sum(times) < 0.4 and len(times) < 3:
            times.append(worker.run(job, settings)["seconds"])
        return min(times)

    return seconds


def race(job, workers, rounds):
    names = [name for name in workers if name != "decode-only" or job["kind"] == "one file"]
    best, pictures = {}, {}
    for name in names:
        worker, choices = workers[name], settings_of(name, job)
        best[name] = choices[0] if len(choices) == 1 else min(choices, key=timer(worker, job))
        if len(job["clips"]) == 1 and name != "decode-only":
            with tempfile.NamedTemporaryFile(suffix=".npy") as file:
                worker.run(job, best[name], file.name)
                pictures[name] = np.load(file.name)
            check_frames(name, job, pictures["streamkit"], pictures[name])
    runs = {name: [] for name in names}
    for turn in range(rounds):
        if turn in (2, 4):
            peers = sorted(set(names) & set(PEERS), key=lambda n: median(runs[n], "seconds"))
            names = [name for name in names if name not in peers[4 // turn :]]
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[name].append(workers[name].run(job, best[name]))
    return {"settings": best, "runs": runs}


def weigh(job, names, peers):
    """Peak memory takes a new process for each run."""
    runs = {name: [] for name in names}
    for name in [*names] * 3:
        worker = Worker(name, peers)
        runs[name].append(worker.run(job, settings_of(name, job)[0]))
        worker.close()
    return {"runs": runs}


def median(runs, field):
    return statistics.median(run[field] for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path, help="MP4 files; the first is weighed")
    parser.add_argument("--peers", type=Path, required=True, help="the peers' environment")
    parser.add_argument("--out", type=Path, required=True, help="where the results go, as JSON")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--against", choices=PEERS, nargs="+", default=list(PEERS))
    args = parser.parse_args()
    clips, results = list(map(describe, args.videos)), []
    names = ["streamkit", "decode-only", *args.against]
    workers = {name: Worker(name, args.peers) for name in names}
    try:
        for job in itertools.chain(*(jobs_of(kind, clips) for kind in args.only)):
            print(f"{job['kind']}: {job['name']}", file=sys.stderr)
            if job["kind"] == "memory":
                found = weigh(job, names, args.peers)
            else:
                found = race(job, workers, args.rounds)
            results.append({"kind": job["kind"], "name": job["name"], **found})
            args.out.write_text(json.dumps(results))
    finally:
        for worker in workers.values():
            worker.close()


if __name__ == "__main__":
    main()
