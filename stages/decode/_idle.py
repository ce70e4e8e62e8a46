"""Decodes only keyframes while nothing moves, and catches up when one of them shows a change."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from stages.items._frame import Frame
from stages.items._frame_run import FrameRun
from stages.media._forward import ForwardRead
from stages.media.codec._damage import Damage
from stages.media.codec._decoder import Decoder
from stages.media.codec._sequential import Chooser, SequentialDecoding
from stages.media.demux._demuxer import hide
from stages.media.demux._gop import REORDERING
from stages.media.demux._inspector import CodedFrame
from stages.media.demux._timeline import Timeline
from stages.motion._detector import MotionDetector

# A GOP that is longer than this is decoded, rather than kept.
_MOST_PACKETS, _MOST_BYTES = 1024, 32_000_000


class IdleSources(set[str]):
    """The names of the sources whose decoders need no packet until the next keyframe.

    `DecodePackets` offers this to `Demux`, since waking a thread or the event loop for each packet
    costs more than all else that is done with an idle camera's.
    """


class IdleDecoding:
    """Gives frames that the detector has marked, with the times and indices of a full decoding.

    Args:
        on_unwanted: Is told how many frames were left out.
        on_idle: Is told True while packets are only being kept, and False once they are needed.
        on_wake: Is called before the frames of the packets that were kept.
    """

    def __init__(
        self,
        read: ForwardRead,
        decoder: Decoder,
        threads: int,
        detector: MotionDetector,
        *,
        on_unwanted: Callable[[int], None],
        on_idle: Callable[[bool], None],
        on_wake: Callable[[], None],
    ) -> None:
        self._read = read
        self._decoder = decoder
        self._threads = threads
        self._detector = detector
        self._on_unwanted = on_unwanted
        self._on_idle = on_idle
        self._on_wake = on_wake
        self._tail = read.scanner.tail()
        self._ahead: deque[CodedFrame] = deque()  # read, and not yet decoded or passed over
        self._is_first_shown = False  # The frame of the first of those has been dealt with.

    def frames(self) -> Iterator[Frame | Damage | None]:
        sampler = self._read.sampler
        while self._has(0) and not sampler.is_done:
            yield from self._decode_while_moving()
            if self._has(0) and not sampler.is_done:
                yield from self._look_at_keyframes()

    def _decode_while_moving(self) -> Iterator[Frame | Damage | None]:
        """Decode all that was kept, and go on to an entry point at which nothing moves."""
        ahead, detector, sampler = self._ahead, self._detector, self._read.sampler

        def packets() -> Iterator[CodedFrame]:
            for _ in range(len(ahead)):
                yield ahead.popleft()
            while self._has(0) and (ahead[0].entry is None or detector.is_moving):
                yield ahead.popleft()

        def wants(index: int | None, time: float, is_key: bool) -> bool:
            if self._is_first_shown:
                self._is_first_shown = False
                return False
            if not (is_wanted := sampler.takes(index, time, is_key)) and not decoding.is_broken:
                self._on_unwanted(1)
            return is_wanted

        decoding = self._start(packets(), self._read.timeline)
        for step in decoding.frames(wants):
            yield detector.mark(*step.frames()) if isinstance(step, FrameRun) else step
            del step
            if sampler.is_done:
                return

    def _look_at_keyframes(self) -> Iterator[Frame | Damage | None]:
        """Go from keyframe to keyframe. Return with the packets in hand that must be decoded."""
        ahead, sampler, timeline = self._ahead, self._read.sampler, self._read.timeline
        at: int | None = 0
        while at is not None and not sampler.is_done:
            leading = self._leading_after(at)
            passed = [each for each in (*list(ahead)[:at], *leading) if not each.hidden]
            stamps = [each.pts for each in passed]
            if self._read.coding.facts.reorders and None not in stamps:
                stamps.sort(key=lambda pts: pts or 0)
            before_key = copy.copy(timeline)
            for pts in stamps:
                before_key.place(pts)
            frame = self._decode_alone(ahead[at], before_key)
            has_changed = frame is None or self._detector.is_moving or self._detector.differs(frame)
            if has_changed and at:
                break
            # The frames before this keyframe will never be decoded.
            self._on_unwanted(len(passed) - self._is_first_shown)
            for pts in stamps:
                timeline.place(pts)
            for _ in range(at):
                ahead.popleft()
            for n, each in enumerate(leading, 1):
                hide(each.packet)
                ahead[n] = each._replace(hidden=True)
            if frame is None or has_changed:
                return
            self._is_first_shown, frame = True, self._detector.mark(frame)
            if sampler.takes(frame.info.index, frame.info.time, True):
                yield frame
            else:
                self._on_unwanted(1)
            del frame
            at = self._keep_to_next_entry()
        self._on_wake()

    def _keep_to_next_entry(self) -> int | None:
        """Return its place, or None if the stream ends, stalls or has too long a GOP."""
        at, nbytes = 1, 0
        self._on_idle(True)
        try:
            while at < _MOST_PACKETS and nbytes < _MOST_BYTES and self._has(at):
                if self._ahead[at].entry is not None:
                    return at
                at, nbytes = at + 1, nbytes + self._ahead[at].packet.size
            return None
        except TimeoutError:  # What made the camera fall silent may be in the packets in hand.
            return None
        finally:
            self._on_idle(False)

    def _leading_after(self, at: int) -> list[CodedFrame]:
        """Return the packets that follow the entry point `at`, and are shown before it."""
        found: list[CodedFrame] = []
        if self._read.coding.facts.reorders and (pts := self._ahead[at].pts) is not None:
            while len(found) < 2 * REORDERING and self._has(place := at + 1 + len(found)):
                later = self._ahead[place]
                if later.entry is not None or later.pts is None or later.pts >= pts:
                    break
                found.append(later)
        return found

    def _decode_alone(self, key: CodedFrame, timeline: Timeline) -> Frame | None:
        """Return None if it is damaged. Decoding it with the others will then tell of that."""
        takes_all: Chooser = lambda index, time, is_key: True  # noqa: E731
        steps = list(self._start(iter([key]), timeline).frames(takes_all))
        return next((step.frames()[0] for step in steps if isinstance(step, FrameRun)), None)

    def _start(self, packets: Iterator[CodedFrame], timeline: Timeline) -> SequentialDecoding:
        def is_cut(gap_would_tell: bool) -> bool:
            return not self._ahead and self._tail.is_cut(gap_would_tell)

        tail = replace(self._tail, timeline=timeline, is_cut=is_cut)
        return self._decoder.start_tail(tail, packets, self._threads)

    def _has(self, place: int) -> bool:
        while len(self._ahead) <= place:
            if (frame := self._tail.read()) is None:
                return False
            self._ahead.append(frame)
        return True
