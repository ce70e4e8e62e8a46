"""Sources, threads, processes, event loops and closing."""

import concurrent.futures
import copy
import gc
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading

import anyio
import numpy as np
import pytest

from stages import AsyncVideoReader, DecodeError, Resize, SourceNotFoundError, VideoReader
from stages.media.codec._codec import Codec
from streamkit import ArgumentError, ClosedError, Map
from tests.stages.reader.support import assert_random_reads, assert_same, whole_read
from tests.support import ROOT
from tests.support.clips import Unseekable, write_moving
from tests.support.media import ffmpeg
from tests.support.parts import Gate, until
from tests.support.servers import web_server
from tests.support.systems import posix_only


def test_every_kind_of_source_that_seeks(tmp_path, clip, whole):
    inside = io.BytesIO(b"junk" + clip.read_bytes())
    inside.seek(4)
    with clip.open("rb") as file:
        for source in (str(clip), clip.as_uri(), clip.read_bytes(), inside, file):
            with VideoReader(source, name="mine") as video:
                assert_same(batch := video.frames([77, 1]), [whole[77], whole[1]])
                assert batch.infos[0].source == "mine"
        assert not file.closed
    ffmpeg(
        "-i", clip, "-c", "copy", "-hls_time", 1, "-hls_playlist_type", "vod", tmp_path / "a.m3u8"
    )
    with VideoReader(tmp_path / "a.m3u8", allow=["files"]) as video:
        assert_random_reads(video, whole, seed=0, rounds=4)


@posix_only
def test_live_sources_and_one_shot_streams_are_refused(tmp_path, clip):
    async def upload():
        yield b""

    os.mkfifo(tmp_path / "pipe")
    for source in (Unseekable(clip.read_bytes()), tmp_path / "pipe"):
        with pytest.raises(DecodeError, match=r"VideoReader cannot read .* only once.*use Decode"):
            VideoReader(source)
    with pytest.raises(ArgumentError, match="VideoReader: an async stream can be read only once"):
        VideoReader(upload())
    with web_server(tmp_path) as server, pytest.raises(DecodeError, match="it is live; use Decode"):
        VideoReader(f"{server.url}/mjpeg")
    with pytest.raises(SourceNotFoundError):
        VideoReader(tmp_path / "absent.mp4")


@pytest.mark.parametrize(
    "bad",
    [{"threads": 0}, {"transform": Map(print)}, {"name": ""}, {"stream": -1}, {"verify": 3}],
    ids=lambda bad: next(iter(bad)),
)
@pytest.mark.parametrize("kind", [VideoReader, AsyncVideoReader])
def test_bad_arguments_are_named(clip, kind, bad):
    with pytest.raises(ArgumentError, match=f"^{kind.__name__}: {next(iter(bad))} "):
        kind(clip, **bad)
    with pytest.raises(TypeError, match="unexpected keyword argument 'live'"):
        kind(clip, live=True)


@pytest.mark.parametrize("name", ["open.mp4", "h264.ts", "ffv1.mkv"])
def test_several_threads_share_a_reader(tmp_path, name):
    path = write_moving(tmp_path / name, frames=280, size=(64, 64))
    whole = whole_read(path)
    with VideoReader(path) as video, concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_random_reads(video, whole, seed, rounds=4), range(4)))


def read_frame(video, index):
    return video[index]


def test_a_reader_can_be_copied_and_sent_to_another_process(clip):
    with VideoReader(clip, transform=Resize(9, 7)) as video:
        frame = video[40]
        for twin in (copy.copy(video), copy.deepcopy(video), pickle.loads(pickle.dumps(video))):
            with twin:
                assert np.array_equal(twin[40], frame)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert np.array_equal(pool.apply(read_frame, (video, 40)), frame)
    refusal = pytest.raises(TypeError, match="give it a path, a URL or bytes")
    with clip.open("rb") as file, VideoReader(file) as video, refusal:
        pickle.dumps(video)


FORKING = """
import os, sys, warnings
from stages import VideoReader
warnings.simplefilter("ignore", DeprecationWarning)
video = VideoReader(sys.argv[1], threads=4)
frames = video[:60]  # This leaves a decoder with frame threads, in the middle of the GOP.
if not (child := os.fork()):
    sys.exit(int((video[30] != frames[30]).any()))
print(os.waitpid(child, 0)[1], (video[59] == frames[59]).all())
"""


@posix_only
def test_a_forked_child_opens_its_own_and_exits_cleanly(tmp_path):
    command = [sys.executable, "-c", FORKING, write_moving(tmp_path / "one-gop.mp4")]
    assert subprocess.check_output(command, cwd=ROOT, timeout=60, text=True) == "0 True\n"


async def test_it_works_inside_a_loop_and_leaves_nothing_closed_or_not(tmp_path):
    path = write_moving(tmp_path / "one-gop.mp4")
    gc.disable()
    try:
        with VideoReader(path, threads=3) as video:
            frame = video[50]
        with pytest.raises(ClosedError, match="has been closed"):
            video[0]
        assert np.array_equal(VideoReader(path, threads=3)[50], frame)
    finally:
        gc.enable()


@pytest.fixture
def gate(monkeypatch):
    """Holds every decoder at its next packet, and counts the packets."""
    gate, send = Gate(), Codec._send
    gate.threads = []

    def held(codec, packet):
        gate.threads.append(threading.current_thread())
        return gate(None) or send(codec, packet)

    monkeypatch.setattr(Codec, "_send", held)
    yield gate
    gate.opened.set()


def test_closing_ends_a_call_on_another_thread(clip, gate):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with VideoReader(clip) as video:
            call = pool.submit(video.frames, range(100))
            assert gate.reached.wait(60)
        gate.opened.set()
        assert isinstance(call.exception(), ClosedError)


async def test_the_async_reader_gives_the_same(clip, whole):
    async with AsyncVideoReader(clip) as video:
        assert (await video.length(), (await video.info()).width) == (100, 96)
        assert np.array_equal(await video[-1], whole[99][2])
        assert (await video[:9:4]).shape == (3, 64, 96, 3)
        assert_same(await video.frames([90, 3, 3]), [whole[90], whole[3], whole[3]])
        assert_same(await video.frames_at([0.21], match="after"), [whole[6]])
        with pytest.raises(IndexError, match="AsyncVideoReader: index 100 "):
            await video[100]
        with pytest.raises(DecodeError, match="it has none"):
            await video.audio()
    with pytest.raises(ClosedError):
        await video[0]
    with pytest.raises(SourceNotFoundError):
        async with AsyncVideoReader(clip.with_name("absent.mp4")):
            pass


@pytest.mark.parametrize("name", ["h264.mp4", "h264.ts", "ffv1.mkv"])
async def test_a_cancelled_call_returns_at_once_and_stops_decoding(tmp_path, name, request):
    path = write_moving(tmp_path / name)
    whole, gate = whole_read(path), request.getfixturevalue("gate")
    async with AsyncVideoReader(path, threads=1) as video:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(video.frames, range(100))
            await until(gate.reached.is_set)  # The loop is free while the decoder is held.
            tasks.cancel_scope.cancel()
        gate.opened.set()
        assert_same(await video.frames([0]), whole[:1])
        assert len(gate.threads) < 10
        assert await video.length() == 100
    assert threading.current_thread() not in gate.threads
