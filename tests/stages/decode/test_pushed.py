"""Media that an app hands over as it comes: PyAV's frames, coded frames, and a camera's sound."""

import dataclasses
import pickle

import anyio
import av
import numpy as np
import pytest

from stages import Decode, DecodeAudio, DecodeError, DecodePackets, Demux, Frame, VideoReader
from streamkit import ArgumentError, InputError, Merge, Source
from tests.support.media import ffmpeg, number_of, write_clip
from tests.support.parts import assert_balanced
from tests.support.planes import HLG, write_noise


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p10le", "yuv444p", "gbrp", "gray16le"])
async def test_a_picture_goes_in_as_decode_gives_it_and_out_with_its_own_samples(
    tmp_path, pixel_format
):
    tags = "-colorspace", "bt709", "-color_range", "pc", "-color_trc", "bt709"
    source = "-f", "lavfi", "-i", "testsrc2=s=66x34:r=10:d=0.3", "-pix_fmt", pixel_format
    ffmpeg(
        *source, *tags * pixel_format.startswith("yuv"), "-c:v", "ffv1", path := tmp_path / "a.mkv"
    )
    with av.open(path) as container:
        pictures = list(container.decode(video=0))
    for picture, decoded in zip(pictures, await Decode(path).collect(), strict=True):
        frame = Frame.from_av(picture, source="mine")
        assert np.array_equal(frame.to_rgb(), decoded.to_rgb())
        assert (frame.info.source, frame.info.time) == ("mine", decoded.info.time)
        back = frame.to_av()
        for name in ("time", "width", "height", "color_trc"):
            assert getattr(back, name) == getattr(picture, name)
        assert back.format.name == pixel_format
        assert all(map(np.array_equal, Frame.from_av(back).planes, decoded.planes))
        rgb = (each.reformat(format="rgb24", threads=1).to_ndarray() for each in (back, picture))
        assert np.array_equal(*rgb)


async def test_pictures_of_other_kinds(tmp_path):
    picture = av.VideoFrame.from_ndarray(np.zeros((12, 8), np.uint8), "yuv420p")
    assert Frame.from_av(picture).planes[0].ctypes.data == picture.planes[0].buffer_ptr
    rgba = np.uint8([[[10, 20, 30, 255], [10, 20, 30, 0]]])
    frame = Frame.from_av(av.VideoFrame.from_ndarray(rgba, "rgba"))
    assert (frame.to_rgb().tolist(), frame.info.time) == ([[[10, 20, 30], [255] * 3]], 0)
    write_noise(path := tmp_path / "hdr.mkv", "yuv420p10le", **HLG)
    with av.open(path) as container:
        picture = next(container.decode(video=0))
    assert np.array_equal(Frame.from_av(picture), (await Decode(path).collect())[0])
    assert Frame.from_av(picture, tone_map=False).info.hdr
    with pytest.raises(InputError, match="from_av: needs an av"):
        Frame.from_av(rgba)


CODERS = {"h264": "libx264", "hevc": "libx265", "mjpeg": "mjpeg"}


@pytest.mark.parametrize("by_packets", [False, True])
@pytest.mark.parametrize("format", CODERS)
async def test_each_pushed_frame_comes_out_within_two_more(tmp_path, format, by_packets):
    clip, path = write_clip(tmp_path / "clip.mp4", frames=12), tmp_path / "raw"
    quiet = ("-x265-params", "log-level=none") * (format == "hevc")
    ffmpeg("-i", clip, "-c:v", CODERS[format], "-bf", 0, *quiet, "-f", format, path)
    with av.open(path, format=format) as container:
        coded = [bytes(packet) for packet in container.demux() if packet.size]
    expected, frames = await Decode(path, format=format).collect(), []

    async def websocket():
        for n, message in enumerate(coded):
            with anyio.fail_after(10):
                while len(frames) < n - 2:
                    await anyio.sleep(0.005)
            await anyio.sleep(0.3 * (n == 6))
            yield message

    how = {"format": format, "live": True, "name": "phone"}
    source = (
        Demux(websocket(), **how) | DecodePackets() if by_packets else Decode(websocket(), **how)
    )
    async with source.open() as run:
        async for frame in run:
            frames.append(frame)
    assert list(map(number_of, frames)) == list(map(number_of, expected))
    assert [frame.info.index for frame in frames] == list(range(12))
    steps = np.diff([frame.info.time for frame in frames])
    assert steps.min() >= 0 and steps.max() > 0.25  # noqa: PT018
    assert frames[-1].info.wall_time is not None


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Its sound begins half a second after its pictures."""
    folder = tmp_path_factory.mktemp("talk")
    sound = (
        "-itsoffset",
        0.5,
        "-f",
        "lavfi",
        "-i",
        "aevalsrc=sin(900*t*t)/2|sin(500*t)/4:s=44100:d=2.5",
    )
    clip = write_clip(folder / "clip.mp4", frames=30)
    for name, codec in {
        "a.mp4": "aac",
        "a.mkv": "pcm_s16le",
        "b.mkv": "libopus",
        "a.ts": "mp2",
    }.items():
        ffmpeg("-i", clip, *sound, "-c:v", "copy", "-c:a", codec, folder / name)
    return folder


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "b.mkv", "a.ts"])
async def test_the_pieces_are_the_sound_on_the_frames_clock(talk, name):
    async with (
        Demux(talk / name, name="door") | DecodeAudio(channels=2, seconds=0.75)
    ).open() as run:
        pieces = [piece async for piece in run]
    assert_balanced(run.stats(), sources="Demux")
    assert [piece.samples.shape for piece in pieces[:-1]] == [(2, 12_000)] * 3
    assert [piece.time for piece in pieces[1:]] == pytest.approx(
        [piece.end for piece in pieces[:-1]]
    )
    piece = pickle.loads(pickle.dumps(pieces[1]))
    times = piece.time + np.arange(12_000) / 16_000 - 0.5
    assert (piece.source, piece.samples.dtype) == ("door", np.float32)
    # Containers round their times to milliseconds.
    errors = [
        abs(piece.samples[0] - np.sin(900 * (times + ms / 8e3) ** 2) / 2).mean()
        for ms in range(-9, 10)
    ]
    assert min(errors) < 0.04 or name == "b.mkv"  # Some ffmpegs store Opus 6.5 ms early.
    with VideoReader(talk / name) as video:
        assert (
            abs(piece.samples[1] - video.audio(piece.time, piece.end, rate=16_000)[1]).mean() < 0.08
        )


def live(packets, **changes):
    opening = dataclasses.replace(packets[0]._opening, is_live=True, is_camera=True)
    return [dataclasses.replace(packet, _opening=opening, **changes) for packet in packets]


async def test_gaps_reconnections_and_sources(talk):
    packets = [p for p in await Demux(talk / "a.mkv", name="a").collect() if p.kind == "audio"]
    holed = [p for p in packets if not (0.9 < p.time < 1.1 or 1.5 < p.time < 2.7)]
    again = [dataclasses.replace(p, time=p.time + 2.6, connection=1) for p in packets[:9]]
    first, second, third = await (Source(holed + again) | DecodeAudio(seconds=9)).collect()
    assert (first.time, first.end, second.time) == pytest.approx((0.5, 1.5, 2.7), abs=0.03)
    assert (third.time, third.connection) == (pytest.approx(3.1), 1)
    assert not first.samples[0, 7200:9000].any()
    assert first.samples[0, -2000:].any()
    both = Merge(Demux(talk / "a.mkv", name="a"), Demux(talk / "b.mkv", name="b"))
    assert sorted(piece.source for piece in await (both | DecodeAudio()).collect()) == list(
        "aaabbb"
    )


async def test_a_slow_consumer_holds_up_no_camera_and_what_it_loses_is_counted(talk):
    packets = live(await Demux(talk / "a.mkv").collect())

    async def camera():
        for packet in packets:
            yield packet
        while run.stats()["DecodeAudio"].dropped < 30:
            await anyio.sleep(0.01)
            yield packets[0]
        has_dropped.set()

    has_dropped = anyio.Event()
    async with (Source(camera) | DecodeAudio(seconds=0.1, backlog=2)).open() as run:
        await has_dropped.wait()
        pieces = [piece async for piece in run]
    assert len(pieces) < 20
    assert pieces[-1].end == pytest.approx(3, abs=0.01)
    assert_balanced(run.stats(), sources="Source")


async def test_no_sound_and_bad_input(talk, caplog):
    async with (Demux(talk / "clip.mp4", name="mute") | DecodeAudio()).open() as run:
        assert [piece async for piece in run] == []
    assert [e.source async for e in run.events() if e.kind == "no_audio"] == ["mute"]
    assert "has no sound" in caplog.text
    packets = [p for p in await Demux(talk / "a.mp4", name="a").collect() if p.kind == "audio"]
    packets[50] = dataclasses.replace(packets[50], data=b"\xff" * 99)
    with pytest.raises(DecodeError, match=r"DecodeAudio cannot decode .* aac sound"):
        await (Source(packets) | DecodeAudio()).run()
    assert (await (Source(live(packets)) | DecodeAudio()).run())["DecodeAudio"].failed == 1
    with pytest.raises(InputError, match="needs packets from Demux"):
        await (Source([1]) | DecodeAudio()).run()
    for bad in ({"rate": 0}, {"channels": 9}, {"seconds": 0}, {"seconds": 1e9}):
        with pytest.raises(ArgumentError, match=f"DecodeAudio: {next(iter(bad))}"):
            DecodeAudio(**bad)
