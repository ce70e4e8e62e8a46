"""`VideoWriter`, as the ffmpeg program and OpenCV judge its files."""

import errno
import gc
import io
import os
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from stages import Decode, Format, Frame, OutputExistsError, VideoWriter
from stages.media.write._partial_file import PartialFile
from streamkit import ArgumentError, ClosedError, InputError
from tests.support.films import (
    assert_plays,
    by_opencv,
    facts,
    listen,
    picture,
    raw_frames,
    sound,
    watch,
    write_film,
)
from tests.support.parts import Boom
from tests.support.systems import posix_only

PICTURES = np.stack([picture(n) for n in range(30)])


def written(path, pictures, **keywords):
    with VideoWriter(path, threads=1, **keywords) as video:
        video.write(pictures)
    return path


@pytest.mark.parametrize("ending", ["mp4", "mov", "mkv", "webm"])
def test_pictures_and_sound_are_in_step_in_each_format(tmp_path, ending):
    with VideoWriter(path := tmp_path / f"a.{ending}") as video:
        video.write(PICTURES)
        video.write_audio(sound(30, 16000), rate=16000)
    assert_plays(path, range(30))
    assert by_opencv(path) == (list(range(30)), 25)
    assert float(facts(path)["file"]["duration"]) == pytest.approx(
        1.2, abs=0.07 * (ending[1] in "ke")
    )
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("order", ["first", "between"])
def test_sound_may_come_in_any_order_and_form(tmp_path, order):
    with VideoWriter(path := tmp_path / "a.mp4") as video:
        if order == "first":
            video.write_audio((sound(30, 22050, 2) * 32767).astype(np.int16), 22050)
        for n in range(30):
            video.write(PICTURES[n])
            if order == "between":
                rate = 48000 if n < 15 else 8000
                video.write_audio(sound(1, rate, first=n)[0].astype(float), rate)
    assert_plays(path, range(30))


def test_long_sound_waits_on_disk_and_comes_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("stages.media.write._sound_track._MOST_IN_MEMORY", 3000)
    with VideoWriter(tmp_path / "a.mp4") as video:
        video.write_audio(sound(50), 48000)
        video.write(picture(n) for n in range(50))
    assert_plays(tmp_path / "a.mp4", range(50))


def test_sound_that_outlasts_the_pictures_is_kept(tmp_path):
    with VideoWriter(path := tmp_path / "a.mp4") as video:
        video.write(PICTURES[0])
        video.write_audio(sound(30), 48000)
    assert (list(watch(path)), len(listen(path))) == ([0], 4)


def test_the_index_comes_first_and_the_file_is_plain(tmp_path):
    data = written(tmp_path / "a.mp4", PICTURES).read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    assert b"moof" not in data
    video = facts(tmp_path / "a.mp4")["video"]
    assert (video["codec_name"], video["pix_fmt"], video["nb_frames"]) == ("h264", "yuv420p", "30")


FORMS = {
    "floats": lambda: PICTURES / 255,
    "halves": lambda: (PICTURES / 255).astype(np.float16),
    "channels first": lambda: PICTURES.transpose(0, 3, 1, 2).copy(),
    "one by one, channels first": lambda: iter(PICTURES.transpose(0, 3, 1, 2)),
    "uint16": lambda: PICTURES.astype(">u2") * 257,
    "a view": lambda: PICTURES[..., ::-1].copy()[..., ::-1],
    "frames": lambda: list(map(Frame.from_rgb, PICTURES)),
    "images": lambda: list(map(Image.fromarray, PICTURES)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_picture_gives_the_same_colours(tmp_path, form):
    shown = raw_frames(written(tmp_path / "a.mp4", FORMS[form](), quality=100), "rgb24")
    errors = abs(shown.reshape(PICTURES.shape).astype(int) - PICTURES)
    assert errors[:, 56, 12].max() <= 4  # in the red corner
    assert errors[:, :40, 4::8].max() <= 4


def test_gray_and_a_shape_that_needs_its_layout(tmp_path):
    assert list(watch(written(tmp_path / "a.mp4", list(PICTURES[..., 1])))) == list(range(30))
    with VideoWriter(tmp_path / "b.mkv", lossless=True) as video:
        video.write(given := PICTURES[3, -3:, 20:26], layout="nchw")
    assert (
        raw_frames(tmp_path / "b.mkv", "rgb24").tolist()
        == given.transpose(1, 2, 0).ravel().tolist()
    )


def test_an_encoder_whose_threads_keep_its_pictures_gets_a_new_one_each_time(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 256, (20, 256, 256, 1), np.uint8)
    with VideoWriter(path := tmp_path / "a.mov", codec="png", lossless=True, threads=4) as video:
        video.write(pictures)
    assert np.array_equal(raw_frames(path, "gray"), pictures.ravel())


def test_an_array_may_be_changed_once_it_is_written(tmp_path):
    canvas = np.empty_like(PICTURES[0])
    with VideoWriter(tmp_path / "a.mp4") as video:
        for each in PICTURES[:5]:
            canvas[:] = each
            video.write(canvas)
    assert list(watch(tmp_path / "a.mp4")) == list(range(5))


@pytest.mark.parametrize("ending", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("fps", "stated"), [(8, "8/1"), (29.97, "30000/1001"), (Fraction(25, 2), "25/2")]
)
def test_the_rate_is_stated_exactly(tmp_path, ending, fps, stated):
    path = written(tmp_path / f"a.{ending}", PICTURES, fps=fps)
    assert facts(path)["video"]["avg_frame_rate"] == stated
    assert watch(path)[29] == pytest.approx(29 / fps, abs=0.001)


@pytest.mark.parametrize(
    ("ending", "channels", "dtype", "name"),
    [
        ("mp4", 3, np.uint8, "rgb24"),
        ("webm", 3, np.uint8, "rgb24"),
        ("mov", 1, np.uint8, "gray"),
        ("mkv", 3, np.uint16, "rgb48le"),
        ("mkv", 1, np.uint16, "gray16le"),
    ],
)
def test_lossless_keeps_every_value_at_an_odd_size(tmp_path, ending, channels, dtype, name):
    noise = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (3, 17, 21, channels), dtype)
    path = written(tmp_path / f"a.{ending}", noise, lossless=True)
    assert np.array_equal(raw_frames(path, name, dtype), noise.ravel())


@pytest.mark.parametrize("ending", ["mp4", "webm"])
def test_a_higher_quality_is_larger_and_closer(tmp_path, ending):
    noise = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 1), np.uint8)
    paths = [written(tmp_path / f"{q}.{ending}", noise, quality=q) for q in (10, 60, 100)]
    errors = [abs(raw_frames(p, "gray").astype(int) - noise.ravel()).mean() for p in paths]
    assert errors[0] > errors[1] > errors[2]
    assert paths[0].stat().st_size < paths[1].stat().st_size < paths[2].stat().st_size


@pytest.mark.parametrize("form", ["uint16", "floats"])
def test_ten_bits_are_real(tmp_path, form):
    ramp = np.tile(np.linspace(0, 1, 1024)[None, :, None], (16, 1, 3))
    given = ramp if form == "floats" else (ramp * 65535).astype(np.uint16)
    keywords = {"pixel_format": "yuv420p10le"} if form == "floats" else {}
    path = written(tmp_path / "a.mp4", given, options={"qp": 0}, **keywords)
    assert facts(path)["video"]["pix_fmt"] == "yuv420p10le"
    assert len(set(raw_frames(path, "yuv420p10le", np.uint16)[:1024])) > 800


@pytest.mark.parametrize("name", ["yuv444p", "yuv422p10le", "yuv420p10le"])
def test_frames_keep_their_format_and_their_hdr_tags(tmp_path, name):
    tags = {"color_trc": "smpte2084", "color_primaries": "bt2020", "colorspace": "bt2020nc"}
    more = ["-pix_fmt", name, *(part for key in tags for part in (f"-{key}", tags[key]))]
    source = write_film(tmp_path / "in.mkv", 3, None, more)
    frames = Decode(source, tone_map=False).collect_blocking()
    video = facts(written(tmp_path / "a.mp4", frames))["video"]
    kept = video["color_transfer"], video["color_primaries"], video["color_space"]
    assert (video["pix_fmt"], kept) == (name, tuple(tags.values()))
    exact = written(tmp_path / "b.mp4", frames, lossless=True)
    assert np.array_equal(raw_frames(exact, name), raw_frames(source, name))
    mapped = facts(written(tmp_path / "c.mp4", Decode(source).collect_blocking()))["video"]
    assert (mapped["pix_fmt"], mapped["color_transfer"]) == (
        name[:7].replace("422", "444"),
        "bt709",
    )


def test_hevc_is_tagged_for_apple(tmp_path):
    path = written(
        tmp_path / "a.mp4",
        PICTURES,
        codec="libx265",
        options={"x265-params": "pools=none:log-level=none"},
    )
    assert facts(path)["video"]["codec_tag_string"] == "hvc1"
    assert_plays(path, range(30), with_sound=False)


def test_a_gif_has_each_pictures_own_colours_and_its_rate(tmp_path):
    shades = np.random.default_rng(0).integers(0, 256, (4, 5, 7, 3), np.uint8)
    with Image.open(written(tmp_path / "a.gif", shades, fps=8)) as image:
        delays = []
        for n in range(image.n_frames):
            image.seek(n)
            delays.append(image.info["duration"])
            assert abs(np.asarray(image.convert("RGB")).astype(int) - shades[n]).max() <= 2
    assert (len(delays), sum(delays)) == (4, pytest.approx(500, abs=10))


class Pipe(io.RawIOBase):
    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data
        return len(data)


@pytest.mark.parametrize("format", ["mp4", "webm"])
def test_a_binary_file_need_not_seek(tmp_path, format):
    with VideoWriter(pipe := Pipe(), format=format) as video:
        video.write(PICTURES)
        video.write_audio(sound(30), 48000)
    (path := tmp_path / "a").write_bytes(pipe.data)
    assert_plays(path, range(30))
    assert not pipe.closed


def test_an_error_or_a_forgotten_close_leaves_all_in_the_partial_file(tmp_path):
    def fail():
        with VideoWriter(tmp_path / "a.mp4") as video:
            video.write(PICTURES)
            video.write_audio(sound(30), 48000)
            raise Boom

    with pytest.raises(Boom):
        fail()
    VideoWriter(tmp_path / "b.mkv").write(PICTURES)
    gc.collect()
    assert sorted(os.listdir(tmp_path)) == ["a.mp4.partial", "b.mkv.partial"]
    assert_plays(tmp_path / "a.mp4.partial", range(30))
    assert_plays(tmp_path / "b.mkv.partial", range(30), with_sound=False)


def test_a_disk_that_fills_at_the_end_costs_no_picture(tmp_path, monkeypatch):
    write_at = PartialFile.write_at

    def write(file, offset, data):
        if ".new" in file.path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_at(file, offset, data)

    monkeypatch.setattr(PartialFile, "write_at", write)
    with pytest.raises(OSError, match="No space"):
        written(tmp_path / "a.mp4", PICTURES)
    assert os.listdir(tmp_path) == ["a.mp4.partial"]
    assert list(watch(tmp_path / "a.mp4.partial")) == list(range(30))


@posix_only
def test_a_finished_file_is_synced_with_its_folder(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    path = written(tmp_path / "a.mp4", PICTURES[0])
    assert synced == [path.stat().st_ino, tmp_path.stat().st_ino]


def test_nothing_is_replaced_unless_asked(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(b"old")
    with pytest.raises(OutputExistsError):
        VideoWriter(path)
    with VideoWriter(path, overwrite=True) as video:
        video.write(PICTURES[:2])
        with pytest.raises(OutputExistsError, match="is writing"):
            VideoWriter(path, overwrite=True)
        assert path.read_bytes() == b"old"
    assert list(watch(path)) == [0, 1]
    video.close()
    with pytest.raises(ClosedError):
        video.write(PICTURES[0])


def test_what_it_refuses(tmp_path):
    path = tmp_path / "a.mp4"
    for target, keywords, message in [
        (tmp_path / "a.avi", {}, "must end in .mp4"),
        (io.BytesIO(), {}, "needs a format"),
        (io.StringIO(), {"format": "mp4"}, "writing bytes"),
        (path, {"fps": 0}, "fps must"),
        (path, {"quality": 101}, "quality must"),
        (path, {"quality": 9, "lossless": True}, "do not go together"),
        (path, {"pixel_format": "rgba"}, "pixel_format for libx264 must"),
        (tmp_path / "a.gif", {"lossless": True}, "gif cannot be lossless"),
    ]:
        with pytest.raises(ArgumentError, match=f"VideoWriter: .*{message}"):
            VideoWriter(target, **keywords)
    source = write_film(tmp_path / "in.mp4", 1, None)
    (normalised,) = (Decode(source) | Format(mean=0.5, std=0.2)).collect_blocking()
    for pictures, keywords, message in [
        (PICTURES.astype(float), {}, "floats must be from 0 to 1, and these are from 30 to 200"),
        (normalised, {}, "undo any mean and std"),
        (np.full((4, 4), np.nan), {}, "floats must"),
        (PICTURES.astype(int), {}, "uint8, uint16 or floats"),
        (np.zeros((8, 8, 4), np.uint8), {}, "3 channels of RGB"),
        ("a.png", {}, "not str"),
        ([], {}, "no frame"),
        (np.zeros((8, 8), np.uint16), {"lossless": True}, r"gray16le pictures .* \.mkv"),
        (
            [PICTURES[0], PICTURES[0, :8]],
            {"lossless": True, "fps": 1},
            "96x64 gbrp cannot hold 96x8",
        ),
        (PICTURES, {"format": "gif", "fps": 60}, "at most 50 frames a second"),
        (PICTURES, {"format": "webm", "codec": "libx264"}, "WebM cannot hold h264"),
    ]:
        with pytest.raises(InputError, match=f"VideoWriter.*{message}"):
            written(path, pictures, overwrite=True, **keywords)
    assert not path.exists()
    with VideoWriter(path, overwrite=True) as video:
        video.write(PICTURES[0])
        for samples, message in [
            (np.zeros((99, 2)), "transpose"),
            (np.full(9, 3e4), "from -1 to 1"),
        ]:
            with pytest.raises(InputError, match=message):
                video.write_audio(samples, 8000)
