"""Every way to sample, in every coding, against a plain loop that decodes everything."""

import random

import anyio
import pytest

from stages import Decode
from streamkit import Device
from tests.stages.reader.support import work  # noqa: F401
from tests.support.clips import (
    CODINGS,
    Unseekable,
    digest,
    read_plainly,
    remux,
    select,
    write_moving,
)
from tests.support.media import ffmpeg, real_video

WAYS = [
    {},
    {"fps": 1},
    {"fps": 7},
    {"start": 1.3},
    {"start": 1.9, "end": 3.05},
    {"start": 3.96},
    {"every": 5},
    {"every": 45, "start": 0.2},
    {"keyframes": True},
    {"keyframes": True, "fps": 1, "start": 0.1},
    {"count": 1},
    {"count": 3},
    {"count": 8},
    {"count": 4, "start": 1, "end": 3},
    {"count": 3, "keyframes": True},
    {"count": 500},
    {"times": [3.7, 0.44, 0.47, 0.48, 99]},
    {"times": []},
    {"indices": [97, 3, 3, 48, 500]},
    {"indices": range(0, 100, 6), "start": 1, "end": 3, "keyframes": True},
    {"indices": []},
]


def check(path, shown, way, threads=2, *, indexed=True):
    frames = anyio.run(Decode(path, **way).collect, Device(threads=threads))
    expected = select(shown, **way)
    assert [(f.info.time, digest(f)) for f in frames] == [
        (float(f.time), f.digest) for f in expected
    ], (way, threads)
    for frame, wanted in zip(frames, expected, strict=True):
        assert frame.info.index in ((wanted.index,) if indexed else (wanted.index, None)), way
    return frames


@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.sweep
def test_each_way_gives_what_a_full_read_would_with_any_threads(tmp_path, name):
    path = write_moving(tmp_path / name)
    shown = read_plainly(path, rate=25)
    assert len(shown) == 100
    for n, way in enumerate(WAYS):
        if not (name == "refresh.mp4" and "keyframes" in way):  # it has only starts of a refresh
            check(path, shown, way, threads=(1, 2, 5)[n % 3])
    for threads in (2, 3, 64):
        check(path, shown, {}, threads)


@pytest.mark.parametrize("name", CODINGS)
def test_a_stream_gives_the_frames_that_its_file_does(tmp_path, name):
    muxer = {"movflags": "faststart"} if name.endswith("mp4") else {}
    path = write_moving(tmp_path / name, frames=40, **muxer)
    check(Unseekable(path.read_bytes()), read_plainly(path, rate=25), {})


@pytest.mark.parametrize("name", ["h264.mp4", "open.mp4", "hevc-open.mkv", "no-b.mp4", "h264.ts"])
@pytest.mark.sweep
def test_seeded_ways_on_a_long_clip_of_variable_rate(tmp_path, name):
    chance, times = random.Random(name), [700]
    for _ in range(599):
        times.append(times[-1] + chance.choice([40, 40, 40, 80, 200, 1000]))
    path = write_moving(tmp_path / name, size=(64, 64), times=times)
    shown, unknown = read_plainly(path), 0
    for _ in range(25):
        start = chance.randrange(1400) / 10
        way = chance.choice([{}, {"start": start}, {"start": start, "end": start + 45}])
        way |= chance.choice(
            [
                {"fps": chance.choice([0.02, 0.1, 0.5])},
                {"every": chance.choice([30, 101, 250])},
                {"count": chance.randrange(1, 9)},
                {"times": [chance.randrange(14000) / 100 for _ in range(3)]},
            ]
        )
        frames = check(path, shown, way, indexed=not name.endswith("mkv"))
        unknown += sum(frame.info.index is None for frame in frames)
    assert bool(unknown) == name.endswith("mkv")


@pytest.mark.parametrize("name", ["h264.mp4", "open.mp4", "no-b.mp4"])
def test_an_edit_list_hides_frames_from_every_way(tmp_path, name):
    cut = tmp_path / "cut.mp4"
    ffmpeg("-ss", 0.7, "-i", write_moving(tmp_path / name, frames=140), "-c", "copy", cut)
    shown = read_plainly(cut)
    assert len(shown) == 122
    for way in WAYS:
        check(cut, shown, way)


@pytest.mark.parametrize("name", ["h264.ts", "open.ts", "hevc-open.ts", "mpeg2.ts"])
@pytest.mark.parametrize("lost", [5, 9])
@pytest.mark.sweep
def test_a_stream_that_was_joined_late_starts_at_its_first_whole_frame(tmp_path, name, lost):
    whole = write_moving(tmp_path / name, frames=120)
    path = remux(whole, tmp_path / "late.ts", lambda n, _: n >= lost)
    shown = read_plainly(whole)[12:]
    shown = [type(f)(f.index - 12, f.time - shown[0].time, f.is_key, f.digest) for f in shown]
    for way in WAYS:
        check(path, shown, way)


@pytest.mark.parametrize(
    "name",
    [
        "mb_edts.mp4",
        "tc_discard_first_keyframe.mp4",
        "tc_test_non_zero_start.mp4",
        "cn_cars_short.mp4",
        "tc_nasa_13013.mp4",
        "cn_single people(traffic police).mp4",
        "tc_av1_video.mkv",
        "mb_no-initial-keyframe.ts",
    ],
)
@pytest.mark.sweep
def test_real_videos(name):
    path = real_video(f"ordinary/{name}")
    shown = read_plainly(path)
    for way in [{}, {"fps": 0.4}, {"start": 8.1}, {"every": 7}, {"count": 3}, {"keyframes": True}]:
        check(path, shown, way)


SEQUENTIAL = "one-gop open.avi open.h264 refresh interlaced mpeg4.avi ffv1 wmv"


@pytest.mark.parametrize(
    "name", [n for n in CODINGS if not n.startswith(tuple(SEQUENTIAL.split()))]
)
@pytest.mark.sweep
def test_what_is_not_wanted_is_not_decoded(tmp_path, name, work):  # noqa: F811
    path = write_moving(tmp_path / name)
    for way, most in [({"start": 3.9}, 16), ({"count": 2}, 18), ({"end": 0.1}, 6)]:
        work.clear()
        assert anyio.run(Decode(path, **way).collect, Device(threads=1))
        assert work["decoded"] <= most, way
    work.clear()
    keys = anyio.run(Decode(path, keyframes=True).collect, Device(threads=1))
    assert work["decoded"] <= len(keys) * (4 if name in ("h264.avi", "raw.h264") else 1)


def test_frames_that_nothing_refers_to_are_not_decoded(tmp_path, work):  # noqa: F811
    path = write_moving(tmp_path / "h264.mp4")
    assert len(anyio.run(Decode(path, every=12, start=0.4).collect)) == 8
    assert work["decoded"] < 70


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv"])
def test_an_index_is_used_to_pass_over_packets(tmp_path, name, work):  # noqa: F811
    path = write_moving(tmp_path / name, frames=1000, size=(32, 32), rate=5)
    ways = [{"start": 199}, {"times": [100, 190]}, {"fps": 0.01}]
    for way in ways + [{"count": 3}, {"every": 400}, {"indices": [5, 900]}] * name.endswith("mp4"):
        work.clear()
        assert anyio.run(Decode(path, **way).collect)
        assert work["read"] < 150, way
