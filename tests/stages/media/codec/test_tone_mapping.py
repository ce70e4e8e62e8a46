"""The keyword `tone_map`. The curve itself is tested with its kernel."""

import pickle

import anyio
import numpy as np
import pytest

from stages import (
    AsyncVideoReader,
    Decode,
    DecodePackets,
    Demux,
    Format,
    Resize,
    VideoReader,
    video_inputs,
)
from stages.transform import _hdr
from streamkit import ArgumentError
from tests.stages.transform.test_tone_map import pq
from tests.support.planes import (
    HLG,
    PQ,
    depth_of,
    noise_planes,
    picture_of,
    write_noise,
    write_pictures,
)
from tests.support.reference import largest_error


def write_flat(path, name, levels, **tags):
    """`levels` are in steps of an 8-bit sample."""
    planes = noise_planes(name, 48, 32)
    for plane, level in zip(planes, levels, strict=True):
        plane[:] = round(level * 2 ** (depth_of(name) - 8))
    return write_pictures(path, [picture_of(name, planes)] * 2, **tags)


def first_rgb(path, **keywords):
    with VideoReader(path, **keywords) as video:
        return video[0]


# BT.2408 puts the reference white at 75% of HLG's signal, and at 58% of PQ's.
@pytest.mark.parametrize(("tags", "signal"), [(HLG, 0.75), (PQ, 0.58)])
@pytest.mark.parametrize("name", ["yuv420p10le", "yuv422p12le", "yuv420p", "gbrp16le", "gray16le"])
def test_the_reference_white_comes_out_nearly_white(tmp_path, name, tags, signal):
    levels = {
        "yuv": [16 + 219 * signal, 128, 128],
        "gbr": [256 * signal] * 3,
        "gra": [256 * signal],
    }
    path = write_flat(tmp_path / "a.mkv", name, levels[name[:3]], **tags)
    assert largest_error(first_rgb(path, tone_map=False), np.full((32, 48, 3), 255 * signal)) < 1.5
    for transform in (None, Resize(21, 13), Resize(21, 13, full_chroma=True)):
        rgb = first_rgb(path, transform=transform)
        assert 228 <= rgb.min() == rgb.max() <= 231


def test_a_colour_does_not_depend_on_how_it_is_coded(tmp_path):
    red, green, blue = 0.6, 0.5, 0.3
    paths = [
        write_flat(tmp_path / "rgb.mkv", "gbrp16le", 256 * np.array([green, blue, red]), **HLG)
    ]
    for tag, (kr, kb) in {9: (0.2627, 0.0593), 2: (0.2627, 0.0593), 1: (0.2126, 0.0722)}.items():
        y = kr * red + (1 - kr - kb) * green + kb * blue
        levels = 16 + 219 * y, 128 + 112 * (blue - y) / (1 - kb), 128 + 112 * (red - y) / (1 - kr)
        tags = HLG | {"colorspace": tag}
        paths.append(write_flat(tmp_path / f"{tag}.mkv", "yuv420p12le", levels, **tags))
    first, *others = (first_rgb(path) for path in paths)
    assert largest_error(first, first_rgb(paths[0], tone_map=False)) > 10
    assert max(largest_error(other, first) for other in others) <= 1


async def test_every_way_in_gives_the_same_sdr_frames(tmp_path):
    path, _ = write_noise(tmp_path / "a.mkv", "yuv420p10le", **HLG)
    (frame,) = await Decode(path).collect()
    info = frame.info
    assert (info.hdr, info.color_transfer, info.color_primaries) == (False, "bt709", "bt709")
    assert (frame.color_matrix, frame.color_range) == ("bt709", "limited")
    rgb = frame.to_rgb()
    assert not np.array_equal(rgb, (await Decode(path, tone_map=False).collect())[0].to_rgb())
    (from_packets,) = await (Demux(path) | DecodePackets()).collect()
    assert np.array_equal(from_packets, rgb)
    async with AsyncVideoReader(path) as video:
        assert np.array_equal(await video[0], rgb)
        assert (await video.info()).hdr
    assert np.array_equal(pickle.loads(pickle.dumps(frame)), rgb)
    assert np.array_equal(frame.crop((2, 4, 12, 10)), rgb[4:10, 2:12])
    assert frame.pixel_format == "yuv420p16le"
    assert largest_error(frame.y, frame.planes[0] / 256) <= 0.5


def test_the_datasets_pass_it_on(tmp_path):
    pytest.importorskip("torch")
    from stages.torch import ClipDataset, VideoDataset

    path = write_flat(tmp_path / "a.mkv", "yuv420p10le", (180.25, 128, 128), **HLG)
    assert ClipDataset([path], frames=2)[0]["video"].min() > 225
    videos = [path, Decode(path, count=1)]
    rows = list(VideoDataset(videos, Format(dtype="uint8")))
    assert [bool(row["array"].min() > 225) for row in rows] == [True] * 3
    for videos, tone_map in ([path], False), ([Decode(path, tone_map=False)], True):
        rows = VideoDataset(videos, Format(dtype="uint8"), tone_map=tone_map)
        assert [int(row["array"].max()) for row in rows] == [191, 191]


@pytest.mark.parametrize("processor", ["Qwen2VL", "VideoMAE"])
def test_a_video_models_input_is_tone_mapped(tmp_path, processor):
    path = write_flat(tmp_path / "a.mkv", "yuv420p10le", (180.25, 128, 128), **HLG)
    config = {"video_processor_type": f"{processor}VideoProcessor"}
    for keywords, level in ({"tone_map": False}, 191), ({}, 230):
        pixels, *_ = video_inputs(config, path, **keywords, do_normalize=False).values()
        assert np.abs(255 * pixels - level).max() < 1


def test_it_runs_after_the_resize(tmp_path, monkeypatch):
    shapes, tone_map = [], _hdr.tone_map
    monkeypatch.setattr(
        _hdr,
        "tone_map",
        lambda y, *rest, **how: shapes.append(y.shape) or tone_map(y, *rest, **how),
    )
    path, _ = write_noise(tmp_path / "a.mkv", "yuv420p10le", frames=3, **PQ)
    prepare = Resize(12, 8) | Format()
    anyio.run((Decode(path) | prepare).run)
    first_rgb(path, transform=prepare)
    assert shapes == [(8, 12)] * 4


def test_sdr_is_untouched(tmp_path):
    tags = HLG | {"color_trc": 14}
    path, (planes,) = write_noise(tmp_path / "a.mkv", "yuv420p10le", **tags)
    (frame,) = anyio.run(Decode(path).collect)
    assert all(map(np.array_equal, frame.planes, planes))
    assert (frame.color_matrix, frame.info.color_primaries) == ("bt2020", "bt2020")


# From BT.709 and from P3-D65 to BT.2020, as ITU-R BT.2087 and BT.2408 give them.
@pytest.mark.parametrize(
    ("primaries", "to_bt2020"),
    [
        (1, [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
        (12, [[0.7538, 0.1986, 0.0476], [0.0457, 0.9418, 0.0125], [-0.0012, 0.0176, 0.9836]]),
    ],
)
def test_the_same_light_in_other_primaries_looks_the_same(tmp_path, primaries, to_bt2020):
    def shown(nits, primaries):
        red, green, blue = 256 * pq(nits)
        tags = PQ | {"color_primaries": primaries}
        return first_rgb(write_flat(tmp_path / "a.mkv", "gbrp16le", [green, blue, red], **tags))

    nits = np.array([80.0, 30.0, 10.0])
    assert largest_error(shown(nits, primaries), shown(to_bt2020 @ nits, 9)) <= 1
    assert largest_error(shown(nits, primaries), shown(nits, 9)) > 5


def test_a_bad_value_is_refused():
    with pytest.raises(ArgumentError, match="Decode: tone_map must be"):
        Decode("a.mkv", tone_map="hable")
