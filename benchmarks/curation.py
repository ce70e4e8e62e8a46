"""examples/curate.py without its model, against PySceneDetect and the ffmpeg program in a pool.

Both cut every shot of two seconds or more, with its sound, at libx264's own settings. Our time
includes the start of Ray.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import scenedetect
from films import films_of
from harness import machine, race, ratio, verdict

from tests.support import ROOT
from tests.support.cluster import private_environment

KEEP_ALL = "--no-model --brightness 0 --sharpness 0 --motion 0 --similarity 2"


def ours(films, done):
    with private_environment(), tempfile.TemporaryDirectory() as output:
        example = sys.executable, ROOT / "examples" / "curate.py", films[0].parent
        subprocess.run(
            [*example, "--output", output, *KEEP_ALL.split()], capture_output=True, check=True
        )
        facts = []
        for shard in Path(output, "shards").iterdir():
            with tarfile.open(shard) as tar:
                facts += [
                    json.load(tar.extractfile(each)) for each in tar if each.name.endswith("json")
                ]
    copied, frames = (sum(each[name] for each in facts) for name in ("copied", "frames"))
    done["ours"] = f"{len(facts)} clips of {frames} frames, {copied} of them copied"
    return len(films)


def theirs(films, done):
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.Pool(cores) as pool, tempfile.TemporaryDirectory() as output:
        shots = [shot for each in pool.map(shots_of, films, 1) for shot in each]
        pool.map(partial(cut, output), shots, 1)
    done["theirs"] = f"{len(shots)} clips of {sum(frames for *_, frames in shots)} frames"
    return len(films)


def shots_of(film):
    scenes = scenedetect.detect(str(film), scenedetect.AdaptiveDetector(), start_in_scene=True)
    shots = [(film, a.seconds, b.seconds - a.seconds, b.frame_num - a.frame_num) for a, b in scenes]
    return [shot for shot in shots if shot[2] >= 2]


def cut(output, shot):
    film, start, seconds, _ = shot
    source = "-threads", 1, "-ss", start, "-i", film, "-t", seconds
    target = "-c:v", "libx264", "-threads", 1, "-c:a", "aac", f"{output}/{film.stem}-{start}.mp4"
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *map(str, source + target)], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+", help="videos of one shot each, to make films of")
    parser.add_argument("--films", default="build/films", help="the folder that keeps those")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    films, done = [path for path, _ in films_of(args.videos, args.films, 5)], {}
    rates = race(
        {work.__name__: partial(work, films, done) for work in (ours, theirs)}, args.rounds
    )
    print(f"{machine()}, PySceneDetect {scenedetect.__version__}")
    for name, text in done.items():
        print(f"{name}: {len(films) / statistics.median(rates[name]):.0f} s for {text}")
    median, text = ratio(rates["ours"], rates["theirs"])
    print(f"{text} times as fast; at least 1.5: {verdict(median >= 1.5)}")


if __name__ == "__main__":
    main()
