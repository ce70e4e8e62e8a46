"""An H.264 movie is opened without decoding a picture, and is described just as it would be."""

import logging
from contextlib import closing

import av
import pytest

from stages import Decode, VideoReader
from stages.media.demux._demuxer import Demuxer
from stages.media.io import _input
from stages.media.io._access import Access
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
            found.append("quick" if how["options"]["max_pixels"] == "1" else "usual")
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
        packets = [(p.pts, p.dts, p.duration, bytes(p)) for p in iter(demuxer.read, None)]
        return demuxer.facts, [getattr(codec, name) for name in names], packets


def assert_described_as_usual(path, monkeypatch):
    quick = description(path)
    monkeypatch.setattr(_input, "open_quickly", lambda *_: None)
    assert quick == description(path)


@pytest.mark.parametrize("name", MOVIES)
def test_a_movie_is_described_as_usual(tmp_path, name, openings, monkeypatch):
    options, expected = MOVIES[name]
    path = tmp_path / "a.mp4"
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:d=1", *options.split(), path)
    assert_described_as_usual(path, monkeypatch)
    assert openings[:-1] == expected


@pytest.mark.parametrize("name", ["mb_annex-b", "mb_cursed-vfr", "mb_edts", "mb_sar_2x1"])
def test_a_real_movie_is_described_as_usual(name, openings, monkeypatch):
    assert_described_as_usual(real_video(f"ordinary/{name}.mp4"), monkeypatch)
    assert openings[0] == "quick"


def test_the_refused_picture_is_not_logged(tmp_path, caplog, openings):
    path, before = write_clip(tmp_path / "a.mp4"), av.logging.get_level()
    av.logging.set_level(av.logging.WARNING)
    try:
        with caplog.at_level(logging.WARNING, "libav"), VideoReader(path) as video:
            assert len(video) == 20
    finally:
        av.logging.set_level(before)
    assert (openings[0], caplog.messages) == ("quick", [])
