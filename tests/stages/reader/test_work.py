"""How much a read has to read, seek, decode and fetch."""

import threading
from types import SimpleNamespace

import av
import pytest

from stages import Decode, DecodeError, VideoReader
from stages.media.codec._codec import Codec, CodecTemplate
from stages.media.plan._tasks import ways_to_skip
from tests.stages.media.io.support import write_noise
from tests.stages.reader.support import assert_same, whole_read
from tests.support.clips import X265, digest, read_plainly, write_moving
from tests.support.media import real_video
from tests.support.servers import file_server


@pytest.mark.parametrize("name", ["h264.mp4", "open.mp4", "h264.mkv", "open.ts", "ffv1.mkv"])
def test_reading_on_neither_seeks_nor_decodes_again(tmp_path, name, work):
    with VideoReader(write_moving(tmp_path / name, frames=300, size=(32, 32))) as video:
        video[130]
        work.clear()
        for index in range(131, 231):
            video[index]
        assert (work["seeks"], work["opened"]) == (0, 0)
        assert work["decoded"] < 125


@pytest.mark.parametrize(
    "read",
    [
        list,
        lambda video: [video[n : n + 10] for n in range(0, 200, 10)],
        lambda video: [video.frames_at([n / 25]) for n in range(0, 200, 10)],
    ],
    ids=["iterating", "slices", "times"],
)
def test_going_through_video_that_cannot_be_planned_is_linear(tmp_path, read, work):
    with VideoReader(write_moving(tmp_path / "ffv1.mkv", frames=200, size=(32, 32))) as video:
        assert len(read(video)) in (20, 200)
    assert work["decoded"] <= 400


@pytest.mark.parametrize("name", ["h264.mp4", "open.mp4", "av1.mp4"])
def test_a_read_from_an_mp4_costs_the_same_at_any_length(tmp_path, name, work):
    path = write_moving(tmp_path / name, frames=3000, size=(32, 32))
    work.clear()
    with VideoReader(path) as video:
        assert len(video) == 3000
        assert [info.index for info in video.frames([2990, 1500]).infos] == [2990, 1500]
        assert video.frames_at([100.01]).infos[0].index == 2500
    assert work["read"] < 110
    assert work["opened"] == 1


@pytest.mark.parametrize(
    "name", ["h264.mkv", "open.ts", "h264.avi", "h264.flv", "raw.h264", "mpeg2.ts", "vp9.webm"]
)
def test_other_containers_are_scanned_once_and_then_sought(tmp_path, name, work):
    with VideoReader(write_moving(tmp_path / name, frames=400, size=(64, 64))) as video:
        assert len(video) == 400
        assert work["decoded"] == 0
        work.clear()
        for index in (300, 20, 200):
            video[index]
        assert work["opened"] == 0
        assert work["read"] < 100


def test_one_call_spreads_its_gops_and_one_gop_gets_frame_threads(tmp_path, clip, monkeypatch):
    made, make, send = [], CodecTemplate.new_context, Codec._send
    monkeypatch.setattr(CodecTemplate, "new_context", lambda s, n: made.append(n) or make(s, n))
    with VideoReader(write_moving(tmp_path / "one-gop.mp4"), threads=3) as video:
        video[:]
    assert made == [4]
    met, seen = threading.Barrier(3), set()

    def meet(codec, packet):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            met.wait(60)
        return send(codec, packet)

    monkeypatch.setattr(Codec, "_send", meet)
    with VideoReader(clip, threads=3) as video:
        video[:]
    assert (len(seen), made[1:]) == (3, [1, 1, 1])


@pytest.mark.parametrize("layers", ["", ":temporal-layers=3"])
def test_unreferenced_frames_of_hevc_are_skipped(tmp_path, layers, work):
    settings = X265.replace("=12", "=99") + ":b-adapt=0:bframes=3" + layers
    path = write_moving(tmp_path / "hevc.mp4", frames=80, options={"x265-params": settings})
    shown = read_plainly(path)
    for wanted in ([79], [2, 37, 54, 75]):
        work.clear()
        frames = Decode(path, indices=wanted).collect_blocking()
        assert [digest(frame) for frame in frames] == [shown[n].digest for n in wanted]
        assert work["decoded"] < 50


def test_hevc_is_skipped_only_in_its_highest_temporal_layer():
    """A picture of a lower layer may be marked as unreferenced, and yet serve a higher one."""
    packets = [av.Packet(b"\0\0\1\0" + bytes([1 + layer, 128])) for layer in (0, 1, 2, 1, 2)]
    skips = ways_to_skip(SimpleNamespace(codec="hevc", extradata=b""), packets)
    assert [skip != "never" for skip in skips] == [False, False, True, False, True]


def test_unreferenced_frames_of_av1_are_skipped(work):
    path = real_video("ordinary/tc_av1_video.mkv")
    whole = whole_read(path)
    for indices in (range(0, 125, 2), range(1, 125, 2), [*range(0, 125, 25), 124]):
        work.clear()
        with VideoReader(path, threads=1) as video:
            assert_same(video.frames(indices), [whole[n] for n in indices])
    assert work["decoded"] < 120


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_noise(tmp_path_factory.mktemp("large") / "large.mp4", frames=500)


def test_a_url_is_fetched_in_ranges(large):
    with file_server(large.parent) as server, VideoReader(large) as local:
        url, size = f"{server.url}/{large.name}", large.stat().st_size
        with VideoReader(url) as video:
            assert len(video) == 500
            assert (video.frames([490, 200]).array == local.frames([490, 200]).array).all()
        assert server.sent < size / 6
        for way, share in [({"times": [19.9]}, 0.1), ({"count": 8}, 0.6)]:
            server.sent = 0
            ours, theirs = (Decode(each, **way).collect_blocking() for each in (url, large))
            assert list(map(digest, ours)) == list(map(digest, theirs)) != []
            assert server.sent < share * size


def test_a_server_that_ignores_ranges_is_asked_once(clip, whole):
    with file_server(clip.parent, ranges=False) as server:
        with VideoReader(f"{server.url}/{clip.name}") as video:
            assert_same(video.frames([90, 3]), [whole[90], whole[3]])
            assert video.info.frame_count == 100
        assert len(server.requests) == 1


def test_a_failed_download_does_not_shorten_the_video(tmp_path):
    path = write_moving(tmp_path / "h264.mkv", frames=200, size=(320, 240))
    with file_server(tmp_path) as server, VideoReader(f"{server.url}/{path.name}") as video:
        path.rename(tmp_path / "away")
        with pytest.raises(DecodeError, match="404"):
            len(video)
        (tmp_path / "away").rename(path)
        assert len(video) == 200
