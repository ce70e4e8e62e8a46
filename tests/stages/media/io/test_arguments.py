"""The frames do not depend on the kind of argument that a source is."""

import contextlib
import gzip
import io
import tarfile

import pytest
from PIL import Image

from stages import Decode
from stages.media.io._input import Input
from stages.media.io._source import GivenSource
from streamkit import ArgumentError, UsageError
from tests.stages.media.io.support import access_to, digests, expected, refusal, write_noise
from tests.support.clips import Unseekable
from tests.support.media import ffmpeg
from tests.support.servers import file_server


async def chunks_of(data):
    for at in range(0, len(data), 1000):
        yield data[at : at + 1000]


async def assert_all_kinds_give(path, count):
    data, frames = path.read_bytes(), await digests(path)
    assert len(frames) == count
    (bare := path.with_name("bare")).write_bytes(data)
    with (
        path.open("rb") as file,
        file_server(path.parent) as ranged,
        file_server(path.parent, ranges=False) as plain,
    ):
        urls = [f"{server.url}/{each.name}" for server in (ranged, plain) for each in (path, bare)]
        for source in (bare, data, file, Unseekable(data), chunks_of(data), *urls):
            assert await digests(source) == frames, source
    assert await digests(path, allow=["files"]) == frames


@pytest.mark.parametrize("second_size", [(32, 24), (64, 48)])
async def test_a_photo_with_a_second_picture_is_one_frame(tmp_path, second_size):
    others = [Image.new("RGB", second_size, "red")]
    Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=others)
    await assert_all_kinds_give(tmp_path / "a.jpg", 1)


@pytest.mark.parametrize("name", ["a.mjpeg", "a.jpg"])
async def test_raw_mjpeg_gives_every_frame(tmp_path, name):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=320x240:d=0.8", "-f", "mjpeg", tmp_path / name)
    await assert_all_kinds_give(tmp_path / name, 20)


@pytest.mark.parametrize(
    "suffix", ["jpg", "png", "bmp", "tga", "pam", "tiff", "exr", "pcx", "sgi", "ras", "ppm"]
)
@pytest.mark.sweep
async def test_an_image_needs_no_suffix_and_no_seeking(tmp_path, suffix):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=320x240", "-frames:v", 1, tmp_path / f"a.{suffix}")
    await assert_all_kinds_give(tmp_path / f"a.{suffix}", 1)


async def test_raw_video_without_its_suffix_asks_for_the_format(tmp_path):
    (path := tmp_path / "a.yuv").write_bytes(bytes(range(16, 208)) * 3)
    options = {"video_size": "16x8"}
    frames = await digests(path, options=options)
    assert len(frames) == 3
    message = await refusal(path.read_bytes(), options=options)
    assert "a format that only a suffix tells, such as raw video, needs format=" in message
    assert await digests(path.read_bytes(), format="rawvideo", options=options) == frames


@pytest.mark.parametrize("mode", ["r|", "r|gz", "r"])
async def test_the_members_of_a_tar(tmp_path, clip, mode):
    paths = [clip, write_noise(tmp_path / "a.mkv", 10), write_noise(tmp_path / "a.mp4", 10)]
    with tarfile.open(tmp_path / "a.tar", "w:gz" if "gz" in mode else "w") as archive:
        for path in paths:
            archive.add(path, path.name)
    with tarfile.open(tmp_path / "a.tar", mode) as archive:
        for member, path in zip(archive, paths, strict=True):
            assert await digests(archive.extractfile(member)) == expected(path)


class ForwardOnly(io.RawIOBase):
    """It says that it can seek, and knows its position, but cannot go back."""

    def __init__(self, data):
        self.file = io.BytesIO(data)
        self.readinto, self.tell = self.file.readinto, self.file.tell

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, offset, whence=0):
        if whence or offset < self.tell():
            raise OSError("it cannot go back")
        return self.file.seek(offset)


class Unmoved(ForwardOnly):
    def seek(self, offset, whence=0):
        return self.tell()


class Pipe(ForwardOnly):
    def seekable(self):
        return False


class Lost(ForwardOnly):
    def __init__(self, data):
        self.readinto = io.BytesIO(data).readinto

    def tell(self):
        raise OSError("it has no position")


LIARS = {
    "forward only": ForwardOnly,
    "behind a buffer": lambda data: io.BufferedReader(ForwardOnly(data)),
    "behind a large buffer": lambda data: io.BufferedReader(ForwardOnly(data), 1 << 20),
    "seek does nothing": Unmoved,
    "tell raises": Lost,
    "gzip over a pipe": lambda data: gzip.open(Pipe(gzip.compress(data, 1))),  # noqa: SIM115
}


@pytest.mark.parametrize("liar", LIARS.values(), ids=LIARS)
async def test_a_file_that_only_claims_to_seek_is_a_stream(tmp_path, liar):
    for name in ("a.mp4", "a.mkv"):
        path = write_noise(tmp_path / name, 10)
        with liar(path.read_bytes()) as file:
            decode = Decode(file)
            assert len(await decode.collect()) == 10
            with pytest.raises(UsageError, match="spent"):
                await decode.run()
        with liar(path.read_bytes()) as file:
            assert await digests(file, count=2) == expected(path)[::9]


async def test_a_file_that_cannot_seek_to_its_end(tmp_path, capfd):
    class Endless(io.BytesIO):
        def seek(self, offset, whence=0):
            if whence:
                raise ValueError("Seek from end not supported")
            return super().seek(offset)

    path = write_noise(tmp_path / "a.mkv", 10)
    capfd.readouterr()
    assert await digests(Endless(path.read_bytes())) == expected(path)
    assert capfd.readouterr().err == ""


def test_format_options_reach_a_demuxer_that_knows_them_and_yield_to_the_users(tmp_path, clip):
    (path := tmp_path / "a.yuv").write_bytes(bytes(768))
    for source, options, width in [
        (path, {}, 16),
        (path, {"video_size": "32x8"}, 32),
        (clip, {}, 96),
    ]:
        with (
            access_to(source, options=options) as access,
            contextlib.closing(Input(access, {}, {"video_size": "16x8"})) as opened,
        ):
            assert opened.container.streams.video[0].codec_context.width == width


def test_errors_name_the_owner():
    with pytest.raises(ArgumentError, match=r"^probe: source must be .* not list$"):
        GivenSource("probe", ["a.mp4"])
    with pytest.raises(ArgumentError, match=r"^Decode: .* not list; for many, see Merge$"):
        Decode(["a.mp4"])
