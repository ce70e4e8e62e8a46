import contextlib
import csv
import gc
import io
import itertools
import logging
import wave
import weakref

import numpy as np
import pytest
from PIL import Image

from stages import Decode, DecodeError, Format, Resize
from streamkit import ArgumentError, Device, Merge, Take
from tests.support.media import MEDIA, ffmpeg, number_of, real_video, write_clip
from tests.support.parts import assert_balanced, until
from tests.support.reference import psnr


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "clip.mp4", frames=30, rate=10)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"])
async def test_every_frame_comes_out_in_order_with_its_time(tmp_path, name):
    path = write_clip(tmp_path / name, frames=30, rate=25)
    frames = await Decode(path).collect()
    assert [number_of(frame) for frame in frames] == list(range(30))
    assert [frame.info.index for frame in frames] == list(range(30))
    assert [frame.info.time for frame in frames] == [n / 25 for n in range(30)]
    assert {(f.info.source, f.info.width, f.info.height) for f in frames} == {(str(path), 64, 48)}


async def test_planes_are_the_decoders_own_in_nv12_and_read_only():
    path = real_video("ordinary/tc_testsrc2_odd_height_and_width_vp9.mp4")
    raw = np.frombuffer(ffmpeg("-i", path, "-f", "rawvideo", "-pix_fmt", "yuv420p", "-"), np.uint8)
    frames = await Decode(path).collect()
    for frame, picture in zip(frames, raw.reshape(25, -1), strict=True):
        u, v = picture[321 * 241 :].reshape(2, 121, 161)
        assert np.array_equal(frame.y, picture[: 321 * 241].reshape(241, 321))
        assert np.array_equal(frame.uv, np.stack([u, v], axis=2).reshape(121, 322))
    assert frames[0].y.strides[0] > frames[0].width
    assert not frames[0].y.flags.writeable
    assert not frames[0].uv.flags.writeable


@pytest.mark.parametrize(
    "name",
    [
        "tc_bt709_full_range.mp4",
        "tc_bt601_full_range.mp4",
        "tc_bt601_limited_range.mp4",
        "tc_bt2020_10bit.mp4",
        "tc_h264_10bits.mp4",
        "tc_av1_video.mkv",
        "tc_nasa_13013_rotated.mp4",
        "mb_rotate-buck-bunny.mp4",
        "tc_grayscale.jpg",
        "cn_0.jpg",
        "cn_raw.h264",
        "cn_single people(traffic police).mp4",
    ],
)
def test_colour_and_orientation_match_the_ffmpeg_program(name):
    path = real_video(f"ordinary/{name}")
    with (Decode(path, tone_map=False) | Take(1) | Format(dtype="uint8")).open_blocking() as run:
        (batch,) = run
    options = ["-frames:v", 1, "-sws_flags", "neighbor+accurate_rnd+full_chroma_int"]
    raw = ffmpeg("-i", path, *options, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    assert psnr(batch.array[0], np.frombuffer(raw, np.uint8).reshape(batch.array.shape[1:])) > 44


def samples():
    if not (MEDIA / "MANIFEST.tsv").exists():
        return ["absent"]
    rows = csv.DictReader((MEDIA / "MANIFEST.tsv").read_text().splitlines(), delimiter="\t")
    return [row["file"] for row in rows if row["file"].startswith("ordinary/")]


@pytest.mark.parametrize("name", samples())
def test_real_videos_give_the_frames_that_the_ffmpeg_program_shows(name):
    path, batches = real_video(name), []
    message = {
        ".mp3": "it has no video stream$",
        "sample.flac": "only cover art",
        "annex-b.mp4": "cut short: it ends after 6 of the 745 frames",
    }
    message = next((text for end, text in message.items() if name.endswith(end)), None)
    prepare = Resize(48, 32, batch_size=8, interpolation="bicubic") | Format(dtype="uint8")
    with (
        pytest.raises(DecodeError, match=f"(?m){message}") if message else contextlib.nullcontext(),
        (Decode(path, tone_map=False) | prepare).open_blocking() as run,
    ):
        batches += run
    if name.endswith((".mp3", ".flac")):
        assert batches == []
        return
    scale = "scale=48:32:flags=bicubic+accurate_rnd,format=yuv420p|yuvj420p|yuv420p10le"
    scale += ",scale=flags=neighbor+accurate_rnd+full_chroma_int"
    raw = ffmpeg(
        "-i", path, "-an", "-vsync", 0, "-vf", scale, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"
    )
    ours, theirs = np.concatenate([b.array for b in batches]), np.frombuffer(raw, np.uint8)
    assert min(map(psnr, ours, theirs.reshape(ours.shape))) > 30
    infos = [info for batch in batches for info in batch.infos]
    assert [info.index for info in infos] == list(range(len(infos)))
    assert [info.time for info in infos] == [0, *sorted({info.time for info in infos[1:]})]


async def test_the_whole_job_is_close_to_an_rgb_resize_by_pillow():
    path = real_video("bench/street-1080p.mp4")
    (batch,) = await (Decode(path) | Take(1) | Resize(224, 224) | Format(dtype="uint8")).collect()
    options = ["-frames:v", 1, "-sws_flags", "accurate_rnd+full_chroma_int"]
    raw = ffmpeg("-i", path, *options, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    image = Image.frombytes("RGB", (1920, 1080), raw).resize((224, 224), Image.Resampling.BILINEAR)
    assert psnr(batch.array[0], np.asarray(image)) > 40


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
async def test_images_in_other_pixel_formats_keep_their_colour(tmp_path, mode):
    image = Image.new("RGB", (33, 17), (204, 51, 102)).convert(mode)
    image.save(tmp_path / "flat.png")
    (batch,) = await (Decode(tmp_path / "flat.png") | Format(dtype="uint8")).collect()
    assert np.abs(batch.array[0].astype(int) - np.asarray(image.convert("RGB"))).max() <= 2


async def test_tags_are_read_and_can_be_overridden(tmp_path, clip):
    tagged = write_clip(tmp_path / "t.mp4", 1, **{"x264-params": "colormatrix=bt709:fullrange=on"})
    decoders = [
        Decode(clip),
        Decode(tagged),
        Decode(tagged, color_matrix="bt2020", color_range="limited"),
    ]
    frames = [(await decoder.collect())[0] for decoder in decoders]
    assert [(f.color_matrix, f.color_range) for f in frames] == [
        ("bt601", "limited"),
        ("bt709", "full"),
        ("bt2020", "limited"),
    ]


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"start": 0.3, "end": 0.7}, [3, 4, 5, 6]),
        ({"start": 2.75}, [28, 29]),
        ({"start": 9}, []),
        ({"end": 0}, []),
        ({"fps": 1}, [0, 10, 20]),
        ({"fps": 3, "end": 1.5}, [0, 4, 7, 10, 14]),
        ({"fps": 10 / 3, "end": 1}, [0, 3, 6, 9]),
        ({"fps": 1, "start": 0.5}, [5, 15, 25]),
        ({"fps": 1000}, list(range(30))),
    ],
    ids=str,
)
async def test_sampling(clip, keywords, expected):
    async with Decode(clip, name="clip", **keywords).open() as run:
        frames = [frame async for frame in run]
    assert [(number_of(f), f.info.index, f.info.time) for f in frames] == [
        (n, n, n / 10) for n in expected
    ]
    account = run.stats()["Decode(clip)"]
    assert account.filtered == account.entered - len(expected)
    assert "end" in keywords or account.entered == 30


async def test_sampling_a_variable_rate_repeats_no_frame(tmp_path):
    path = write_clip(tmp_path / "v.mkv", times=[500, 600, 3000, 3100, 3490, 3500, 3600])
    assert [f.info.time for f in await Decode(path, fps=1).collect()] == [0, 2.5, 3]


async def test_keep_frame_and_no_frame_needs_the_garbage_collector(clip):
    gc.disable()
    try:
        pipeline = Decode(clip, keep_frame=True) | Resize(8, 8, batch_size=4) | Format()
        infos = [info for batch in await pipeline.collect() for info in batch.infos]
        assert [(number_of(i.frame), i.frame.width) for i in infos] == [(n, 64) for n in range(30)]
        planes = [weakref.ref(info.frame.y) for info in infos]
        del infos
        assert not any(plane() is not None for plane in planes)
    finally:
        gc.enable()


async def test_arrival_times_share_the_devices_clock(clip):
    device = Device(clock=itertools.count(1000).__next__)
    frames = await Merge(Decode(clip), Decode(clip)).collect(device)
    first, second = (
        [frame.info.arrived for frame in frames if frame.info.source == name]
        for name in (str(clip), f"{clip}#2")
    )
    assert (len(first), len(second)) == (30, 30)
    assert (min(first + second) > 1000, set(first) & set(second)) == (True, set())


async def test_a_stalled_consumer_stops_the_decoder_and_break_leaves_nothing(tmp_path):
    path = write_clip(tmp_path / "long.mp4", frames=2000)
    async with (Decode(path, name="long") | Resize(8, 8, batch_size=4)).open() as run:
        await anext(run)
        await until(lambda: run.stats()["Decode(long)"].blocked > 0.05)
    assert run.stats()["Decode(long)"].entered < 600
    assert_balanced(run.stats(), "Decode")


def silence(path):
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("missing.mp4", lambda path: None, "there is no such file"),
        ("empty.mp4", lambda path: path.touch(), "the file is empty"),
        ("empty.h264", lambda path: path.touch(), "the file is empty"),
        ("text.mp4", lambda path: path.write_text("no video\n" * 99), "not a video"),
        ("notes.txt", lambda path: path.write_text("no video\n" * 999), "no video stream"),
        ("sound.wav", silence, "no video stream"),
        ("folder", lambda path: path.mkdir(), "directory"),
    ],
)
async def test_bad_files_name_the_stage_the_file_and_the_cause(tmp_path, name, make, message):
    make(tmp_path / name)
    with pytest.raises(DecodeError, match=f"{name}.*{message}") as caught:
        await (Decode(tmp_path / name) | Resize(8, 8)).run()
    stage = f"Decode({tmp_path / name})"
    assert caught.value.__notes__ == [f"in stage {stage!r}"]
    assert isinstance(caught.value, FileNotFoundError) == (name == "missing.mp4")


@pytest.mark.parametrize(
    "bad",
    [
        {"source": 5},
        {"source": ""},
        {"name": ""},
        {"fps": 0},
        {"fps": "1"},
        {"start": -1},
        {"end": 1, "start": 2},
        {"color_matrix": "709"},
        {"source": ["a.mp4", "b.mp4"]},
        {"source": io.StringIO()},
        {"fps": 1, "count": 2},
        {"every": 0},
        {"count": 1.5},
        {"times": 3},
        {"times": [-1]},
        {"indices": 3},
        {"indices": [-1]},
        {"indices": [0.5]},
        {"keyframes": "yes"},
        {"stream": -1},
        {"on_damage": "ignore"},
        {"allow": ["http"]},
        {"allow": True},
        {"loop": True},
        {"backlog": 0},
        {"backoff": (2, 1)},
        {"backoff": 1},
        {"open_timeout": 0},
        {"read_timeout": None},
        {"transport": "http"},
        {"format": "nothing"},
        {"options": "a=b"},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ArgumentError, match=rf"^Decode: {next(iter(bad))} "):
        Decode(**{"source": "a.mp4", **bad})


async def test_finished_files_and_runs_leave_nothing_for_the_garbage_collector(clip):
    inputs = Decode(clip), Decode(b"junk" * 99), Decode(clip.read_bytes(), count=2) | Take(1)
    many = Merge(*inputs, concurrency=2, on_error=lambda failure: None)
    pipeline = many | Resize(8, 8, batch_size=4) | Format()
    logging.disable()  # or pytest would keep the error
    gc.collect()
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        await pipeline.run()
        gc.collect()
        ours = {type(each) for each in gc.garbage}
        assert [
            k for k in ours if str(k.__module__).startswith(("stages", "streamkit", "av"))
        ] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
        logging.disable(logging.NOTSET)
