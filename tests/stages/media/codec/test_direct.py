"""Direct decoding gives just what PyAV's own calls give, whatever it meets."""

import ctypes
import random
import sys
from array import array
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest

from stages import Decode, DecodeError, Resize, kernels
from stages.items._frame_run import ComingRun, FrameRun, RunKind
from stages.kernels._library import PictureCall
from stages.media.codec import _direct, _frames
from stages.media.codec._codec import Codec
from stages.transform._renderer import Renderer, RunJoiner
from stages.transform._specs import RenderSpec, ResizeSpec
from streamkit import Device
from tests.support.clips import CODINGS, packet_places, read_plainly, remux, write_moving
from tests.support.media import ffmpeg, noise_frame, real_video

pytestmark = pytest.mark.skipif(
    kernels.implementations()["resize"] == "numpy" or sys.platform == "win32",
    reason="needs the C kernels, and a system that finds FFmpeg's functions through PyAV",
)


@pytest.fixture
def calls(monkeypatch):
    """What came of each direct call."""
    calls, decode = [], _direct.DirectDecoding.decode
    monkeypatch.setattr(
        _direct.DirectDecoding, "decode", lambda *given: calls.append(decode(*given)) or calls[-1]
    )
    return calls


def taken(calls):
    return sum(progress.taken for progress in calls)


def facts(frame):
    tags = frame.color_matrix, frame.color_range
    return frame.y.tobytes(), frame.uv.tobytes(), tags, replace(frame.info, arrived=0)


async def outcome(source, threads, resize=None, **keywords):
    """Return the frames, the counts and any error."""
    frames, error = [], None
    pipeline = Decode(source, name="a", **keywords) | (resize or Resize(40, 30, fit="letterbox"))
    try:
        async with pipeline.open(Device(threads=threads)) as run:
            async for batch in run:
                frames += map(facts, batch)
    except DecodeError as caught:
        error = type(caught), str(caught).partition(" (")[0]
    account = run.stats()["Decode(a)"]
    return frames, error or (account.consumed, account.filtered, account.failed)


async def checked_outcome(source, threads, resize=None, **keywords):
    found = await outcome(source, threads, resize, **keywords)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_frames, "direct_decoding", lambda: None)
        assert found == await outcome(source, threads, resize, **keywords)
    return found


# Their packets do not tell which frame is which, or their pictures are interlaced.
SELDOM_DIRECT = {"h264.avi", "raw.h264", "open.avi", "open.h264", "interlaced.ts"}
SELDOM_DIRECT |= {"mpeg4.avi", "ffv1.mkv", "wmv.asf"}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.sweep
async def test_every_coding(tmp_path, calls, coding, threads):
    clip = write_moving(tmp_path / coding)
    frames, _ = await checked_outcome(clip, threads)
    assert [frame[-1].index for frame in frames] == list(range(100))
    assert (taken(calls) > 40) == (coding not in SELDOM_DIRECT)


@pytest.mark.parametrize("pixels", ["yuv420p10le", "yuv444p", "yuv422p", "gray", "nv12"])
@pytest.mark.parametrize("full_chroma", [False, True])
@pytest.mark.sweep
async def test_other_pixel_formats(tmp_path, calls, pixels, full_chroma):
    codec = "rawvideo" if pixels == "nv12" else "libx264"
    source = "-f", "lavfi", "-i", "testsrc2=s=96x64:d=2"
    ffmpeg(*source, "-pix_fmt", pixels, "-c:v", codec, clip := tmp_path / "a.mkv")
    resize = Resize(30, 40, fit="letterbox", bar_color=(9, 90, 200), full_chroma=full_chroma)
    frames, _ = await checked_outcome(clip, 1, resize)
    assert (len(frames), taken(calls) > 40) == (50, True)


CHANGES = {
    "width": "-s 60x48",
    "height": "-s 64x40",
    "format": "-pix_fmt yuv422p",
    "aspect across": "-bsf:v h264_metadata=sample_aspect_ratio=2/1",
    "aspect down": "-bsf:v h264_metadata=sample_aspect_ratio=1/2",
    "range": "-bsf:v h264_metadata=video_full_range_flag=1",
    "primaries": "-color_primaries bt2020",
    "transfer": "-color_trc arib-std-b67",
    "matrix": "-colorspace bt2020nc",
    "rotation": "-bsf:v h264_metadata=display_orientation=insert:rotate=180",
    "fields": "-x264-params tff=1",
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le"])
@pytest.mark.sweep
async def test_a_picture_that_differs_in_one_way_is_left_to_python(calls, change, pixels):
    """FFmpeg has formats of their own for full range, but only in 8 bits."""
    usual = f"-f lavfi -i testsrc2=s=64x48:d=0.8 -vf setsar=1 -bf 0 -pix_fmt {pixels}"
    usual += " -color_primaries bt709 -color_trc bt709 -colorspace bt709"
    changed = CHANGES[change]
    if changed.startswith("-s "):
        changed = f"-vf scale={changed[3:]},setsar=1"
    plain, other = (ffmpeg(*f"{usual} {more} -f h264 -".split()) for more in ("", changed))
    frames, _ = await checked_outcome(plain + other + plain, 1)
    first, middle, last = ((*f[:-1], replace(f[-1], index=0, time=0)) for f in frames[5::20])
    assert first == last != middle
    assert taken(calls) > 30


@pytest.mark.parametrize("on_damage", ["raise", "skip"])
@pytest.mark.parametrize("coding", ["h264.mp4", "no-b.mp4", "hevc-open.mkv", "vp9.webm", "av1.mp4"])
@pytest.mark.sweep
async def test_damage_has_the_same_outcome(tmp_path, calls, coding, on_damage):
    clip, chance, seen = write_moving(tmp_path / coding), random.Random(0), set()
    places = packet_places(clip)
    for _ in range(12):
        (offset, size), data = chance.choice(places[15:]), bytearray(clip.read_bytes())
        at = offset + chance.choice([0, 4, size // 2])
        data[at : at + 8] = chance.randbytes(8)
        frames, end = await checked_outcome(bytes(data), 1, on_damage=on_damage)
        seen.add((len(frames), end))
    assert len(seen) > 1
    assert taken(calls) > 12 * 15


@pytest.mark.parametrize("threads", [1, 3])
async def test_a_packet_that_fails_is_reported(tmp_path, monkeypatch, calls, threads):
    clip = write_moving(tmp_path / "one-gop.mp4", options={"g": "999", "bf": "0"})
    data, (offset, _) = bytearray(clip.read_bytes()), packet_places(clip)[40]
    data[offset : offset + 4] = b"\xff" * 4
    frames, (kind, message) = await checked_outcome(bytes(data), threads)
    assert (len(frames), kind, "at 1." in message) == (40, DecodeError, True)
    assert next(type(each.error) for each in calls if each.error) is av.InvalidDataError
    sent, decode_into = [], Codec.decode_into
    monkeypatch.setattr(Codec, "decode_into", lambda *a: sent.extend(a[2]) or decode_into(*a))
    await outcome(bytes(data), 1)
    assert len(sent) == 1  # It is not decoded a second time.


async def test_pictures_that_an_edit_list_hides_are_not_taken(tmp_path, calls):
    clip = write_moving(tmp_path / "h264.mp4")
    ffmpeg("-ss", 0.3, "-i", clip, "-t", 1, "-c", "copy", cut := tmp_path / "cut.mp4")
    frames, _ = await checked_outcome(cut, 1)
    assert len(frames) == len(read_plainly(cut)) > taken(calls) > 10


async def test_timestamps_in_a_wrong_order_move_no_picture(tmp_path, calls):
    def swap(n, packet):
        packet.pts += {30: 1, 31: -1}.get(n, 0) * packet.duration
        packet.dts = (n - 5) * packet.duration
        return True

    clip = write_moving(tmp_path / "h264.mkv")
    frames, _ = await checked_outcome(remux(clip, tmp_path / "swapped.mkv", swap), 1)
    assert [frame[0] for frame in frames] == [frame[0] for frame in (await outcome(clip, 1))[0]]


@pytest.mark.parametrize("keywords", [{"start": 0.3, "end": 3.1}, {"every": 2}, {"fps": 5}])
async def test_only_the_wanted_frames_are_taken(tmp_path, calls, keywords):
    frames, _ = await checked_outcome(write_moving(tmp_path / "h264.mp4"), 1, **keywords)
    assert len(frames) == {"start": 70, "every": 50, "fps": 20}[next(iter(keywords))]
    assert (taken(calls) > 40) == ("start" in keywords)


@pytest.mark.parametrize(
    "name",
    [
        "mb_cursed-vfr.mp4",
        "mb_edts.mp4",
        "mb_rotate-buck-bunny.mp4",
        "mb_sar_2x1.mp4",
        "tc_av1_video.mkv",
        "tc_bt2020_10bit.mp4",
        "tc_discard_first_keyframe.mp4",
        "tc_nasa_13013.mp4",
        "vali_test_multires.mkv",
        "vali_test_res_change.h264",
    ],
)
@pytest.mark.sweep
async def test_real_videos(name):
    frames, _ = await checked_outcome(real_video(f"ordinary/{name}"), 2, end=4)
    assert frames


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_KNOWN_VERSIONS", (59,)),
        ("_PACKET_SIZE", 36),
        ("_FRAME_WIDTH", 108),
        ("_FUNCTIONS", ["absent"]),
    ],
)
async def test_an_unknown_ffmpeg_is_left_to_pyav(tmp_path, monkeypatch, calls, name, value):
    monkeypatch.setattr(_direct, name, value)
    monkeypatch.setattr(_direct, "_set_up", _direct._set_up.__wrapped__)
    frames, _ = await outcome(write_moving(tmp_path / "h264.mp4"), 1)
    assert (len(frames), calls) == (100, [])


@pytest.mark.parametrize("first", range(3, 9))
async def test_no_wanted_frame_is_skipped_after_unwanted_ones(tmp_path, first):
    clip = write_moving(tmp_path / "h264.mp4", frames=40)
    frames, _ = await checked_outcome(clip, 1, indices=[0, *range(12 + first, 24)])
    assert len(frames) == 13 - first


async def test_frames_with_gaps_between_them_are_not_offered(tmp_path, calls):
    """Its timestamps do not tell which packets could be skipped."""
    await outcome(write_moving(tmp_path / "h264.avi"), 1, every=2)
    assert len(calls) <= 100 // 12 + 1  # The last wanted frame of a GOP has no gap after it.


async def test_the_rotation_of_an_unwanted_keyframe_holds_for_its_gop(monkeypatch, calls):
    """The stream has B-frames and no timestamps, so no packet is skipped."""
    monkeypatch.setattr(_frames, "_RUN_FRAMES", 1)  # So it is with large pictures.
    usual = "-f lavfi -i testsrc2=s=64x48:d=0.8 -x264-params bframes=1:b-bias=-90"
    plain, turned = (
        ffmpeg(*f"{usual} {more} -f h264 -".split()) for more in ("", CHANGES["rotation"])
    )
    frames, _ = await checked_outcome(plain + turned, 1, indices=[*range(20), *range(21, 40)])
    assert (frames[5][0] != frames[24][0], taken(calls) > 0) == (True, True)


async def test_an_opaque_picture_does_not_vouch_for_the_next(tmp_path):
    source = "-f lavfi -i testsrc2=s=64x48:d=1 -vf format=yuva420p,fade=out:10:10:alpha=1"
    ffmpeg(*source.split(), "-c:v", "rawvideo", clip := tmp_path / "a.nut")
    frames, _ = await checked_outcome(clip, 1, background=(0, 0, 0))
    assert len(set(frames[-1][0])) == 1


def test_a_pictures_strides_are_part_of_its_kind():
    padded = np.zeros((4, 64), np.uint8)
    pictures = [av.VideoFrame.from_numpy_buffer(padded[::n, :8][:2], "gray") for n in (1, 1, 2)]
    first, same, other = map(_direct.direct_decoding().kind_of, pictures)
    assert first == same != other


def test_a_picture_that_lacks_its_keyframe_has_no_kind(tmp_path):
    with av.open(str(write_moving(tmp_path / "no-b.mp4", frames=24))) as container:
        _, *packets = container.demux()
        container.streams.video[0].codec_context.options = {"flags": "output_corrupt"}
        pictures = [picture for packet in packets for picture in packet.decode()]
    has_none = [_direct.direct_decoding().kind_of(picture) is None for picture in pictures]
    assert has_none == [picture.is_corrupt for picture in pictures]
    assert set(has_none) == {True, False}


def test_no_picture_is_taken_after_one_that_was_put_aside(tmp_path):
    """At a keyframe, an HEVC decoder gives all the pictures that it has held back."""
    kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)(lambda *_: 0)
    address = SimpleNamespace(address=ctypes.cast(kernel, ctypes.c_void_p).value)
    call, direct = PictureCall(address, array("q", [0] * 20), 20, 1, [0]), _direct.direct_decoding()
    with av.open(str(write_moving(tmp_path / "hevc.mp4", frames=24))) as container:
        *packets, _ = container.demux()
        context, lengths = packets[0].stream.codec_context, set()
        context.thread_count = 1
        pictures = [picture for packet in packets for picture in context.decode(packet)]
        kind, stamps = direct.kind_of(pictures[0]), [picture.pts for picture in pictures]
        for left_out in range(16):
            context.flush_buffers()
            expected, others = stamps[:left_out] + stamps[left_out + 1 :], deque()
            progress = direct.decode(context, packets, kind, expected, call, others)
            assert (progress.taken, others[0].pts) == (left_out, stamps[left_out])
            assert np.array_equal(others[0].to_ndarray(), pictures[left_out].to_ndarray())
            lengths.add(len(others))
    assert max(lengths) > 1


def test_a_resize_that_is_compiled_for_other_pictures_is_not_used():
    """Another decoder may have met another size meanwhile."""
    renderer, asked = Renderer(RenderSpec(ResizeSpec(8, 8), None)), []
    small, large = (FrameRun.of(noise_frame(side, side)) for side in (16, 64))
    renderer.resize(large)
    for run in small, large:
        kind = RunKind(run.stack.locate()[0], run.color_matrix, run.color_range, run.infos.like)
        RunJoiner(renderer).add_coming(ComingRun(kind, 1, lambda _, r=run: asked.append(r)), 1)
    assert asked == [large]
