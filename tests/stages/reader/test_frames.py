"""Any frames, in any order, against a whole read."""

import random

import numpy as np
import pytest
from PIL import Image

from stages import DecodeError, Format, Resize, VideoReader
from streamkit import ArgumentError, InputError
from tests.stages.decode.test_decode import samples
from tests.stages.reader.support import RGB, assert_random_reads, assert_same, whole_read
from tests.support import oddities
from tests.support.clips import (
    CODINGS,
    overwrite,
    packet_places,
    remux,
    write_moving,
)
from tests.support.media import ffmpeg, real_video
from tests.support.reference import psnr

SMALL = Resize(48, 32, batch_size=16) | RGB


def check(path, stages=None, rounds=8):
    whole = whole_read(path, stages or RGB)
    for threads in (1, 3):
        with VideoReader(path, threads=threads, transform=stages) as video:
            assert_random_reads(video, whole, f"{path.name} {threads}", rounds)
            assert len(video) == len(whole)
    with VideoReader(path, transform=stages) as video:
        assert len(video) == len(whole)
        assert_same(video.frames(slice(None)), whole)


@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.sweep
def test_every_coding(tmp_path, name):
    # An MP4 of this length is read by its table.
    check(write_moving(tmp_path / name, frames=280 if name.endswith("mp4") else 70, size=(64, 64)))


@pytest.mark.parametrize("name", samples())
@pytest.mark.sweep
def test_real_videos(name):
    path = real_video(name)
    if name.endswith((".mp3", ".flac")):
        with pytest.raises(DecodeError, match="it has no video stream"):
            VideoReader(path)
    elif name.endswith("annex-b.mp4"):  # It is cut short.
        with VideoReader(path, transform=SMALL) as video:
            assert_same(video.frames(range(5)), whole_read(path, SMALL)[:5])
    else:
        check(path, SMALL, rounds=2)


def edited(folder, name):
    source = write_moving(folder / name, frames=330, size=(64, 64))
    ffmpeg("-ss", 0.7, "-i", source, "-t", 11, "-c", "copy", folder / "edited.mp4")
    return folder / "edited.mp4"


def uneven(folder, name):
    chance, times = random.Random(name), [700]
    for _ in range(299):
        times.append(times[-1] + chance.choice([40, 40, 40, 80, 200, 1000]))
    return write_moving(folder / name, size=(64, 64), times=times)


def twice(folder, name):
    (folder / "twice.ts").write_bytes(2 * write_moving(folder / name, frames=50).read_bytes())
    return folder / "twice.ts"


def joined_late(folder, name):
    whole = write_moving(folder / name, frames=300, size=(64, 64))
    return remux(whole, whole.with_stem("late"), lambda n, _: n >= 5)


def fragmented(folder, flags):
    source = write_moving(folder / "h264.mp4", frames=300, size=(64, 64))
    ffmpeg("-i", source, "-c", "copy", "-movflags", flags, folder / "fragments.mp4")
    return folder / "fragments.mp4"


def strayed(folder, name):
    def spoil(n, packet):
        packet.dts -= 9 * packet.duration
        packet.pts += int({16: 2.5, 29: -2}.get(n, 0) * packet.duration)
        return True

    return remux(write_moving(folder / name, frames=60), folder / "strayed.mp4", spoil)


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (edited, "h264.mp4"),
        (edited, "open.mp4"),
        (uneven, "open.mp4"),
        (uneven, "h264.mkv"),
        (twice, "open.ts"),
        (joined_late, "open.ts"),
        (joined_late, "open.mp4"),
        (fragmented, "frag_keyframe+empty_moov"),
        (fragmented, "frag_keyframe+dash+global_sidx"),
        (strayed, "h264.mp4"),
        (strayed, "no-b.mp4"),
        (oddities.two_edits, "open.mp4"),
        (oddities.hidden_frames, "webm"),
        (oddities.hidden_frames, "mp4"),
        (oddities.spliced_hevc, "mp4"),
        (lambda folder, first: oddities.new_headers_once(folder, "mp4", first), False),
        (lambda folder, first: oddities.new_headers_once(folder, "mkv", first), True),
        (lambda folder, _: oddities.moved_pid(folder)[0], "moved"),
        (lambda folder, name: oddities.rotated_by_sei(write_moving(folder / name)), "h264.ts"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.sweep
def test_unusual_files(tmp_path, make, argument):
    check(make(tmp_path, argument))


def test_the_pixels_are_ffmpegs(clip):
    options = ["-sws_flags", "neighbor+accurate_rnd+full_chroma_int", "-pix_fmt", "rgb24"]
    raw = np.frombuffer(ffmpeg("-i", clip, *options, "-f", "rawvideo", "-"), np.uint8)
    theirs = raw.reshape(100, 64, 96, 3)
    with VideoReader(clip) as video:
        assert (video[57].dtype, video[57].shape) == (np.uint8, (64, 96, 3))
        assert psnr(video[57], theirs[57]) > 44 > psnr(video[58], theirs[57])
        assert psnr(video[90:10:-7], theirs[90:10:-7]) > 44


@pytest.mark.parametrize(
    "part",
    [
        np.s_[:],
        np.s_[:0],
        np.s_[5:2],
        np.s_[-3:],
        np.s_[::-9],
        np.s_[95:999],
        np.s_[200:],
        np.s_[:-98],
    ],
    ids=str,
)
def test_a_slice_selects_as_from_a_list(clip, whole, part):
    with VideoReader(clip) as video:
        assert_same(video.frames(part), whole[part])
        assert video[part].shape == (len(whole[part]), 64, 96, 3)


def test_indices_of_any_integer_type_and_iteration(clip, whole):
    with VideoReader(clip) as video:
        assert_same(video.frames(np.array([90, 3, 3, -1])), [whole[n] for n in (90, 3, 3, 99)])
        assert np.array_equal(video[np.int16(-100)], whole[0][2])
        assert np.array_equal(list(video), [row for *_, row in whole])
        for bad in ([1.5], 3, [True], "ab", np.zeros((2, 2), int)):
            with pytest.raises(
                ArgumentError, match="VideoReader: indices must be a list of integers"
            ):
                video.frames(bad)
        for bad in (1.5, [1, 2], np.arange(2)):
            with pytest.raises(TypeError, match="takes an index or a slice"):
                video[bad]


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "ffv1.mkv"])
def test_what_is_out_of_range_gives_the_range(tmp_path, name):
    with VideoReader(write_moving(tmp_path / name, frames=300, size=(32, 32))) as video:
        for index in (300, -301, 10**30):
            with pytest.raises(
                IndexError, match=f"index {index} .*{name}.* 300 frames, from 0 to 299"
            ):
                video.frames([3, index])
        for time in (12, -0.1, 1e300):
            with pytest.raises(IndexError, match=r"out of range .* it ends at 12 s"):
                video.frames_at([1, time])
        with pytest.raises(IndexError, match=r"at or after 11.97 s .* from 0 to 11.96 s"):
            video.frames_at([11.97], match="after")
        assert video.frames_at([11.999]).infos[0].index == 299


@pytest.mark.parametrize("name", ["open.mp4", "h264.mkv", "ffv1.mkv"])
def test_each_way_to_match_a_time(tmp_path, name):
    path = uneven(tmp_path, name)
    starts = np.array([time for _, time, _ in whole_read(path)])
    chance = np.random.default_rng(0)
    times = [
        *chance.uniform(0, starts[-1], 20),
        *(starts[5::40] - 0.0015),
        *(starts[5::40] + 0.0015),
    ]
    wanted = {
        "shown": [np.flatnonzero(starts <= time + 0.002)[-1] for time in times],
        "after": [np.flatnonzero(starts >= time - 0.002)[0] for time in times],
        "nearest": [np.abs(starts - time).argmin() for time in times],
    }
    with VideoReader(path) as video:
        for match, indices in wanted.items():
            assert [info.index for info in video.frames_at(times, match=match).infos] == indices
        assert video.frames_at([starts[9] + 0.01], tolerance=0.011).infos[0].index == 9
        with pytest.raises(IndexError, match=r"no frame within 0.009 s"):
            video.frames_at([starts[9] + 0.01], tolerance=0.009)


def test_a_transform_gives_what_the_stages_give(clip):
    own = Resize(40, 30, fit="letterbox") | Format(layout="nchw", mean=0.4, std=0.2)
    others = [Format(color="gray", dtype="float16"), Resize(9, 7, full_chroma=True) | Format()]
    with VideoReader(clip, transform=own) as video:
        for stages in (None, *others, None):
            batch, whole = video.frames([50, 7], transform=stages), whole_read(clip, stages or own)
            assert_same(batch, [whole[50], whole[7]])
        assert (batch.layout, batch.infos[0].geometry.offset_y) == ("nchw", 1)
        assert video.frames([1], transform=Resize(8, 6)).array.dtype == np.uint8
        assert video.frames([]).shape == (0, 3, 30, 40)


def test_frames_of_two_sizes_need_a_resize():
    source = ["-f", "lavfi", "-i", "testsrc2=d=0.4"]
    data = b"".join(ffmpeg(*source, "-s", size, "-f", "h264", "-") for size in ("64x48", "32x32"))
    with VideoReader(data) as video:
        assert (video[3].shape, video[13].shape) == ((48, 64, 3), (32, 32, 3))
        with pytest.raises(InputError, match=r"32x32 and 64x48 cannot share .*transform=Resize"):
            video[:]
        assert_same(video.frames(slice(None), transform=SMALL), whole_read(data, SMALL))


def test_images(tmp_path):
    for n in range(5):
        Image.new("L", (8, 6), 40 * n).save(tmp_path / f"{n + 7}.png")
    with VideoReader(tmp_path / "%d.png") as video:
        assert (len(video), [video[n][0, 0, 0] for n in (3, 1, 4)]) == (5, [120, 40, 160])
    with VideoReader(tmp_path / "8.png") as image:
        assert image[:].shape == (1, 6, 8, 3)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["no-b.mp4", "h264.mp4", "hevc.mp4", "av1.mp4", "vp9.webm"])
@pytest.mark.sweep
def test_a_damaged_gop_fails_only_the_calls_that_need_it(tmp_path, name, threads):
    path = write_moving(tmp_path / name, frames=60)
    whole = whole_read(path)
    offset, size = packet_places(path)[25]
    overwrite(path, offset + 4 * name.endswith("webm"), b"\x7f\xff\xff\xff" * min(size // 4, 8))
    with VideoReader(path, threads=threads) as video:
        for _ in range(2):
            for indices in ([33], range(60), [2, 35, 50]):
                with pytest.raises(DecodeError, match=f"cannot decode .*{name}.* damaged"):
                    video.frames(indices)
                good = [*range(25), *range(36, 60)]
                assert_same(video.frames(good), [whole[n] for n in good])


def test_damage_in_video_that_cannot_be_planned(tmp_path):
    path = write_moving(tmp_path / "interlaced.ts", frames=60)
    whole = whole_read(path)
    offset, _ = packet_places(path)[24]
    overwrite(path, offset + 3 * 188 + 20, bytes(100))
    with VideoReader(path) as video:
        for index in (24, 30):
            with pytest.raises(DecodeError, match="damaged"):
                video[index]
        assert_same(video.frames([50, 23, 36]), [whole[n] for n in (50, 23, 36)])


@pytest.mark.parametrize("name", ["open.mp4", "h264.ts", "hevc-open.mkv", "mpeg4.avi", "wmv.asf"])
def test_seeded_damage_gives_frames_or_our_own_error(tmp_path, name):
    good = write_moving(tmp_path / name, frames=280, size=(64, 64)).read_bytes()
    chance, outcomes = random.Random(name), set()
    for _ in range(15):
        data = bytearray(good[: chance.choice([None, None, chance.randrange(len(good))])])
        for _ in range(chance.choice([1, 3, 40])):
            at = chance.randrange(len(data))
            data[at : at + 8] = chance.randbytes(8)
        try:
            with VideoReader(data, transform=SMALL) as video:
                indices = chance.choices(range(video.info.frame_count or 1), k=4)
                outcomes.add(len(video.frames(indices)))
        except (DecodeError, IndexError) as error:
            assert "'bytes'" in str(error)  # noqa: PT017
            outcomes.add("error")
    assert outcomes - {"error"} == {4}


def test_a_stated_tolerance_is_exact(tmp_path):
    with VideoReader(write_moving(tmp_path / "h264.mp4", 10, rate=30)) as video:
        with pytest.raises(IndexError, match=r"no frame within 0\.0001 s of 0\.0348 s"):
            video.frames_at([0.0348], match="nearest", tolerance=1e-4)
        assert video.frames_at([0.0334], match="nearest", tolerance=1e-4).infos[0].index == 1
        assert video.frames_at([3 * (1 / 30)], tolerance=0).infos[0].index == 3
