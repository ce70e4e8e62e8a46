"""Splits a long video by time, into parts that together give the frames of a whole read."""

import copy
import itertools
import math
from contextlib import closing
from dataclasses import replace

from stages._errors import DecodeError
from stages.decode._account import Account
from stages.decode._demuxer import Demuxer
from stages.decode._planner import Planner, Segment
from stages.decode._sampling import Sampling
from stages.decode._selector import Selector
from stages.decode._stage import Decode
from stages.media.io._access import Access

# Against a header that claims a length of years.
_MOST_PARTS = 4096


def cuts_of(video: Decode, seconds: float) -> list[float]:
    """Return the times that cut `video` into equal parts of at most `seconds`. It blocks.

    There are none where a part could not be reached without decoding or downloading all before it,
    and none for a video that does not open: reading it will tell why.
    """
    sampling = video._settings.sampling
    if sampling.count is not None:
        return []
    try:
        with closing(Access(video._source, video._settings.opening, lambda: False)) as access:
            if access.target().kind not in ("local", "stream"):
                return []
            with closing(Demuxer(access, video._settings)) as demuxer:
                length = min(demuxer.duration, sampling.end) - sampling.start
                if length <= seconds or not _has_entry_within(demuxer, seconds):
                    return []
    except (DecodeError, OSError):
        return []
    parts = min(math.ceil(length / seconds), _MOST_PARTS)
    return [sampling.start + length * n / parts for n in range(1, parts)]


def parts_of(video: Decode, cuts: list[float]) -> list[Decode]:
    """The last part runs to the real end, so a wrong duration loses nothing."""
    sampling, parts = video._settings.sampling, []
    for start, end in itertools.pairwise([0.0, *cuts, sampling.end]):
        parts.append(part := copy.copy(video))
        narrowed = replace(sampling, part_start=start, end=end)
        part._settings = replace(video._settings, sampling=narrowed)
    return parts


def _has_entry_within(demuxer: Demuxer, seconds: float) -> bool:
    """Whether a decoder can start again within the first `seconds`. This decodes nothing."""
    if not demuxer.can_seek:
        return False
    selector = Selector(Sampling())
    selector.timeline = demuxer.timeline()
    planner = Planner(demuxer, selector, Account.quiet())
    planner.begin()
    is_planned = isinstance(planner.next(0), Segment) and not planner.done
    return is_planned and (selector.time or 0) <= seconds
