import numpy as np
import pytest
from PIL import Image

from stages import Frame, Resize, kernels
from stages.kernels._resize import PlaneJob, resize_planes
from stages.kernels._taps import make_taps
from streamkit import InputError, Source
from tests.support import reference
from tests.support.media import flat_frame, noise_frame
from tests.support.reference import largest_error

SHAPES = [
    ((1920, 1080), (224, 224)),
    ((854, 480), (300, 300)),
    ((321, 241), (75, 33)),
    ((17, 17), (416, 416)),
    ((4, 6), (9, 7)),
    ((200, 10), (31, 64)),
    ((1, 1), (5, 3)),
    ((999, 777), (1, 1)),
    ((8200, 4), (40, 2)),
    ((66, 34), (66, 34)),
]


def resized(frames, *size, **keywords):
    stage = Resize(*size, batch_size=len(frames), **keywords)
    with (Source(frames) | stage).open_blocking() as run:
        (batch,) = run
    return batch


def planar(frame):
    """The same picture as a decoder gives it, with U and V apart."""
    planes = frame.y, frame.uv[:, 0::2].copy(), frame.uv[:, 1::2].copy()
    return Frame._from_planes(planes, "bt601", "limited", frame.info)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("source", "target"), SHAPES, ids=str)
def test_luma_and_chroma_are_within_one_level(
    implementation, source, target, interpolation, antialias
):
    frame = noise_frame(*source, padding=13)
    batch = resized(
        [frame, planar(frame)], *target, interpolation=interpolation, antialias=antialias
    )
    y, uv = reference.resize(frame.y, frame.uv, *target, interpolation, antialias)
    for row in (0, 1):
        assert largest_error(batch.y[row], y) < 0.75
        assert largest_error(batch.uv[row], uv) < 0.75


@pytest.mark.parametrize("wrong", [("bilinear", False), ("bicubic", True)])
def test_the_same_check_fails_for_the_wrong_filter(implementation, wrong):
    frame = noise_frame(321, 241)
    batch = resized([frame], 75, 33)
    y, uv = reference.resize(frame.y, frame.uv, 75, 33, *wrong)
    assert largest_error(batch.y[0], y) > 3
    assert largest_error(batch.uv[0], uv) > 3


@pytest.mark.parametrize("target", [(224, 224), (1000, 701)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_antialiased_matches_pillow(implementation, interpolation, target):
    frame = noise_frame(640, 360)
    image = Image.fromarray(frame.y.astype(np.float32))
    expected = np.asarray(image.resize(target, Image.Resampling[interpolation.upper()]))
    actual = resized([frame], *target, interpolation=interpolation).y[0]
    assert largest_error(actual, expected.clip(0, 255)) < 0.75


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (range(0, 80, 10), [5, 25, 45, 65]),
        (range(0, 60, 10), [3, 18, 33, 48]),
        ([0, 0, 0, 255, 0, 0, 0, 0], [0, 0]),
    ],
)
def test_two_tap_worked_values(implementation, row, expected):
    frame = Frame(np.array([row], np.uint8), np.zeros((1, len(row)), np.uint8))
    assert resized([frame], len(expected), 1, antialias=False).y[0, 0].tolist() == expected


@pytest.mark.parametrize("level", [0, 1, 254, 255])
def test_flat_pictures_stay_flat(implementation, level):
    batch = resized([flat_frame(1001, 703, level, level, level)], 7, 5, interpolation="bicubic")
    assert {*batch.y.flat, *batch.uv.flat} == {level}


def test_rows_may_run_backwards(implementation):
    frame = noise_frame(70, 40, padding=3)
    flipped = Frame(frame.y[::-1], frame.uv[::-1])
    y, _ = reference.resize(flipped.y, flipped.uv, 33, 20)
    assert largest_error(resized([flipped], 33, 20).y[0], y) < 0.75


@pytest.mark.parametrize("seed", range(40))
def test_every_implementation_gives_the_same_bits(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 150, (5, 2)).tolist()
    frames = [noise_frame(*size, seed, int(random.integers(0, 40))) for size in sizes[1:]]
    frames += map(planar, frames[:])
    keywords = {
        "fit": random.choice(["stretch", "letterbox", "crop"]),
        "interpolation": random.choice(["bilinear", "bicubic"]),
        "antialias": bool(seed % 2),
    }
    with kernels.force("numpy"):
        expected = resized(frames, *sizes[0], **keywords)
    for name in kernels.available():
        with kernels.force(name):
            actual = resized(frames, *sizes[0], **keywords)
        assert np.array_equal(actual.y, expected.y)
        assert np.array_equal(actual.uv, expected.uv)


def zeros(*shape, dtype=np.uint8):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (zeros(7, 8), zeros(4, 4), r"shape \(8, 8\), not uint8 of shape \(7, 8\)"),
        (zeros(8, 8, dtype=np.int8), zeros(4, 4), "not int8"),
        (zeros(8, 16)[:, ::2], zeros(4, 4), "contiguous rows"),
        (b"bytes", zeros(4, 4), "not bytes"),
        (zeros(8, 8), zeros(4, 3), "target plane"),
        (zeros(8, 8), np.broadcast_to(zeros(4), (4, 4)), "writable"),
    ],
)
def test_bad_planes_never_reach_c(source, target, message):
    taps = make_taps(8, 4, 2.0, 0.0, "bilinear", True)
    with pytest.raises(InputError, match=message):
        resize_planes([PlaneJob([source], target, taps, taps, pairs=False)])
