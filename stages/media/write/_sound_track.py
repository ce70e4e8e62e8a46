"""The sound of a file that is being written. It waits, on disk if need be, for the last picture.

So it may come before or after its pictures, and whether it can be copied is decided when all of it
is known.
"""

import math
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from stages.items._packet import StreamInfo, codes_alike
from stages.media._payload import Payload
from stages.media.codec._resampler import Samples
from stages.media.demux._adts import strays_from
from stages.media.write._containers import Container
from stages.media.write._muxer import (
    is_needed_from,
    priming_seconds,
)
from stages.media.write._sound_encoder import SoundEncoder, audio_frame, channels_of

# Players take a track's packets as unbroken, so a copy may be off by no more than these seconds.
_MOST_DRIFT = 0.004
_CHUNK = 1 << 16
_MOST_IN_MEMORY = 1 << 20  # bytes
_PACKET_OVERHEAD = 200


class SoundTrack:
    """Takes packets with their times in the file, or else samples. Everything here blocks.

    Args:
        folder: Where the packets wait, in a file that has no name.

    Attributes:
        first: The first packet, if there is one.
        can_copy: So far, the packets are unbroken and alike, and the container can hold them.
    """

    def __init__(
        self, container: Container, folder: Path, on_damage: Callable[[str], None]
    ) -> None:
        self.first: Payload | None = None
        self.can_copy = True
        self._container, self._folder, self._on_damage = container, folder, on_damage
        self._file: IO[bytes] | None = None
        self._streams: list[StreamInfo] = []
        self._starts = [0.0]  # of each stretch
        self._latest: list[tuple[int, Payload]] = []  # not yet on disk; each with its stretch
        self._latest_bytes = self._lists_on_disk = 0
        self._follows: float | None = None  # when the next packet of this stretch is due
        self._encoder: SoundEncoder | None = None

    def start_stretch(self, start: float) -> None:
        """The sound from this time on does not continue that before it."""
        if start > 0:
            self._starts.append(start)
            self._follows = None
            self.can_copy &= self.first is None

    def add(self, packet: Payload) -> bool:
        """Return False if the packet is left out, as too early or as a repeat of another."""
        time, seconds, follows = packet.time, packet.seconds, self._follows
        if follows is None and not is_needed_from(self._starts[-1], packet):
            return False
        if follows is not None and time < follows - seconds / 2:
            return False
        if self.first is None:
            self.first = packet
            # Players differ on sound that starts late, and Matroska cannot hide an early start.
            self.can_copy = self._container.holds(packet.stream) and time < _MOST_DRIFT
            self.can_copy &= len(self._starts) == 1
        if not (self._streams and codes_alike(self._streams[-1], packet.stream)):
            self._streams.append(packet.stream)
        is_unbroken = follows is None or abs(time - follows) <= _MOST_DRIFT
        if not is_unbroken or len(self._streams) > 1 or strays_from(packet.stream, packet.data):
            self.can_copy = False
        is_counted = follows is not None and is_unbroken and packet.stream.frame_size
        self._follows = (follows if follows is not None and is_counted else time) + seconds
        self._latest.append((len(self._starts) - 1, packet))
        self._latest_bytes += len(packet.data) + _PACKET_OVERHEAD
        if self._latest_bytes > _MOST_IN_MEMORY:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            pickle.dump(self._latest, self._file)
            self._latest, self._latest_bytes = [], 0
            self._lists_on_disk += 1
        return True

    def add_samples(self, samples: Samples, rate: int) -> None:
        """Add (channels, samples) after those so far."""
        assert self._container.sound_encoder is not None
        if self._encoder is None:
            self._encoder = SoundEncoder(self._container.sound_encoder, rate, len(samples))
        for at in range(0, samples.shape[1], _CHUNK):
            for packet in self._encoder.add(audio_frame(samples[:, at : at + _CHUNK], rate)):
                self.add(packet)

    def finish(self, end: float) -> tuple[StreamInfo, Iterator[Payload], float] | None:
        """Return the track's description, its packets and its end, or None if it has no sound.

        Args:
            end: When the pictures end. Packets are cut there, but samples are all kept.
        """
        if self._encoder is not None:
            for packet in self._encoder.finish():
                self.add(packet)
            end = self._encoder.end
        if self.first is None or self.first.time >= end:
            return None
        stream = self.first.stream
        earliest = -math.inf
        if not self._container.is_mp4:
            earliest = -priming_seconds(stream) - 0.001
            start = next((p.time for _, p in self._stored() if p.time >= earliest), math.inf)
            self.can_copy &= min(abs(start), abs(start + priming_seconds(stream))) <= 0.001
        if self.can_copy:
            return stream, (p for _, p in self._stored() if earliest <= p.time < end - 1e-4), end
        assert self._container.sound_encoder is not None
        rate = max(int(each.rate) for each in self._streams)
        channels = max(map(channels_of, self._streams))
        encoder = SoundEncoder(self._container.sound_encoder, rate, channels, 0, self._on_damage)
        return encoder.stream, self._converted(encoder, end), end

    def close(self) -> None:
        """Forget all the sound."""
        file, self._file, self.first, self._encoder = self._file, None, None, None
        self._latest.clear()
        if file is not None:
            file.close()

    def _stored(self) -> Iterator[tuple[int, Payload]]:
        """Give each packet, with the number of its stretch."""
        if self._file is not None:
            self._file.seek(0)
            for _ in range(self._lists_on_disk):
                yield from pickle.load(self._file)
        yield from self._latest

    def _converted(self, encoder: SoundEncoder, end: float) -> Iterator[Payload]:
        current, starts = None, [*self._starts, end]
        for stretch, packet in self._stored():
            if stretch != current:
                yield from encoder.keep(starts[stretch], starts[stretch + 1])
                current = stretch
            yield from encoder.add_packet(packet)
        yield from encoder.finish()
