"""What `Decode` refuses, no other way in quietly accepts."""

import random

import av
import numpy as np
import pytest

from stages import (
    Decode,
    DecodeError,
    DecodePackets,
    Demux,
    TruncatedError,
    VideoReader,
    probe,
    video_inputs,
)
from tests.stages.media.codec.test_damage import spoiled
from tests.stages.reader.support import RGB, assert_same, rows_of, whole_read
from tests.support.clips import Unseekable, overwrite, packet_places, remux, write_moving
from tests.support.media import ffmpeg, real_video

MAE = {"video_processor_type": "VideoMAEVideoProcessor"}


@pytest.mark.parametrize("name", ["no-b.mp4", "h264.mkv", "wmv.asf"])
def test_only_answers_that_depend_on_what_was_cut_off_are_errors(tmp_path, name, caplog):
    muxer = {"movflags": "faststart"} if name.endswith("mp4") else {}
    path = write_moving(tmp_path / name, frames=300, size=(64, 64), **muxer)
    whole, data = whole_read(path), path.read_bytes()[: packet_places(path)[48][0]]
    there, seen = len(whole_read(data)), []
    with VideoReader(data) as video:
        for ask in (
            lambda: len(video),
            lambda: video.info,
            lambda: video[-1],
            lambda: video[there],
            lambda: video[40:],
            lambda: video.frames_at([5]),
            lambda: seen.extend(frame for frame in video),
            lambda: probe(data, exact=True),
            lambda: video_inputs(MAE, data, num_frames=2),
        ):
            with pytest.raises(TruncatedError, match="is cut short"):
                ask()
            assert_same(video.frames([40, 2]), [whole[40], whole[2]])
        assert_same(video.frames(slice(30, 40)), whole[30:40])
        assert_same(video.frames_at([whole[len(seen) - 1][1]]), [whole[len(seen) - 1]])
    assert np.array_equal(seen, [row[2] for row in whole[: len(seen)]])
    assert len(seen) >= there - 1 >= 40
    with VideoReader(data, on_damage="skip") as video:
        assert len(video) == probe(data, exact=True, on_damage="skip").frame_count == there
        assert "is cut short" in caplog.text
        with pytest.raises(IndexError, match=f"{there} frames.* is cut short"):
            video[there]
    assert len(video_inputs(MAE, data, num_frames=2, on_damage="skip")["pixel_values"][0]) == 2


def test_a_real_file_that_is_cut():
    with VideoReader(real_video("ordinary/mb_annex-b.mp4")) as video:
        assert video[0].size
        with pytest.raises(TruncatedError, match="after 6 of the 745 frames"):
            len(video)


def test_a_table_that_ffmpeg_gives_up_on(tmp_path):
    path = write_moving(tmp_path / "h264.mp4", 60)
    overwrite(path, path.read_bytes().index(b"stsz") + 16 + 4 * 30, b"\x7f")
    with pytest.raises(TruncatedError, match="after 30 of the 60 frames"):
        Decode(path).run_blocking()
    with VideoReader(path) as video, pytest.raises(TruncatedError):
        len(video)


def test_an_incomplete_last_frame(tmp_path):
    path = write_moving(tmp_path / "no-b.mp4", 60, movflags="faststart")
    offset, size = packet_places(path)[48]
    with VideoReader(path.read_bytes()[: offset + size // 2]) as video:
        assert np.array_equal(video[47], whole_read(path)[47][2])
        with pytest.raises(TruncatedError, match="its last frame is incomplete"):
            video[48]


def test_sound_past_a_cut(tmp_path):
    inputs = ["-f", "lavfi", "-i", "testsrc2=s=64x48:d=6", "-f", "lavfi", "-i", "sine=d=6"]
    ffmpeg(*inputs, "-c:a", "flac", path := tmp_path / "a.mkv")
    data = path.read_bytes()[: path.stat().st_size // 3]
    with VideoReader(data) as video:
        assert video.audio(0, 1).any()
        for stretch in ((), (4, 5), (1, 4)):
            with pytest.raises(TruncatedError):
                video.audio(*stretch)
    with VideoReader(data, on_damage="skip") as video:
        assert not video.audio(4, 5).any()


@pytest.mark.parametrize("name", ["h264.mkv", "h264.flv", "h264.avi"])
def test_a_cut_near_the_end_is_found_and_no_index_is_wrong(tmp_path, name):
    path = write_moving(tmp_path / name)
    whole = whole_read(path)
    for offset, _ in packet_places(path)[-7:]:
        data = path.read_bytes()[:offset]
        for pipeline in (Decode(data), Decode(Unseekable(data)), Demux(data) | DecodePackets()):
            with pytest.raises(TruncatedError):
                pipeline.run_blocking()
        with VideoReader(data, on_damage="skip") as video:
            rows = rows_of(video.frames(slice(84, None))) + whole_read(data)
        assert all(n is None or np.array_equal(row, whole[n][2]) for n, _, row in rows)
        with VideoReader(data) as video:
            for n in range(84, 100):
                try:
                    assert np.array_equal(video[n], whole[n][2])
                except TruncatedError:
                    assert n >= 90


@pytest.mark.parametrize("name", ["no-b.mp4", "h264.mp4", "refresh.mp4"])
def test_skipping_gives_the_frames_that_decode_gives(tmp_path, name):
    path, _ = spoiled(tmp_path, name, 29)
    expected = whole_read(path, on_damage="skip")
    with VideoReader(path) as video, pytest.raises(DecodeError, match="damaged"):
        video[:]
    with VideoReader(path, on_damage="skip") as video:
        assert_same(video.frames(slice(None)), expected)
        assert np.array_equal([frame for frame in video][-20:], [row[2] for row in expected[-20:]])  # noqa: C416
        for lost in {*range(len(video))} - {row[0] for row in expected}:
            assert len(video[lost : lost + 1]) == 0
            with pytest.raises(DecodeError, match="damaged"):
                video.frames([0, lost])
    assert len(expected) < 60


def test_timestamps_that_fall_back_on_the_order_of_storage(tmp_path):
    def flatten(n, packet):
        packet.pts = packet.dts + 3 * packet.duration if n >= 12 else packet.pts
        return True

    path = remux(write_moving(tmp_path / "h264.mp4", 48), tmp_path / "a.mp4", flatten)
    whole = whole_read(path)
    with VideoReader(path) as video:
        for n in reversed(range(len(whole))):
            assert_same(video.frames([n]), [whole[n]])
    assert [row[0] for row in whole_read(path, every=5)] == [*range(0, len(whole), 5)]


def test_packets_that_a_broadcast_has_lost(tmp_path):
    path = write_moving(tmp_path / "h264.ts")
    whole, places, data = whole_read(path), packet_places(path), path.read_bytes()
    data = data[: places[51][0]] + data[places[52][0] :]  # No other frame refers to this one.
    with av.open(Unseekable(data)) as container:
        assert sum(1 for _ in container.decode(video=0)) == 99
    with pytest.raises(DecodeError, match="frames are missing before byte"):
        Decode(data).run_blocking()
    with VideoReader(data) as video:
        for ask in (lambda: len(video), lambda: video[70]):
            with pytest.raises(DecodeError, match="frames are missing"):
                ask()
            assert_same(video.frames([30]), [whole[30]])
    with (Decode(data, name="a", on_damage="skip") | RGB).open_blocking() as run:
        rows = [row for batch in run for row in rows_of(batch)]
    assert (len(rows), run.stats()["Decode(a)"].failed) == (99, 1)
    assert all(n is None or np.array_equal(row, whole[n][2]) for n, _, row in rows)


@pytest.mark.parametrize("name", ["h264.mp4", "h264.ts", "h264.mkv", "vp9.webm"])
def test_after_seeded_damage_an_index_is_one_picture_or_an_error(tmp_path, name):
    good, chance = write_moving(tmp_path / name, 48).read_bytes(), random.Random(name)
    compared = 0
    for _ in range(15):
        data, at = bytearray(good), chance.randrange(len(good) // 8, len(good))
        data[at : at + 8] = chance.randbytes(8)
        try:
            batches = (Decode(data) | RGB).collect_blocking()
            with VideoReader(data) as video:
                for batch in chance.sample(batches, 6):
                    assert_same(video.frames([batch.infos[0].index]), rows_of(batch))
                    compared += 1
        except DecodeError:
            continue
    assert compared
