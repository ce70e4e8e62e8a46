"""`Shots` against PySceneDetect: how well they find known boundaries, and how fast they are."""

import argparse
import collections
import statistics
from functools import partial
from pathlib import Path

import scenedetect
from films import films_of
from harness import machine, race, ratio, verdict
from scenedetect import AdaptiveDetector, ContentDetector, SceneManager, open_video

from stages import Decode, Shots

# Each peer is given the best of these thresholds for the very films that it is judged on.
PEERS = {AdaptiveDetector: (2, 3, 5, 8), ContentDetector: (27, 45, 60, 75)}


def our_boundaries(video):
    with (Decode(video) | Shots()).open_blocking() as shots:
        return [shot.indices.start for shot in shots][1:]


def their_boundaries(kind, threshold, backend, video):
    manager = SceneManager()
    manager.add_detector(kind(threshold))
    manager.detect_scenes(open_video(str(video), backend=backend))
    return [start.frame_num for start, _ in manager.get_scene_list()][1:]


def score(films, find):
    """Return F1 within one frame, and that with the counts as text."""
    counts, hits, false = collections.Counter(), collections.Counter(), 0
    for path, truth in films:
        found = find(path)
        for frame, kind in truth:
            counts[kind] += 1
            if near := [n for n in found if abs(n - frame) <= 1]:
                found.remove(near[0])
                hits[kind] += 1
        false += len(found)
    f1 = 2 * hits.total() / (hits.total() + counts.total() + false)
    kinds = ", ".join(f"{hits[kind]} of {counts[kind]} {kind}s" for kind in sorted(counts))
    return f1, f"F1 {f1:.3f}: {kinds}, and {false} false"


def report_accuracy(films):
    ours, text = score(films, our_boundaries)
    print(f"Shots: {text}")
    for kind, thresholds in PEERS.items():
        scores = {n: score(films, partial(their_boundaries, kind, n, "opencv")) for n in thresholds}
        theirs, text = scores[threshold := max(scores, key=scores.get)]
        print(f"{kind.__name__}({threshold}): {text}; we are above it: {verdict(ours > theirs)}")


def report_speed(videos, rounds):
    def theirs(video, backend):
        their_boundaries(AdaptiveDetector, 3, backend, video)
        return 1

    def ours(video):
        our_boundaries(video)
        return 1

    medians = []
    for video in videos:
        peers = {backend: partial(theirs, video, backend) for backend in ("opencv", "pyav")}
        rates = race(peers | {"ours": partial(ours, video)}, rounds)
        best = max(peers, key=lambda name: statistics.median(rates[name]))
        median, text = ratio(rates["ours"], rates[best])
        medians.append(median)
        print(f"{Path(video).stem}: {text} times as fast as AdaptiveDetector with {best}")
    mean = statistics.geometric_mean(medians)
    print(f"{mean:.2f} as a geometric mean; at least 1.7: {verdict(mean >= 1.7)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", help="the videos for the race")
    parser.add_argument("--splice", nargs="+", help="videos of one shot each, to make films of")
    parser.add_argument("--films", default="build/films", help="the folder that keeps those")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(f"{machine()}, PySceneDetect {scenedetect.__version__}")
    if args.splice:
        report_accuracy(films_of(args.splice, args.films, 5))
    if args.videos:
        report_speed(args.videos, args.rounds)


if __name__ == "__main__":
    main()
