"""Prints the results of race.py as tables, and draws its chart."""

import argparse
import json
import statistics
from pathlib import Path

from contestants import PEERS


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
    for name, why in job.get("cannot", {}).items():
        print(f"  {name:12}left out: {why}")


def over(job, other, field):
    """Return streamkit's figure over the other's, round by round."""
    pairs = zip(job["runs"]["streamkit"], job["runs"][other], strict=False)
    return [ours[field] / theirs[field] for ours, theirs in pairs]


def print_table(jobs):
    print("\n| Job | Frames a second | Of the limit | Of threaded | Fastest peer | Against it |")
    print("|---|---|---|---|---|---|")
    for job in jobs:
        limit, threaded = (
            spread(leads(job, name), 2) if name in job["runs"] else ""
            for name in ("limit", "decode-only")
        )
        name = f"Eight files {job['name']}" if job["kind"] == "eight files" else job["name"]
        rate, peer = statistics.median(rates(job["runs"]["streamkit"])), fastest(job)
        lead = spread(leads(job, peer), 2)
        print(f"| {name} | {rate:.0f} | {limit} | {threaded} | {peer} | {lead} |")


def print_means(jobs):
    def to_fastest(job):
        return leads(job, fastest(job))

    def first_batch(job):
        return over(job, "PyAV", "first") if "PyAV" in job["runs"] else []

    measures = [
        ("one file", "224", "of the limit (must: 0.8)", lambda job: leads(job, "limit")),
        ("one file", "224", "of the fastest peer (must: 1.45)", to_fastest),
        ("one file", "224", "of PyAV's time to the first batch", first_batch),
        ("one file", "640", "of threaded", lambda job: leads(job, "decode-only")),
        ("one file", "640", "of the fastest peer", to_fastest),
        ("one file", "640", "of PyAV's time to the first batch", first_batch),
        ("other codecs", "", "of the fastest peer", to_fastest),
        ("eight files", "", "of the fastest peer (must: 1.25)", to_fastest),
        ("sampling", "", "of the fastest peer", to_fastest),
        ("memory", "224", "of PyAV's", lambda job: over(job, "PyAV", "megabytes")),
        ("memory", "640", "of PyAV's", lambda job: over(job, "PyAV", "megabytes")),
    ]
    print("\nGeometric means, and each job's median:")
    for kind, side, what, measure in measures:
        chosen = [job for job in jobs if job["kind"] == kind and job["name"].endswith(side)]
        if found := [statistics.median(ratios) for job in chosen if (ratios := measure(job))]:
            each = ", ".join(f"{value:.2f}" for value in found)
            print(f"{kind} {side}: {statistics.geometric_mean(found):.2f} {what}; {each}")


def draw(jobs, path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.28 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip([*PEERS, "limit"], "os^D>v<|", strict=True):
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
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    jobs = [job for path in args.results for job in json.loads(path.read_text())]
    for job in jobs:
        print_details(job)
    timed = [job for job in jobs if job["kind"] != "memory"]
    print_table(timed)
    print_means(jobs)
    if args.chart:
        draw(timed, args.chart)


if __name__ == "__main__":
    main()
