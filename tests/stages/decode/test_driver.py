"""Every kind of recording goes through one driver, and ends in the same way."""

import contextlib
import threading

import anyio
import numpy as np
import pytest

from stages import Decode, Frame, Resize, kernels
from stages.decode._background import background
from stages.media._forward import ForwardRead
from stages.media.codec._frames import RunMaker
from stages.transform._renderer import RunJoiner
from streamkit import Device, Fork, Map, Merge, Producer, UsageError
from tests.support.clips import Unseekable, digest, read_plainly, write_moving
from tests.support.parts import Boom, assert_balanced, same, until
from tests.support.servers import file_server

KINDS = ["path", "bytes", "file", "stream", "upload", "url"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clips") / "h264.mp4"
    options = {"x264-params": "keyint=200:scenecut=0"}
    return write_moving(path, frames=1200, size=(48, 48), options=options, movflags="faststart")


@pytest.fixture
def made(monkeypatch):
    """Has an entry for each frame that a decoder has resized."""
    made, note = [], RunJoiner._note

    def noting(joiner, infos):
        made.extend(infos)
        note(joiner, infos)

    monkeypatch.setattr(RunJoiner, "_note", noting)
    return made


@contextlib.contextmanager
def source_of(kind, path):
    async def upload():
        yield path.read_bytes()

    with path.open("rb") as file, file_server(path.parent) as server:
        yield {
            "path": lambda: path,
            "bytes": path.read_bytes,
            "file": lambda: file,
            "stream": lambda: Unseekable(path.read_bytes()),
            "upload": upload,
            "url": lambda: f"{server.url}/{path.name}",
        }[kind]()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep
async def test_a_drain_passes_on_every_decoded_frame_with_no_gap(clip, kind, threads):
    with source_of(kind, clip) as source:
        async with Decode(source, name="a").open(Device(threads=threads)) as run:
            await until(lambda: run.stats()["Decode(a)"].blocked > 0.2)
            waiting = run.stats()["Decode(a)"].emitted
            await run.drain()
            frames = [frame async for frame in run]
    assert waiting < len(frames) < 1200
    assert [(f.info.index, digest(f)) for f in frames] == [
        (f.index, f.digest) for f in read_plainly(clip)[: len(frames)]
    ]
    assert (run.stats()["Decode(a)"].discarded, run.stats()["Decode(a)"].abandoned) == (0, 0)
    assert_balanced(run.stats(), "Decode")


async def test_a_drain_decodes_the_frames_between_those_of_two_decoders(clip, monkeypatch):
    """The first decoder is slow, so the second is far into its GOP when the drain comes."""
    make, drained, seen = RunMaker.add, threading.Event(), set()

    def slow(maker, picture, index, time):
        seen.add(index)
        if 10 < index < 200:
            drained.wait(0.05)
        return make(maker, picture, index, time)

    monkeypatch.setattr(RunMaker, "add", slow)
    async with Decode(clip, name="a").open(Device(threads=2)) as run:
        await until(lambda: 240 in seen)
        assert 199 not in seen
        with anyio.move_on_after(0):
            await run.drain()  # The draining goes on.
        drained.set()
        indices = [frame.info.index async for frame in run]
    # The pictures of a run that was not complete have not been resized or counted.
    assert indices == list(range(len(indices)))
    assert len(indices) > max(seen) - 32 > 200


async def test_a_cancel_counts_the_decoded_frames_as_discarded(clip, made):
    async with (Decode(clip, name="a") | Resize(8, 8)).open(Device(threads=2)) as run:
        await until(lambda: run.stats()["Decode(a)"].blocked > 0.2)
    account = run.stats()["Decode(a)"]
    assert account.discarded == len(made) - account.emitted > 0


async def test_only_a_source_that_is_drained_may_emit_without_waiting():
    class Eager(Producer):
        async def work(self, context):
            context.emit_nowait(1)

    with pytest.raises(UsageError, match="emit_nowait is for a source that is being drained"):
        await Eager().run()


@pytest.mark.parametrize("threads", [1, 3])
async def test_an_error_in_planning_comes_after_the_frames_before_it(clip, monkeypatch, threads):
    calls, next_work = [], ForwardRead.next_work

    def failing(read, *lengths):
        calls.append(1)
        if len(calls) == 3:
            raise Boom
        return next_work(read, 1)

    monkeypatch.setattr(ForwardRead, "next_work", failing)
    indices = []
    with pytest.raises(Boom):  # noqa: PT012
        async with Decode(clip).open(Device(threads=threads)) as run:
            async for frame in run:
                indices.append(frame.info.index)
    assert indices == list(range(400))


@pytest.mark.parametrize("kind", KINDS)
async def test_the_decoder_does_the_resize_for_every_kind_of_source(clip, kind, made):
    with source_of(kind, clip) as source:
        await (Decode(source, end=2) | Resize(8, 8, batch_size=16)).run()
    assert len(made) == 50


async def test_a_stalled_upload_gives_what_has_come_and_holds_no_core(tmp_path, clip):
    data = write_moving(tmp_path / "no-b.mp4", frames=200, movflags="faststart").read_bytes()

    async def stalling():
        yield data[: len(data) // 2]
        await anyio.sleep_forever()

    both = Merge(Decode(stalling(), name="up"), keep_open=True)
    async with both.open(Device(threads=1)) as run:
        for _ in range(80):
            await anext(run)
        await run.add_source(Decode(clip, name="file", end=4))
        async for frame in run:
            if (frame.info.source, frame.info.index) == ("file", 99):
                break
    assert sum(stage.abandoned for stage in run.stats().stages) == 0


async def test_a_pipe_is_not_read_far_past_the_last_wanted_frame(tmp_path):
    data = write_moving(tmp_path / "ffv1.mkv", frames=200, size=(320, 240)).read_bytes()
    pipe = Unseekable(data)
    assert len(await Decode(pipe, end=0.4).collect(Device(threads=1))) == 10
    assert pipe.tell() < len(data) / 8


async def test_a_fork_rearranges_no_pixels_on_the_event_loop(clip):
    fork = Fork(Map(same), Map(same))
    frames = await (Decode(clip, end=0.2) | fork).collect()
    assert {frame._uv is None for pair in frames for frame in pair} == {True}
    batches = await (Decode(clip, end=0.2) | Resize(8, 8, batch_size=2) | fork).collect()
    assert all(np.shares_memory(one.y, other.y) for one, other in batches)
    assert not any(item.y.flags.writeable for item in (*frames[0], *batches[0]))


async def test_a_whole_read_of_a_url_is_one_request(clip):
    with file_server(clip.parent) as server:
        assert len(await Decode(f"{server.url}/{clip.name}").collect()) == 1200
    assert (len(server.requests), clip.stat().st_size > 1 << 17) == (1, True)


async def test_timeouts_of_any_length(clip):
    with file_server(clip.parent) as server:
        patient = Decode(f"{server.url}/{clip.name}", end=1, open_timeout=1e308, read_timeout=1e308)
        assert len(await patient.collect()) == 25


async def test_only_the_first_picture_of_a_format_is_made_into_a_frame(clip, monkeypatch):
    whole, make = [], Frame._from_planes
    monkeypatch.setattr(Frame, "_from_planes", lambda *parts: whole.append(1) or make(*parts))
    await (Decode(clip, end=20) | Resize(8, 8, batch_size=16)).run(Device(threads=1))
    assert len(whole) == (501 if [*kernels.available()] == ["numpy"] else 1)


async def test_a_task_that_is_started_as_the_block_ends_does_not_outlive_it():
    async def late():
        try:
            await anyio.sleep_forever()
        finally:
            start(anyio.sleep_forever)

    with anyio.fail_after(20):
        async with background() as start:
            start(late)
            await anyio.wait_all_tasks_blocked()
    assert [task for task in anyio.get_running_tasks() if "in_scope" in task.name] == []
