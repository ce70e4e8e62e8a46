"""What one call may return, and what a stream may take on disk."""

import itertools
import shutil
import subprocess
import sys
import tracemalloc

import pytest

from stages import Decode, DecodeError, Demux, VideoReader, _limits, async_video_inputs
from streamkit import ArgumentError
from tests.support import ROOT
from tests.support.clips import Unseekable, write_moving
from tests.support.media import ffmpeg
from tests.support.servers import file_server

MAE = {"video_processor_type": "VideoMAEVideoProcessor"}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Its index comes last, so a stream of it has to be copied."""
    return write_moving(tmp_path_factory.mktemp("clips") / "h264.mp4")


def test_hours_of_silence_are_refused_before_they_are_allocated(tmp_path):
    late = "color=s=16x16:d=0.2,setpts='if(eq(N,4),20000/TB,PTS)'"
    inputs = ["-f", "lavfi", "-i", late, "-f", "lavfi", "-i", "sine=r=48000:d=0.2"]
    ffmpeg(*inputs, "-vsync", "passthrough", "-ac", 2, tmp_path / "a.mkv")
    tracemalloc.start()
    try:
        with VideoReader(tmp_path / "a.mkv") as video:
            with pytest.raises(ArgumentError, match=r"is 4,294,967,296; .* or raise max_bytes"):
                video.audio()
            assert video.audio(0, 1).any()
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_max_bytes_is_the_limit(clip):
    with VideoReader(clip, max_bytes=10 * 96 * 64 * 3) as video:
        assert len(video[:10]) == 10
        with pytest.raises(ArgumentError, match=r"^VideoReader: 11 frames of .* is 184,320; read"):
            video[:11]


LIMITED = """
import resource, sys
from stages import Resize, VideoReader
with VideoReader(sys.argv[1], threads=1, transform=Resize(4000, 4000)) as video:
    resource.setrlimit(getattr(resource, sys.argv[2]), (2 << 30, 2 << 30))
    print(len(video[:2]))
    video[:44]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what a process holds")
@pytest.mark.parametrize(("kind", "name"), [("RLIMIT_AS", "-v"), ("RLIMIT_DATA", "-d")])
def test_the_process_limits_count_with_what_it_holds(clip, kind, name):
    command = [sys.executable, "-c", LIMITED, clip, kind]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "2\n"
    assert f"take 2,112,000,000 bytes, and ulimit {name} leaves this process" in result.stderr


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 5000, "memory.max": 9000}, 5000),
        ("0::/hidden", {"memory.max": 7000}, 7000),
        ("5:cpu:/\n4:memory:/a", {"memory/a/memory.limit_in_bytes": 3000}, 3000),
        ("0::/", {}, 1 << 62),
    ],
)
def test_the_containers_limit_is_found(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _limits.container_memory(tmp_path) == limit


def test_the_containers_limit_is_heeded(clip, monkeypatch, request):
    monkeypatch.setattr(_limits, "container_memory", lambda root: 10**6)
    _limits.total_memory.cache_clear()
    request.addfinalizer(_limits.total_memory.cache_clear)
    with VideoReader(clip) as video, pytest.raises(ArgumentError, match="container's memory limit"):
        video[:]


async def test_an_endless_upload_is_refused(clip):
    async def endless():
        yield clip.read_bytes()[:100]
        for chunk in itertools.repeat(bytes(1 << 16)):
            yield chunk

    limit = {"spool_bytes": 10**6}
    for read in (
        Decode(endless(), **limit).run,
        Demux(endless(), **limit).run,
        lambda: async_video_inputs(MAE, endless(), **limit),
    ):
        with pytest.raises(DecodeError, match=r"limit of 1,000,000 bytes .* raise spool_bytes"):
            await read()


def test_a_copy_leaves_half_of_the_disk_free_and_a_declared_size_is_refused_at_once(
    clip, monkeypatch
):
    data, usage = clip.read_bytes(), shutil.disk_usage(clip)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * len(data) - 2))
    with pytest.raises(DecodeError, match=f"over the limit of {len(data) - 1:,} bytes"):
        Decode(Unseekable(data)).run_blocking()
    assert len(Decode(Unseekable(data), spool_bytes=len(data)).collect_blocking()) == 100
    stalls = {"ranges": False, "drops": lambda sent: sent > 50_000}
    with file_server(clip.parent, **stalls) as server, pytest.raises(DecodeError, match="limit"):
        VideoReader(f"{server.url}/{clip.name}")
