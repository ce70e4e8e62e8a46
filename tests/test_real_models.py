"""With torch, transformers and models from Hugging Face: `make test-models`."""

import json
import warnings

import anyio
import av
import curate
import numpy as np
import pytest
from export_model import model_folder

from stages import Decode, Format, Infer, ModelError, Resize, preprocessing
from stages.infer._preprocessing import _KINDS
from streamkit import Source
from tests.examples.test_programs import example, records
from tests.support.media import ffmpeg, noise_frame, real_video, tensors, write_clip

pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture(autouse=True)
def only_on_request(request):
    if not request.config.getoption("--real-models"):
        pytest.skip("real models run with `make test-models`")


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", _KINDS)
def test_preprocessing_matches_each_real_processor(kind, sparse):
    import transformers

    made = getattr(transformers, f"{kind}ImageProcessorPil", None)
    processor = (made or getattr(transformers, f"{kind}ImageProcessor"))()
    config, path = processor.to_dict(), real_video("bench/cars-432p.mp4")
    if sparse:  # the rest must follow from its kind
        kept = ("image_processor_type", "size", "crop_size", "image_mean", "image_std")
        config = {key: value for key, value in config.items() if key in kept}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        (batch,) = anyio.run((Decode(path, times=[6.4]) | preprocessing(config)).collect)
    with av.open(str(path)) as container:
        picture = next(frame for frame in container.decode(video=0) if frame.time >= 6.4).to_image()
    theirs = processor(picture, return_tensors="np")["pixel_values"]
    assert batch.array.shape == theirs.shape
    assert np.abs(batch.array - theirs).mean() < 0.008 * np.ptp(theirs)


CHANGES = [
    {"use_square_size": True},
    *({"size": 256, "default_to_square": value} for value in (True, False, None)),
    *({f"do_{step}": None} for step in ("resize", "center_crop", "rescale", "normalize")),
    {"do_center_crop": True, "crop_size": 192},
    *({"pad_size": {"height": 1400, "width": 1400}} | more for more in ({}, {"do_pad": True})),
    {"do_pad": True},
    {"size": 288, "max_size": 384},
]


@pytest.mark.parametrize("kind", _KINDS)
def test_each_key_that_a_real_processor_reads_is_followed_or_refused(kind):
    import transformers

    if not (made := getattr(transformers, f"{kind}ImageProcessorPil", None)):
        pytest.skip("transformers 4 reads fewer keys")
    (frame,) = anyio.run(Decode(real_video("bench/cars-432p.mp4"), times=[6.4]).collect)
    followed = 0
    for change in CHANGES:
        config = made().to_dict() | change
        try:
            theirs = made.from_dict(config)(frame.to_rgb(), return_tensors="np")["pixel_values"]
            with warnings.catch_warnings(record=True, action="always") as warned:
                stages = preprocessing(config)
        except (AttributeError, ValueError, ModelError):  # One of the two refuses it.
            continue
        if not any("follows transformers 4" in str(warning.message) for warning in warned):
            (batch,) = anyio.run((Source([frame]) | stages).collect)
            assert batch.array.shape == theirs.shape, change
            assert np.abs(batch.array - theirs).mean() < 0.008 * np.ptp(theirs), change
            followed += 1
    assert followed >= 7


def test_a_processor_that_transformers_saved_is_loaded(tmp_path):
    import transformers

    images = transformers.CLIPImageProcessor(size=64, crop_size=48)
    transformers.CLIPProcessor(images, transformers.CLIPTokenizer()).save_pretrained(tmp_path)
    (batch,) = anyio.run((Source([noise_frame(96, 64)]) | preprocessing(tmp_path)).collect)
    assert batch.array.shape == (1, 3, 48, 48)


def test_a_model_with_only_a_processor_config_is_exported_and_fused(tmp_path, monkeypatch):
    import transformers

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "image_size": 48}
    config = transformers.ViTConfig(num_hidden_layers=1, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    images = transformers.ViTImageProcessor(size={"height": 48, "width": 48}).to_json_string()
    (tmp_path / "vit" / "processor_config.json").write_text(f'{{"image_processor": {images}}}')
    video = write_clip(tmp_path / "a.mp4", frames=10)
    result = example("fuse_views.py", video, video, "--model", "vit", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(records(tmp_path / "fused.jsonl")) == 2


def test_a_real_models_layers_in_bfloat16():
    import torch
    import transformers

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "image_size": 32}
    config = transformers.ViTConfig(num_hidden_layers=2, output_hidden_states=True, **sizes)
    model = transformers.ViTModel(config).to(torch.bfloat16).eval()
    pixels = torch.rand(3, 3, 32, 32)  # as many frames as there are hidden states
    (results,) = anyio.run(
        (Source([tensors(pixels.numpy(), layout="nchw")]) | Infer(model)).collect
    )
    for n, states in enumerate(model(pixels).hidden_states):
        assert np.allclose(
            results.outputs[f"hidden_states_{n}"], states.detach().float(), atol=0.05
        )


def test_torch_takes_batches_with_no_copy_and_its_modules_are_checked():
    import torch

    batch = tensors(np.ones((2, 3, 4, 4), np.float32), layout="nchw")
    assert torch.from_dlpack(batch).data_ptr() == batch.array.ctypes.data
    (results,) = anyio.run((Source([batch]) | Infer(torch.nn.Identity())).collect)
    assert np.shares_memory(results.outputs["output"], batch.array)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3))
    (results,) = anyio.run((Source([batch]) | Infer(module)).collect)
    assert np.array_equal(results.outputs["output"], module(torch.ones(2, 3, 4, 4)).detach())
    with pytest.raises(ModelError, match=r'Format\(layout="nchw", dtype="float32"\) would fit'):
        anyio.run((Source([noise_frame(8, 8)]) | Resize(8, 8) | Format() | Infer(module)).run)


def test_resnet_classifies_and_fuses(tmp_path):
    import torch
    import transformers

    video = real_video("bench/desk-1080p.mp4")
    assert example("classify_video.py", video, "--fps", 1, cwd=tmp_path).returncode == 0
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    prepared = Decode(video, fps=1) | preprocessing(model_folder("microsoft/resnet-50"))
    with torch.inference_mode():
        tops = [
            int(b.outputs["logits"].argmax()) for b in anyio.run((prepared | Infer(model)).collect)
        ]
    labels = [row["labels"][0]["label"] for row in records(tmp_path / "labels.jsonl")]
    assert labels == [model.config.id2label[top] for top in tops]
    assert example("fuse_views.py", video, video, cwd=tmp_path).returncode == 0
    assert len(records(tmp_path / "fused.jsonl")) == 8


def test_detr_draws_the_boxes_that_transformers_finds(tmp_path):
    import torch
    import transformers

    video, name = real_video("bench/street-1080p.mp4"), "facebook/detr-resnet-50"
    result = example("detect_objects.py", video, "--fps", 0.01, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (drawn,), (frame,) = (
        anyio.run(Decode(v, end=0.01).collect) for v in (tmp_path / "boxes.mp4", video)
    )
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    with torch.inference_mode():
        model = transformers.AutoModelForObjectDetection.from_pretrained(name)
        outputs = model(**processor(frame.to_rgb(), return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0.98, [(1080, 1920)])
    is_lime = np.abs(drawn.to_rgb() - np.array([0, 255, 0])).sum(2) < 150
    assert len(found["boxes"]) >= 3
    assert is_lime.mean() < 0.1
    boxes = found["boxes"].clamp(min=0).int().tolist()
    sides = [
        (x, top, low) for left, top, right, low in boxes for x in (left, right) if 20 < x < 1900
    ]
    assert len(sides) >= 3
    for x, top, bottom in sides:
        # To 1% of the width: the model places the edge of a half-hidden person loosely.
        assert is_lime[top:bottom, x - 20 : x + 20].any(axis=1).mean() > 0.9


def test_curation_takes_a_coarse_copy_for_a_duplicate_and_no_other_video(tmp_path):
    folder = model_folder("facebook/dinov2-small")
    model = preprocessing(folder, batch_size=8) | Infer(folder / "model.onnx")
    shots = []
    for coding in ("-crf", 14), ("-vf", "scale=-2:240", "-crf", 26):
        for name in "desk-1080p", "office-432p", "street-1080p":
            source, path = real_video(f"bench/{name}.mp4"), tmp_path / f"{len(shots)}.mp4"
            ffmpeg("-i", source, "-t", 3, "-preset", "veryfast", *coding, path)
            (result,) = anyio.run((Decode(path) | curate.shot_stages(model, 60)).collect)
            (shot,) = json.loads(result.value)
            shots.append(shot | {"key": len(shots)})
    curate.drop_duplicates(shots, curate.ALIKE_BY_MODEL)
    assert [shot.get("duplicate_of") for shot in shots] == [None, None, None, 0, 1, 2]
