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
        (config("CLIP", size=224, crop_size=224, use_square_size=True), (224, 224), (224, 224), 3),
        (config("Bit", size=100, crop_size=100, use_square_size=True), (179, 100), (100, 100), 3),
        (config("CLIP", size=100, crop_size=80, default_to_square=True), (100, 100), (80, 80), 3),
        (
            config("DeiT", size=100, crop_size=100, default_to_square=False),
            (179, 100),
            (100, 100),
            3,
        ),
        (config("DeiT", size=128, crop_size=112, do_center_crop=None), (128, 128), (128, 128), 3),
        (config("Segformer", size=96, crop_size=48, do_center_crop=True), (96, 96), (96, 96), 2),
        (config("ViT", size=96, do_pad=True, pad_size=96), (96, 96), (96, 96), 2),
        (config("ViT", size=96, pad_size=128, resample=None), (96, 96), (96, 96), 2),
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
        ({"do_normalize": None, "do_rescale": None}, 102),
        ({"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 2}, -0.1),
    ],
)
def test_rescaling(fields, value):
    frame = Frame(
        np.full((8, 8), 102, np.uint8), np.full((4, 8), 128, np.uint8), color_range="full"
    )
    assert np.allclose(tensor(preprocessing(config("ViT", size=4, **fields)), frame), value)


def test_detr_needs_a_size():
    fields = config("Detr", size={"shortest_edge": 800, "longest_edge": 1333}, do_pad=True)
    with pytest.raises(ModelError, match=r"give size=.* A 16:9 picture gets size=\(1333, 750\)"):
        preprocessing(fields)
    assert tensor(preprocessing(fields, size=(64, 48)), gray_frame()).shape == (3, 48, 64)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (config("Siglip", size=95), r"size=\(168, 95\)"),
        (config("CLIP", size=90, do_center_crop=None, max_size=99), r"size=\(160, 90\)"),
        (config("Detr", size=90, max_size=128, pad_size=256, do_pad=None), r"size=\(128, 72\)"),
        (config("CLIP", size=90, crop_size=60, use_square_size=True), "its use_square_size gives"),
        (config("ConvNext", size=64, crop_size=8, do_center_crop=True), "its do_center_crop gives"),
    ],
)
def test_a_result_that_may_differ_from_the_processors_is_refused(fields, message):
    with pytest.raises(ModelError, match=message):
        preprocessing(fields)


def test_a_whole_processors_config_comes_before_the_image_processors_own(tmp_path):
    whole, path = {"processor_class": "SiglipProcessor"}, tmp_path / "processor_config.json"
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config("ViT", size=4, **whole)))
    path.write_text(json.dumps(whole))
    assert tensor(preprocessing(tmp_path), gray_frame()).shape == (3, 4, 4)
    with pytest.raises(ModelError, match="it has no image_processor"):
        preprocessing(path)
    whole["image_processor"] = config("Siglip", size={"height": 6, "width": 8})
    path.write_text(json.dumps(whole))
    for given in (tmp_path, path, whole):
        assert tensor(preprocessing(given), gray_frame()).shape == (3, 6, 8)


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
        (config("ViT", size=8, do_resize=None), "do_resize is false or null"),
        (config("ViT", size=8, do_pad=True, pad_size=16), "padding to a pad_size of 16"),
        (config("Detr", size=8, pad_size=[16, 16]), "padding to a pad_size"),
        (config("RTDetr", size={"max_height": 8, "max_width": 8}), "a size of .*max_height"),
        ({"image_processor": "ViT"}, "its image_processor is not a JSON object"),
        (config("ConvNext", size=8, crop_pct="n/a"), "crop_pct must be a number above 0"),
        (config("ViT"), "it lacks 'size'"),
        (config("ViT", size=8, image_std=[0, 1, 1]), "std must be above 0"),
        (config("ViT", size="big"), "a size of 'big'"),
        (config("DeiT", size=8, crop_size=16), "a crop of"),
        (config("CLIP", size=16, crop_size=[8, 16]), "a crop of"),
        ("absent.json", "no such file"),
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
