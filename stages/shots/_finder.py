"""Decides where one source's shots begin."""

import numpy as np

from stages.items._frame_run import FrameRun
from stages.items._shot import Shot
from stages.shots._dissolves import find_dissolve
from stages.shots._likeness import likeness
from stages.shots._measures import LONGEST_REACH, Measurer, Measures

# Of the frames that look like the middle of a dissolve, the best within this many is taken. The
# true middle is then looked for as far from it.
_NEAR = 12
# A frame is judged once this many later ones have come. As many earlier ones are kept.
_CONTEXT = LONGEST_REACH + 2 * _NEAR
# The jump at a cut is this many times those on one side of it at least.
_STANDS_OUT = 3.0
# If the scene is back within these seconds, the frames between were a flash.
_FLASH = 0.25
# Black or white that lasts longer than these seconds is a shot of its own.
_LONGEST_FADE = 1.0
# A blank frame ends or begins a picture only if one is near that differs by this much.
_VISIBLE = 10.0


class ShotFinder:
    """Is given the thumbnails of frames that follow on from each other. Its calls block.

    Args:
        threshold: See `Shots`.
    """

    def __init__(self, source: str, threshold: float) -> None:
        self._source = source
        self._most_likeness = 1 - threshold
        self._measurer = Measurer()
        self._frames = self._measurer.frames
        self._next = 0  # the place in `_frames` of the first that has not been judged
        self._shot: _OpenShot | None = None
        self._likenesses: dict[tuple[int, int], float] = {}

    def add(self, thumbnails: list[FrameRun], *, are_last: bool) -> list[Shot]:
        """Return the shots that are now known to have ended."""
        self._measurer.add(thumbnails)
        frames, shots = self._frames, []
        stop = max(self._next, len(frames) - (0 if are_last else _CONTEXT))
        for place in range(self._next, stop):
            for ahead in range(place + _NEAR if self._shot else 0, place + _NEAR + 1):
                if ahead < len(frames) and frames[ahead].blend > 0:
                    self._mark_dissolve(ahead)
            if self._shot is None:
                self._shot = _OpenShot(frames[place])
            elif self._begins_shot(place, self._shot.count):
                shots.append(self._shot.ended(self._source, frames[place]))
                self._shot = _OpenShot(frames[place])
            else:
                self._shot.add(frames[place])
        if are_last and self._shot is not None:
            step = frames[-1].time - frames[-2:][0].time
            shots.append(self._shot.ended(self._source, None, step))
        self._next = min(stop, _CONTEXT)
        del frames[: stop - self._next]
        self._likenesses.clear()
        return shots

    def _begins_shot(self, place: int, since_last: int) -> bool:
        before, frame = self._frames[place - 1 : place + 1]
        if frame.blank or before.blank:
            return self._is_fade(place)
        if frame.jump and self._is_cut(place):
            return True
        return frame.halves_dissolve and since_last > _NEAR // 2

    def _is_cut(self, place: int) -> bool:
        """Each side must be much more like itself than like the other.

        That is not so in a pan that is too fast to follow, where no frame is like the next.
        """
        frames = self._frames
        earlier, later = frames[max(0, place - 2) : place], frames[place + 1 : place + 3]
        usual = min(max([each.jump for each in side], default=0) for side in (earlier, later))
        if frames[place].jump < _STANDS_OUT * usual:
            return False
        if (across := self._likeness(place - 1, place)) >= self._most_likeness:
            return False
        for side in ((place - 2, place - 3), (place, place + 1)):
            if not any(across < self._most_likeness * self._likeness(n, n + 1) for n in side):
                return False
        return not self._is_flash(place, place)

    def _is_flash(self, first: int, stop: int) -> bool:
        """Whether one scene is on both sides of the frames from `first` up to `stop`.

        Where time is left for a flash to be longer than those, the most promising frame within that
        time is tried, on each side.
        """
        frames = self._frames
        later = range(stop + 1, min(first + _NEAR, len(frames)))
        earlier = range(max(stop - _NEAR, 0), first - 1)
        for pairs in (
            [(first - 1, stop)],
            [(first - 1, n) for n in later if frames[n].time - frames[first].time <= _FLASH],
            [(n, stop) for n in earlier if frames[stop].time - frames[n + 1].time <= _FLASH],
        ):
            if pairs and self._likeness(*min(pairs, key=self._distance)) >= self._most_likeness:
                return True
        return False

    def _distance(self, pair: tuple[int, int]) -> float:
        one, other = (self._frames[n].coarse for n in pair)
        return float(np.square(one - other).sum())

    def _mark_dissolve(self, place: int) -> None:
        frames, reach = self._frames, self._frames[place].reach
        rivals = frames[max(0, place - _NEAR) : place + _NEAR + 1]
        if max(rivals, key=lambda each: each.blend) is not frames[place]:
            return
        if any(each.blank for each in frames[place - reach : place + reach + 1]):
            return
        start = max(0, place - LONGEST_REACH - _NEAR)
        near = frames[start : place + LONGEST_REACH + _NEAR + 1]
        if (ends := find_dissolve(near, place - reach - start, place + reach - start)) is None:
            return
        first, last = (start + n for n in ends)
        middle = (first + last + 1) // 2
        if abs(middle - place) <= _NEAR and not self._is_flash(first + 1, last):
            frames[middle].halves_dissolve = True

    def _is_fade(self, place: int) -> bool:
        """A short stretch of blank frames is divided in its middle, and a long one cut out."""
        frames = self._frames
        is_blank = bool(frames[place].blank)
        first = stop = place if is_blank else place - 1
        kind = frames[first].blank
        lowest, highest = max(0, place - _CONTEXT), min(len(frames), place + _CONTEXT + 1)
        while first > lowest and frames[first - 1].blank == kind:
            first -= 1
        while stop < highest and frames[stop].blank == kind:
            stop += 1
        seconds = frames[stop - 1].time - frames[first].time
        earlier = frames[max(lowest, first - LONGEST_REACH) : first]
        later = frames[stop : min(highest, stop + LONGEST_REACH)]
        ends_picture, begins_picture = (
            any(_is_visible(each, frames[first]) for each in side) for side in (earlier, later)
        )
        if seconds >= _LONGEST_FADE or stop - first >= _CONTEXT:
            return (place == first and ends_picture) or (place == stop and begins_picture)
        return (
            place == (first + stop) // 2
            and ends_picture
            and begins_picture
            and not self._is_blink(first, stop)
        )

    def _is_blink(self, first: int, stop: int) -> bool:
        """Whether these blank frames are a flash or a dropout, with the same scene around them."""
        before, after = self._frames[first - 1], self._frames[stop]
        return (
            not (before.blank or after.blank)
            and _is_visible(before, self._frames[first])
            and self._is_flash(first, stop)
        )

    def _likeness(self, first: int, second: int) -> float:
        """Beyond the video's ends, all is alike."""
        if first < 0 or second >= len(self._frames):
            return 1.0
        if (found := self._likenesses.get((first, second))) is None:
            one, other = self._frames[first], self._frames[second]
            found = likeness(one.cells, other.cells, abs(one.colour - other.colour))
            self._likenesses[first, second] = found
        return found


def _is_visible(frame: Measures, blank: Measures) -> bool:
    return frame.contrast + abs(frame.brightness - blank.brightness) / 4 > _VISIBLE


class _OpenShot:
    """The sums over a shot that has not ended yet."""

    def __init__(self, first: Measures) -> None:
        self.count = 1
        self._first = self._last = first
        self._brightness, self._sharpness, self._change = first.brightness, first.sharpness, 0.0

    def add(self, frame: Measures) -> None:
        self.count += 1
        self._last = frame
        self._brightness += frame.brightness
        self._sharpness += frame.sharpness
        self._change += frame.change

    def ended(self, source: str, following: Measures | None, last_seconds: float = 0.0) -> Shot:
        first, last = self._first, self._last
        if following is not None:
            end, stop = following.time, following.index
        else:
            end, stop = last.time + last_seconds, None if last.index is None else last.index + 1
        seconds = last.time - first.time
        return Shot(
            source=source,
            start=first.time,
            end=end,
            indices=None if first.index is None or stop is None else range(first.index, stop),
            brightness=min(1.0, max(0.0, self._brightness / self.count / 255)),
            sharpness=self._sharpness / self.count / 255,
            motion=self._change / seconds / 255 if seconds else 0.0,
            wall_time=first.wall_time,
        )
