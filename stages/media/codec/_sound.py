"""Decodes a stretch of sound, on the clock of the video that it goes with."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import av
import numpy as np
from av.stream import Discard

from stages._errors import DecodeError
from stages.media.codec._resampler import Resampler, Samples
from stages.media.demux._demuxer import Interrupted, Packet, open_input, packets_of
from stages.media.demux._streams import choose_sound, ratio
from stages.media.io._access import Access
from stages.media.io._input import Input

# A decoder needs this many seconds before a stretch to settle, and a resampler this many around it.
_PREROLL, _MARGIN = 1.0, 0.1
# Timestamps are rounded, so sound that starts within this many seconds of the last follows on.
_JITTER = 0.01
_CHUNK = 1 << 16


class SoundReader:
    """Reads a source's main sound. Each read opens the source anew, and blocks.

    Args:
        origins: What each of the source's clocks would have read at the first frame, in seconds.
            There are several if the clock jumps, as in a broadcast.
        can_seek: A timestamp tells where its sound is stored.
    """

    def __init__(
        self,
        access: Access,
        origins: Sequence[float],
        stopping: Callable[[], bool],
        *,
        can_seek: bool,
    ) -> None:
        self._access = access
        self._origins = origins or [0.0]
        self._stopping = stopping
        self._can_seek = can_seek

    def read(self, start: float, out: Samples, rate: int) -> None:
        """Put the sound from the time `start` on into `out`, a (channels, samples) of zeros."""
        with closing(open_input(self._access)) as source:
            stream: Any = choose_sound(source.container)
            own_rate = stream.codec_context.sample_rate
            layout = stream.codec_context.layout
            if len(out) != layout.nb_channels:
                layout = av.AudioLayout(f"{len(out)}c")
            # Resampling starts where the samples of both rates coincide, so that a stretch has
            # the same values as that part of the whole.
            common = math.gcd(own_rate, rate)
            begin = math.floor((start - _MARGIN) * common)
            first = begin * own_rate // common
            last = math.ceil((start + out.shape[1] / rate + _MARGIN) * own_rate)
            pieces = self._pieces(source, stream, layout, first / own_rate)
            chunks = _without_gaps(pieces, len(out), first, last, round(_JITTER * own_rate))
            if rate != own_rate:
                chunks = _resampled(chunks, layout, own_rate, rate)
            at = begin * rate // common - round(start * rate)
            for chunk in chunks:
                part = chunk[:, max(0, -at) : max(0, out.shape[1] - at)]
                out[:, max(0, at) :][:, : part.shape[1]] = part
                at += chunk.shape[1]

    def _pieces(
        self, source: Input, stream: av.AudioStream, layout: av.AudioLayout, start: float
    ) -> Iterator[tuple[int, Samples]]:
        """Give the sound at its own rate, each piece with the number of its first sample."""
        rate, tick = stream.codec_context.sample_rate, float(ratio(stream.time_base))
        converter, converts = None, None
        origin, expected = self._origins[0], None
        for packet in self._packets(source, stream, start - _PREROLL):
            if packet.pts is not None:
                clock = packet.pts * tick
                if expected is not None and abs(clock - origin - expected) > _JITTER:
                    origin = _nearest(self._origins, clock - expected)
                if (expected := clock - origin) < start - _PREROLL and packet.size:
                    expected += float(packet.duration or 0) * tick
                    continue
            try:
                frames = stream.codec_context.decode(packet)
            except av.FFmpegError as error:
                if expected is None or expected < start:
                    continue  # The first packets after a seek may need those before them.
                raise DecodeError(
                    f"cannot decode the sound of {self._access.shown} at {expected:.3f} s: "
                    f"a packet is damaged ({error.strerror})"
                ) from error
            for frame in frames:
                at = (expected or 0.0) if frame.pts is None else frame.pts * tick - origin
                expected = at + frame.samples / frame.sample_rate
                if (kind := (frame.format.name, frame.layout.name, frame.sample_rate)) != converts:
                    converter, converts = Resampler(frame, layout, rate), kind
                assert converter is not None
                frame.pts = None
                if converted := list(converter.convert(frame)):
                    yield round(at * rate), np.concatenate(converted, axis=1)

    def _packets(self, source: Input, stream: av.AudioStream, start: float) -> Iterator[Packet]:
        container = source.container
        if self._can_seek and source.can_seek and start > 0:
            container.seek(round((start + self._origins[0]) * av.time_base))
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
        error, started = None, time.monotonic()
        try:
            for packet in packets_of(container.demux(stream)):
                if self._stopping():
                    raise Interrupted
                yield packet
                started = time.monotonic()
        except av.FFmpegError as caught:
            error = caught
        if (failure := source.read_failure(error, started)) is not None:
            raise failure


def _nearest(values: Sequence[float], target: float) -> float:
    return min(values, key=lambda value: abs(value - target))


def _without_gaps(
    pieces: Iterator[tuple[int, Samples]], channels: int, first: int, last: int, jitter: int
) -> Iterator[Samples]:
    """Give each of the samples from `first` to `last` once, with silence where there are none."""
    given, follows_at = first, None
    for at, piece in pieces:
        if follows_at is not None and abs(at - follows_at) <= jitter:
            at = follows_at
        follows_at = at + piece.shape[1]
        yield from _silence(channels, min(at, last) - given)
        given = max(given, min(at, last))
        if (part := piece[:, max(0, given - at) : max(0, last - at)]).size:
            yield part
            given += part.shape[1]
        if given >= last:
            return
    yield from _silence(channels, last - given)


def _silence(channels: int, samples: int) -> Iterator[Samples]:
    for at in range(0, samples, _CHUNK):
        yield np.zeros((channels, min(_CHUNK, samples - at)), np.float32)


def _resampled(
    chunks: Iterator[Samples], layout: av.AudioLayout, old_rate: int, rate: int
) -> Iterator[Samples]:
    resampler = None
    for chunk in chunks:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(chunk), "fltp", layout.name)
        frame.sample_rate = old_rate
        resampler = resampler or Resampler(frame, layout, rate)
        yield from resampler.convert(frame)
    if resampler is not None:
        yield from resampler.convert(None)
