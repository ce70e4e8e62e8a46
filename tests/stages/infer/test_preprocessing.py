"""Against the processors' steps, done with Pillow. tests/test_real_models.py has the real ones."""

import json

import anyio
import numpy as np
import pytest
from PIL import Image

from stages import Frame, ModelError, Resize, preprocessing
from streamkit import ArgumentError, Source
from tests.support.clips import moving_picture
from tests.support.reference import psnr

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]


def config(kind, **fields):
    return {
        "image_processor_type": f"{kind}ImageProcessor",
        "image_mean": MEAN,
        "image_std": STD,
    } | fields


def gray_frame(width=430, height=240):
    y = moving_picture(0, width, height).to_ndarray()[:height]
    return Frame(y, np.full((height // 2, width), 128, np.uint8), color_range="full")


def tensor(stage, frame):
    return anyio.run((Source([frame]) | stage).collect)[0].array[0]


@pytest.mark.parametrize(
    ("fields", "scaled", "crop", "resample"),
    [
        (config("ConvNext", size=112, crop_pct=0.875), (229, 128), (112, 112), 3),
        (config("ConvNext", size={"shortest_edge": 384}), (384, 384), (384, 384), 3),
        (config("ViT", size={"height": 60, "width": 100}), (100, 60), (100, 60), 2),
        ({"size": 64, "image_mean": MEAN, "image_std": STD}, (64, 64), (64, 64), 2),
        (config("DeiT", size=128, crop_size=112), (128, 128), (112, 112), 3),
        (config("CLIP", size=100, crop_size=100), (179, 100), (100, 100), 3),
        (
            config("Bit", size={"shortest_edge": 90}, crop_size=[71, 71], resample=2),
            (161, 90),
            (71, 71),
            2,
        ),
    ],
)
def test_it_matches_the_processors_steps(fields, scaled, crop, resample):
    frame = gray_frame()
    ours = tensor(preprocessing(fields), frame)
    levels = 255 * (ours * np.reshape(STD, (3, 1, 1)) + np.reshape(MEAN, (3, 1, 1)))
    left, top = ((a - b) // 2 for a, b in zip(scaled, crop, strict=True))

    def theirs(shift, resample):
        image = Image.fromarray(frame.y).resize(scaled, resample)
        return np.stack(
            [image.crop((left + shift, top, left + shift + crop[0], top + crop[1]))] * 3
        )

    assert psnr(levels, theirs(0, resample)) > 50
    assert max(psnr(levels, theirs(1, resample)), psnr(levels, theirs(0, 5 - resample))) < 45


@pytest.mark.parametrize(
    ("fields", "value"),
    [
        ({"do_normalize": False}, 102 / 255),
        ({"do_normalize": False, "do_rescale": False}, 102),
        ({"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 2}, -0.1),
    ],
)
def test_rescaling(fields, value):
    frame = Frame(
        np.full((8, 8), 102, np.uint8), np.full((4, 8), 128, np.uint8), color_range="full"
    )
    assert np.allclose(tensor(preprocessing(config("ViT", size=4, **fields)), frame), value)


def test_detr_can_only_be_approached_and_that_is_said():
    fields = config("Detr", size={"shortest_edge": 800, "longest_edge": 1333}, do_pad=True)
    with pytest.warns(UserWarning, match="letterboxed to 1333x750, which matches only for 16:9"):
        assert tensor(preprocessing(fields), gray_frame()).shape == (3, 750, 1333)
    assert tensor(preprocessing(fields, size=(64, 48)), gray_frame()).shape == (3, 48, 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_a_file_or_a_folder(tmp_path, encoding):
    text = json.dumps(config("ViT", size=8), indent=1).replace("\n", "\r\n")
    (tmp_path / "preprocessor_config.json").write_bytes(text.encode(encoding))
    for place in (tmp_path, str(tmp_path / "preprocessor_config.json")):
        assert tensor(preprocessing(place, dtype="float16"), gray_frame()).dtype == np.float16


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (config("Donut", size=8), "its processor is DonutImageProcessor"),
        (config("ViT", size=8, resample=1), "resample is 1"),
        (config("ViT", size=8, do_flip_channel_order=True), "do_flip_channel_order is not"),
        (config("ViT", size=8, do_resize=False), "do_resize is false"),
        (config("ViT"), "it lacks 'size'"),
        (config("ViT", size=8, image_std=[0, 1, 1]), "std must be above 0"),
        (config("ViT", size="big"), ""),
        (config("DeiT", size=8, crop_size=16), "a crop of"),
        (config("CLIP", size=16, crop_size=[8, 16]), "a crop of"),
        ("absent.json", "No such file"),
        (__file__, "Expecting|Extra"),
    ],
)
def test_what_cannot_be_done_is_refused(fields, message):
    with pytest.raises(ModelError, match=f"^cannot follow .*({message})"):
        preprocessing(fields)


def test_crop_fraction_is_checked():
    for bad in (
        {"crop_fraction": 0},
        {"crop_fraction": 2},
        {"crop_fraction": 0.5, "fit": "letterbox"},
    ):
        with pytest.raises(ArgumentError, match="crop_fraction"):
            Resize(8, 8, **bad)
