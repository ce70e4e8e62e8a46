import collections
import itertools
import threading
import traceback

import anyio
import pytest

from stages import Concat, Decode, DecodeError, Format, Resize, SourceTimeoutError
from streamkit import Merge, Take, Zip
from tests.support.clips import digest, read_plainly, write_moving
from tests.support.parts import assert_balanced, until
from tests.support.servers import PASSWORD, CameraServer, free_port, web_server

pytestmark = pytest.mark.slow

QUICK = {"backoff": (0.05, 0.2)}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clips") / "no-b.mp4", frames=48, rate=50)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, clip):
    with CameraServer(tmp_path_factory.mktemp("server"), clip) as server:
        yield server


@pytest.fixture
def server(tmp_path, clip):
    with CameraServer(tmp_path, clip) as server:
        yield server


async def take(run, count, which=lambda frame: True):
    frames = []
    with anyio.fail_after(30):
        while len(frames) < count:
            if which(frame := await anext(run)):
                frames.append(frame)
    return frames


async def wait_for(events, kind):
    with anyio.fail_after(30):
        async for event in events:
            if event.kind == kind:
                return event
    raise AssertionError(f"the run ended with no {kind!r}")


def assert_in_order(frames):
    for a, b in itertools.pairwise(frame.info for frame in frames):
        assert (a.time <= b.time, a.index < b.index, a.arrived <= b.arrived) == (True,) * 3


@pytest.mark.parametrize("way", ["tcp", "udp", "hls"])
async def test_a_camera_gives_the_frames_that_were_sent(shared_server, clip, way):
    url = shared_server.hls_url() if way == "hls" else shared_server.url()
    camera = Decode(url, transport="udp" if way == "udp" else "tcp", open_timeout=30, backlog=999)
    async with camera.open() as run:
        frames = await take(run, 30)
        assert (await wait_for(run.events(), "connected")).source == url.replace(f":{PASSWORD}", "")
    sent = [frame.digest for frame in read_plainly(clip)]
    first = sent.index(digest(frames[0]))
    assert [digest(frame) for frame in frames] == (sent * 2)[first : first + 30]
    assert (frames[0].info.time, frames[0].info.index) == (0, 0)
    assert_in_order(frames)
    assert_balanced(run.stats(), "Decode")


async def test_a_camera_is_sampled(shared_server, clip):
    keys = {frame.digest for frame in read_plainly(clip) if frame.is_key}
    frames = await Decode(shared_server.url(), keyframes=True, end=0.7).collect()
    assert len(frames) >= 2
    assert {digest(frame) for frame in frames} <= keys
    frames = await Decode(shared_server.url(), fps=5, end=0.7).collect()
    assert [int(frame.info.time * 5 + 1e-6) for frame in frames] == [0, 1, 2, 3]
    with pytest.raises(DecodeError, match="it is live"):
        await Decode(shared_server.url(), count=3).run()


def test_a_wrong_password_or_path_is_an_error_that_does_not_show_it(shared_server, caplog):
    for url, message in [
        (shared_server.url(password=PASSWORD * 2), "401"),
        (shared_server.url("absent"), "404"),
    ]:
        with pytest.raises(DecodeError, match=message) as caught:
            anyio.run(Decode(url).run)
        told = "".join(traceback.format_exception(caught.value)) + repr(
            vars(caught.value.__cause__)
        )
        assert PASSWORD not in told + repr(caught.value.__cause__) + caplog.text


@pytest.mark.parametrize("transport", ["tcp", "udp"])
async def test_a_camera_comes_back_after_a_kill_with_another_size(
    server, tmp_path, transport, caplog
):
    camera = Decode(server.url(), transport=transport, read_timeout=1, **QUICK)
    async with camera.open() as run:
        events = run.events()
        frames = await take(run, 5)
        server.kill()
        lost = [await wait_for(events, "disconnected") for _ in range(4)]
        server.clip = write_moving(tmp_path / "no-b.mp4", frames=48, size=(128, 80), rate=50)
        server.start()
        await wait_for(events, "connected")
        frames += await take(run, 5, lambda frame: frame.width == 128)
    assert [event.message.split("again in ")[1] for event in lost] == [
        "0.05 s",
        "0.1 s",
        "0.2 s",
        "0.2 s",
    ]
    assert_in_order(frames)
    assert frames[5].info.time > frames[4].info.time + 0.35
    assert PASSWORD not in f"{lost}{run.stats()}{frames[0].info}{caplog.text}"
    assert "trying again" in caplog.text
    assert_balanced(run.stats(), "Decode")


async def test_a_frozen_camera_times_out_and_comes_back(server):
    camera = Decode(server.url(), read_timeout=0.5, open_timeout=1, **QUICK)
    async with (
        camera.open() as run,
        Decode(server.url(), read_timeout=0.5, reconnect=False).open() as once,
    ):
        events = run.events()
        await take(run, 3)
        await take(once, 3)
        server.freeze()
        assert "timed out (read_timeout" in (await wait_for(events, "disconnected")).message
        assert "timed out (open_timeout" in (await wait_for(events, "disconnected")).message
        with pytest.raises(SourceTimeoutError):
            await take(once, 999)
        server.thaw()
        back = await wait_for(events, "connected")
        await take(run, 3, lambda frame: frame.info.arrived > back.time)


async def test_closing_on_a_silent_camera_leaves_a_thread_that_ends_by_itself(server):
    async with Decode(server.url(), name="cam", read_timeout=2, open_timeout=2).open() as run:
        await take(run, 3)
        server.freeze()
        await anyio.sleep(0.2)
    assert run.stats()["Decode(cam)"].abandoned == 1
    await until(lambda: all("streamkit" not in t.name for t in threading.enumerate()))
    assert_balanced(run.stats(), "Decode")


async def test_cameras_share_batches_fairly_beside_a_dead_one_and_come_and_go(shared_server):
    def camera(name):
        return Decode(shared_server.url(), name=name)

    async def shares(batches):
        counts = collections.Counter()
        for _ in range(batches):
            await anyio.sleep(0.06)  # so that every camera has a frame waiting
            counts.update(info.source for info in (await anext(run)).infos)
        return counts

    dead = Decode(f"rtsp://127.0.0.1:{free_port()}/cam", name="dead", reconnect=True, **QUICK)
    async with (Merge(camera("a"), camera("b"), dead) | Resize(32, 32, batch_size=2)).open() as run:
        await run.add_source(camera("c"))
        with anyio.fail_after(30):
            while len(await shares(3)) < 3:
                pass
        counts = await shares(12)
        assert sorted(counts) == ["a", "b", "c"]
        assert min(counts.values()) >= 6
        for name in ("a", "dead"):
            await run.remove_source(name)
        await shares(14)
        assert sorted(await shares(4)) == ["b", "c"]
    assert_balanced(run.stats(), "Decode")
    assert run.stats()["Decode(b)"].dropped > 0


async def test_cameras_are_paired_by_time_for_concat(shared_server):
    prepare = Resize(16, 16) | Format()
    left, right = (Decode(shared_server.url(), fps=fps) | prepare for fps in (None, 10))
    batches = await (Zip(left, right, by="arrived", tolerance=0.03) | Concat() | Take(6)).collect()
    for batch in batches:
        (info,) = batch.infos
        assert batch.channels == 6
        assert abs(info.arrived - info.others[0].arrived) <= 0.03


async def test_an_mjpeg_camera_drops_its_oldest_frames_and_reconnects(tmp_path):
    with web_server(tmp_path) as server:
        async with Decode(f"{server.url}/mjpeg", name="cam", **QUICK).open() as run:
            frames = await take(run, 2)
            await until(lambda: run.stats()["Decode(cam)"].dropped >= 10)
            frames += await take(run, 3)
            server.size = (80, 60)
            frames += await take(run, 2, lambda frame: frame.width == 80)
    assert frames[4].info.index >= 14
    assert_in_order(frames)
    assert_balanced(run.stats(), "Decode")


async def test_a_stream_of_unknown_length_is_a_camera_only_if_it_is_said_to_be_live(tmp_path):
    write_moving(tmp_path / "h264.ts", frames=30)
    with web_server(tmp_path) as server:
        url = f"{server.url}/unsized/h264.ts"
        assert len(await Decode(url).collect()) == 30
        async with Decode(url, live=True, backlog=99, **QUICK).open() as run:
            frames = await take(run, 40)
            assert "has ended" in (await wait_for(run.events(), "disconnected")).message
    assert_in_order(frames)


async def test_a_capture_device():
    """FFmpeg's test generator is opened as any of its capture devices is."""
    device = Decode("testsrc2=s=64x48:r=100,format=yuyv422,realtime", format="lavfi", name="cam")
    async with device.open() as run:
        await until(lambda: run.stats()["Decode(cam)"].dropped >= 3)
        frames = await take(run, 3)
    assert (frames[2].width, frames[2].info.time) == (64, frames[2].info.index / 100)
    with pytest.raises(DecodeError, match="cannot open '/dev/null'"):
        await Decode("/dev/null", format="v4l2").run()


async def test_a_file_is_played_at_its_own_pace_and_again(clip):
    sent = read_plainly(clip)
    frames = await Decode(clip, live=True, loop=True, end=1.2, backlog=999).collect()
    assert [digest(frame) for frame in frames] == [frame.digest for frame in (sent * 2)[:60]]
    assert [frame.info.index for frame in frames] == list(range(60))
    assert [frame.info.time for frame in frames] == pytest.approx([n / 50 for n in range(60)])
    assert frames[-1].info.arrived - frames[0].info.arrived > 1


async def test_a_slow_consumer_gets_recent_frames_through_any_number_of_stages(clip):
    pipeline = Decode(clip, live=True, loop=True, name="cam") | Resize(8, 8) | Format()
    async with pipeline.open() as run:
        await until(lambda: run.stats()["Decode(cam)"].dropped >= 20)
        indices = [(await anext(run)).infos[0].index for _ in range(4)]
        await run.drain()
    assert indices[3] >= 23  # one stale frame waited on each link
    assert_balanced(run.stats(), "Decode")
