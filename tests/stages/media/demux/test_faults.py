"""Unusual files that a reader could get wrong with no error. Each test makes its own."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

from stages import Decode, DecodeError, TruncatedError
from streamkit import Device
from tests.support import oddities
from tests.support.clips import (
    Unseekable,
    digest,
    packet_places,
    read_plainly,
    select,
    write_moving,
)
from tests.support.media import ffmpeg
from tests.support.servers import file_server


def read(source, threads=2, **way):
    return Decode(source, **way).collect_blocking(Device(threads=threads))


def facts(frames):
    return [(frame.info.index, digest(frame)) for frame in frames]


def expected(shown, **way):
    return [(frame.index, frame.digest) for frame in select(shown, **way)]


def assert_every_way_agrees(path, shown, ways=()):
    for threads in (1, 3):
        assert facts(read(path, threads)) == expected(shown)
    assert facts(read(Unseekable(path.read_bytes()))) == expected(shown)
    for way in ({"every": 7}, {"every": 61}, {"count": 3}, *ways):
        assert facts(read(path, **way)) == expected(shown, **way), way


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    """Matroska rounds the times of 30 frames a second to milliseconds."""
    return write_moving(tmp_path_factory.mktemp("clips") / "h264.mkv", frames=90, rate=30)


@pytest.mark.parametrize(
    ("way", "indices"),
    [
        ({"fps": 30}, range(90)),
        ({"fps": 15}, range(0, 90, 2)),
        ({"times": np.arange(90) / 30}, range(90)),
        ({"times": np.arange(0, 90, 7, dtype=np.float32) / 30}, range(0, 90, 7)),
        ({"start": 1 / 30, "end": 4 / 30}, [1, 2, 3]),
        ({"start": 1.0019, "end": 1.1019}, [30, 31, 32]),
        ({"start": 1.0021, "end": 1.1021}, [31, 32, 33]),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
def test_a_frame_within_two_milliseconds_is_at_the_time(rounded, way, indices):
    assert [frame.info.index for frame in read(rounded, **way)] == list(indices)


@pytest.mark.parametrize("rate", [500, 2000])
def test_at_a_high_rate_it_is_a_quarter_of_a_period(tmp_path, rate):
    path = write_moving(tmp_path / "h264.mp4", frames=30, rate=rate)
    frames = read(path, times=[10.2 / rate, 20.3 / rate])
    assert [frame.info.index for frame in frames] == [10, 21]


def test_a_seek_does_not_pass_such_a_frame(tmp_path):
    path = write_moving(tmp_path / "no-b.mp4", frames=300, size=(32, 32))
    for index in (239, 240):
        (frame,) = read(path, times=[index / 25 + 0.0015])
        assert frame.info.index == index


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts"])
@pytest.mark.parametrize(
    ("way", "count"),
    [
        ({"start": 1e15}, 0),
        ({"start": 1e308}, 0),
        ({"times": [0, 1e300]}, 1),
        ({"end": 1e308}, 60),
        ({"fps": 1e308}, 60),
        ({"fps": 5e-324}, 1),
        ({"every": 10**30}, 1),
        ({"count": 10**30}, 60),
        ({"indices": [3, 10**30]}, 1),
    ],
    ids=str,
)
def test_extreme_arguments_give_the_right_frames(tmp_path, name, way, count):
    assert len(read(write_moving(tmp_path / name, frames=60, size=(32, 32)), **way)) == count


def test_a_stream_that_appears_after_the_opening(tmp_path):
    path = tmp_path / "late.mpg"
    video = ["-f", "lavfi", "-i", "testsrc2=s=64x48:d=40,noise=alls=40:allf=t"]
    sound = ["-itsoffset", 20, "-f", "lavfi", "-i", "sine=d=1"]
    ffmpeg(*video, *sound, "-c:v", "mpeg2video", "-q:v", 1, "-g", 12, path)
    with av.open(str(path)) as container:
        assert not container.streams.audio
    assert [frame.info.index for frame in read(path)] == list(range(1000))


@pytest.mark.parametrize("name", ["open.mp4", "h264.mp4", "no-b.mp4"])
def test_two_edits_keep_the_order_of_a_plain_loop(tmp_path, name):
    path = oddities.two_edits(tmp_path, name)
    shown = read_plainly(path)
    assert len(shown) in range(149, 154)
    whole = read(path)
    assert facts(whole) == expected(shown)
    for way in ({"every": 70}, {"count": 3}, {"indices": [140]}):
        frames = read(path, **way)
        assert len(frames) in (1, 3)
        assert [(f.info.time, digest(f)) for f in frames] == [
            (whole[f.info.index].info.time, shown[f.info.index].digest) for f in frames
        ]


@pytest.mark.parametrize("first_has_headers", [True, False])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_seek_does_not_pass_over_headers_that_are_sent_once(tmp_path, suffix, first_has_headers):
    path = oddities.new_headers_once(tmp_path, suffix, first_has_headers)
    shown = read_plainly(path)
    late = [frame.digest for frame in select(shown, start=72)]
    assert len(late) == 40
    assert [digest(frame) for frame in read(path, start=72)] == late
    assert facts(read(path, threads=3)) == expected(shown)
    if first_has_headers:
        with file_server(tmp_path) as server:
            assert [digest(f) for f in read(f"{server.url}/{path.name}", start=72)] == late


@pytest.mark.parametrize("suffix", ["webm", "mp4"])
def test_a_vp9_packet_that_shows_no_frame_has_no_index(tmp_path, suffix):
    path = oddities.hidden_frames(tmp_path, suffix)
    shown = read_plainly(path, rate=25)
    assert len(shown) == 200 < len(packet_places(path))
    assert_every_way_agrees(path, shown, [{"count": 2}])


@pytest.mark.parametrize("suffix", ["ts", "mp4"])
def test_the_leading_frames_after_a_splice_of_hevc_have_no_index(tmp_path, suffix):
    path = oddities.spliced_hevc(tmp_path, suffix)
    shown = read_plainly(path, rate=25)
    assert len(shown) < len(packet_places(path))
    assert_every_way_agrees(path, shown, [{"count": 2}, {"every": 170}])


def test_video_that_moves_to_another_pid(tmp_path):
    path, halves = oddities.moved_pid(tmp_path)
    whole = [frame.digest for half in halves for frame in read_plainly(half)]
    frames = read(path)
    assert [digest(frame) for frame in frames] == whole
    assert [frame.info.time for frame in frames] == [n / 25 for n in range(120)]
    # A stream cannot be read again for the old PID's last packet, so that frame is lost.
    with pytest.raises(DecodeError, match="gave no frame for some of its packets"):
        Decode(Unseekable(path.read_bytes())).run_blocking()
    with Decode(Unseekable(path.read_bytes()), name="a", on_damage="skip").open_blocking() as run:
        digests = [digest(frame) for frame in run]
    assert (len(digests), run.stats()["Decode(a)"].failed) == (119, 1)
    assert digests == [each for each in whole if each in digests]


@pytest.mark.parametrize(
    ("option", "message"),
    [("-mpegts_service_id", "stream, which stream=1 reads"), ("-mpegts_pmt_start_pid", "program")],
)
def test_video_that_goes_on_in_another_program_is_reported(tmp_path, option, message):
    path, _ = oddities.moved_pid(tmp_path, option, 99)
    with pytest.raises(TruncatedError, match=f"goes on in another {message}"):
        read(path)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_moving_track_is_preferred_to_a_larger_still(tmp_path, suffix):
    inputs = ["-f", "lavfi", "-i", "testsrc2=s=128x96:d=0.04", "-f", "lavfi", "-i"]
    inputs += ["testsrc2=s=64x48:d=2", "-map", 0, "-map", 1, "-c:v:0", "mjpeg"]
    ffmpeg(*inputs, "-c:v:1", "libx264", path := tmp_path / f"a.{suffix}")
    assert [frame.width for frame in read(path)] == [64] * 50
    assert [frame.width for frame in read(path, stream=0)] == [128]


@pytest.mark.parametrize(("left", "top", "width", "height"), [(8, 4, 48, 32), (3, 5, 51, 33)])
def test_cropping_that_the_container_declares(tmp_path, left, top, width, height):
    whole = write_moving(tmp_path / "h264.mp4", frames=5)
    path = oddities.with_clean_aperture(whole, left, top, width, height)
    for cropped, frame in zip(read(path), read(whole), strict=True):
        assert (cropped.info.width, cropped.info.height) == (width, height)
        assert np.array_equal(cropped.y, frame.y[top : top + height, left : left + width])
        chroma = frame.uv[top // 2 :, left // 2 * 2 :][: (height + 1) // 2, : width + width % 2]
        assert np.array_equal(cropped.uv, chroma)


def test_a_photo_in_tiles_is_refused(tmp_path):
    path = oddities.tiled_photo(tmp_path)
    with pytest.raises(DecodeError, match="stored as 4 tiles, and joining them is not supported"):
        read(path)
    assert [frame.width for frame in read(path, stream=3)] == [64]


@pytest.mark.parametrize(
    ("muxer", "codec"),
    [("avi", "mpeg4"), ("ivf", "libvpx"), ("matroska", "mpeg4"), ("flv", "flv"), ("asf", "wmv2")],
)
def test_a_file_that_was_written_to_a_pipe_is_not_cut_short(muxer, codec):
    data = ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:d=4", "-c:v", codec, "-f", muxer, "-")
    assert len(read(data)) == len(read(Unseekable(data))) == 100


def test_animated_webp_is_read_or_said_to_be_unsupported():
    first, *rest = (Image.new("L", (16, 16), 20 * n) for n in range(10))
    first.save(file := io.BytesIO(), "WEBP", save_all=True, append_images=rest, lossless=True)
    if "webp_anim" in av.formats_available:
        assert [frame.y[0, 0] for frame in read(file.getvalue())] == list(range(0, 200, 20))
    else:
        with pytest.raises(DecodeError, match="animated WebP is not supported"):
            read(file.getvalue())


@pytest.mark.parametrize("side", [9000, 20000, 65000])
def test_a_huge_picture_is_refused_for_its_size(side):
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "JPEG")
    before, marker, after = file.getvalue().partition(b"\xff\xc0")
    jpeg = before + marker + after[:3] + struct.pack(">HH", side, side) + after[7:]
    y4m = b"YUV4MPEG2 W%d H%d F25:1 C420\nFRAME\n" % (side, side) + bytes(999)
    for data in (jpeg, y4m):
        with pytest.raises(DecodeError, match=r"its frames are .*limit .*67,108,864 pixels"):
            read(data)


@pytest.mark.parametrize("name", ["h264.ts", "open.mp4"])
def test_a_rotation_in_the_bitstream_lasts_past_its_keyframe(tmp_path, name):
    plain = write_moving(tmp_path / name, frames=40)
    path = oddities.rotated_by_sei(plain)
    turned = [np.rot90(frame.y) for frame in read(plain)]
    streamed = Unseekable(path.read_bytes())
    for source, way in [(path, {}), (streamed, {}), (path, {"every": 7}), (path, {"start": 0.7})]:
        frames = read(source, **way)
        assert len(frames) > 5
        assert all(np.array_equal(frame.y, turned[frame.info.index]) for frame in frames)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ["h264.mp4", "open.mp4", "h264.mkv", "h264.avi", "h264.ts"])
def test_the_last_frames_of_a_cut_file_take_no_other_frames_index(tmp_path, name, threads):
    muxer = {"movflags": "faststart"} if name.endswith("mp4") else {}
    path = write_moving(tmp_path / name, frames=100, **muxer)
    index_of = {frame.digest: frame.index for frame in read_plainly(path, 25)}
    unknown = 0
    for offset, _ in packet_places(path)[42:51]:
        data = path.read_bytes()[:offset]
        for source in (data, Unseekable(data)):
            frames = read(source, threads, on_damage="skip")
            assert all(f.info.index in (index_of[digest(f)], None) for f in frames)
            assert all(frame.info.index is not None for frame in frames[:-2])
            unknown += frames[-1].info.index is None
    assert unknown
