"""Races streamkit against its peers, each in its own process, in turn.

A heat finds each peer's best settings for a job, and checks its frames. Then all run in turn. After
one round the three fastest peers stay in, after two the two fastest, and after four the fastest.
A peer that cannot do a job is left out of it, and the report says so.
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

KINDS = ("one file", "other codecs", "eight files", "sampling", "memory")
YARDSTICKS = ("decode-only", "limit")
CODINGS = {
    "HEVC": "-c:v libx265 -preset veryfast -x265-params log-level=none:keyint=30",
    "10-bit HEVC": "-c:v libx265 -preset veryfast -x265-params log-level=none:keyint=30 "
    "-pix_fmt yuv420p10le",
    "AV1": "-c:v libsvtav1 -preset 10 -g 30",
}
# The number of peers that stay in from each of these rounds on.
STAYING = {1: 3, 2: 2, 4: 1}


class CannotError(Exception):
    """A contestant failed, or gave other frames."""


class Worker:
    def __init__(self, name, homes):
        self.name, environment = name, dict(os.environ)
        python = homes[name] / "bin" / "python" if name in PEERS else sys.executable
        if name in ("SPDL", "torchcodec"):
            environment["LD_LIBRARY_PATH"] = str(homes[name] / "lib")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        script = Path(__file__).with_name("worker.py")
        self.process = subprocess.Popen([python, script], env=environment, **pipes)

    def run(self, job, settings, thumbnails=None):
        fields = {key: job[key] for key in ("clips", "side", "sampling", "wanted")}
        order = {"name": self.name, "settings": settings, "thumbnails": thumbnails, **fields}
        print(json.dumps(order), file=self.process.stdin)
        answer = json.loads(self.process.stdout.readline() or sys.exit(f"{self.name} failed"))
        if "error" in answer:
            raise CannotError(answer["error"][:200])
        if answer["frames"] != job["frames"]:
            raise CannotError(f"it gave {answer['frames']} of {job['frames']} frames")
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


def transcoded(video, folder):
    """Return the first 240 frames of `video` in each of the other codings."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, options in CODINGS.items():
        if not (path := folder / f"{video.stem} {name}.mp4").exists():
            command = ["ffmpeg", "-v", "error", "-i", video, "-an", "-frames:v", "240"]
            subprocess.run([*command, *options.split(), path], check=True, capture_output=True)
        yield path


def jobs_of(kind, clips, sides):
    def job(name, clips, side, sampling=None, wanted=None):
        frames = len(wanted) if wanted else sum(len(clip["stamps"]) for clip in clips)
        fields = {"sampling": sampling or {}, "wanted": wanted, "frames": frames}
        return {"kind": kind, "name": name, "clips": clips, "side": side, **fields}

    if kind == "eight files":  # the largest first, which suits a pool
        eight = sorted((clips * 8)[:8], key=lambda c: -len(c["stamps"]) * c["width"] * c["height"])
        yield from (job(f"to {side}", eight, side) for side in sides)
        return
    for clip in clips:
        name, stamps = Path(clip["path"]).stem, clip["stamps"]
        if kind != "sampling":
            wanted_sides = [224] if kind == "other codecs" else sides
            yield from (job(f"{name} to {side}", [clip], side) for side in wanted_sides)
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


def check_frames(ours, theirs):
    """Filters differ, so compare small pictures, and require that no shift in time fits better."""
    levels = 255 * STD[:, None, None]
    ours, theirs = ours * levels, theirs * levels
    error = abs(ours - theirs).mean()
    steps = np.diff(ours, axis=0), np.diff(theirs, axis=0)
    misfits = [abs(np.roll(steps[0], shift, 0) - steps[1]).mean() for shift in (0, -1, 1)]
    if error > 3 or misfits[0] > min(misfits):
        raise CannotError(f"it gave other frames: off by {error:.1f}")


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


def heat(worker, job, pictures):
    """Return the worker's best settings, and check its frames against streamkit's."""
    choices = settings_of(worker.name, job)
    best = choices[0] if len(choices) == 1 else min(choices, key=timer(worker, job))
    if worker.name in YARDSTICKS:
        worker.run(job, best)  # This warms it up.
    elif len(job["clips"]) == 1:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            worker.run(job, best, file.name)
            pictures[worker.name] = np.load(file.name)
        check_frames(pictures["streamkit"], pictures[worker.name])
    return best


def race(job, workers, rounds):
    is_whole = len(job["clips"]) == 1 and not job["wanted"]
    best, pictures, cannot = {}, {}, {}
    for name in (name for name in workers if is_whole or name not in YARDSTICKS):
        try:
            best[name] = heat(workers[name], job, pictures)
        except CannotError as error:
            if name not in PEERS:
                raise
            cannot[name] = str(error)
    names = list(best)
    runs = {name: [] for name in names}
    for turn in range(rounds):
        if turn in STAYING:
            peers = sorted(set(names) & set(PEERS), key=lambda n: median(runs[n], "seconds"))
            names = [name for name in names if name not in peers[STAYING[turn] :]]
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[name].append(workers[name].run(job, best[name]))
    return {"settings": best, "runs": runs, "cannot": cannot}


def weigh(job, names, homes):
    """Peak memory takes a new process for each run."""
    runs = {name: [] for name in names}
    for name in [*names] * 3:
        worker = Worker(name, homes)
        runs[name].append(worker.run(job, settings_of(name, job)[0]))
        worker.close()
    return {"runs": runs}


def median(runs, field):
    return statistics.median(run[field] for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", type=Path, help="MP4 files; the first is transcoded")
    parser.add_argument("--peers", type=Path, required=True, help="the peers' environment")
    parser.add_argument("--torchcodec", type=Path, required=True, help="torchcodec's own")
    parser.add_argument("--nelux", type=Path, required=True, help="nelux's own")
    parser.add_argument("--clips", type=Path, required=True, help="where transcoded clips are kept")
    parser.add_argument("--sides", type=int, nargs="+", choices=(224, 640), default=[224, 640])
    parser.add_argument("--out", type=Path, required=True, help="where the results go, as JSON")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--against", choices=PEERS, nargs="+", default=list(PEERS))
    args = parser.parse_args()
    clips, jobs, results = list(map(describe, args.videos)), [], []
    for kind in args.only:
        others = map(describe, transcoded(args.videos[0], args.clips))
        jobs += jobs_of(kind, list(others) if kind == "other codecs" else clips, args.sides)
    homes = dict.fromkeys(PEERS, args.peers) | {"torchcodec": args.torchcodec, "nelux": args.nelux}
    workers = {name: Worker(name, homes) for name in ("streamkit", *YARDSTICKS, *args.against)}
    try:
        for job in jobs:
            print(f"{job['kind']}: {job['name']}", file=sys.stderr)
            if job["kind"] == "memory":  # PyAV needs the least.
                found = weigh(job, ["streamkit", "PyAV"], homes)
            else:
                found = race(job, workers, args.rounds)
            results.append({"kind": job["kind"], "name": job["name"], **found})
            args.out.write_text(json.dumps(results))
    finally:
        for worker in workers.values():
            worker.close()


if __name__ == "__main__":
    main()
