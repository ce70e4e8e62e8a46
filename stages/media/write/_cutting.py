"""Joins stretches of stored videos into one file, by copying their packets or by coding again."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, final

from stages._errors import DecodeError
from stages.items._frame_run import FrameRun
from stages.items._packet import StreamInfo, codes_alike
from stages.media._payload import Payload
from stages.media._random_access import RandomAccess
from stages.media.demux import _demuxer
from stages.media.demux._gop import Gop
from stages.media.write._encoding import Encoding
from stages.media.write._muxer import reorder_depth
from stages.media.write._video_encoder import Still
from stages.media.write._video_file import Destination, VideoFile

# Recordings of format version 2 may have this many seconds of their sound in their neighbours.
_STRAY_SOUND = 2.0
# Within this many frames, one comes that needs no later one.
_MOST_REORDERED = 33
_NEEDS_LATER = "its last frames need later ones"


@final
@dataclass(frozen=True, slots=True)
class Cut:
    """What `VideoReader.cut` or `Recordings.export` has written.

    Attributes:
        path: None if it went to a binary file.
        start: The time of the first frame in the source. For an export, in Unix seconds.
        end: The time at which the last frame ends, likewise.
        copied: The video's packets were copied, with no loss. Otherwise it was coded again.
        reason: Why it was coded again, if it was.
        sound: What became of the sound, or None if there is none.
    """

    path: Path | None
    start: float
    end: float
    frames: int
    copied: bool
    reason: str | None
    sound: Literal["copied", "converted"] | None


class Stretch(NamedTuple):
    """The frames from the index `first` up to `stop`, which are shown from `start` to `end`.

    Attributes:
        open: Gives the video. Only one of many is open at a time.
        follows_on: The sound goes on unbroken from the stretch before.
        why_not: What keeps its packets from being copied, whatever the container.
    """

    open: Callable[[], AbstractContextManager[RandomAccess]]
    first: int
    stop: int
    start: float
    end: float
    stream: StreamInfo
    why_not: str | None
    follows_on: bool = False


class _CannotCopy(Exception):
    """The message says why."""


def stretch_of(
    open: Callable[[], AbstractContextManager[RandomAccess]], start: float, end: float, widen: bool
) -> Stretch | None:
    """Return the frames from the time `start` up to `end`, or None if there are none.

    Args:
        widen: Move each end that keeps the packets from being copied out to a keyframe.
    """
    with open() as video:
        slack = video.coding.facts.slack
        first, stop = video.first_from(start - slack), video.first_from(end - slack)
        if video.time_of(stop) is None:
            video.frame_count()  # In a video that is cut, frames of the range may be missing.
        if first >= stop:
            return None
        opening, last = video.gop_at(first), video.gop_at(stop - 1)
        if widen and opening is not None and first < _keyframe_of(opening) and _first_of(opening):
            opening = video.gop_at(_first_of(opening) - 1)
        stream, why_not = video.describe(opening), None
        if opening is None or last is None:
            why_not = "its packets do not tell where a decoder can start"
        else:
            if (why_not := _why_not_to_end(video, last, stop)) == _NEEDS_LATER and widen:
                stop, why_not = _first_of(last) + len(last.times) + bool(last.borrowed), None
            first = min(first, _keyframe_of(opening)) if widen else first
            if first != _keyframe_of(opening):
                why_not = "it does not start at a keyframe"
            depth = reorder_depth(position for position in opening.positions if position >= 0)
            stream = replace(stream, reorder_depth=max(depth, stream.reorder_depth))
        if any(video.coding.facts.crop):
            why_not = "its container crops it"
        start, last_time = video.time_of(first) or 0.0, video.time_of(stop - 1) or 0.0
        end = video.time_of(stop) or video.end_after(last_time)
        return Stretch(open, first, stop, start, end, stream, why_not)


def trimmed(stretch: Stretch, seconds: float, encoding: Encoding) -> Stretch:
    """Return the longest part that can be copied, if that loses at most `seconds` at each end."""
    can_copy = encoding.container.holds(stretch.stream)
    if stretch.why_not is None or not can_copy or encoding.codec or encoding.pixel_format:
        return stretch
    with stretch.open() as video:
        slack, gop = video.coding.facts.slack, video.gop_at(stretch.first)
        if gop is not None and _keyframe_of(gop) < stretch.first:
            gop = video.gop_at(_first_of(gop) + len(gop.times))
        start = None if gop is None else video.time_of(_keyframe_of(gop))
        stops = range(stretch.stop - 1, max(stretch.first, stretch.stop - _MOST_REORDERED), -1)
        ends = [stretch.end, *(video.time_of(stop) or 0.0 for stop in stops)]
    if start is None or start > stretch.start + seconds + slack:
        return stretch
    for end in ends:
        if end >= stretch.end - seconds - slack and end > start:
            part = stretch_of(stretch.open, start, end, False)
            if part is not None and part.why_not is None:
                return part
    return stretch


def write_stretches(
    stretches: Sequence[Stretch],
    destination: Destination,
    encoding: Encoding,
    threads: int,
    *,
    audio: bool,
) -> Cut:
    """Write them one after another, from the time 0."""

    def on_damage(reason: str) -> None:
        with stretches[0].open() as video:
            if video.access.options.raises_at_damage(is_camera=False):
                raise DecodeError(f"cannot cut {video.access.shown}: {reason}")

    with closing(VideoFile(destination, encoding, threads, on_damage=on_damage)) as file:
        file.open()
        return replace(_write(stretches, file, audio), path=destination.path)


def _write(stretches: Sequence[Stretch], file: VideoFile, audio: bool) -> Cut:
    encoding, stream = file.encoding, stretches[0].stream
    reason = next((each.why_not for each in stretches if each.why_not), None)
    if not encoding.container.holds(stream):
        reason = f"{encoding.container.name} cannot hold its {stream.codec} video as it is"
    if not all(codes_alike(_unordered(stream), _unordered(each.stream)) for each in stretches):
        reason = "its size or its coding changes"
    if encoding.codec or encoding.pixel_format:
        reason = "a codec or a pixel format was given"
    audio &= encoding.container.sound_encoder is not None
    *starts, end = itertools.accumulate((each.end - each.start for each in stretches), initial=0.0)
    if reason is None:
        stream = replace(stream, reorder_depth=max(s.stream.reorder_depth for s in stretches))
        try:
            for n in range(len(stretches) * audio):
                _add_sound(stretches, n, starts[n], file)
            packets = (_copied(*each, stream) for each in zip(stretches, starts, strict=True))
            file.copy(stream, itertools.chain.from_iterable(packets), end)
        except _CannotCopy as error:
            reason = str(error)
            file.start_again()
    if reason is not None:
        if len(stretches) > 1:
            file.size = max(map(_upright_size, stretches), key=lambda size: size[0] * size[1])
        for n, start in enumerate(starts):
            if audio:
                _add_sound(stretches, n, start, file)
            _encode(stretches[n], start, file)
        file.finish()
    sound: Literal["copied", "converted"] = "copied" if file.sound.can_copy else "converted"
    return Cut(
        path=None,
        start=stretches[0].start,
        end=stretches[-1].end,
        frames=sum(each.stop - each.first for each in stretches),
        copied=reason is None,
        reason=reason,
        sound=None if file.sound.first is None else sound,
    )


def _unordered(stream: StreamInfo) -> StreamInfo:
    return replace(stream, reorder_depth=0)


def _first_of(gop: Gop) -> int:
    return gop.first_index or 0


def _keyframe_of(gop: Gop) -> int:
    """Return its index. In HEVC, frames that need nothing else may be shown before it."""
    return _first_of(gop) + max(0, gop.positions[0])


def _why_not_to_end(video: RandomAccess, last: Gop, stop: int) -> str | None:
    if stop <= _keyframe_of(last):
        return _NEEDS_LATER
    try:
        for _ in _in_stored_order(video, _keyframe_of(last), stop):
            pass
    except _CannotCopy as error:
        return str(error)
    return None


def _in_stored_order(
    video: RandomAccess, first: int, stop: int
) -> Iterator[tuple[_demuxer.Packet, float]]:
    """Give the packet and the time of each frame from a keyframe up to `stop`, and no other."""
    left, index = stop - first, first
    leading: list[tuple[_demuxer.Packet, int, float]] = []  # These are stored after the next entry.
    while left:
        gop = _checked(video, video.gop_at(index), stop)
        own, is_first = len(gop.packets) - gop.borrowed, index == first
        frames = [
            (packet, _first_of(gop) + position, gop.times[position]) if position >= 0 else None
            for packet, position in zip(gop.packets, gop.positions, strict=True)
        ]
        # The leading frames of the first keyframe are shown before it, and so are left out.
        after_leading = 1 + len(leading)
        while is_first and after_leading < own and _is_before(gop, after_leading):
            after_leading += 1
        for frame in (frames[0], *leading, *frames[after_leading:own]):
            if frame is None or frame[0].is_corrupt:
                raise _CannotCopy("it has hidden or damaged packets")
            if frame[1] >= stop:
                raise _CannotCopy(_NEEDS_LATER)
            yield frame[0], frame[2]
            if not (left := left - 1):
                return
        leading = [frame for frame in frames[own + 1 :] if frame is not None]
        index = _first_of(gop) + len(gop.times)


def _is_before(gop: Gop, place: int) -> bool:
    """Whether a packet is shown before the keyframe, or would be if its own GOP were there."""
    if (position := gop.positions[place]) >= 0:
        return position < gop.positions[0]
    return (gop.packets[place].pts or 0) < (gop.packets[0].pts or 0)


def _checked(video: RandomAccess, gop: Gop | None, stop: int) -> Gop:
    is_stamped = gop is not None and video.stores_pts and gop.packets[0].pts is not None
    if gop is None or not (gop.has_true_order or is_stamped):
        raise _CannotCopy("its packets do not tell when their frames are shown")
    if not gop.has_true_order and stop < _first_of(gop) + len(gop.times):
        raise _CannotCopy(_NEEDS_LATER)  # It may have B-frames that its timestamps do not show.
    if gop.needs_new_decoder:
        raise _CannotCopy("its size or its coding changes")
    return gop


def _copied(stretch: Stretch, at: float, stream: StreamInfo) -> Iterator[Payload]:
    with stretch.open() as video:
        tick, shift = float(video.coding.facts.time_base), at - stretch.start
        for packet, time in _in_stored_order(video, stretch.first, stretch.stop):
            seconds = (packet.duration or 0) * tick
            yield Payload(stream, bytes(packet), time + shift, seconds, packet.is_keyframe)


def _upright_size(stretch: Stretch) -> tuple[int, int]:
    stream, matrix = stretch.stream, stretch.stream.display_matrix
    is_on_its_side = matrix is not None and abs(matrix[1]) > abs(matrix[0])
    return (stream.height, stream.width) if is_on_its_side else (stream.width, stream.height)


def _encode(stretch: Stretch, at: float, file: VideoFile) -> None:
    def add(indices: list[int], run: FrameRun) -> None:
        for frame in run.frames():
            time = frame.info.time
            file.add(Still.of_frame(frame), at + time - stretch.start, stretch.end - time)

    with stretch.open() as video:
        # HDR stays HDR, except in a GIF, which has no tags.
        tone_map = file.encoding.container.format == "gif"
        pixels = replace(video.pixels, deblock=True, tone_map=tone_map)
        with closing(video.with_pixels(pixels)) as exact:
            exact.read(range(stretch.first, stretch.stop), add, 1, may_leave_out=True)


def _add_sound(stretches: Sequence[Stretch], n: int, at: float, file: VideoFile) -> None:
    stretch = stretches[n]
    goes_on = n + 1 < len(stretches) and stretches[n + 1].follows_on
    if not stretch.follows_on:
        file.sound.start_stretch(at)
    start = stretch.start - _STRAY_SOUND * stretch.follows_on
    with stretch.open() as video, closing(video.sound_packets(start)) as packets:
        for packet in packets:
            if packet.time >= stretch.end + _STRAY_SOUND * goes_on:
                break
            file.sound.add(packet.at(at + packet.time - stretch.start))
