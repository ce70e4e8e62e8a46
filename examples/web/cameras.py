"""The app's one run: its cameras, what was last seen in each, and what is kept of them."""

import asyncio
import contextlib
import dataclasses
from pathlib import Path

import anyio

from stages import CallbackSink, ClipSink, DecodePackets, Demux, SegmentSink
from streamkit import Merge, Tee
from web.sightings import Sighting

CLIPS_LISTED, MOST_CLIP_BYTES, MOST_RECORDED_BYTES = 20, 500_000_000, 2_000_000_000
# Overlapping triggers make one clip, so without a pause a busy camera's clip would never end.
SECONDS_BETWEEN_CLIPS = 30


@dataclasses.dataclass
class Camera:
    source: Demux
    name_in_run: str | None = None  # None once it has been stopped, or has failed
    has_ended: bool = False
    latest: Sighting | None = None
    problem: str | None = None
    next_clip_time: float = 0.0

    @property
    def is_running(self):
        return self.name_in_run is not None and not self.has_ended

    def reset(self, name_in_run=None, problem=None):
        self.name_in_run, self.problem, self.has_ended = name_in_run, problem, False
        self.latest, self.next_clip_time = None, 0.0

    def as_json(self):
        return {
            "name": self.source.name,
            "running": self.is_running,
            "problem": "The video has ended." if self.has_ended else self.problem,
        } | (self.latest.as_json() if self.latest else {})


def live(source):
    """A `Path` is one of the app's own stand-ins, whose folder would tell the user nothing."""
    name = source.stem if isinstance(source, Path) else None
    return Demux(source, name=name, live=True, loop=Path(source).is_file(), reconnect=True)


class Cameras:
    """Only the event loop uses this, so nothing here needs to be safe for threads."""

    def __init__(self, sources, stages, fps, clips, recordings):
        self.all = [Camera(live(source)) for source in sources]
        self.run = self.problem = self.clip_problem = None
        self._stages, self._fps, self._changing = stages, fps, anyio.Lock()
        self._clip_library, self._clips = clips, clips.spans()[-CLIPS_LISTED:]
        self._segment_sink = SegmentSink(recordings.folder, max_bytes=MOST_RECORDED_BYTES)
        self._clip_sink = ClipSink(
            clips.folder, before=1, after=2, max_bytes=MOST_CLIP_BYTES, on_saved=self._list_clips
        )

    @contextlib.asynccontextmanager
    async def running(self):
        merge = Merge(latest=True, on_error=self._note_failure)
        async with (merge | self._stages | CallbackSink(self._keep)).open() as self.run:
            for camera in self.all:
                await self.start(camera)
            watcher = asyncio.create_task(self._watch())
            yield
            await self.run.drain(timeout=5)  # This finishes the clips that are being written.
        await watcher

    async def start(self, camera):
        async with self._changing:
            if not camera.is_running:
                decode = DecodePackets(fps=self._fps, keep_frame=True)
                pipeline = camera.source | Tee(self._segment_sink) | Tee(self._clip_sink) | decode
                camera.reset(await self.run.add_source(pipeline))

    async def stop(self, camera):
        async with self._changing:
            if (name := camera.name_in_run) is not None:
                camera.reset()
                with contextlib.suppress(ValueError):  # It has just failed, and left by itself.
                    await self.run.remove_source(name)

    def save_clip(self, camera, time):
        """Save around the frame with this time. Return whether the camera has anything to save."""
        if camera.latest is None:
            return False
        shown = camera.latest.info
        return self._clip_sink.trigger(dataclasses.replace(shown, time=min(time, shown.time)))

    def as_json(self):
        stats, rows = self.run.stats(), {}
        for row in stats.stages:  # A camera that was started again has older rows of its name.
            if row.source is not None and not row.inputs:
                rows[row.source] = []
            rows.setdefault(row.source, []).append(row)
        running = [camera.name_in_run for camera in self.all if camera.is_running]
        present = [row for name in (*running, None) for row in rows.get(name, ())]
        return {
            "cameras": [{"number": n} | camera.as_json() for n, camera in enumerate(self.all)],
            "clips": self._clips[::-1],
            "clip_problem": self.clip_problem,
            "stages": [
                dataclasses.asdict(row)
                for row in present
                if row.inputs or row.source or row.name == "Merge"
            ],
            "elapsed": stats.elapsed,
            "bottleneck": stats.bottleneck,
            "problem": self.problem,
        }

    def _named(self, name):
        return [camera for camera in self.all if name is not None and camera.name_in_run == name]

    async def _keep(self, sighting):
        for camera in self._named(sighting.info.source):
            camera.latest = sighting
            if sighting.has_new_object and sighting.info.time >= camera.next_clip_time:
                camera.next_clip_time = sighting.info.time + SECONDS_BETWEEN_CLIPS
                self._clip_sink.trigger(sighting.info)

    def _list_clips(self, recording):
        """This runs on the sink's thread."""
        self._clips = self._clip_library.spans()[-CLIPS_LISTED:]

    async def _note_failure(self, failure):
        for camera in self._named(failure.source):
            camera.reset(problem=str(failure.error))

    async def _watch(self):
        async for event in self.run.events():
            if event.kind in ("clip_saved", "write_resumed", "write_failed"):
                self.clip_problem = None if event.kind != "write_failed" else event.message
            for camera in self._named(event.source):
                if event.kind in ("connected", "disconnected"):
                    camera.problem = None if event.kind == "connected" else event.message
                elif event.kind in ("source_started", "source_ended"):
                    camera.has_ended = event.kind == "source_ended"
        try:
            await self.run.wait()
        except Exception as error:
            self.problem = f"The pipeline has failed, so the app must be restarted: {error}"
