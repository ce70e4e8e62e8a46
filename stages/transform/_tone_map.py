"""Turns HLG and PQ pictures into BT.709 SDR.

The signal becomes display light as ITU-R BT.2100 defines, on a display of 1,000 cd/m2 for HLG. That
light goes to BT.709 primaries, and the EETF of Report ITU-R BT.2408 compresses its largest channel
from a peak of 1,000 cd/m2 to the HDR reference white of 203. The other channels get the same gain,
which keeps the hue. The result is coded for a BT.1886 display whose white stands for those 203.

Light below 88 cd/m2 is not compressed. PQ above the peak is clipped, and so are colours outside
BT.709. No metadata is read, so a frame's values depend on that frame alone.
"""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stages.items._color import ColorRange, conversion
from stages.kernels._checks import AnyPlane, describe, sample_type
from stages.kernels._tone_map import (
    ToneCurves,
    ToneMapJob,
    light_of_entries,
    signal_of_entries,
    tone_map_planes,
)
from streamkit import InputError

HdrTransfer = Literal["hlg", "pq"]
_Values = NDArray[np.float64]

_PEAK, _WHITE, _PQ_PEAK = 1000.0, 203.0, 10000.0  # These are in cd/m2.
_HLG_SYSTEM_GAMMA, _SDR_GAMMA = 1.2, 2.4
_M1, _M2 = 2610 / 16384, 2523 / 32
_C1, _C2, _C3 = 3424 / 4096, 2413 / 128, 2392 / 128
# The chromaticities of red, green and blue, by their numbers in ITU-T H.273. Whatever white they
# come with is shown as D65, since the eye adapts to it.
BT709, BT2020 = 1, 9
_PRIMARIES = {
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    4: ((0.670, 0.330), (0.210, 0.710), (0.140, 0.080)),
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060)),
    **dict.fromkeys((6, 7), ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070))),
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    10: ((1.0, 0.0), (0.0, 1.0), (0.0, 0.0)),
    **dict.fromkeys((11, 12), ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))),
    22: ((0.630, 0.340), (0.295, 0.605), (0.155, 0.077)),
}
_D65 = 0.3127, 0.3290


def tone_map(
    y: AnyPlane,
    chroma: Sequence[AnyPlane],
    target_y: AnyPlane,
    target_uv: AnyPlane,
    *,
    transfer: HdrTransfer,
    depth: int,
    color_range: ColorRange,
    full_chroma: bool = False,
    primaries: int = BT2020,
) -> None:
    """Fill the targets with the picture as limited-range BT.709, at the same size and subsampling.

    Black stays black, so letterbox padding may be part of the picture.

    Args:
        y: With the BT.2020 matrix. uint8 if `depth` is 8, and otherwise uint16.
        chroma: One interleaved plane or two separate ones, in 4:2:0 or, if `full_chroma`, 4:4:4.
        target_y: uint8, or uint16 for a depth of 16 bits, where black is 16 * 256.
        target_uv: Interleaved, of the same type. No target may overlap a source.
        primaries: Their number in H.273. Any that are unknown are taken for BT.2020's.
    """
    if y.dtype != sample_type(depth):
        raise InputError(f"a picture of {depth} bits cannot be {describe(y)}")
    curves = _curves(transfer, primaries, depth, color_range, 8 * target_y.itemsize)
    tone_map_planes(ToneMapJob(y, chroma, curves, target_y, target_uv, full_chroma))


@functools.lru_cache(maxsize=8)
def _curves(
    transfer: HdrTransfer, primaries: int, depth: int, color_range: ColorRange, target_depth: int
) -> ToneCurves:
    """Return the kernel's steps. Display light is in units of the reference white."""
    signal, light = signal_of_entries(), light_of_entries()
    if transfer == "hlg":
        to_linear, display_gain = _hlg_to_scene(signal), light ** (_HLG_SYSTEM_GAMMA - 1) * _PEAK
    else:
        to_linear, display_gain = _pq_to_light(signal) / _PQ_PEAK, np.full_like(light, _PQ_PEAK)
    from_linear = np.minimum(light, 1) ** (1 / _SDR_GAMMA)
    from_linear[0] = 0
    to_xyz = _to_xyz(_PRIMARIES.get(primaries, _PRIMARIES[BT2020]))
    to_samples = np.linalg.inv(_to_signal("bt709", target_depth, "limited"))
    return ToneCurves(
        to_signal=_to_signal("bt2020", depth, color_range)[:3],
        to_linear=to_linear,
        luminance=to_xyz[1],
        display_gain=display_gain / _WHITE,
        primaries=np.asarray(np.linalg.solve(_to_xyz(_PRIMARIES[BT709]), to_xyz), np.float64),
        tone_gain=_eetf(light * _WHITE) / (light * _WHITE),
        from_linear=from_linear,
        to_samples=np.asarray(to_samples[:3], np.float64),
    )


def _to_signal(matrix: Literal["bt2020", "bt709"], depth: int, color_range: ColorRange) -> _Values:
    """Return the matrix that takes samples (Y, U, V, 1) to (R', G', B', 1), in 0..1."""
    rows, step = np.array(conversion("rgb", matrix, color_range)), 2 ** (depth - 8)
    gains = rows[:, 1:4] / (255 * step if color_range == "limited" else 2**depth - 1)
    result = np.eye(4)
    result[:3, :3] = gains
    result[:3, 3] = -(gains * (rows[0, 0], 128, 128)).sum(axis=1) * step
    return result


def _to_xyz(primaries: Sequence[tuple[float, float]]) -> _Values:
    """Return the matrix that takes linear RGB to CIE XYZ, with white at Y = 1."""
    points = np.array([(x, y, 1 - x - y) for x, y in (*primaries, _D65)]).T
    return np.asarray(points[:, :3] * np.linalg.solve(points[:, :3], points[:, 3] / _D65[1]))


def _hlg_to_scene(signal: _Values) -> _Values:
    a = 0.17883277
    b, c = 1 - 4 * a, 0.5 - a * np.log(4 * a)
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)


def _pq_to_light(signal: _Values) -> _Values:
    root = signal ** (1 / _M2)
    return np.asarray(_PQ_PEAK * (np.maximum(root - _C1, 0) / (_C2 - _C3 * root)) ** (1 / _M1))


def _light_to_pq(light: _Values) -> _Values:
    power = (light / _PQ_PEAK) ** _M1
    return np.asarray(((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2)


def _eetf(light: _Values) -> _Values:
    """Compress light in cd/m2 with a Hermite spline, on the scale of PQ from black to the peak."""
    black, white, peak = _light_to_pq(np.array([0, _WHITE, _PEAK]))
    level = np.minimum((_light_to_pq(light) - black) / (peak - black), 1)
    most = (white - black) / (peak - black)
    knee = 1.5 * most - 0.5
    t = (level - knee) / (1 - knee)
    spline = (
        (2 * t**3 - 3 * t**2 + 1) * knee
        + (t**3 - 2 * t**2 + t) * (1 - knee)
        + (3 * t**2 - 2 * t**3) * most
    )
    return _pq_to_light(np.where(level < knee, level, spline) * (peak - black) + black)
