"""Turns samples, or packets that cannot be copied, into one unbroken track of sound."""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from stages._limits import MOST_CHANNELS
from stages.items._packet import StreamInfo
from stages.media._payload import Payload
from stages.media.codec._resampler import Samples
from stages.media.codec._unbroken_sound import UnbrokenSound


def channels_of(sound: StreamInfo) -> int:
    return av.AudioLayout(sound.layout or "mono").nb_channels


class SoundEncoder:
    """Encodes an `UnbrokenSound`, whose arguments and methods it shares.

    Args:
        rate: That of the sound to come. The encoder takes the nearest that it has.

    Attributes:
        stream: Describes the packets.
    """

    def __init__(
        self,
        codec: str,
        rate: int,
        channels: int,
        start: float = 0.0,
        on_damage: Callable[[str], None] = lambda reason: None,
    ) -> None:
        encoder: Any = av.CodecContext.create(codec, "w")
        rates = [48_000] if codec == "libopus" else encoder.codec.audio_rates
        self._rate: int = min(rates, key=lambda each: (each < rate, abs(each - rate)))
        self._layout = av.AudioLayout(f"{min(max(1, channels), MOST_CHANNELS)}c")
        encoder.sample_rate, encoder.layout = self._rate, self._layout
        encoder.format = "flt" if codec == "libopus" else "fltp"
        encoder.time_base, encoder.thread_count = Fraction(1, self._rate), 1
        if codec == "libopus" and channels > 2:  # It takes only Vorbis's orders as they are.
            encoder.options = {"mapping_family": "1" if channels in (5, 6, 8) else "255"}
        encoder.open()
        self.stream = StreamInfo(
            kind="audio",
            codec=encoder.codec.canonical_name,
            time_base=Fraction(1, self._rate),
            rate=Fraction(self._rate),
            extradata=encoder.extradata or b"",
            format=encoder.format.name,
            layout=self._layout.name,
            frame_size=encoder.frame_size,
        )
        self._encoder, self._written = encoder, 0
        self._sound = UnbrokenSound(self._rate, self._layout.nb_channels, start, on_damage)

    def keep(self, start: float, end: float) -> Iterator[Payload]:
        return self._encode(self._sound.keep(start, end))

    def add_packet(self, packet: Payload) -> Iterator[Payload]:
        return self._encode(self._sound.add_packet(packet))

    def add(self, frame: av.AudioFrame, time: float | None = None) -> Iterator[Payload]:
        return self._encode(self._sound.add(frame, time))

    def finish(self) -> Iterator[Payload]:
        yield from self._encode(self._sound.drain())
        if self._written:
            yield from self._packets(None)

    @property
    def end(self) -> float:
        return self._sound.end

    def _encode(self, stretches: Iterable[Samples]) -> Iterator[Payload]:
        for samples in stretches:
            frame = audio_frame(samples, self._rate)
            frame.pts, frame.time_base = self._written, self.stream.time_base
            self._written += frame.samples
            yield from self._packets(frame)

    def _packets(self, frame: av.AudioFrame | None) -> Iterator[Payload]:
        for packet in self._encoder.encode(frame):
            time = self._sound.start + packet.pts / self._rate
            yield Payload(self.stream, bytes(packet), time, self.stream.frame_size / self._rate)


def audio_frame(samples: Samples, rate: int) -> av.AudioFrame:
    layout = av.AudioLayout(f"{len(samples)}c").name
    frame = av.AudioFrame.from_ndarray(
        np.ascontiguousarray(samples.T).reshape(1, -1), "flt", layout
    )
    frame.sample_rate = rate
    return frame
