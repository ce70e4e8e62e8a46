"""Decodes a task, whose wanted frames were chosen beforehand."""

import itertools
import operator
from collections import deque
from collections.abc import Generator, Iterator
from functools import cached_property

import av

from stages._errors import DecodeError
from stages.items._frame_run import ComingRun, FrameRun, RunKind
from stages.items._info import Infos
from stages.kernels._library import PictureCall
from stages.media.codec._codec import Codec, labelled
from stages.media.codec._damage import Damage
from stages.media.codec._direct import Progress
from stages.media.codec._frames import RunMaker
from stages.media.demux._gop import NOT_OURS, REORDERING
from stages.media.plan._tasks import DecodeTask, WantedFrame

Decoded = FrameRun | Damage | None
"""None comes for each packet that adds to no run, so that the caller can stop there."""

# A run ends once the next wanted frame is this many away, so that it does not wait for that.
_LONGEST_GAP = 8
_PTS, _IS_DISCARD = operator.attrgetter("pts"), operator.attrgetter("is_discard")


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
        maker: RunMaker,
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
        # A picture has the pts of its packet, so each packet needs one of its own.
        self._packets, stamps = task.packets, list(map(_PTS, task.packets))
        if None in stamps or len(set(stamps)) < len(stamps) or any(map(_IS_DISCARD, task.packets)):
            stamps = list(range(len(stamps)))
            self._packets = list(map(labelled, task.packets, stamps))
        self._position_of = dict(zip(stamps, task.positions, strict=True))
        self._sent = 0
        self._is_flushed = False
        self._ready: deque[av.VideoFrame] = deque()

    @cached_property
    def _stamp_at(self) -> dict[int, int]:
        """The pts of the picture at each display position. Only direct decoding needs it."""
        return {position: stamp for stamp, position in self._position_of.items()}

    def frames(self, wanted: deque[WantedFrame]) -> Iterator[Decoded | ComingRun]:
        """Give the `wanted` frames, and take each off as it is decoded or found damaged.

        Where they follow each other with no gap, a `ComingRun` offers them for direct decoding.
        """
        maker = self._maker
        try:
            for step in self._steps(wanted):
                if step is not None:
                    maker.finish()
                elif not maker.runs:
                    yield None
                yield from self._finished_runs()
                if step is not None:
                    yield step
        except DecodeError:  # The frames before a picture that is refused come first.
            yield from self._finished_runs()
            raise
        maker.finish()
        yield from self._finished_runs()

    def _finished_runs(self) -> Iterator[FrameRun]:
        while self._maker.runs:
            yield self._maker.runs.popleft()

    def _steps(self, wanted: deque[WantedFrame]) -> Iterator[ComingRun | Damage | None]:
        """Give the wanted pictures to the maker. Yield None wherever it may have a run."""
        maker, ready, position_of = self._maker, self._ready, self._position_of.get
        for coming in self._decoding(wanted):
            if coming is not None:
                yield coming
                if not wanted:
                    return
                continue
            if self._cut is not None:
                yield self._cut
                self._cut = None
            while ready:
                picture = ready.popleft()
                if picture.key_frame:
                    maker.note_keyframe(picture)
                if (label := position_of(picture.pts, NOT_OURS)) < 0:
                    continue
                self.position = max(self.position + 1, label if self._trusts_labels else 0)
                position, index, time = wanted[0]
                if picture.is_corrupt or position < self.position:
                    self.is_sound = False
                    if self._threaded:
                        return
                    yield from self._with_damage(picture, label, wanted)
                elif position == self.position:
                    wanted.popleft()
                    maker.add(picture, index, time)
                if not wanted:
                    return
                if maker.runs:
                    yield None
            if wanted[0][0] > self.position + _LONGEST_GAP:
                maker.finish()
            yield None
        self.is_sound = False
        if self._cut is not None:
            yield self._cut
        while wanted and not self._threaded:
            yield self._missed(wanted.popleft())

    def _with_damage(
        self, picture: av.VideoFrame, label: int, wanted: deque[WantedFrame]
    ) -> Iterator[Damage]:
        """Deal with a picture that was patched, or that came in place of a wanted one."""
        while wanted and wanted[0][0] < self.position:
            yield self._missed(wanted.popleft())
        if not wanted:
            return
        position, index, time = wanted[0]
        if is_wanted := position == self.position:
            wanted.popleft()
        if picture.is_corrupt and label != self._last:
            yield Damage("broken", time, frames=int(is_wanted))
        elif is_wanted:
            if picture.is_corrupt:
                yield Damage("cut")
            self._maker.add(picture, index, time)

    def _missed(self, frame: WantedFrame) -> Damage:
        return Damage("missing" if self._error is None else "broken", frame[2], self._error, 1)

    def _decoding(self, wanted: deque[WantedFrame]) -> Iterator[ComingRun | None]:
        """Decode a few packets at each step. The caller then takes all that is in `_ready`."""
        task, codec, ready, packets = self.task, self._codec, self._ready, self._packets
        needed = {position for position, _, _ in wanted} if task.skips else set()
        skips_before, end = task.frame_count, len(task.packets)
        if self._may_go_on:
            skips_before = wanted[-1][0]
        elif needed:
            end = 1 + max(n for n, position in enumerate(task.positions) if position in needed)
        takes_each = wanted[-1][0] - wanted[0][0] < len(wanted) and not task.skips
        in_vain = None  # the kind of picture whose announcement has come to nothing
        if ready:
            yield None
        while not self._is_flushed:
            if (n := self._sent) >= end or (self._error is not None and self._stops_at_damage):
                # What the decoder holds may be shown before the damage.
                self._is_flushed = True
                ready += codec.flush() or ()
                yield None
                continue
            progress, usual = None, self._maker.usual if takes_each else None
            if usual and usual is not in_vain and wanted[0][0] == self.position + 1:
                progress = yield from self._announce(*usual, wanted)
                in_vain = None if progress is not None and progress.taken else usual
            if progress is not None:
                sent, has_failed = progress.sent, progress.error is not None
            else:
                if task.skips:
                    is_unwanted = 0 <= (at := task.positions[n]) < skips_before and at not in needed
                    if (skip := task.skips[n] if is_unwanted else "never") == "always":
                        self._sent += 1
                        continue
                    codec.context.skip_frame = "DEFAULT" if skip == "never" else "NONREF"
                count = 1 if task.skips else self._packets_at_once(wanted[-1][0] - self.position)
                sent = codec.decode_into(ready, packets[n : n + count])
                has_failed = sent < count
            self._sent += sent
            if has_failed:
                if ready:  # These came before the failure.
                    yield None
                self.is_sound = False
                if self._threaded:
                    return
                self._note_failure(task.positions[self._sent])
                self._sent += 1
            yield None

    def _packets_at_once(self, most: int) -> int:
        """A keyframe goes alone, since it may change the size and the aspect ratio, and the codec
        tells only the latest of those.
        """
        packets, stop = self._packets, self._sent + 1
        if not packets[self._sent].is_keyframe:
            last = min(len(packets), self._sent + min(self._maker.room, most))
            while stop < last and not packets[stop].is_keyframe:
                stop += 1
        return stop - self._sent

    def _announce(
        self, kind: bytes, run_kind: RunKind, wanted: deque[WantedFrame]
    ) -> Generator[ComingRun, None, Progress | None]:
        """Return what was decoded meanwhile, or None if the announcement was ignored."""
        progress = None

        def decode(call: PictureCall) -> Infos:
            nonlocal progress
            positions, indices, times = zip(*itertools.islice(wanted, call.pictures), strict=True)
            packets = self._packets[self._sent : self._sent + len(positions) + 2 * REORDERING]
            stamps = [self._stamp_at[position] for position in positions]
            progress = self._codec.decode_directly(self._ready, packets, kind, stamps, call)
            self.position += (taken := progress.taken)
            for _ in range(taken):
                wanted.popleft()
            return self._maker.note_taken(indices[:taken], times[:taken])

        yield ComingRun(run_kind, len(wanted), decode)
        return progress

    def _note_failure(self, position: int) -> None:
        if position == NOT_OURS:
            return
        self._trusts_labels = self.task.has_true_order
        if position == self._last:
            self._cut = Damage("cut", error=self._codec.error)
        else:
            self._error = self._codec.error
