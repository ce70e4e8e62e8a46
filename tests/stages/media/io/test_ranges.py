import concurrent.futures
import io
import os
import subprocess
import sys

import anyio
import pytest

from stages import Decode, DecodeError, SourceNotFoundError, VideoReader
from stages.corpus import _videos
from stages.media.io import _access, _files
from tests.stages.media.io.support import (
    GOP,
    access_to,
    digests,
    expected,
    gop_at,
    opened,
    packets,
    refusal,
    stored_packets,
)
from tests.support.clips import Unseekable, write_moving
from tests.support.media import write_clip
from tests.support.servers import PASSWORD, USER, file_server, hang_up, s3_server

PLACES = (490, 120, 300, 40, 400)


@pytest.fixture(scope="module")
def stored(large):
    return stored_packets(large)


def assert_gops(source, stored, places=PLACES):
    """Return how many bytes those GOPs have."""
    assert source.can_seek
    for place in places:
        assert gop_at(source.container, place) == stored[place : place + GOP]
    return sum(len(packet) for place in places for packet in stored[place : place + GOP])


def test_seeks_fetch_little_more_than_their_gops(large, stored):
    with file_server(large.parent) as server, access_to(f"{server.url}/{large.name}") as access:
        with opened(access) as source:
            opening = server.sent
            needed = assert_gops(source, stored)
        assert opening < 500_000
        assert needed <= server.sent - opening < 1.4 * needed < large.stat().st_size / 5
        assert len(server.connections) < len(server.requests) / 2
        requests = len(server.requests)
        with opened(access):
            assert len(server.requests) == requests  # The header was kept.


def test_a_whole_read_fetches_each_byte_once_in_few_requests(large, stored):
    with file_server(large.parent) as server, access_to(f"{server.url}/{large.name}") as access:
        with opened(access) as source:
            assert packets(source.container) == stored
        assert server.sent < 1.02 * large.stat().st_size
        assert len(server.requests) < 20


def test_a_reader_outlives_its_connection_its_redirect_and_the_servers_ranges(large, stored):
    with (
        file_server(large.parent) as far,
        file_server(large.parent, redirects={"v": f"{far.url}/{large.name}"}) as server,
        access_to(f"{server.url}/v") as access,
        opened(access) as source,
    ):
        hang_up(far)
        assert_gops(source, stored, [300])
        assert len(server.requests) == 1
        far.login, server.redirects["v"] = "basic", large.name
        assert_gops(source, stored, [100])
        server.ranges = False
        assert_gops(source, stored, [200, 40])


def test_a_server_without_ranges_is_asked_once(large, stored):
    with file_server(large.parent, ranges=False) as server:
        with access_to(f"{server.url}/{large.name}", rereads=True) as access:
            for _ in range(2):
                with opened(access) as source:
                    assert_gops(source, stored)
        assert (len(server.requests), server.sent) == (1, large.stat().st_size)


async def test_count_downloads_a_stream_once(tmp_path):
    path = write_moving(tmp_path / "h264.ts", frames=40)
    with file_server(tmp_path, ranges=False) as server:
        assert await digests(f"{server.url}/h264.ts", count=8) == await digests(path, count=8)
        assert len(server.requests) == 1
        with access_to(f"{server.url}/h264.ts") as access, opened(access) as source:
            assert not source.can_seek


def test_a_copy_that_was_stopped_or_failed_is_never_taken_for_the_file(large, stored):
    with file_server(large.parent, ranges=False) as server:
        url, stops = f"{server.url}/{large.name}", [True]
        with access_to(url, lambda: bool(stops), rereads=True) as access:
            with pytest.raises(DecodeError, match="it was stopped"):
                opened(access)
            stops.clear()
            with opened(access) as source:
                assert packets(source.container) == stored
        assert len(server.requests) == 1
        server.sent, server.drops = 0, lambda sent: sent > 100_000
        with access_to(url, rereads=True) as access:
            with pytest.raises(DecodeError, match="cannot be resumed"):
                opened(access)
            server.drops = lambda sent: False
            with opened(access) as source:
                assert packets(source.container) == stored


class Wrapped(io.BytesIO):
    """A subclass is read through its own methods."""


@pytest.fixture(params=["path", "bytes", "file", "object", "stream", "ranges", "no ranges"])
def shared(request, large):
    with (
        large.open("rb") as file,
        file_server(large.parent, ranges=request.param == "ranges") as server,
    ):
        kinds = {"bytes": bytes, "object": Wrapped, "stream": Unseekable}
        source = {"path": large, "file": file}.get(request.param, f"{server.url}/{large.name}")
        if request.param in kinds:
            source = kinds[request.param](large.read_bytes())
        with access_to(source, rereads=True) as access:
            yield access


@pytest.mark.sweep
def test_inputs_on_many_threads_have_positions_of_their_own(shared, stored):
    def read(first):
        with opened(shared) as one, opened(shared) as other:
            both = zip(one.container.demux(), other.container.demux(), range(30), strict=False)
            assert [(bytes(a), bytes(b)) for a, b, _ in both] == [(p, p) for p in stored[:30]]
            return assert_gops(one, stored, range(first, 500, 80))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(read, (0, 10, 20, 30)))


@pytest.mark.parametrize("kind", ["path", "file", "url"])
def test_a_forked_child_reads_beside_its_parent(large, kind):
    script = """
import os, sys
from stages.media.io._ranges import FIRST_REQUEST
from tests.stages.media.io.support import *
kind, path, url = sys.argv[1:]
stored = stored_packets(path)
with access_to({"path": path, "file": open(path, "rb"), "url": url}[kind]) as access:
    with opened(access) as source:
        gop_at(source.container, 490)
    # Read exactly one request's worth, which leaves its connection open for the next.
    access.connect(target := access.target())
    target.file.seek(40 * FIRST_REQUEST)
    for _ in range(FIRST_REQUEST // 1024):
        target.file.read(1024)
    child = os.fork()
    with opened(access) as source:
        for place in list(range(0 if child else 10, 500, 20)) * (1 if kind == "url" else 20):
            assert gop_at(source.container, place) == stored[place : place + GOP]
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    with file_server(large.parent) as server:
        arguments = kind, large, f"{server.url}/{large.name}"
        subprocess.run([sys.executable, "-c", script, *arguments], check=True)


def test_a_local_file_is_scanned_in_large_reads_and_sampled_in_small_ones(
    large, stored, monkeypatch
):
    sizes, pread = [], os.pread
    monkeypatch.setattr(_files.os, "pread", lambda f, n, at: sizes.append(n) or pread(f, n, at))
    with access_to(large) as access, opened(access) as source:
        assert packets(source.container) == stored
        assert len(sizes) < large.stat().st_size / 200_000
        sizes.clear()
        source.container.seek(1_000_000)
        next(source.container.demux())
        assert 0 < sum(sizes) < 100_000


@pytest.fixture(scope="module")
def s3(large):
    with s3_server(large.parent.parent) as variables:
        yield variables


@pytest.fixture
def in_store(s3, monkeypatch):
    """Give the URL of a file. It names the server and the region, so no other host is asked."""
    for name, value in (s3 | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    query = f"region=us-east-1&endpoint_override={s3['AWS_ENDPOINT_URL']}"
    return lambda path, login="": f"s3://{login}{path.parent.name}/{path.name}?{query}"


def test_an_object_store_is_read_by_ranges(in_store, large, stored, monkeypatch):
    fetched, fetch = [], _access.StoredFile.fetch

    def counting(*arguments):
        reply = fetch(*arguments)
        fetched.append(reply.stop - reply.start)
        return reply

    monkeypatch.setattr(_access.StoredFile, "fetch", counting)
    with VideoReader(in_store(large)) as video, VideoReader(large) as local:
        assert (video[490] == local[490]).all()
    assert 0 < sum(fetched) < large.stat().st_size / 10
    fetched.clear()
    with access_to(in_store(large)) as access:
        with opened(access) as source:
            needed = assert_gops(source, stored)
        assert needed < sum(fetched) < 1.4 * needed + 500_000
        with opened(access) as source:
            assert packets(source.container) == stored


def test_decode_takes_an_object_store(in_store, clip):
    login = f"{USER}:{PASSWORD}@"
    for url in (in_store(clip), in_store(clip, login)):
        assert anyio.run(digests, url) == expected(clip)
    with pytest.raises(SourceNotFoundError, match="there is no such file"):
        anyio.run(digests, in_store(clip.with_name("absent.mp4")))
    assert "cannot open 's3://" in anyio.run(refusal, in_store(clip, f"{USER}:{PASSWORD}2@"))


@pytest.mark.parametrize("scheme", ["s3", "gs", "gcs"])
async def test_an_object_store_needs_pyarrow(scheme, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in await refusal(f"{scheme}://bucket/a.mp4")


@pytest.mark.parametrize(
    "url",
    ["abfs://box/a.mp4", "abfss://box@account.example/a.mp4", "hdfs://node:8020/box/a.mp4"],
)
def test_a_file_system_that_is_given_serves_its_own_urls(url, tmp_path):
    fs = pytest.importorskip("pyarrow.fs")
    (tmp_path / "box").mkdir()
    write_clip(tmp_path / "box" / "a.mp4", frames=5)
    store = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    with _videos.opened(Decode(url), store) as video:
        assert len(video.collect_blocking()) == 5
