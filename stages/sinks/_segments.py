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

    Each file has the sound of its own pictures, and played in turn they show every frame once. For
    that, a file stores again, hidden, what it needs of the one before: a few packets of sound, and
    with open GOPs or intra refresh, a GOP or two.

    Args:
        seconds: A file ends at the first keyframe after this long. It also ends when the camera
            reconnects, or changes its size or coding.
        keep: Delete a segment this many seconds after it was written.
        max_bytes: Delete the oldest segments while all together are larger than this, but never
            the newest. Both limits apply only to the sources that this sink records, and include
            their earlier runs.
        on_saved: Is called with a `Recording` for each finished file. An `async def` runs on the
            event loop, and any other function on the sink's queue. Recording waits for it.

    Names:
        If a name is taken, the next free millisecond is used. Within a run, segments sort in order
        even if the clock is set back. A source's name of up to 64 lower-case letters, digits, `_`
        and `-` is its subfolder's. Any other is made safe and gets a hash, as in
        `Front_door--1a2b3c4d`, so none can lead out of the folder or into another source's.

    Failures:
        A drain, an error or a cancel finishes every file, with the index of a plain MP4, and syncs
        it. After a kill, the open file lacks at most its last GOP and two frames, and as much more
        as the sound lags. After a failure to write it keeps its whole GOPs, and each keyframe tries
        a new file. A silent camera's segment stays open, with its last GOP in memory.

        A slow disk holds the packets up, and `Demux` then drops GOPs. Pure Python in other threads
        could starve a recorder, so while one falls behind, the decoders hold their frames back.

    Deleting:
        A step of the clock during a run does not age a file. None is deleted while any process is
        recording it, nor before `on_saved` has had it. A camera's files count even while it is
        offline; but behind any stage other than a `Merge`, a `Buffer` or a `Tee`, only from its
        first packet. Those of a camera that is no longer recorded stay. A file is deleted only if
        it has the sink's form of name, and the comment that the sink writes into it.

    Codecs:
        H.264, HEVC, AV1, VP9, MPEG-1, 2 and 4 and MJPEG are copied, and so are AAC, Opus, MP2, MP3,
        AC-3, E-AC-3, FLAC and ALAC. Other sound, such as G.711, is converted to AAC. Other video is
        encoded as H.264, which takes far more CPU. Raw H.264 and AVI do not say when B-frames are
        shown, so those get their times in stored order.

    Events and counts:
        "segment_saved" has the file's path. "write_failed" and "write_resumed" say when a source's
        recording fails and works again. "damaged" is for the first packet that cannot be converted.
        A packet is consumed once it is in a file, dropped if that failed, filtered if it came
        before the first keyframe, and failed if it could not be converted.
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
