"""Turns the indices, slices and times that a user gives into the indices of frames."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Literal, SupportsIndex

from stages._arguments import is_number
from stages.media._random_access import RandomAccess
from streamkit import ArgumentError

Match = Literal["shown", "nearest", "after"]

LATEST = 1e12  # No video lasts this many seconds.
_ROUNDING = 1e-9  # of sums of floats, in seconds


def checked_indices(owner: str, indices: Iterable[SupportsIndex]) -> list[int]:
    try:
        given = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if not any(isinstance(index, bool) for index in given):
            return [operator.index(index) for index in given]
    except TypeError:
        pass
    raise ArgumentError(f"{owner}: indices must be a list of integers, not {indices!r:.80}")


def checked_span(owner: str, start: Any, end: Any) -> tuple[float, float | None]:
    if not (is_number(start) and start >= 0 and (end is None or (is_number(end) and end > start))):
        raise ArgumentError(
            f"{owner}: start and end must be seconds, in that order, not {start!r} and {end!r}"
            + '; write "01:30" as 90' * (isinstance(start, str) or isinstance(end, str))
        )
    return float(start), None if end is None else float(end)


def between(video: RandomAccess, start: float, end: float | None) -> range:
    """Return the frames from the time `start` up to `end`, or raise `IndexError` if there are none.

    An `end` past the video's own is taken for that.
    """
    slack = video.coding.facts.slack
    first = video.first_from(start - slack) if start else 0
    stop = None if end is None or end > LATEST else video.first_from(end - slack)
    if stop is None or video.time_of(stop) is None:
        stop = video.frame_count()  # In a video that is cut, frames of the range may be missing.
    if first >= stop:
        raise no_frame_between(video, start, end)
    return range(first, stop)


def from_slice(video: RandomAccess, part: slice) -> range:
    """Select as from a list. The frames are counted only if the answer depends on their number."""
    start, stop, step = part.indices(1 << 62)
    is_plain = step > 0 and max(start, stop) < 1 << 61 and not video.is_listed
    if is_plain and (stop <= start or video.time_of(range(start, stop, step)[-1]) is not None):
        return range(start, stop, step)
    return range(*part.indices(video.frame_count()))


def from_list(video: RandomAccess, indices: list[int]) -> list[int]:
    """Count the negative ones from the end."""
    if (lowest := min(indices, default=0)) >= 0:
        return indices
    if lowest < -(count := video.frame_count()):
        raise index_out_of_range(video, lowest)
    return [index + count if index < 0 else index for index in indices]


def at_time(video: RandomAccess, time: float, match: Match, tolerance: float | None) -> int:
    """Return the index of the frame that matches `time`, or raise `IndexError`."""
    slack = video.coding.facts.slack
    if time < -slack:
        raise time_out_of_range(video, time)
    if match == "after":
        index = video.first_from(time - slack)
    else:
        later = video.first_from(math.nextafter(time + slack, math.inf))
        index, later_time = later - 1, video.time_of(later)
        shown_time = video.time_of(index) if later else None
        if shown_time is None or (later_time is None and time >= video.end_after(shown_time)):
            raise time_out_of_range(video, time)
        if later_time is None and time > shown_time + slack:
            video.frame_count()  # In a video that is cut, the frame at this time may be missing.
        if match == "nearest" and later_time is not None and later_time - time < time - shown_time:
            index = later
    if (found := video.time_of(index)) is None:
        raise time_out_of_range(video, time, "at or after ")
    if tolerance is not None and abs(found - time) > tolerance + _ROUNDING:
        raise IndexError(
            f"{video.access.options.owner}: {video.access.shown} has no frame within "
            f"{tolerance:g} s of {time:g} s; the one that matches is at {found:g} s"
        )
    return index


def check_stretch(video: RandomAccess, start: float, end: float) -> None:
    """Require a stretch of sound to lie within the video, or the sound if that lasts longer."""
    facts = video.coding.facts
    declared = 0.0 if facts.clock_may_jump else facts.duration
    if start >= 0 and start <= end and (end <= declared or video.time_of(video.first_from(end))):
        return
    length = max(video.duration(), declared)
    if end > length + facts.slack and not declared:
        length = max(length, video.sound_end())
    if not 0 <= start <= end <= length + facts.slack:
        raise _error(video, f"{start:g} to {end:g} s", f"its sound is from 0 to {length:g} s")


def index_out_of_range(video: RandomAccess, index: int) -> IndexError:
    count = video.frame_count()
    return _error(video, f"index {index}", f"it has {count} frames, from 0 to {count - 1}")


def time_out_of_range(video: RandomAccess, time: float, relation: str = "") -> IndexError:
    last, end = video.time_of(video.frame_count() - 1) or 0, video.duration()
    extent = f"it ends at {end:g} s, and its frames start from 0 to {last:g} s"
    extent += "; video[-1] is the last" if time > 0 and not relation else ""
    return _error(video, f"a time {relation}{time:g} s" if relation else f"{time:g} s", extent)


def no_frame_between(video: RandomAccess, start: float, end: float | None) -> IndexError:
    if (next_time := video.time_of(video.first_from(start))) is None:
        return time_out_of_range(video, start, "at or after ")
    return _error(video, f"{start:g} to {end:g} s", f"its next frame is at {next_time:g} s")


def _error(video: RandomAccess, asked: str, extent: str) -> IndexError:
    owner, shown = video.access.options.owner, video.access.shown
    cut = "" if video.cut is None else f"; {video.cut}"  # Unless damage is skipped, that raises.
    return IndexError(f"{owner}: {asked} is out of range for {shown}: {extent}{cut}")
