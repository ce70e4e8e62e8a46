"""How many decoders and threads a run uses, and how much it holds."""

import io
import threading
import time

import anyio
import pytest

from stages import Decode, Resize
from stages.decode._session import Session
from stages.media._forward import ForwardRead
from stages.media.codec._codec import CodecTemplate
from stages.media.codec._decoder import Decoder
from stages.media.codec._frames import RunMaker
from streamkit import Device, Merge, Source, Stage
from tests.support.clips import digest, read_plainly, write_moving
from tests.support.media import write_clip
from tests.support.parts import until
from tests.support.reference import psnr


@pytest.fixture
def decoders(monkeypatch):
    """The frame threads of each decoder that is made."""
    made, make = [], CodecTemplate.new_context
    monkeypatch.setattr(CodecTemplate, "new_context", lambda s, n: made.append(n) or make(s, n))
    return made


def test_gops_go_to_decoders_of_their_own_and_one_gop_to_frame_threads(tmp_path, decoders):
    many = write_moving(tmp_path / "open.mp4", frames=600, size=(320, 240))
    frames = anyio.run(Decode(many).collect, Device(threads=4))
    assert [digest(frame) for frame in frames] == [f.digest for f in read_plainly(many)]
    assert decoders.count(1) >= 2
    one = write_moving(tmp_path / "one-gop.mp4")
    for threads, expected in [(1, [1]), (4, [6]), (64, [16])]:
        decoders.clear()
        anyio.run(Decode(one).run, Device(threads=threads))
        assert decoders == expected


@pytest.mark.parametrize("name", ["hevc-open.mkv", "hevc.mp4"])
def test_short_gops_are_joined_and_less_so_near_the_end(tmp_path, monkeypatch, name):
    path = write_moving(tmp_path / name, frames=800)
    lengths, decode = [], ForwardRead.decode

    def counting(read, decoder, task, *more):
        lengths.append(task.frame_count)
        return decode(read, decoder, task, *more)

    monkeypatch.setattr(ForwardRead, "decode", counting)
    frames = anyio.run(Decode(path).collect, Device(threads=2))
    assert [digest(frame) for frame in frames] == [f.digest for f in read_plainly(path)]
    assert max(lengths) >= 80
    assert max(lengths[0], lengths[-1]) < 60


def test_sources_share_the_budget(tmp_path, decoders):
    one = write_moving(tmp_path / "one-gop.mp4", frames=400)
    anyio.run(Merge(*[Decode(one)] * 4).run, Device(threads=4))
    assert decoders == [1] * 4


@pytest.mark.parametrize("resized", [False, True])
async def test_frames_that_wait_stay_within_the_byte_budget(tmp_path, resized):
    path = write_clip(tmp_path / "a.mp4", 150, (1280, 720), g="24", preset="ultrafast", bf="0")
    source = Decode(path, name="a")
    async with (source | Resize(1280, 720) if resized else source).open(Device(threads=2)) as run:
        await until(lambda: run.stats()["Decode(a)"].blocked > 0.5)
    assert run.stats()["Decode(a)"].discarded * 1280 * 720 * 1.5 < 64e6 + 12e6


async def test_a_stalled_consumer_gets_no_gop_after_those_that_were_begun(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 2500, g="500", sc_threshold="0", preset="ultrafast")
    async with Decode(path, name="a").open(Device(threads=2)) as run:
        await until(lambda: run.stats()["Decode(a)"].blocked > 0.5)
    # Two decoders, of which one may end its GOP before the other has filled the link.
    assert run.stats()["Decode(a)"].entered <= 3 * 500


async def test_a_short_last_gop_gets_no_frame_threads_beside_idle_decoders(tmp_path, decoders):
    path = write_clip(tmp_path / "a.mp4", 5 * 70, g="70", sc_threshold="0", preset="ultrafast")
    async with Decode(path).open(Device(threads=2)) as run:
        async for frame in run:
            if frame.info.index % 70 == 0:
                await anyio.sleep(0.05)  # for both decoders to come to rest
    assert set(decoders) == {1}


def test_no_deblocking_is_close_and_not_exact(tmp_path):
    path = write_moving(tmp_path / "h264.mp4", frames=20)
    exact, rough = (anyio.run(Decode(path, deblock=on).collect)[-1].y for on in (True, False))
    assert 30 < psnr(exact, rough) < 70


async def test_a_hundred_pipelines_share_the_default_device(tmp_path):
    path = write_moving(tmp_path / "h264.mp4", frames=20, size=(32, 32))
    devices, threads = set(), []

    class Watch(Stage):
        async def work(self, context):
            devices.add(context.device)
            async for _ in context:
                threads.append(threading.active_count())

    async with anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon((Decode(path) | Resize(8, 8, batch_size=10) | Watch()).run)
    assert (len(devices), len(threads)) == (1, 200)
    assert max(threads) < 40 + 4 * devices.pop().threads


async def test_local_sources_are_opened_a_few_at_a_time(tmp_path, monkeypatch):
    path = write_moving(tmp_path / "h264.mp4", frames=1, size=(32, 32))
    opening, most, original = [], [], Session.open

    def slowly(session, *arguments, **keywords):
        opening.append(session)
        time.sleep(0.005)
        most.append(len(opening))
        opening.pop()
        return original(session, *arguments, **keywords)

    monkeypatch.setattr(Session, "open", slowly)
    monkeypatch.setattr("stages.decode._budget._LONGEST_OPENING", 60)
    await Merge(*[Decode(path)] * 20, concurrency=20).run(Device(threads=2))
    assert (len(most), max(most) <= 2) == (20, True)


async def test_an_opening_that_hangs_does_not_hold_up_the_others(tmp_path):
    path = write_moving(tmp_path / "h264.mp4", frames=5, size=(32, 32))
    release, device = threading.Event(), Device(threads=1)

    class Hanging(io.BytesIO):
        def read(self, size=-1):
            release.wait()
            return super().read(size)

    async with Decode(Hanging(path.read_bytes())).open(device) as hanging:
        try:
            assert len(await Decode(path).collect(device)) == 5
        finally:
            release.set()
        assert len([frame async for frame in hanging]) == 5


def test_a_run_inside_a_kernel_has_a_budget_of_its_own():
    class Nesting(Stage):
        input_memory = "device"

        async def work(self, context):
            def inner(depth):
                if not depth:
                    return "end"
                with (Source([depth - 1]) | Nesting()).open_blocking() as run:
                    return next(run)

            async def hold_every_core(depth):
                return await context.queue.run(inner, depth, threads=context.device.threads)

            await context.map(hold_every_core)

    assert anyio.run((Source([2]) | Nesting()).collect) == ["end"]


async def test_an_upload_is_planned_only_while_its_sender_is_ahead(tmp_path, monkeypatch):
    options = {"x264-params": "keyint=100:scenecut=0", "qp": "0"}
    data = write_moving(
        tmp_path / "h264.ts", coding="h264.mp4", frames=300, size=(160, 120), options=options
    ).read_bytes()
    assert len(data) > 1 << 19
    tasks, decode, go_on = [], Decoder.decode, anyio.Event()
    monkeypatch.setattr(Decoder, "decode", lambda *a: tasks.append(1) or decode(*a))
    expected = [(f.info.index, f.y.tobytes()) for f in await Decode(data).collect()]
    tasks.clear()

    async def stalling():
        yield data[:-20_000]
        await go_on.wait()
        yield data[-20_000:]

    frames = []
    async with Decode(stalling(), format="mpegts", options={"analyzeduration": 1}).open() as run:
        async for frame in run:
            frames.append((frame.info.index, frame.y.tobytes()))
            if len(frames) == 250:  # A scan would wait for the rest of the last GOP.
                go_on.set()
    assert (frames, bool(tasks)) == (expected, True)


async def test_a_decoder_that_waits_for_a_core_counts_as_blocked(tmp_path):
    device, path = Device(threads=1), write_moving(tmp_path / "h264.mp4", frames=24)
    is_free = threading.Event()
    async with device.queue() as queue:
        holder = await queue.launch(is_free.wait)
        async with Decode(path).open(device) as run:
            try:
                await until(lambda: run.stats().elapsed > 0.5)
            finally:
                is_free.set()
            assert len([frame async for frame in run]) == 24
        await holder
    assert run.stats().stages[0].blocked > 0.1


async def test_a_decoder_that_reads_ahead_of_a_full_link_counts_as_busy(tmp_path, monkeypatch):
    make, is_there, go_on = RunMaker.add, threading.Event(), threading.Event()

    def pausing(maker, picture, index, seconds):
        if index == 20 and not go_on.is_set():
            is_there.set()
            go_on.wait()
        time.sleep(0.06)  # Each frame ends a time slice, and so is emitted.
        make(maker, picture, index, seconds)
        maker.finish()

    monkeypatch.setattr(RunMaker, "add", pausing)
    source = Decode(write_clip(tmp_path / "a.mp4", 24), name="a")
    async with source.open(Device(threads=1)) as run:
        try:
            await until(lambda: is_there.is_set() and run.stats()["consumer"].queue_depth == 16)
            await anyio.sleep(0.1)
            before = run.stats()["Decode(a)"]
            await anyio.sleep(0.1)
            after = run.stats()["Decode(a)"]
        finally:
            go_on.set()
    assert (after.blocked, after.busy > before.busy) == (before.blocked, True)
