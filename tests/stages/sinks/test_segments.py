"""`SegmentSink`: what its files hold, what they are called, and which of them it deletes."""

import errno
import os
import re
from dataclasses import replace

import av
import pytest

from stages import Decode, Demux, SegmentSink
from stages.sinks._mp4_file import Mp4File
from streamkit import ArgumentError, InputError, JointError, Merge, Source
from tests.stages.sinks.recordings import (
    checksums,
    data_of,
    events_of,
    ffprobe,
    files_in,
    later,
    packets_in,
    sample,
    shown,
    stored,
    stored_once,
    write_video,
)
from tests.support.media import ffmpeg, write_clip
from tests.support.parts import Boom, then_failing, then_silent, until


@pytest.fixture(scope="module")
def packets():
    return list(sample())


@pytest.fixture(scope="module")
def silent():
    return list(sample(sound=None))


def record(packets, folder, **keywords):
    with (Source(packets) | SegmentSink(folder, **keywords)).open_blocking() as run:
        list(run)
    return run.stats()["SegmentSink"]


def test_a_file_is_recorded_and_pruned_with_no_other_program(tmp_path):
    """Most tests here need the ffmpeg program, so this one speaks for Windows."""
    clip = write_clip(tmp_path / "door.mp4", frames=48, sc_threshold="0")
    luma = [frame.y[0, 0] for frame in Decode(clip).collect_blocking()]

    def recorded(folder, **limits):
        (Demux(clip) | SegmentSink(folder, seconds=1, **limits)).run_blocking()
        files = files_in(folder)
        return len(files), [f.y[0, 0] for file in files for f in Decode(file).collect_blocking()]

    assert recorded(tmp_path / "all") == (4, luma)
    room = sum(file.stat().st_size for file in files_in(tmp_path / "all")[2:]) + 100
    assert recorded(tmp_path / "newest", max_bytes=room) == (2, luma[24:])


async def test_segments_start_at_keyframes_and_hold_every_packet(tmp_path, packets):
    saved = []
    sink = SegmentSink(tmp_path, seconds=1.5, on_saved=saved.append)
    stats, events = await events_of(Source(packets) | sink)
    files = files_in(tmp_path)
    assert [file.relative_to(tmp_path).as_posix() for file in files] == [
        "door/2026-03-01T12-00-00.000Z.mp4",
        "door/2026-03-01T12-00-02.000Z.mp4",
    ]
    assert stored(files) == data_of(packets)
    assert stored_once(files, "audio") == data_of(packets, "audio")
    assert len(stored(files, "audio")) <= len(data_of(packets, "audio")) + 2
    assert stats.consumed == len(packets)
    assert events["segment_saved"] == list(map(str, files))
    assert [(r.source, r.path, r.time, round(r.duration, 3)) for r in saved] == [
        ("door", files[0], 0, 2),
        ("door", files[1], 2, 2),
    ]


def test_the_ffmpeg_programs_find_plain_files_with_sound_in_step(tmp_path):
    video = write_video(tmp_path / "in.mp4")
    given = packets_in(video)
    record(given, tmp_path / "out", seconds=2)
    files = files_in(tmp_path / "out")
    assert checksums(*files) == checksums(video)
    facts = ffprobe(files[1])
    assert facts["streams"][0]["nb_frames"] == "20"  # Only a finished index has this.
    picture, sound = (
        next(p for p in facts["packets"] if p["codec_type"] == kind) for kind in ("video", "audio")
    )
    assert picture["flags"].startswith("K")
    (first_sound,) = (p for p in given if p.data == stored(files[1:], "audio")[0])
    lead = float(picture["pts_time"]) - float(sound["pts_time"])
    assert lead == pytest.approx(2 - first_sound.time, abs=0.002)


CODINGS = {
    "a.ts": {},
    "a.mkv": {"sound": "libopus"},
    "a.flv": {},
    "a.h264": {"sound": None, "more": ["-bf", 0]},
    "hevc.ts": {"video": "libx265", "more": ["-x265-params", "log-level=none:open-gop=0"]},
    "vp9.webm": {"video": "libvpx-vp9", "sound": "libopus", "more": ["-cpu-used", 8]},
    "mjpeg.avi": {"video": "mjpeg", "sound": "libmp3lame"},
    "mpeg4.mp4": {"video": "mpeg4", "sound": "flac", "more": ["-strict", -2]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CODINGS)
def test_every_frame_of_other_codings_is_played_back(tmp_path, name):
    video = write_video(tmp_path / name, 2, **CODINGS[name])
    given = packets_in(video)
    assert record(given, tmp_path / "out", seconds=1).consumed == len(given)
    files = files_in(tmp_path / "out")
    assert len(files) >= 2
    assert checksums(*files) == checksums(video)
    assert len(stored_once(files, "audio")) == len(data_of(given, "audio"))


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(
    "times", [[0, 500, 2500, 2600, 2700], [0, 40, 400, 433, 2800, 2840, 2900, 5000]]
)
def test_b_frames_at_an_uneven_rate_keep_their_times(tmp_path, times, depth):
    video = write_clip(tmp_path / "in.mkv", times=times, b_strategy="0")
    given = packets_in(video)
    assert [p.time for p in given] != sorted(p.time for p in given)
    stream = replace(given[0].stream, reorder_depth=depth)  # A camera may not declare them.
    record([replace(p, stream=stream, streams=(stream,)) for p in given], tmp_path / "out")
    assert shown(*files_in(tmp_path / "out")) == shown(video)


def test_b_frames_that_start_unannounced_are_soon_timed_rightly(tmp_path, silent):
    stream = replace(silent[0].stream, reorder_depth=0)
    given = [silent[0], *silent[10:]]
    record([replace(p, stream=stream, streams=(stream,)) for p in given], tmp_path)
    times = [time for time, _ in shown(*files_in(tmp_path))]
    assert (len(times), times[11:]) == (31, [n / 10 for n in range(20, 40)])


def test_open_gops_lose_no_packet_and_show_every_frame(tmp_path):
    more = ["-x264-params", "open-gop=1:keyint=11"]
    given = packets_in(video := write_video(tmp_path / "in.mp4", 3, sound=None, more=more))
    record(given, tmp_path / "out", seconds=1)
    files = files_in(tmp_path / "out")
    assert stored_once(files, "video") == data_of(given)
    played, whole = ([p for f in fs for _, p in shown(f)] for fs in (files, [video]))
    assert played == whole


def test_rotation_and_frames_that_an_edit_list_hides_are_kept(tmp_path):
    whole, cut = write_video(tmp_path / "whole.mp4", 2, sound=None), tmp_path / "cut.mp4"
    ffmpeg("-ss", 0.5, "-i", whole, "-c", "copy", cut)
    given = packets_in(cut)
    turned = replace(given[0].stream, display_matrix=(0, -65536, 0, 65536, 0, 0, 0, 0, 1 << 30))
    record([replace(p, stream=turned, streams=(turned,)) for p in given], tmp_path / "out")
    (file,) = files_in(tmp_path / "out")
    assert shown(file) == shown(cut)
    with av.open(str(file)) as container:
        assert next(container.decode(video=0)).rotation == 90


def test_sound_that_lags_or_starts_late_is_all_kept(tmp_path, packets):
    lagging = sorted(enumerate(packets), key=lambda each: each[0] + 12 * (each[1].kind == "audio"))
    late = [p for p in packets if p.kind == "video" or p.time > 1.5]
    for name, given in (("lagging", [p for _, p in lagging]), ("late", late)):
        assert record(given, tmp_path / name, seconds=2).consumed == len(given)
        for kind in ("video", "audio"):
            assert stored_once(files_in(tmp_path / name), kind) == data_of(given, kind)
    with av.open(str(files_in(tmp_path / "late")[1])) as container:
        assert next(container.demux(audio=0)).pts >= 0  # A player would skip an earlier one.


def test_g711_is_converted_and_its_packets_are_counted(tmp_path, caplog):
    given = sample(2, sound="pcm_alaw", suffix=".mkv")
    assert record(given, tmp_path, seconds=1).consumed == len(given)
    assert stored(files_in(tmp_path)) == data_of(given)
    assert [ffprobe(f)["streams"][1]["codec_name"] for f in files_in(tmp_path)] == ["aac"] * 2
    assert caplog.messages == []


def test_a_change_of_size_within_a_connection_starts_a_file(tmp_path):
    parts = [write_video(tmp_path / f"{size}.ts", 2, size) for size in ("64x48", "96x64")]
    (both := tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    given = packets_in(both)
    assert record(given, tmp_path / "out").consumed == len(given)
    files = files_in(tmp_path / "out")
    assert [ffprobe(file)["streams"][0]["width"] for file in files] == [64, 96]
    assert [[p for _, p in shown(f)] for f in files] == [[p for _, p in shown(f)] for f in parts]


def test_a_reconnection_starts_a_file_even_in_mid_gop(tmp_path, packets):
    before, after = packets[:25], later(packets, 30, connection=1)
    record(before + after, tmp_path)
    first, second = files_in(tmp_path)
    assert second.name == "2026-03-01T12-00-30.000Z.mp4"
    for kind in ("video", "audio"):
        assert (stored([first], kind), stored([second], kind)) == (
            data_of(before, kind),
            data_of(after, kind),
        )


def test_packets_before_the_first_keyframe_are_filtered(tmp_path, silent):
    stats = record(silent[3:], tmp_path)
    assert (stats.filtered, stored(files_in(tmp_path))) == (7, data_of(silent[10:]))


def test_names_keep_their_order_and_never_collide_whatever_the_clock_does(tmp_path, silent):
    set_back = [replace(p, wall_time=p.wall_time - 3600 * (p.time >= 2)) for p in silent]
    record(set_back, tmp_path, seconds=1)
    first_run = files_in(tmp_path)
    assert stored(first_run) == data_of(silent)
    record(set_back, tmp_path, seconds=1)
    assert stored(first_run) == data_of(silent)
    assert stored(sorted({*files_in(tmp_path)} - {*first_run})) == data_of(silent)


def test_no_name_leads_out_of_the_folder_or_into_anothers(tmp_path, silent):
    names = ["..", ".", "", "../up", str(tmp_path / "abs"), "..\\up", "C:\\x", "a/b", "a_b", "a\0b"]
    names += ["con", "NUL.txt", "Door", "door", "door ", "door.", "é" * 500, "\udcff", "a\n", "%d"]
    folder = tmp_path / "in" / "here"
    record([replace(silent[0], source=name) for name in names], folder)
    files = files_in(tmp_path)
    assert {file.parent.parent for file in files} == {folder}
    assert len({file.parent.name.lower() for file in files}) == len(names)
    assert all(re.fullmatch(r"[\w-]{1,64}", f.parent.name) for f in files)
    assert not (folder / "con").exists()


async def test_sources_after_a_merge_are_recorded_apart_and_end_apart(tmp_path, packets, silent):
    saved = []

    async def note(recording):
        saved.append(recording.source)

    yard = Source(then_silent(later(silent, 0, source="yard")))
    async with (Merge(Source(packets), yard) | SegmentSink(tmp_path, on_saved=note)).open() as run:
        await until(lambda: saved and run.stats()["SegmentSink"].consumed == len(packets) + 30)
        assert saved == ["door"]
        assert stored(files_in(tmp_path / "yard")) == data_of(silent[:30])  # while it is open
    assert saved == ["door", "yard"]
    assert run.stats()["SegmentSink"].consumed == len(packets) + 40
    assert stored(files_in(tmp_path / "door")) == data_of(packets)
    assert stored(files_in(tmp_path / "yard")) == data_of(silent)


async def test_an_error_arrives_as_itself_and_the_file_is_finished(tmp_path, silent):
    with pytest.raises(Boom):
        await (Source(then_failing(silent[:15])) | SegmentSink(tmp_path / "a")).run()
    assert stored(files_in(tmp_path / "a")) == data_of(silent[:15])

    def fail(recording):
        raise Boom

    with pytest.raises(Boom):
        await (Source(silent) | SegmentSink(tmp_path / "b", seconds=1, on_saved=fail)).run()


@pytest.mark.parametrize("sound_ends", [9, 0.5])
def test_an_open_file_lacks_at_most_the_last_gop(tmp_path, packets, monkeypatch, sound_ends):
    packets = [packet for packet in packets if packet.kind == "video" or packet.time < sound_ends]
    add, given, lacking = Mp4File.add, [], []

    def add_and_look(file, packet, count):
        add(file, packet, count)
        given.append(packet)
        lacking.append(len(data_of(given)) - len(stored(files_in(tmp_path))))

    monkeypatch.setattr(Mp4File, "add", add_and_look)
    record(packets, tmp_path, seconds=2)
    assert 10 <= max(lacking) <= 12  # The next keyframe waits for the two packets after it.


async def test_a_full_disk_drops_and_counts_whole_gops_until_there_is_room(tmp_path, silent, disk):
    given = silent + later(silent, 4)
    write = Mp4File.add

    def add(file, packet, count):
        disk.is_full = 2.5 < packet.time < 5.5
        write(file, packet, count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mp4File, "add", add)
        stats, events = await events_of(Source(given) | SegmentSink(tmp_path))
    first, second = files_in(tmp_path)
    assert (stored([first]), len(shown(first))) == (data_of(given[:20]), 20)
    assert stored([second]) == data_of(given[60:])
    assert (stats.consumed, stats.dropped) == (40, 40)
    (message,) = events["write_failed"]
    assert "'door' cannot be recorded in" in message
    assert os.strerror(errno.ENOSPC) in message
    assert len(events["write_resumed"]) == 1
    assert events["segment_saved"] == [str(first), str(second)]


def test_a_disk_that_stays_full_leaves_no_empty_files(tmp_path, packets, disk):
    disk.is_full = True
    assert record(packets, tmp_path, seconds=1).dropped == len(packets)
    assert files_in(tmp_path) == []


async def test_what_it_refuses(tmp_path):
    for keywords in ({"seconds": 0}, {"keep": -1}, {"max_bytes": 1.5}, {"on_saved": 1}):
        with pytest.raises(ArgumentError, match=f"SegmentSink: {next(iter(keywords))} must"):
            SegmentSink(tmp_path, **keywords)
    video = write_clip(tmp_path / "a.mkv", 2, codec="ffv1", bf="0")
    with pytest.raises(JointError):
        Decode(video) | SegmentSink(tmp_path)
    with pytest.raises(InputError, match="takes the packets of Demux, not a int"):
        await (Source([1]) | SegmentSink(tmp_path)).run()
    with pytest.raises(FileExistsError, match=r"a\.mkv"):
        await (Source([]) | SegmentSink(video)).run()
