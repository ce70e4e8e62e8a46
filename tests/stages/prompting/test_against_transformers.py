"""The real processor classes are the reference. They need no weights, and no network."""

import json
import random

import numpy as np
import pytest

from stages import Format, ModelError, VideoReader, preprocessing, video_inputs
from stages.prompting._config import DEFAULTS
from stages.prompting._recipe import recipe_of
from stages.prompting._sizes import Size
from streamkit import InputError
from tests.stages.prompting.support import decoded, save_tiny_qwen, tiny_qwen_processor
from tests.support.docs import code_blocks, write_example_clips
from tests.support.media import real_video

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]
QWEN = ["Qwen2VL", "Qwen3VL"]
FEW = {"Glm4v": {"fps": 2}, "SmolVLM": {"fps": 2, "num_frames": 4}}
SMALL = {"size": {"shortest_edge": 2000, "longest_edge": 9000}}
# The first would fetch a font, and the second has no statistics of its own.
NEEDED = {
    "Ernie4_5_VLMoe": {"draw_on_frames": False},
    "NemotronH_Omni_Reasoning_V3": {"norm_mean": [0.5] * 3, "norm_std": [0.3] * 3},
}
SMOL = {"fps": 2, "max_frames": 4, "video_size": {"longest_edge": 64}}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torchvision", reason="the video processors need torchvision")
    return pytest.importorskip("transformers", "5.27", reason="it needs transformers 5.27 or later")


@pytest.fixture
def make(transformers):
    return lambda name, **settings: getattr(transformers, f"{name}VideoProcessor")(**settings)


def reference(processor, path, stream=None, **settings):
    frames, _, fps = decoded(path, stream)
    frames = frames[settings.pop("part", slice(None))]
    if settings.get("fps") or settings.get("num_frames"):
        settings = {"do_sample_frames": True, "fps": None} | settings
    metadata = {"total_num_frames": len(frames), "fps": fps, "duration": len(frames) / fps}
    metadata |= {"height": frames.shape[1], "width": frames.shape[2]}
    metadata |= {"frames_indices": list(range(len(frames)))}
    how = {"return_metadata": True, "return_tensors": "np", "input_data_format": "channels_last"}
    return processor(videos=[frames], video_metadata=[metadata], **how, **settings)


def levels_apart(processor, ours, theirs):
    key = processor.model_input_names[0]
    assert (ours[key].shape, ours[key].dtype) == (theirs[key].shape, theirs[key].dtype)
    level = processor.rescale_factor if processor.do_rescale else 1
    level /= np.mean(processor.image_std) if processor.do_normalize else 1
    return np.abs(ours[key] - theirs[key]).mean() / level


def has_lanczos():
    from transformers.utils import is_torchvision_greater_or_equal

    return is_torchvision_greater_or_equal("0.27")


def check(processor, path, given=None, source=None, **settings):
    if processor.resample == 1 and not has_lanczos():
        settings["resample"] = 3
    theirs = reference(processor, path, **settings)
    ours = video_inputs(given or processor, source or path, return_metadata=True, **settings)
    assert ours.keys() == theirs.keys()
    for key in ("video_grid_thw", "pixel_attention_mask"):
        assert np.array_equal(ours.get(key), theirs.get(key))
    (our_video,), (their_video,) = ours["video_metadata"], theirs["video_metadata"]
    assert our_video.fps == their_video.fps
    if their_video.frames_indices is not None:
        assert our_video.frames_indices == list(map(int, their_video.frames_indices))
        assert our_video.timestamps == pytest.approx(list(map(float, their_video.timestamps)))
        assert our_video.sampled_fps == their_video.sampled_fps
    assert levels_apart(processor, ours, theirs) < 1.5
    return ours


@pytest.mark.parametrize("name", DEFAULTS)
def test_each_processor_as_an_object_and_from_a_config_that_only_names_it(make, videos, name):
    processor, few = make(name), FEW.get(name, {"num_frames": 4})
    check(processor, videos / "h264.mp4", **few)
    ours = video_inputs(processor, videos / "h264.mp4", **few)
    bare = {"video_processor_type": type(processor).__name__}
    from_defaults = video_inputs(bare, videos / "h264.mp4", **few)
    assert all(np.array_equal(array, ours[key]) for key, array in from_defaults.items())


@pytest.mark.parametrize("name", [*QWEN, "VideoMAE", "VJEPA2", "LlavaOnevision"])
@pytest.mark.parametrize(
    "video", ["rotated.mp4", "uneven.mp4", "uneven.mkv", "streams.mp4", "h264.ts"]
)
def test_awkward_videos_as_files_and_as_uploads(make, videos, name, video):
    processor, path = make(name, **SMALL if name in QWEN else {}), videos / video
    check(processor, path, source=path.read_bytes() if name in QWEN else None, fps=2)


@pytest.mark.parametrize("name", [*QWEN, "VideoMAE"])
def test_very_short_videos_and_a_second_stream(make, videos, name):
    processor = make(name)
    check(processor, videos / "3-frames.mp4", fps=2)
    check(processor, videos / "3-frames.mp4", do_sample_frames=False)
    check(processor, videos / "streams.mp4", stream=0, fps=2)
    if name != "Qwen3VL":  # which refuses it
        check(processor, videos / "1-frames.mp4")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Qwen2VL", {"min_pixels": 3136, "max_pixels": 6000, "size": None}),
        ("Qwen2VL", {"patch_size": 7, "merge_size": 3, "temporal_patch_size": 1, **SMALL}),
        ("Qwen2VL", {"do_resize": False, "patch_size": 3}),
        ("Qwen3VL", {"fps": None, "num_frames": 80, "temporal_patch_size": 3, **SMALL}),
        ("VJEPA2", {"crop_size": 64, "size": {"shortest_edge": 999}}),
        ("VideoMAE", {"size": 60, "crop_size": {"height": 41, "width": 70}}),
        ("VideoMAE", {"size": {"shortest_edge": 80, "longest_edge": 99}, "do_center_crop": None}),
        ("VideoMAE", {"do_resize": False, "crop_size": 49, "do_normalize": False}),
        ("Vivit", {"size": [90, 50], "crop_size": 40, "do_normalize": False}),
        ("Vivit", {"size": 40, "crop_size": 40, "do_rescale": False}),
        ("LlavaOnevision", {"size": 48, "resample": 2, "image_mean": 0.1, "image_std": 2.0}),
        ("InternVL", {"size": 48, "initial_shift": 3}),
        ("Glm4v", {"fps": 5, "max_duration": 1, **SMALL}),
        ("SmolVLM", {"video_sampling": SMOL, "max_image_size": {"longest_edge": 64}}),
        ("SmolVLM", {"video_sampling": SMOL, "size": {"longest_edge": 90}, "do_pad": False}),
    ],
)
def test_settings_in_a_config_file(transformers, videos, tmp_path, name, settings):
    config = {"video_processor_type": f"{name}VideoProcessor", "num_frames": 6} | settings
    (tmp_path / "video_preprocessor_config.json").write_text(
        json.dumps(config | {"do_sample_frames": True})
    )
    processor = transformers.AutoVideoProcessor.from_pretrained(tmp_path)
    check(processor, videos / "h264.mp4", given=tmp_path)
    processor.save_pretrained(tmp_path / "saved")
    check(processor, videos / "h264.mp4", given=tmp_path / "saved")


def test_the_comparison_would_see_other_frames_or_another_crop(make, videos):
    processor, path = make("VideoMAE"), videos / "h264.mp4"
    theirs = reference(processor, path, num_frames=4)
    ours = video_inputs(processor, path, num_frames=4, size=226)
    assert levels_apart(processor, ours, theirs) > 3
    ours = {"pixel_values": video_inputs(processor, path)["pixel_values"][:, [1, 19, 38, 57]]}
    assert levels_apart(processor, ours, theirs) > 3


@pytest.mark.parametrize("name", [*QWEN, "InternVL", "VideoMAE", "Glm4v", "SmolVLM"])
def test_frame_choice_for_videos_of_any_length(make, name):
    from transformers.video_utils import VideoMetadata

    processor, chance, compared = make(name, fps=None), random.Random(0), 0
    for _ in range(1500):
        total = chance.randint(2, chance.choice([9, 300, 300_000]))
        rate = chance.choice([24, 25, 30000 / 1001, chance.uniform(20, 120)])
        asked = chance.choice(
            [{"fps": chance.choice([0.1, 1, 2])}, {"num_frames": chance.randint(2, min(total, 99))}]
        )
        if name in FEW:
            asked = FEW[name] | {"fps": chance.choice([0.1, 1, 2, 30])}
        seconds = total / rate
        video = VideoMetadata(total_num_frames=total, fps=total / seconds, duration=seconds)
        try:
            theirs = np.asarray(processor.sample_frames(video, **asked))
        except (ValueError, ZeroDivisionError):
            continue
        ours = recipe_of("test", processor, asked).sampling.indices(total, seconds)
        assert ours == theirs[theirs < total].tolist(), (total, rate, asked)
        compared += 1
    assert compared > 1000


@pytest.mark.parametrize("name", [*QWEN, "VideoMAE"])
def test_sizes_for_pictures_of_any_shape(make, name):
    import torch

    chance = random.Random(0)
    for _ in range(300):
        picture = Size(*(chance.randint(21, chance.choice([60, 4000])) for _ in range(2)))
        frames, least = chance.choice([2, 3, 50, 768]), chance.choice([3136, 100_000])
        size = {"shortest_edge": least, "longest_edge": least * chance.choice([1, 6, 200])}
        extra = {"cap_pixels_per_frame": chance.random() < 0.5}
        if name not in QWEN:
            size, extra = chance.choice([{}, {"longest_edge": 400}]) | {"shortest_edge": 224}, {}
        processor = make(name, size=size, **extra)
        if name in QWEN:
            extra |= {"factor": processor.patch_size * 2, "temporal_factor": 2}
        video = torch.empty(1, frames, 3, picture.height, picture.width, device="meta")
        theirs = processor.resize(video, size=processor.size, resample=2, **extra)
        assert recipe_of("test", processor, {}).sizing.of(picture, frames) == theirs.shape[:2:-1]


def test_qwen3s_own_code_makes_the_same_prompt_of_our_result(transformers, make, videos):
    whole = object.__new__(transformers.Qwen3VLProcessor)  # which spares it a tokenizer
    vars(whole).update(vision_start_token="[", video_token="v", vision_end_token="]")
    whole.video_processor, path = make("Qwen3VL"), videos / "h264.mp4"
    ours = video_inputs(whole, path, return_metadata=True, return_tensors="pt")
    assert type(ours["pixel_values_videos"]).__module__ == "torch"
    prompt = whole.replace_video_token(ours, 0)
    assert prompt == whole.replace_video_token(reference(whole.video_processor, path), 0)
    assert prompt.count("seconds>") == 3


def test_every_video_processor_of_transformers_gives_its_own_result(transformers, videos):
    names = [name for name in dir(transformers) if name.endswith("VideoProcessor")]
    names = [name for name in names if hasattr(getattr(transformers, name), "fetch_videos")]
    others = {name.removesuffix("VideoProcessor") for name in names} - {"Base", *DEFAULTS}
    assert len(others) > 15
    for name in sorted(others):
        processor = getattr(transformers, f"{name}VideoProcessor")(**NEEDED.get(name, {}))
        theirs = reference(processor, videos / "h264.mp4", num_frames=None, fps=2)
        ours = video_inputs(processor, videos / "h264.mp4", return_metadata=True, fps=2)
        (our_video,), (their_video,) = ours.pop("video_metadata"), theirs.pop("video_metadata")
        assert our_video.frames_indices == list(map(int, their_video.frames_indices)), name
        assert ours.keys() == theirs.keys(), name
        for key in ours:
            given, expected = np.asarray(ours[key], float), np.asarray(theirs[key], float)
            assert given.shape == expected.shape, name
            assert np.abs(given - expected).mean() <= 0.03 * expected.std(), (name, key)


def test_a_subclass_is_given_only_the_frames_that_it_samples(transformers, videos):
    class Backwards(transformers.VJEPA2VideoProcessor):
        def sample_frames(self, metadata, **_):
            return [metadata.total_num_frames - 1, 7, 7, 0]

        def _preprocess(self, videos, **_):
            return transformers.BatchFeature({"given": videos[0].numpy()})

    processor, path = Backwards(do_sample_frames=True), videos / "h264.mp4"
    with VideoReader(path, transform=Format(layout="nchw", dtype="uint8")) as video:
        whole, part = video.frames([74, 7, 7, 0]).array, video.frames([59, 37, 37, 30]).array
        assert np.array_equal(video_inputs(processor, path)["given"], whole)
        assert np.array_equal(video_inputs(processor, path, start=1, end=2)["given"], part)
        assert np.array_equal(video_inputs(processor, path, indices=[-1, 7, 7, 0])["given"], whole)
    assert "fetch_videos" not in vars(processor)
    with pytest.raises(TypeError, match="'fsp', which Backwards does not have"):
        video_inputs(processor, path, fsp=2)
    with pytest.raises(InputError, match=r"h264\.mp4': 4 frames of 150x84 .* max_bytes"):
        video_inputs(processor, path, max_bytes=100_000)
    with pytest.raises(ModelError, match="VideoMAEImageProcessor is none of"):
        video_inputs(transformers.VideoMAEImageProcessor(), path)


@pytest.mark.parametrize("name", [*QWEN, "Glm4v"])
def test_a_part_is_sampled_as_a_video_of_only_those_frames_would_be(make, videos, name):
    processor, path = make(name, **SMALL), videos / "h264.mp4"
    theirs = reference(processor, path, fps=4, part=slice(15, 62))
    ours = video_inputs(processor, path, fps=4, start=0.5, end=2.05, return_metadata=True)
    assert levels_apart(processor, ours, theirs) < 1.5
    (our_video,), (their_video,) = ours["video_metadata"], theirs["video_metadata"]
    assert our_video.frames_indices == [15 + n for n in their_video.frames_indices]
    assert our_video.sampled_fps == pytest.approx(their_video.sampled_fps)


@pytest.mark.parametrize("video", ["tc_nasa_13013_rotated.mp4", "cn_cars_short.mp4"])
def test_real_videos(make, video):
    for name in ("Qwen2VL", "VJEPA2"):
        check(make(name), real_video(f"ordinary/{video}"), num_frames=2)


def test_a_whole_qwen2_5_processor_also_gives_the_seconds_of_a_patch(transformers, videos):
    whole = tiny_qwen_processor()
    frames, _, fps = decoded(videos / "h264.mp4", None)
    theirs = whole(
        text=["<|video_pad|>"],
        videos=[frames],
        video_metadata=[{"total_num_frames": len(frames), "fps": fps}],
        do_sample_frames=True,
        fps=5,
        return_tensors="pt",
    )["second_per_grid_ts"]
    ours = video_inputs(whole, videos / "h264.mp4", fps=5, return_tensors="pt")
    assert ours["second_per_grid_ts"].equal(theirs)
    assert theirs.item() != 1


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("family", ["Qwen2_5_VL", "Qwen3VL", "Glm46V"])
def test_a_prompt_gets_the_tokens_that_the_processor_gives_it(transformers, videos, family):
    whole, path = tiny_qwen_processor(family), videos / "h264.mp4"
    frames, _, fps = decoded(path)
    text, facts = f"a {whole.video_token} b", {"total_num_frames": 75, "fps": fps, "duration": 2.5}
    how = {"fps": 2, "return_tensors": "pt"}
    theirs = whole(text=text, videos=[frames], video_metadata=[facts], do_sample_frames=True, **how)
    ours = video_inputs(whole, path, text=text, **how)
    assert ours.keys() == theirs.keys()
    for key in ours.keys() - {"pixel_values_videos"}:
        assert ours[key].equal(theirs[key]), key
    assert (
        levels_apart(
            whole.video_processor,
            *({k: v.numpy() for k, v in each.items()} for each in (ours, theirs)),
        )
        < 1.5
    )
    assert "preprocess" not in vars(whole.video_processor)


def test_the_manuals_lines_from_a_chat_to_an_answer(transformers, tmp_path, monkeypatch):
    (block,) = [b for b in code_blocks("docs/files/models.md") if "model.generate" in b]
    save_tiny_qwen(tmp_path / "Qwen/Qwen2.5-VL-3B-Instruct")
    write_example_clips(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(block, names := {})
    assert names["tokens"].shape[1] > names["inputs"]["input_ids"].shape[1]
    first, model = names["inputs"], names["model"]
    other = first | {"pixel_values_videos": -first["pixel_values_videos"]}
    assert not model(**first).logits.allclose(model(**other).logits)


@pytest.mark.parametrize("kind", ["ViT", "CLIP", "ConvNext", "Siglip", "DeiT"])
def test_preprocessing_takes_an_image_processor_itself(transformers, kind):
    processor = getattr(transformers, f"{kind}ImageProcessor")()
    with VideoReader(real_video("bench/cars-432p.mp4")) as video:
        theirs = processor(video[0], return_tensors="np")["pixel_values"]
        ours = video.frames([0], transform=preprocessing(processor)).array
    assert ours.shape == theirs.shape
    assert abs(ours - theirs).mean() < 0.02
