"""Checks that a stretch of frames mixes one picture into another, and finds its ends."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.shots._measures import MOST_DETAIL, Measures

# No step from one frame to the next goes further than this share of the way.
_MOST_STEP = 0.55
# What leaves the picture, or is blurred by a pan, keeps less than this share of its detail.
_LEAST_DETAIL = 0.35
# The squared levels by which any cell may stray from the ramp.
_NOISE = 4.0


def find_dissolve(frames: Sequence[Measures], first: int, last: int) -> tuple[int, int] | None:
    """Return the places of the last frame before the mixing, and of the first after it.

    Args:
        first: The dissolve is thought to lie between this place and `last`.
    """
    for _ in range(3):
        margin = 3 + (last - first) // 4
        start = max(0, first - margin)
        near = np.array([each.coarse for each in frames[start : last + margin + 1]])
        progress = _progress(near, first - start, last - start)
        begin, end = _fit_ramp(progress)
        first, last = start + begin, start + end
    if np.diff(progress[begin : end + 1]).max() >= _MOST_STEP * (progress[end] - progress[begin]):
        return None
    middle = frames[(first + last) // 2].sharpness * frames[(first + last + 1) // 2].sharpness
    ends = (frames[first].sharpness ** 2 + frames[last].sharpness ** 2) / 2
    return (first, last) if _LEAST_DETAIL * ends < middle < MOST_DETAIL * ends else None


def _progress(pictures: NDArray[Any], first: int, last: int) -> NDArray[Any]:
    """Return how far each picture is on its way from the old scene to the new, in any unit.

    A cell counts for more the more closely it follows the ramp, so what moves counts for little.
    """
    (ramp,) = _ramps(len(pictures), np.array([first]), np.array([last]))
    pictures = pictures - pictures.mean(axis=0)
    rise = np.einsum("i,ij->j", ramp, pictures) / np.square(ramp).sum()
    scatter = np.square(pictures - np.outer(ramp, rise)).mean(axis=0)
    progress: NDArray[Any] = np.einsum("ij,j->i", pictures, rise / (scatter + _NOISE))
    return progress


def _fit_ramp(values: NDArray[Any]) -> tuple[int, int]:
    """Fit a level, an even rise and another level. Return where the rise begins and ends."""
    begins, ends = np.triu_indices(len(values), 1)
    ramps = _ramps(len(values), begins, ends)
    fits = np.einsum("ij,j->i", ramps, values) / np.sqrt(np.einsum("ij,ij->i", ramps, ramps))
    best = np.argmax(fits)
    return int(begins[best]), int(ends[best])


def _ramps(length: int, begins: NDArray[Any], ends: NDArray[Any]) -> NDArray[np.float32]:
    """Return a row for each ramp, with a mean of 0."""
    places = np.arange(length, dtype=np.float32)
    ramps = ((places - places[begins, None]) / places[ends - begins, None]).clip(0, 1)
    centred: NDArray[np.float32] = ramps - ramps.mean(axis=1, keepdims=True)
    return centred
