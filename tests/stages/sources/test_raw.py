import numpy as np
import pytest

from stages import Decode, DecodeError, Quantize, RawFrames, RawTensors
from streamkit import ArgumentError
from streamkit.tensor import Quant, TensorSpec
from tests.support.media import ffmpeg, noise_frame


@pytest.mark.parametrize(
    ("ours", "theirs"), [("nv12", "nv12"), ("nv21", "nv21"), ("i420", "yuv420p")]
)
@pytest.mark.parametrize("size", [(64, 48), (33, 17)], ids=str)
async def test_files_that_ffmpeg_writes(tmp_path, ours, theirs, size):
    pattern = ["-f", "lavfi", "-i", "testsrc=s={}x{}:d=0.12".format(*size)]
    ffmpeg(*pattern, "-pix_fmt", "yuv420p", tmp_path / "a.y4m")
    ffmpeg("-i", tmp_path / "a.y4m", "-pix_fmt", theirs, tmp_path / "a.yuv")
    frames = await RawFrames(tmp_path / "a.yuv", *size, pixel_format=ours).collect()
    for frame, expected in zip(frames, await Decode(tmp_path / "a.y4m").collect(), strict=True):
        assert np.array_equal(frame.y, expected.y)
        assert np.array_equal(frame.uv, expected.uv)
    assert [(f.info.index, f.info.time) for f in frames] == [(0, 0), (1, 0.04), (2, 0.08)]


@pytest.mark.parametrize("pixel_format", ["nv12", "i420"])
async def test_padded_rows_and_planes(tmp_path, pixel_format):
    frame = noise_frame(300, 300)
    planes = [np.pad(frame.y, ((0, 4), (0, 84))), np.pad(frame.uv, ((0, 2), (0, 84)))]
    if pixel_format == "i420":
        planes[1:] = planes[1][:, 0::2], planes[1][:, 1::2]
    (tmp_path / "a.yuv").write_bytes(b"".join(plane.tobytes() for plane in planes))
    strides = {"width_stride": 384, "height_stride": 304}
    (read,) = await RawFrames(
        tmp_path / "a.yuv", 300, 300, pixel_format=pixel_format, **strides
    ).collect()
    assert np.array_equal(read.y, frame.y)
    assert np.array_equal(read.uv, frame.uv)


async def test_tensors_come_in_batches_and_4_bit_ones_survive_a_file(tmp_path):
    values = np.random.default_rng(0).normal(0, 4, (5, 2, 4, 3)).astype("<f4")
    values.tofile(tmp_path / "a.bin")
    quant = Quant.symmetric("int4", 1)
    floats = RawTensors(tmp_path / "a.bin", TensorSpec((2, 4, 3), "float32"), batch_size=2)
    batches = await (floats | Quantize(quant)).collect()
    assert [(len(b), b.infos[0].index, b.infos[0].width) for b in batches] == [
        (2, 0, 4),
        (2, 2, 4),
        (1, 4, 4),
    ]
    assert (tmp_path / "b.bin").write_bytes(b"".join(b.tobytes() for b in batches)) == 5 * 2 * 4 * 2
    (batch,) = await RawTensors(
        tmp_path / "b.bin", TensorSpec((2, 4, 3), "int4"), quant=quant, batch_size=9
    ).collect()
    assert (batch.array.tolist(), batch.quant) == (values.round().clip(-8, 7).tolist(), quant)


@pytest.mark.parametrize(
    ("length", "message"),
    [
        (None, "no such file"),
        (0, "has 0 bytes"),
        (87, r"87 bytes, which is 2 times .*43 bytes\) and 1 bytes over"),
    ],
)
async def test_a_wrong_length_is_refused_before_any_frame(tmp_path, length, message):
    if length is not None:
        (tmp_path / "a").write_bytes(bytes(length))
    for source in (
        RawFrames(tmp_path / "a", 5, 5),
        RawTensors(tmp_path / "a", TensorSpec((1, 1, 43), "int8")),
    ):
        async with source.open() as run:
            with pytest.raises(DecodeError, match=message):
                await anext(run)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RawFrames("a", 0, 2), "width must"),
        (lambda: RawFrames("a", 4, 2, width_stride=3), "width_stride must"),
        (lambda: RawFrames("a", 4, 2, pixel_format="yuyv"), "pixel_format must"),
        (lambda: RawTensors("a", TensorSpec((4,), "int8")), "three axes"),
        (
            lambda: RawTensors(
                "a", TensorSpec((1, 1, 1), "int8"), quant=Quant.symmetric("int4", 1)
            ),
            "quant is for int4",
        ),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
