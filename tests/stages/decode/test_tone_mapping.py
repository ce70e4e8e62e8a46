"""The keyword `tone_map`. The curve itself is tested with its kernel."""

import pickle

import anyio
import numpy as np
import pytest

from stages import (
    AsyncVideoReader,
    Decode,
    DecodeError,
    DecodePackets,
    Demux,
    Format,
    Resize,
    VideoReader,
    video_inputs,
)
from stages.transform import _hdr
from streamkit import ArgumentError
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
    assert largest_error(first_rgb(path), np.full((32, 48, 3), 255 * signal)) < 1.5
    for transform in (None, Resize(21, 13), Resize(21, 13, full_chroma=True)):
        rgb = first_rgb(path, tone_map=True, transform=transform)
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
    first, *others = (first_rgb(path, tone_map=True) for path in paths)
    assert largest_error(first, first_rgb(paths[0])) > 10
    assert max(largest_error(other, first) for other in others) <= 1


async def test_every_way_in_gives_the_same_sdr_frames(tmp_path):
    path, _ = write_noise(tmp_path / "a.mkv", "yuv420p10le", **HLG)
    (frame,) = await Decode(path, tone_map=True).collect()
    info = frame.info
    assert (info.hdr, info.color_transfer, info.color_primaries) == (False, "bt709", "bt709")
    assert (frame.color_matrix, frame.color_range) == ("bt709", "limited")
    rgb = frame.to_rgb()
    assert not np.array_equal(rgb, (await Decode(path).collect())[0].to_rgb())
    (from_packets,) = await (Demux(path) | DecodePackets(tone_map=True)).collect()
    assert np.array_equal(from_packets, rgb)
    async with AsyncVideoReader(path, tone_map=True) as video:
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
    assert ClipDataset([path], frames=2, tone_map=True)[0]["video"].min() > 225
    videos = [path, Decode(path, count=1)]
    rows = list(VideoDataset(videos, Format(dtype="uint8"), tone_map=True))
    assert [bool(row["array"].min() > 225) for row in rows] == [True] * 3


@pytest.mark.parametrize("processor", ["Qwen2VL", "VideoMAE"])
def test_a_video_models_input_is_tone_mapped(tmp_path, processor):
    path = write_flat(tmp_path / "a.mkv", "yuv420p10le", (180.25, 128, 128), **HLG)
    config = {"video_processor_type": f"{processor}VideoProcessor"}
    for tone_map, level in (False, 191), (True, 230):
        pixels, *_ = video_inputs(config, path, tone_map=tone_map, do_normalize=False).values()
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
    anyio.run((Decode(path, tone_map=True) | prepare).run)
    first_rgb(path, tone_map=True, transform=prepare)
    assert shapes == [(8, 12)] * 4


def test_sdr_is_untouched(tmp_path):
    tags = HLG | {"color_trc": 14}
    path, (planes,) = write_noise(tmp_path / "a.mkv", "yuv420p10le", **tags)
    (frame,) = anyio.run(Decode(path, tone_map=True).collect)
    assert all(map(np.array_equal, frame.planes, planes))
    assert (frame.color_matrix, frame.info.color_primaries) == ("bt2020", "bt2020")


def test_other_primaries_and_bad_values_are_refused(tmp_path):
    path, _ = write_noise(tmp_path / "a.mkv", "yuv420p10le", **PQ | {"color_primaries": 12})
    with pytest.raises(DecodeError, match=r"a\.mkv.*tone_map takes only HDR with the primaries"):
        first_rgb(path, tone_map=True)
    with pytest.raises(ArgumentError, match="Decode: tone_map must be"):
        Decode(path, tone_map="hable")
