"""A camera's times and description do not depend on which of its packets arrives first."""

import pytest

from stages import Decode, DecodePackets, Demux, SegmentSink, probe
from streamkit import Source
from tests.stages.sinks.recordings import checksums, files_in, write_video
from tests.support.rtsp import frames_of, scripted_camera
from tests.support.servers import web_server

TAGS = ["-colorspace", "bt709", "-vf", "setsar=2"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clips") / "a.ts", sound=None, more=TAGS)


def parameter_sets(frames):
    return [unit for unit in frames[0][1] if unit[0] & 31 in (7, 8)]


def times_of(frames):
    return pytest.approx([float(time - frames[0][0]) for time, _ in frames])


async def first_packets(url, count):
    """Return `count` packets of video, and the sound among them."""
    packets = []
    async with Demux(url, name="door", reconnect=False).open() as run:
        while sum(packet.kind == "video" for packet in packets) < count:
            packets.append(await anext(run))
    return packets, [packet for packet in packets if packet.kind == "video"]


@pytest.mark.parametrize("missed", [0, 7])
@pytest.mark.parametrize("is_described", [False, True])
@pytest.mark.parametrize("sound_first", [False, True])
async def test_every_start_gives_the_same_packets_and_recording(
    tmp_path, clip, sound_first, is_described, missed
):
    frames, first = frames_of(clip), 10 if missed else 0
    described = parameter_sets(frames) if is_described else ()
    with scripted_camera(frames[missed:], sound_first=sound_first, described=described) as url:
        packets, videos = await first_packets(url, 20)
    assert [packet.time for packet in videos] == times_of(frames[first : first + 20])
    for info in {packet.stream for packet in videos}:
        assert (info.rate, info.reorder_depth, info.pixel_aspect) == (10, 2, 2)
        assert (info.width, info.height, info.format, info.color[1]) == (64, 48, "yuv420p", 1)
    await (Source(packets) | SegmentSink(tmp_path)).run()
    assert checksums(*files_in(tmp_path)) == checksums(clip)[first : first + 20]
    decoded = await (Source(packets) | DecodePackets(backlog=99)).collect()
    assert [frame.info.time for frame in decoded] == pytest.approx([n / 10 for n in range(20)])
    assert {frame.info.pixel_aspect for frame in decoded} == {2}


async def test_hevc_has_its_rate_though_sound_comes_first(tmp_path):
    more = ["-x265-params", "log-level=none:open-gop=0"]
    frames = frames_of(write_video(tmp_path / "a.ts", sound=None, video="libx265", more=more))
    with scripted_camera(frames, "H265", sound_first=True) as url:
        _, videos = await first_packets(url, 20)
    assert [packet.time for packet in videos] == times_of(frames[:20])
    assert {packet.stream.rate for packet in videos} == {10}


@pytest.mark.parametrize("missed", [8, 9])  # The tenth packet is a keyframe.
@pytest.mark.parametrize(
    ("codec", "encoder", "more"),
    [
        ("H264", "libx264", ["-bf", 3, "-x264-params", "open-gop=1"]),
        ("H265", "libx265", ["-x265-params", "log-level=none:b-adapt=0:bframes=3"]),
    ],
)
async def test_the_leading_frame_of_the_first_keyframe_is_hidden_and_counted(
    tmp_path, codec, encoder, more, missed
):
    frames = frames_of(write_video(tmp_path / "a.ts", sound=None, video=encoder, more=more))
    with scripted_camera(frames[missed:], codec, sound_first=True) as url:
        _, videos = await first_packets(url, 20)
        async with Decode(url, name="door", reconnect=False, backlog=99).open() as run:
            times = [frame.info.time async for frame in run]
    assert [packet.time for packet in videos] == times_of(frames[9:29])
    assert [packet.is_discard for packet in videos] == [False, True] + [False] * 18
    assert times == pytest.approx([n / 10 for n in range(30)])
    stats = run.stats().stages[0]
    assert (stats.entered, stats.filtered, stats.failed) == (40 - missed, 10 - missed, 0)


async def test_a_camera_that_is_described_only_at_keyframes_has_its_rate(clip):
    with scripted_camera(frames_of(clip)[7:]) as url:
        assert probe(url).fps == 10


def without_usability_info(sps):
    """Cut off the part of a Main profile's SPS that declares the rate and the reordering."""
    bits, at = "".join(f"{byte:08b}" for byte in sps), 32
    for field in "nnnnnfnnfff":  # Each is an Exp-Golomb number or a flag.
        at += 1 if field == "f" else 2 * (bits.index("1", at) - at) + 1
    bits = (bits[:at] + "01").ljust((at + 9) // 8 * 8, "0")
    return int(bits, 2).to_bytes(len(bits) // 8)


async def test_b_frames_that_no_header_declares_keep_their_times(tmp_path):
    more = ["-vf", "settb=1/25,setpts=N", "-r", 25, "-profile:v", "main", "-b-pyramid", "none"]
    frames = [
        (time, [without_usability_info(u) if u[0] & 31 == 7 else u for u in units])
        for time, units in frames_of(write_video(tmp_path / "a.ts", sound=None, more=more))
    ]
    with scripted_camera(frames) as url:
        _, videos = await first_packets(url, 20)
    assert videos[0].stream.reorder_depth == 0
    assert [packet.time for packet in videos] == times_of(frames[:20])


@pytest.mark.parametrize("b_frames", [0, 2])
async def test_a_camera_with_no_timestamps_starts_at_zero(tmp_path, b_frames):
    write_video(tmp_path / "a.h264", sound=None, more=["-bf", b_frames])
    with web_server(tmp_path) as server:
        source = Demux(f"{server.url}/unsized/a.h264", live=True, reconnect=False)
        assert (await source.collect())[0].time == 0


async def test_a_camera_that_sends_only_keyframes_keeps_their_times(tmp_path):
    frames = frames_of(write_video(tmp_path / "a.ts", sound=None, more=["-g", 1]))
    with scripted_camera(frames, sound_first=True) as url:
        _, videos = await first_packets(url, 20)
    assert [packet.time for packet in videos] == times_of(frames[:20])
