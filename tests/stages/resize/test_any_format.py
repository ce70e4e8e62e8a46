"""`Resize` on frames that are not 8-bit 4:2:0."""

import copy
import pickle
import random

import anyio
import numpy as np
import pytest
from PIL import Image

from stages import Decode, Format, Frame, RandomFlip, Resize, VideoReader, kernels
from streamkit import Device, Fork, Map, Source
from tests.support.planes import (
    HLG,
    depth_of,
    noise_planes,
    per_pixel,
    picture_of,
    rgb_of,
    write_noise,
    write_pictures,
)
from tests.support.reference import largest_error

NAMES = ["yuv422p", "yuv444p", "yuv420p10le", "yuv444p12le", "gbrp", "gbrp16le", "gray16le"]


def tensors_of(pipeline, device=None):
    return np.concatenate([batch.array for batch in anyio.run(pipeline.collect, device)])


def by_pillow(plane, size):
    image = Image.fromarray(plane.astype(np.float32))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


@pytest.mark.parametrize("name", NAMES)
def test_full_chroma_resizes_the_sources_own_planes_at_their_depth(tmp_path, name):
    path, (planes,) = write_noise(tmp_path / "a.nut", name, (38, 24))
    expected = rgb_of(name, [by_pillow(plane, (25, 17)) for plane in planes])
    (actual,) = tensors_of(Decode(path) | Resize(25, 17, full_chroma=True) | Format())
    # Each plane is rounded to its own depth, and YUV's matrix magnifies that.
    assert largest_error(actual, expected) < (2.1 if "yuv" in name else 0.6) / 2 ** min(
        depth_of(name), 13
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_default_is_nv12_and_keeps_the_depth_for_format(tmp_path, name):
    path, (planes,) = write_noise(tmp_path / "a.nut", name, (38, 24))
    (whole,) = anyio.run(Decode(path).collect)
    (batch,) = anyio.run((Decode(path) | Resize(38, 24)).collect)
    assert (batch.subsampling, batch.y.dtype, batch.uv.shape) == ("4:2:0", np.uint8, (1, 12, 38))
    assert largest_error(batch.y[0], whole.y) <= 1
    assert batch.nbytes == 38 * 36 * planes[0].itemsize
    gray = Format(color="gray")
    expected = tensors_of(Source([whole]) | gray)
    assert largest_error(tensors_of(Source([batch]) | gray), expected) < 0.6 / 2 ** depth_of(name)


@pytest.mark.parametrize("size", [(16, 9), (75, 47)])
@pytest.mark.parametrize("name", ["gbrp", "gbrp16le", "gray", "gray16le", "yuv444p10le"])
def test_nearest_copies_values_as_pillow_does(tmp_path, name, size):
    path, (planes,) = write_noise(tmp_path / "a.nut", name)
    places = Image.fromarray(np.arange(23 * 37, dtype=np.int32).reshape(23, 37))
    chosen = np.asarray(places.resize(size, Image.Resampling.NEAREST))
    expected = rgb_of(name, [plane.ravel()[chosen] for plane in planes])
    resize = Resize(*size, interpolation="nearest")
    (actual,) = tensors_of(Decode(path) | resize | Format(dtype="uint16"))
    assert largest_error(actual, 65535 * expected) < (0.53 if "yuv" in name else 1e-6)
    (batch,) = anyio.run((Decode(path) | resize).collect)
    assert batch.uv.shape == (1, (size[1] + 1) // 2, size[0] + size[0] % 2)


@pytest.fixture(scope="module")
def phone_clip(tmp_path_factory):
    """160 frames of 10-bit 4:2:0 HEVC, tagged as HLG."""
    path = tmp_path_factory.mktemp("clips") / "hlg.mp4"
    pictures = [
        picture_of("yuv420p10le", noise_planes("yuv420p10le", 64, 32, n)) for n in range(160)
    ]
    settings = "log-level=none:pools=none:frame-threads=1:keyint=40"
    options = {"preset": "ultrafast", "x265-params": settings}
    return write_pictures(path, pictures, "libx265", options, **HLG)


@pytest.mark.parametrize("tone_map", [False, True])
async def test_10_bit_420_is_fused_and_never_converted_at_full_size(
    phone_clip, tone_map, monkeypatch
):
    source = Decode(phone_clip, tone_map=tone_map)
    prepare = Resize(20, 16, fit="letterbox", batch_size=4) | Format()
    apart = await (source | prepare).collect(Device("mlu"))
    for name in [
        "stages.media.codec._pictures.PlaneReader._convert",
        "stages.items._picture._mix",
        "stages.resize._operator.ResizeOperator.run",
        "stages.transform._renderer.format_picture",
    ]:
        monkeypatch.setattr(name, None)
    made, make = [], Frame._from_planes
    monkeypatch.setattr(Frame, "_from_planes", lambda *parts: made.append(1) or make(*parts))
    async with (source | prepare).open(Device(threads=1)) as run:
        fused = [batch async for batch in run]
    assert [batch.tobytes() for batch in fused] == [batch.tobytes() for batch in apart]
    assert run.stats()["Resize"].fused == 160
    if not tone_map and kernels.implementations()["resize"] != "numpy":
        assert len(made) <= 4  # The prepared kernel call reads the others where they were decoded.


def test_a_flip_alone_changes_no_value(tmp_path):
    path, (planes,) = write_noise(tmp_path / "a.nut", "gbrp")
    with VideoReader(path, transform=RandomFlip(1)) as video:
        expected = 255 * rgb_of("gbrp", per_pixel("gbrp", planes))[:, ::-1]
        assert largest_error(video[0], expected) < 1e-6


@pytest.mark.parametrize("size", [(20, 20), (38, 8)])
@pytest.mark.parametrize("name", ["gbrp", "gbrp16le", "yuv420p10le", "yuv422p"])
def test_a_letterbox_at_odd_places_is_black_and_its_picture_is_flat(tmp_path, name, size):
    path, _ = write_noise(tmp_path / "a.mkv", name, (40, 20), **HLG)
    resize = Resize(*size, fit="letterbox") | Format(dtype="uint8")
    for tone_map in (False, True):
        (frame,) = anyio.run(Decode(path, tone_map=tone_map).collect)
        flat = frame.map_arrays(lambda plane: np.full_like(plane, plane[0, 0]))
        (picture,) = tensors_of(Source([flat]) | resize)
        inside = np.s_[5:15] if size == (20, 20) else np.s_[:, 11:27]
        assert largest_error(picture[inside], np.resize(flat, picture[inside].shape)) <= 2
        assert len(np.unique(picture[inside].reshape(-1, 3), axis=0)) == 1
        picture[inside] = 0
        assert not picture.any()


def same(item):
    return item


@pytest.mark.parametrize("seed", range(16))
def test_values_do_not_depend_on_fusion_device_batches_or_kernels(tmp_path, seed):
    chance, name = random.Random(seed), [*NAMES, "gray"][seed % 8]
    path, _ = write_noise(tmp_path / "a.mkv", name, (chance.randint(30, 50), 33), 5, **HLG)
    how = {
        "width": chance.randint(8, 60),
        "height": chance.randint(8, 40),
        "fit": chance.choice(["stretch", "letterbox", "letterbox", "crop"]),
        "interpolation": chance.choice(["bilinear", "bicubic", "nearest"]),
        "full_chroma": chance.random() < 0.3,
    }
    tone_map = {"tone_map": seed >= 8}
    source = Decode(path, **tone_map)
    to_tensor = Format(layout=chance.choice(["nchw", "nhwc"]), mean=0.4, std=0.3)
    with VideoReader(path, transform=Resize(**how) | to_tensor, **tone_map) as video:
        expected = video[:]
    for before, batch_size, device in [
        (source, 1, Device(threads=1)),
        (source, 2, Device(threads=2)),
        (source | Map(same), 3, None),
        (source, 2, Device(chance.choice(["mlu", "npu"]))),
    ]:
        pipeline = before | Resize(**how, batch_size=batch_size) | to_tensor
        assert np.array_equal(tensors_of(pipeline, device), expected)
    with kernels.force("numpy"):
        assert np.array_equal(tensors_of(source | Resize(**how) | to_tensor), expected)


@pytest.mark.parametrize("profile", ["host", "mlu"])
async def test_a_batch_may_mix_formats(tmp_path, profile):
    frames = []
    for name in ["yuv420p", *NAMES]:
        frames += await Decode(write_noise(tmp_path / f"{name}.nut", name)[0]).collect()

    async def tensors(stages):
        batches = await (Source(frames) | stages).collect(Device(profile))
        return np.concatenate([batch.array for batch in batches])

    for size in ((14, 14), (50, 50)):
        together, apart = (Resize(*size, fit="letterbox", batch_size=n) for n in (8, 1))
        assert np.array_equal(await tensors(together | Format()), await tensors(apart | Format()))
    assert np.array_equal(await tensors(Format(batch_size=8)), await tensors(Format()))


async def test_a_deep_batch_keeps_its_depth_through_a_fork(tmp_path):
    path, _ = write_noise(tmp_path / "a.nut", "yuv420p10le", frames=3)
    resized = Decode(path) | Resize(12, 8, batch_size=3)
    (expected,) = await (resized | Format()).collect()
    ((batch, tensors),) = await (resized | Fork(Map(same), Format())).collect()
    assert np.array_equal(tensors.array, expected.array)
    assert not batch.y.flags.writeable
    assert [frame.pixel_format for frame in batch] == ["yuv420p10le"] * 3


@pytest.mark.parametrize("profile", ["host", "mlu"])
def test_a_deep_batch_can_be_cut_copied_pickled_and_written_to(tmp_path, profile):
    path, _ = write_noise(tmp_path / "a.nut", "yuv420p10le", frames=3)
    (batch,) = anyio.run((Decode(path) | Resize(12, 8, batch_size=3)).collect, Device(profile))
    as_made = pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)
    expected = tensors_of(Source([batch]) | Format())
    assert [frame.pixel_format for frame in batch] == ["yuv420p10le"] * 3
    assert (len(batch[:0]), batch[:0].y.shape) == (0, (0, 8, 12))
    for twin in (copy.deepcopy(batch[1:]), *(each[1:] for each in as_made)):
        assert np.array_equal(tensors_of(Source([twin]) | Format()), expected[1:])
    batch.y[1, :4] = 16
    narrowed = tensors_of(Source([Frame(batch.y[1], batch.uv[1])]) | Format())
    expected[1] = narrowed[0]
    assert np.array_equal(tensors_of(Source([batch]) | Format()), expected)
