"""Prints the results of race.py as tables, and draws its chart."""

import argparse
import json
import statistics
from pathlib import Path

from contestants import PEERS

MUST = {"one file": 1.3, "eight files": 1.2, "sampling": 1.1}


def spread(values, digits):
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def leads(job, other):
    """Return streamkit's speed over the other's, round by round."""
    pairs = zip(job["runs"]["streamkit"], job["runs"][other], strict=False)
    return [theirs["seconds"] / ours["seconds"] for ours, theirs in pairs]


def fastest(job):
    """Any peer counts, even one that left after two rounds, so noise is in the peers' favour."""
    return min(set(PEERS) & set(job["runs"]), key=lambda name: statistics.median(leads(job, name)))


def rates(runs):
    return [run["frames"] / run["seconds"] for run in runs]


def print_details(job):
    print(f"\n{job['kind']}: {job['name']}")
    for name, runs in job["runs"].items():
        if job["kind"] == "memory":
            print(f"  {name:12}{spread([run['megabytes'] for run in runs], 0)} MB")
            continue
        cpu = spread([1000 * run["cpu"] / run["frames"] for run in runs], 2)
        first = spread([1000 * run["first"] for run in runs], 0)
        print(
            f"  {name:12}{spread(rates(runs), 0):>22} frames/s {cpu:>26} ms of CPU a frame "
            f"{first:>20} ms to the first batch  {job['settings'][name] or ''}"
        )


def print_table(jobs):
    print("\n| Job | Frames a second | Of decode-only | Fastest peer | Against it |")
    print("|---|---|---|---|---|")
    for job in jobs:
        share = spread(leads(job, "decode-only"), 2) if "decode-only" in job["runs"] else ""
        name = f"Eight files {job['name']}" if job["kind"] == "eight files" else job["name"]
        rate, peer = statistics.median(rates(job["runs"]["streamkit"])), fastest(job)
        print(f"| {name} | {rate:.0f} | {share} | {peer} | {spread(leads(job, peer), 2)} |")
    print()
    for kind, must in MUST.items():
        if found := [statistics.median(leads(j, fastest(j))) for j in jobs if j["kind"] == kind]:
            mean = statistics.geometric_mean(found)
            print(f"{kind}: {mean:.2f} of the fastest peer (must: {must}); least {min(found):.2f}")
    small = [j for j in jobs if j["kind"] == "one file" and j["name"].endswith("224")]
    if shares := [statistics.median(leads(job, "decode-only")) for job in small]:
        print(
            f"one file to 224: {statistics.geometric_mean(shares):.2f} of decode-only (must: 0.92)"
        )


def draw(jobs, path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.28 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip([*PEERS, "decode-only"], "os^Dv<|", strict=True):
        points = [
            (1 / statistics.median(leads(j, name)), n)
            for n, j in enumerate(jobs)
            if name in j["runs"]
        ]
        if points:
            axes.plot(
                *zip(*points, strict=True), marker, label=name, markersize=6 + 5 * (marker == "|")
            )
    axes.axvline(1, color="black", label="streamkit")
    axes.set_yticks(range(len(jobs)), [f"{job['kind']}: {job['name']}" for job in jobs])
    axes.set(xlabel="Speed, where streamkit's is 1", xlim=0, ylim=(len(jobs) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    jobs = json.loads(args.results.read_text())
    for job in jobs:
        print_details(job)
    timed = [job for job in jobs if job["kind"] != "memory"]
    print_table(timed)
    if args.chart:
        draw(timed, args.chart)


if __name__ == "__main__":
    main()
