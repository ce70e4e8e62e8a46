"""Packets of live sources: real cameras on loopback, and files that are played as cameras."""

import contextlib
import itertools
import time
from types import SimpleNamespace

import anyio
import pytest

from stages import (
    CallbackSink,
    Decode,
    DecodeError,
    DecodePackets,
    Demux,
    FrameInfo,
    Motion,
    Resize,
    SourceTimeoutError,
    is_moving,
)
from stages.decode import _source_decoder
from stages.decode._source_decoder import SourceDecoder
from stages.items._backlog import Backlog
from stages.media.codec._codec import Codec
from stages.media.demux import _clocks
from streamkit import Map, Merge, PerSource, Source, Take, Tee
from tests.stages.decode.test_cameras import QUICK, assert_in_order, take, wait_for
from tests.stages.media.io.support import write_hls
from tests.support.clips import digest, read_plainly, write_moving
from tests.support.media import ffmpeg, flat_frame
from tests.support.parts import Gate, assert_balanced, then_silent, until
from tests.support.scenes import write_scene
from tests.support.servers import CameraServer, Handler, file_server, free_port, web_server


@pytest.fixture(scope="module")
def fast_clip(tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clips") / "h264.mp4", 48, (32, 32), rate=500)


def tapped(packets):
    async def keep(packet):
        packets.append(packet)
        return packet

    return Map(keep)


async def test_a_stalled_consumer_costs_frames_and_no_packet(fast_clip):
    packets, names = [], ("a", "b")
    cameras = [Demux(fast_clip, name=name, live=True, loop=True) for name in names]
    async with (Merge(*cameras) | tapped(packets) | DecodePackets()).open() as run:
        await until(lambda: run.stats()["DecodePackets"].dropped >= 250)
        frames = await take(run, 6)
        await run.drain()
    for name in names:
        own = [(p.connection, p.number) for p in packets if p.source == name]
        assert own == [divmod(n, 48) for n in range(len(own))]
        assert run.stats()[f"Demux({name})"].dropped == 0
    assert {frame.info.source for frame in frames[1:]} == set(names)
    assert max(frame.info.index for frame in frames) > 100
    sent = read_plainly(fast_clip)
    for frame in frames:
        assert digest(frame) == sent[frame.info.index % 48].digest
        assert frame.info.connection == frame.info.index // 48
    assert_balanced(run.stats(), "Demux")


async def test_a_stalled_recorder_costs_whole_gops_and_decoding_goes_on_after_them(fast_clip):
    opened, packets = anyio.Event(), []

    async def stall(packet):
        await opened.wait()
        return packet

    camera = Demux(fast_clip, name="a", live=True, loop=True, backlog_seconds=0.05)
    async with (camera | Map(stall) | tapped(packets) | DecodePackets(backlog=999)).open() as run:
        await until(lambda: run.stats()["Demux(a)"].dropped >= 24)
        opened.set()
        frames = await take(run, 60)
    gaps = [(a, b) for a, b in itertools.pairwise(packets) if b.number != (a.number + 1) % 48]
    assert all(a.number % 12 == 11 and b.is_keyframe and b.follows_gap for a, b in gaps)
    assert any(packet.follows_gap for packet in packets)
    assert run.stats()["Demux(a)"].dropped % 12 == 0
    sent = read_plainly(fast_clip)
    assert [digest(f) for f in frames] == [
        sent[round(f.info.time * 500) % 48].digest for f in frames
    ]
    assert run.stats()["DecodePackets"].failed == 0
    assert_balanced(run.stats(), "Demux")


async def test_a_looped_file_gives_what_decode_gives_and_ends_with_the_sampling(fast_clip):
    way, live = {"end": 0.25, "every": 5, "backlog": 999}, {"live": True, "loop": True}
    before = time.time()
    direct = await Decode(fast_clip, **live, **way).collect()
    by_packets = await (Demux(fast_clip, **live) | DecodePackets(**way)).collect()
    for frames in (direct, by_packets):
        infos = [frame.info for frame in frames]
        assert [(i.index, i.connection) for i in infos] == [(n, n // 48) for n in range(0, 125, 5)]
        walls = [before, *(info.wall_time for info in infos), time.time() + 0.01]
        assert walls == sorted(walls)
    assert [(digest(f), f.info.time) for f in by_packets] == [
        (digest(f), f.info.time) for f in direct
    ]


@pytest.mark.parametrize("by_packets", [False, True])
async def test_a_live_source_does_the_next_resize(fast_clip, by_packets):
    source = (Demux if by_packets else Decode)(fast_clip, live=True)
    async with ((source | DecodePackets() if by_packets else source) | Resize(8, 8)).open() as run:
        infos = [info async for batch in run for info in batch.infos]
    assert run.stats()["Resize"].fused == len(infos) > 0
    assert all(info.wall_time for info in infos)


async def test_a_slow_consumer_still_gets_the_start_of_an_event(tmp_path):
    path = write_scene(tmp_path / "no-b.mp4", 96, [range(41, 60)], (32, 32), rate=250)
    async with (Demux(path, live=True) | DecodePackets(motion=Motion(), backlog=2)).open() as run:
        await until(lambda: run.stats()["DecodePackets"].dropped >= 50)
        frames = [frame async for frame in run]
    assert next(filter(is_moving, frames)).info.index == 41
    assert run.stats()["DecodePackets"].consumed == len(frames)


async def test_an_idle_cameras_packets_wake_no_thread(tmp_path, monkeypatch):
    waits, wait = [], Backlog.wait
    monkeypatch.setattr(Backlog, "wait", lambda *given: waits.append(None) or wait(*given))
    path = write_scene(tmp_path / "no-b.mp4", 240, [], (32, 32), rate=400)
    frames = await (Demux(path, live=True) | DecodePackets(motion=Motion(), backlog=99)).collect()
    assert frames[-1].info.index == 239
    assert len(waits) < 200  # Each packet would otherwise end one wait in each stage.


@pytest.mark.parametrize("shape", ["each", "shared", "by source"])
async def test_a_recorder_loses_nothing_to_a_stalled_model(fast_clip, shape):
    recorded = []
    cameras = [
        Demux(fast_clip, name=name, live=True, loop=True) | Tee(CallbackSink(recorded.append))
        for name in "ab"
    ]
    pipeline = {
        "each": Merge(*(camera | DecodePackets() for camera in cameras), latest=True),
        "shared": Merge(*cameras) | DecodePackets(),
        "by source": Merge(*cameras) | PerSource(lambda name: DecodePackets()),
    }[shape]
    async with pipeline.open() as run:
        await until(lambda: len(recorded) > 400)
        await run.drain()
    for name in "ab":
        own = [(p.connection, p.number) for p in recorded if p.source == name]
        assert own == [divmod(n, 48) for n in range(run.stats()[f"Demux({name})"].entered)]


async def test_a_camera_that_is_added_again_follows_its_old_frames(fast_clip):
    def camera():
        return Demux(fast_clip, name="a", live=True, loop=True)

    async with (Merge(camera(), keep_open=True) | DecodePackets(backlog=9999)).open() as run:
        await until(lambda: run.stats()["DecodePackets"].entered > 30)
        await run.remove_source("a")
        await run.add_source(camera())
        entered = run.stats()["DecodePackets"].entered
        await until(lambda: run.stats()["DecodePackets"].entered > entered + 60)
        await run.drain()
        times = [frame.info.time async for frame in run]
    assert [b for a, b in itertools.pairwise(times) if b < a] == [0]
    assert_balanced(run.stats(), "Demux")


async def test_the_last_moments_of_an_idle_camera_that_falls_silent_are_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(_source_decoder, "_LONGEST_SILENCE", 0.01)
    path = write_scene(tmp_path / "no-b.mp4", 48, [range(40, 48)], (32, 32), rate=1000)
    packets = await Demux(path, live=True).collect()
    camera = Source(then_silent(packets[:44])).configure(name=packets[0].source)
    async with (camera | DecodePackets(motion=Motion(), backlog=99)).open() as run:
        assert [f.info.index for f in await take(run, 4, is_moving)] == [40, 41, 42, 43]


async def test_a_decoder_that_is_too_slow_passes_over_whole_gops(fast_clip, monkeypatch):
    gate, decode, packets = Gate(), Codec.decode, []
    monkeypatch.setattr(Codec, "decode", lambda *given: gate() or decode(*given))
    monkeypatch.setattr(_source_decoder, "_MOST_LAG", 0.05)
    camera = Demux(fast_clip, name="a", live=True, loop=True) | tapped(packets)
    async with (camera | DecodePackets(backlog=999)).open() as run:
        await until(lambda: run.stats()["DecodePackets"].dropped >= 24)
        gate.opened.set()
        frames = await take(run, 36)
    sent, numbers = read_plainly(fast_clip), [round(f.info.time * 500) for f in frames]
    assert list(map(digest, frames)) == [sent[n % 48].digest for n in numbers]
    assert [n % 12 for n in numbers] == list(range(12)) * 3
    assert numbers[-1] >= 35 + 24
    assert [p.number for p in packets] == [n % 48 for n in range(len(packets))]
    assert_balanced(run.stats(), "Demux")


def test_while_catching_up_a_camera_waits_for_room():
    def frame(seconds):
        return flat_frame(2, 2, 0, info=FrameInfo(source="a", time=seconds, width=2, height=2))

    def wake():  # The event loop takes a frame whenever the decoder waits.
        taken.append(decoder.take())

    taken, settings = [], DecodePackets(backlog=1)._settings
    context = SimpleNamespace(may_be_offered=lambda kind: False)
    decoder = SourceDecoder(settings, Motion()._new_detector("a"), set(), context, wake)
    decoder._catching_up = time.monotonic(), None
    for n in range(3):
        decoder._pass_on_live(frame(n * 999))
    assert decoder.take_outcomes() == {"consumed": 2}
    decoder._catching_up = None
    decoder._pass_on_live(frame(9999))
    assert decoder.take_outcomes() == {"dropped": 1}
    assert [each.info.time for each in taken] == [0, 999]


async def test_a_camera_whose_video_stops_times_out_though_its_sound_goes_on(tmp_path):
    video, path = write_moving(tmp_path / "no-b.mp4", 24), tmp_path / "both.ts"
    ffmpeg("-i", video, "-f", "lavfi", "-i", "sine=d=8", "-c:v", "copy", path)

    class Trickling(Handler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with path.open("rb") as file, contextlib.suppress(ConnectionError):
                self.wfile.write(file.read(80_000))
                while not self.server.closing.wait(0.02) and (data := file.read(940)):
                    self.wfile.write(data)

    with web_server(tmp_path, Trickling) as server, pytest.raises(SourceTimeoutError):
        await Demux(server.url, live=True, read_timeout=0.3, reconnect=False).run()


async def test_a_camera_that_gave_nothing_drains_quietly():
    dead = Demux(f"rtsp://127.0.0.1:{free_port()}/cam", reconnect=True, **QUICK)
    async with (dead | DecodePackets()).open() as run:
        await wait_for(run.events(), "disconnected")
        await run.drain()
        assert [frame async for frame in run] == []


async def test_mjpeg_and_capture_devices_give_plain_packets(tmp_path):
    with web_server(tmp_path) as server:
        async with (Demux(f"{server.url}/mjpeg", **QUICK) | DecodePackets()).open() as run:
            first = await anext(run)
            server.size = (80, 60)
            (later,) = await take(run, 1, lambda frame: frame.width == 80)
    assert (first.info.connection, later.info.connection) == (0, 1)
    device = {"source": "testsrc2=s=64x48:r=100,format=yuyv422,realtime", "format": "lavfi"}
    frames = await (Demux(**device) | DecodePackets(end=0.05, backlog=9)).collect()
    expected = await Decode(**device, end=0.05, backlog=9).collect()
    assert list(map(digest, frames)) == list(map(digest, expected))
    assert len(frames) == 5
    assert (await (Demux(**device) | Take(1)).collect())[0].pts == 0


async def test_a_finished_playlist_is_a_recording_though_its_first_variant_is_broken(tmp_path):
    clip = write_moving(tmp_path / "h264.mp4", 24)
    write_hls(tmp_path / "hls", clip)
    variants = "".join(f"#EXT-X-STREAM-INF:BANDWIDTH=1\n{n}.m3u8\n" for n in ("absent", "a"))
    (tmp_path / "hls/all.m3u8").write_text(f"#EXTM3U\n{variants}")
    with file_server(tmp_path / "hls") as server, anyio.fail_after(30):
        with pytest.raises(DecodeError, match=r"absent\.m3u8' is lost: Server returned 404"):
            await Decode(f"{server.url}/all.m3u8").run()
        frames = await Decode(f"{server.url}/all.m3u8", on_damage="skip").collect()
    assert list(map(digest, frames)) == [frame.digest for frame in read_plainly(clip)]
    assert frames[0].info.wall_time is None


def test_wall_times_keep_the_cameras_spacing_and_follow_its_drift(monkeypatch):
    now = 0.0
    monkeypatch.setattr(_clocks, "time", type("Time", (), {}))
    _clocks.time.monotonic, _clocks.time.time = lambda: now, lambda: now + 1000
    clock = _clocks.WallClock()
    for n in range(5000):
        sent = n * 1.0001 + 30 * (n >= 4000)  # Its clock is slow, and once stands still for 30 s.
        now = sent + (0.4 if n % 3 == 2 else 0)
        clock.note_arrival(n)
        assert clock.wall_time(n) == pytest.approx(1000 + sent, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("name", ["h264.mp4", "open.mp4", "hevc-open.mkv"])
async def test_joining_in_the_middle_of_a_gop_is_no_failure(tmp_path, name):
    clip = write_moving(tmp_path / name, 480, rate=50)
    sent = [frame.digest for frame in read_plainly(clip)]
    skipped = 0
    with CameraServer(tmp_path, clip) as server:
        for by_packets in (False, True) * 2:
            await anyio.sleep(0.1)
            if by_packets:
                pipeline = Demux(server.url()) | DecodePackets(backlog=99)
            else:
                pipeline = Decode(server.url(), backlog=99)
            async with pipeline.open() as run:
                frames = await take(run, 16)
            first = sent.index(digest(frames[0]))
            assert list(map(digest, frames)) == (sent * 2)[first : first + 16]
            assert [f.info.index for f in frames] == list(range(16))
            assert [f.info.time for f in frames] == pytest.approx([n / 50 for n in range(16)])
            assert sum(stage.failed for stage in run.stats().stages) == 0
            skipped += sum(stage.filtered for stage in run.stats().stages)
    assert skipped


@pytest.mark.slow
async def test_one_connection_gives_sound_and_frames_across_a_reconnection(tmp_path):
    video, clip = write_moving(tmp_path / "no-b.mp4", 240, rate=50), tmp_path / "sound.mp4"
    ffmpeg("-i", video, "-f", "lavfi", "-i", "sine=d=4.8", "-c:v", "copy", clip)
    packets = []
    with CameraServer(tmp_path, clip, sound=True) as server:
        camera = Demux(server.url(), name="cam", read_timeout=2, **QUICK)
        async with (camera | tapped(packets) | DecodePackets(backlog=999)).open() as run:
            frames = await take(run, 40)
            server.kill()
            server.clip = write_moving(tmp_path / "no-b.mp4", 48, (128, 80), rate=50)
            server.start()
            while frames[-1].info.connection == 0:
                frames += await take(run, 5)
    assert_in_order(frames)
    assert {(f.info.connection, f.width) for f in frames} == {(0, 96), (1, 128)}
    assert [f.info.index for f in frames] == list(range(len(frames)))
    pictures = [p for p in packets if p.kind == "video"][: len(frames)]
    assert [p.time for p in pictures] == [f.info.time for f in frames]
    assert [p.wall_time for p in pictures] == pytest.approx(
        [f.info.wall_time for f in frames], abs=0.01
    )
    assert {(p.connection, len(p.streams)) for p in packets} == {(0, 2), (1, 1)}
    sound = [p.time for p in packets if p.kind == "audio"]
    steps = [b - a for a, b in itertools.pairwise(sound)]
    assert steps == pytest.approx([1024 / 44100] * len(steps), abs=0.002)
    assert len(sound) > 10
    assert abs(sound[0]) < 0.5
    assert_balanced(run.stats(), "Demux")


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_senders_clock_arrives_by_rtcp(tmp_path):
    """mediamtx sends a report every ten seconds, and reads the same clock as this test."""
    with CameraServer(tmp_path, write_moving(tmp_path / "no-b.mp4", 48)) as server:
        cameras = Decode(server.url(), name="a"), Demux(server.url(), name="b") | DecodePackets()
        async with Merge(*cameras).open() as run:
            for name in "ab":
                (frame,) = await take(
                    run, 1, lambda f, name=name: f.info.source == name and f.info.sender_time
                )
                assert frame.info.sender_time == pytest.approx(frame.info.wall_time, abs=2)
                assert frame.info.sender_time != frame.info.wall_time
