"""Snapshots of a run's counters, and the table that shows them."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# A stage that drops a smaller share of its frames has only met a hiccup, such as a model's loading.
_OVERLOAD = 0.05
BOTTLENECK_COLOUR = "#ffd9bf"


@dataclass(frozen=True, slots=True, kw_only=True)
class StageStats:
    """One stage's account. Counts are frames: a batch counts as its length, any other item as 1.

    `entered` is the sum of the five outcomes and `in_flight`. Decoders that read ahead are busy by
    their share of the cores, and fused work is in their row. Their frames are not in `memory`.
    Latencies are over the whole run; fast streams are sampled, and frames are taken to leave in
    order.

    Attributes:
        entered: Frames put on its input link; for a source, frames that it read.
        consumed: Frames that it finished with.
        filtered: Frames that it left out because it was asked to select.
        dropped: Frames that an overflow policy threw away.
        failed: Frames on which it raised an error.
        discarded: Frames that it held, or had waiting, when it was stopped.
        emitted: Frames that it put out. These are counted apart from the above.
        rate: Frames consumed for each second that the stage was alive.
        busy: Seconds at work. With `concurrency=n`, a second of one call counts as 1/n.
        starved: Seconds waiting for input. High when something before it is slow.
        blocked: Seconds waiting for room in its output, or for the thread budget. High when
            something after it is slow.
        abandoned: Blocking calls that did not return in time and were left to a daemon thread.
        queue_depth: Frames waiting on its inputs now. `peak_queue_depth` is the most on any one.
        latency_p50: The median seconds from a frame's coming onto its input to its outcome, within
            5%; likewise `latency_p95` and `latency_p99`. None for a source, and before any frame.
        memory: The bytes of device memory that it allocated and that are still in use, here or
            further on. `peak_memory` is the most that there have been.
        inputs: The names of the stages that feed it.
        fused: Frames for which an earlier stage did its work, as a decoder does for `Resize`.
        why_not_fused: What kept an earlier stage from doing so, if anything did.
        source: The name of the source that it serves, unless it may serve several.
    """

    name: str
    entered: int
    consumed: int
    filtered: int
    dropped: int
    failed: int
    discarded: int
    emitted: int
    rate: float
    busy: float
    starved: float
    blocked: float
    abandoned: int
    queue_depth: int
    peak_queue_depth: int
    latency_p50: float | None
    latency_p95: float | None
    latency_p99: float | None
    memory: int
    peak_memory: int
    inputs: tuple[str, ...]
    fused: int = 0
    why_not_fused: str | None = None
    source: str | None = None

    @property
    def in_flight(self) -> int:
        """Frames that have entered and have no outcome yet. Zero once the run is closed."""
        settled = self.consumed + self.filtered + self.dropped + self.failed + self.discarded
        return self.entered - settled


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot of a run. Print it for a table, or index it by a stage's name.

    A source counts its wait for the next frame as busy. So it is the bottleneck only while the rest
    keeps up: until a stage drops over 5% of its frames, or a `Merge` waits longer for room than for
    input. When sources leave a `Merge` or a `PerSource`, the last 64 of their stages keep their
    rows, and the rest add up in one. A camera that was removed is not in `health`.

    Attributes:
        stages: Sources first. The code that iterates the run is the last, named "consumer".
        elapsed: Seconds from the start to the snapshot, or to the end of the run.
        bottleneck: The name of the stage that was busy longest, or None if none has been.
        health: Figures by the name of each source that is running or has failed. A camera has
            "connected", which is 1 or 0, and "frame_age", the seconds since its last frame came or
            it was started. With a `SegmentSink` it also has "recording".
    """

    stages: tuple[StageStats, ...]
    elapsed: float
    bottleneck: str | None
    health: Mapping[str, Mapping[str, float]] = field(default_factory=dict, hash=False)

    def __getitem__(self, name: str) -> StageStats:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise KeyError(f"no stage is named {name!r}; there are {[s.name for s in self.stages]}")

    def __str__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        return "\n".join([*lines, *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        lines = []
        for number, (name, *rest) in enumerate(self._rows()):
            tag = "td" if number else "th"
            cells = "".join(f'<{tag} style="text-align: right">{cell}</{tag}>' for cell in rest)
            # In a notebook, text between dollar signs would be set as mathematics.
            first = f'<{tag} style="text-align: left"><code>{as_html(name)}</code></{tag}>'
            is_marked = number and name == self.bottleneck
            style = f' style="background: {BOTTLENECK_COLOUR}; color: black"' if is_marked else ""
            lines.append(f"<tr{style}>{first}{cells}</tr>")
        notes = "".join(f"<p><code>{as_html(note)}</code></p>" for note in self._notes())
        return f"<table>{''.join(lines)}</table>{notes}"

    def _notes(self) -> list[str]:
        """Return the lines under the table. Stages that are unfused for one reason share a line."""
        names: dict[str, list[str]] = {}
        for stage in self.stages:
            if stage.why_not_fused is not None:
                names.setdefault(stage.why_not_fused, []).append(stage.name)
        notes = [f"not fused: {', '.join(each)} ({why})" for why, each in names.items()]
        return [*notes, self._summary()]

    def _summary(self) -> str:
        return f"{self.elapsed:.2f} s; bottleneck: {self.bottleneck or 'none'}"

    def _rows(self) -> list[list[str]]:
        rare = ("filtered", "dropped", "failed", "discarded", "in_flight", "abandoned", "fused")
        shown = [column for column in rare if any(getattr(s, column) for s in self.stages)]
        heads = "frames/s", "busy s", "starved s", "blocked s", "queue/peak", "p50 ms", "p99 ms"
        rows = [["stage", "in", "out", *shown, *heads, "MB/peak"]]
        for s in self.stages:
            counts = [s.entered, s.emitted, *(getattr(s, column) for column in shown)]
            times = [f"{seconds:.2f}" for seconds in (s.busy, s.starved, s.blocked)]
            queue = f"{s.queue_depth}/{s.peak_queue_depth}" if s.inputs else "-"
            waits = ["-" if t is None else f"{1e3 * t:.1f}" for t in (s.latency_p50, s.latency_p99)]
            memory = f"{s.memory / 1e6:.1f}/{s.peak_memory / 1e6:.1f}" if s.peak_memory else "-"
            rows.append([s.name, *map(str, counts), f"{s.rate:.1f}", *times, queue, *waits, memory])
        return rows


def printable(text: str) -> str:
    """Escape control characters, so that a file's name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_html(text: str) -> str:
    return html.escape(printable(text))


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
