"""A run as one HTML page, with no script and nothing to fetch."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from streamkit.observe._stats import Stats, as_html
from streamkit.observe._tracks import Track

_COLUMNS, _ROW, _LABELS = 700, 18, 260
_BOX_WIDTH, _BOX_HEIGHT, _ACROSS, _DOWN = 160, 44, 196, 58
_COLOURS = {"busy": "#d55e00", "blocked": "#0072b2", "starved": "#dddddd", "call": "#009e73"}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>streamkit report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body {{ font: 14px system-ui, sans-serif; margin: 2em }}
td, th {{ padding: 0.2em 0.7em }}
tr:nth-child(even) {{ background: #f4f4f4 }}
svg {{ font-size: 12px; display: block }}
</style>
<h1>streamkit report</h1>
{table}
<h2>Graph</h2>
{graph}
<h2>Timeline</h2>
<p>{legend}</p>
{timeline}
</html>
"""


def report_html(stats: Stats, tracks: Sequence[Track]) -> str:
    legend = " ".join(f'<span style="color: {c}">■</span> {n}' for n, c in _COLOURS.items())
    parts = {"table": stats._repr_html_(), "graph": _graph(stats), "timeline": _timeline(tracks)}
    return _PAGE.format(legend=legend, **parts)


def _label(name: str, most: int, x: float, y: float) -> str:
    short = name if len(name) <= most else f"{name[: most // 3]}…{name[most // 3 - most + 1 :]}"
    return f'<text x="{x}" y="{y}">{as_html(short)}<title>{as_html(name)}</title></text>'


def _graph(stats: Stats) -> str:
    places: dict[str, tuple[int, int]] = {}
    filled: dict[int, int] = defaultdict(int)
    shapes: list[str] = []
    for stage in stats.stages:
        inputs = [places[name] for name in stage.inputs if name in places]
        x = max((left + _ACROSS for left, _ in inputs), default=1)
        y = max(filled[x], inputs[0][1] if inputs else 1)
        places[stage.name], filled[x] = (x, y), y + _DOWN
        middle = _BOX_HEIGHT // 2
        for left, top in inputs:
            line = (
                f"M{left + _BOX_WIDTH} {top + middle} H{x - 18} V{y + middle} H{x} l-6 -4 v8 l6 -4"
            )
            shapes.insert(0, f'<path d="{line}" fill="none" stroke="#555"/>')
        fill = "#ffd9bf" if stage.name == stats.bottleneck else "#f4f4f4"
        share = stage.busy / stats.elapsed if stats.elapsed else 0
        shapes += [
            f'<rect x="{x}" y="{y}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="5" '
            f'fill="{fill}" stroke="#555"/>',
            _label(stage.name, 19, x + 7, y + 18),
            _label(f"{stage.rate:.0f}/s, busy {share:.0%}", 24, x + 7, y + 35),
        ]
    size = f'width="{max(filled) + _ACROSS}" height="{max(filled.values())}"'
    return f'<svg id="graph" {size}>{"".join(shapes)}</svg>'


def _timeline(tracks: Sequence[Track]) -> str:
    """Each column shows what filled most of its time, so the page's size has a bound."""
    first = min((track.spans[0][1] for track in tracks), default=0.0)
    length = max((track.spans[-1][2] for track in tracks), default=0.0) - first
    scale, shapes = _COLUMNS / (length or 1), []
    for row, track in enumerate(tracks):
        columns: list[dict[str, float]] = [defaultdict(float) for _ in range(_COLUMNS)]
        for label, start, end in track.spans:
            low, high = (start - first) * scale, (end - first) * scale
            for n in range(int(low), min(int(high) + 1, _COLUMNS)):
                columns[n]["call" if track.is_queue else label] += min(high, n + 1) - max(low, n)
        shapes.append(_label(track.name, 35, 0, row * _ROW + 12))
        x = _LABELS
        winners = (max(c, key=c.__getitem__) if sum(c.values()) > 0.05 else "" for c in columns)
        for label, run in itertools.groupby(winners):
            width = len(list(run))
            if label:
                box = f'x="{x}" y="{row * _ROW}" width="{width}" height="{_ROW - 4}"'
                shapes.append(f'<rect {box} fill="{_COLOURS[label]}"/>')
            x += width
    bottom = len(tracks) * _ROW + 14
    for n in range(5):
        shapes.append(_label(f"{length * n / 4:.3g} s", 12, _LABELS + _COLUMNS * n / 4, bottom))
    size = f'width="{_LABELS + _COLUMNS + 60}" height="{bottom + 6}"'
    return f'<svg id="timeline" {size}>{"".join(shapes)}</svg>'
