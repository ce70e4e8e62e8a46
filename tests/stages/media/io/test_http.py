import gzip
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from stages import Decode, DecodeError
from streamkit import Take
from tests.stages.media.io.support import (
    access_to,
    digests,
    expected,
    refusal,
    write_hls,
    write_noise,
)
from tests.support.clips import digest
from tests.support.servers import PASSWORD, USER, file_server

SERVERS = {
    "ranges": {},
    "ranges and no ETag": {"etags": False},
    "no ranges": {"ranges": False},
    "no ranges and no ETag": {"ranges": False, "etags": False},
    "chunks alone": {"ranges": False, "etags": False, "chunked": True},
}
each_server = pytest.mark.parametrize("settings", SERVERS.values(), ids=SERVERS)


def drop_at(*counts, then=lambda: None):
    """Break the connection once after each of these numbers of bytes."""

    def drops(sent):
        if is_due := bool(drops.left) and sent >= drops.left[0]:
            del drops.left[0]
            then()
        return is_due

    drops.left = list(counts)
    return drops


@each_server
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.sweep
async def test_a_dropped_download_resumes(tmp_path, settings, name):
    path = write_noise(tmp_path / name, frames=30)  # The MP4 has its index last.
    drops = drop_at(0, 50_000, 200_000, 500_000, 1_000_000)
    with file_server(tmp_path, drops=drops, **settings) as server:
        assert await digests(f"{server.url}/{name}") == expected(path)
    assert drops.left == []


@each_server
async def test_a_download_that_cannot_resume_is_an_error(tmp_path, settings):
    path, frames = write_noise(tmp_path / "a.y4m", frames=30), []
    with file_server(tmp_path, drops=lambda sent: sent > 500_000, **settings) as server:

        async def read():
            async with Decode(f"{server.url}/a.y4m").open() as run:
                async for frame in run:
                    frames.append(digest(frame))

        with pytest.raises(DecodeError, match=r"cannot read .* broke off at byte 50\d,\d+ and"):
            await read()
    assert frames == expected(path)[:13]
    assert len(server.requests) <= 11


@each_server
@pytest.mark.parametrize("frames", [20, 30, 40])
async def test_two_files_are_never_spliced(tmp_path, settings, frames):
    path = write_noise(tmp_path / "a.y4m", frames=30)
    other = write_noise(tmp_path / "b.y4m", frames=frames, seed=1)
    other.write_bytes(path.read_bytes()[:100_000] + other.read_bytes()[100_000:])
    drops = drop_at(500_000, then=lambda: other.replace(path))
    with file_server(tmp_path, drops=drops, **settings) as server:
        assert "the file changed on the server" in await refusal(f"{server.url}/a.y4m")


@pytest.mark.parametrize("is_appended", [False, True])
async def test_a_file_may_grow_between_requests_but_not_change(tmp_path, is_appended):
    path = write_noise(tmp_path / "a.y4m", frames=30)
    frames = expected(path)
    later = write_noise(tmp_path / "b.y4m", 40 if is_appended else 30, seed=int(not is_appended))
    change = drop_at(200_000, then=lambda: later.replace(path))
    with file_server(tmp_path, drops=lambda sent: change(sent) and False) as server:
        url = f"{server.url}/a.y4m"  # With `end` it is fetched in several requests.
        if is_appended:
            assert await digests(url, end=99) == frames
        else:
            assert "the file changed on the server" in await refusal(url, end=99)
    assert change.left == []


@pytest.mark.parametrize("login", ["basic", "digest"])
async def test_a_login_in_the_url_serves_its_own_server_alone(tmp_path, clip, login):
    write_hls(tmp_path, clip)
    path = write_noise(tmp_path / "a.mp4", frames=10)
    with file_server(tmp_path, login=login) as server, file_server(tmp_path, login=login) as other:
        site = server.url.replace("//", f"//{USER}:%73{PASSWORD[1:]}@")
        assert await digests(f"{site}/a.mp4?a=b") == expected(path)
        assert await digests(f"{site}/a.m3u8") == expected(clip)
        server.redirects = {"away": f"{other.url}/a.mp4"}
        wrong = server.url.replace("//", f"//{USER}:{PASSWORD}2@")
        for url in (f"{wrong}/a.mp4", f"{server.url}/a.mp4", f"{site}/away"):
            assert "401 Unauthorized" in await refusal(url)
        assert [request.headers["Authorization"] for request in other.requests] == [None]


@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8"])
async def test_ffmpegs_http_options_go_with_every_request(tmp_path, clip, name):
    write_hls(tmp_path, clip)
    write_noise(tmp_path / "a.mp4", frames=10)
    options = {
        "headers": "X-One: 1\r\naccept: video/*\r\n",
        "user_agent": "ours",
        "referer": "http://127.0.0.1/page",
        "cookies": "a=1; path=/; domain=127.0.0.1\nb=2; path=/else\nc=3; domain=camera.example\n",
    }
    with file_server(tmp_path, redirects={"v": name}, headers={"Set-Cookie": "d=4"}) as server:
        await Decode(f"{server.url}/v", options=options).run()
    first, *later = (request.headers for request in server.requests)
    assert (first["Cookie"], len(later) > 2) == ("a=1", True)
    for headers in later:
        sent = [headers.get_all(n) for n in ("X-One", "Accept", "User-Agent", "Referer", "Cookie")]
        assert sent == [["1"], ["video/*"], ["ours"], [options["referer"]], ["a=1; d=4"]]


async def test_ffmpegs_options_for_the_request_itself(tmp_path, clip):
    path = write_noise(tmp_path / "a.mkv", frames=10)
    (tmp_path / "inside").write_bytes(b"junk" + clip.read_bytes() + b"junk")
    for ranges in (True, False):
        with file_server(tmp_path, ranges=ranges) as server:
            options = {"offset": 4, "end_offset": 4 + clip.stat().st_size}
            assert await digests(f"{server.url}/inside", options=options) == expected(clip)
    with file_server(tmp_path) as server:
        options = {"seekable": 0, "post_data": b"a=1".hex()}
        assert await digests(f"{server.url}/a.mkv", options=options) == expected(path)
    assert [(r.command, r.body, r.headers["Range"]) for r in server.requests] == [
        ("POST", b"a=1", None)
    ]


async def test_a_proxy(clip, monkeypatch):
    with file_server(clip.parent) as proxy, file_server(clip.parent) as server:
        url, address = f"{server.url}/{clip.name}", proxy.url.replace("//", "//me:you@")
        assert await digests(url, options={"http_proxy": address}) == expected(clip)
        monkeypatch.setenv("http_proxy", address)
        await Decode(url).run()
        sent = [(r.path, r.headers["Proxy-Authorization"]) for r in proxy.requests]
        assert (sent, server.requests) == ([(url, "Basic bWU6eW91")] * 2, [])
        monkeypatch.setenv("no_proxy", "localhost, 127.0.0.1")
        await Decode(url).run()
        assert (len(proxy.requests), len(server.requests)) == (2, 1)


async def test_bad_answers_and_addresses(tmp_path, clip):
    (tmp_path / "empty.mp4").touch()
    shutil.copy(clip, tmp_path / "é é.mp4")
    redirects = {"loop": "/loop", "local": clip.as_uri()}
    with file_server(tmp_path, redirects=redirects) as server:
        for name in ("é é.mp4", "%C3%A9%20%C3%A9.mp4#t=1"):
            assert await digests(f"{server.url}/{name}") == expected(clip)
        for url, message in [
            (f"{server.url}/empty.mp4", "the file is empty"),
            (f"{server.url}/absent.mp4", "404 Not Found"),
            (f"{server.url}/loop", "too many times"),
            (f"{server.url}/local", "not an HTTP URL"),
            (f"http://127.0.0.1:{PASSWORD}/x@127.0.0.1/", "is not valid"),
        ]:
            assert message in await refusal(url)
    assert "Connection refused" in await refusal(f"{server.url}/a.mp4")


def test_a_stop_ends_a_live_stream(tmp_path):
    path, stops = write_noise(tmp_path / "a.mkv", frames=10), []
    with (
        file_server(tmp_path, ranges=False, chunked=True) as server,
        access_to(f"{server.url}/{path.name}", lambda: bool(stops), live=True) as access,
    ):
        target = access.target()
        assert server.requests == []
        access.connect(target)
        file = target.file
        assert file.read(1 << 20)
        stops.append(True)
        assert not file.read(1 << 20)


async def test_numbered_images_and_a_snapshot_that_changes(tmp_path):
    for n in (1, 2, 3):
        Image.new("L", (8, 6), n).save(tmp_path / f"{n:02d}.png")
    with file_server(tmp_path) as server:
        assert [f.y[0, 0] for f in await Decode(f"{server.url}/%02d.png").collect()] == [1, 2, 3]

        def take_another(sent):
            Image.new("L", (8, 6), 9).save(tmp_path / "01.png")

        server.drops = take_another
        camera = Decode(f"{server.url}/01.png", live=True, loop=True, backlog=999)
        assert [frame.y[0, 0] for frame in await (camera | Take(3)).collect()] == [1, 9, 9]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        "",
        "-hls_flags single_file",
        "-hls_segment_type fmp4",
        "-hls_segment_type fmp4 -hls_flags single_file",
        "-hls_key_info_file key.txt",
    ],
)
@pytest.mark.sweep
async def test_hls_behind_redirects_with_drops(tmp_path, clip, monkeypatch, options, ranges):
    (folder := tmp_path / "far").mkdir()
    monkeypatch.chdir(folder)
    (folder / "key").write_bytes(b"0123456789abcdef")
    (folder / "key.txt").write_text("key\nkey\n")
    playlist = write_hls(folder, clip, *options.split())
    (tmp_path / "top").write_text("#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\nv\n")
    with file_server(tmp_path, ranges=ranges, redirects={"v": "far/a.m3u8"}) as server:
        for name in ("v", "top"):
            server.drops = drop_at(server.sent + 9000)
            assert await digests(f"{server.url}/{name}") == expected(clip)
            assert server.drops.left == []
    local = {"allow": ["files", "network"], "options": {"allowed_extensions": "ALL"}}
    assert await digests(playlist, **local) == expected(clip)


async def test_a_playlist_that_is_long_or_compressed(tmp_path, clip):
    playlist = write_hls(tmp_path, clip)
    text = playlist.read_bytes()
    playlist.write_bytes(text.replace(b"#EXTINF", b"# padding\n" * 20_000 + b"#EXTINF", 1))
    (tmp_path / "packed").mkdir()
    with file_server(tmp_path) as server:
        assert await digests(f"{server.url}/a.m3u8") == expected(clip)
        for path in tmp_path.glob("a*"):
            (tmp_path / "packed" / path.name).write_bytes(gzip.compress(path.read_bytes()))
        server.headers = {"Content-Encoding": "gzip"}
        assert await digests(f"{server.url}/packed/a.m3u8") == expected(clip)


async def test_a_playlist_says_which_part_failed(tmp_path, clip, caplog, capfd):
    playlist = write_hls(tmp_path, clip)
    variants = "".join(f"#EXT-X-STREAM-INF:BANDWIDTH=1\n{n}.m3u8\n" for n in ("a", "absent"))
    (tmp_path / "top.m3u8").write_text(f"#EXTM3U\n{variants}")
    (tmp_path / "local.m3u8").write_text(
        playlist.read_text().replace("\na", f"\nfile:{tmp_path}/a")
    )
    with file_server(tmp_path) as server:
        assert await digests(f"{server.url}/top.m3u8", on_damage="skip") == expected(clip)
        assert "absent.m3u8' is lost: Server returned 404" in caplog.text
        assert "may open only what `allow` names" in await refusal(f"{server.url}/local.m3u8")
        assert await digests(f"{server.url}/local.m3u8", allow=["files"]) == expected(clip)
        server.drops = lambda sent: server.requests[-1].path == "/a2.ts"
        assert "cannot be resumed" in await refusal(f"{server.url}/a.m3u8")
        for segment in tmp_path.glob("*.ts"):
            segment.unlink()
        assert "404 Not Found" in await refusal(f"{server.url}/a.m3u8")
    assert capfd.readouterr().err == ""


def test_a_playlist_that_is_never_closed_does_not_crash(tmp_path, clip):
    write_hls(tmp_path, clip)
    script = """
import gc, sys
from tests.stages.media.io.support import access_to, opened
for _ in range(2):
    gc.collect()
    kept = opened(access_to(sys.argv[1]).thing).thing
    next(kept.container.demux())
    kept.cycle = kept
    kept = opened(access_to(sys.argv[1]).thing).thing
"""
    with file_server(tmp_path) as server:
        subprocess.run([sys.executable, "-c", script, f"{server.url}/a.m3u8"], check=True)
