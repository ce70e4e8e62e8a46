"""What each stage and queue did, and when."""

import json
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

from streamkit._arguments import whole
from streamkit._errors import UsageError
from streamkit.observe._outcome import RunOutcome
from streamkit.observe._report import report_html
from streamkit.observe._stats import Stats, printable
from streamkit.observe._tracks import Span, tracks_of


@final
class Trace:
    """Records one run, if it is given as `trace=` to `open`, `run` or `collect`.

    Both methods block, and are for after the run.

    Each stage has a track of busy, starved and blocked spans, which add up to its statistics, and
    each of its queues a track of its calls.

    Args:
        limit: The most spans to keep. Older ones give way, so an endless run stays bounded.
    """

    def __init__(self, limit: int = 200_000) -> None:
        self._spans: deque[Span] = deque(maxlen=whole("Trace", "limit", limit))
        self._stats: Callable[[], Stats] | None = None
        self._outcome = RunOutcome()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for ui.perfetto.dev, in Chrome's JSON trace format."""
        tracks = tracks_of(tuple(self._spans.copy()), self._snapshot())
        zero = min((track.spans[0][1] for track in tracks), default=0.0)
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            for pid, name in ((1, "Stages"), (2, "Queues"))
        ]
        for number, track in enumerate(tracks, 3):
            place = {"pid": 1 + track.is_queue, "tid": number}
            name = {"name": printable(track.name)}
            events.append({"ph": "M", "name": "thread_name", **place, "args": name})
            for label, start, end in track.spans:
                # Whole microseconds, so that rounding cannot make neighbours overlap.
                first, last = round(1e6 * (start - zero)), round(1e6 * (end - zero))
                events.append({"ph": "X", "name": label, **place, "ts": first, "dur": last - first})
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the run's outcome, statistics, graph and timeline as a page that loads nothing."""
        stats = self._snapshot()
        tracks, is_cut = (
            tracks_of(tuple(self._spans.copy()), stats),
            len(self._spans) == self._spans.maxlen,
        )
        page = report_html(stats, tracks, self._outcome, is_cut=is_cut)
        Path(path).write_text(page, encoding="utf-8")

    def _start(self, stats: Callable[[], Stats]) -> deque[Span]:
        if self._stats is not None:
            raise UsageError("a Trace records one run; make another")
        self._stats = stats
        return self._spans

    def _snapshot(self) -> Stats:
        if self._stats is None:
            raise UsageError("the Trace has recorded nothing; give it to a run as trace=")
        return self._stats()
