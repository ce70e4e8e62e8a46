"""Filter taps for one axis of a resize, in the fixed point that every implementation uses."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stages.kernels._checks import address
from streamkit.tensor import align_up

Interpolation = Literal["bilinear", "bicubic", "nearest"]
Filter = Interpolation | Literal["lanczos"]
"""No stage offers Lanczos. It is there for the processors of transformers that ask for it."""
_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
WEIGHT_BITS = 14


@dataclass(frozen=True, eq=False)
class Taps:
    """Output i is the sum of `weights[i, t] * input[first + starts[i] + t]` over t < `taps`.

    No tap reads past the `size` inputs. `fields` is the C structure `axis`.
    """

    size: int
    count: int
    taps: int
    first: int
    span: int
    starts: NDArray[np.int32]
    weights: NDArray[np.int16]

    @functools.cached_property
    def fields(self) -> tuple[int, ...]:
        tables = address(self.starts), address(self.weights)
        return (*tables, self.count, self.taps, self.weights.shape[1], self.first, self.span)

    def within(self, first: int, size: int) -> "Taps":
        """Return these taps for inputs that begin at `first` on an axis of `size`."""
        if size == self.size:
            return self
        first += self.first
        return Taps(size, self.count, self.taps, first, self.span, self.starts, self.weights)

    def reversed(self) -> "Taps":
        """Return taps that give the same outputs from last to first, so that `starts` descends."""
        starts, weights, count = self.starts.copy(), self.weights.copy(), self.count
        starts[:count], weights[:count] = self.starts[:count][::-1], self.weights[:count][::-1]
        weights.flags.writeable = starts.flags.writeable = False
        return Taps(self.size, count, self.taps, self.first, self.span, starts, weights)


@functools.lru_cache(maxsize=64)
def make_taps(
    size: int, count: int, step: float, edge: float, interpolation: Filter, antialias: bool
) -> Taps:
    """Sample `size` inputs at `count` places, the centre of place i at `edge + (i + 0.5) * step`.

    With `antialias` this is Pillow's filter: widened when shrinking, cut off and renormalised
    at the borders, and cubic with a = -0.5. Without, it is OpenCV's: never widened, with the
    borders repeated, and cubic with a = -0.75.

    "nearest" copies the input that each centre lies in, whatever `antialias` is. That is Pillow's
    NEAREST and torch's "nearest-exact".
    """
    centres = np.clip(edge + (np.arange(count) + 0.5) * step, 0, size)[:, None]
    if interpolation == "nearest":
        # A centre on the border of two inputs takes the second, however `step` was rounded.
        chosen = np.minimum(centres + 1e-9, size - 1).astype(np.int64)
        return _in_fixed_point(size, chosen, np.ones((count, 1)))
    widening = max(step, 1.0) if antialias else 1.0
    radius = _RADII[interpolation] * widening
    places = np.floor(centres - radius + 0.5).astype(np.int64) + np.arange(math.ceil(2 * radius))
    distance = np.abs(places + 0.5 - centres) / widening
    if interpolation == "bilinear":
        shares = np.maximum(1 - distance, 0)
    elif interpolation == "lanczos":
        shares = np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)
    else:
        shares = _cubic(distance, -0.5 if antialias else -0.75)
    if antialias:
        shares *= (places >= 0) & (places < size)
    shares /= shares.sum(axis=1, keepdims=True)

    taps = min(places.shape[1], size)
    starts = np.clip(places[:, :1], 0, size - taps)
    exact = np.zeros((count, taps))
    np.add.at(exact, (np.arange(count)[:, None], np.clip(places, 0, size - 1) - starts), shares)
    return _in_fixed_point(size, starts, exact)


def _in_fixed_point(size: int, starts: NDArray[np.int64], exact: NDArray[np.float64]) -> Taps:
    """Return the taps whose output i has the weights `exact[i]`, from input `starts[i, 0]` on."""
    count, taps = exact.shape
    # Rounding the running sum makes each row add up to exactly 1, so flat areas stay flat.
    weights = np.zeros((align_up(count, 8), align_up(taps, 8)), np.int16)
    weights[:count, :taps] = np.diff(np.rint(exact.cumsum(axis=1) * 2**WEIGHT_BITS), prepend=0)
    first = int(starts.min())
    offsets = np.zeros(len(weights), np.int32)
    offsets[:count] = starts[:, 0] - first
    weights.flags.writeable = offsets.flags.writeable = False
    return Taps(size, count, taps, first, int(offsets.max()) + taps, offsets, weights)


def _cubic(x: NDArray[np.float64], a: float) -> NDArray[np.float64]:
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    far = a * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))
