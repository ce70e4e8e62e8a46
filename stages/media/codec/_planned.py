"""Decodes a task, whose wanted frames were chosen beforehand."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import cast

import av

from stages._errors import DecodeError
from stages.items._frame import Frame
from stages.items._resized_frame import ResizedFrame
from stages.media.codec._codec import Codec
from stages.media.codec._damage import Damage
from stages.media.codec._frames import FrameMaker
from stages.media.demux._gop import NOT_OURS
from stages.media.plan._tasks import DecodeTask, WantedFrame

Decoded = Frame | ResizedFrame | Damage | None
"""None comes between the others, at least once a packet, so that the caller can stop anywhere."""
Run = list[Decoded]
"""Where `FrameOptions.in_runs` asks for it, the steps of a task may come several at a time."""

_Make = Callable[[av.VideoFrame, int | None, float], Frame | ResizedFrame]

NO_PICTURE: tuple[av.VideoFrame | None, ...] = (None,)


class PlannedDecoding:
    """One pass over the packets of a task, with a codec that has just been restarted.

    Args:
        reorders: The stream's frames may be shown in another order than they are stored.
        threaded: The codec has frame threads. Those report an error some packets late, and may
            lose frames after it. So this pass ends at the first sign of damage, and leaves the
            remaining frames for one without them.
        stops_at_damage: Decode no packet after one that fails.
        may_go_on: Later frames may be asked for afterwards, so none of those is skipped.

    Attributes:
        position: The display position of the latest picture.
        is_sound: There has been no sign of damage.
    """

    def __init__(
        self,
        task: DecodeTask,
        codec: Codec,
        maker: FrameMaker,
        *,
        reorders: bool,
        threaded: bool,
        stops_at_damage: bool,
        may_go_on: bool,
    ) -> None:
        self.task = task
        self.position = -1
        self.is_sound = True
        self._codec = codec
        self._maker = maker
        self._threaded = threaded
        self._stops_at_damage = stops_at_damage
        self._may_go_on = may_go_on
        self._last = task.positions[-1] if task.is_last else None
        self._error: av.FFmpegError | None = None
        self._cut: Damage | None = None
        # Counting the pictures survives timestamps in a wrong order, but not frames left out.
        self._trusts_labels = task.has_true_order and (bool(task.skips) or not reorders)
        self._sent = 0
        self._is_flushed = False
        self._ready: deque[av.VideoFrame] = deque()

    def frames(self, wanted: deque[WantedFrame]) -> Iterator[Decoded]:
        """Give the `wanted` frames, and take each off as it is made or found damaged."""
        if self._maker.run_length == 1:
            return self._steps(wanted, self._maker.make)
        # Only the caller that asks for runs gets them, so the others need not expect a list.
        return cast(Iterator[Decoded], self._in_runs(self._steps(wanted, self._maker.begin)))

    def _in_runs(self, steps: Iterator[Decoded]) -> Iterator[Run]:
        """Give the steps as lists, one for each run of pictures that was decoded at a stretch."""
        run: Run = []
        try:
            for step in steps:
                run.append(step)
                del step
                if not self._ready:
                    self._maker.finish()
                    done, run = [run], []
                    yield done.pop()
        except DecodeError:
            self._maker.finish()
            yield run
            raise
        self._maker.finish()
        yield run

    def _steps(self, wanted: deque[WantedFrame], make: _Make) -> Iterator[Decoded]:
        for picture in self._pictures(wanted):
            if self._cut is not None:
                yield self._cut
                self._cut = None
            if picture is not None and picture.key_frame:
                self._maker.note_keyframe(picture)
            if picture is None or (label := picture.pts) is None or label < 0:
                yield None
                continue
            self.position = max(self.position + 1, label if self._trusts_labels else 0)
            if picture.is_corrupt or wanted[0].position < self.position:
                self.is_sound = False
                if self._threaded:
                    return
                yield from self._with_damage(picture, label, wanted)
            elif wanted[0].position == self.position:
                yield make(picture, *wanted.popleft()[1:])
            else:
                yield None
            if not wanted:
                return
        self.is_sound = False
        if self._cut is not None:
            yield self._cut
        while wanted and not self._threaded:
            yield self._missed(wanted.popleft())

    def _with_damage(
        self, picture: av.VideoFrame, label: int, wanted: deque[WantedFrame]
    ) -> Iterator[Decoded]:
        """Deal with a picture that was patched, or that came in place of a wanted one."""
        while wanted and wanted[0].position < self.position:
            yield self._missed(wanted.popleft())
        if not wanted:
            return
        own = wanted.popleft() if wanted[0].position == self.position else None
        if picture.is_corrupt and label != self._last:
            yield Damage("broken", (own or wanted[0]).time, frames=int(own is not None))
        elif own is not None:
            if picture.is_corrupt:
                yield Damage("cut")
            yield self._maker.make(picture, *own[1:])

    def _missed(self, frame: WantedFrame) -> Damage:
        return Damage("missing" if self._error is None else "broken", frame.time, self._error, 1)

    def _pictures(self, wanted: deque[WantedFrame]) -> Iterator[av.VideoFrame | None]:
        task, ready = self.task, self._ready
        needed = {frame.position for frame in wanted} if task.skips else set()
        skips_before, end = task.frame_count, len(task.packets)
        if self._may_go_on:
            skips_before = wanted[-1].position
        elif needed:
            end = 1 + max(n for n, position in enumerate(task.positions) if position in needed)
        while True:
            while ready:
                yield ready.popleft()
            if self._is_flushed:
                return
            if self._sent >= end or (self._error is not None and self._stops_at_damage):
                # What the decoder holds may be shown before the damage.
                self._is_flushed = True
                ready += self._codec.flush() or ()
                continue
            length = min(self._maker.run_length, wanted[-1].position - self.position)
            while True:
                position = task.positions[self._sent]
                is_sent = self._send(0 <= position < skips_before and position not in needed)
                if not is_sent or length <= max(1, len(ready)) or self._sent >= end:
                    break
                # The codec tells only the latest aspect ratio, which may change at a keyframe.
                if task.packets[self._sent].is_keyframe:
                    break
            if not is_sent:
                while ready:  # These came before the failure.
                    yield ready.popleft()
                self.is_sound = False
                if self._threaded:
                    return
                self._note_failure(position)
            if not ready:
                yield None

    def _send(self, is_unwanted: bool) -> bool:
        """Decode or skip the next packet. Return False if it fails."""
        task, codec, n = self.task, self._codec, self._sent
        self._sent += 1
        if task.skips:
            skip = task.skips[n] if is_unwanted else "never"
            if skip == "always":
                return True
            codec.context.skip_frame = "DEFAULT" if skip == "never" else "NONREF"
        pictures = codec.decode(task.packets[n], task.positions[n])
        self._ready += pictures or ()
        return pictures is not None

    def _note_failure(self, position: int) -> None:
        if position == NOT_OURS:
            return
        self._trusts_labels = self.task.has_true_order
        if position == self._last:
            self._cut = Damage("cut", error=self._codec.error)
        else:
            self._error = self._codec.error
