"""Recordings are cut by time, and `Recordings` reads them back."""

import os
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

from stages import ClipSink, Decode, Recordings, SegmentSink, SourceNotFoundError
from stages.sinks import _recordings
from streamkit import ArgumentError, Inlet, Source
from tests.stages.sinks.recordings import NOON, checksums, files_in, later, packets_in, stored
from tests.support import oddities
from tests.support.films import (
    CLOSED,
    assert_plays,
    by_opencv,
    facts,
    has_beep,
    listen,
    number_in,
    picture,
    raw_frames,
    watch,
    write_film,
)
from tests.support.media import ffmpeg
from tests.support.parts import then_silent, until


def record(packets, folder, seconds=1):
    stats = (Source(packets) | SegmentSink(folder, seconds=seconds)).run_blocking()["SegmentSink"]
    assert stats.consumed + stats.filtered == len(packets)
    assert stats.filtered <= 2
    return files_in(folder)


def delayed(packets, kind, seconds):
    """Let one kind of packet arrive that much later than the other."""
    clock, arrivals = 0, []
    for packet in packets:
        clock = max(clock, packet.time)
        arrivals.append(clock + seconds * (packet.kind == kind))
    return [packets[n] for n in sorted(range(len(packets)), key=arrivals.__getitem__)]


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return write_film(tmp_path_factory.mktemp("films") / "in.mp4", 100)


@pytest.fixture(scope="module")
def packets(film):
    return packets_in(film)


@pytest.mark.parametrize("case", ["ts", "late sound", "early sound", "g711"])
def test_each_segment_has_the_sound_of_its_pictures(tmp_path, packets, case):
    if case == "ts":
        packets = packets_in(write_film(tmp_path / "a.ts", rate=16000))
    elif case == "g711":
        packets = packets_in(write_film(tmp_path / "a.mov", audio="pcm_alaw", rate=8000))
    else:
        packets = delayed(packets, "audio" if case == "late sound" else "video", 0.7)
    files = record(packets, tmp_path / "out")
    for n, file in enumerate(files):
        assert_plays(file, range(25 * n, 25 * n + 25))
    assert [facts(file)["file"]["duration"] for file in files[:3]] == ["1.000000"] * 3
    cut = Recordings(tmp_path / "out").export("door", NOON, NOON + 4, tmp_path / "all.mp4")
    assert (cut.copied, cut.sound, cut.frames) == (True, "copied", 100)
    assert_plays(tmp_path / "all.mp4", range(100))


GOPS = {
    "open h264": ["-x264-params", "open-gop=1:keyint=25:b-adapt=0:bframes=5:scenecut=0"],
    "open hevc": [
        "-c:v",
        "libx265",
        "-x265-params",
        "log-level=none:keyint=25:min-keyint=25:b-adapt=0:bframes=5:scenecut=0",
    ],
    "intra refresh": ["-x264-params", "intra-refresh=1:keyint=25:scenecut=0"],
    "open mpeg2": ["-c:v", "mpeg2video", "-g", 24, "-bf", 2, "-sc_threshold", 1 << 30],
}


@pytest.mark.parametrize("coding", GOPS)
def test_segments_that_need_their_neighbours_show_every_frame_once(tmp_path, coding):
    film = write_film(tmp_path / "in.mp4", more=GOPS[coding])
    files = record(packets_in(film), tmp_path / "out", seconds=0.9)
    assert len(files) >= 4
    assert checksums(*files) == checksums(film)
    assert [n for file in files for n in by_opencv(file)[0]] == list(range(100))
    ours = [number_in(frame.y) for file in files for frame in Decode(file).collect_blocking()]
    assert ours == list(range(100))
    assert_plays(files[2], watch(files[2]))
    assert "hevc" not in coding or facts(files[0])["video"]["codec_tag_string"] == "hvc1"
    Recordings(tmp_path / "out").export("door", NOON, NOON + 4, tmp_path / "all.mp4")
    assert_plays(tmp_path / "all.mp4", range(100))


@pytest.mark.parametrize("coding", [["-bf", 0], ["-bf", 2], ["-g", 1]], ids=str)
def test_a_pause_before_a_keyframe_does_not_break_the_recording(tmp_path, coding):
    pausing = ["-vf", "select='not(between(n,25,49))'", "-fps_mode", "passthrough"]
    film = write_film(tmp_path / "in.mkv", more=[*CLOSED, *coding, *pausing])
    record(packets_in(film), tmp_path / "out")
    recordings = Recordings(tmp_path / "out")
    assert recordings.spans("door") == [pytest.approx((NOON, NOON + 4), abs=0.002)]
    assert number_in(recordings.frame_at("door", NOON + 1.6).y) == 24
    recordings.export("door", NOON, NOON + 4, path := tmp_path / "all.mp4")
    assert watch(path) == pytest.approx({n: n / 25 for n in [*range(25), *range(50, 100)]})
    assert listen(path) == pytest.approx([n / 25 for n in range(100) if has_beep(n)], abs=0.005)


def test_sound_that_changes_its_format_can_be_decoded(tmp_path):
    parts = [
        write_film(tmp_path / "a.ts", 50),
        write_film(tmp_path / "b.ts", 50, rate=32000, channels=2, first=50),
    ]
    (both := tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    (Source(packets_in(both)) | SegmentSink(tmp_path / "out")).run_blocking()
    assert_plays(*files_in(tmp_path / "out"), range(100))


def test_video_that_mp4_cannot_hold_is_encoded(tmp_path):
    film = write_film(tmp_path / "in.mov", 50, more=["-c:v", "rawvideo", "-pix_fmt", "uyvy422"])
    for n, file in enumerate(record(packets_in(film), tmp_path / "out")):
        assert_plays(file, range(25 * n, 25 * n + 25))
    assert n == 1


def test_a_crop_that_only_the_container_states_is_kept(tmp_path):
    cropped = oddities.with_clean_aperture(write_film(tmp_path / "in.mp4", 25), 8, 4, 48, 32)
    (file,) = record(packets_in(cropped), tmp_path / "out")
    assert (facts(file)["video"]["width"], facts(file)["video"]["height"]) == (48, 32)
    expected = np.stack([picture(n)[4:36, 8:56, 1] for n in range(25)]).ravel()
    assert abs(raw_frames(file, "gray") - expected.astype(int)).mean() < 4


def test_the_first_file_of_a_connection_is_not_named_late(tmp_path, packets):
    """Until a frame has come early, nothing tells that the keyframe was held back for B-frames."""
    first = next(n for n, packet in enumerate(packets) if packet.kind == "video")
    late = [replace(p, wall_time=p.wall_time + 0.2 * (n <= first)) for n, p in enumerate(packets)]
    assert [file.name[17:23] for file in record(late, tmp_path)] == [f"0{n}.000" for n in range(4)]


async def test_a_clip_has_the_sound_of_its_pictures(tmp_path, packets):
    clips = ClipSink(tmp_path, before=0.5, after=0.46, lag=99)
    async with (Source(then_silent(delayed(packets, "audio", 0.7))) | clips).open() as run:
        await until(lambda: run.stats()["ClipSink"].entered == len(packets))
        await until(lambda: clips.trigger(replace(packets[0], time=2.5)))
        await run.drain()
    assert_plays(*files_in(tmp_path), range(50, 75))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, packets):
    """Four seconds from noon, and after an outage two more from 12:00:30, at another size."""
    folder = tmp_path_factory.mktemp("recordings")
    large = packets_in(write_film(folder / "large.ts", 50, size=(192, 128), rate=32000, first=700))
    record([*packets, *later(large, 30, connection=1)], folder)
    record(later(packets[:30], 0, source="rtsp://host/Front door"), folder)
    (folder / "door" / "notes.mp4").touch()
    (folder / "empty").mkdir()
    return folder


def test_sources_and_spans(folder):
    recordings = Recordings(folder)
    assert recordings.sources() == ["door", "rtsp://host/Front door"]
    assert recordings.spans("door") == [(NOON, NOON + 4), (NOON + 30, NOON + 32)]
    assert recordings.spans("rtsp://host/Front door")[0].start == NOON


def test_the_frame_at_a_time(folder):
    in_paris = datetime.fromtimestamp(NOON + 31.5, timezone(timedelta(hours=1)))
    for when, number in [
        (NOON, 0),
        (NOON + 1.99, 49),
        (NOON + 2, 50),
        (NOON + 3.99, 99),
        (in_paris, 737),
    ]:
        frame = Recordings(folder).frame_at("door", when)
        assert (number_in(frame.y), frame.info.source) == (number, "door")
    assert frame.info.wall_time == pytest.approx(NOON + 31.48, abs=1e-3)


def test_an_export_is_exact_or_else_widened_and_copied(tmp_path, folder):
    export = Recordings(folder).export
    cut = export("door", NOON + 0.5, NOON + 2.5, tmp_path / "a.mp4")
    assert (cut.copied, cut.start - NOON, cut.end - NOON) == pytest.approx(
        (False, 0.52, 2.52), abs=1e-3
    )
    assert_plays(tmp_path / "a.mp4", range(13, 63))
    assert export("door", NOON + 0.5, NOON + 2.45, tmp_path / "b.mp4", widen=True).copied
    assert_plays(tmp_path / "b.mp4", range(75))
    assert stored([tmp_path / "b.mp4"]) == stored(files_in(folder / "door")[:3])


def test_an_export_goes_across_an_outage_and_a_change_of_size(tmp_path, folder):
    cut = Recordings(folder).export("door", NOON + 3, NOON + 99, path := tmp_path / "a.mp4")
    assert (cut.reason, cut.sound, cut.end) == (
        "its size or its coding changes",
        "converted",
        NOON + 32,
    )
    assert_plays(path, [*range(75, 100), *range(700, 750)])
    assert facts(path)["video"]["width"] == 192


def test_a_time_with_no_recording_names_the_nearest_span(tmp_path, folder):
    recordings = Recordings(folder)
    with pytest.raises(
        IndexError, match=r"no frame at .*12:00:04\.1.* from .*12:00:00\.0.* to .*12:00:04\.0"
    ):
        recordings.frame_at("door", NOON + 4.1)
    with pytest.raises(IndexError, match=r"nearest span is from 2026-03-01T12:00:30\.000\+00:00"):
        recordings.export("door", NOON + 20, NOON + 29, tmp_path / "a.mp4")
    for name in ("yard", "../door", ""):
        with pytest.raises(SourceNotFoundError, match="its sources are 'door'"):
            recordings.spans(name)
    with pytest.raises(SourceNotFoundError, match="no folder"):
        Recordings(tmp_path / "none").sources()
    with pytest.raises(ArgumentError, match="with a time zone"):
        recordings.frame_at("door", datetime.fromtimestamp(NOON, UTC).replace(tzinfo=None))
    assert os.listdir(tmp_path) == []


async def test_a_file_that_is_being_recorded_is_read(tmp_path, packets):
    recordings = Recordings(tmp_path / "out")
    async with (Inlet() | SegmentSink(tmp_path / "out")).open() as run:
        for packet in packets:
            await run.send(packet)
        await until(lambda: len(stored(files_in(tmp_path / "out"))) == 75)
        assert recordings.spans("door") == [(NOON, pytest.approx(NOON + 3, abs=1e-3))]
        assert number_in(recordings.frame_at("door", NOON + 2.9).y) == 72
        recordings.export("door", NOON + 1, NOON + 9, tmp_path / "a.mp4")
        await run.drain()
    assert_plays(tmp_path / "a.mp4", range(25, 75))


def test_clips_that_overlap_segments_repeat_no_frame(tmp_path, folder, film):
    shutil.copytree(folder / "door", tmp_path / "door", ignore=shutil.ignore_patterns("*-0[23].*"))
    ffmpeg(
        "-ss", 1, "-i", film, "-c", "copy", tmp_path / "door" / "2026-03-01T12-00-01.000Z.clip.mp4"
    )
    assert Recordings(tmp_path).spans("door")[0] == (NOON, NOON + 4)
    Recordings(tmp_path).export("door", NOON, NOON + 9, tmp_path / "a.mp4")
    assert_plays(tmp_path / "a.mp4", range(100))


def test_finding_a_range_looks_at_few_files_of_many(tmp_path, folder, monkeypatch):
    (tmp_path / "door").mkdir()
    for minute in range(60):
        shutil.copy(
            files_in(folder / "door")[0],
            tmp_path / "door" / f"2026-03-01T12-{minute:02}-00.000Z.mp4",
        )
    looked, look = [], _recordings.indexed_duration
    monkeypatch.setattr(
        _recordings, "indexed_duration", lambda path: looked.append(path) or look(path)
    )
    assert (
        Recordings(tmp_path).export("door", NOON + 1800, NOON + 1801, tmp_path / "a.mp4").frames
        == 25
    )
    assert len(looked) <= 3


def test_recordings_of_format_version_2_are_read_whole(tmp_path):
    """That release cut sound by its arrival, so some is in the file after its pictures."""
    recordings = Recordings(Path(__file__).parent / "version-2")
    (name,) = recordings.sources()
    assert name.startswith("Front_door--")
    assert recordings.spans(name) == recordings.spans("Front door")
    (span,) = recordings.spans(name)
    assert recordings.export(name, *span, tmp_path / "a.mp4").copied
    assert_plays(tmp_path / "a.mp4", range(75))
