"""The resize and format kernels on planes of more than 8 bits, and on RGB planes."""

import numpy as np
import pytest
from PIL import Image

from stages import kernels
from stages.kernels._format import GENERAL_COLUMNS, FormatJob, format_planes, interleave_chroma
from stages.kernels._resize import PlaneJob, PreparedResize, resize_planes
from stages.kernels._table import native
from stages.kernels._taps import make_taps
from streamkit import InputError
from tests.support.reference import largest_error


def noise(height, width, depth, seed=0):
    """Return noise whose rows are padded."""
    dtype = np.uint8 if depth == 8 else np.uint16
    return np.random.default_rng(seed).integers(0, 2**depth, (height, width + 5), dtype)[:, :width]


def resize_job(sources, size, depth, dtype, kind="bilinear", pairs=False, levels="limited"):
    height, width = sources[0].shape
    width //= 2 if pairs and len(sources) == 1 else 1
    x = make_taps(width, size[0], width / size[0], 0, kind, True)
    y = make_taps(height, size[1], height / size[1], 0, kind, True)
    target = np.zeros((size[1], size[0] * (1 + pairs)), dtype)
    return PlaneJob(sources, target, x, y, pairs, depth, levels)


def resized(*arguments, **keywords):
    job = resize_job(*arguments, **keywords)
    resize_planes([job])
    return job.target


def by_pillow(plane, size, kind):
    image = Image.fromarray(plane.astype(np.float32))
    return np.asarray(image.resize(size, Image.Resampling[kind.upper()]), np.float64)


@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
@pytest.mark.parametrize("depth", [9, 10, 12, 13, 16])
def test_a_deep_resize_agrees_with_pillow_in_floats(implementation, depth, kind):
    # Weights have 14 bits, so noise of more bits than that cannot come within a level.
    tolerance = 0.6 + 2.0 ** (depth - 13) * 1.5
    for source, size in [((131, 70), (37, 19)), ((17, 9), (50, 21)), ((40, 1), (3, 2))]:
        u, v = (noise(*source[::-1], depth, seed) for seed in (1, 2))
        uv = np.empty((source[1], 2 * source[0]), np.uint16)
        interleave_chroma(u, v, uv)
        first, second = (by_pillow(plane, size, kind).clip(0, 2**depth - 1) for plane in (u, v))
        both = np.dstack([first, second]).reshape(size[1], -1)
        for sources, pairs, exact in ([u], False, first), ([u, v], True, both), ([uv], True, both):
            words = resized(sources, size, depth, np.uint16, kind, pairs)
            assert largest_error(words, exact) < tolerance
            as_bytes = resized(sources, size, depth, np.uint8, kind, pairs)
            assert largest_error(as_bytes, (exact / 2 ** (depth - 8)).clip(0, 255)) < 0.6


@pytest.mark.parametrize("depth", [9, 10, 12, 16])
def test_every_value_becomes_the_byte_that_its_range_gives(implementation, depth):
    ramp, most = np.arange(2**depth, dtype=np.uint16).reshape(8, -1), 2**depth - 1
    for levels, exact in {
        "limited": ramp / 2 ** (depth - 8),
        "full": ramp / most * 255,
        "full_centred": (ramp / most - 2 ** (depth - 1) / most) * 255 + 128,
    }.items():
        as_bytes = resized([ramp], ramp.shape[::-1], depth, np.uint8, levels=levels)
        assert largest_error(as_bytes, exact.clip(0, 255)) < 0.52


@pytest.mark.parametrize("depth", [8, 10, 16])
def test_nearest_copies_the_values_that_pillow_picks(implementation, depth):
    plane = noise(45, 97, depth)
    for size in (32, 14), (224, 46), (97, 45), (1, 1):
        result = resized([plane], size, depth, plane.dtype, "nearest")
        assert np.array_equal(result, by_pillow(plane, size, "nearest"))


def test_nearest_breaks_every_tie_the_same_way():
    for size in range(1, 60):
        for count in range(1, 60):
            taps = make_taps(size, count, size / count, 0, "nearest", True)
            exact = (2 * np.arange(count) + 1) * size // (2 * count)
            assert np.array_equal(taps.first + taps.starts[:count], exact)


def test_deep_resizes_have_the_same_bits_everywhere_even_with_stray_high_bits():
    random = np.random.default_rng(5)
    for seed in range(60):
        depth, (width, height, *size) = int(random.integers(9, 17)), random.integers(1, 90, 4)
        count, pairs = [(1, False), (2, True), (1, True)][seed % 3]
        bits = 16 if seed % 5 == 0 else depth
        sources = [noise(height, 2 * width, bits, seed + n) for n in range(count)]
        dtype, kind = random.choice(["u1", "u2"]), random.choice(["bilinear", "bicubic"])
        levels, results = random.choice(["limited", "full", "full_centred"]), set()
        for name in kernels.available():
            with kernels.force(name):
                results.add(resized(sources, size, depth, dtype, kind, pairs, levels).tobytes())
        assert len(results) == 1, seed


@pytest.mark.skipif(kernels.implementations()["resize"] == "numpy", reason="needs the C kernels")
def test_a_prepared_deep_resize_serves_other_memory():
    def jobs(seed):
        y, u, v = noise(20, 40, 10, seed), noise(10, 20, 10, seed + 1), noise(10, 20, 10, seed + 2)
        memory = np.zeros((9, 12), np.uint16)
        luma = resize_job([y], (12, 6), 10, np.uint16)._replace(target=memory[:6])
        chroma = resize_job([u, v], (6, 3), 10, np.uint16, pairs=True)._replace(target=memory[6:])
        return luma, chroma, memory

    *first, memory = jobs(0)
    call = PreparedResize(native("resize"), *first, [memory.ctypes.data] * 2)
    luma, chroma, expected = jobs(7)
    resize_planes([luma, chroma])
    actual = np.zeros_like(expected)
    sources = [[plane.ctypes.data] for plane in (*luma.sources, *chroma.sources)]
    call.run(sources, [[actual.ctypes.data]] * 2)
    assert expected.any()
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("source", "depth", "target", "message"),
    [
        (noise(4, 4, 10), 8, "u1", "source plane must be a uint8"),
        (noise(4, 4, 8), 10, "u1", "source plane must be a uint16"),
        (noise(4, 4, 8), 8, "u2", "target plane must be a uint8"),
        (noise(4, 4, 10), 17, "u2", "from 8 to 16 bits"),
        (np.zeros(33, np.uint8)[1:].view(np.uint16).reshape(4, 4), 10, "u2", "even addresses"),
    ],
)
def test_planes_that_do_not_fit_the_depth_are_refused(source, depth, target, message):
    with pytest.raises(InputError, match=message):
        resized([source], (2, 2), depth, target)


def table(gains, black=0, centre=0, scale=1):
    colours = np.zeros((len(gains), GENERAL_COLUMNS), np.float32)
    colours[:, 0], colours[:, 1:4], colours[:, 4], colours[:, -1] = black, gains, scale, centre
    return colours


def formatted(y, uv, colours, dtype, full_chroma, planar=False, above=0):
    shape = len(y) + above, y.shape[1]
    target = np.ones((1, len(colours), *shape) if planar else (1, *shape, len(colours)), dtype)
    format_planes(FormatJob([y], [uv], [colours], target, full_chroma, above), planar=planar)
    return target[0].transpose(1, 2, 0) if planar else target[0]


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("depth", [8, 16])
def test_rgb_planes_come_through_exactly(implementation, depth, planar):
    green, others, most = noise(7, 45, depth), noise(7, 90, depth, 1), 2**depth - 1
    colours = table(np.eye(3)[[2, 0, 1]] * 255 / most, scale=most / 255)
    rgb = formatted(green, others, colours, green.dtype, True, planar, above=2)
    assert not rgb[:2].any()
    assert np.array_equal(rgb[2:], np.dstack([others[:, 1::2], green, others[:, 0::2]]))


def test_every_16_bit_gray_comes_through_exactly(implementation):
    gray = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    no_chroma = np.broadcast_to(np.zeros(256, np.uint16), (128, 256))
    result = formatted(gray, no_chroma, table([(1 / 257, 0, 0)], scale=257), np.uint16, False)
    assert np.array_equal(result[..., 0], gray)


@pytest.mark.parametrize("full_chroma", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"),
    [("f4", 1, 1e-4), ("f2", 1, 0.063), ("u1", 1, 0.501), ("u2", 257, 0.52)],
)
def test_10_bit_yuv_keeps_its_depth(implementation, dtype, scale, tolerance, full_chroma):
    y, uv = noise(7, 43, 10), noise(7, 86, 10, 1) if full_chroma else noise(4, 44, 10, 1)
    gains = np.array([(1, 0, 1.5748), (1, -0.1873, -0.4681), (1, 1.8556, 0)])
    gains *= 255 / np.array([876, 896, 896])
    rows, columns = np.indices(y.shape) // (1 if full_chroma else 2)
    samples = np.dstack([y, uv[rows, 2 * columns], uv[rows, 2 * columns + 1]]) - (64.0, 512, 512)
    exact = np.einsum("hwk,ck->hwc", samples, gains).clip(0, 255) * scale
    colours = table(gains, 64, 512, scale)
    result = formatted(y, uv, colours, dtype, full_chroma)
    assert largest_error(result, exact) < tolerance
    with kernels.force("numpy"):
        assert np.array_equal(result, formatted(y, uv, colours, dtype, full_chroma))


def test_one_job_formats_frames_of_different_depths(implementation):
    y, uv = noise(4, 36, 8), noise(2, 36, 8, 1)
    gains = np.array([(1, 0, 1.5), (1, -0.25, -0.5), (1, 1.75, 0)])
    colours = [table(gains, 16)[:, :-1].copy(), table(gains / 4, 64, 512)]
    for own in colours:
        own[:, 6:10] = 2, -60, -100, 100
    target = np.zeros((2, 4, 36, 3), np.int8)
    planes = ([plane, plane.astype(np.uint16) * 4] for plane in (y, uv))
    format_planes(FormatJob(*planes, colours, target), planar=False)
    assert len(np.unique(target)) > 50
    assert np.array_equal(*target)


def test_deep_planes_need_the_general_table():
    with pytest.raises(InputError, match="Y plane must be a uint8"):
        formatted(noise(2, 2, 10), noise(1, 2, 10), table([(1, 0, 0)])[:, :-1].copy(), "f4", False)
