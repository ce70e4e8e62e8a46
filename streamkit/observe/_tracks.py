"""Sorts a trace's spans into rows in which none overlap."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from streamkit.observe._stats import Stats

Span = tuple[str, int | None, str, float, float]
"""A stage's name, its queue's identity or None for the stage itself, a label, start and end."""

BUDGET_WAIT = "budget wait"
"""The label of a span that corrects others. A stage learns that a call had to wait for the thread
budget only when the call is over, and by then it has recorded that time as busy."""


class Track(NamedTuple):
    name: str
    is_queue: bool
    spans: list[tuple[str, float, float]]


def tracks_of(spans: Iterable[Span], stats: Stats) -> list[Track]:
    """Each stage has one, and each of its queues one for each call that it ran at once."""
    rows: dict[tuple[str, int | None], list[list[tuple[str, float, float]]]] = defaultdict(list)
    for stage, queue, label, start, end in sorted(_corrected(spans), key=lambda span: span[3:]):
        mine = rows[stage, queue]
        if (row := next((row for row in mine if row[-1][2] <= start), None)) is None:
            mine.append(row := [])
        row.append((label, start, end))
    places = {stage.name: place for place, stage in enumerate(stats.stages)}
    tracks: list[Track] = []
    counts: dict[str, int] = defaultdict(int)
    for stage, queue in sorted(
        rows, key=lambda key: (places.get(key[0], -1), key[0], key[1] is not None)
    ):
        for row in rows[stage, queue]:
            counts[stage] += queue is not None
            name = stage if queue is None else f"{stage}: queue {counts[stage]}"
            tracks.append(Track(name, queue is not None, row))
    return tracks


def _corrected(spans: Iterable[Span]) -> Iterator[Span]:
    """Turn each wait for the thread budget from busy into blocked, as the statistics do."""
    busy: dict[str, list[tuple[float, float]]] = defaultdict(list)
    waits: dict[str, list[tuple[float, float]]] = defaultdict(list)
    call_starts: dict[str, float] = {}
    for span in spans:
        stage, queue, label, start, end = span
        if queue is not None:
            call_starts[stage] = start
            yield span
        elif label == BUDGET_WAIT:
            # The wait ended when the call that has just been recorded began.
            waits[stage].append((call_starts.get(stage, end) - (end - start), end - start))
        elif label == "busy":
            busy[stage].append((start, end))
        else:
            yield span
    for stage, times in busy.items():
        for label, start, end in _without_waits(times, deque(sorted(waits[stage]))):
            if end > start:
                yield stage, None, label, start, end


def _without_waits(
    busy: list[tuple[float, float]], waits: deque[tuple[float, float]]
) -> Iterator[tuple[str, float, float]]:
    """Each wait, a start and a length, takes that much of the busy time from its start on."""
    while waits and sum(waits[0]) <= busy[0][0]:
        waits.popleft()  # The trace's limit has removed the spans that this one corrects.
    owed = 0.0
    for start, end in busy:
        while start < end:
            while waits and waits[0][0] <= start:
                owed += waits.popleft()[1]
            stop = min(end, waits[0][0]) if waits else end
            turn = min(stop, start + owed)
            owed = max(0.0, owed - (stop - start))
            yield "blocked", start, turn
            yield "busy", turn, stop
            start = stop
