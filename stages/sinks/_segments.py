"""Continuous recording."""

import os
from collections.abc import Callable
from typing import Never, final

from stages._arguments import positive
from stages.items._packet import Packet
from stages.sinks._archive import Archive
from stages.sinks._recorder import Recorder, Recording
from stages.sinks._recording_run import RecordingRun, checked_on_saved
from streamkit import Sink, StageContext


@final
class SegmentSink(Sink[Packet]):
    """Records the packets of `Demux` as MP4 files, with no re-encoding.

    Each source has a subfolder, with files named after the wall time of their first frame, in UTC:
    "door/2026-03-01T08-15-00.040Z.mp4". A file can be played while it grows, and after a kill.
    A full disk does not end the run: packets are dropped, and counted, until there is room.

    Args:
        seconds: A file ends at the first keyframe after this long. It also ends when the camera
            reconnects, or changes its size or coding.
        keep: Delete a segment this many seconds after it was written.
        max_bytes: Delete the oldest segments while all together are larger than this, but never
            the newest. Both limits apply only to the sources that this sink records, and include
            their earlier runs.
        on_saved: Is called with a `Recording` for each finished file. An `async def` runs on the
            event loop, and any other function on the sink's queue. Recording waits for it.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        seconds: float = 60.0,
        keep: float | None = None,
        max_bytes: int | None = None,
        on_saved: Callable[[Recording], object] | None = None,
    ) -> None:
        self._archive = Archive("SegmentSink", folder, ".mp4", keep, max_bytes)
        self._seconds = positive("SegmentSink", "seconds", seconds)
        self._on_saved = checked_on_saved("SegmentSink", on_saved)

    async def work(self, context: StageContext[Packet, Never]) -> None:
        await _SegmentRun(self, context).serve()


class _SegmentRun(RecordingRun[Recorder]):
    def __init__(self, sink: SegmentSink, context: StageContext[Packet, Never]) -> None:
        super().__init__(context, sink._archive, sink._on_saved, "segment_saved")
        self._seconds = sink._seconds
        context.watch_health(self._health)

    def _health(self) -> dict[str, dict[str, float]]:
        writers = self.writers.copy()
        return {
            source: {"recording": float(source in writers and writers[source].is_recording)}
            for source in (*self._context.sources, *writers)
        }

    def new_writer(self, source: str) -> Recorder:
        return self.new_recorder(source, self._seconds, joins_connections=False)
