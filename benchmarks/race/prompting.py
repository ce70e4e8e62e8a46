"""Races `video_inputs` against Qwen2-VL's own processor with torchcodec, by CPU time.

Both take 2 frames a second, on all the cores or with --threads on fewer. Each has a process of its
own, and they take turns. The first round checks that they agree, and is not timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from harness import machine, peak_megabytes, ratio, resident_megabytes, verdict

FPS, KEY = 2, "pixel_values_videos"
LEAST_LEAD, MOST_MEGABYTES = 2.5, 150
LEVEL = 1 / 255 / 0.27  # One of 255 levels comes to about this, once it is normalised.


def streamkit():
    from stages import video_inputs

    return lambda path: video_inputs(
        {"video_processor_type": "Qwen2VLVideoProcessor"}, path, fps=FPS
    )


def transformers():
    import torchcodec  # noqa: F401 - Without it, the processor would try another decoder.
    from transformers import Qwen2VLVideoProcessor

    processor = Qwen2VLVideoProcessor(do_sample_frames=True, cap_pixels_per_frame=False)
    return lambda path: processor(videos=path, fps=FPS, return_tensors="pt")


def serve(name):
    """Answer each order with what it cost. The memory is right only in a process's first answer."""
    prepare = {"streamkit": streamkit, "transformers": transformers}[name]()
    for line in sys.stdin:
        path, keep_in = json.loads(line)
        before, started = resident_megabytes(), time.process_time()
        inputs = prepare(path)
        seconds, pixels = time.process_time() - started, np.asarray(inputs[KEY])
        answer = {
            "seconds": seconds,
            "output": pixels.nbytes / 1e6,
            "added": peak_megabytes() - before - pixels.nbytes / 1e6,
            "grid": inputs["video_grid_thw"].tolist(),
        }
        if keep_in:
            np.save(keep_in, pixels[::7])
        del inputs, pixels
        print(json.dumps(answer), flush=True)


class Worker(subprocess.Popen):
    def __init__(self, name, python=sys.executable, **environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        super().__init__([python, __file__, "--serve", name], env=os.environ | environment, **pipes)
        self.name = name

    def prepare(self, video, keep_in=None):
        print(json.dumps([str(video), keep_in]), file=self.stdin)
        return json.loads(self.stdout.readline() or sys.exit(f"{self.name} failed"))


def report(video, ours, theirs, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        kept = [os.path.join(scratch, f"{worker.name}.npy") for worker in (ours, theirs)]
        first, reference = ours.prepare(video, kept[0]), theirs.prepare(video, kept[1])
        if first["grid"] != reference["grid"]:
            sys.exit(f"the grids differ: {first['grid']} and {reference['grid']}")
        levels = np.abs(np.load(kept[0]) - np.load(kept[1])).mean() / LEVEL
    seconds = {ours: [], theirs: []}
    for turn in range(rounds):
        for worker in (ours, theirs) if turn % 2 else (theirs, ours):
            seconds[worker].append(worker.prepare(video)["seconds"])
    lead, shown = ratio(seconds[theirs], seconds[ours])
    cells = (
        video.stem,
        f"{first['output']:.0f}",
        *(f"{statistics.median(each):.2f}" for each in seconds.values()),
        f"{shown}: {verdict(lead >= LEAST_LEAD)}",
        f"{first['added']:.0f}: {verdict(first['added'] <= MOST_MEGABYTES)}",
        f"{levels:.2f}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return seconds[theirs], seconds[ours]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path)
    parser.add_argument(
        "--peers", type=Path, help="an environment with torchcodec and transformers"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, help="hold both to this many cores")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    if not args.videos or not args.peers:
        parser.error("give some videos, and --peers")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    print(machine())
    print("| Clip | Output, MB | Our CPU s | Theirs | Our lead | Our added MB | Levels apart |")
    print("|---" * 7 + "|")
    python, libraries = args.peers / "bin" / "python", str(args.peers / "lib")
    times = []
    with Worker("transformers", python, LD_LIBRARY_PATH=libraries) as theirs:
        for video in args.videos:
            with Worker("streamkit") as ours:  # A new process has no peak from the last video.
                times.append(report(video, ours, theirs, args.rounds))
    mean = statistics.geometric_mean(ratio(*each)[0] for each in times)
    print(f"the geometric mean of our leads: {mean:.2f}; {verdict(mean >= LEAST_LEAD)}")
    return None


if __name__ == "__main__":
    main()
