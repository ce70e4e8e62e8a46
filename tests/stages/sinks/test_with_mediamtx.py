"""The recording and streaming sinks with a real camera server, and in a process that is killed."""

import json
import subprocess
import sys
import time

import anyio
import pytest
import trustme

from stages import ClipSink, Decode, DecodePackets, Demux, SegmentSink, StreamSink
from streamkit import Map, Tee
from tests.stages.sinks.recordings import (
    checksums,
    data_of,
    files_in,
    packets_in,
    stored,
    stored_once,
    write_video,
)
from tests.support import ROOT
from tests.support.parts import until
from tests.support.servers import PASSWORD, CameraServer

pytestmark = pytest.mark.slow
LONG_OPUS = ["-b:a", "250k", "-frame_duration", 120]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def quick_clip(path, size="64x48", sound="aac"):
    """It has two GOPs a second, so that little time is spent waiting for keyframes."""
    return write_video(path, 8, size, sound, more=["-g", 5])


@pytest.fixture
def camera(tmp_path):
    with CameraServer(tmp_path, quick_clip(tmp_path / "small.mp4"), sound=True) as server:
        yield server


def assert_is_a_stretch_of(sums, whole):
    start = whole.index(sums[0])
    assert sums == (whole * 3)[start : start + len(sums)]


async def test_a_camera_that_comes_back_larger_loses_no_packet(tmp_path, camera):
    seen, segments, saved = [], [], []
    # Its sound differs too, or `stored_once` could take that for a repeat.
    more = ["-g", 5, "-af", "volume=0.5"]
    small, large = camera.clip, write_video(tmp_path / "large.mp4", 8, "96x64", more=more)
    recorder = SegmentSink(tmp_path / "all", seconds=1, on_saved=segments.append)
    clips = ClipSink(tmp_path / "clips", before=0.5, after=60, on_saved=saved.append)
    source = Demux(camera.url(), name="door", backoff=(0.05, 0.05))
    started = time.time()
    async with (source | Tee(recorder) | Tee(clips) | Map(seen.append)).open() as run:
        async for _ in run:
            if len(segments) == 1 and camera.clip == small:
                assert clips.trigger("door")
                camera.kill()
                camera.clip = large
                camera.start()
            if sum(p.connection > 0 and p.kind == "video" for p in seen) > 12:
                break
    files = files_in(tmp_path / "all")
    assert files == [segment.path for segment in segments]
    # ffmpeg sends a frame ahead of the B-frames before it, and the clock goes by the earliest.
    assert started - 1 < segments[0].wall_time < segments[-1].wall_time < time.time()
    count = run.stats()["SegmentSink"].consumed
    assert count >= len(seen) - 16  # A cancel discards what has not reached the sink.
    sounds = stored_once(files, "audio")
    assert sounds[: len(data_of(seen, "audio"))] == data_of(seen, "audio")[: len(sounds)]
    assert len(sounds) + len(stored(files)) == count
    before = len([p for p in seen if p.kind == "video" and not p.connection])
    sums = checksums(*files)
    assert len(sums) == len(stored(files))
    assert set(sums[:before]) <= set(checksums(small))
    assert_is_a_stretch_of(sums[: before - 2], checksums(small))  # The last B-frames never came.
    assert_is_a_stretch_of(sums[before:-2], checksums(large))
    first, second = (checksums(clip.path) for clip in saved)
    assert first == sums[before - len(first) : before]
    assert second[:10] == sums[before : before + 10]


async def test_a_slow_model_costs_the_recording_no_packet(tmp_path, camera):
    saved = []
    recorder = SegmentSink(tmp_path / "all", seconds=1, on_saved=saved.append)
    source = Demux(camera.url(), name="door")
    async with (source | Tee(recorder) | DecodePackets()).open() as run:  # Nobody takes a frame.
        await until(lambda: len(saved) >= 2)
        await until(lambda: len(saved) >= 4)
    assert run.stats()["Demux(door)"].dropped == 0
    assert run.stats()["DecodePackets"].dropped > 0
    assert_is_a_stretch_of(checksums(*(s.path for s in saved[:4])), checksums(camera.clip))


def watched(url):
    """Return what the ffprobe program reads from a stream in a second."""
    command = ["ffprobe", "-v", "error", "-rtsp_transport", "tcp", "-of", "json", "-count_frames"]
    command += ["-analyzeduration", "100000", "-read_intervals", "%+1", "-show_streams", url]
    streams = json.loads(subprocess.check_output(command, timeout=60))["streams"]
    assert all(int(stream["nb_read_frames"]) for stream in streams)
    return [(stream["codec_name"], stream.get("width")) for stream in streams]


@pytest.mark.parametrize(("name", "sound"), [("a.ts", "aac"), ("a.mkv", "pcm_alaw")])
def test_packets_are_published_unchanged_with_their_sound(tmp_path, camera, name, sound):
    video = quick_clip(tmp_path / name, sound=sound)
    source = Demux(video, live=True, loop=True)
    seen, heard = tmp_path / "got.h264", tmp_path / "got.sound"
    with (source | StreamSink(camera.url("out"))).open_blocking() as run:
        while not run.stats()["StreamSink"].consumed:
            time.sleep(0.02)
        command = [
            "ffmpeg",
            "-v",
            "error",
            "-nostdin",
            "-rtsp_transport",
            "tcp",
            "-analyzeduration",
        ]
        command += ["1000000", "-i", camera.url("out"), "-c", "copy", "-frames:v", "15"]
        command += ["-bsf:v", "dump_extra", seen]
        command += ["-map", "0:a", "-c", "copy", "-t", "1", "-f", "data", heard]
        result = subprocess.run(command, timeout=60, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    sums = checksums(seen)
    assert len(sums) == 15
    assert_is_a_stretch_of(sums[:-2], checksums(video))
    start = 7 if sound == "aac" else 0  # MPEG-TS has a header before each packet.
    sent = b"".join(data[start:] for data in stored([video], "audio"))
    assert heard.stat().st_size > 1000
    assert heard.read_bytes() in sent


@pytest.mark.parametrize(
    ("sound", "more"), [("ac3", []), ("libopus", ["-ac", 6]), ("libopus", LONG_OPUS)], ids=str
)
def test_sound_that_rtsp_cannot_carry_is_converted_and_costs_no_video(
    tmp_path, camera, sound, more
):
    video = write_video(tmp_path / "a.mkv", 8, sound=sound, more=["-g", 5, "-ar", 48000, *more])
    source = Demux(video, live=True, loop=True)
    with (source | StreamSink(camera.url("out"))).open_blocking() as run:
        while run.stats()["StreamSink"].consumed < 30:
            time.sleep(0.02)
        assert [codec for codec, _ in watched(camera.url("out"))] == ["h264", "aac"]


async def test_frames_are_published_again_after_the_server_restarts(tmp_path, camera, caplog):
    sink = StreamSink(camera.url("out"), backoff=(0.05, 0.05))
    async with (Decode(camera.clip, live=True, loop=True) | sink).open() as run:
        events = run.events()
        async for event in events:
            if event.kind == "stream_connected":
                break
        camera.kill()
        failure = [await anext(events) for _ in range(2)]
        camera.start()
        async for event in events:
            if event.kind == "stream_connected":
                break
        assert await anyio.to_thread.run_sync(watched, camera.url("out")) == [("h264", 64)]
    assert [event.kind for event in failure] == ["stream_disconnected"] * 2
    assert f"cannot send to rtsp://viewer@127.0.0.1:{camera.port}/out: " in failure[1].message
    stats = run.stats()["StreamSink"]
    assert stats.dropped > 0
    assert stats.consumed + stats.dropped + stats.discarded == stats.entered
    assert PASSWORD not in f"{caplog.text} {failure} {run.stats()} {sink}"


async def test_a_wrong_password_and_an_unknown_certificate_are_reported(tmp_path, capfd):
    authority, clip = trustme.CA(), quick_clip(tmp_path / "a.mp4")
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")

    async def first_event(url, **keywords):
        async with (Demux(clip) | StreamSink(url, **keywords)).open() as run:
            async for event in run.events():
                if event.kind.startswith("stream_"):
                    return event.kind, event.message
        return None

    with CameraServer(tmp_path, clip, authority.issue_cert("127.0.0.1")) as server:
        url = server.tls_url("rtsps").replace("/cam", "/out")
        assert (await first_event(url, verify=trusted))[0] == "stream_connected"
        assert "is not trusted" in (await first_event(url))[1]
        _, message = await first_event(server.url("out", password="mistaken"))
    assert "401" in message
    assert "mistaken" not in message + capfd.readouterr().err


RECORDER = """
import anyio, sys
from stages import ClipSink
from stages import SegmentSink
from streamkit import Source, Tee
from tests.stages.sinks.recordings import packets_in
from tests.support.parts import then_silent, until

async def main(video, folder):
    packets = [p for p in packets_in(video) if p.time < 3.45]
    clips = ClipSink(folder + "/clips", before=9, after=9)
    segments = SegmentSink(folder + "/all", seconds=2)
    async with (Source(then_silent(packets)) | Tee(segments) | clips).open() as run:
        await until(lambda: clips.trigger("door"))
        await until(lambda: all(run.stats()[n].consumed > 50 for n in ("ClipSink", "SegmentSink")))
        print("recording", flush=True)
        await anyio.sleep_forever()

anyio.run(main, *sys.argv[1:])
"""


def test_a_kill_costs_only_the_last_gop(tmp_path):
    video = write_video(tmp_path / "a.mp4")
    command = [sys.executable, "-c", RECORDER, video, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "recording\n"
        finally:
            child.kill()
    sounds = data_of(packets_in(video), "audio")
    for folder, count in (("all", 2), ("clips", 1)):
        files = files_in(tmp_path / folder)
        assert len(files) == count
        assert checksums(*files) == checksums(video)[:30]
        assert stored_once(files, "audio")[:22] == sounds[:22]


LIMITED = """
import anyio, resource, sys
from stages import Demux
from stages import SegmentSink

resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
stats = anyio.run((Demux(sys.argv[1]) | SegmentSink(sys.argv[2])).run)["SegmentSink"]
print(stats.consumed, stats.dropped)
"""


def test_writes_that_the_system_refuses_leave_files_that_play(tmp_path):
    pytest.importorskip("resource")
    video = write_video(tmp_path / "a.mp4", 8, sound=None)
    limit = str(video.stat().st_size // 2)
    command = [sys.executable, "-B", "-c", LIMITED, video, tmp_path / "all", limit]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    consumed, dropped = map(int, result.stdout.split())
    assert "File too large" in result.stderr
    sums = checksums(*files_in(tmp_path / "all"))
    assert (len(sums), consumed + dropped) == (consumed, 80)
    assert 0 < dropped < consumed
    assert sums == [each for each in checksums(video) if each in sums]
