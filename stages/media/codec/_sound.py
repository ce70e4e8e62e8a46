"""Decodes a stretch of sound, on the clock of the video that it goes with.

Containers round their timestamps, so a sample's place is found by counting those before it. Only a
timestamp that is far from that count, as after a pause, starts the count anew.
"""

import bisect
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import av
import numpy as np
from av.stream import Discard

from stages._errors import DecodeError, TruncatedError
from stages.media.codec._resampler import Resampler, Samples
from stages.media.demux._adts import mend_times
from stages.media.demux._demuxer import Interrupted, Packet, open_input, packets_of
from stages.media.demux._quirks import quirks_of
from stages.media.demux._streams import choose_sound, ratio
from stages.media.io._access import Access
from stages.media.io._input import Input

# A decoder needs this many seconds before a stretch to settle, and a resampler this many around it.
_PREROLL, _MARGIN = 1.0, 0.1
# Sound that is stamped within this many seconds of the last one's end follows on from that.
_JITTER = 0.01
_BOOKMARK_SECONDS = 10
_CHUNK = 1 << 16
# Each packet of these has as many samples as the last, so it need not be decoded to be counted.
_EVEN_CODECS = ("aac", "mp2", "mp3", "ac3", "eac3")


class SoundFormat(NamedTuple):
    rate: int
    channels: int


class _SoundPosition(NamedTuple):
    """The packet with the timestamp `pts` starts this many samples after the first frame."""

    sample: float
    pts: int


class SoundReader:
    """Reads a source's main sound. Each call opens the source anew, and blocks.

    Args:
        can_seek: A timestamp tells where its sound is stored.
    """

    def __init__(self, access: Access, stopping: Callable[[], bool], *, can_seek: bool) -> None:
        self._access = access
        self._stopping = stopping
        self._can_seek = can_seek
        self._raises = access.options.raises_at_damage(is_camera=False)
        self._bookmarks: list[_SoundPosition] = []

    def first_format(self) -> SoundFormat | None:
        """Decode the first sound, for a source whose header does not describe it."""
        with closing(open_input(self._access)) as source:
            stream: Any = choose_sound(source.container)
            for packet in self._packets(source, stream):
                for frame in self._decoded(stream, packet, None):
                    return SoundFormat(frame.sample_rate, frame.layout.nb_channels)
        return None

    def end(self, own: SoundFormat, origins: Sequence[float]) -> float:
        """Return the time at which the last sound ends. This reads all of it."""
        with closing(open_input(self._access)) as source:
            placed = self._placed(source, own.rate, origins, math.inf)
            return max((end for _, end, _ in placed), default=0.0) / own.rate

    def read(
        self, own: SoundFormat, origins: Sequence[float], start: float, out: Samples, rate: int
    ) -> bool:
        """Put the sound from the time `start` on into `out`, a (channels, samples) of zeros.

        Return False if the sound ends before `out` is full.

        Args:
            origins: What each of the source's clocks would have read at the first frame, in
                seconds. There are several if the clock jumps, as in a broadcast.
        """
        reached, needed = -math.inf, math.floor((start + out.shape[1] / rate) * own.rate)

        def pieces(source: Input, layout: av.AudioLayout) -> Iterator[tuple[int, Samples]]:
            nonlocal reached
            placed = self._placed(source, own.rate, origins, start * own.rate, needed)
            for at, piece in _converted(placed, layout, own.rate):
                reached = at + piece.shape[1]
                yield at, piece

        # Resampling starts where the samples of both rates coincide, so that a stretch has the
        # same values as that part of the whole.
        common = math.gcd(own.rate, rate)
        begin = math.floor((start - _MARGIN) * common)
        first, last = begin * own.rate // common, needed + math.ceil(_MARGIN * own.rate)
        with closing(open_input(self._access)) as source:
            stream: Any = choose_sound(source.container)
            layout = stream.codec_context.layout
            if len(out) != layout.nb_channels:
                layout = av.AudioLayout(f"{len(out)}c")
            chunks = _without_gaps(pieces(source, layout), len(out), first, last)
            if rate != own.rate:
                chunks = _resampled(chunks, layout, own.rate, rate)
            at = begin * rate // common - round(start * rate)
            for chunk in chunks:
                part = chunk[:, max(0, -at) : max(0, out.shape[1] - at)]
                out[:, max(0, at) :][:, : part.shape[1]] = part
                at += chunk.shape[1]
        return bool(reached >= needed)

    def packets(self, clock: float) -> Generator[Packet, None, None]:
        """Give the sound's packets as they are stored, from a little before this clock time on."""
        with closing(open_input(self._access)) as source:
            stream: Any = choose_sound(source.container)
            start = (source.container.start_time or 0) / av.time_base
            if self._can_seek and source.can_seek and clock - start > 2 * _PREROLL:
                with suppress(av.FFmpegError):  # It is then read from the start.
                    source.container.seek(round((clock - 2 * _PREROLL) * av.time_base))
            last_pts = None
            try:
                for packet in self._packets(source, stream):
                    if packet.size:
                        last_pts = packet.pts
                        yield packet
                self._check_end(source, stream, last_pts)
            except TruncatedError:
                if self._raises:
                    raise

    def _placed(
        self,
        source: Input,
        rate: int,
        origins: Sequence[float],
        first: float,
        needed: float = math.inf,
    ) -> Iterator[tuple[float, float, av.AudioFrame | None]]:
        """Give where each packet's sound starts and ends, in samples at `rate`, and that sound.

        The sound is None well before the sample `first`. Damage from there up to `needed` raises.
        """
        stream: Any = choose_sound(source.container)
        tick, clocks = float(ratio(stream.time_base)) * rate, [round(s * rate) for s in origins]
        is_even = stream.codec_context.codec.canonical_name in _EVEN_CODECS
        awaited = self._seek(source, stream, first - _PREROLL * rate, rate, clocks[0])
        follows, length, last_pts = None, 0.0, None

        def place(pts: int | None) -> float:
            if pts is None:
                return follows or 0
            stamp = round(pts * tick)
            if follows is None:
                return stamp - clocks[0]
            if abs(stamp - clocks[0] - follows) > _JITTER * rate:
                misses = [abs(stamp - clock - follows) for clock in clocks]
                del clocks[: misses.index(min(misses))]  # A clock that was left never comes back.
            is_near = abs(stamp - clocks[0] - follows) <= _JITTER * rate
            return follows if is_near else stamp - clocks[0]

        try:
            for packet in self._packets(source, stream):
                last_pts = packet.pts if packet.size else last_pts
                if awaited is not None:
                    if packet.pts is None or packet.pts < awaited.pts:
                        self._decoded(stream, packet, None)
                        continue
                    if packet.pts != awaited.pts:
                        raise self._damaged(awaited.sample / rate, "a seek does not find it")
                    follows, awaited = awaited.sample, None
                at = place(packet.pts)
                is_alike = length and abs((packet.duration or 0) * tick - length) <= tick
                if is_even and is_alike and at < first - _PREROLL * rate:
                    self._remember(at, packet.pts, rate)
                    follows = at + length
                    yield at, follows, None
                    continue
                damage_at = at / rate if first - length <= at < needed else None
                for frame in self._decoded(stream, packet, damage_at):
                    at, length = place(frame.pts), frame.samples * rate / frame.sample_rate
                    if frame.pts == packet.pts:
                        self._remember(at, packet.pts, rate)
                    follows = at + length
                    yield at, follows, frame if at >= first - _PREROLL * rate else None
            self._check_end(source, stream, last_pts)
        except DecodeError as error:
            is_damage = isinstance(error, TruncatedError) or isinstance(
                error.__cause__, av.InvalidDataError
            )
            if (follows is None or follows < needed) and (self._raises or not is_damage):
                raise

    def _seek(
        self, source: Input, stream: av.AudioStream, sample: float, rate: int, origin: int
    ) -> _SoundPosition | None:
        """Go to just before a packet whose place is known, at or before `sample`, and return it."""
        if not (self._can_seek and source.can_seek and sample > 0):
            return None
        tick = float(ratio(stream.time_base))
        at = bisect.bisect_right(self._bookmarks, (sample, math.inf))
        bookmark = self._bookmarks[at - 1] if at else None
        if quirks_of(source.container.format.name).index == "samples" and math.isfinite(sample):
            # Timestamps that an MP4 spaces evenly have not been rounded, and need no counting.
            entries = stream.index_entries
            number = entries.search_timestamp(math.floor((sample + origin) / rate / tick))
            if number > 2 and tick * rate <= 1:
                stamps = [entries[n].timestamp for n in (1, 2, number)]
                if stamps[2] - stamps[0] == (number - 1) * (stamps[1] - stamps[0]):
                    bookmark = _SoundPosition(round(stamps[2] * tick * rate) - origin, stamps[2])
        if bookmark is None or bookmark.sample < _PREROLL * rate:
            return None
        try:
            source.container.seek(round((bookmark.pts * tick - _PREROLL) * av.time_base))
        except av.FFmpegError as error:
            raise source.error or self._damaged(sample / rate, "its index is damaged") from error
        return bookmark

    def _remember(self, sample: float, pts: int | None, rate: int) -> None:
        latest = self._bookmarks[-1] if self._bookmarks else _SoundPosition(0, -(1 << 62))
        is_due = sample >= latest.sample + _BOOKMARK_SECONDS * rate
        if is_due and pts is not None and pts > latest.pts:
            bisect.insort(self._bookmarks, _SoundPosition(sample, pts))

    def _decoded(
        self, stream: av.AudioStream, packet: Packet, damage_at: float | None
    ) -> list[av.AudioFrame]:
        """With no `damage_at` it may fail, as those after a seek do for want of earlier ones."""
        try:
            return stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            if damage_at is None or not self._raises:
                return []
            raise self._damaged(damage_at, f"a packet is damaged ({error.strerror})") from error

    def _packets(self, source: Input, stream: av.AudioStream) -> Iterator[Packet]:
        for other in source.container.streams:
            if other is not stream:
                other.discard = Discard.all
        error, started = None, time.monotonic()
        try:
            for packet in packets_of(source.container.demux(stream)):
                if self._stopping():
                    raise Interrupted
                if packet.size:
                    mend_times(packet)
                yield packet
                started = time.monotonic()
        except av.FFmpegError as caught:
            error = caught
        if (failure := source.read_failure(error, started)) is not None:
            raise failure

    def _check_end(self, source: Input, stream: av.AudioStream, last_pts: int | None) -> None:
        """An MP4 lists the sound's packets, which may be missing even where the video is whole."""
        entries = stream.index_entries
        is_listed = quirks_of(source.container.format.name).index == "samples" and len(entries)
        if is_listed and (last_pts is None or last_pts < entries[len(entries) - 1].timestamp):
            raise TruncatedError(
                f"{self._access.shown} is cut short: its sound ends before all that it lists"
            )

    def _damaged(self, seconds: float, why: str) -> DecodeError:
        shown = self._access.shown
        return DecodeError(f"cannot decode the sound of {shown} at {seconds:.3f} s: {why}")


def _converted(
    placed: Iterator[tuple[float, float, av.AudioFrame | None]], layout: av.AudioLayout, rate: int
) -> Iterator[tuple[int, Samples]]:
    """Give the sound in one layout and at one rate, each piece with its first sample's number."""
    converter, kind, follows, given = None, None, None, 0

    def numbered(pieces: Iterator[Samples]) -> Iterator[tuple[int, Samples]]:
        nonlocal given
        for piece in pieces:
            yield given, piece
            given += piece.shape[1]

    decoded = (each for each in placed if each[2] is not None)
    for at, end, frame in itertools.chain(decoded, [(0.0, 0.0, None)]):
        own = frame and (frame.format.name, frame.layout.name, frame.sample_rate)
        if own != kind or at != follows:
            if converter is not None:
                yield from numbered(converter.convert(None))
            if frame is None:
                return
            converter, kind, given = Resampler(frame, layout, rate), own, round(at)
        assert converter is not None
        assert frame is not None
        frame.pts, follows = None, end
        yield from numbered(converter.convert(frame))


def _without_gaps(
    pieces: Iterator[tuple[int, Samples]], channels: int, first: int, last: int
) -> Iterator[Samples]:
    """Give each of the samples from `first` to `last` once, with silence where there are none."""
    given = first
    for at, piece in pieces:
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
        frame = av.AudioFrame.from_ndarray(chunk.T.reshape(1, -1), "flt", layout.name)
        frame.sample_rate = old_rate
        resampler = resampler or Resampler(frame, layout, rate)
        yield from resampler.convert(frame)
    if resampler is not None:
        yield from resampler.convert(None)
