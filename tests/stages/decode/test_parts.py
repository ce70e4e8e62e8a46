"""A video's parts, against a plain loop that decodes all of it."""

import pickle
import random

import anyio
import pytest

from stages import Decode, TruncatedError
from stages.decode._parts import cuts_of, parts_of
from tests.stages.reader.support import work  # noqa: F401
from tests.support.clips import CODINGS, digest, read_plainly, remux, select, write_moving
from tests.support.media import real_video

WAYS = [
    {},
    {"fps": 0.7},
    {"fps": 7, "start": 0.3},
    {"fps": 100},
    {"start": 0.5, "end": 3.05},
    {"every": 7},
    {"every": 45, "start": 0.2},
    {"keyframes": True},
    {"keyframes": True, "fps": 1, "start": 0.1},
    {"keyframes": True, "every": 3},
    {"times": [3.7, 0.44, 0.97, 0.99, 1, 2.01, 99]},
    {"times": []},
    {"indices": [3, 25, 26, 48, 99]},
]


def read(*videos):
    frames = [frame for video in videos for frame in anyio.run(video.collect)]
    return [(frame.info.index, frame.info.time, digest(frame)) for frame in frames]


def expected(shown, way):
    return [(frame.index, float(frame.time), frame.digest) for frame in select(shown, **way)]


@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.sweep
def test_the_parts_of_each_coding_give_each_frame_once(tmp_path, name):
    path = write_moving(tmp_path / name)
    shown = read_plainly(path, rate=25)
    for way in WAYS:
        if name == "refresh.mp4" and "keyframes" in way:  # it has only starts of a refresh
            continue
        # On a frame, between frames, on a keyframe, and around a part that has no frame.
        parts = parts_of(Decode(path, **way), [1.0, 1.01, 1.02, 1.92, 2.5])
        assert read(*parts) == expected(shown, way), way


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_random_cuts_of_a_long_video_with_uneven_times(tmp_path, suffix):
    chance = random.Random(8)
    times = [0]
    for _ in range(299):
        times.append(times[-1] + chance.choice([20, 40, 40, 333, 2100]))
    path = write_moving(tmp_path / f"h264.{suffix}", times=times)
    shown = read_plainly(path)
    for _ in range(15):
        way = chance.choice([{}, {"fps": chance.choice([0.1, 0.5, 3])}, {"every": 11}])
        cuts = sorted(chance.sample(times[1:], 2) + chance.sample(range(1, times[-1]), 2))
        parts = parts_of(Decode(path, **way), [cut / 1000 for cut in cuts])
        assert read(*parts) == expected(shown, way), (way, cuts)


@pytest.mark.parametrize("way", [{}, {"fps": 2}, {"every": 3}])
def test_a_late_part_of_an_mp4_reads_and_decodes_little_else(tmp_path, work, way):  # noqa: F811
    path = write_moving(tmp_path / "h264.mp4", frames=1000)
    assert read(parts_of(Decode(path, **way), [39.0])[1])
    assert work["read"] + work["decoded"] < 200


def test_cuts_are_even_and_only_where_they_save_work(tmp_path):
    path = write_moving(tmp_path / "h264.mp4")
    assert cuts_of(Decode(path), 1.1) == [1, 2, 3]
    assert cuts_of(Decode(path, start=1, end=3), 1) == [2]
    assert cuts_of(Decode(path.read_bytes()), 2) == [2]
    (tmp_path / "text.mp4").write_text("no video")
    for video, seconds in [
        (Decode(path), 4),
        (Decode(path), 0.3),  # shorter than a GOP
        (Decode(path, count=50), 1),
        (Decode(tmp_path / "absent.mp4"), 1),
        (Decode(tmp_path / "text.mp4"), 1),
        *(
            (Decode(write_moving(tmp_path / name)), 1)
            for name in ("one-gop.mp4", "refresh.mp4", "wmv.asf", "raw.h264")
        ),
    ]:
        assert cuts_of(video, seconds) == [], video


def test_frames_before_the_first_keyframe_are_counted_by_the_first_part_alone(tmp_path):
    whole = write_moving(tmp_path / "h264.ts")
    joined = Decode(remux(whole, tmp_path / "late.ts", lambda n, _: n >= 5))
    lost = anyio.run(joined.run).stages[0].failed
    assert lost == 7
    assert [anyio.run(part.run).stages[0].failed for part in parts_of(joined, [2])] == [lost, 0]


def test_the_parts_past_a_cut_in_the_file_fail(tmp_path):
    path = write_moving(tmp_path / "h264.mp4", frames=500, movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    first, *others = parts_of(Decode(path), cuts_of(Decode(path), 7))
    assert len(read(first)) == 167
    assert len(others) == 2
    for part in others:
        with pytest.raises(TruncatedError):
            read(part)


@pytest.mark.parametrize(
    "name", ["mb_edts.mp4", "tc_nasa_13013.mp4", "tc_test_non_zero_start.mp4", "tc_av1_video.mkv"]
)
def test_real_videos(name):
    for way in ({"fps": 3}, {"every": 17}):
        video = Decode(real_video(f"ordinary/{name}"), end=4, **way)
        assert read(*parts_of(video, [0.4, 1.5, 3])) == read(video)


def test_a_decode_can_be_pickled(tmp_path):
    path = write_moving(tmp_path / "h264.mp4", frames=10)
    for video in (Decode(path, every=3), Decode(path.read_bytes(), every=3)):
        assert read(pickle.loads(pickle.dumps(video))) == read(video) != []
