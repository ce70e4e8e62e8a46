"""`VideoReader.cut` and `keyframes`, as the ffmpeg program and OpenCV judge them."""

import io
import os
import random

import numpy as np
import pytest

from stages import AsyncVideoReader, OutputExistsError, Resize, TruncatedError, VideoReader
from streamkit import ArgumentError
from tests.stages.sinks.recordings import checksums, ffprobe, stored
from tests.support.clips import CODINGS, read_plainly, write_moving
from tests.support.films import CLOSED, assert_plays, by_opencv, facts, raw_frames, write_film
from tests.support.media import ffmpeg


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return write_film(tmp_path_factory.mktemp("films") / "in.mp4", 150)


def cut(source, *arguments, **keywords):
    with VideoReader(source, threads=1) as video:
        return video.cut(*arguments, **keywords)


@pytest.mark.parametrize("ending", ["mp4", "mov", "mkv"])
def test_a_range_of_whole_gops_is_copied_with_its_sound(tmp_path, film, ending):
    result = cut(film, path := tmp_path / f"a.{ending}", 3, 5)
    assert (result.path, result.start, result.end, result.frames) == (path, 3, 5, 50)
    assert (result.copied, result.reason) == (True, None)
    assert result.sound == ("converted" if ending == "mkv" else "copied")
    assert stored([path]) == stored([film])[75:125]
    assert_plays(path, range(75, 125))
    assert by_opencv(path) == (list(range(75, 125)), 25)
    assert ending == "mkv" or facts(path)["file"]["duration"] == "2.000000"


@pytest.mark.parametrize("ending", ["mp4", "webm"])
def test_any_other_range_is_coded_again_and_hides_nothing(tmp_path, film, ending):
    with VideoReader(film, transform=Resize(8, 8)) as video:
        result = video.cut(path := tmp_path / f"a.{ending}", start=1.5, end=2.5)
    assert (result.start, result.end, result.frames, result.copied) == (1.52, 2.52, 25, False)
    assert_plays(path, range(38, 63))
    assert len(stored([path])) == 25
    assert len(stored([path], "audio")) <= 52


def test_widening_moves_only_the_ends_that_need_it(tmp_path, film):
    for start, end, expected in [(1.5, 2.5, (25, 63)), (1.5, 2.45, (25, 75)), (2, 2.45, (50, 75))]:
        result = cut(film, tmp_path / "a.mp4", start, end, widen=True, overwrite=True)
        assert (result.copied, round(25 * result.start), round(25 * result.end)) == (
            True,
            *expected,
        )
        assert_plays(tmp_path / "a.mp4", range(*expected))


def test_trimming_gives_up_only_what_lets_the_rest_be_copied(tmp_path, film):
    for start, end, how, expected in [
        (1, 3, {"trim": 0.5}, (True, 25, 75)),
        (0.8, 2.5, {"trim": 0.2}, (True, 25, 63)),
        (1, 2.45, {"trim": 0.2}, (True, 25, 60)),
        (0.7, 2.45, {"trim": 0.2}, (False, 18, 62)),
        (1, 2.45, {"trim": 0.03}, (False, 25, 62)),
        (0.8, 0.9, {"trim": 5}, (False, 20, 23)),
        (0.8, 2.5, {"trim": 0.2, "codec": "libx264"}, (False, 20, 63)),
    ]:
        result = cut(film, tmp_path / "a.mp4", start, end, overwrite=True, **how)
        assert (result.copied, round(25 * result.start), round(25 * result.end)) == expected
        assert_plays(tmp_path / "a.mp4", range(*expected[1:]))


NEVER_COPIED = ("h264.avi", "open.avi", "raw.h264", "open.h264", "mpeg4.avi")
NEVER_COPIED += ("refresh.mp4", "interlaced.ts", "ffv1.mkv", "wmv.asf")


@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.slow
def test_random_cuts_of_every_coding_have_exactly_their_frames(tmp_path, name):
    source, rng = write_moving(tmp_path / name), random.Random(name)
    whole, sums = read_plainly(source, 25), checksums(source)
    with VideoReader(source, threads=1) as video:
        keyframes = [float(frame.time) for frame in whole if frame.is_key]
        assert name in NEVER_COPIED or video.keyframes() == pytest.approx(keyframes)
        for widen in (False, True, True):
            first, stop = sorted(rng.sample(range(len(whole)), 2))
            times = [video.frames([n]).infos[0].time for n in (first, stop)]
            path = tmp_path / ("a.mkv" if name[:3] == "vp8" else "a.mp4")
            result = video.cut(path, *times, widen=widen, lossless=True, overwrite=True)
            start = video.frames_at([result.start]).infos[0].index
            assert start <= first < stop <= start + result.frames
            assert widen or (start, result.frames) == (first, stop - first)
            assert result.copied or not widen or name in NEVER_COPIED, result.reason
            assert checksums(path) == sums[start : start + result.frames]
            assert len(stored([path])) == result.frames
            assert min(float(packet["pts_time"]) for packet in ffprobe(path)["packets"]) == 0


@pytest.mark.parametrize(("start", "ending"), [(1, "mp4"), (1.2, "mp4"), (1, "mkv")])
def test_rotation_and_hdr_are_kept(tmp_path, start, ending):
    tags = ["-pix_fmt", "yuv420p10le", "-color_trc", "arib-std-b67", "-color_primaries", "bt2020"]
    plain = write_film(
        tmp_path / "plain.mp4", 50, None, [*CLOSED, *tags, "-colorspace", "bt2020nc"]
    )
    ffmpeg("-i", plain, "-c", "copy", "-metadata:s:v", "rotate=90", source := tmp_path / "in.mp4")
    result = cut(source, path := tmp_path / f"a.{ending}", start, lossless=True)
    assert result.copied == ((start, ending) == (1, "mp4"))
    upright = raw_frames(source, "yuv420p10le").reshape(50, -1)
    assert not np.array_equal(upright.ravel(), raw_frames(plain, "yuv420p10le"))
    assert np.array_equal(raw_frames(path, "yuv420p10le"), upright[-result.frames :].ravel())
    video = facts(path)["video"]
    assert (video["color_transfer"], video["color_space"]) == ("arib-std-b67", "bt2020nc")


def test_frames_that_the_source_hides_do_not_come_along(tmp_path, film):
    ffmpeg("-ss", 0.4, "-i", film, "-c", "copy", trimmed := tmp_path / "trimmed.mp4")
    assert not cut(trimmed, tmp_path / "a.mp4", 0, 1.6).copied
    assert_plays(tmp_path / "a.mp4", range(10, 50))
    assert len(stored([tmp_path / "a.mp4"])) == 40


def test_a_change_of_size_within_the_range_is_coded_again(tmp_path):
    sizes = [(96, 64), (96, 64), (192, 128), (96, 64)]
    parts = [
        write_film(tmp_path / f"{n}.ts", 25, size=s, first=25 * n) for n, s in enumerate(sizes)
    ]
    (source := tmp_path / "in.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert cut(source, tmp_path / "a.mp4", 1, 4).reason == "its size or its coding changes"
    assert_plays(tmp_path / "a.mp4", range(25, 100))


async def test_the_async_reader_cuts_to_a_binary_file(tmp_path, film):
    async with AsyncVideoReader(film) as video:
        assert await video.keyframes() == [0, 1, 2, 3, 4, 5]
        result = await video.cut(buffer := io.BytesIO(), 5, 99, format="mp4", audio=False)
    assert (result.path, result.end, result.sound) == (None, 6, None)
    (tmp_path / "a").write_bytes(buffer.getvalue())
    assert_plays(tmp_path / "a", range(125, 150), with_sound=False)


def test_what_it_refuses(tmp_path, film):
    path = tmp_path / "a.mp4"
    for times, error, message in [
        ((2, 1), ArgumentError, "in that order"),
        ((7,), IndexError, "frames start from 0 to 5.96 s"),
        ((1.01, 1.02), IndexError, "its next frame is at 1.04 s"),
    ]:
        with pytest.raises(error, match=message):
            cut(film, path, *times)
    with pytest.raises(OutputExistsError):
        cut(film, film)
    whole = write_film(tmp_path / "whole.mkv").read_bytes()
    with pytest.raises(TruncatedError):
        cut(whole[: len(whole) // 2], path, 1)
    assert os.listdir(tmp_path) == ["whole.mkv"]
