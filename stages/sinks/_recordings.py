"""Reads a folder of recordings back by the time of day."""

import bisect
import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack, final

from stages._arguments import is_number
from stages._errors import DecodeError, SourceNotFoundError
from stages.items._frame import Frame
from stages.media._random_access import RandomAccess
from stages.media.codec._pictures import PixelOptions
from stages.media.demux._demuxer import open_input
from stages.media.io._access import Access
from stages.media.io._options import OpenOptions
from stages.media.io._source import GivenSource
from stages.media.write._cutting import Cut, Stretch, stretch_of, write_stretches
from stages.media.write._encoding import Encoding, EncodingArguments
from stages.media.write._partial_file import checked_path
from stages.media.write._video_file import Destination, VideoTarget
from stages.sinks._archive import RECORDING_NAME, folder_name, name_at, time_in_name
from stages.sinks._mp4_file import indexed_duration
from streamkit import ArgumentError, Device

Moment = float | datetime

# Files that are no more than this many seconds apart are unbroken. Their names follow this
# machine's clock, and their lengths the camera's.
_LONGEST_BREAK = 0.5
# Clips may overlap each other, so this many files that start before a time may hold it.
_OVERLAPPING = 4
_LAST_MOMENT = 253_402_300_000  # in the year 9999


@final
class Span(NamedTuple):
    """An unbroken stretch of recording, in Unix seconds."""

    start: float
    end: float


class _File(NamedTuple):
    path: str
    start: float
    end: float
    is_finished: bool


@final
class Recordings:
    """The folder of a `SegmentSink` or a `ClipSink`, which may be running. Every call blocks.

    Times are Unix seconds, or datetimes with a time zone. Each call looks at the folder anew.

    Raises:
        SourceNotFoundError: From any call: there is no such folder, or no such source in it.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = checked_path("Recordings", folder).absolute()

    def sources(self) -> list[str]:
        """Return the names of the sources that have recordings.

        Format version 2 did not store a name that had to be made safe, so its subfolder's name
        stands for it. The other calls take either.
        """
        if not self._folder.is_dir():
            raise SourceNotFoundError(f"Recordings: there is no folder {str(self._folder)!r}")
        found = []
        for folder in self._folder.iterdir():
            if folder.is_dir() and (names := _names_in(folder)):
                found.append(_source_of(folder, names[-1]))
        return sorted(found)

    def spans(self, source: str) -> list[Span]:
        """Return the unbroken stretches of what has been recorded of `source`, in order.

        Files that are at most half a second apart make one stretch. Segments and clips both count.
        """
        folder, names = self._listing(source)
        spans: list[Span] = []
        for file in _look_at(folder, names):
            if spans and file.start <= spans[-1].end + _LONGEST_BREAK:
                spans[-1] = Span(spans[-1].start, max(spans[-1].end, file.end))
            else:
                spans.append(Span(file.start, file.end))
        return spans

    def frame_at(self, source: str, when: Moment) -> Frame:
        """Return the frame that was shown at a time. Its info has its own `wall_time`.

        Raises:
            IndexError: Nothing was recorded then. The message names the nearest span.
        """
        moment = _seconds("when", when)
        files = list(self._files(source, moment - _LONGEST_BREAK, moment + _LONGEST_BREAK))
        begun = [file for file in files if file.start <= moment + 0.001]
        if not begun or (moment >= begun[-1].end and len(begun) == len(files)):
            raise self._nothing_at(source, moment, moment)
        file, frames = begun[-1], list[Frame]()
        with _opened(file, source) as video:
            later = video.first_from(moment - file.start + video.coding.facts.slack)
            video.read([max(0, later - 1)], lambda _, run: frames.extend(run.frames()), 1)
        frames[0].info = replace(frames[0].info, wall_time=file.start + frames[0].info.time)
        return frames[0]

    def export(
        self,
        source: str,
        start: Moment,
        end: Moment,
        target: VideoTarget,
        *,
        widen: bool = False,
        audio: bool = True,
        format: str | None = None,
        overwrite: bool = False,
        **encoding: Unpack[EncodingArguments],
    ) -> Cut:
        """Write what was recorded from `start` up to `end` as one video, with outages left out.

        If the size changes, all is coded again at the largest. The other arguments are those of
        `VideoReader.cut`. With `widen`, the packets are usually copied, which is far faster.

        Raises:
            IndexError: Nothing was recorded then. The message names the nearest span.
        """
        first, last = _seconds("start", start), _seconds("end", end)
        if last <= first:
            raise ArgumentError(f"Recordings: end must be after start, not {start!r} and {end!r}")
        destination = Destination.checked("Recordings", target, format, overwrite)
        choices = Encoding.checked("Recordings", destination.container, **encoding)
        stretches: list[Stretch] = []
        began, reached = first, -math.inf
        for file in self._files(source, first, last):
            # A small overlap is only the two clocks' doing, and repeats no frame.
            since = reached if reached > file.start + _LONGEST_BREAK else first
            times = since - file.start, last - file.start
            with suppress(SourceNotFoundError):  # It has just expired.
                stretch = stretch_of(
                    partial(_opened, file, source), *times, widen and since == first
                )
                if stretch is not None:
                    began = began if stretches else file.start + stretch.start
                    follows_on = abs(file.start + stretch.start - reached) <= _LONGEST_BREAK
                    stretches.append(stretch._replace(follows_on=follows_on))
                    reached = file.start + stretch.end
        if not stretches:
            raise self._nothing_at(source, first, last)
        cut = write_stretches(stretches, destination, choices, Device().threads, audio=audio)
        return replace(cut, start=began, end=reached)

    def _listing(self, source: str) -> tuple[Path, list[str]]:
        if not isinstance(source, str):
            raise ArgumentError(f"Recordings: source must be a name, not {type(source).__name__}")
        is_subfolder = "--" in source and re.fullmatch(r"[\w-]+", source)
        for name in (folder_name(source), *([source] if is_subfolder else [])):
            with suppress(FileNotFoundError, NotADirectoryError):
                if names := _names_in(self._folder / name):
                    return self._folder / name, names
        known = ", ".join(map(repr, self.sources())) or "none"
        raise SourceNotFoundError(
            f"Recordings: {str(self._folder)!r} has no recording of {source!r}; "
            f"its sources are {known}"
        )

    def _files(self, source: str, start: float, end: float) -> Iterator[_File]:
        """Give the files that hold part of a range, in order, but for those that others cover."""
        folder, names = self._listing(source)
        at, stop = (bisect.bisect(names, name_at(round(t * 1000) + 1, "")) for t in (start, end))
        clips = [name for name in names[:at] if name.endswith(".clip.mp4")]
        segments = (name for name in reversed(names[:at]) if not name.endswith(".clip.mp4"))
        before = _look_at(folder, [*clips[-_OVERLAPPING:], *itertools.islice(segments, 2)])
        # Of those that start before the range, the one that lasts longest serves.
        first, reached = sorted(before, key=lambda file: file.end)[-1:], start
        for file in itertools.chain(first, _look_at(folder, names[at:stop])):
            if file.end > reached + 1e-4:
                reached = file.end
                yield file

    def _nothing_at(self, source: str, start: float, end: float) -> IndexError:
        asked = f"at {_shown(start)}" if start == end else f"from {_shown(start)} to {_shown(end)}"
        spans = self.spans(source)
        span = min(spans, key=lambda s: max(s.start - end, start - s.end), default=None)
        nearest = (
            ""
            if span is None
            else f"; the nearest span is from {_shown(span.start)} to {_shown(span.end)}"
        )
        return IndexError(f"Recordings: {source!r} has no frame {asked}{nearest}")


def _seconds(name: str, moment: Moment) -> float:
    if isinstance(moment, datetime) and moment.utcoffset() is not None:
        moment = moment.timestamp()
    if isinstance(moment, datetime) or not (is_number(moment) and 0 <= moment < _LAST_MOMENT):
        raise ArgumentError(
            f"Recordings: {name} must be Unix seconds, or a datetime with a time zone, not "
            f"{moment!r}; astimezone() gives one this machine's zone"
        )
    return float(moment)


def _shown(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")


def _names_in(folder: Path) -> list[str]:
    return sorted(filter(RECORDING_NAME.fullmatch, os.listdir(folder)))


def _source_of(folder: Path, name: str) -> str:
    if "--" in folder.name:
        with (
            suppress(DecodeError, KeyError, ValueError),
            _access(str(folder / name), True) as access,
        ):
            with closing(open_input(access, header_only=True)) as opened:
                source = json.loads(opened.container.metadata["description"])
            if isinstance(source, str) and folder_name(source) == folder.name:
                return source
    return folder.name


def _look_at(folder: Path, names: list[str]) -> Iterator[_File]:
    """Pass over a file that has gone, or that has no frame yet."""
    for name in names:
        path = str(folder / name)
        try:
            start, seconds = time_in_name(name), indexed_duration(path)
            length = _length_so_far(path) if seconds is None else seconds
        except (FileNotFoundError, DecodeError, ValueError):
            continue
        if length:
            yield _File(path, start, start + length, is_finished=seconds is not None)


def _length_so_far(path: str) -> float:
    with _opened(_File(path, 0, 0, is_finished=False), path) as video:
        count = video.first_from(_LAST_MOMENT)
        return count and (video.time_of(count - 1) or 0) + float(video.coding.facts.period)


@contextmanager
def _access(path: str, is_finished: bool) -> Iterator[Access]:
    # A file that is growing, or that a kill has left, may end in half a fragment.
    options = OpenOptions.checked("Recordings", on_damage="raise" if is_finished else "skip")
    with closing(Access(GivenSource("Recordings", path), options, lambda: False)) as access:
        yield access


@contextmanager
def _opened(file: _File, source: str) -> Iterator[RandomAccess]:
    pixels = PixelOptions(tone_map=True)
    with (
        _access(file.path, file.is_finished) as access,
        closing(RandomAccess(access, None, pixels, source, lambda: False)) as video,
    ):
        yield video
