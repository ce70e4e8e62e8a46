import itertools
import math

import numpy as np
import pytest

from stages import Decode, kernels
from stages.transform._tone_map import tone_map
from streamkit import InputError
from tests.support.media import ffmpeg
from tests.support.planes import HLG, PQ, picture_of, write_pictures

# These are written out as ITU-R BT.2087, BT.2020 and BT.709 round them.
TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
BT2020, BT709 = np.array([0.2627, 0.6780, 0.0593]), np.array([0.2126, 0.7152, 0.0722])


def to_yuv(weights):
    blue, red = [0, 0, 1] - weights, [1, 0, 0] - weights
    return np.array([weights, blue / (2 * blue[2]), red / (2 * red[0])])


def pq(nits):
    power = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def nits_of(signal):
    root = signal ** (1 / 78.84375)
    return 10000 * (max(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** 6.277394636015326


def scene_light(signal):
    if signal <= 0.5:
        return signal**2 / 3
    return (math.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12


def compressed(nits):
    """The spline of the EETF, as a Bezier curve that leaves the diagonal and arrives level."""
    knee = 1.5 * pq(203) - 0.5 * pq(1000)
    if (t := min((pq(nits) - knee) / (pq(1000) - knee), 1)) <= 0:
        return nits
    points = [knee, knee + (pq(1000) - knee) / 3, pq(203), pq(203)]
    while len(points) > 1:
        points = [a + (b - a) * t for a, b in itertools.pairwise(points)]
    return nits_of(points[0])


def reference(pixel, transfer, depth, color_range):
    """Return one pixel's Y, U and V, as 8-bit limited range."""
    step = 2 ** (depth - 8)
    black, spans = (16 * step, np.array([219, 224, 224]) * step)
    if color_range == "full":
        black, spans = 0, 2**depth - 1
    coded = (pixel - np.array([black, 128.0 * step, 128 * step])) / spans
    signal = np.linalg.solve(to_yuv(BT2020), coded).clip(0, 1)
    light = np.array([(scene_light if transfer == "hlg" else nits_of)(each) for each in signal])
    if transfer == "hlg":
        light *= 1000 * (BT2020 @ light) ** 0.2
    light = (TO_BT709 @ light).clip(0)
    if light.any():
        light *= compressed(light.max()) / light.max()
    return to_yuv(BT709) @ (light / 203) ** (1 / 2.4) * (219, 224, 224) + (16, 128, 128)


def mapped(y, chroma, transfer, depth=10, color_range="limited", dtype=np.uint8, full=True):
    shape = len(chroma[0]), chroma[0].shape[1] * len(chroma)
    targets = np.zeros(y.shape, dtype), np.zeros(shape, dtype)
    tags = {"transfer": transfer, "depth": depth, "color_range": color_range}
    tone_map(y, chroma, *targets, full_chroma=full, **tags)
    return targets


def mapped_pixels(pixels, *arguments, **keywords):
    y, u, v = pixels.T[:, None].copy()
    y, uv = mapped(y, [u, v], *arguments, **keywords)
    return np.stack([y[0], uv[0, 0::2], uv[0, 1::2]], axis=1).astype(np.float64)


def colours(count, depth, color_range="limited", brightest=1.0, spread=1.0):
    """Return random pixels. The channels of each are at most `spread` apart."""
    random, step = np.random.default_rng(depth), 2 ** (depth - 8)
    signal = random.random((count, 1)) * (1 - spread) + random.random((count, 3)) * spread
    coded = np.einsum("nc,kc->nk", signal * brightest, to_yuv(BT2020))
    if color_range == "full":
        samples = coded * (2**depth - 1) + (0, 128 * step, 128 * step)
    else:
        samples = (coded * (219, 224, 224) + (16, 128, 128)) * step
    return np.rint(samples).clip(0, 2**depth - 1).astype(np.uint8 if depth == 8 else np.uint16)


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
@pytest.mark.parametrize(
    ("depth", "color_range"), [(10, "limited"), (10, "full"), (8, "limited"), (16, "full")]
)
def test_noise_agrees_with_float64(transfer, depth, color_range):
    pixels = np.concatenate([colours(400, depth, color_range, spread=s) for s in (1, 0.2)])
    exact = np.array([reference(pixel, transfer, depth, color_range) for pixel in pixels])
    errors = np.abs(mapped_pixels(pixels, transfer, depth, color_range, np.uint16) / 256 - exact)
    # At the edge of BT.709 a channel cancels to nothing, where the SDR curve is vertical.
    assert errors.max() < 4
    assert np.quantile(errors, 0.99) < 0.5
    as_bytes = mapped_pixels(pixels, transfer, depth, color_range)
    assert np.quantile(np.abs(as_bytes - exact), 0.99) < 0.75


@pytest.mark.parametrize(("transfer", "white", "peak"), [("hlg", 721, 940), ("pq", 573, 723)])
def test_a_gray_ramp_stays_gray_and_rises_from_black_to_white(transfer, white, peak):
    ramp = np.full((1024, 3), 512, np.uint16)
    ramp[:, 0] = range(1024)
    y, u, v = mapped_pixels(ramp, transfer).T
    assert {*u, *v} == {128}
    assert np.diff(y).min() == 0
    assert {*y[:65]} == {16}
    assert {*y[peak:]} == {235}
    assert 225 < (y[white] - 16) * 255 / 219 < 235


@pytest.mark.parametrize("size", [(1, 1), (67, 131), (4, 64)])
def test_420_is_the_mean_of_444_and_has_the_same_bits_everywhere(implementation, size):
    random = np.random.default_rng(0)
    y = random.integers(0, 1024, size, np.uint16)
    u, v = random.integers(300, 700, (2, (size[0] + 1) // 2, (size[1] + 1) // 2), np.uint16)
    luma, chroma = mapped(y, [np.dstack([u, v]).reshape(len(u), -1)], "hlg", full=False)
    even = np.pad(y, [(0, side % 2) for side in size], "edge")
    doubled = [plane.repeat(2, 0).repeat(2, 1) for plane in (u, v)]
    assert np.array_equal(luma, mapped(even, doubled, "hlg")[0][: size[0], : size[1]])
    whole = mapped(even, doubled, "hlg", dtype=np.uint16)
    means = whole[1].reshape(len(u), 2, -1, 2, 2).mean(axis=(1, 3)) / 256
    assert np.abs(chroma - means.reshape(chroma.shape)).max() < 0.51
    with kernels.force("numpy"):
        assert np.array_equal(chroma, mapped(y, [u, v], "hlg", full=False)[1])
        assert all(map(np.array_equal, whole, mapped(even, doubled, "hlg", dtype=np.uint16)))


def by_ffmpeg(path):
    """The ffmpeg program has no EETF. Its "mobius" also leaves dark light alone, and then bends."""
    graph = (
        "zscale=t=linear:npl=203:agamma=0,format=gbrpf32le,zscale=p=709,"
        f"tonemap=mobius:param={88 / 203}:peak={1000 / 203}:desat=0,"
        "zscale=t=709:m=709:r=tv:agamma=0,format=yuv444p16le"
    )
    return np.frombuffer(ffmpeg("-i", path, "-vf", graph, "-f", "rawvideo", "-"), "<u2") / 256


def planes_by_decode(path, tone_map=True):
    """Return all of the first frame's samples, in steps of an 8-bit one."""
    (frame,) = Decode(path, tone_map=tone_map).collect_blocking()
    return np.concatenate(frame.planes, axis=None) / (256 if tone_map else 4)


def write_pixels(path, pixels, tags):
    planes = pixels.T.reshape(3, -1, 50)
    return write_pictures(path, [picture_of("yuv444p10le", planes)], color_range=1, **tags)


# The signals are those of the knee, where the two curves part, and of 1,000 cd/m2.
@pytest.mark.parametrize(("tags", "knee", "peak"), [(HLG, 0.55, 1), (PQ, 0.44, 0.75)])
def test_a_decoded_file_agrees_with_the_ffmpeg_program(tags, knee, peak, tmp_path):
    for brightest, most, mean in (knee, 0.5, 0.02), (peak, 7, 1):
        parts = [colours(500, 10, brightest=brightest, spread=s) for s in (0, 0.1, 0.3, 1)]
        path = write_pixels(tmp_path / "hdr.mkv", np.concatenate(parts), tags)
        theirs = by_ffmpeg(path)
        errors = np.abs(planes_by_decode(path) - theirs)
        assert errors.max() < most
        assert errors.mean() < mean
        assert np.abs(planes_by_decode(path, tone_map=False) - theirs).mean() > 4


def test_a_picture_that_does_not_fit_is_refused():
    y, uv = np.zeros((2, 2), np.uint16), np.zeros((1, 2), np.uint16)
    with pytest.raises(InputError, match="of 8 bits cannot be uint16"):
        mapped(y, [uv], "pq", depth=8, full=False)
    with pytest.raises(InputError, match=r"chroma plane must be a uint16 array of shape \(2, 4\)"):
        mapped(y, [uv], "pq")
