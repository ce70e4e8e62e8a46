"""All that is kept of a frame while its shot is looked for."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.items._frame_run import FrameRun, Stack
from stages.items._info import Infos
from stages.shots._likeness import Cells
from stages.transform._renderer import Renderer
from stages.transform._specs import RenderSpec, ResizeSpec

# Grain must not count as sharpness, so the luma is antialiased. The chroma is only averaged.
THUMBNAIL = ResizeSpec(192, 108, antialias_chroma=False)
_CELLS = ResizeSpec(64, 36)
# A frame is blank if its luma varies by less than this, and is this near to black or white.
_FLAT, _NEAR = 2.0, 16.0
# This share of the mean is taken from the luma, since a camera's exposure changes it.
_EXPOSURE = 0.7
# Each frame is compared with those that are this many before it.
_LAGS = 1, 2, 4, 8, 16, 32, 64
LONGEST_REACH = _LAGS[-2]
# A frame is a blend of two others if its squared distance from their mean is under this share of
# theirs from each other. At a cut or a wipe the share is 0.25.
_BLEND_ERROR = 0.1
# An even mix of two pictures has half of their mean energy of detail. What moves or is lit
# differently keeps more than this share.
MOST_DETAIL = 0.8
# Pictures of different scenes differ by more than this share of their contrast, plus this level.
_LEAST_SHARE, _LEAST_LEVEL = 0.2, 3.0


@dataclass(slots=True)
class Measures:
    """The levels are from 0 to 255, whatever the video's depth and range.

    Attributes:
        coarse: The luma at 32x18 and the chroma at half of that, as one row.
        colour: The mean of the chroma, as U + V * 1j.
        contrast: The standard deviation of the `cells`.
        change: Their mean difference from those of the frame before.
        blank: -1 for a black frame, 1 for a white one, and otherwise 0.
        jump: The squared distance of `coarse` from that of the frame before; or 0, if that is too
            little for a cut.
        blend: The greater this is, the more it looks like the middle of a dissolve; or else 0.
        reach: That dissolve would be from this many frames before it to as many after it.
    """

    time: float
    index: int | None
    wall_time: float | None
    cells: Cells
    coarse: NDArray[np.float32]
    colour: complex
    brightness: float
    contrast: float
    sharpness: float
    change: float
    blank: int
    jump: float
    blend: float = 0.0
    reach: int = 0
    halves_dissolve: bool = False


class Measurer:
    """Measures one source's frames, many at a time. The results do not depend on how many.

    Attributes:
        frames: The measures so far. The caller may delete all but the last `2 * LONGEST_REACH`.
    """

    def __init__(self) -> None:
        self.frames: list[Measures] = []
        self._renderer = Renderer(RenderSpec(_CELLS, None))
        # These are the latest frames, and their squared distances from those `_LAGS` before them.
        self._coarse = np.empty((0, 32 * 18 + 16 * 9 * 2), np.float32)
        self._distances = np.empty((len(_LAGS), 0), np.float32)

    def add(self, thumbnails: list[FrameRun]) -> None:
        for run in _joined(thumbnails):
            self._add(run)

    def _add(self, run: FrameRun) -> None:
        depth, is_full = 1 << run.stack.format.bits - 8, run.color_range == "full"
        scale, black = (1 / depth, 0) if is_full else (255 / 219 / depth, 16 * depth)
        y, uv = self._renderer.resize(run).stack.planes
        cells = y.astype(np.float32)
        cells -= black
        cells *= np.float32(scale)
        flat = cells.reshape(len(cells), -1)
        brightness = flat.mean(axis=1)
        contrast = np.sqrt(_mean_squares(spare := flat - brightness[:, None]))
        spare[0] = flat[0] - (self.frames[-1].cells.ravel() if self.frames else flat[0])
        np.subtract(flat[1:], flat[:-1], out=spare[1:])
        change = np.abs(spare, out=spare).mean(axis=1)
        blank = (contrast < _FLAT) * ((brightness > 255 - _NEAR) * 1 - (brightness < _NEAR))
        # As one complex number, a pair of U and V gives numpy's loops a useful length.
        coarse_chroma = _halved((uv * np.float32(scale)).view(np.complex64))
        least = (_LEAST_SHARE * contrast + _LEAST_LEVEL) ** 2
        coarse_luma = _halved(cells) - _EXPOSURE * brightness[:, None]
        coarse = np.hstack([coarse_luma, coarse_chroma.view(np.float32)])
        distances = self._compare(coarse)
        colour = coarse_chroma.mean(axis=1)
        sharpness = scale * _sharpness(run.stack.planes[0])
        jump = np.where((steps := distances[0, -len(run) :]) > least, steps, 0)
        numbers = colour, brightness, contrast, sharpness, change, blank, jump
        self.frames += map(
            Measures, *run.infos.when(), cells, coarse, *[each.tolist() for each in numbers]
        )
        self._find_blends(distances, least)

    def _compare(self, new: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the distances of the latest frames, with the new ones' last. NaN is for none."""
        coarse = np.concatenate([self._coarse, new])
        distances = np.full((len(_LAGS), len(new)), np.nan, np.float32)
        for row, lag in zip(distances, _LAGS, strict=True):
            if (count := min(len(new), len(coarse) - lag)) > 0:
                row[-count:] = _mean_squares(coarse[-count:] - coarse[-count - lag : -lag])
        distances = np.hstack([self._distances, distances])
        self._coarse, self._distances = coarse[-_LAGS[-1] :], distances[:, -LONGEST_REACH:]
        return distances

    def _find_blends(self, distances: NDArray[np.float32], least: NDArray[np.float32]) -> None:
        """Try each new frame as the end of a dissolve of each length."""
        for n, reach in enumerate(_LAGS[:-1]):
            if (count := min(len(least), distances.shape[1] - reach)) <= 0:
                return
            whole, second_half = distances[n + 1, -count:], distances[n, -count:]
            first_half = distances[n, -count - reach : -reach]
            # By Apollonius's theorem, this is the middle's distance from the mean of the ends.
            error = (first_half + second_half) / 2 - whole / 4
            blend = whole - error / _BLEND_ERROR
            for end in np.flatnonzero((blend > 0) & (whole > least[-count:])).tolist():
                first, middle, last = (self.frames[end - count - n * reach] for n in (2, 1, 0))
                detail = (first.sharpness**2 + last.sharpness**2) / 2
                if blend[end] > middle.blend and middle.sharpness**2 < MOST_DETAIL * detail:
                    middle.blend, middle.reach = float(blend[end]), reach


def _joined(runs: list[FrameRun]) -> Iterator[FrameRun]:
    """Join neighbours that have one format, since numpy's calls cost more than their work."""
    for _, group in itertools.groupby(runs, lambda run: (run.stack.format, run.color_range)):
        first, *_rest = alike = list(group)
        planes = [np.concatenate([run.stack.planes[n] for run in alike]) for n in (0, 1)]
        stack = Stack(planes, first.stack.format, len(planes[0]))
        infos = Infos.joined([run.infos for run in alike])
        yield FrameRun(stack, first.color_matrix, first.color_range, infos)


def _halved(pictures: NDArray[Any]) -> NDArray[Any]:
    """Return each picture at half its width and height, as one row."""
    rows = (pictures[:, ::2] + pictures[:, 1::2]).reshape(len(pictures), -1)
    halved: NDArray[Any] = rows[:, ::2] + rows[:, 1::2]
    halved *= 0.25
    return halved


def _sharpness(luma: NDArray[Any]) -> NDArray[np.float32]:
    """Every ninth row gives nearly the same as all would."""
    kind = np.int16 if luma.itemsize == 1 else np.int32
    middle = luma[:, 4::9].astype(kind).ravel()
    laplacian = 4 * middle
    laplacian[1:-1] -= middle[:-2]
    laplacian[1:-1] -= middle[2:]
    rows = laplacian.reshape(len(luma), -1, width := luma.shape[2])
    rows -= luma[:, 3::9]
    rows -= luma[:, 5::9]
    rows[:, :, :: width - 1] = 0  # The first and the last column lack a neighbour.
    squares = _mean_squares(laplacian.reshape(len(luma), -1).astype(np.float32))
    squares *= np.float32(width / (width - 2))
    return np.sqrt(squares)


def _mean_squares(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    means: NDArray[np.float32] = np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1])
    return means
