"""Turns samples, or packets that cannot be copied, into one unbroken track of sound."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from stages.items._packet import StreamInfo
from stages.media._payload import Payload
from stages.media.codec._resampler import Resampler, Samples
from stages.media.write._muxer import codes_alike

# Sound that is stamped within this many seconds of the last one's end follows on from that.
# If two packets in a row miss by the same, but for rounding, it is no jitter, and less is allowed.
_JITTER, _ROUNDING, _MOST_MISS = 0.01, 0.0011, 0.003
_MOST_CHANNELS, _SILENCE = 8, 1 << 15


def channels_of(sound: StreamInfo) -> int:
    return av.AudioLayout(sound.layout or "mono").nb_channels


class SoundEncoder:
    """Places each sample by its time. A gap becomes silence, and an overlap is left out.

    Args:
        rate: That of the sound to come. The encoder takes the nearest that it has.
        start: The time of the track's first sample.
        on_damage: Is told why a packet cannot be decoded. Its sound is then silence.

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
        self._layout = av.AudioLayout(f"{min(max(1, channels), _MOST_CHANNELS)}c")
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
        self._encoder, self._start, self._on_damage = encoder, start, on_damage
        self._decoder: tuple[StreamInfo, Any] | None = None
        self._resampler: Resampler | None = None
        self._kind: object = None
        self._follows = start  # when the sound that was added last ends
        self._miss = 0.0  # how much later than due that sound was stamped
        # These count the track's samples: how many there are, the place of the resampler's next,
        # and those that may be used.
        self._written = self._next = 0
        self._first, self._stop = 0, math.inf

    def keep(self, start: float, end: float) -> Iterator[Payload]:
        """End the sound so far, and keep only this stretch of that to come."""
        yield from self._drain()
        self._decoder = None
        self._first, self._stop = self._sample_at(start), self._sample_at(end)

    def add_packet(self, packet: Payload) -> Iterator[Payload]:
        is_new = self._decoder is None or not codes_alike(self._decoder[0], packet.stream)
        try:
            if self._decoder is None or is_new:
                self._decoder = packet.stream, _decoder_for(packet)
            # Side data would have the decoder drop samples that the packet's time accounts for.
            frames = self._decoder[1].decode(packet._replace(side_data=()).to_av())
        except (av.FFmpegError, ValueError) as error:
            if not is_new or self._written:  # A first packet may need those before it.
                cause = getattr(error, "strerror", error)
                self._on_damage(f"its {packet.stream.codec} sound cannot be decoded ({cause})")
            return
        time = packet.time
        if is_new and packet.stream.codec == "opus":  # Its decoder leaves out its first samples.
            time += max(0, packet.seconds - sum(f.samples / f.sample_rate for f in frames))
        for frame in frames:
            yield from self.add(frame, time)
            time += frame.samples / frame.sample_rate

    def add(self, frame: av.AudioFrame, time: float | None = None) -> Iterator[Payload]:
        """Give the packets that are ready after `frame`. With no `time`, it follows the last."""
        kind = frame.format.name, frame.layout.name, frame.sample_rate
        seconds = frame.samples / frame.sample_rate
        time = self._follows if time is None else time
        miss, before = time - self._follows, self._miss
        is_steady, self._miss = abs(miss - before) < _ROUNDING, miss
        has_moved = abs(miss) > (_MOST_MISS if is_steady else max(_JITTER, seconds / 2))
        if self._resampler is None or kind != self._kind or has_moved:
            yield from self._drain()
            self._resampler, self._kind = Resampler(frame, self._layout, self._rate), kind
            self._next, self._follows = round((time - self._start) * self._rate), time
        self._follows += seconds
        frame.pts = None
        for samples in self._resampler.convert(frame):
            yield from self._place(samples)

    def finish(self) -> Iterator[Payload]:
        yield from self._drain()
        if self._written:
            yield from self._packets(None)

    @property
    def end(self) -> float:
        """The time at which the samples that have been encoded end."""
        return self._start + self._written / self._rate

    def _sample_at(self, time: float) -> Any:
        return time if math.isinf(time) else round((time - self._start) * self._rate)

    def _drain(self) -> Iterator[Payload]:
        resampler, self._resampler = self._resampler, None
        for samples in () if resampler is None else resampler.convert(None):
            yield from self._place(samples)

    def _place(self, samples: Samples) -> Iterator[Payload]:
        at, self._next = self._next, self._next + samples.shape[1]
        first, stop = max(at, self._first, self._written), int(min(self._next, self._stop))
        if first >= stop:
            return
        while (missing := min(first - self._written, _SILENCE)) > 0:
            yield from self._encode(np.zeros((len(samples), missing), np.float32))
        yield from self._encode(samples[:, first - at : stop - at])

    def _encode(self, samples: Samples) -> Iterator[Payload]:
        frame = audio_frame(samples, self._rate)
        frame.pts, frame.time_base = self._written, self.stream.time_base
        self._written += frame.samples
        return self._packets(frame)

    def _packets(self, frame: av.AudioFrame | None) -> Iterator[Payload]:
        for packet in self._encoder.encode(frame):
            time = self._start + packet.pts / self._rate
            yield Payload(self.stream, bytes(packet), time, self.stream.frame_size / self._rate)


def audio_frame(samples: Samples, rate: int) -> av.AudioFrame:
    layout = av.AudioLayout(f"{len(samples)}c").name
    frame = av.AudioFrame.from_ndarray(
        np.ascontiguousarray(samples.T).reshape(1, -1), "flt", layout
    )
    frame.sample_rate = rate
    return frame


def _decoder_for(first: Payload) -> Any:
    stream = first.stream
    decoder: Any = av.CodecContext.create(stream.codec, "r")
    stream._describe_to(decoder)
    decoder.thread_count = 1
    if stream.codec.startswith("adpcm_g726") and (samples := first.seconds * stream.rate):
        # G.726 has from two to five bits a sample, and no header that says which.
        decoder.options = {"bits_per_coded_sample": str(round(8 * len(first.data) / samples))}
    return decoder
