"""A frame keeps what its source holds."""

import copy
import io
import pickle

import anyio
import av
import numpy as np
import pytest
from PIL import Image

from stages import Decode, Format, Frame, FrameInfo, ImageSink, Resize, VideoReader, VideoSink
from stages.motion._detector import _small_luma
from streamkit import ArgumentError, InputError, Source
from tests.support.media import ffmpeg, real_video
from tests.support.planes import (
    HLG,
    noise_planes,
    nv12_of,
    per_pixel,
    picture_of,
    rgb_of,
    write_noise,
    write_pictures,
)
from tests.support.reference import largest_error, psnr

PLANAR = """
    yuv420p yuv422p yuv440p yuv444p yuv420p10le yuv422p12le yuv444p10le yuv444p16le
    gbrp gbrp10le gbrp16le gray gray12le gray16le
""".split()  # noqa: SIM905


def frames_of(source, **keywords):
    return anyio.run(Decode(source, **keywords).collect)


def tensor_of(frame, stage):
    (batch,) = anyio.run((Source([frame]) | stage).collect)
    return batch.array[0]


def are_equal(actual, expected):
    return len(actual) == len(expected) and all(map(np.array_equal, actual, expected))


@pytest.mark.parametrize("color_range", ["limited", "full"])
@pytest.mark.parametrize("name", PLANAR)
def test_planes_are_kept_and_every_view_of_them_matches_float64(tmp_path, name, color_range):
    path, (planes,) = write_noise(tmp_path / "a.nut", name)
    tags = {"color_range": color_range, "color_matrix": "bt709"} if "yuv" in name else {}
    (frame,) = frames_of(path, **tags)
    expected = rgb_of(name, per_pixel(name, planes), "bt709", color_range)
    assert largest_error(frame.to_rgb(), 255 * expected) < 0.501
    assert largest_error(tensor_of(frame, Format()), expected) < 1e-6
    deep = tensor_of(frame, Format(color="bgr", layout="nchw", dtype="uint16"))
    assert largest_error(deep[::-1].transpose(1, 2, 0), 65535 * expected) < 0.53
    with VideoReader(path, **tags) as video:
        assert np.array_equal(video[0], frame.to_rgb())

    y, uv = nv12_of(name, planes, color_range)
    assert (frame.y.dtype, frame.uv.dtype) == (np.uint8, np.uint8)
    assert max(largest_error(frame.y, y), largest_error(frame.uv, uv)) < 0.501
    assert frame.pixel_format == name
    assert are_equal(frame.planes, planes)
    assert not any(plane.flags.writeable for plane in (*frame.planes, frame.y, frame.uv))
    assert frame.nbytes == sum(plane.nbytes for plane in planes)


@pytest.mark.parametrize(
    ("name", "order", "dtype"),
    [
        ("rgb24", "rgb", "u1"),
        ("bgr0", "bgrx", "u1"),
        ("argb", "xrgb", "u1"),
        ("rgb48le", "rgb", "<u2"),
        ("bgra64be", "bgrx", ">u2"),
        ("gray16be", "g", ">u2"),
        ("ya8", "gx", "u1"),
    ],
)
def test_packed_formats_come_back_exactly(tmp_path, name, order, dtype):
    random = np.random.default_rng(0)
    samples = random.integers(0, np.iinfo(dtype).max + 1, (23, 37, len(order))).astype(dtype)
    path = write_pictures(tmp_path / "a.nut", [picture_of(name, [samples])])
    (frame,) = Decode(path, background=None).collect_blocking()
    assert are_equal(frame.planes, [samples[:, :, order.index(c)] for c in "gbr" if c in order])


def test_packed_422_and_a_palette_come_back_exactly(tmp_path):
    y, u, v = noise_planes("yuv422p", 38, 23)
    packed = np.stack([y[:, 0::2], u, y[:, 1::2], v], axis=2)
    path = write_pictures(tmp_path / "a.nut", [picture_of("yuyv422", [packed], width=38)])
    assert are_equal(frames_of(path)[0].planes, [y, u, v])
    image = Image.fromarray(np.stack(noise_planes("gbrp", 37, 23), axis=2)).quantize()
    image.save(tmp_path / "a.png")
    assert np.array_equal(frames_of(tmp_path / "a.png")[0].to_rgb(), image.convert("RGB"))


def test_rows_that_are_stored_from_the_bottom_up(tmp_path):
    from stages.media.codec._pictures import UPRIGHT, PictureSpec, PixelOptions, PlaneReader
    from stages.media.demux._streams import Crop

    planes = noise_planes("yuv422p10le", 37, 23)
    graph = av.filter.Graph()
    source = graph.add("buffer", "video_size=37x23:pix_fmt=yuv422p10le:time_base=1/25")
    graph.link_nodes(source, graph.add("vflip"), graph.add("buffersink")).configure()
    graph.push(picture_of("yuv422p10le", planes))
    picture = graph.pull()
    assert picture.planes[0].line_size < 0
    spec = PictureSpec.of(picture, PixelOptions(), Crop(), UPRIGHT)
    assert are_equal(PlaneReader().read(picture, spec), [plane[::-1] for plane in planes])


def test_a_turn_exchanges_the_axes_of_422(tmp_path):
    name = "yuv422p10le"
    path, (planes,) = write_noise(tmp_path / "a.mkv", name, (38, 23), rotation=90)
    (frame,) = frames_of(path)
    assert frame.pixel_format == "yuv440p10le"
    expected = np.rot90(rgb_of(name, per_pixel(name, planes)))
    assert largest_error(frame.to_rgb(), 255 * expected) < 0.501


@pytest.mark.parametrize("name", ["yuv422p", "yuv440p", "yuv420p10le", "gbrp", "gray16le"])
def test_a_frame_can_be_cropped_copied_and_pickled(tmp_path, name):
    (frame,) = frames_of(write_noise(tmp_path / "a.nut", name)[0])
    crop = frame.crop((4, 6, 99, 99))
    assert np.array_equal(crop.to_rgb(), frame.to_rgb()[6:, 4:])
    assert np.array_equal(crop.uv, frame.uv[3:, 4:])
    assert crop.nbytes < len(pickle.dumps(crop)) < crop.nbytes + 1500
    pickled, moved = pickle.loads(pickle.dumps(crop)), crop.map_arrays(np.copy)
    for twin in (copy.copy(crop), copy.deepcopy(crop), pickled, moved, crop.with_values(a=1)):
        assert (twin.pixel_format, twin.nbytes) == (name, crop.nbytes)
        assert are_equal(twin.planes, crop.planes)


def test_lines_of_one_pixel_keep_their_colours(tmp_path):
    rgb = np.resize(np.uint8([(255, 0, 0), (0, 0, 255)]), (47, 64, 3))[:, :63]
    path = write_pictures(
        tmp_path / "a.mkv", [av.VideoFrame.from_ndarray(rgb).reformat(format="bgr0")]
    )
    assert np.array_equal(frames_of(path)[0].to_rgb(), rgb)


def test_a_depth_map_keeps_every_value(tmp_path):
    depth = np.linspace(500, 4000, 48 * 64).astype(np.uint16).reshape(48, 64)
    path = write_pictures(tmp_path / "a.mkv", [picture_of("gray16le", [depth])])
    with VideoReader(path, transform=Format(color="gray", dtype="uint16")) as video:
        assert np.array_equal(video[0][:, :, 0], depth)


def test_odd_444_in_10_bits_agrees_with_ffmpeg():
    path = real_video("ordinary/tc_testsrc2_odd_height_and_width_444_10bit.mp4")
    raw = ffmpeg("-i", path, "-frames:v", 1, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    rgb = frames_of(path, end=0.01)[0].to_rgb()
    assert psnr(rgb, np.frombuffer(raw, np.uint8).reshape(rgb.shape)) > 60


@pytest.mark.parametrize("name", ["gbrp", "gray16le", "yuv422p10le", "yuv420p10le"])
def test_motion_samples_the_same_luma_without_making_all_of_it(tmp_path, name):
    path, _ = write_noise(tmp_path / "a.mkv", name, **HLG)
    (frame,) = frames_of(path, tone_map="420" in name)
    sampled = _small_luma(frame)
    assert frame._y is None
    assert np.array_equal(sampled, _small_luma(Frame(frame.y, frame.uv)))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2"])
@pytest.mark.parametrize("shape", [(23, 37, 3), (23, 37)])
async def test_an_array_passes_through_format_and_a_png_unchanged(tmp_path, shape, dtype):
    array = np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, shape).astype(dtype)
    frame, expected = Frame.from_rgb(array), array.copy()
    array[:] = 0
    as_given = Format(color="rgb" if len(shape) == 3 else "gray", dtype=np.dtype(dtype).name)
    await (Source([frame]) | ImageSink(tmp_path, format="png")).run()
    for source in (Source([frame]), Decode(tmp_path / "frame_000000.png")):
        (batch,) = await (source | as_given).collect()
        assert np.array_equal(batch.array[0].squeeze(), expected)


async def test_a_resized_depth_map_keeps_its_values_in_a_png(tmp_path):
    (depth,) = noise_planes("gray16le", 30, 18)
    resized = Source([Frame.from_rgb(depth)]) | Resize(10, 6, interpolation="nearest")
    await (resized | ImageSink(tmp_path, format="png")).run()
    (frame,) = await Decode(tmp_path / "frame_000000.png").collect()
    assert are_equal(frame.planes, [depth[1::3, 1::3]] * 3)


@pytest.mark.parametrize("rate", [None, 10])
async def test_arrays_make_a_video_at_their_own_times_or_at_25_a_second(tmp_path, rate):
    infos = [rate and FrameInfo(source="a", time=n / rate, width=16, height=16) for n in range(5)]
    frames = [Frame.from_rgb(np.zeros((16, 16, 3), np.uint8), info=info) for info in infos]
    await (Source(frames) | VideoSink(tmp_path / "a.mp4")).run()
    times = [frame.info.time for frame in await Decode(tmp_path / "a.mp4").collect()]
    assert times == pytest.approx(np.arange(5) / (rate or 25))


def test_drawing_on_rgb_loses_nothing():
    first, second = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
    info = FrameInfo(source="drawn", width=7, height=5)
    drawn = Frame.from_rgb(first, info=info).with_rgb(second)
    assert np.array_equal(drawn, second)
    assert drawn.info is info


@pytest.mark.parametrize(
    "array",
    [np.zeros((4, 4, 3)), np.zeros((4, 4, 3), np.int16), None]
    + [np.zeros(shape, np.uint8) for shape in [(4,), (4, 4, 4), (0, 4, 3), (1, 4, 4, 3)]],
)
def test_from_rgb_says_what_it_needs(array):
    with pytest.raises(InputError, match=r"from_rgb: needs uint8 or uint16 of shape \(H, W, 3\)"):
        Frame.from_rgb(array)


def test_from_rgb_refuses_another_info():
    with pytest.raises(ArgumentError, match="from_rgb: info must be a FrameInfo, not 'door'"):
        Frame.from_rgb(np.zeros((4, 4), np.uint8), info="door")


def test_uint16_takes_no_mean():
    with pytest.raises(ArgumentError, match="need a float dtype, not 'uint16'"):
        Format(dtype="uint16", mean=0.5)


def test_colour_does_not_drift_at_an_odd_size(tmp_path):
    rgb = np.full((65, 65, 3), 128, np.uint8)
    rgb[:, 58:60] = 255, 64, 128
    frame = Frame.from_rgb(rgb)
    anyio.run((Source([frame]) | ImageSink(tmp_path / "images")).run)
    anyio.run((Source([frame]) | VideoSink(tmp_path / "a.mkv", codec="ffv1")).run)
    (resized,) = anyio.run((Source([frame]) | Resize(65, 65)).collect)[0]
    jpeg = io.BytesIO((tmp_path / "images" / "frame_000000.jpg").read_bytes())
    others = Frame(frame.y, frame.uv, color_range="full"), resized, *frames_of(tmp_path / "a.mkv")
    for picture in (Image.open(jpeg), *others):
        row = np.asarray(picture)[32, 50:65].astype(float)
        redness = row[:, 0] - row[:, 1]
        assert 50 + np.average(np.arange(15), weights=redness) == pytest.approx(58.5, abs=0.1)
