import collections
import math
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from stages import (
    AsyncVideoReader,
    Decode,
    Format,
    Frame,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    VideoReader,
)
from stages.items._frame_run import FrameRun
from stages.kernels._taps import make_taps
from stages.transform._cropping import Rectangle
from stages.transform._from_stages import transform_of
from stages.transform._geometry import resize_geometry
from stages.transform._renderer import Renderer
from stages.transform._specs import RenderSpec, ResizeSpec
from streamkit import ArgumentError, UsageError
from tests.support import reference
from tests.support.clips import write_moving
from tests.support.media import flat_frame, noise_frame

DRAWS = 4000
# Two samples of that size from one distribution are further apart than this once in 10,000 times.
MOST_DISTANCE = math.sqrt(-math.log(0.00005) / DRAWS)
CROPS = [
    ((320, 180), {}),
    ((90, 160), {"scale": (0.3, 1.0)}),
    ((64, 64), {"scale": (0.1, 0.4), "ratio": (0.25, 2.0)}),
    ((400, 60), {}),  # Many draws do not fit, and end in the central crop.
]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clip") / "h264.mp4", frames=14, size=(48, 32))


def windows(size, aspect=1.0, count=DRAWS, **keywords):
    transform, chance = transform_of("test", RandomResizedCrop(8, 8, **keywords)), random.Random(0)
    specs = (transform.drawn(chance).resize.for_picture(*size, aspect) for _ in range(count))
    return np.array([spec.window for spec in specs])


def distance(first, second):
    """The largest Kolmogorov-Smirnov distance, among the windows' places, sides and shapes."""

    def measures(sample):
        left, top, width, height = sample.T
        return left, top, width, height, width * height, width / height, left + width, left - top

    def shares(values, at):
        return np.searchsorted(np.sort(values), at, side="right") / len(values)

    pairs = zip(measures(first), measures(second), strict=True)
    return max(abs(shares(a, [*a, *b]) - shares(b, [*a, *b])).max() for a, b in pairs)


def by_definition(size, scale=(0.08, 1.0), ratio=(3 / 4, 4 / 3)):
    """The first of ten candidates that fits, and else the centre."""
    chance, shape = np.random.default_rng(0), (DRAWS, 10)
    areas = math.prod(size) * chance.uniform(*scale, shape)
    ratios = np.exp(chance.uniform(*np.log(ratio), shape))
    sides = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2)).round().astype(int)
    fits = (sides <= size).all(axis=2)
    sides = sides[np.arange(DRAWS), fits.argmax(axis=1)]
    sides[unfit := ~fits.any(axis=1)] = np.minimum(
        size, np.round([size[1] * ratio[1], size[0] / ratio[0]])
    )
    corners = chance.integers(0, size - sides, endpoint=True)
    corners[unfit] = (size - sides[unfit]) // 2
    return np.hstack([corners, sides])


def by_torchvision(size, **keywords):
    transforms = pytest.importorskip("torchvision.transforms")
    import torch

    crop, picture = transforms.RandomResizedCrop(8, **keywords), torch.empty(1, *size[::-1])
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        drawn = [crop.get_params(picture, crop.scale, crop.ratio) for _ in range(DRAWS)]
    return np.array(drawn)[:, [1, 0, 3, 2]]


@pytest.mark.parametrize(
    "draw", [by_definition, pytest.param(by_torchvision, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("size", "keywords"), CROPS)
def test_crops_have_torchvisions_distribution(size, keywords, draw):
    expected = draw(size, **keywords)
    assert distance(windows(size, **keywords), expected) < MOST_DISTANCE
    low, high = keywords.get("scale", (0.08, 1.0))
    nearly = windows(size, count=1000, **keywords | {"scale": (low + 0.06, high)})
    assert distance(nearly, expected) > MOST_DISTANCE


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (1, 500), (500, 2), (5, 4)])
@pytest.mark.parametrize("keywords", [{}, {"scale": (0, 1e-9)}, {"ratio": (900, 1000)}])
def test_a_window_is_never_empty_or_outside_the_picture(size, keywords):
    drawn = windows(size, count=50, **keywords)
    assert drawn[:, :2].min() >= 0
    assert drawn[:, 2:].min() >= 1
    assert (drawn[:, :2] + drawn[:, 2:] <= size).all()


def test_the_ratio_is_that_of_the_picture_as_it_is_shown():
    _, _, width, height = windows((300, 300), aspect=2.0, count=20, ratio=(1, 1)).T
    assert 2 * width / height == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("p", [0, 0.2, 1])
def test_flips_are_as_likely_as_asked_and_independent(p):
    transform = transform_of(
        "test", Resize(8, 8) | RandomFlip(p) | RandomFlip(direction="vertical")
    )
    chance = random.Random(0)
    specs = [transform.drawn(chance).resize for _ in range(1000)]
    counts = collections.Counter((spec.flip_x, spec.flip_y) for spec in specs)
    for flip_y in False, True:
        assert counts[True, flip_y] == pytest.approx(500 * p, abs=45 if p else 0)
        assert counts[False, flip_y] == pytest.approx(500 * (1 - p), abs=45 if p < 1 else 0)


def resized(spec, frame):
    return Renderer(RenderSpec(spec, None)).resize(FrameRun.of(frame)).frames()[0]


def some_cases(count):
    chance = random.Random(0)
    for _ in range(count):
        size = chance.randint(2, 90), chance.randint(2, 40)
        width, height = (chance.randint(1, side) for side in size)
        left, top = chance.randint(0, size[0] - width), chance.randint(0, size[1] - height)
        spec = ResizeSpec(
            chance.randint(1, 50),
            chance.randint(1, 20),
            interpolation=chance.choice(["bilinear", "bicubic"]),
            antialias=chance.random() < 0.7,
            window=Rectangle(left, top, width, height),
            flip_x=chance.random() < 0.5,
            flip_y=chance.random() < 0.5,
        )
        yield spec, noise_frame(*size)


@pytest.mark.usefixtures("implementation")
def test_a_window_and_flips_are_a_crop_a_resize_and_a_mirror():
    for spec, frame in some_cases(60):
        left, top, width, height = spec.window
        rows, columns = slice(top, top + height), slice(left, left + width)
        uv = frame.uv[top // 2 : (top + height + 1) // 2, left // 2 * 2 : (columns.stop + 1) & ~1]
        how = spec.width, spec.height, spec.interpolation, spec.antialias
        y, uv = reference.resize(frame.y[rows, columns], uv, *how)
        mirror = np.s_[:: -1 if spec.flip_y else 1, :: -1 if spec.flip_x else 1]
        result = resized(spec, frame)
        assert reference.largest_error(result.y, y[mirror]) <= 1
        # At odd places the chroma lies otherwise than in a cut-out frame. The next test has those.
        if not (left % 2 or top % 2 or spec.width % 2 or spec.height % 2):
            pairs = uv.reshape(len(uv), -1, 2)[mirror].reshape(uv.shape)
            assert reference.largest_error(result.uv, pairs) <= 1


@pytest.mark.parametrize("full_chroma", [False, True])
@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("window", [(4, 6, 30, 28), (5, 3, 31, 30), (7, 9, 12, 13)])
@pytest.mark.parametrize("size", [(16, 14), (17, 15)])
def test_luma_and_chroma_come_from_where_the_geometry_says(size, window, flips, full_chroma):
    """Each sample's value is six times its own position, so the result tells where it was taken."""
    centres = 6 * np.arange(1, 40, 2, dtype=np.uint8)
    uv = np.stack(np.meshgrid(centres, centres), axis=2).reshape(20, 40)
    frame = Frame(np.tile(3 * np.arange(1, 80, 2, dtype=np.uint8), (40, 1)), uv)
    spec = ResizeSpec(*size, antialias=False, full_chroma=full_chroma, window=Rectangle(*window))
    result = resized(replace(spec, flip_x=flips[0], flip_y=flips[1]), frame)

    def positions(shape, pitch):
        centres = (np.stack(np.indices(shape)[::-1], axis=2) + 0.5) * pitch
        return 6 * result.info.geometry.to_source(centres)[2:-2, 2:-2]

    pairs = result._planes[1].reshape(len(result._planes[1]), -1, 2)
    expected = positions(pairs.shape[:2], 1 if full_chroma else 2)
    assert reference.largest_error(pairs[2:-2, 2:-2], expected) < 0.6
    assert reference.largest_error(result.y[2:-2, 2:-2], positions(size[::-1], 1)[..., 0]) < 0.6


@pytest.mark.parametrize("flip_x", [False, True])
@pytest.mark.parametrize("flip_y", [False, True])
def test_points_and_boxes_map_back_to_the_source(flip_x, flip_y):
    spec = ResizeSpec(20, 10, window=Rectangle(30, 8, 40, 40), flip_x=flip_x, flip_y=flip_y)
    geometry = resize_geometry(spec, 100, 50, 1.0)
    assert geometry.to_source([0, 0]).tolist() == [70 if flip_x else 30, 48 if flip_y else 8]
    left, right = (60, 68) if flip_x else (32, 40)
    top, bottom = (36, 40) if flip_y else (16, 20)
    boxes = geometry.to_source([[0, 0, 20, 10], [1, 2, 5, 3]])
    assert boxes.tolist() == [[30, 8, 70, 48], [left, top, right, bottom]]


def rendered(stages, frame):
    transform = transform_of("test", stages).drawn(random.Random(0))
    row = np.empty(transform.row_shape(frame.width, frame.height), transform.dtype)
    Renderer(transform).render(FrameRun.of(frame), row[None])
    return row


@pytest.mark.parametrize("fit", ["letterbox", "crop"])
@pytest.mark.parametrize("size", [(14, 32), (15, 32), (60, 27), (60, 31)])
def test_a_flip_mirrors_a_fit_and_leaves_its_padding_black(fit, size):
    resize, flips = Resize(32, 32, fit=fit), RandomFlip(1) | RandomFlip(1, direction="vertical")
    for frame in noise_frame(*size), flat_frame(*size, 90, u=40, v=220):
        mirrored = rendered(resize, frame)[::-1, ::-1]
        assert reference.largest_error(rendered(resize | flips, frame), mirrored) <= 2


def test_a_reader_draws_once_for_each_call_from_pythons_random(clip):
    augment = RandomResizedCrop(16, 12) | RandomFlip() | Format(color="gray", dtype="uint8")
    with VideoReader(clip, transform=augment, threads=2) as video:
        whole = video.frames(slice(None), transform=Format(color="gray", dtype="uint8")).array
        random.seed(0)
        batches = [video.frames([13, 0, 5]) for _ in range(8)]
        random.seed(0)
        assert np.array_equal(video.frames([13, 0, 5]).array, batches[0].array)
        assert video[0:0].shape == (0, 12, 16, 1)
    geometries = [batch.infos[0].geometry for batch in batches]
    assert len(set(geometries)) == 8
    assert {geometry.scale_x < 0 for geometry in geometries} == {True, False}
    for batch, geometry in zip(batches, geometries, strict=True):
        box = geometry.to_source([0, 0, 16, 12]).round().astype(int).tolist()
        for info, picture in zip(batch.infos, batch.array[..., 0], strict=True):
            crop = Image.fromarray(whole[info.index, ..., 0]).crop(box)
            expected = np.asarray(crop.resize((16, 12), Image.BILINEAR))
            expected = expected[:, ::-1] if geometry.scale_x < 0 else expected
            assert info.geometry == geometry
            assert reference.largest_error(picture, expected) <= 2


async def test_a_flip_needs_no_resize(clip):
    async with AsyncVideoReader(clip) as video:
        plain = await video[0:3]
        for stages, expected in [
            (RandomFlip(1), plain[:, :, ::-1]),
            (RandomFlip(1, direction="vertical"), plain[:, ::-1]),
            (RandomFlip(1) | RandomFlip(1), plain),
            (RandomFlip(0), plain),
        ]:
            assert np.array_equal((await video.frames(range(3), transform=stages)).array, expected)


@pytest.mark.parametrize("stage", [RandomResizedCrop(8, 8), RandomFlip()], ids=repr)
async def test_a_pipeline_refuses_them_whatever_its_policy(clip, stage):
    pipeline = Decode(clip) | (stage | Format()).configure(on_error="skip")
    with pytest.raises(UsageError, match=f"^{stage.name} is drawn once for a clip.*ClipDataset"):
        await pipeline.run()


def test_setting_up_a_crop_takes_few_calls_whatever_the_size():
    def calls(side):
        frame, count = flat_frame(2 * side, side, 90), collections.Counter()
        stages = RandomResizedCrop(side // 2, side // 2) | RandomFlip(1) | Format()
        make_taps.cache_clear()
        sys.setprofile(lambda _, event, __: count.update([event]))
        try:
            rendered(stages, frame)
        finally:
            sys.setprofile(None)
        assert make_taps.cache_info().misses in (2, 4)
        return count["call"]

    calls(20)
    assert calls(640) < 1.2 * calls(64) < 900


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomResizedCrop(0, 8), "width must be"),
        (lambda: RandomResizedCrop(8, 8, scale=0.5), "scale must be a pair"),
        (lambda: RandomResizedCrop(8, 8, scale=(0.9, 0.5)), "scale must be a pair"),
        (lambda: RandomResizedCrop(8, 8, scale=(8, 100)), "scale must be a pair"),
        (lambda: RandomResizedCrop(8, 8, scale=(0, 0)), "scale must be a pair"),
        (lambda: RandomResizedCrop(8, 8, ratio=(0, 1)), "ratio must be a pair"),
        (lambda: RandomResizedCrop(8, 8, ratio=(1, math.nan)), "ratio must be a pair"),
        (lambda: RandomResizedCrop(8, 8, interpolation="lanczos"), "interpolation must be"),
        (lambda: RandomFlip(50), "p must be a probability"),
        (lambda: RandomFlip(direction="both"), "direction must be"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ArgumentError, match=f"^Random(ResizedCrop|Flip): {message}"):
        make()
