"""A run as one HTML page, with no script and nothing to fetch."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from streamkit.observe._outcome import RunOutcome
from streamkit.observe._stats import BOTTLENECK_COLOUR, Stats, as_html
from streamkit.observe._tracks import Track

_COLUMNS, _ROW, _BAR, _LABELS = 700, 24, 20, 260
_BOX_WIDTH, _BOX_HEIGHT, _ACROSS, _DOWN = 160, 44, 196, 58
_PLAIN, _FAILED = "#f4f4f4", "#b00020"
_COLOURS = {"busy": "#d55e00", "blocked": "#0072b2", "starved": "#dddddd", "call": "#009e73"}
_STATES = {
    "busy": "At work. A stage that may make n calls at once is 1/n busy for each.",
    "blocked": "Waiting for room in its output, or for the thread budget: the cores that the "
    "stages share. A later stage is slower, or another has the cores.",
    "starved": "Waiting for input. An earlier stage is slower.",
    "call": "A blocking call is running on one of the stage's queues, off the event loop.",
}
_WORDS = {
    "stage": "One step of the pipeline. The one named consumer is the code that takes the results.",
    "in, out": "Frames that came to the stage, and that it put out. A batch counts as its length.",
    "filtered": "Frames that it left out because it was asked to select.",
    "dropped": "Frames that it threw away to keep up.",
    "failed": "Frames on which it raised an error.",
    "discarded": "Frames that it held when the run stopped.",
    "in_flight": "Frames that it has not finished with.",
    "abandoned": "Blocking calls that never returned, and were left behind.",
    "fused": "Frames for which an earlier stage did this one's work, as a decoder does for Resize. "
    "That is faster, and its time is in the earlier stage's row.",
    "frames/s": "Frames that it finished with, for each second of its life.",
    "busy s, starved s, blocked s": "Seconds in each state, as the timeline's key explains.",
    "queue/peak": "Frames waiting on its input at the end, and the most that ever waited.",
    "p50 ms, p99 ms": "Half of the frames, and 99% of them, got through it within this time, "
    "which includes their wait on its input.",
    "MB/peak": "Device memory that it allocated and that is still in use, and the most there was.",
    "bottleneck": "The stage that limits the run's speed, and so the one to make faster. Its "
    "row is orange.",
}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<style>
body {{ font: 14px/1.4 system-ui, sans-serif; margin: 2em 3vw; overflow-wrap: break-word }}
td, th {{ padding: 0.2em 0.5em }}
tr:nth-child(even) {{ background: #f4f4f4 }}
svg {{ font-size: 12px; display: block }}
.wide {{ overflow-x: auto }}
#outcome {{ padding: 0.7em 1em; border-left: 6px solid; font-weight: bold }}
.failed {{ color: #b00020; background: #fdecee }}
.warning {{ color: #6b4e00; background: #fff4d1 }}
.finished {{ color: #0b5c3b; background: #e6f6ee }}
dl {{ display: grid; grid-template-columns: fit-content(30%) 1fr; gap: 0.3em 1em }}
dt {{ font-weight: bold }} dd {{ margin: 0 }}
</style>
<h1>streamkit report</h1>
<p id="outcome" class="{verdict}">{summary}</p>
{errors}
<h2>Statistics</h2>
<div class="wide">{table}</div>
<details><summary>What the table's words mean</summary>{words}</details>
<h2>Graph</h2>
<p>Frames flow along the arrows. The bottleneck is orange, and a stage that had an error has a red
border. Each box gives the stage's frames a second, and the share of the run that it was busy.</p>
<div class="wide">{graph}</div>
<h2>Timeline</h2>
<p>Time runs to the right. Each stage has a row, with a row under it for each of its queues. Where
a state changes too fast to draw, a colour's height is its share of the time. {extent}</p>
{key}
<div class="wide">{timeline}</div>
</html>
"""


def report_html(stats: Stats, tracks: Sequence[Track], outcome: RunOutcome, *, is_cut: bool) -> str:
    """Return the page. `is_cut` says that the trace had no room for the run's earlier spans."""
    verdict, summary = outcome.summary(stats)
    failed = {stage for stage, _ in outcome.errors} | {s.name for s in stats.stages if s.failed}
    return _PAGE.format(
        title="streamkit report" + (": failed" if verdict == "failed" else ""),
        verdict=verdict,
        summary=as_html(summary),
        errors=_errors(outcome),
        table=stats._repr_html_(),
        words=_definitions(_WORDS.items()),
        graph=_graph(stats, failed),
        extent="<b>Only the end of the run is shown: the trace reached its limit.</b>" * is_cut,
        key=_definitions(
            (f'<span style="color: {_COLOURS[state]}">■</span> {state}', meaning)
            for state, meaning in _STATES.items()
        ),
        timeline=_timeline(tracks),
    )


def _definitions(pairs: Iterable[tuple[str, str]]) -> str:
    return f"<dl>{''.join(f'<dt>{term}</dt><dd>{meaning}</dd>' for term, meaning in pairs)}</dl>"


def _errors(outcome: RunOutcome) -> str:
    if not outcome.errors:
        return ""
    shown, count = len(outcome.errors), outcome.error_count
    heading = "Errors" if shown == count else f"The last {shown} of {count} errors"
    pairs = ((as_html(stage), as_html(message)) for stage, message in outcome.errors)
    return f"<h2>{heading}</h2>{_definitions(pairs)}"


def _label(name: str, most: int, x: float, y: float) -> str:
    short = name if len(name) <= most else f"{name[: most // 3]}…{name[most // 3 - most + 1 :]}"
    return f'<text x="{x}" y="{y}">{as_html(short)}<title>{as_html(name)}</title></text>'


def _graph(stats: Stats, failed: set[str]) -> str:
    places: dict[str, tuple[int, int]] = {}
    filled: dict[int, int] = defaultdict(int)
    shapes: list[str] = []
    for stage in stats.stages:
        inputs = [places[name] for name in stage.inputs if name in places]
        x = max((left + _ACROSS for left, _ in inputs), default=2)
        y = max(filled[x], inputs[0][1] if inputs else 2)
        places[stage.name], filled[x] = (x, y), y + _DOWN
        middle = _BOX_HEIGHT // 2
        for left, top in inputs:
            line = (
                f"M{left + _BOX_WIDTH} {top + middle} H{x - 18} V{y + middle} H{x} l-6 -4 v8 l6 -4"
            )
            shapes.insert(0, f'<path d="{line}" fill="none" stroke="#555"/>')
        fill = BOTTLENECK_COLOUR if stage.name == stats.bottleneck else _PLAIN
        border = f'stroke="{_FAILED}" stroke-width="3"' if stage.name in failed else 'stroke="#555"'
        share = stage.busy / stats.elapsed if stats.elapsed else 0
        shapes += [
            f'<rect x="{x}" y="{y}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="5" '
            f'fill="{fill}" {border}/>',
            _label(stage.name, 19, x + 7, y + 18),
            _label(f"{stage.rate:.0f}/s, busy {share:.0%}", 24, x + 7, y + 35),
        ]
    size = f'width="{max(filled) + _ACROSS}" height="{max(filled.values())}"'
    return f'<svg id="graph" {size}>{"".join(shapes)}</svg>'


def _timeline(tracks: Sequence[Track]) -> str:
    """The time is cut into a fixed number of columns, so the page's size has a bound."""
    first = min((track.spans[0][1] for track in tracks), default=0.0)
    length = max((track.spans[-1][2] for track in tracks), default=0.0) - first
    shapes = []
    for row, track in enumerate(tracks):
        bars = _bars(_shares(track, first, _COLUMNS / (length or 1)), row * _ROW)
        shapes.append(f"<g>{_label(track.name, 35, 0, row * _ROW + 14)}{bars}</g>")
    bottom = len(tracks) * _ROW + 14
    for n in range(5):
        shapes.append(_label(f"{length * n / 4:.3g} s", 12, _LABELS + _COLUMNS * n / 4, bottom))
    size = f'width="{_LABELS + _COLUMNS + 60}" height="{bottom + 6}"'
    return f'<svg id="timeline" {size} shape-rendering="crispEdges">{"".join(shapes)}</svg>'


def _shares(track: Track, first: float, scale: float) -> dict[str, list[float]]:
    """Return how much of each column's time each state fills."""
    shares = {state: [0.0] * _COLUMNS for state in _COLOURS}
    for label, start, end in track.spans:
        low, high = (start - first) * scale, (end - first) * scale
        columns = shares["call" if track.is_queue else label]
        for n in range(int(low), min(int(high) + 1, _COLUMNS)):
            columns[n] += min(high, n + 1) - max(low, n)
    return shares


def _bars(shares: dict[str, list[float]], top: int) -> str:
    """Stack the states in each column, and join neighbours that look the same."""
    shapes, below = [], [0.0] * _COLUMNS
    for state, columns in shares.items():
        above = [sum(pair) for pair in zip(below, columns, strict=True)]
        edges = ((round(_BAR * a), round(_BAR * b)) for a, b in zip(below, above, strict=True))
        x, below = _LABELS, above
        for (low, high), run in itertools.groupby(edges):
            width = len(list(run))
            if high > low:
                box = f'x="{x}" y="{top + _BAR - high}" width="{width}" height="{high - low}"'
                shapes.append(f'<rect {box} fill="{_COLOURS[state]}"/>')
            x += width
    return "".join(shapes)
