"""Runs' statistics for `prometheus_client`."""

import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, final

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise ImportError(
        "streamkit.prometheus needs prometheus_client: install streamkit-video's extra 'prometheus'"
    ) from error

from streamkit.device._loop import from_any_thread
from streamkit.flow._run import Run
from streamkit.observe._stats import StageStats, Stats, printable

__all__ = ["Collector"]

_PATIENCE = 1.0
# For each family: its kind, its help, its own label, and each of that label's fields.
_FAMILIES: dict[str, tuple[Any, str, str | None, dict[str, str]]] = {
    "frames": (
        CounterMetricFamily,
        "Frames, by what became of them",
        "outcome",
        {name: name for name in ("consumed", "filtered", "dropped", "failed", "discarded")},
    ),
    "emitted_frames": (CounterMetricFamily, "Frames put out", None, {"": "emitted"}),
    "seconds": (
        CounterMetricFamily,
        "Time, by what the stage was doing",
        "state",
        {name: name for name in ("busy", "starved", "blocked")},
    ),
    "abandoned_calls": (CounterMetricFamily, "Calls left to a thread", None, {"": "abandoned"}),
    "queue_depth_frames": (GaugeMetricFamily, "Frames waiting for it", None, {"": "queue_depth"}),
    "memory_bytes": (GaugeMetricFamily, "Device memory that it allocated", None, {"": "memory"}),
    "latency_seconds": (
        GaugeMetricFamily,
        "From a frame's arrival to its outcome, over the whole run",
        "percentile",
        {"50": "latency_p50", "95": "latency_p95", "99": "latency_p99"},
    ),
}
_GAUGES = {
    "connected": ("connected", "1 while the camera is connected"),
    "frame_age": ("frame_age_seconds", "Since the camera's last frame came"),
    "recording": ("recording", "1 while the source's packets are being stored"),
}


@final
class Collector(registry.Collector):
    """Gives each stage's statistics, with the labels `pipeline`, `source` and `stage`.

    `source` is empty for a stage that may serve several. Repeats of a name are numbered within each
    source, so a camera that is added again has the same labels. Each figure of `Stats.health` is a
    gauge, such as `streamkit_source_connected`.

    Make it on the runs' event loop. Any thread may then collect; if the loop does not answer
    within a second, that gives the figures of the time before.

    Args:
        runs: By the name for their label. You may change the mapping later.

    Metrics:
        Each name begins with `streamkit_`. `frames_total` has the label `outcome`, `seconds_total`
        has `state`, and `latency_seconds` has `percentile`: 50, 95 or 99. The others are
        `emitted_frames_total`, `abandoned_calls_total`, `queue_depth_frames`, `memory_bytes`,
        `source_connected`, `source_frame_age_seconds` and `source_recording`.
    """

    def __init__(self, runs: Mapping[str, Run[Any]]) -> None:
        self._runs = runs
        self._loop_thread = threading.get_ident()
        self._latest: dict[str, Stats] = {}
        self._fresh = threading.Event()
        self._ask = from_any_thread(self._refresh)

    def collect(self) -> Iterator[Metric]:
        if threading.get_ident() == self._loop_thread:
            self._refresh()
        else:
            self._fresh.clear()
            self._ask()
            self._fresh.wait(_PATIENCE)
        runs = [(printable(name), stats) for name, stats in self._latest.items()]
        rows = [([name, *labels], row) for name, stats in runs for labels, row in _labelled(stats)]
        for name, (kind, text, label, fields) in _FAMILIES.items():
            names = ["pipeline", "source", "stage", label][: 3 + bool(label)]
            family = kind(f"streamkit_{name}", text, labels=names)
            for labels, stage in rows:
                for own, field in fields.items():
                    if (value := getattr(stage, field)) is not None:
                        family.add_metric([*labels, own], value)
            yield family
        gauges: dict[str, Any] = {}
        for pipeline, stats in runs:
            for source, figures in stats.health.items():
                for figure, value in figures.items():
                    if figure not in gauges:
                        name, text = _GAUGES.get(figure, (figure, figure))
                        keys = ["pipeline", "source"]
                        gauges[figure] = GaugeMetricFamily(
                            f"streamkit_source_{name}", text, labels=keys
                        )
                    gauges[figure].add_metric([pipeline, printable(source)], value)
        yield from gauges.values()

    def _refresh(self) -> None:
        self._latest = {name: run.stats() for name, run in self._runs.items()}
        self._fresh.set()


def _labelled(stats: Stats) -> Iterator[tuple[list[str], StageStats]]:
    """Give the source's and the stage's labels. Of sources with one name, the latest counts."""
    by_source: dict[str | None, list[StageStats]] = {}
    for row in stats.stages:
        if row.source is not None and not row.inputs:
            by_source[row.source] = []
        by_source.setdefault(row.source, []).append(row)
    for source, rows in by_source.items():
        repeats = Counter[str]()
        for row in rows:
            name = row.name
            if source is not None:
                repeats[name := re.sub(r"#\d+$", "", name)] += 1
                name += f"#{repeats[name]}" * (repeats[name] > 1)
            yield [printable(source or ""), printable(name)], row
