"""Names the stage that limits a run."""

from collections.abc import Sequence

from streamkit.observe._stats import StageStats

# A stage that drops a smaller share of its frames has only met a hiccup, such as a model's loading.
_OVERLOAD = 0.05


def find_bottleneck(rows: Sequence[StageStats]) -> str | None:
    """Return the name of the stage that was busy longest, or None if none has been.

    A source counts its wait for the next frame as busy, so a camera is busy all the time. Sources
    are therefore passed over if the stages after them did not keep up.
    """
    busy = [row for row in rows if row.busy]
    if any(map(_shows_overload, rows)):
        busy = [row for row in busy if row.inputs] or busy
    return max(busy, key=lambda row: row.busy).name if busy else None


def _shows_overload(row: StageStats) -> bool:
    if len(row.inputs) > 1:
        # One silent input says nothing about a merge, and a `Zip` drops for other reasons.
        return row.blocked > row.starved
    return row.dropped > _OVERLOAD * row.entered
