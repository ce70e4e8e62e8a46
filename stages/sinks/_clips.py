"""Recording around events."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Never, final

from stages._arguments import integer, is_number, positive
from stages.items._packet import Packet
from stages.media.io._passwords import quoted
from stages.sinks._archive import Archive
from stages.sinks._clip_cutter import ClipCutter, ClipSettings, ClipTimes, with_window
from stages.sinks._recorder import Recording
from stages.sinks._recording_run import RecordingRun, checked_on_saved
from streamkit import ArgumentError, Sink, StageContext

# A later stage may see a source's first frames before the sink does. Their triggers wait this long.
_EARLY_SECONDS = 30


@final
class ClipSink(Sink[Packet]):
    """Keeps each source's latest packets in a ring, and saves an MP4 clip around each `trigger`.

    Nothing is re-encoded, so a clip starts at the keyframe before its time. Triggers whose clips
    would overlap make one clip. Files are named and written as `SegmentSink` does it, and end in
    ".clip.mp4". One sink may serve many sources, after a `Merge` or in a `Tee` for each.

    A clip ends with the frame at `time + after`, or the few more that B-frames need. It is written
    as it grows, and is finished in time even if the camera has gone silent. It goes on across a
    reconnection, with its last frame shown during the gap, and at a change of size in a second
    file.

    The ring holds whole GOPs. A file is read faster than it plays, so its packets also stay for
    `lag` seconds of real time. A trigger that comes too late saves what is left, with a warning and
    the event "clip_incomplete". A finished file is a "clip_saved" event, and packets that are in no
    clip count as filtered.

    Args:
        before: The seconds to save before a trigger's time.
        after: The seconds to save after it.
        lag: How many seconds after its packet a frame's trigger may come. A clip is finished
            `before + lag` seconds after its end, when no trigger can extend it any more.
        ring_bytes: The most memory for one source's ring, which holds `before + lag` seconds.
        max_seconds: A clip that lasts longer goes on in a new file, at the next keyframe.
        keep: Delete a clip this many seconds after it was written.
        max_bytes: Delete the oldest clips while all together are larger than this.
        substreams: For each source that is another stream of a camera, the name of the camera's
            source that this sink records. Its frames then trigger clips of that, by `wall_time`.
        on_saved: Is called with a `Recording` for each finished file. An `async def` runs on the
            event loop, and any other function on the sink's queue. Recording waits for it.
    """

    ends_last: ClassVar[bool] = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        before: float = 5.0,
        after: float = 5.0,
        lag: float = 5.0,
        ring_bytes: int = 64 << 20,
        max_seconds: float = 600.0,
        keep: float | None = None,
        max_bytes: int | None = None,
        substreams: Mapping[str, str] | None = None,
        on_saved: Callable[[Recording], object] | None = None,
    ) -> None:
        self._archive = Archive("ClipSink", folder, ".clip.mp4", keep, max_bytes)
        for name, value in (("before", before), ("after", after), ("lag", lag)):
            if not (is_number(value) and value >= 0):
                raise ArgumentError(
                    f"ClipSink: {name} must be a number of seconds >= 0, not {value!r}"
                )
        ring_bytes = integer("ClipSink", "ring_bytes", ring_bytes)
        self._settings = ClipSettings(before, after, lag, ring_bytes)
        self._max_seconds = positive("ClipSink", "max_seconds", max_seconds)
        self._on_saved = checked_on_saved("ClipSink", on_saved)
        if not isinstance(substreams, Mapping | None):
            raise ArgumentError(
                "ClipSink: substreams must be a dict such as {'door-small': 'door'}, "
                f"not {quoted(substreams)}"
            )
        self._substreams = dict(substreams or {})
        self._runs: list[_ClipRun] = []  # The copies that `configure` makes share this list.

    def trigger(self, at: Any) -> bool:
        """Ask for a clip. This never blocks, and any thread or task may call it.

        Args:
            at: A `FrameInfo`, a `Packet`, or anything with an `info`, such as a frame or a result.
                Or a source's name, which stands for its newest frame.

        Returns:
            False if the sink is not running, or has no such source. Until its first packet has
            come, it takes any source.
        """
        info = getattr(at, "info", at)
        if isinstance(at, str):
            source, moment = at, None
        elif isinstance(getattr(info, "source", None), str) and is_number(
            getattr(info, "time", None)
        ):
            source, moment = info.source, float(info.time)
        else:
            raise ArgumentError(
                f"ClipSink: trigger takes a frame, its info or a source's name, not {quoted(at)}"
            )
        wall_time = None
        if source in self._substreams:  # The two streams' times start at different moments.
            source, moment = self._substreams[source], None
            wall_time = getattr(info, "wall_time", None)
        return sum(run.trigger(source, moment, wall_time) for run in list(self._runs)) > 0

    async def work(self, context: StageContext[Packet, Never]) -> None:
        self._runs.append(run := _ClipRun(self, context))
        try:
            await run.serve()
        finally:
            self._runs.remove(run)


class _ClipRun(RecordingRun[ClipCutter]):
    """Every run hears every trigger, since only it knows which sources it has."""

    def __init__(self, sink: ClipSink, context: StageContext[Packet, Never]) -> None:
        super().__init__(context, sink._archive, sink._on_saved, "clip_saved")
        self._settings, self._max_seconds = sink._settings, sink._max_seconds
        self._triggers: deque[tuple[str, float]] = deque()
        # For each source that has not begun: when its first trigger came, and what is asked for.
        self._early: dict[str, tuple[float, list[ClipTimes]]] = {}
        self._ended: deque[str] = deque(maxlen=256)

    def trigger(self, source: str, moment: float | None, wall_time: float | None) -> bool:
        """With neither time, it is for the source's newest frame."""
        cutter = self.writers.get(source)
        if moment is None:
            if cutter is None or cutter.newest == -math.inf:
                return False
            moment = cutter.newest
            if wall_time is not None:
                moment = wall_time - self.wall_offsets.get(source, wall_time - moment)
        self._triggers.append((source, moment))
        if cutter is not None:
            return True
        # Before any packet has come, nothing tells which sources there will be.
        return source in self._context.sources or not (self.writers or self._ended)

    def new_writer(self, source: str) -> ClipCutter:
        recorder = self.new_recorder(source, self._max_seconds, joins_connections=True)
        cutter = ClipCutter(source, self._settings, recorder, self.outbox)
        for window in self._early.pop(source, (0, []))[1]:
            cutter.ask_for(window)
        return cutter

    def finish(self, source: str) -> None:
        self._ended.append(source)
        super().finish(source)

    def has_chores(self) -> bool:
        cutters = list(self.writers.values())
        return bool(self._triggers) or any(c.is_busy() for c in cutters) or super().has_chores()

    def do_chores(self) -> None:
        now = time.monotonic()
        for source in [s for s, (since, _) in self._early.items() if now > since + _EARLY_SECONDS]:
            del self._early[source]
        for _ in range(len(self._triggers)):
            source, moment = self._triggers.popleft()
            window = ClipTimes(moment - self._settings.before, moment + self._settings.after)
            if source in self.writers:
                self.writers[source].ask_for(window)
            elif source not in self._ended:  # Its times mean nothing to a new source of that name.
                since, windows = self._early.get(source, (now, []))
                self._early[source] = since, with_window(windows, window)
        for cutter in self.writers.values():
            cutter.check_silence()
        super().do_chores()
