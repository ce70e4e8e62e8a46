"""The sound of a source's packets, in pieces."""

import logging
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import final

import numpy as np

from stages._arguments import integer, positive
from stages._errors import DecodeError
from stages._limits import MOST_CHANNELS, MOST_SAMPLE_RATE
from stages.items._backlog import Backlog, Outcome
from stages.items._packet import Packet
from stages.items._sound import Sound
from stages.media._payload import Payload
from stages.media.codec._resampler import Samples
from stages.media.codec._unbroken_sound import UnbrokenSound
from streamkit import ArgumentError, InputError, Stage, StageContext

_log = logging.getLogger("streamkit")


# A shorter gap in the sound becomes silence. After a longer one, the pieces start afresh.
_LONGEST_GAP = 1.0
_LONGEST_PIECE = 3600.0
_MOST_PACKETS = 256  # of a stored video, that wait for the decoder


@final
class DecodeAudio(Stage[Packet, Sound]):
    """Decodes the sound among the packets of `Demux`, and emits it in pieces of one length.

    A source's pieces follow on from each other, on the clock of its frames. The last before its
    end, a reconnection or a gap of over a second may be short. Each source has a decoder of its
    own, so this may follow a `Merge`. It never makes a live source wait.

    A camera with no sound gives the event "no_audio".

    Args:
        rate: The samples a second.
        channels: The sound is mixed to this many.
        seconds: The length of a piece.
        backlog: The pieces that a live source keeps for a slow pipeline. Older ones are dropped.
    """

    def __init__(
        self, *, rate: int = 16_000, channels: int = 1, seconds: float = 1.0, backlog: int = 8
    ) -> None:
        self._rate = integer("DecodeAudio", "rate", rate, most=MOST_SAMPLE_RATE)
        self._channels = integer("DecodeAudio", "channels", channels, most=MOST_CHANNELS)
        if positive("DecodeAudio", "seconds", seconds) > _LONGEST_PIECE:
            raise ArgumentError(f"DecodeAudio: seconds must be at most 3600, not {seconds!r}")
        self._length = max(1, round(seconds * self._rate))
        self._backlog = integer("DecodeAudio", "backlog", backlog)

    async def work(self, context: StageContext[Packet, Sound]) -> None:
        await context.map_sources(partial(_SoundWorker, self, context))


class _SoundWorker:
    """A worker for `StageContext.map_sources`.

    A packet has the outcome of the piece that was being filled when it came.
    """

    def __init__(
        self,
        stage: DecodeAudio,
        context: StageContext[Packet, Sound],
        source: str,
        wake: Callable[[], None],
    ) -> None:
        self.is_live = self.is_busy = False
        self._stage, self._context, self._source, self._wake = stage, context, source, wake
        self._packets = Backlog[Packet](partial(self._count, "dropped"))
        self._pieces: deque[tuple[Sound, int]] = deque()  # each with its packets
        self._outcomes: Counter[Outcome] = Counter()
        self._changed = threading.Condition()
        self._is_halted = self._has_warned = False
        self._track: tuple[UnbrokenSound, Packet] | None = None  # with its latest packet
        self._parts: list[Samples] = []
        self._filled = self._given = self._packets_in_piece = 0

    @property
    def is_full(self) -> bool:
        return len(self._packets) >= _MOST_PACKETS and not (self.is_live or self._is_halted)

    def put(self, packet: Packet) -> None:
        if not isinstance(packet, Packet):
            raise InputError(f"DecodeAudio: needs packets from Demux, not {packet!r:.80}")
        self.is_live = packet._is_live
        if packet.kind == "audio":
            self._packets.put(packet, may_drop=self.is_live)
            return
        self._count("filtered", 1)
        if len(packet.streams) < 2:
            self._warn("no_audio", "it has no sound, or its Demux has audio=False")

    def take(self) -> Sound | None:
        with self._changed:
            if not self._pieces:
                return None
            piece, packets = self._pieces.popleft()
            self._outcomes["consumed"] += packets
            self._changed.notify()
        return piece

    def take_outcomes(self) -> Counter[Outcome]:
        with self._changed:
            outcomes, self._outcomes = self._outcomes, Counter()
        return outcomes

    def end(self) -> None:
        self._packets.close()

    def halt(self) -> None:
        with self._changed:
            self._is_halted = True
            self._changed.notify()
        self._packets.close()

    def run(self) -> None:
        while self._packets.wait() and not self._is_halted:
            was_full, self.is_busy = self.is_full, True
            if (packet := self._packets.take()) is not None:
                self._decode(packet)
            self.is_busy = False
            if was_full or not (self.is_live or len(self._packets)):
                self._wake()
        self._end_track()

    def _decode(self, packet: Packet) -> None:
        stage = self._stage
        if self._track is not None:
            track, latest = self._track
            is_same = (packet.source, packet.connection) == (latest.source, latest.connection)
            ends = latest.time + Payload.of(latest).seconds
            if not (is_same and latest.time - _LONGEST_GAP < packet.time < ends + _LONGEST_GAP):
                self._end_track()
        if self._track is None:
            # What comes before a video's first frame is only there to start the decoder.
            start = math.ceil(max(0.0, packet.time) * stage._rate - 1e-6) / stage._rate
            track = UnbrokenSound(stage._rate, stage._channels, start, self._note_damage)
        self._track = track, packet
        self._packets_in_piece += 1
        self._add(track.add_packet(Payload.of(packet)))

    def _end_track(self) -> None:
        if self._track is not None and not self._is_halted:
            self._add(self._track[0].drain())
            if self._filled:
                self._emit(self._filled)
            self._count("consumed", self._packets_in_piece)
        self._track, self._given, self._packets_in_piece = None, 0, 0

    def _add(self, stretches: Iterable[Samples]) -> None:
        for samples in stretches:
            self._parts.append(samples)
            self._filled += samples.shape[1]
            while self._filled >= self._stage._length:
                self._emit(self._stage._length)

    def _emit(self, length: int) -> None:
        assert self._track is not None
        (track, latest), rate, samples = self._track, self._stage._rate, np.hstack(self._parts)
        time = track.start + self._given / rate
        piece = Sound(
            samples=samples[:, :length].copy(),
            rate=rate,
            source=latest.source,
            time=time,
            wall_time=latest.wall_time + time - latest.time,
            connection=latest.connection,
        )
        self._parts, self._filled = [samples[:, length:]], self._filled - length
        self._given += length
        with self._changed:
            most = self._stage._backlog
            self._changed.wait_for(
                lambda: self.is_live or self._is_halted or len(self._pieces) < most
            )
            self._pieces.append((piece, self._packets_in_piece))
            if len(self._pieces) > most and self.is_live:
                self._outcomes["dropped"] += self._pieces.popleft()[1]
        self._packets_in_piece = 0
        self._wake()

    def _note_damage(self, reason: str) -> None:
        self._packets_in_piece -= 1
        self._count("failed", 1)
        assert self._track is not None
        opening = self._track[1]._opening
        if opening is None or not opening.is_camera:
            raise DecodeError(f"DecodeAudio cannot decode {self._source!r}: {reason}")
        self._warn("damaged", reason)

    def _warn(self, kind: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s: %r: %s", self._context.name, self._source, reason)
            self._context.report(kind, reason, source=self._source)

    def _count(self, outcome: Outcome, packets: int) -> None:
        with self._changed:
            self._outcomes[outcome] += packets
