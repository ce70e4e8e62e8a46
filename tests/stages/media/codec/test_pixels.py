import itertools
import struct
import zlib

import anyio
import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from stages import Decode, DecodeError, Format, Resize
from streamkit import Device
from tests.support.clips import digest, moving_picture, read_plainly, write_moving
from tests.support.media import ffmpeg, real_video, write_clip
from tests.support.reference import psnr

SMOOTH = "gradients=s=66x50:n=4:c0=red:c1=0x20c040:c2=blue:c3=0xf0f0f0:x0=0:y0=0:x1=65:y1=49:d=0.08"
EXACT = ["-sws_flags", "accurate_rnd+full_chroma_int"]


def rgb_of(path, **keywords):
    batches = anyio.run((Decode(path, **keywords) | Format(dtype="uint8")).collect)
    return np.concatenate([batch.array for batch in batches])


def shown_by_ffmpeg(path, shape):
    raw = ffmpeg("-i", path, *EXACT, "-vsync", 0, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    return np.frombuffer(raw, np.uint8).reshape(shape)


FORMATS = """
    yuv410p yuv411p yuv422p yuv440p yuv444p yuva420p yuv420p10le yuv422p12be yuv444p16le nv12 nv21
    yuyv422 uyvy422 gray gray10le gray16be ya8 monow rgb24 bgr0 argb rgb565le rgb48le rgba64be pal8
    gbrp gbrp10le gbrap16le xyz12le
"""


@pytest.mark.parametrize("size", ["66x50", "65x49"])
@pytest.mark.parametrize("name", FORMATS.split())
@pytest.mark.sweep
def test_any_pixel_format_shows_as_in_ffmpeg(tmp_path, name, size):
    path = tmp_path / "a.nut"
    if name in ("yuv410p", "yuv411p"):  # At other sizes, FFmpeg stretches their chroma to fit.
        size = {"66x50": "64x48", "65x49": "68x52"}[size]
    ffmpeg("-f", "lavfi", "-i", SMOOTH, "-s", size, "-c:v", "rawvideo", "-pix_fmt", name, path)
    ours = rgb_of(path)
    assert ours.shape == (2, *map(int, reversed(size.split("x"))), 3)
    # libswscale's own routes to RGB differ on these.
    rough = name.startswith(("yuyv", "uyvy")) and size == "65x49"
    assert psnr(ours, shown_by_ffmpeg(path, ours.shape)) > (22 if rough else 33)


@pytest.mark.parametrize("levels", ["tv", "pc"])
@pytest.mark.parametrize(
    "matrix", ["bt709", "bt470bg", "smpte170m", "smpte240m", "fcc", "bt2020nc"]
)
@pytest.mark.parametrize("name", ["yuv420p", "yuv444p10le"])
@pytest.mark.sweep
def test_every_matrix_and_range(tmp_path, name, matrix, levels):
    path, tags = tmp_path / "a.mkv", ["-colorspace", matrix, "-color_range", levels]
    ffmpeg("-f", "lavfi", "-i", SMOOTH, "-c:v", "ffv1", "-pix_fmt", name, *tags, path)
    ours = rgb_of(path)
    theirs = shown_by_ffmpeg(path, ours.shape)
    assert abs(ours.mean((0, 1, 2)) - theirs.mean((0, 1, 2))).max() < 0.8
    assert psnr(ours, theirs) > 36
    wrong = rgb_of(path, color_matrix="bt601" if matrix in ("bt709", "bt2020nc") else "bt2020")
    assert abs(wrong.mean((0, 1, 2)) - theirs.mean((0, 1, 2))).max() > 1.5


@pytest.mark.parametrize(("levels", "white"), [("tv", 235), ("pc", 255)])
def test_gray_video_follows_its_range(tmp_path, levels, white):
    (tmp_path / "a.raw").write_bytes(bytes([white]) * 256)
    source = ["-f", "rawvideo", "-s", "16x16", "-pix_fmt", "gray", "-color_range", levels]
    ffmpeg(
        *source,
        "-i",
        tmp_path / "a.raw",
        "-c:v",
        "ffv1",
        "-color_range",
        levels,
        tmp_path / "a.mkv",
    )
    assert (rgb_of(tmp_path / "a.mkv") == 255).all()


def test_ycgco_follows_its_definition_and_ictcp_is_refused(tmp_path):
    (tmp_path / "a.raw").write_bytes(
        bytes([100]) * 256 + bytes([128 - 30]) * 64 + bytes([148]) * 64
    )
    source = ["-f", "rawvideo", "-s", "16x16", "-i", tmp_path / "a.raw", "-c:v", "ffv1"]
    for matrix in ("ycgco", "ictcp"):
        ffmpeg(*source, "-colorspace", matrix, "-color_range", "pc", tmp_path / f"{matrix}.mkv")
    assert rgb_of(tmp_path / "ycgco.mkv")[0, 0, 0].tolist() == [150, 70, 110]
    with pytest.raises(DecodeError, match="ICtCp, which is not supported"):
        rgb_of(tmp_path / "ictcp.mkv")
    assert len(rgb_of(tmp_path / "ictcp.mkv", color_matrix="bt2020")) == 1


def write_turned(path, degrees, hflip, vflip, aspect=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"g": "30", "qp": "0"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "yuv420p"
        if aspect is not None:
            encoder.sample_aspect_ratio = aspect
        stream.set_display_rotation(degrees, hflip, vflip)
        for n in range(70):
            container.mux(stream.encode(moving_picture(n, 96, 64)))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("degrees", "hflip", "vflip"), list(itertools.product([0, 90, 180, -90], [0, 1], [0, 1]))
)
@pytest.mark.sweep
def test_display_matrices_turn_and_mirror_as_in_ffmpeg(tmp_path, degrees, hflip, vflip):
    path = write_turned(tmp_path / "a.mp4", degrees, hflip, vflip)
    frames = anyio.run(Decode(path).collect, Device(threads=2))
    size = (64, 96) if degrees % 180 else (96, 64)
    assert {(f.width, f.height, f.info.width, f.info.height) for f in frames} == {size * 2}
    raw = ffmpeg("-i", path, "-f", "rawvideo", "-pix_fmt", "nv12", "-")
    assert b"".join(frame.y.tobytes() + frame.uv.tobytes() for frame in frames) == raw


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_by_its_exif_tag(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    ramp = np.add.outer(np.arange(32) * 2, np.arange(48) * 4).astype(np.uint8)
    Image.fromarray(ramp).convert("RGB").save(tmp_path / "a.jpg", exif=exif, quality=95)
    with Image.open(tmp_path / "a.jpg") as image:
        assert psnr(rgb_of(tmp_path / "a.jpg")[0], np.asarray(ImageOps.exif_transpose(image))) > 40


@pytest.mark.parametrize(
    ("degrees", "fit", "corners"),
    [
        (0, "letterbox", [0, 40, 120, 80]),  # shown as 192x64
        (90, "letterbox", [40, 0, 80, 120]),
        (0, "crop", [-120, 0, 240, 120]),
        (0, "stretch", [0, 0, 120, 120]),
    ],
)
async def test_fits_keep_the_shown_aspect_of_wide_pixels(tmp_path, degrees, fit, corners):
    path = write_turned(tmp_path / "a.mp4", degrees, 0, 0, aspect=2)
    (batch,) = await (Decode(path, count=1) | Resize(120, 120, fit=fit)).collect()
    (info,) = batch.infos
    assert info.pixel_aspect == (0.5 if degrees else 2)
    assert info.geometry.to_source(corners).tolist() == [0, 0, info.width, info.height]
    rows, columns = np.nonzero(batch.y[0] != 16)
    lit = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert lit == np.clip(corners, 0, 120).tolist()


async def test_the_containers_aspect_overrules_the_codecs(tmp_path):
    coded = write_turned(tmp_path / "a.mp4", 0, 0, 0, aspect=2)
    ffmpeg("-i", coded, "-c", "copy", "-aspect", "9:2", tmp_path / "b.mkv")
    assert {f.info.pixel_aspect for f in await Decode(tmp_path / "b.mkv").collect()} == {3}


async def test_interlaced_frames_are_woven_and_flagged(tmp_path):
    path = write_moving(tmp_path / "interlaced.ts", frames=30)
    frames = await Decode(path).collect()
    assert [digest(frame) for frame in frames] == [f.digest for f in read_plainly(path)]
    assert all(frame.info.interlaced for frame in frames)


@pytest.mark.parametrize(
    ("transfer", "name", "hdr"),
    [
        ("smpte2084", "smpte2084", True),
        ("arib-std-b67", "arib_std_b67", True),
        ("undef", None, False),
    ],
)
async def test_hdr_is_flagged_through_every_stage(tmp_path, transfer, name, hdr):
    tags = f"colormatrix=bt2020nc:colorprim=bt2020:transfer={transfer}"
    path = write_clip(tmp_path / "a.mp4", 1, **{"x264-params": tags})
    (batch,) = await (Decode(path, tone_map=False) | Resize(8, 8) | Format()).collect()
    (info,) = batch.infos
    assert (info.color_transfer, info.color_primaries, info.hdr) == (name, "bt2020", hdr)
    assert not info.interlaced


async def test_real_hdr():
    (frame,) = await Decode(
        real_video("ordinary/tc_bt2020_10bit.mp4"), count=1, tone_map=False
    ).collect()
    assert (frame.color_matrix, frame.info.hdr) == ("bt2020", True)


@pytest.mark.parametrize("threads", [1, 3])
async def test_size_format_colour_and_aspect_may_change_midway(tmp_path, threads):
    parts = {
        "a.h264": ["-s", "64x48", "-pix_fmt", "yuv420p"],
        "b.h264": ["-s", "33x21", "-pix_fmt", "yuv444p10le", "-colorspace", "bt709"],
        "c.h264": ["-s", "64x48", "-pix_fmt", "yuvj422p"],
        "d.h264": ["-s", "64x48", "-pix_fmt", "yuvj422p", "-aspect", "8:3"],
    }
    for name, options in parts.items():
        ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:d=1.2", *options, tmp_path / name)

    def facts(frames):
        return [(digest(f), f.color_matrix, f.color_range, f.info.pixel_aspect) for f in frames]

    apart = [frame for name in parts for frame in await Decode(tmp_path / name).collect()]
    joined = Decode(b"".join((tmp_path / name).read_bytes() for name in parts))
    assert facts(await joined.collect(Device(threads=threads))) == facts(apart)
    assert len({each[1:] for each in facts(apart)}) == 4
    batches = await (joined | Resize(16, 16, batch_size=7) | Format()).collect()
    assert sum(map(len, batches)) == 120


def png_of(width, height):
    """A black picture of one bit a pixel, which is a small file at any size."""

    def chunk(kind, data):
        return (
            struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    rows = zlib.compress(bytes((1 + (width + 7) // 8) * height), 1)
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def test_the_largest_frame_is_read_and_larger_ones_are_refused():
    (frame,) = anyio.run(Decode(png_of(8192, 8192)).collect)
    assert (frame.width, frame.height) == (8192, 8192)
    y4m = b"YUV4MPEG2 W12000 H9000 F25:1 C420\nFRAME\n" + bytes(999)
    for data in (png_of(8192, 8200), png_of(15000, 15000), y4m):
        with pytest.raises(DecodeError, match=r"limit .* 67,108,864 pixels"):
            anyio.run(Decode(data).collect)
