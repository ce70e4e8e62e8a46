import anyio
import numpy as np
import pytest
from PIL import Image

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
from streamkit import ArgumentError
from tests.support.planes import (
    depth_of,
    noise_planes,
    per_pixel,
    picture_of,
    rgb_of,
    write_noise,
    write_pictures,
)
from tests.support.reference import largest_error

BACKGROUND = 10, 200, 90


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_png_is_laid_over_the_background_as_by_pillow(tmp_path, mode):
    image = Image.fromarray(np.stack(noise_planes("gbrap", 37, 23), axis=2))
    image = image.quantize() if mode == "P" else image.convert(mode)
    image.save(tmp_path / "a.png")
    under = Image.new("RGBA", image.size, (*BACKGROUND, 255))
    expected = Image.alpha_composite(under, image.convert("RGBA")).convert("RGB")
    with VideoReader(tmp_path / "a.png", background=BACKGROUND) as video:
        assert np.array_equal(video[0], expected)
    with VideoReader(tmp_path / "a.png") as video:
        white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        assert np.array_equal(video[0], white.convert("RGB"))
    with VideoReader(tmp_path / "a.png", background=None) as video:
        assert np.array_equal(video[0], np.asarray(image.convert("RGBA"))[:, :, :3])


@pytest.mark.parametrize("name", ["yuva420p", "yuva444p10le", "yuva422p16le", "gbrap12le"])
def test_planar_alpha_matches_float64(tmp_path, name):
    path, (planes,) = write_noise(tmp_path / "a.nut", name)
    alpha = planes[3][:, :, None] / (2 ** depth_of(name) - 1)
    under = np.array(BACKGROUND) / 255
    expected = rgb_of(name, per_pixel(name, planes)) * alpha + under * (1 - alpha)
    with VideoReader(path, background=BACKGROUND, transform=Format()) as video:
        assert largest_error(video[0], expected) < 1.02 / (255 if name == "yuva420p" else 65535)


async def test_what_is_hidden_does_not_reach_a_resized_tensor(tmp_path):
    results = []
    for secret in (0, 255):
        planes = noise_planes("yuva444p", 37, 23)
        for plane in planes[:3]:
            plane[5:15, 7:20] = secret
        planes[3][5:15, 7:20] = 0
        path = write_pictures(tmp_path / f"{secret}.nut", [picture_of("yuva444p", planes)] * 3)
        for background in (None, (0, 0, 0)):
            prepare = Resize(16, 12, batch_size=3) | Format()
            (batch,) = await (Decode(path, background=background) | prepare).collect()
            results.append(batch.array)
    assert not np.array_equal(results[0], results[2])
    assert np.array_equal(results[1], results[3])


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_the_alpha_that_webm_stores_beside_its_frames(tmp_path, codec):
    pictures = []
    for n in range(6):
        planes = [np.full_like(plane, 128) for plane in noise_planes("yuva420p", 96, 16)]
        planes[3][:], planes[3][:, 16 * n : 16 * n + 16] = 0, 255
        pictures.append(picture_of("yuva420p", planes))
    options = {"g": "3", "auto-alt-ref": "0", "crf": "4", "b": "1M", "cpu-used": "8"}
    path = write_pictures(tmp_path / "a.webm", pictures, codec, options)
    with VideoReader(path, background=BACKGROUND) as video:
        results = [[video[n] for n in range(5, -1, -1)][::-1]]
    for source in (
        Decode(path, background=BACKGROUND),
        Demux(path) | DecodePackets(background=BACKGROUND),
    ):
        results.append([frame.to_rgb() for frame in anyio.run(source.collect)])
    expected = np.where(np.eye(6)[:, :, None], 130, BACKGROUND)
    for frames in results:
        assert largest_error(np.stack(frames)[:, 8, 8::16], expected) <= 2


@pytest.fixture
def invisible(tmp_path):
    Image.new("RGBA", (32, 32), (255, 0, 0, 0)).save(tmp_path / "a.png")
    return tmp_path / "a.png"


async def test_the_async_reader_and_a_models_input_take_a_background(invisible):
    async with AsyncVideoReader(invisible.read_bytes(), background=BACKGROUND) as video:
        assert (await video[0] == BACKGROUND).all()
    config = {"video_processor_type": "VideoMAEVideoProcessor"}
    inputs = video_inputs(config, invisible, background=BACKGROUND, do_normalize=False)
    assert np.abs(255 * np.moveaxis(inputs["pixel_values"], 2, -1) - BACKGROUND).max() < 0.01


def test_the_datasets_take_a_background(invisible):
    pytest.importorskip("torch")
    from stages.torch import ClipDataset, VideoDataset

    clip = ClipDataset([invisible], frames=2, layout="thwc", background=BACKGROUND)[0]["video"]
    (row,) = VideoDataset([invisible], Format(dtype="uint8"), background=BACKGROUND)
    assert (np.asarray(clip) == BACKGROUND).all()
    assert (np.asarray(row["array"]) == BACKGROUND).all()


@pytest.mark.parametrize("name", ["yuv420p", "yuva420p", "yuva444p10le", "gbrap12le"])
def test_an_opaque_video_is_untouched(tmp_path, name):
    planes = noise_planes(name, 37, 23)
    for alpha in planes[3:]:
        alpha[:] = 2 ** depth_of(name) - 1
    (frame,) = Decode(
        write_pictures(tmp_path / "a.nut", [picture_of(name, planes)])
    ).collect_blocking()
    assert all(map(np.array_equal, frame.planes, planes))
    assert frame.pixel_format == name.replace("yuva", "yuv").replace("gbra", "gbr")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_one_transparent_pixel_is_seen_and_changes_only_its_own_frame(tmp_path, mode):
    for n, alpha in enumerate([255, 0, 255]):
        image = Image.new("RGBA", (37, 23), (90, 90, 90, 255))
        image.putpixel((36, 22), (0, 0, 0, alpha))
        (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / f"{n}.png")
    pattern, prepare = tmp_path / "%d.png", Resize(37, 23, full_chroma=True) | Format(dtype="uint8")
    batches = (Decode(pattern) | prepare).collect_blocking()
    assert [batch.array[0, 22, 36, 0] for batch in batches] == [0, 255, 0]
    ours, stored = (
        Decode(pattern, **how).collect_blocking()[2] for how in ({}, {"background": None})
    )
    assert ours.pixel_format == stored.pixel_format
    assert all(map(np.array_equal, ours.planes, stored.planes))


@pytest.mark.parametrize("colour", ["red", b"red", 0, (0, 0), (0, 0, 256), (0.5, 0.5, 0.5)])
def test_a_background_is_three_levels(colour):
    with pytest.raises(ArgumentError, match=r"Decode: background must be \(red, green, blue\)"):
        Decode("a.png", background=colour)
