"""What can be tested with neither torch nor transformers."""

import io
import json
import subprocess
import sys
import threading
import tracemalloc

import anyio
import numpy as np
import pytest
from PIL import Image

from stages import DecodeError, ModelError, async_video_inputs, kernels, video_inputs
from stages.prompting import _inputs, _pixels
from streamkit import ArgumentError, InputError
from streamkit.testing import assert_no_leaks
from tests.stages.prompting.support import UNEVEN, decoded
from tests.support.clips import write_moving
from tests.support.media import ffmpeg

PLAIN = {"image_mean": 0, "image_std": 1, "do_rescale": False}
QWEN2 = {"video_processor_type": "Qwen2VLVideoProcessor", "min_pixels": 3136, "max_pixels": 7000}
QWEN3 = {"video_processor_type": "Qwen3VLVideoProcessor"}
MAE = {"video_processor_type": "VideoMAEVideoProcessor", "size": 40, "crop_size": 32}


def resized(frames, size, how):
    return np.stack([np.asarray(Image.fromarray(frame).resize(size, how)) for frame in frames])


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize(("video", "size"), [("h264.mp4", (84, 56)), ("rotated.mp4", (56, 84))])
def test_qwens_patches_are_pillows_pixels(videos, implementation, video, size):
    inputs = video_inputs(QWEN2 | PLAIN, videos / video, fps=2, return_metadata=True)
    (metadata,), (across, down) = inputs["video_metadata"], (side // 14 for side in size)
    assert metadata.frames_indices == [0, 18, 37, 56]
    assert inputs["video_grid_thw"].tolist() == [[2, down, across]]
    expected = resized(decoded(videos / video)[0][metadata.frames_indices], size, Image.BICUBIC)
    rows = [
        expected[t : t + 2, 14 * y : 14 * y + 14, 14 * x : 14 * x + 14].transpose(3, 0, 1, 2)
        for t in (0, 2)
        for top in range(0, down, 2)
        for left in range(0, across, 2)
        for y in (top, top + 1)
        for x in (left, left + 1)
    ]
    assert np.abs(inputs["pixel_values_videos"] - np.reshape(rows, (-1, 1176))).mean() < 1.5


def test_a_crop_is_pillows_pixels_normalised(videos):
    (pixels,) = video_inputs(MAE, videos / "h264.mp4", num_frames=3)["pixel_values"]
    whole = resized(decoded(videos / "h264.mp4")[0][[0, 25, 50]], (71, 40), Image.BILINEAR)
    expected = whole[:, 4:36, 19:51].transpose(0, 3, 1, 2)
    assert np.abs((pixels + 1) * 127.5 - expected).mean() < 1.5


@pytest.mark.parametrize("size", ["128x96", "129x96", "128x97", "129x97"])
def test_sharp_colours_at_odd_sizes_are_as_close_as_at_even_ones(tmp_path, size):
    path = tmp_path / "bars.mkv"
    ffmpeg("-f", "lavfi", "-i", "smptebars=d=0.04", "-s", size, "-c:v", "ffv1", path)
    ((pixels,),) = video_inputs(MAE | PLAIN, path, size=[80, 80], crop_size=80)["pixel_values"]
    (expected,) = resized(decoded(path)[0], (80, 80), Image.BILINEAR)
    assert np.abs(pixels - expected.transpose(2, 0, 1)).mean() < 1.5


def test_the_result_depends_on_neither_the_kernels_the_threads_nor_the_kind_of_source(videos):
    path = videos / "h264.mp4"
    expected = video_inputs(QWEN2, path, fps=4, threads=1)
    assert list(expected) == ["pixel_values_videos", "video_grid_thw"]
    assert same(video_inputs(QWEN2, path.read_bytes(), fps=4, threads=4), expected)
    with path.open("rb") as file, kernels.force("numpy"):
        assert same(video_inputs(QWEN2, file, fps=4), expected)


@pytest.mark.parametrize("video", ["uneven.mp4", "uneven.mkv"])
def test_true_times_stand_beside_those_that_transformers_reckons(videos, video):
    (metadata,) = video_inputs(MAE, videos / video, fps=2, return_metadata=True)["video_metadata"]
    assert metadata.fps == decoded(videos / video)[2]
    assert metadata.times == pytest.approx([UNEVEN[n] / 1000 for n in metadata.frames_indices])
    assert metadata.timestamps[3] > metadata.times[3] + 1


@pytest.mark.parametrize("config", [QWEN2, QWEN3])
def test_one_frame_fills_both_halves_of_its_patches(videos, config):
    inputs = video_inputs(config, videos / "1-frames.mp4", fps=2)
    assert inputs["video_grid_thw"][0, 0] == 1
    halves = inputs["pixel_values_videos"].reshape(len(inputs["pixel_values_videos"]), 3, 2, -1)
    assert halves.std() > 0.1
    assert np.array_equal(halves[:, :, 0], halves[:, :, 1])


def test_a_video_that_changes_its_size_keeps_the_first_frames_grid(tmp_path):
    sizes = (96, 64), (48, 80)
    parts = [write_moving(tmp_path / "raw.h264", 2, size).read_bytes() for size in sizes]
    joined = video_inputs(MAE | {"size": [32, 32]}, b"".join(parts))["pixel_values"]
    apart = [video_inputs(MAE | {"size": [32, 32]}, part)["pixel_values"] for part in parts]
    assert np.array_equal(joined, np.concatenate(apart, axis=1))


def test_no_second_copy_is_made(videos):
    tracemalloc.start()
    try:
        inputs = video_inputs(QWEN2 | {"min_pixels": 50_000}, videos / "h264.mp4", max_pixels=10**5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    nbytes = inputs["pixel_values_videos"].nbytes
    assert nbytes < peak < 1.1 * nbytes


def test_a_folders_files_are_tried_in_transformers_order(videos, tmp_path):
    def side():
        return video_inputs(tmp_path, videos / "1-frames.mp4")["pixel_values"].shape[-1]

    with pytest.raises(ModelError, match=r"has no video_preprocessor_config\.json"):
        side()
    old = {"feature_extractor_type": "VideoMAEFeatureExtractor", "size": 40, "crop_size": 8}
    for name, config, expected in [
        ("preprocessor_config.json", old, 8),
        ("processor_config.json", {"processor_class": "Any"}, 8),
        ("video_preprocessor_config.json", MAE | {"crop_size": 16}, 16),
        ("processor_config.json", {"video_processor": MAE}, 32),
    ]:
        (tmp_path / name).write_text(json.dumps(config), encoding="utf-8-sig")
        assert side() == expected


@pytest.mark.parametrize(
    ("processor", "arguments", "kind", "message"),
    [
        ({"video_processor_type": "Molmo2VideoProcessor"}, {}, ModelError, "give any other as the"),
        (
            {"image_processor_type": "ViTImageProcessor"},
            {},
            ModelError,
            "ViTImageProcessor is none",
        ),
        (None, {}, ModelError, "NoneType is none"),
        ({"size": 3}, {}, ModelError, "no video_processor_type"),
        ("Qwen/Qwen2-VL-2B-Instruct", {}, ModelError, "no such file or folder"),
        (MAE | {"resample": 0}, {}, ModelError, "resample is 0"),
        (MAE, {"start": 2, "end": 1}, ArgumentError, "start and end must be seconds"),
        (MAE, {"start": 1}, IndexError, "at or after 1 s is out of range"),
        (MAE, {"indices": [0, 3]}, IndexError, "index 3 is out of range"),
        (MAE, {"indices": []}, ArgumentError, "indices is empty"),
        (MAE, {"indices": [0.5]}, ArgumentError, "list of integers"),
        (MAE, {"indices": [0], "end": 1}, ArgumentError, "indices, or start and end"),
        (MAE, {"indices": [0], "fps": 1}, ArgumentError, "indices or fps"),
        (MAE, {"text": "What is this?"}, ArgumentError, "needs the whole processor"),
        (MAE | {"image_std": [1, 0, 1]}, {}, ModelError, "image_std"),
        (QWEN3 | {"patch_size": "16"}, {}, ModelError, "patch_size must be an integer"),
        (QWEN3 | {"size": {"height": 3, "width": 3}}, {}, ModelError, "lacks 'shortest_edge'"),
        (MAE, {"fps": 0}, ArgumentError, "fps must be a number above 0"),
        (MAE, {"fps": 2, "num_frames": 2}, ArgumentError, "only one may be set"),
        (QWEN3, {"num_frames": 10**12}, ArgumentError, "num_frames must be an integer from"),
        (MAE, {"return_tensors": "tf"}, ArgumentError, "return_tensors must be one of"),
        (MAE, {"patch_size": 2}, TypeError, "'patch_size', which VideoMAE does not have"),
        (MAE, {"num_frames": 4}, InputError, r"3-frames\.mp4': 4 frames are asked for, .* only 3"),
        (MAE, {"crop_size": 50}, InputError, "would be 60x40, and padding them"),
        (QWEN2, {"do_resize": False}, InputError, "96x64, which is no whole number"),
        (QWEN3, {"num_frames": 10**6, "do_resize": False, "patch_size": 2}, InputError, "limit"),
        (MAE, {"max_bytes": 36863}, InputError, "take 36,864 bytes.*or raise max_bytes"),
        (MAE, {"stream": 1}, DecodeError, "stream"),
    ],
)
def test_bad_input(videos, processor, arguments, kind, message):
    with pytest.raises(kind, match=f"(?=.*video_inputs|cannot).*{message}"):
        video_inputs(processor, videos / "3-frames.mp4", **arguments)


def test_a_damaged_or_empty_upload_is_an_error_and_never_unwritten_pixels(videos):
    for data in (b"", b"not a video", (videos / "h264.mp4").read_bytes()[:5000]):
        with pytest.raises(DecodeError):
            video_inputs(QWEN2, data, fps=2)


@pytest.mark.slow
def test_it_imports_neither_torch_nor_transformers(videos):
    code = (
        "import sys; from stages import video_inputs;"
        f"video_inputs({QWEN3}, sys.argv[1]);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, videos / "3-frames.mp4"], check=True)


async def test_the_awaitable_form_takes_paths_uploads_and_streams(videos):
    from starlette.datastructures import UploadFile

    data = (path := videos / "streams.mp4").read_bytes()

    async def chunks():
        for start in range(0, len(data), 10_000):
            yield data[start : start + 10_000]

    with io.BytesIO(data) as file:
        file._rolled = False  # Starlette then reads it with no thread, which would outlive us.
        for source in (path, UploadFile(file, filename="mine.mp4"), chunks()):
            assert same(
                await async_video_inputs(QWEN2, source, fps=2), video_inputs(QWEN2, path, fps=2)
            )
        file.seek(0)
        with pytest.raises(ArgumentError, match="use async_video_inputs"):
            video_inputs(MAE, UploadFile(file))
        with pytest.raises(InputError, match=r"async_video_inputs cannot prepare 'mine\.mp4'"):
            await async_video_inputs(MAE, UploadFile(file, filename="mine.mp4"), num_frames=99)


async def test_a_stream_that_fails_or_stalls_is_closed():
    closed = []

    async def stream(last):
        try:
            yield b"some"
            yield await last()
        finally:
            closed.append(last)

    async def text():
        return "text"

    async def stall():
        scope.cancel()
        await anyio.sleep_forever()

    with pytest.raises(InputError, match="must give bytes, not str"):
        await async_video_inputs(QWEN2, stream(text))
    with anyio.CancelScope() as scope:
        await async_video_inputs(QWEN2, stream(stall))
    assert closed == [text, stall]


async def test_cancelling_stops_the_decoding_and_the_loop_is_free_meanwhile(videos, monkeypatch):
    written, started, cancelled = [], threading.Event(), threading.Event()

    def write(self, indices, run):
        written.append(indices[0])
        started.set()
        assert cancelled.wait(30)

    async def call():
        try:
            await async_video_inputs(QWEN2, videos / "h264.mp4", threads=1)
        finally:
            cancelled.set()

    monkeypatch.setattr(_inputs, "_ABANDON_AFTER", 0)
    monkeypatch.setattr(_pixels.Pixels, "write", write)
    # Leaving the leak check waits for the call's thread to end.
    async with assert_no_leaks(timeout=5), anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        while not started.is_set():
            await anyio.sleep(0.001)
        tasks.cancel_scope.cancel()
    assert written == [0]


@pytest.mark.parametrize("processor", [QWEN2, QWEN3])
@pytest.mark.parametrize("sampling", [{}, {"fps": 25}, {"num_frames": 20}])
def test_max_frames_bounds_the_frames_however_they_are_chosen(videos, processor, sampling):
    whole = video_inputs(QWEN2, videos / "h264.mp4", return_metadata=True)["video_metadata"][0]
    inputs = video_inputs(
        processor, videos / "h264.mp4", max_frames=4, return_metadata=True, **sampling
    )
    taken = inputs["video_metadata"][0].frames_indices
    assert (len(taken), inputs["video_grid_thw"][0, 0]) == (4, 2)
    assert taken[-1] >= 0.7 * whole.total_num_frames > 20


def test_a_small_file_cannot_ask_for_gigabytes(tmp_path):
    ffmpeg("-f", "lavfi", "-i", "color=s=32x32:r=1000:d=3", "-g", 3000, tmp_path / "a.mp4")
    with pytest.raises(InputError, match=r"3,000 frames .* the limit for one call is 2,147,"):
        video_inputs({"video_processor_type": "Qwen2VLVideoProcessor"}, tmp_path / "a.mp4")


def test_the_files_of_qwen2_5_also_give_the_seconds_of_a_patch(videos):
    whole = {"processor_class": "Qwen2_5_VLProcessor"}
    for config in (QWEN2 | whole, whole | {"video_processor": QWEN2}):
        inputs = video_inputs(config, videos / "h264.mp4", num_frames=4, return_metadata=True)
        seconds = inputs["video_metadata"][0].duration / 2
        assert inputs["second_per_grid_ts"].tolist() == pytest.approx([seconds])
    assert "second_per_grid_ts" not in video_inputs(QWEN2, videos / "h264.mp4", num_frames=4)


@pytest.mark.parametrize("video", ["h264.mp4", "uneven.mkv", "h264.ts"])
def test_a_part_or_indices_take_the_frames_of_a_whole_read(videos, video):
    path, (_, times, _) = videos / video, decoded(videos / video)
    whole = video_inputs(MAE, path)["pixel_values"]
    inside = np.flatnonzero((times > 0.39) & (times < 2.3))
    for arguments, expected in [
        ({"start": 0.39, "end": 2.3}, inside),
        ({"start": 0.39, "end": 2.3, "num_frames": 2}, inside[[0, len(inside) // 2]]),
        ({"start": 0.39, "end": 1e15}, range(inside[0], len(times))),
        ({"indices": np.array([9, 2, 2, -1])}, [9, 2, 2, len(times) - 1]),
    ]:
        inputs = video_inputs(MAE, path, return_metadata=True, **arguments)
        assert np.array_equal(inputs["pixel_values"], whole[:, expected])
        (metadata,) = inputs["video_metadata"]
        assert metadata.frames_indices == list(expected)
        assert metadata.times == pytest.approx(times[expected])


@pytest.mark.parametrize("part", [{"start": 1, "end": 2, "fps": 6}, {"indices": [30, 35, 40, 45]}])
def test_the_seconds_of_a_patch_are_those_between_the_frames_of_a_part(videos, part):
    config = QWEN2 | {"processor_class": "Qwen2_5_VLProcessor"}
    inputs = video_inputs(config, videos / "h264.mp4", **part)
    assert inputs["second_per_grid_ts"] == pytest.approx([2 / 6])


@pytest.mark.parametrize("first", [(60, 34), (400, 224)])
def test_smolvlm_has_pillows_two_lanczos_resizes(videos, implementation, first):
    config = {"video_processor_type": "SmolVLMVideoProcessor", "do_normalize": False}
    config |= {"size": {"longest_edge": first[0]}, "max_image_size": {"longest_edge": 64}}
    ours = video_inputs(config, videos / "h264.mp4", indices=[5])["pixel_values"][0, 0] * 255
    picture = Image.fromarray(decoded(videos / "h264.mp4")[0][5])

    def apart(resample):
        theirs = np.asarray(picture.resize(first, resample).resize((64, 64), resample))
        return np.std(ours.transpose(1, 2, 0) - theirs)

    assert apart(Image.LANCZOS) < 1.1 < 1.5 < apart(Image.BICUBIC)
