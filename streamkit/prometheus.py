"""Runs' statistics for `prometheus_client`."""

import threading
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
from streamkit.observe._stats import Stats, printable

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


@final
class Collector(registry.Collector):
    """Gives each stage's statistics, with the labels `pipeline` and `stage`.

    Make it on the runs' event loop. Any thread may then collect; if the loop does not answer
    within a second, that gives the figures of the time before.

    Args:
        runs: By the name for their label. You may change the mapping later.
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
        rows = [(name, stage) for name, stats in self._latest.items() for stage in stats.stages]
        for name, (kind, text, label, fields) in _FAMILIES.items():
            family = kind(
                f"streamkit_{name}", text, labels=["pipeline", "stage", label][: 2 + bool(label)]
            )
            for pipeline, stage in rows:
                for own, field in fields.items():
                    if (value := getattr(stage, field)) is not None:
                        family.add_metric([printable(pipeline), printable(stage.name), own], value)
            yield family

    def _refresh(self) -> None:
        self._latest = {name: run.stats() for name, run in self._runs.items()}
        self._fresh.set()
