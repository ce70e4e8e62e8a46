"""An H.264 movie is opened without decoding a picture, and is described just as it would be."""

import logging
from contextlib import closing

import av
import pytest

from stages import Decode, VideoReader
from stages.media.demux._demuxer import Demuxer
from stages.media.io import _input
from stages.media.io._access import Access
from stages.media.io._quick_opening import _NO_PICTURES
from tests.support.media import ffmpeg, real_video, write_clip

SOUND = "-f lavfi -i sine=duration=1"
# Each has the options for the ffmpeg program, and the openings that it takes.
MOVIES = {
    "plain": ("", ["quick"]),
    "index first": ("-movflags faststart", ["quick"]),
    "fragments": ("-movflags frag_keyframe+empty_moov", ["quick"]),
    "wide pixels": ("-vf setsar=2 -colorspace bt709 -color_range pc", ["quick"]),
    "ten bits": ("-pix_fmt yuv422p10le", ["quick"]),
    "interlaced": ("-flags +ildct", ["quick"]),
    "no B-frames": ("-bf 0", ["quick"]),
    "sound": (SOUND, ["quick"]),
    "sound, baseline": (f"{SOUND} -profile:v baseline", ["quick"]),
    "sound, no B-frames": (f"{SOUND} -bf 0", ["quick", "usual"]),
    "two videos": ("-map 0 -map 0 -c:v:0 libx264 -c:v:1 mpeg4", ["quick", "usual"]),
    "another codec": ("-c:v mpeg4", ["usual"]),
    "another container": ("-f matroska", ["usual"]),
}


@pytest.fixture
def openings(monkeypatch):
    found, real_open = [], av.open

    def spy(file, mode="r", **how):
        if mode == "r":
            found.append("quick" if "video_size" in how["options"] else "usual")
        return real_open(file, mode, **how)

    monkeypatch.setattr(av, "open", spy)
    return found


def description(path):
    stage = Decode(path)
    with (
        closing(Access(stage._source, stage._settings.opening, lambda: False)) as access,
        closing(Demuxer(access, None)) as demuxer,
    ):
        codec = demuxer.stream.codec_context
        names = "pix_fmt", "width", "reorder_depth", "colorspace", "color_range", "field_order"
        tags, packets = [getattr(codec, name) for name in names], list(iter(demuxer.read, None))
        first = next(picture for packet in packets for picture in codec.decode(packet))
        shown = first.width, first.height, first.rotation
        return demuxer.facts, tags, shown, [(p.pts, p.dts, p.duration, bytes(p)) for p in packets]


def assert_described_as_usual(path, monkeypatch):
    quick = description(path)
    monkeypatch.setattr(_input, "open_quickly", lambda *_: None)
    assert quick == description(path)


@pytest.mark.parametrize("name", MOVIES)
def test_a_movie_is_described_as_usual(tmp_path, name, openings, monkeypatch):
    options, expected = MOVIES[name]
    path = tmp_path / "a.mp4"
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=320x240:d=1", *options.split(), path)
    assert_described_as_usual(path, monkeypatch)
    assert openings[:-1] == expected


@pytest.mark.parametrize(
    "name", ["mb_annex-b", "mb_cursed-vfr", "mb_edts", "mb_sar_2x1", "tc_nasa_13013_rotated"]
)
def test_a_real_movie_is_described_as_usual(name, openings, monkeypatch):
    assert_described_as_usual(real_video(f"ordinary/{name}.mp4"), monkeypatch)
    assert openings[0] == "quick"


def test_a_movie_that_only_its_container_crops_is_opened_as_usual(tmp_path, openings):
    data = write_clip(tmp_path / "a.mp4", size=(320, 240)).read_bytes()
    height_at = data.index(b"avc1", data.index(b"stsd")) + 30
    (tmp_path / "a.mp4").write_bytes(data[:height_at] + (232).to_bytes(2) + data[height_at + 2 :])
    assert description(tmp_path / "a.mp4")[2] == (320, 232, 0)
    assert openings == ["quick", "usual"]


def test_the_refused_picture_is_not_logged(tmp_path, caplog, openings):
    path, before = write_clip(tmp_path / "a.mp4", size=(320, 240)), av.logging.get_level()
    av.logging.set_level(av.logging.WARNING)
    try:
        with caplog.at_level(logging.WARNING, "libav"), VideoReader(path) as video:
            assert len(video) == 20
    finally:
        av.logging.set_level(before)
    assert (openings[0], caplog.messages) == ("quick", [])


def test_ffmpeg_does_refuse_the_picture(tmp_path):
    path, before = write_clip(tmp_path / "a.mp4", size=(320, 240)), av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    try:
        with av.logging.Capture() as logged:
            av.open(path, options=_NO_PICTURES).close()
    finally:
        av.logging.set_level(before)
    assert any("get_buffer() failed" in message for _, _, message in logged)
