"""Turns packets or samples, whatever their times and formats, into one unbroken row of samples."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import av
import numpy as np

from stages.items._packet import StreamInfo, codes_alike
from stages.media._payload import Payload
from stages.media.codec._resampler import Resampler, Samples

# Sound that is stamped within this many seconds of the last one's end follows on from that.
# If two packets in a row miss by the same, but for rounding, it is no jitter, and less is allowed.
_JITTER, _ROUNDING, _MOST_MISS = 0.01, 0.0011, 0.003
_SILENCE = 1 << 15


class UnbrokenSound:
    """Places each sample by its time. A gap becomes silence, and an overlap is left out.

    Args:
        start: The time of the first sample.
        on_damage: Is told why a packet cannot be decoded. Its sound is then silence.
    """

    def __init__(
        self, rate: int, channels: int, start: float, on_damage: Callable[[str], None]
    ) -> None:
        self.start, self._rate, self._on_damage = start, rate, on_damage
        self._layout = av.AudioLayout(f"{channels}c")
        self._decoder: tuple[StreamInfo, Any] | None = None
        self._resampler: Resampler | None = None
        self._kind: object = None
        self._follows = start  # when the sound that was added last ends
        self._miss = 0.0  # how much later than due that sound was stamped
        # These count the track's samples: how many there are, the place of the resampler's next,
        # and those that may be used.
        self._written = self._next = 0
        self._first, self._stop = 0, math.inf

    def keep(self, start: float, end: float) -> Iterator[Samples]:
        """End the sound so far, and keep only this stretch of that to come."""
        yield from self.drain()
        self._decoder = None
        self._first, self._stop = self._sample_at(start), self._sample_at(end)

    def add_packet(self, packet: Payload) -> Iterator[Samples]:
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

    def add(self, frame: av.AudioFrame, time: float | None = None) -> Iterator[Samples]:
        """Give the samples that are ready after `frame`. With no `time`, it follows the last."""
        kind = frame.format.name, frame.layout.name, frame.sample_rate
        seconds = frame.samples / frame.sample_rate
        time = self._follows if time is None else time
        miss, before = time - self._follows, self._miss
        is_steady, self._miss = abs(miss - before) < _ROUNDING, miss
        has_moved = abs(miss) > (_MOST_MISS if is_steady else max(_JITTER, seconds / 2))
        if self._resampler is None or kind != self._kind or has_moved:
            yield from self.drain()
            self._resampler, self._kind = Resampler(frame, self._layout, self._rate), kind
            self._next, self._follows = round((time - self.start) * self._rate), time
        self._follows += seconds
        frame.pts = None
        for samples in self._resampler.convert(frame):
            yield from self._place(samples)

    @property
    def end(self) -> float:
        """The time at which the samples that have been given end."""
        return self.start + self._written / self._rate

    def _sample_at(self, time: float) -> Any:
        return time if math.isinf(time) else round((time - self.start) * self._rate)

    def drain(self) -> Iterator[Samples]:
        """Give what the resampler still holds."""
        resampler, self._resampler = self._resampler, None
        for samples in () if resampler is None else resampler.convert(None):
            yield from self._place(samples)

    def _place(self, samples: Samples) -> Iterator[Samples]:
        at, self._next = self._next, self._next + samples.shape[1]
        first, stop = max(at, self._first, self._written), int(min(self._next, self._stop))
        if first >= stop:
            return
        while (missing := min(first - self._written, _SILENCE)) > 0:
            self._written += missing
            yield np.zeros((len(samples), missing), np.float32)
        self._written = stop
        yield samples[:, first - at : stop - at]


def _decoder_for(first: Payload) -> Any:
    stream = first.stream
    decoder: Any = av.CodecContext.create(stream.codec, "r")
    stream._describe_to(decoder)
    decoder.thread_count = 1
    if stream.codec.startswith("adpcm_g726") and (samples := first.seconds * stream.rate):
        # G.726 has from two to five bits a sample, and no header that says which.
        decoder.options = {"bits_per_coded_sample": str(round(8 * len(first.data) / samples))}
    return decoder
