"""A decoder that takes either kind of work: planned tasks, or a sequential tail."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from stages.items._frame_run import ComingRun
from stages.media.codec._codec import Codec, CodecTemplate
from stages.media.codec._frames import FrameOptions, RunMaker
from stages.media.codec._planned import Decoded, PlannedDecoding
from stages.media.codec._sequential import SequentialDecoding
from stages.media.demux._demuxer import Packet
from stages.media.demux._gop import SequentialTail
from stages.media.demux._inspector import CodedFrame
from stages.media.demux._streams import StreamFacts
from stages.media.plan._tasks import DecodeTask


@dataclass(frozen=True)
class Coding:
    """All that a decoder needs to know of a stream. It does not refer to the container.

    Attributes:
        first_packet: A decoder that starts later must read the headers in this first.
    """

    shown: str
    facts: StreamFacts
    template: CodecTemplate
    first_packet: Packet | None
    is_camera: bool


class Decoder:
    """Does one piece of work after another, on one thread at a time.

    Args:
        stops_at_damage: The caller will not go past damage, so nothing after it need be decoded.
    """

    def __init__(self, coding: Coding, options: FrameOptions, *, stops_at_damage: bool) -> None:
        self._coding = coding
        self._stops_at_damage = stops_at_damage
        self._codec = Codec(coding.template)
        self._maker = RunMaker(coding.shown, coding.facts, self._codec, options)
        self._has_other_parameters = False
        self._paused: PlannedDecoding | None = None

    def decode(
        self, task: DecodeTask, threads: int, *, may_go_on: bool = False
    ) -> Iterator[Decoded | ComingRun]:
        """Give the wanted frames of `task`.

        Args:
            may_go_on: Keep the decoder's state afterwards, for a later task of the same GOP.
        """
        wanted = deque(task.wanted)
        if (decoding := self._paused) is not None and self.can_go_on_with(task):
            self._paused = None
            yield from decoding.frames(wanted)
        if wanted and threads > 1:
            decoding = self._start(task, threads, may_go_on)
            yield from decoding.frames(wanted)
        if wanted:  # Frame threads stop at damage, and the rest is decoded without them.
            decoding = self._start(task, 1, may_go_on)
            yield from decoding.frames(wanted)
        self._paused = decoding if may_go_on and decoding and decoding.is_sound else None

    def can_go_on_with(self, task: DecodeTask) -> bool:
        """Whether the frames of `task` lie ahead in the GOP that this decoder has paused in."""
        if (paused := self._paused) is None or paused.task.packets is not task.packets:
            return False
        return task.wanted[0][0] > paused.position

    def start_tail(
        self, tail: SequentialTail, packets: Iterator[CodedFrame | None], threads: int
    ) -> SequentialDecoding:
        self._restart(tail, threads)
        return SequentialDecoding(
            tail,
            packets,
            self._coding.facts,
            self._codec,
            self._maker,
            is_camera=self._coding.is_camera,
            threaded=threads > 1,
            stops_at_damage=self._stops_at_damage,
        )

    def close(self) -> None:
        self._paused = None
        self._codec.close()

    def _start(self, task: DecodeTask, threads: int, may_go_on: bool) -> PlannedDecoding:
        self._restart(task, threads)
        return PlannedDecoding(
            task,
            self._codec,
            self._maker,
            reorders=self._coding.facts.reorders,
            threaded=threads > 1,
            stops_at_damage=self._stops_at_damage,
            may_go_on=may_go_on,
        )

    def _restart(self, work: DecodeTask | SequentialTail, threads: int) -> None:
        self._paused = None
        if work.needs_new_decoder or self._has_other_parameters:
            self._codec.close()
        self._has_other_parameters = work.needs_new_decoder
        self._codec.restart(threads, None if work.is_first else self._coding.first_packet)
        self._maker.restart()
