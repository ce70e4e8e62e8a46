"""What the sinks write, and what is on disk when a run does not end well."""

import json
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from stages import (
    Decode,
    Format,
    FrameInfo,
    ImageSink,
    Infer,
    JsonLinesSink,
    NpySink,
    OutputExistsError,
    Resize,
    VideoSink,
)
from streamkit import ArgumentError, InputError, Merge, Source
from tests.support import ROOT, reference
from tests.support.media import ffmpeg, flat_frame, noise_frame, number_of, write_clip
from tests.support.parts import Boom, then_failing, then_silent, until
from tests.support.systems import IS_WINDOWS, KILLED

MODEL = Resize(32, 32) | Format() | Infer(lambda array: array[:, 0, :, 0])
SINKS = {
    "a.jsonl": lambda path, **k: MODEL | JsonLinesSink(path, **k),
    "a.npy": lambda path, **k: MODEL | NpySink(path, infos=True, **k),
    "pictures": lambda path, **k: ImageSink(path, **k),
    "a.mp4": lambda path, **k: VideoSink(path, **k),
    "a.mkv": lambda path, **k: VideoSink(path, **k),
    "a.webm": lambda path, **k: VideoSink(path, options={"cpu-used": 8}, **k),
}


def frames(count):
    for n in range(count):
        info = FrameInfo(source="cam", index=n, time=n / 10, width=32, height=32)
        yield noise_frame(32, 32, n, info=info)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines(True) if line.endswith("\n")]


def stored_times(path, suffix):
    """Read the results with other libraries, and return their times."""
    if path.suffix == "":
        records = lines(path / f"index.jsonl{suffix}")
        for record in records:
            with Image.open(path / record["file"]) as image:
                image.load()
        return [record["time"] for record in records]
    file = path.with_name(path.name + suffix)
    if path.suffix == ".npy":
        records, rows = lines(path.with_name(f"{path.name}.jsonl{suffix}")), np.load(file)
        assert len(rows) <= len(records) <= len(rows) + 1
        return [record["time"] for record in records[: len(rows)]]
    if path.suffix == ".jsonl":
        return [record["time"] for record in lines(file)]
    times = []
    with av.open(str(file)) as container:
        try:
            times += (picture.time for picture in container.decode(video=0))
        except av.InvalidDataError:
            assert suffix
    return [round(time - times[0], 3) for time in times]


def kept_as(path, number):
    if path.suffix == "":
        return path / f"unfinished-{number}"
    return path.with_name(f"a.unfinished-{number}{path.suffix}")


def assert_partial(path, least, most):
    assert not (path / "index.jsonl" if path.is_dir() else path).exists()
    assert not path.with_name(f"{path.name}.jsonl").exists()
    times = stored_times(path, ".partial")
    assert least <= len(times) <= most
    assert times[:least] == [n / 10 for n in range(least)]


@pytest.mark.parametrize("name", SINKS)
async def test_an_error_or_a_cancel_leaves_all_results_in_a_partial_file(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(Boom):
        await (Source(then_failing(frames(25))) | SINKS[name](path)).run()
    assert_partial(path, 25, 25)
    async with (Source(then_silent(frames(12))) | SINKS[name](path)).open() as run:
        await until(lambda: run.stats().stages[-1].consumed == 12)
    assert_partial(path, 12, 12)
    await (Source(frames(5)) | SINKS[name](path)).run()
    with pytest.raises(OutputExistsError):
        await (Source(frames(3)) | SINKS[name](path)).run()
    assert stored_times(path, "") == [0, 0.1, 0.2, 0.3, 0.4]
    await (Source(frames(2)) | SINKS[name](path, overwrite=True)).run()
    assert stored_times(path, "") == [0, 0.1]
    for number, count in [(1, 25), (2, 12)]:
        assert_partial(kept_as(path, number), count, count)
    left = [each.name for each in tmp_path.rglob("*") if each.is_file()]
    assert len(left) == {"pictures": 3 + 26 + 13, "a.npy": 6}.get(name, 3)


@pytest.mark.parametrize("name", SINKS)
async def test_a_restart_logs_what_it_keeps_and_only_overwrite_erases_it(tmp_path, name, caplog):
    path = tmp_path / name
    taken = kept_as(path, 1)
    taken.parent.mkdir(exist_ok=True)
    taken.write_text("precious")
    for count, overwrite in [(3, False), (4, True), (5, False)]:
        assert not caplog.messages
        with pytest.raises(Boom):
            await (
                Source(then_failing(frames(count))) | SINKS[name](path, overwrite=overwrite)
            ).run()
    (message,) = caplog.messages
    kept = repr(str(kept_as(path, 2))).removesuffix("'")
    assert f"left {str(path)!r} unfinished; its work is kept as {kept}" in message
    assert_partial(kept_as(path, 2), 4, 4)
    assert_partial(path, 5, 5)
    assert taken.read_text() == "precious"


CHILD = """
import anyio, signal, sys
from pathlib import Path
from streamkit import Source
from tests.stages.sinks.test_results_and_pictures import SINKS, frames
from tests.support.parts import then_silent, until
from tests.support.systems import die

async def main(path, ending):
    sink = SINKS[path.name](path)
    if ending == "full":
        import resource
        limit = 8000 if path.suffix == "" else 40_000
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        await (Source(frames(2000)) | sink).run()
    async with (Source(then_silent(frames(150))) | sink).open() as run:
        await until(lambda: run.stats().stages[-1].consumed == 150)
        die()

anyio.run(main, Path(sys.argv[1]), sys.argv[2])
"""


@pytest.mark.parametrize("ending", ["full", "kill"])
@pytest.mark.parametrize("name", SINKS)
@pytest.mark.sweep
def test_a_full_disk_or_a_kill_leaves_a_readable_partial_file(tmp_path, name, ending):
    if ending == "full" and IS_WINDOWS:
        pytest.skip("Windows cannot limit the size of a process's files")
    command = [sys.executable, "-B", "-c", CHILD, tmp_path / name, ending]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if ending == "kill":
        assert result.returncode == KILLED, result.stderr
        is_video = name in ("a.mp4", "a.mkv", "a.webm")  # its encoder holds some frames
        assert_partial(tmp_path / name, 50 if is_video else 150, 150)
    else:
        assert "File too large" in result.stderr
        assert ".partial'" in result.stderr
        assert_partial(tmp_path / name, 10, 1999)


async def test_json_lines_are_strict_json_with_names_as_text(tmp_path):
    info = FrameInfo(source='a"\n\udcff\u2028', index=None, time=0.5, width=1, height=1)
    items = [{"frame": info, 1: np.array([1.5, np.nan], np.float16)}, [np.int8(3), -np.inf], ("x",)]
    await (Source(items) | JsonLinesSink(tmp_path / "a")).run()
    assert (tmp_path / "a").read_bytes().isascii()
    assert lines(tmp_path / "a") == [
        {"frame": {"source": info.source, "index": None, "time": 0.5}, "1": [1.5, None]},
        3,
        None,
        ["x"],
    ]
    (batch,) = await (Source(frames(1)) | MODEL).collect()
    await (Source([batch]) | JsonLinesSink(tmp_path / "b")).run()
    outputs = {"output": batch.outputs["output"][0].tolist()}
    assert lines(tmp_path / "b") == [{"source": "cam", "index": 0, "time": 0, "outputs": outputs}]
    with pytest.raises(InputError, match="cannot write a set"):
        await (Source([{1}]) | JsonLinesSink(tmp_path / "c")).run()


async def test_npy_takes_one_output_and_infos_only_from_batches(tmp_path):
    two = (
        Source(lambda: frames(2)) | Resize(4, 4) | Format() | Infer(lambda a: (a[:, 0], a[:, 0, 0]))
    )
    await (two | NpySink(tmp_path / "a.npy", output="output_1")).run()
    assert np.load(tmp_path / "a.npy").shape == (2, 3)
    with pytest.raises(InputError, match=r"output= must name one of \['output_0', 'output_1'\]"):
        await (two | NpySink(tmp_path / "b.npy")).run()
    with pytest.raises(InputError, match="needs batches"):
        await (Source([np.zeros((1, 2))]) | NpySink(tmp_path / "c.npy", infos=True)).run()


@pytest.mark.parametrize(("suffix", "error"), [("png", 0.51), ("jpg", 3)])
async def test_images_have_the_frames_colours_and_spare_other_files(tmp_path, suffix, error):
    frame = flat_frame(33, 17, 90, 100, 190, color_matrix="bt709")
    (tmp_path / "notes.txt").touch()
    await (Source([frame]) | ImageSink(tmp_path, format=suffix, overwrite=True)).run()
    with Image.open(tmp_path / f"frame_000000.{suffix}") as image:
        assert (
            reference.largest_error(np.asarray(image), reference.to_rgb(frame.y, frame.uv, "bt709"))
            < error
        )
    assert (tmp_path / "notes.txt").exists()
    (tmp_path / "index.jsonl").unlink()
    with pytest.raises(OutputExistsError, match="frame_000000"):
        await (Source([frame]) | ImageSink(tmp_path)).run()


async def test_a_higher_quality_gives_a_larger_and_closer_jpeg(tmp_path):
    frame, sizes, errors = noise_frame(64, 64), [], []
    for quality in (20, 60, 95):
        await (Source([frame]) | ImageSink(tmp_path / str(quality), quality=quality)).run()
        with Image.open(path := tmp_path / str(quality) / "frame_000000.jpg") as image:
            errors.append(abs(np.asarray(image).astype(int) - frame.to_rgb()).mean())
        sizes.append(path.stat().st_size)
    assert sizes[0] < sizes[1] < sizes[2]
    assert errors[0] > errors[1] > errors[2]
    for keywords in ({"quality": 101}, {"quality": 50, "format": "png"}):
        with pytest.raises(ArgumentError, match=r"ImageSink: .*quality"):
            ImageSink(tmp_path, **keywords)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
async def test_a_video_keeps_its_timing_and_tags(tmp_path, name):
    tags = "colormatrix=bt709:colorprim=bt2020:transfer=smpte2084:fullrange=on:sar=2/1"
    source = write_clip(
        tmp_path / "in.mkv", times=[100, 140, 500, 533, 2900, 2940], **{"x264-params": tags}
    )
    await (Decode(source, tone_map=False) | VideoSink(tmp_path / name)).run()

    def facts(frame):
        info = frame.info
        colours = frame.color_matrix, frame.color_range, info.color_transfer, info.color_primaries
        return number_of(frame), info.time, info.pixel_aspect * frame.width, *colours

    before, after = [
        list(map(facts, await Decode(p, tone_map=False).collect()))
        for p in (source, tmp_path / name)
    ]
    assert after == before
    assert before[4][1:] == (2.8, 128, "bt709", "full", "smpte2084", "bt2020")
    raw = ffmpeg("-i", tmp_path / name, "-vsync", 0, "-f", "rawvideo", "-pix_fmt", "gray", "-")
    assert len(raw) == 6 * (128 if name == "a.webm" else 64) * 48


async def test_later_frames_take_the_first_ones_size_and_colours(tmp_path):
    first = flat_frame(33, 17, 90, 100, 190)
    second = flat_frame(64, 64, 90, 100, 190, color_matrix="bt709", color_range="full")
    await (Source([first, second]) | VideoSink(tmp_path / "a.mkv", codec="ffv1")).run()
    stored = await Decode(tmp_path / "a.mkv").collect()
    assert [(frame.width, frame.height) for frame in stored] == [(34, 18)] * 2
    for frame, given in zip(stored, (first, second), strict=True):
        assert abs(frame.to_rgb()[5, 5].astype(int) - given.to_rgb()[5, 5]).max() <= 2


async def test_what_a_video_sink_refuses(tmp_path):
    clip = write_clip(tmp_path / "in.mp4", 3)
    for source, keywords, message in [
        (Merge(Decode(clip), Decode(clip)), {}, "takes one source"),
        (Source([]), {}, "no frame"),
        (Decode(clip), {"options": {"preset": "hasty"}}, "cannot start libx264"),
    ]:
        with pytest.raises(InputError, match=message):
            await (source | VideoSink(tmp_path / "a.mp4", **keywords)).run()
    for path, codec in [("a.avi", None), ("a.mp4", "aac"), ("a.mp4", "nothing")]:
        with pytest.raises(ArgumentError, match="VideoSink: "):
            VideoSink(path, codec=codec)


@pytest.mark.parametrize("matrix", ["bt601", "bt2020", "ycgco"])
@pytest.mark.parametrize("levels", ["limited", "full"])
def test_a_picture_survives_the_trip_through_a_frame(matrix, levels):
    frame = noise_frame(13, 9, color_matrix=matrix, color_range=levels)
    blocks = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    picture = blocks.repeat(2, 0).repeat(2, 1)[:9, :13]
    drawn = frame.with_rgb(picture)
    assert drawn.info is frame.info
    assert reference.largest_error(drawn.to_rgb(), picture) <= 2
    with pytest.raises(InputError, match="with_rgb: needs uint8"):
        frame.with_rgb(picture[1:])
