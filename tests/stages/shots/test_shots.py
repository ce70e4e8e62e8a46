"""`Shots`, on films that the ffmpeg program has edited."""

import dataclasses
import itertools
import json
import pickle
import weakref

import anyio
import numpy as np
import pytest
from PIL import Image

from stages import CallbackSink, Decode, Format, JsonLinesSink, Resize, Shots, VideoReader
from stages.corpus._rows import rows_of
from streamkit import (
    ArgumentError,
    Filter,
    Fork,
    InputError,
    Map,
    Merge,
    Reduce,
    Source,
    UsageError,
)
from tests.support.edits import view, write_edit
from tests.support.media import ffmpeg, flat_frame, real_video, write_colours
from tests.support.parts import assert_balanced

FLASH = "eq=brightness='if(between(n,20,22),{}*(23-n)/3,0)':eval=frame"
PAN = "500*(1-cos(PI*clip((n-15)/14,0,1)))/2"  # It reaches three tenths of the picture a frame.
BLACK, BLUR = "lutyuv=16:128:128", "gblur=sigma=3"


def shots_of(path, **keywords):
    return anyio.run((Decode(path, **keywords) | Shots()).collect)


def starts(shots):
    return [shot.indices.start for shot in shots]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("edits")


@pytest.fixture(scope="module")
def film(folder):
    """It has two cuts, and then a fade through black."""
    shots = view(0, 70), view(1, 9), view(2, then="fade=out:40:10"), view(3, 80, then="fade=in:0:8")
    return write_edit(folder / "film.mp4", *shots)


async def test_each_frame_is_in_one_shot_and_is_counted(film):
    async with (Decode(film, name="film") | Shots()).open() as run:
        shots = [shot async for shot in run]
    edges = [0, 70, 79, 129, 209]
    assert [shot.indices for shot in shots] == [range(*each) for each in itertools.pairwise(edges)]
    assert np.allclose([shot.span for shot in shots], np.transpose([edges[:-1], edges[1:]]) / 25)
    assert {shot.source for shot in shots} == {"film"}
    assert pickle.loads(pickle.dumps(shots)) == shots
    assert_balanced(stats := run.stats(), "Decode")
    assert (stats["Shots"].consumed, stats["Shots"].fused) == (209, 209)


@pytest.mark.parametrize(
    ("shots", "how", "expected"),
    [
        ([view(0), view(1)], {"join": "xfade=fade:duration=0.24:offset=1"}, [28]),
        ([view(0), view(1)], {"join": "xfade=fade:duration=0.96:offset=0.8"}, [32]),
        ([view(0, 90, 0), view(1, 90, 0)], {"join": "xfade=fade:duration=2:offset=1.2"}, [55]),
        ([view(0, then="fade=out:40:10:c=white"), view(1, then="fade=in:0:10:c=white")], {}, [50]),
        ([view(0, then="fade=out:40:10"), view(0, then="fade=in:0:10")], {}, [50]),
        ([view(0), view(0, 10, then=BLACK), view(1)], {}, [55]),
        ([view(0), view(0, 80, then=BLACK), view(1)], {}, [50, 130]),
        ([view(0), view(1)], {"after": "scale=192:72,pad=192:108:0:18"}, [50]),
        ([view(0), view(1)], {"after": "drawbox=10:80:170:16:white:fill"}, [50]),
        ([view(0), view(1)], {"after": "eq=contrast=0.25:brightness=-0.35"}, [50]),
        ([view(0, 22, PAN), view(1)], {}, [22]),
        ([view(0, then=FLASH.format(0.7)), view(1, 1)], {}, [50]),
    ],
    ids=[
        *("short dissolve", "dissolve", "long dissolve", "white", "fade to the same scene"),
        *("short black", "long black", "letterbox", "caption", "dim", "cut in a pan", "last frame"),
    ],
)
def test_what_begins_a_shot(folder, shots, how, expected):
    found = starts(shots_of(write_edit(folder / "edit.mp4", *shots, **how)))
    assert found[1:] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    "shots",
    [
        [view(0, then=FLASH.format(0.4))],
        [view(0, then=FLASH.format(1))],
        [view(0, 20, "0"), view(1, 3), view(0, 20, "0")],
        [view(0, 20, "0"), view(0, 2, then=BLACK), view(0, 20, "0")],
        [view(0, left=PAN)],
        [view(0, left="if(gt(n,20),50,0)")],
        [view(0, then="eq=brightness='if(gt(n,20),0.25,0)':eval=frame")],
        [view(0, then="fade=in:0:15,fade=out:35:14")],
        [view(0, 60, then="gblur=sigma=5:enable='between(n,20,40)'")],
        [view(0, 1)],
    ],
    ids=[
        *("flash", "white flash", "inserted frames", "dropout", "fast pan", "jolt", "lights on"),
        *("fades at the ends", "focus", "one frame"),
    ],
)
def test_what_begins_none(folder, shots):
    assert starts(shots_of(write_edit(folder / "edit.mp4", *shots))) == [0]


def test_flat_colours_are_shots(tmp_path):
    colours = [(200, 20, 20), (20, 20, 200), (90, 90, 90), (170, 170, 170)]
    path = write_colours(tmp_path / "a.mp4", [colour for colour in colours for _ in range(6)])
    assert starts(shots_of(path)) == [0, 6, 12, 18]


@pytest.mark.parametrize(
    ("video", "expected"),
    [
        ("bench/cars-432p.mp4", [0]),  # The camera changes its exposure as cars pass.
        ("ordinary/cn_single people(traffic police).mp4", [0]),
        ("ordinary/tc_nasa_13013.mp4", [0, 164, 240]),  # a dissolve from 148 to 180, and a cut
    ],
)
def test_real_videos(video, expected):
    assert starts(shots_of(real_video(video))) == expected


def test_the_scores_are_those_of_the_pixels_at_any_size_depth_and_range(folder):
    shots = view(0, left="n"), view(1, left="0"), view(2, left="2*n", then=BLUR)
    path = write_edit(folder / "scores.mp4", *shots)
    gray = ffmpeg("-i", path, "-f", "rawvideo", "-pix_fmt", "gray", "-")
    luma = np.frombuffer(gray, np.uint8).reshape(3, 50, 108, 192) / 255
    edges = 4 * luma - sum(np.roll(luma, step, axis) for step in (1, -1) for axis in (2, 3))
    shrunk = [
        Image.fromarray(y).resize((64, 36), Image.BILINEAR)
        for y in luma.reshape(-1, 108, 192).astype("f")
    ]
    small = np.reshape(shrunk, (3, 50, 36, 64))
    expected = {
        "brightness": pytest.approx(luma.mean(axis=(1, 2, 3)), abs=0.005),
        "sharpness": pytest.approx(edges[..., 1:-1, 1:-1].std(axis=(1, 2, 3)), rel=0.2),
        "motion": pytest.approx(25 * abs(np.diff(small, axis=1)).mean(axis=(1, 2, 3)), 0.1, 0.005),
    }
    for n, graph in enumerate(["null", "scale=out_range=full,format=yuv444p10", "scale=576:324"]):
        ffmpeg("-i", path, "-vf", graph, "-c:v", "ffv1", "-an", copy := folder / f"copy-{n}.mkv")
        found = shots_of(copy)
        for name in expected.keys() - {"sharpness"} if n == 2 else expected:
            assert [getattr(shot, name) for shot in found] == expected[name], (graph, name)
        assert found[2].sharpness < found[0].sharpness / 3


async def test_the_shots_do_not_depend_on_fusion_or_on_how_frames_come(folder):
    shots = view(0, 90, then=FLASH.format(1)), view(1, 150, PAN)
    path = write_edit(folder / "mixed.mp4", *shots, join="xfade=fade:duration=2:offset=1.44")
    fused, frames = await (Decode(path) | Shots()).collect(), await Decode(path).collect()
    assert len(fused) == 2
    assert await (Source(frames) | Shots()).collect() == fused
    for frame in frames:
        frame.info = dataclasses.replace(frame.info, wall_time=1000 + frame.info.time)
    live = await (Source(frames) | Shots()).collect()
    assert live == [dataclasses.replace(shot, wall_time=1000 + shot.start) for shot in fused]


async def test_a_live_shot_comes_out_soon_after_its_end_and_no_frame_is_kept(film):
    frames = (await Decode(film).collect())[: 70 + 57]
    for frame in frames:
        frame.info = dataclasses.replace(frame.info, wall_time=0.0)
    frames[100] = frames[100].with_values(mark=(mark := np.zeros(1)))
    early, mark = weakref.ref(mark), None

    async def camera():
        while frames:
            yield frames.pop(0)
        await anyio.sleep_forever()

    async with (Source(camera) | Shots()).open() as run:
        assert (await anext(run)).indices == range(70)
        assert early() is None


async def test_a_fork_takes_frames_for_a_model_from_the_same_pass(film):
    shots, batches = [], []
    model = Filter(lambda frame: frame.info.index % 50 == 0) | Resize(8, 8) | Format()
    branches = Shots() | CallbackSink(shots.append), model | CallbackSink(batches.append)
    await (Decode(film) | Fork(*branches)).run()
    assert starts(shots) == [0, 70, 79, 129]
    assert [batch.infos[0].index for batch in batches] == [0, 50, 100, 150, 200]

    def count(total, _):
        return total + 1

    ((left, right),) = await (
        Decode(film) | Fork(Shots() | Reduce(count, 0), model | Reduce(count, 0))
    ).collect()
    assert (left.value, right.value) == (4, 5)
    with pytest.raises(UsageError, match="end every branch in a sink, or in a Reduce"):
        await (Decode(film) | Fork(Shots() | Map(repr), model)).collect()


async def test_sources_and_repeats_are_kept_apart(film):
    both = await (Merge(Decode(film, name="a"), Decode(film, name="b", end=3)) | Shots()).collect()
    assert [starts(s for s in both if s.source == name) for name in "ab"] == [
        [0, 70, 79, 129],
        [0, 70],
    ]
    frames = await Decode(film, end=1).collect()
    again = [frame.with_values() for frame in frames]
    for frame in again:
        frame.info = dataclasses.replace(frame.info, time=frame.info.time + 9, connection=1)
    shots = await (Source(frames + frames + again) | Shots()).collect()
    assert np.allclose([shot.span for shot in shots], [(0, 1), (0, 1), (9, 10)])


def test_sampled_frames_and_unknown_indices(film):
    assert starts(shots_of(film, every=5, end=4)) == [0, 70, 80]
    (shot,) = anyio.run((Source([flat_frame(4, 4, 235)]) | Shots()).collect)
    assert (shot.indices, shot.brightness, shot.sharpness, shot.motion) == (None, 1, 0, 0)


def test_a_span_cuts_exactly_its_frames(film, tmp_path):
    with VideoReader(film) as video:
        for shot in shots_of(film)[1:]:
            cut = video.cut(tmp_path / "a.mp4", *shot.span, overwrite=True, quality=0)
            assert (cut.start, cut.frames) == (shot.start, len(shot.indices))


async def test_shots_as_lines_and_as_rows(film, tmp_path):
    shots, path = await (Decode(film) | Shots()).collect(), tmp_path / "shots.jsonl"
    await (Source(shots[:2]) | JsonLinesSink(path)).run()
    await (Source(shots) | JsonLinesSink(path, resume=True)).run()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(line["indices"], line["end"]) for line in lines][1:3] == [
        ([70, 79], 3.16),
        ([79, 129], 5.16),
    ]
    assert len(lines) == 4
    (rows,) = rows_of(shots[1])
    assert (rows.indices, rows.times, rows.columns["end"].tolist()) == ([70], [2.8], [3.16])


async def test_bad_input():
    for threshold in (0, 1, "0.5", float("nan")):
        with pytest.raises(ArgumentError, match="Shots: threshold must be between 0 and 1"):
            Shots(threshold=threshold)
    with pytest.raises(InputError, match="Shots: needs a Frame, not int"):
        await (Source([3]) | Shots()).collect()
