"""Supplies the decoders with work, so that a slow network or upload never holds a core."""

import math
from collections import deque
from collections.abc import Iterator

from stages.media._forward import ForwardRead, Work
from stages.media.demux._demuxer import Interrupted
from stages.media.demux._gop import SequentialTail
from stages.media.demux._inspector import CodedFrame
from stages.media.plan._tasks import DecodeTask

# Reading further ahead than this would only take a core from the first frames.
_MOST_PACKETS, _MOST_BYTES = 64, 1_000_000
_LEAST_TAIL_PACKETS = 4


class Prefetcher:
    """A source whose reads may wait is read ahead by `fill`, on a thread outside the budget.

    A local one is read by whichever decoder needs work, since a further thread would only compete
    with them.

    Attributes:
        work: What is ready for a decoder. An error stands in the place where it was raised.
        planned_all: Nothing more will be added to `work`.
        decoders: How many are running. Each finds a task ready, however large the tasks are.
        cores: How many the latest task was given, which decides the length of the next ones.
            So does `frame_bytes`, the size of a frame as it is emitted.
        is_starved: The decoder of the tail has asked for a packet that has not been read yet.
    """

    def __init__(self, read: ForwardRead) -> None:
        self.work: deque[Work | Exception] = deque()
        self.planned_all = self.is_starved = self.halted = False
        self.decoders = self.cores = 1
        self.frame_bytes = math.inf
        self._read = read
        self._unscanned = read.scanner.packets_left
        self._tail: SequentialTail | None = None
        self._packets: deque[CodedFrame | Exception | None] = deque()
        self._bytes_in = self._bytes_out = 0
        self.is_local = read.demuxer.is_local
        # A read past the last wanted frame of a pipe might never return.
        self._is_on_demand = not read.demuxer.can_seek and read.sampler.sampling.may_end_early

    @property
    def has_work(self) -> bool:
        """Whether `peek` may have something, with no waiting."""
        return bool(self.work) or (self.is_local and not self.planned_all)

    @property
    def has_packets(self) -> bool:
        return bool(self._packets)

    @property
    def has_run_low(self) -> bool:
        return not (self.has_work or self.planned_all)

    @property
    def packets_left(self) -> float:
        """About how many packets no decoder has been given yet."""
        return self._unscanned + sum([len(task.packets) for task in self._tasks()])

    def peek(self) -> Work | Exception | None:
        """Return the next work, and leave it in `work`. One decoder at a time may call this."""
        if not self.work and self.has_work:
            self._plan()
        return self.work[0] if self.work else None

    def has_room(self, level: float) -> bool:
        """Whether `fill` has more to read, and less than the share `level` of its room is taken."""
        if self.is_local or self.halted or (self.planned_all and self._tail is None):
            return False
        if self._tail is None:
            tasks = self._tasks()
            packets, nbytes = sum([len(t.packets) for t in tasks]), sum([t.nbytes for t in tasks])
            is_short = len(tasks) < self.decoders
        elif self._is_on_demand:
            return self.is_starved and not self._packets
        else:
            packets, nbytes = len(self._packets), self._bytes_in - self._bytes_out
            is_short = packets < _LEAST_TAIL_PACKETS * level
        return is_short or (packets < _MOST_PACKETS * level and nbytes < _MOST_BYTES * level)

    def fill(self) -> None:
        """Read until there is no room. Return sooner if a decoder may be waiting for what came."""
        while self.has_room(1.0):
            if (tail := self._tail) is None:
                self._plan()
            else:
                self._read_packet(tail)
            if len(self.work if tail is None else self._packets) <= 1:
                return

    def packets(self) -> Iterator[CodedFrame | None]:
        """Give the packets of the tail, and None whenever the next has not been read yet."""
        while True:
            if self.is_local and self._tail is not None:
                self._read_packet(self._tail)
            self.is_starved = not self._packets
            if self.is_starved:
                yield None
            elif isinstance(frame := self._packets.popleft(), CodedFrame):
                self._bytes_out += frame.packet.size
                yield frame
            elif frame is None:
                return
            else:
                raise frame

    def _tasks(self) -> list[DecodeTask]:
        return [work for work in self.work.copy() if isinstance(work, DecodeTask)]

    def _plan(self) -> None:
        work: Work | Exception | None
        try:
            work = self._read.next_work(self.cores, self.frame_bytes)
        except Interrupted:
            self.halted = True
            return
        except Exception as error:
            work = error
        self._unscanned = 0 if self._read.sampler.is_done else self._read.scanner.packets_left
        if isinstance(work, SequentialTail):
            self._tail = work
        if work is not None:
            self.work.append(work)
        self.planned_all = not isinstance(work, DecodeTask)
        del work  # An error's traceback would otherwise tie it into a cycle.

    def _read_packet(self, tail: SequentialTail) -> None:
        try:
            frame = tail.read()
        except Interrupted:
            self.halted = True
        except Exception as error:
            self._tail = None
            self._packets.append(error)
        else:
            if frame is None:
                self._tail = None
            else:
                self._bytes_in += frame.packet.size
            self._packets.append(frame)
