"""Sorts a trace's spans into rows in which none overlap."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from streamkit.observe._stats import Stats

Span = tuple[str, int | None, str, float, float]
"""A stage's name, its queue's identity or None for the stage itself, a label, start and end."""


class Track(NamedTuple):
    name: str
    is_queue: bool
    spans: list[tuple[str, float, float]]


def tracks_of(spans: Iterable[Span], stats: Stats) -> list[Track]:
    """Each stage has one, and each of its queues one for each call that it ran at once."""
    rows: dict[tuple[str, int | None], list[list[tuple[str, float, float]]]] = defaultdict(list)
    for stage, queue, label, start, end in sorted(spans, key=lambda span: span[3:]):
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
