"""Servers that are busy, odd or elsewhere."""

import email.utils
import itertools
import logging
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from stages import Decode, DecodeError, Demux, SourceTimeoutError, VideoReader
from stages.media.io._options import OpenOptions
from stages.media.io._transfer import Patience, Phase, TransferError
from tests.stages.media.io.support import digests, expected, refusal, write_hls, write_noise
from tests.support.clips import digest
from tests.support.servers import PASSWORD, USER, file_server

REAL_SLEEP = Patience._sleep


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """It has 1.2 MB, and so takes several requests."""
    return write_noise(tmp_path_factory.mktemp("noise") / "a.mkv", frames=30)


def failing(when, status=503, **headers):
    """Answer with `status` wherever `when(number, path)` holds. Requests count from 0."""
    numbers = itertools.count()

    def intercept(request):
        if fails := when(next(numbers), request.path):
            request.answer(status, {name.replace("_", "-"): v for name, v in headers.items()})
        return fails

    return intercept


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("which", [0, 2])
async def test_retry_after_is_honoured(video, waits, status, which):
    intercept = failing(lambda n, _: n == which, status, Retry_After=3)
    with file_server(video.parent, intercept=intercept) as server:
        assert await digests(f"{server.url}/a.mkv", end=99) == expected(video)
    assert waits == [3]


async def test_retry_after_may_be_a_date_and_is_bounded_by_the_timeout(video, waits):
    date = email.utils.formatdate(time.time() + 60, usegmt=True)
    with file_server(video.parent) as server:
        url, server.intercept = f"{server.url}/a.mkv", failing(lambda n, _: n < 2, Retry_After=date)
        assert re.search("a wait of \\d+ s, which open_timeout=10 does not", await refusal(url))
        assert await digests(url, open_timeout=61) == expected(video)
    assert waits == [pytest.approx(50, abs=10)]


async def test_every_second_request_may_fail_but_not_all(video, waits):
    with file_server(video.parent, intercept=failing(lambda n, _: n % 2 == 0, 500)) as server:
        assert await digests(f"{server.url}/a.mkv", end=99) == expected(video)
        assert len(server.requests) > 8
        waits.clear()
        server.intercept = failing(lambda *_: True)
        assert "503 Service Unavailable" in await refusal(f"{server.url}/a.mkv")
        assert waits == [0, 0.25, 1, 2, 4]
        server.intercept = failing(lambda *_: True, 403)
        assert "403 Forbidden" in await refusal(f"{server.url}/a.mkv")
        assert len(waits) == 5


def test_a_stop_ends_the_wait(monkeypatch):
    monkeypatch.setattr(Patience, "_sleep", REAL_SLEEP)
    asked, busy = itertools.count(), TransferError("busy", "transient")
    phase = Phase(OpenOptions.checked("Decode", open_timeout=1e6), lambda: next(asked) > 0)
    busy.retry_after = 1e5
    with pytest.raises(TransferError, match="busy"):
        Patience(phase).wait_after(busy)


def odd_ranges(most=10**9, status=206, total=lambda size: size, says_which=True):
    """Send at most `most` bytes at a time, whatever is asked for."""

    def intercept(request):
        data = Path(request.directory, request.path[1:]).read_bytes()
        found = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-"))
        start = int(found[1])
        stop = min(int(found[2] or len(data)) + 1, len(data), start + most)
        if start >= len(data):
            request.answer(416)
            return True
        span = {"Content-Range": f"bytes {start}-{stop - 1}/{total(len(data))}"}
        request.answer(status, span if says_which else {}, stop - start)
        request.wfile.write(data[start:stop])
        return True

    return intercept


@pytest.mark.parametrize(
    "how",
    [
        {"most": 100_000},
        {"most": 100_000, "total": lambda size: "*"},
        {"total": lambda size: 10**30},
        {"status": 200},
        {"status": 200, "most": 100_000},
        {"status": 200, "says_which": False},
    ],
)
@pytest.mark.parametrize("name", ["a.ts", "a.m3u8"])
def test_odd_ranges_give_every_frame(tmp_path, video, how, name):
    write_hls(tmp_path, path := write_noise(tmp_path / "a.ts", 30))
    with file_server(tmp_path, intercept=odd_ranges(**how)) as server:
        url = f"{server.url}/{name}"
        assert list(map(digest, Decode(url).collect_blocking())) == expected(path)
        with VideoReader(url) as reader:
            assert len(reader) == 30


async def test_a_part_that_does_not_say_which_is_refused(video):
    with file_server(video.parent, intercept=odd_ranges(says_which=False)) as server:
        assert "did not say which" in await refusal(f"{server.url}/a.mkv")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("name", ["moved", "a.m3u8"])
async def test_no_secret_follows_to_another_server(tmp_path, clip, video, host, name):
    playlist = write_hls(tmp_path, clip)
    (tmp_path / "a.mkv").write_bytes(video.read_bytes())
    secrets = f"Authorization: Bearer {PASSWORD}\r\nX-Api-Key: {PASSWORD}\r\nReferer: page"
    with file_server(tmp_path) as store, file_server(tmp_path) as site:
        elsewhere = store.url.replace("127.0.0.1", host)
        site.redirects = {"moved": f"{elsewhere}/a.mkv"}
        playlist.write_text(playlist.read_text().replace("\na", f"\n{elsewhere}/a"))
        for options in (
            {"headers": secrets, "cookies": f"id={PASSWORD}"},
            {"headers": f"Cookie: id={PASSWORD}\r\nReferer: page"},
        ):
            await Decode(f"{site.url}/{name}", options=options, end=99).run()
    assert all(request.headers["Cookie"] == f"id={PASSWORD}" for request in site.requests)
    assert site.requests[0].headers["X-Api-Key"] == PASSWORD
    assert len(store.requests) > 4
    for request in store.requests:
        assert (PASSWORD in str(request.headers), request.headers["Referer"]) == (False, "page")


@pytest.mark.parametrize(
    "challenge",
    [{"algorithm": "SHA-256"}, {"algorithm": "MD5-sess"}, {"qop": "auth-int, auth"}],
)
async def test_kinds_of_digest(video, challenge):
    with file_server(video.parent, login="digest", redirects={"v": "a.mkv"}, **challenge) as server:
        url = f"{server.url}/v".replace("//", f"//{USER}:{PASSWORD}@")
        assert await digests(url, end=99) == expected(video)
        assert sum("Authorization" not in request.headers for request in server.requests) == 1
        server.qop = "auth-int"
        assert "a kind of login that is not supported" in await refusal(url)


async def test_a_post_that_is_answered_with_303_after_early_hints(video):
    def intercept(request):
        request.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n")
        if request.path == "/order":
            request.answer(303, {"Location": "/a.mkv"})
        return request.path == "/order"

    with file_server(video.parent, intercept=intercept) as server:
        url, options = f"{server.url}/order", {"post_data": b"a=1".hex()}
        assert await digests(url, options=options, end=99) == expected(video)
    first, *later = [(request.command, request.body) for request in server.requests]
    assert (first, set(later)) == (("POST", b"a=1"), {("GET", b"")})


async def test_the_librarys_own_log_shows_no_secret(video, caplog):
    caplog.set_level(logging.DEBUG)
    with file_server(video.parent, redirects={"v": f"a.mkv?signature={PASSWORD}"}) as server:
        await Decode(f"{server.url}/v?token={PASSWORD}").run()
    assert (PASSWORD in caplog.text, "httpcore2" in caplog.text) == (False, True)


def test_the_library_is_imported_only_for_a_url(clip):
    program = "import stages, sys; stages.probe(sys.argv[1]); sys.exit('httpx2' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, clip], check=True)


async def test_a_body_that_began_at_the_opening_has_the_timeout_of_reading(video):
    resumed = threading.Event()
    with file_server(video.parent, drops=lambda sent: sent > 10**6 and resumed.wait()) as server:
        try:
            with pytest.raises(SourceTimeoutError, match=r"read_timeout is 0\.2 s"):
                await Decode(f"{server.url}/a.mkv", open_timeout=1000, read_timeout=0.2).run()
        finally:
            resumed.set()


@pytest.mark.parametrize("lost", ["a0.ts", "a2.ts", "a3.ts"])
@pytest.mark.parametrize("how", ["busy", "empty", "local"])
def test_a_lost_segment_of_a_stored_video_is_damage(tmp_path, clip, lost, how):
    playlist, whole = write_hls(tmp_path, clip), expected(clip)
    with file_server(tmp_path) as server:
        source, keywords = f"{server.url}/a.m3u8", {"name": "a"}
        if how == "busy":
            once = iter([True])
            server.intercept = failing(lambda _, path: lost in path and next(once, False))
            assert list(map(digest, Decode(source).collect_blocking())) == whole
            server.intercept = failing(lambda _, path: lost in path)
        elif how == "empty":
            (tmp_path / lost).write_bytes(b"")
        else:
            (tmp_path / lost).unlink()
            source, keywords = playlist, {"name": "a", "allow": ["files"]}

        def count():
            with VideoReader(source, **keywords) as video:
                return len(video)

        for read in (
            Decode(source, **keywords).run_blocking,
            Demux(source, **keywords).run_blocking,
            count,
        ):
            with pytest.raises(DecodeError, match=f"{lost}' is lost"):
                read()
        with Decode(source, on_damage="skip", **keywords).open_blocking() as run:
            frames = list(run)
    assert 0 < run.stats()["Decode(a)"].failed == len(whole) - len(frames)
    assert all(f.info.index is None or digest(f) == whole[f.info.index] for f in frames)


@pytest.mark.slow
async def test_a_live_playlist_may_take_a_segments_time_and_loses_a_segment_with_an_event(
    tmp_path, clip
):
    write_hls(tmp_path, clip)
    head, numbers = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n", iter([[0, 1], [0, 1], [0, 1, 9, 2]])

    def add_segments(request):
        if request.path == "/live.m3u8" and (listed := next(numbers, None)):
            lines = "".join(f"#EXTINF:0.4,\na{n}.ts\n" for n in listed)
            (tmp_path / "live.m3u8").write_text(head + lines)

    with file_server(tmp_path, intercept=add_segments) as server:
        source = Demux(f"{server.url}/live.m3u8", read_timeout=0.1, reconnect=False)
        packets = []
        async with source.open() as run:
            with pytest.raises(SourceTimeoutError, match=r"read_timeout is 0\.1 s"):  # noqa: PT012
                async for packet in run:
                    packets.append(packet)
            events = [event.message async for event in run.events() if event.kind == "damaged"]
    assert len(packets) > 30  # Two segments have 24.
    assert ["a9.ts' is lost: Server returned 404" in event for event in events] == [True]
