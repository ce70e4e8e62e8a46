"""Whether two small pictures show the same scene, however the camera and the light have changed."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.float32]
"""A picture's luma at 64x36, from 0 to 255."""

# Detail counts about alike once it is this many levels strong, so a few hard edges, such as those
# of a logo, cannot outweigh the rest.
_STRONG = 4.0
# Each cell is given this much energy that is the same in both pictures, so flat ones are alike.
_FLOOR = 0.004
# The camera may have moved by this share of the picture. Chance matches are more likely far out,
# so those count for less.
_REACH, _COST_OF_REACH = 0.4, 0.15
_PADDED = 48, 90  # No shift wraps around in this size.
_DARK = 6.0
# A change of the mean colour by this many levels leaves a third of the likeness.
_OTHER_COLOUR = 30.0


def likeness(one: Cells, other: Cells, colour_change: float) -> float:
    """Return about 1 for the same scene, and under 0.3 for different ones.

    This is the correlation of the pictures' detail, at the shift at which that is highest.
    """
    one, other = _without_bars(one, other)
    details = np.stack([_detail(one), _detail(other)])
    shifts = _shifts(*details.shape[1:])
    spectra = np.fft.rfft2(details, _PADDED)
    shared = np.fft.irfft2(spectra[0] * spectra[1].conj(), _PADDED)[shifts.down, shifts.across]
    first, second = shifts.rows @ details**2 @ shifts.columns + shifts.floor
    matches = (shared + shifts.floor) / np.sqrt(first * second[::-1, ::-1])
    best = float((matches * (1 - shifts.cost) - shifts.cost / 2).max())
    # Without detail, only the level tells two pictures apart.
    flatness = _FLOOR / (_FLOOR + float(np.mean(details**2)))
    change = colour_change + flatness * abs(float(one.mean() - other.mean()))
    return best * float(np.exp(-((change / _OTHER_COLOUR) ** 2)))


def _without_bars(one: Cells, other: Cells) -> tuple[Cells, Cells]:
    """Cut off a letterbox or a pillarbox, with the cells that it covers in part."""
    is_lit = np.maximum(one, other) > _DARK
    inside = []
    for lines in (is_lit.any(axis=1), is_lit.any(axis=0)):
        lit = np.flatnonzero(lines)
        if not len(lit) or lit[-1] - lit[0] < 8:
            return one, other
        inside.append(slice(lit[0] + (lit[0] > 0), lit[-1] + (lit[-1] == len(lines) - 1)))
    return one[tuple(inside)], other[tuple(inside)]


def _detail(cells: Cells) -> NDArray[Any]:
    """Return how each cell differs from those around it, between -1 and 1."""
    around = (cells[:-4, 2:-2] + cells[4:, 2:-2] + cells[2:-2, :-4] + cells[2:-2, 4:]) / 4
    difference = cells[2:-2, 2:-2] - around
    detail: NDArray[Any] = difference / (np.abs(difference) + _STRONG)
    return detail


class _Shifts(NamedTuple):
    """The shifts that are tried, as a grid.

    Attributes:
        rows: For each shift down, 1 for the rows that stay on the picture. `columns` likewise.
        floor: The `_FLOOR` of all the cells that stay.
    """

    down: NDArray[Any]
    across: NDArray[Any]
    rows: NDArray[Any]
    columns: NDArray[Any]
    floor: NDArray[Any]
    cost: NDArray[Any]


@functools.lru_cache(maxsize=8)
def _shifts(height: int, width: int) -> _Shifts:
    down, across = (np.arange(-int(_REACH * n), int(_REACH * n) + 1) for n in (height, width))
    rows, columns = (
        np.isin(np.arange(size) - steps[:, None], range(size)).astype(np.float32)
        for size, steps in ((height, down), (width, across))
    )
    floor = _FLOOR * np.outer(rows.sum(axis=1), columns.sum(axis=1))
    cost = _COST_OF_REACH * np.hypot(down[:, None] / height, across / width) / _REACH
    return _Shifts(down[:, None], across, rows, columns.T, floor, cost)
