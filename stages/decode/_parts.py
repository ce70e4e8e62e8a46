"""Splits a long video by time, into parts that together give the frames of a whole read."""

import copy
import itertools
import math
from contextlib import closing
from dataclasses import replace

from stages._errors import DecodeError
from stages.decode._stage import Decode
from stages.media._forward import ForwardRead, ReadSetup
from stages.media.io._access import Access
from stages.media.plan._sampling import Sampler, Sampling

# A header may claim a length of years.
_MOST_PARTS = 4096


def cuts_of(video: Decode, seconds: float) -> list[float]:
    """Return the times that cut `video` into equal parts of at most `seconds`. It blocks.

    There are none where a part could not be reached without decoding or downloading all before it,
    and none for a video that does not open: reading it will tell why.
    """
    settings, sampling = video._settings, video._settings.sampling
    if sampling.count is not None:
        return []
    try:
        with closing(Access(video._source, settings.opening, lambda: False)) as access:
            if access.target().kind not in ("local", "stream"):
                return []
            setup = ReadSetup(access=access, stream=settings.stream, pixels=settings.pixels)
            with closing(ForwardRead(setup, Sampler(Sampling()))) as read:
                length = min(read.coding.facts.duration, sampling.end) - sampling.start
                if length <= seconds or not _has_entry_within(read, seconds):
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
        opening = replace(video._settings.opening, reads_all=False)
        part._settings = replace(video._settings, sampling=narrowed, opening=opening)
    return parts


def _has_entry_within(read: ForwardRead, seconds: float) -> bool:
    """Whether a decoder can start again within the first `seconds`. This decodes nothing."""
    scanner = read.scanner
    if not read.demuxer.can_seek or scanner.next_gop() is None:
        return False
    return not scanner.done and (scanner.timeline.time or 0) <= seconds
