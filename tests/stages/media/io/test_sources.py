import io
import os
import socket
import threading
import traceback

import anyio
import numpy as np
import pytest
from PIL import Image

from stages import (
    Decode,
    DecodeError,
    Infer,
    JsonLinesSink,
    RawFrames,
    SourceNotFoundError,
    SourceTimeoutError,
    preprocessing,
)
from stages.corpus._videos import checked_videos
from streamkit import InputError, Merge, Source, StreamkitError, UsageError, Zip
from tests.support.clips import Unseekable, digest, read_plainly, write_moving
from tests.support.media import ffmpeg, real_video, tensors
from tests.support.parts import Boom, until
from tests.support.servers import PASSWORD, web_server
from tests.support.systems import IS_WINDOWS


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """An MP4 with its index at the end, as cameras and phones write them."""
    return write_moving(tmp_path_factory.mktemp("clips") / "h264.mp4", frames=40)


async def digests(source, **keywords):
    return [digest(frame) for frame in await Decode(source, **keywords).collect()]


def expected(path):
    return [frame.digest for frame in read_plainly(path, 25)]


async def chunks_of(data, size=1000):
    for at in range(0, len(data), size):
        yield data[at : at + size]


NAMES = ["-", "100%d é.mp4", "#[1] 映像.mp4"]
if not IS_WINDOWS:
    NAMES += ["a:b.mp4", "rtsp:x", "a?b#c*[1].mp4", "a\nb", os.fsdecode(b"\xff\xfe.mp4")]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
async def test_any_legal_name(tmp_path, clip, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(clip.read_bytes())
    for source in (name, tmp_path / name, anyio.Path(name)):
        assert await digests(source) == expected(clip)


async def test_bytes_files_and_file_urls_serve_many_runs(clip):
    data = clip.read_bytes()
    inside = io.BytesIO(b"junk" + data)
    inside.seek(4)
    with clip.open("rb") as file:
        for source in (data, bytearray(data), memoryview(data), inside, file, clip.as_uri()):
            decode = Decode(source)
            for _ in range(2):
                assert [digest(frame) for frame in await decode.collect()] == expected(clip)
        assert not file.closed
        assert [Decode(each).name for each in (data, inside, file)] == [
            "bytes",
            "stream",
            str(clip),
        ]


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts", "h264.avi", "vp9.webm"])
async def test_streams_are_read_once(tmp_path, name):
    path = write_moving(tmp_path / name, frames=40)
    data, frames = path.read_bytes(), expected(path)
    async with await anyio.open_file(path, "rb") as reader:
        for source in (Unseekable(data), chunks_of(data), reader):
            decode = Decode(source)
            assert [digest(frame) for frame in await decode.collect()] == frames
            with pytest.raises(UsageError, match="spent"):
                await decode.configure(name="again").collect()
    assert await digests(chunks_of(data), count=2) == [frames[0], frames[-1]]
    assert await digests(chunks_of(data), start=1, every=7) == frames[25::7]


async def test_a_named_pipe(tmp_path, clip):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(clip.read_bytes(),))
    writer.start()
    assert await digests(tmp_path / "pipe") == expected(clip)
    writer.join()


async def test_an_upload_gives_frames_before_it_ends_and_is_held_back(tmp_path):
    data = write_moving(tmp_path / "h264.ts", frames=300, size=(320, 240)).read_bytes()
    sent, closed = 0, []

    async def endless():
        nonlocal sent
        try:
            while True:
                for at in range(0, len(data), 50_000):
                    sent += 50_000
                    yield data[at : at + 50_000]
        finally:
            closed.append(True)

    async with Decode(endless(), name="up").open() as run:
        await anext(run)
        await until(lambda: run.stats()["Decode(up)"].blocked > 0.2)
    assert (sent < 16_000_000, closed, run.stats()["Decode(up)"].abandoned) == (True, [True], 0)


@pytest.mark.parametrize("sent", [0, 20_000])
async def test_a_stalled_upload_is_left_with_no_thread(clip, sent):
    stalled = anyio.Event()

    async def stalling():
        yield clip.read_bytes()[:sent]
        stalled.set()
        await anyio.sleep_forever()

    async with Decode(stalling(), name="up").open() as run:
        await stalled.wait()
    assert run.stats()["Decode(up)"].abandoned == 0


@pytest.mark.parametrize("name", ["h264.mp4", "h264.ts"])
@pytest.mark.parametrize("share", [0, 0.5])
async def test_an_error_in_the_users_stream_arrives_as_itself(tmp_path, name, share, capfd):
    data = write_moving(tmp_path / name).read_bytes()

    async def failing():
        yield data[: int(share * len(data))]
        raise Boom

    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() >= share * len(data):
                raise Boom
            return super().read(min(size, 1000))

    capfd.readouterr()
    for source in (failing(), Failing(data)):
        with pytest.raises(Boom):
            await Decode(source).run()
    with pytest.raises(InputError, match="must give bytes, not str"):
        await Decode(chunks_of("text")).run()
    assert capfd.readouterr().err == ""


async def test_numbered_images(tmp_path):
    folder = tmp_path / "100%d"
    folder.mkdir()
    for n in range(98, 103):
        Image.new("L", (8 + n % 2, 6), n).save(folder / f"shot_{n:04d}.png")
    frames = await Decode(folder / "shot_%04d.png", options={"framerate": 10}).collect()
    assert [(f.y[0, 0], f.width, f.info.time) for f in frames] == [
        (n, 8 + n % 2, (n - 98) / 10) for n in range(98, 103)
    ]
    assert [f.y[0, 0] for f in await Decode(folder / "shot_%04d.png", count=2).collect()] == [
        98,
        102,
    ]
    with pytest.raises(SourceNotFoundError):
        await Decode(folder / "shot_%d.png").run()


@pytest.mark.parametrize(
    "name", ["a.jpg", "a%d.jpg", "a.png", "a.bmp", "a.tiff", "a.webp", "a.tga"]
)
async def test_an_image_is_one_frame(tmp_path, name):
    Image.new("RGB", (30, 20), "gray").save(tmp_path / name)
    (frame,) = await Decode(tmp_path / name).collect()
    assert (frame.width, frame.height, frame.info.time) == (30, 20, 0)


async def test_a_gif_keeps_its_delays(tmp_path):
    first, *rest = (Image.new("L", (8, 8), level) for level in (0, 100, 200))
    first.save(
        tmp_path / "a.gif", save_all=True, append_images=rest, duration=[100, 500, 30], loop=0
    )
    frames = await Decode(tmp_path / "a.gif").collect()
    assert [(f.info.time, np.median(f.y)) for f in frames] == [(0, 0), (0.1, 100), (0.6, 200)]


@pytest.mark.parametrize(("default", "width"), [(None, 96), (0, 32), (2, 64)])
async def test_the_stream_is_ffmpegs_choice_or_the_users(tmp_path, default, width):
    path, options = tmp_path / "a.mkv", []
    for side in (32, 96, 64):
        options += ["-f", "lavfi", "-i", f"testsrc2=s={side}x32:d=0.04"]
    for n in range(3):
        options += ["-map", n, f"-disposition:{n}", "default" if n == default else 0]
    ffmpeg(*options, "-default_mode", "passthrough", path)
    assert len(ffmpeg("-i", path, "-f", "rawvideo", "-pix_fmt", "gray", "-")) == width * 32
    assert [frame.width for frame in await Decode(path).collect()] == [width]
    assert [frame.width for frame in await Decode(path, stream=2).collect()] == [64]
    with pytest.raises(DecodeError, match="stream=3 is asked for, and it has 3 video streams"):
        await Decode(path, stream=3).run()


async def test_cover_art_is_passed_over_unless_it_is_asked_for(tmp_path, clip):
    Image.new("RGB", (300, 300)).save(tmp_path / "cover.png")
    both = ["-i", clip, "-i", tmp_path / "cover.png", "-map", 0, "-map", 1, "-c", "copy"]
    ffmpeg(*both, "-disposition:1", "attached_pic", tmp_path / "a.mp4")
    assert await digests(tmp_path / "a.mp4") == expected(clip)
    assert [f.width for f in await Decode(tmp_path / "a.mp4", stream=1).collect()] == [300]
    assert len(await digests(real_video("ordinary/mb_sample.flac"), stream=0)) == 1


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4"])
@pytest.mark.parametrize("encoding", ["latin-1", "shift_jis", "cp1251"])
async def test_tags_in_any_encoding(tmp_path, clip, name, encoding):
    tag = "title=" + os.fsdecode("é日Ж".encode(encoding, "ignore"))
    ffmpeg("-i", clip, "-c", "copy", "-metadata", tag, "-metadata:s:v", tag, tmp_path / name)
    assert await digests(tmp_path / name) == expected(clip)


PLAYLISTS = {
    "a.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.6,\n{}\n#EXT-X-ENDLIST\n",
    "a.ffconcat": "ffconcat version 1.0\nfile {}\n",
    "disguised.mp4": "ffconcat version 1.0\nfile {}\n",
}


@pytest.mark.parametrize("name", PLAYLISTS)
async def test_a_playlist_opens_other_files_only_if_allowed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    part = write_moving(tmp_path / "h264.ts", frames=40)
    (tmp_path / name).write_text(PLAYLISTS[name].format(part.name))
    for source in (name, (tmp_path / name).read_bytes(), chunks_of((tmp_path / name).read_bytes())):
        with pytest.raises(DecodeError, match=r"it is a playlist.*allow="):
            await Decode(source).run()
    with pytest.raises(DecodeError, match="it is a playlist"):
        await Decode(name, allow=["network"]).run()
    monkeypatch.chdir(tmp_path.parent)
    assert await digests(tmp_path / name, allow=["files"]) == expected(part)


async def test_a_playlist_opens_the_network_only_if_allowed(tmp_path):
    part = write_moving(tmp_path / "h264.ts", frames=40)
    with web_server(tmp_path) as server:
        (tmp_path / "a.m3u8").write_text(PLAYLISTS["a.m3u8"].format(f"{server.url}/{part.name}"))
        for allow in ([], ["files"]):
            with pytest.raises(DecodeError, match="it is a playlist"):
                await Decode(tmp_path / "a.m3u8", allow=allow).run()
        assert server.requests == []
        assert await digests(tmp_path / "a.m3u8", allow=["network"]) == expected(part)
        assert await digests(f"{server.url}/a.m3u8") == expected(part)
        (tmp_path / "b.m3u8").write_text(PLAYLISTS["a.m3u8"].format(part.as_uri()))
        with pytest.raises(DecodeError):
            await Decode(f"{server.url}/b.m3u8").run()


async def test_http(tmp_path):
    path = write_moving(tmp_path / "h264.mp4", movflags="faststart")
    frames = expected(path)
    with web_server(tmp_path) as server:
        site = server.url.replace("//", f"//me:{PASSWORD}@")
        async with Decode(f"{site}/h264.mp4").open() as run:
            await until(lambda: run.stats().stages[0].blocked > 0.1)  # a recording never drops
            taken = [frame async for frame in run]
        assert [digest(frame) for frame in taken] == frames
        assert taken[0].info.source == f"http://me@127.0.0.1:{server.server_port}/h264.mp4"
        assert await digests(f"{site}/h264.mp4", count=2) == [frames[0], frames[-1]]
        assert await digests(f"{site}/h264.mp4", start=3) == frames[75:]
        for place, kind, message in [
            (f"absent.mp4?pwd={PASSWORD}", DecodeError, "404"),
            ("half/h264.mp4", DecodeError, "cut short|cannot read"),
            ("stall/h264.mp4", SourceTimeoutError, r"timed out \(read_timeout is 0.3 s\)"),
        ]:
            with pytest.raises(kind, match=message) as caught:
                await Decode(f"{site}/{place}", read_timeout=0.3).run()
            told = "".join(traceback.format_exception(caught.value)) + repr(caught.value.__cause__)
            assert PASSWORD not in told


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
async def test_a_server_that_never_answers_times_out(scheme):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"{scheme}://127.0.0.1:{server.getsockname()[1]}/v"
        with pytest.raises(TimeoutError, match=r"cannot open .* \(open_timeout is 0.2 s\)"):
            await Decode(url, open_timeout=0.2).run()


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
async def test_closing_while_it_connects_leaves_a_thread_that_ends_by_itself(scheme, caplog):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"{scheme}://127.0.0.1:{server.getsockname()[1]}/v"
        async with Decode(url, name="v", open_timeout=1.5).open() as run:
            await anyio.wait_readable(server)
        assert run.stats()["Decode(v)"].abandoned == 1
        assert "left to a daemon thread" in caplog.text
        await until(lambda: all("streamkit" not in t.name for t in threading.enumerate()))


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("rtsp://me:{}@cam:554/a", "rtsp://me@cam:554/a"),
        ("rtsp://me:12/a@b#{}?@cam/a", "rtsp://me@cam/a"),
        ("HTTP://:{}@[::1]:80/a", "HTTP://@[::1]:80/a"),
        ("rtsp://me@home.example:{}@cam/a", "rtsp://me@home.example@cam/a"),
        ("http://cam/v.cgi?user=me&pwd={}&n=1", "http://cam/v.cgi?user=me&pwd=***&n=1"),
        ("rtsp://cam/user=me_password={}_channel=1", "rtsp://cam/user=me_password=***"),
        ("srt://cam:9000?passphrase={}", "srt://cam:9000?passphrase=***"),
        ("https://site/a.mp4?X-Amz-Signature={}", "https://site/a.mp4?X-Amz-Signature=***"),
        ("rtsp://cam/user=me_password=a&{}_channel=1", "rtsp://cam/user=me_password=***"),
        ("https://{}@site/a.mp4", "https://***@site/a.mp4"),
        ("https://{}:@site/a.mp4", "https://***@site/a.mp4"),
        ("rtmp://{}@site/live", "rtmp://***@site/live"),
        ("https://site/a.mp4?jwt={}&n=1", "https://site/a.mp4?jwt=***&n=1"),
        ("https://site/eyJhbGciOiJI.eyJzdWIiOiIx.{}/a.mp4", "https://site/***/a.mp4"),
        ("http://hub:1984/v?src=rtsp://me:{}@cam/a", "http://hub:1984/v?src=rtsp://me@cam/a"),
        ("http://hub/v?s=rtsp%3A%2F%2Fme%3A{}%40cam", "http://hub/v?s=rtsp%3A%2F%2Fme%40cam"),
        (" rtsp://me:{}@cam/a", " rtsp://me@cam/a"),
        ("rtsp://viewer@cam/a?channel=1", "rtsp://viewer@cam/a?channel=1"),
        ("http://admin:@cam/a", "http://admin@cam/a"),
        ("https://site/@me/a.mp4?by=me@site", "https://site/@me/a.mp4?by=me@site"),
        ("http://site:8080/logo@2x.png", "http://site:8080/logo@2x.png"),
        ("clips/me:you@home pwd=1.mp4", "clips/me:you@home pwd=1.mp4"),
    ],
)
def test_names_have_no_password(given, shown):
    url = given.format(PASSWORD)
    assert Decode(url).name == Decode("a", name=url).name == shown


async def test_a_url_in_the_wrong_place_does_not_show_its_password():
    url = f"rtsp://me:{PASSWORD}@127.0.0.1/{'long' * 30}"
    async with Merge().open() as run:
        for mistake in (
            lambda: Merge(url),
            lambda: Zip((url, 1)),
            lambda: Decode("a.mp4") | url,
            lambda: Decode("a.mp4", name=(url,)),
            lambda: Decode(f" {url}").run(),
            lambda: run.add_source(url),
            lambda: run.remove_source(url),
            lambda: checked_videos("read_videos", [(url, "label")]),
            lambda: checked_videos("read_videos", [{"url": url}]),
            lambda: JsonLinesSink(f" {url}"),
            lambda: RawFrames(url, 8, 8),
            lambda: preprocessing(url),
            lambda: (Source([tensors(np.zeros((1, 2, 2, 3)))]) | Infer(url)).run(),
        ):
            with pytest.raises(StreamkitError) as caught:
                await mistake()
            assert PASSWORD not in "".join(traceback.format_exception(caught.value))
