"""A reader stays right through Ctrl-C, a close on another thread, and changes to its file."""

import concurrent.futures
import os
import pickle
import shutil
import signal
import sys
import threading

import numpy as np
import pytest

from stages import DecodeError, VideoReader, probe
from stages.media.demux import _index
from stages.media.io._bytes import SeekableFile
from streamkit import ClosedError
from tests.stages.reader.support import assert_same, whole_read
from tests.support.clips import write_moving
from tests.support.servers import file_server
from tests.support.systems import posix_only


def signal_at_call(number, kind):
    """Send a signal at the very start of that call of the file's, where no `try` can catch it."""
    calls = iter(range(10**6))

    def profile(frame, event, _):
        is_ours = frame.f_code in (SeekableFile.read.__code__, SeekableFile.seek.__code__)
        if event == "call" and is_ours and next(calls) == number:
            signal.raise_signal(kind)

    sys.setprofile(profile)


@pytest.fixture
def handlers():
    """The test runner's workers may have others."""
    before = {kind: signal.getsignal(kind) for kind in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    yield
    sys.setprofile(None)
    for kind, handler in before.items():
        signal.signal(kind, handler)


@pytest.mark.usefixtures("handlers")
@pytest.mark.parametrize("name", ["h264.mkv", "h264.ts"])
@pytest.mark.parametrize(
    ("kind", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_gets_through_ffmpeg_and_the_count_is_right_afterwards(
    tmp_path, capfd, name, kind, raised
):
    path, handler = write_moving(tmp_path / name, 300), signal.getsignal(kind)
    capfd.readouterr()
    for number in range(2):
        with VideoReader(path) as video:
            for call in (lambda: len(video), lambda: probe(path)):
                signal_at_call(number, kind)
                with pytest.raises(raised):
                    call()
            assert len(video) == 300
    assert (signal.getsignal(kind), capfd.readouterr().err) == (handler, "")


def test_ctrl_c_in_the_middle_of_a_change_to_the_index(tmp_path, monkeypatch):
    def interrupt(gop):
        raise KeyboardInterrupt

    with VideoReader(write_moving(tmp_path / "h264.mkv", 300)) as video:
        video[30]
        with monkeypatch.context() as patch:
            patch.setattr(_index, "_fingerprint", interrupt)
            with pytest.raises(KeyboardInterrupt):
                len(video)
        assert len(video) == 300


@posix_only
@pytest.mark.usefixtures("handlers")
def test_ctrl_c_ends_the_wait_for_a_stalled_server(tmp_path):
    path, main = write_moving(tmp_path / "h264.mkv", 300), threading.get_ident()

    def stall(request):
        signal.pthread_kill(main, signal.SIGINT)
        return resumed.wait()

    resumed = threading.Event()
    with file_server(tmp_path) as server, VideoReader(f"{server.url}/{path.name}") as video:
        server.intercept = stall
        try:
            with pytest.raises(KeyboardInterrupt):
                len(video)
        finally:
            server.intercept = lambda request: False
            resumed.set()
        assert len(video) == 300


def test_nothing_is_freed_under_a_call_that_is_running(tmp_path, monkeypatch):
    reached, closed, read = threading.Event(), threading.Event(), SeekableFile.read

    def slow_read(window, size):
        reached.set()
        closed.wait()
        errors.append(window.error)
        return read(window, size)

    video, errors = VideoReader(write_moving(tmp_path / "h264.mkv", 300)), []
    monkeypatch.setattr(SeekableFile, "read", slow_read)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        call = pool.submit(video.frames, [])  # This opens the file once more.
        reached.wait()
        video.close()
        closed.set()
        with pytest.raises(ClosedError):
            call.result()
    assert set(errors) == {None}


def test_a_relative_path_stays_where_it_was(tmp_path, clip, whole, monkeypatch):
    write_moving(tmp_path / clip.name, 10)
    monkeypatch.chdir(clip.parent)
    with VideoReader(clip.name) as video:
        monkeypatch.chdir(tmp_path)
        with pickle.loads(pickle.dumps(video)) as copy:
            batch = copy.frames([50])
    assert_same(batch, [whole[50]])
    assert batch.infos[0].source == clip.name


@pytest.mark.parametrize("frames", [200, 300, 400])
def test_a_file_that_is_overwritten_is_an_error(tmp_path, frames):
    path = write_moving(tmp_path / "h264.mp4", 300)
    other = write_moving(tmp_path / "no-b.mp4", frames).read_bytes()
    other = other.ljust(path.stat().st_size)[: path.stat().st_size] if frames == 300 else other
    os.utime(path, (0, 0))
    with VideoReader(path) as video:
        video[0]
        path.write_bytes(other)
        with pytest.raises(DecodeError, match=r"h264\.mp4'.* has changed since it was opened"):
            video[290]


@posix_only
def test_a_file_may_be_renamed_replaced_or_added_to(tmp_path):
    path = write_moving(tmp_path / "h264.ts", 300)
    whole, data = whole_read(path), path.read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with VideoReader(path) as video, path.open("ab") as recorder:
        shutil.move(path, tmp_path / "moved.ts")
        path.write_bytes(b"another")
        recorder.write(data[len(data) // 2 :])
        recorder.flush()
        assert np.array_equal(video[100], whole[100][2])
