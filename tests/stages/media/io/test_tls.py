import datetime
import shutil
import subprocess

import av
import pytest
import trustme

from stages import Decode
from streamkit import ArgumentError, Take
from tests.stages.media.io.support import digests, expected, refusal, write_hls
from tests.support.clips import digest, write_moving
from tests.support.servers import PASSWORD, USER, CameraServer, file_server

AUTHORITY, STRANGER = trustme.CA(), trustme.CA()
GOOD = AUTHORITY.issue_cert("127.0.0.1", "localhost")
MISNAMED = AUTHORITY.issue_cert("camera.example", "127.0.0.2")
EXPIRED = AUTHORITY.issue_cert("127.0.0.1", not_after=datetime.datetime(2001, 1, 1))


@pytest.fixture(autouse=True)
def pem(tmp_path, monkeypatch):
    """Return the file of the servers' authority. The trust store has only another one."""
    STRANGER.cert_pem.write_to_path(tmp_path / "stranger.pem")
    AUTHORITY.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "stranger.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "absent"))
    return tmp_path / "authority.pem"


def ways_to_trust(pem, monkeypatch):
    """Give the keywords of each way, with the environment set for it."""
    yield from ({"verify": verify} for verify in (False, pem, str(pem)))
    yield from ({"options": options} for options in ({"tls_verify": 0}, {"ca_file": pem}))
    with monkeypatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(pem))
        yield {}
    if shutil.which("openssl") is None:
        pytest.skip("the openssl program is not installed")
    (folder := pem.parent / "hashed").mkdir()
    shutil.copy(pem, folder)
    subprocess.run(["openssl", "rehash", folder], check=True)
    yield {"verify": folder}
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    yield {}


async def assert_refused(url, why="", **keywords):
    message = await refusal(url, **keywords)
    assert ("certificate" in message, "verify=" in message, why in message) == (True,) * 3, message


async def test_https_is_read_only_from_a_trusted_server(clip, pem, monkeypatch):
    with file_server(clip.parent, GOOD) as server:
        url = f"{server.url}/{clip.name}".replace("//", f"//{USER}:{PASSWORD}@")
        await assert_refused(url)
        await assert_refused(url, verify=False, options={"tls_verify": 1})
        assert server.requests == []
        for keywords in ways_to_trust(pem, monkeypatch):
            assert await digests(url, **keywords) == expected(clip)
        await assert_refused(url, verify=pem.with_name("stranger.pem"))  # in place of the store


@pytest.mark.parametrize(
    ("certificate", "host", "why"),
    [
        (MISNAMED, "127.0.0.1", "IP address mismatch"),
        (MISNAMED, "localhost", "Hostname mismatch"),
        (EXPIRED, "127.0.0.1", "expired"),
    ],
)
async def test_a_trusted_authority_is_not_enough(clip, pem, certificate, host, why):
    with file_server(clip.parent, certificate) as server:
        url = f"https://{host}:{server.server_port}/{clip.name}"
        await assert_refused(url, why, verify=pem)
        if certificate is MISNAMED:
            options = {"verifyhost": "camera.example"}
            assert await digests(url, verify=pem, options=options) == expected(clip)


async def test_a_redirect_and_a_proxy_are_checked_too(clip, pem, monkeypatch):
    with file_server(clip.parent, GOOD) as secure, file_server(clip.parent) as plain:
        plain.redirects = {"v": f"{secure.url}/{clip.name}"}
        proxied = {"http_proxy": plain.url}
        for url, options in [(f"{plain.url}/v", {}), (plain.redirects["v"], proxied)]:
            await assert_refused(url, options=options)
            assert await digests(url, verify=pem, options=options) == expected(clip)
        assert plain.requests[-1].command == "CONNECT"
        plain.requests.clear()
        monkeypatch.setenv("https_proxy", plain.url)
        assert await digests(plain.redirects["v"], verify=pem) == expected(clip)
        assert [request.command for request in plain.requests] == ["CONNECT"]


@pytest.mark.parametrize("secure_part", ["a.m3u8", "key", "a0.ts", "a2.ts"])
@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.sweep
async def test_every_part_of_a_playlist_is_checked(tmp_path, clip, pem, secure_part, is_local):
    (tmp_path / "key").write_bytes(b"0123456789abcdef")
    (tmp_path / "key.txt").write_text(f"key\n{tmp_path / 'key'}\n")
    playlist = write_hls(tmp_path, clip, "-hls_key_info_file", tmp_path / "key.txt")
    top = tmp_path / "top.m3u8"
    top.write_text("#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\na.m3u8\n")
    with file_server(tmp_path, GOOD) as secure, file_server(tmp_path) as plain:
        for name in ("a.m3u8", "key", "a0.ts", "a1.ts", "a2.ts", "a3.ts"):
            url = f"{(secure if name == secure_part else plain).url}/{name}"
            for file in (top, playlist):
                text = file.read_text().replace(f'"{name}"', f'"{url}"')
                file.write_text(text.replace(f"\n{name}", f"\n{url}"))
        source = top if is_local else f"{plain.url}/top.m3u8"
        await assert_refused(source, allow=["network"])
        assert secure.requests == []
        for verify in (pem, False):
            assert await digests(source, allow=["network"], verify=verify) == expected(clip)
        assert [request.path for request in secure.requests] == [f"/{secure_part}"] * 2


async def test_other_playlists_never_use_tls_unchecked(tmp_path):
    write_moving(tmp_path / "h264.ts", frames=10)
    (tmp_path / "a.ffconcat").write_text("ffconcat version 1.0\nfile moved.ts\n")
    with (
        file_server(tmp_path, GOOD, ranges=False) as secure,
        file_server(tmp_path, ranges=False) as plain,
    ):
        plain.redirects = {"moved.ts": f"{secure.url}/h264.ts"}
        assert "certificates" in await refusal(f"{plain.url}/a.ffconcat")
        assert secure.requests == []
        if av.__version__ < "19":
            assert len(await digests(f"{plain.url}/a.ffconcat", verify=False)) == 10
        plain.redirects = {"moved.ts": "/h264.ts"}
        assert len(await digests(f"{plain.url}/a.ffconcat")) == 10


async def test_a_client_certificate_is_sent(tmp_path, clip, pem):
    client = AUTHORITY.issue_cert("viewer.example")
    client.cert_chain_pems[0].write_to_path(tmp_path / "client.pem")
    client.private_key_pem.write_to_path(tmp_path / "client.key")
    options = {"cert_file": tmp_path / "client.pem", "key_file": tmp_path / "client.key"}
    with file_server(clip.parent, GOOD, client_authority=AUTHORITY) as server:
        url = f"{server.url}/{clip.name}"
        await refusal(url, verify=pem)
        assert await digests(url, verify=pem, options=options) == expected(clip)


async def test_a_bad_verify(tmp_path, clip):
    for verify in (None, 1, "", b"a.pem"):
        with pytest.raises(ArgumentError, match=r"^Decode: verify must be True, False or the path"):
            Decode(clip, verify=verify)
    with file_server(clip.parent, GOOD) as server:
        for scheme in ("https", "rtsps"):
            for verify in (tmp_path / "absent.pem", clip):
                message = await refusal(server.url.replace("https", scheme), verify=verify)
                assert f"{str(verify)!r}, from `verify` or `options`, does not load" in message


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clips") / "no-b.mp4", frames=48, rate=50)


@pytest.fixture(scope="module")
def camera(tmp_path_factory, played):
    with CameraServer(tmp_path_factory.mktemp("camera"), played, GOOD) as server:
        yield server


@pytest.fixture(scope="module")
def misnamed_camera(tmp_path_factory, played):
    with CameraServer(tmp_path_factory.mktemp("camera"), played, MISNAMED) as server:
        yield server


async def assert_plays(url, played, **keywords):
    frames = await (Decode(url, **keywords) | Take(2)).collect()
    assert [digest(frame) in expected(played) for frame in frames] == [True, True]


@pytest.mark.parametrize("scheme", ["rtsps", "rtmps"])
@pytest.mark.sweep
@pytest.mark.slow
async def test_a_camera_is_read_only_if_it_is_trusted(camera, played, pem, monkeypatch, scheme):
    await assert_refused(camera.tls_url(scheme))
    for keywords in ways_to_trust(pem, monkeypatch):
        await assert_plays(camera.tls_url(scheme), played, **keywords)


@pytest.mark.parametrize("scheme", ["rtsps", "rtmps"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_camera_must_have_its_own_name(misnamed_camera, played, pem, scheme, host):
    url = misnamed_camera.tls_url(scheme, host)
    await assert_refused(url, "mismatch", verify=pem, end=0.1)
    await assert_plays(url, played, verify=pem, options={"verifyhost": "camera.example"})


async def test_a_self_signed_certificate_is_its_own_authority(tmp_path, clip, played):
    """As cameras make them: with no mark of an authority, and with a name that is not the host."""
    if shutil.which("openssl") is None:
        pytest.skip("the openssl program is not installed")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout own.key -out own.pem -subj /CN=cam"
    command += " -addext basicConstraints=CA:FALSE"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    own = trustme.LeafCert(*((tmp_path / n).read_bytes() for n in ("own.key", "own.pem")), [])
    keywords = {"verify": tmp_path / "own.pem", "options": {"verifyhost": "cam"}}
    with file_server(clip.parent, own) as server, CameraServer(tmp_path, played, own) as camera:
        for url in (f"{server.url}/{clip.name}", camera.tls_url("rtsps")):
            await assert_refused(url, "self", end=0.1)
        assert await digests(f"{server.url}/{clip.name}", **keywords) == expected(clip)
        await assert_plays(camera.tls_url("rtsps"), played, **keywords)
