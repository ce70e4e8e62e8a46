"""`Resize` with a size that follows the picture."""

import random

import numpy as np
import pytest

from stages import Decode, Format, Resize, VideoReader
from streamkit import ArgumentError, Device, InputError, Map, Merge, Source
from tests.support import reference
from tests.support.clips import write_moving
from tests.support.media import ffmpeg, noise_frame

SIZES = [(48, 32), (96, 64), (32, 48), (48, 32)]


@pytest.fixture(scope="module")
def changing(tmp_path_factory):
    """A video with three frames of each of SIZES."""
    path = tmp_path_factory.mktemp("changing") / "raw.h264"
    path.write_bytes(b"".join([write_moving(path, 3, size).read_bytes() for size in SIZES]))
    return path


def size_for(picture, aspect=1.0, **rule):
    spec = Resize(**rule)._spec.for_picture(*picture, aspect)
    return spec.width, spec.height


def some_pictures(count=300):
    chance = random.Random(0)
    return [(chance.randint(30, 4000), chance.randint(30, 2200)) for _ in range(count)]


@pytest.mark.parametrize(
    ("picture", "rule", "expected"),
    [
        ((1920, 1080), {"shortest_edge": 256}, (455, 256)),
        ((1080, 1920), {"shortest_edge": 224}, (224, 398)),
        ((10, 15), {"shortest_edge": 33}, (33, 49)),
        ((1920, 1080), {"shortest_edge": 256, "multiple": 32}, (448, 256)),
        ((4000, 100), {"shortest_edge": 200, "max_pixels": 100_000}, (2000, 50)),
        ((1920, 1080), {"max_pixels": 768 * 28 * 28, "multiple": 28}, (1008, 560)),
        ((640, 360), {"max_pixels": 768 * 28 * 28, "multiple": 28}, (644, 364)),
        ((640, 360), {"max_pixels": 10**6}, (640, 360)),
        ((64, 36), {"min_pixels": 128 * 28 * 28, "multiple": 28}, (448, 252)),
        ((5, 70), {"multiple": 16}, (16, 64)),
        ((4000, 10), {"max_pixels": 1024, "multiple": 16}, (64, 16)),
        ((10, 4000), {"max_pixels": 1024, "multiple": 16}, (16, 64)),
        ((720, 576), {"shortest_edge": 288, "aspect": 64 / 45}, (512, 288)),
    ],
)
def test_known_sizes(picture, rule, expected):
    assert size_for(picture, **rule) == expected


def test_a_budget_is_never_exceeded_and_is_well_used():
    chance = random.Random(1)
    for width, height in some_pictures():
        step = chance.choice([1, 2, 14, 28, 32])
        most = chance.randint(step**2, 500_000)
        least = chance.choice([None, most, most // 4 + 1])
        across, down = size_for((width, height), max_pixels=most, min_pixels=least, multiple=step)
        assert (across % step, down % step) == (0, 0)
        assert 0 < across * down <= most
        assert (across + step) * (down + step) > min(width * height, most)
        assert (across + step) * (down + step) > (least or 0)
        if min(across, down) > step:
            assert (
                (across - step) / (down + step) < width / height < (across + step) / (down - step)
            )


@pytest.mark.slow
def test_the_sizes_are_those_of_torchvision_and_qwen():
    functional = pytest.importorskip("torchvision.transforms.functional")
    qwen = pytest.importorskip("transformers.models.qwen2_vl.image_processing_qwen2_vl")
    budget = {"min_pixels": 128 * 28 * 28, "max_pixels": 768 * 28 * 28}
    for width, height in some_pictures(2000):
        expected = functional._compute_resized_output_size((height, width), [224])
        assert size_for((width, height), shortest_edge=224) == tuple(expected[::-1])
        expected = qwen.smart_resize(height, width, 28, **budget)
        assert size_for((width, height), multiple=28, **budget) == expected[::-1]


async def collect(pipeline, **keywords):
    async with pipeline.open(**keywords) as run:
        return [item async for item in run]


@pytest.mark.parametrize("profile", ["host", "mlu"])
async def test_the_stage_ends_a_batch_where_the_size_changes(profile):
    sizes = [(48, 32), (96, 64), (48, 32), (48, 32), (32, 48), (31, 31), (48, 32)]
    frames = [noise_frame(*size, seed=n) for n, size in enumerate(sizes)]
    resize = Resize(shortest_edge=16, batch_size=3)
    batches = await collect(Source(frames) | resize, device=Device(profile))
    shapes = [(3, 16, 24), (1, 16, 24), (1, 24, 16), (1, 16, 16), (1, 16, 24)]
    assert [batch.y.shape for batch in batches] == shapes
    rows = [row for batch in batches for row in zip(batch.y, batch.infos, strict=True)]
    for frame, (y, info) in zip(frames, rows, strict=True):
        expected, _ = reference.resize(frame.y, frame.uv, *y.shape[::-1])
        assert reference.largest_error(y, expected) <= 1
        corner = info.geometry.to_source(y.shape[::-1])
        assert corner.tolist() == pytest.approx([frame.width, frame.height])


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("batch_size", [1, 4])
async def test_a_pipeline_and_the_reader_give_what_a_fixed_size_gives(
    changing, batch_size, is_fused
):
    rule = {"max_pixels": 600, "multiple": 4}
    stages = Resize(**rule, batch_size=batch_size) | Format()
    frames = Decode(changing) if is_fused else Decode(changing) | Map(lambda frame: frame)
    async with (frames | stages).open() as run:
        batches = [batch async for batch in run]
    assert run.stats()["Resize"].fused == (12 if is_fused else 0)
    rows = [row for batch in batches for row in batch.array]
    assert [row.shape[:2] for row in rows] == [(20, 28)] * 6 + [(28, 20)] * 3 + [(20, 28)] * 3
    assert max(map(len, batches)) == batch_size
    with VideoReader(changing, transform=stages, threads=1) as video:
        for index, row in enumerate(rows):
            fixed = video.frames([index], transform=Resize(*row.shape[1::-1]) | Format())
            assert np.array_equal(row, fixed.array[0])
            assert np.array_equal(row, video[index])


def test_the_reader_stacks_frames_only_if_they_get_one_size(changing):
    with VideoReader(changing, transform=Resize(shortest_edge=16)) as video:
        assert video.frames([0, 4, 11]).shape == (3, 16, 24, 3)
        assert video[0:0].shape == (0, 16, 24, 3)
        with pytest.raises(InputError, match=r"32x48 and 48x32 cannot share.*Resize\(width, h"):
            video.frames([0, 7])


@pytest.mark.parametrize(
    ("flags", "shape"),
    [(["-aspect", "3:1"], (16, 48, 3)), (["-metadata:s:v", "rotate=90"], (24, 16, 3))],
)
async def test_the_size_follows_the_picture_as_it_is_shown(tmp_path, flags, shape):
    plain = write_moving(tmp_path / "h264.mp4", frames=2, size=(48, 32))
    ffmpeg("-i", plain, "-c", "copy", *flags, path := tmp_path / "shown.mp4")
    with VideoReader(path, transform=Resize(shortest_edge=16)) as video:
        assert video[0].shape == video[0:0].shape[1:] == shape
    batches = await collect(Decode(path) | Resize(shortest_edge=16) | Format())
    assert [batch.shape for batch in batches] == [(1, *shape)] * 2


async def test_sources_of_different_shapes_share_the_stage(tmp_path):
    sizes = {"h264.mp4": (48, 32), "h264.mkv": (32, 48)}
    sources = [Decode(write_moving(tmp_path / n, 9, size), name=n) for n, size in sizes.items()]
    batches = await collect(Merge(*sources) | Resize(shortest_edge=16, batch_size=4) | Format())
    got = [(info.source, info.index, batch.shape[1:3]) for batch in batches for info in batch.infos]
    shapes = {"h264.mkv": (24, 16), "h264.mp4": (16, 24)}
    assert sorted(got) == [(name, n, shape) for name, shape in shapes.items() for n in range(9)]


async def test_a_picture_that_would_become_too_long_fails_alone():
    frames = [noise_frame(8, 8), noise_frame(4000, 2), noise_frame(8, 8)]
    resize = Resize(shortest_edge=32, batch_size=3)
    with pytest.raises(InputError, match="Resize: a picture of 4000x2 would become 64000x32"):
        await collect(Source(frames) | resize)
    batches = await collect(Source(frames) | resize.configure(on_error="skip"))
    assert sum(map(len, batches)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a width and a height"),
        ({"width": 224}, "needs a width and a height"),
        ({"width": 8, "height": 8, "multiple": 4}, "give either a width and a height, or"),
        ({"height": 8, "shortest_edge": 8}, "give either a width and a height, or"),
        ({"shortest_edge": 0}, "shortest_edge must be"),
        ({"shortest_edge": 22.4}, "shortest_edge must be"),
        ({"multiple": 0}, "multiple must be"),
        ({"max_pixels": 700, "multiple": 28}, "max_pixels is 700, but the smallest picture"),
        ({"min_pixels": 9, "max_pixels": 8}, "min_pixels is 9, which is above"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=f"^Resize: {message}"):
        Resize(**arguments)
