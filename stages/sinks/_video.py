"""Frames as a video, with the sound of their source."""

import logging
import math
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from typing import Any, Never, final

from stages._arguments import one_of
from stages._errors import DecodeError
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch
from stages.items._info import FrameInfo
from stages.items._tensor_batch import TensorBatch
from stages.media._payload import Payload
from stages.media._source_sound import SoundIsWanted, SourceSound
from stages.media.write._encoding import Encoding
from stages.media.write._timing import FrameClock, has_time
from stages.media.write._video_file import Destination, VideoFile, VideoTarget
from stages.sinks._stills import stills_of
from stages.sinks._writer import checked_rate
from streamkit import InputError, Sink, StageContext

_log = logging.getLogger("streamkit")

Item = Frame | FrameBatch | TensorBatch

# Sound is taken this many seconds after its picture, when any jump of the source's clock is known.
_SOUND_DELAY = 0.5


@final
class VideoSink(Sink[Item]):
    """Encodes one source's frames as `VideoWriter` does, and keeps the sound that goes with them.

    Time starts at the first frame. If the source's time starts again, as when a camera is removed
    and added again, the video goes on after the pause. Tensors must be RGB or gray, with no `mean`
    or `std`. The arguments that are not listed here are those of `VideoWriter`.

    Args:
        path: A path, or a binary file.
        fps: Show the frames at this rate, and not at their own times. If that changes their speed,
            the sound is left out.
        audio: Keep the sound of a stored video, or of whatever `Demux` reads.

    Sound:
        It is kept from the first frame to the last. It is copied if it is unbroken and the format
        can hold it, and otherwise converted. It is left out, with the event "audio_left_out", if
        the frames have lost their infos. So it is if sound that passes only once, from `Demux` or a
        pipe, runs over 65,536 packets ahead of the frames, or 4,096 from a camera.

    Ending:
        After an error or Ctrl-C, the frames that it was given are still encoded. A second Ctrl-C
        stops waiting for that. With no frame there is no file, which is a warning after a drain and
        otherwise an `InputError`.

        After a kill, the partial file lacks its last quarter of a second and what the encoder held:
        about 60 frames, or 15 of a live source. It has sound only if that was being copied. After a
        full disk it may end in a broken piece. `JsonLinesSink` has more on partial files.
    """

    def __init__(
        self,
        path: VideoTarget,
        *,
        fps: float | None = None,
        audio: bool = True,
        quality: float | None = None,
        lossless: bool = False,
        codec: str | None = None,
        pixel_format: str | None = None,
        options: Mapping[str, object] | None = None,
        format: str | None = None,
        overwrite: bool = False,
    ) -> None:
        self._destination = Destination.checked("VideoSink", path, format, overwrite)
        container = self._destination.container
        self._encoding = Encoding.checked(
            "VideoSink",
            container,
            quality=quality,
            lossless=lossless,
            codec=codec,
            pixel_format=pixel_format,
            options=options,
        )
        self._rate = checked_rate("VideoSink", fps)
        audio = one_of("VideoSink", "audio", audio, (True, False))
        self._keeps_sound = audio and container.sound_encoder is not None

    async def work(self, context: StageContext[Item, Never]) -> None:
        if self._keeps_sound:
            context.offer(SoundIsWanted(), moves=False)
        run = _VideoRun(self, context)
        context.queue.defer(run.close)
        await context.queue.run(run.file.open)
        await context.map(run.append)
        if context.draining and not run.file.frames:
            shown = self._destination.path or "the file"
            run.warn(
                "nothing_written", f"no frame came before the drain, so {shown} is not written"
            )
        else:
            await context.queue.run(run.finish)


class _VideoRun:
    """One run of a `VideoSink`. Its methods block."""

    def __init__(self, sink: VideoSink, context: StageContext[Item, Never]) -> None:
        self.file = VideoFile(
            sink._destination,
            sink._encoding,
            context.device.threads,
            rate=sink._rate,
            on_damage=lambda reason: self._warn_of_sound(f"{reason}, so that part is silent"),
            keep_alive=context.keep_alive,
        )
        self._context = context
        self._clock = FrameClock(sink._rate)
        self._source: str | None = None
        self._keeps_sound, self._has_warned = sink._keeps_sound, False
        # The sound that is being taken, what is added to its times, and where it has got to.
        self._sound: SourceSound | None = None
        self._packets: Generator[Payload | None, None, None] | None = None
        self._shift, self._reached = 0.0, -math.inf

    def append(self, item: Item) -> Any:
        if not isinstance(item, Item):
            advice = "; a Map's function must return its frame" if item is None else ""
            raise InputError(
                f"VideoSink takes frames or a TensorBatch, not {type(item).__name__}{advice}"
            )
        clock = self._clock
        for still in stills_of(self.file.encoding, item):
            assert still.info is not None
            self._source = self._source or still.info.source
            if still.info.source != self._source:
                raise InputError(
                    f"VideoSink takes one source, but got {still.info.source!r} after "
                    f"{self._source!r}; PerSource gives each a sink of its own"
                )
            end, time = clock.time + clock.gap, clock.place(still.info)
            try:
                if self._keeps_sound:
                    self._follow(still.info, time, end)
            finally:
                self.file.add(still, time, clock.gap)

    def finish(self) -> None:
        self._end_sound(self._clock.time + self._clock.gap)
        self.file.finish()

    def close(self) -> None:
        with closing(self.file), suppress(DecodeError, OSError):
            self._end_sound(self._clock.time + self._clock.gap)

    def warn(self, kind: str, message: str) -> None:
        _log.warning("%s: %s", self._context.name, message)
        self._context.report(kind, message)

    def _follow(self, info: FrameInfo, time: float, end_of_last: float) -> None:
        """Take the sound up to a frame that is shown at `time`."""
        sound, clock = self._context.shared(SourceSound), self._clock
        is_in_step = clock.rate is None or abs(info.time + clock.shift - time) <= clock.gap
        if sound is not None and not (has_time(info) and is_in_step):
            self._end_sound(-math.inf)
            self._keeps_sound = False
            self.file.sound.close()
            why = "fps changes their speed" if has_time(info) else "they have no info"
            self._warn_of_sound(f"its sound would not match the frames, since {why}")
            return
        if sound is not self._sound or clock.shift != self._shift:
            self._end_sound(end_of_last)
            self.file.sound.start_stretch(time)
            self._sound, self._shift, self._reached = sound, clock.shift, -math.inf
            self._packets = None if sound is None else sound.packets(info.time)
            self._take_sound(time + 0.001)
        self._take_sound(time - _SOUND_DELAY)

    def _take_sound(self, until: float) -> None:
        while self._packets and self._reached < until and (packet := next(self._packets, None)):
            time = packet.time + self._shift
            if self._sound and self._sound.lost_until + self._shift > max(0, self._reached):
                self._warn_of_sound("its frames are so far apart that some sound was dropped")
            self._reached = time + packet.seconds
            self.file.add_sound(packet.at(time))

    def _end_sound(self, end: float) -> None:
        if self._packets is not None:
            with closing(self._packets):
                self._take_sound(end)
            self._packets = None

    def _warn_of_sound(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.warn("audio_left_out", f"{self._source!r}: {message}")
