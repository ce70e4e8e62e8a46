import anyio
import numpy as np
import pytest

from stages import Format, Frame, FrameInfo, Resize, TensorBatch
from streamkit import ArgumentError, Device, InputError, Source
from tests.support import reference
from tests.support.media import noise_frame, tensors
from tests.support.reference import largest_error


async def only(item, stage):
    (result,) = await (Source([item]) | stage).collect()
    return result


async def test_each_frame_of_a_batch_is_converted_by_its_own_tags():
    tags = [("bt601", "limited"), ("bt709", "full"), ("bt2020", "limited")]
    frames = [noise_frame(16, 8, color_matrix=m, color_range=r) for m, r in tags]
    (batch,) = await (Source(frames) | Resize(16, 8, batch_size=3) | Format()).collect()
    assert (batch.array.shape, batch.array.dtype, batch.channels, batch.quant) == (
        (3, 8, 16, 3),
        "float32",
        3,
        None,
    )
    for row, frame, tag in zip(batch.array, frames, tags, strict=True):
        assert largest_error(row * 255, reference.to_rgb(frame.y, frame.uv, *tag)) < 1e-3


async def test_a_picture_larger_than_its_info_says_is_not_taken_for_padding():
    frame = noise_frame(16, 8, info=FrameInfo(source="thumbnail", width=5, height=3))
    batch = await only(frame, Format())
    assert largest_error(batch.array[0] * 255, reference.to_rgb(frame.y, frame.uv)) < 1e-3


async def test_chw_tensors_are_reordered_and_padded_like_format_image():
    image = np.random.default_rng(0).normal(size=(3, 224, 224)).astype(np.float32)
    batch = await only(image, Format(align="fpga"))
    assert (batch.array.nbytes, batch.channels, len(batch)) == (3211264, 3, 1)
    assert np.array_equal(batch.array[0, ..., :3], image.transpose(1, 2, 0))
    assert not batch.array[..., 3:].any()


async def test_tensor_batches_keep_their_infos_and_lose_their_padding():
    given = tensors(np.arange(2 * 50 * 6.0).reshape(2, 50, 2, 3), layout="nchw", channels=48)
    batch = await only(given, Format(align="fpga", dtype="float16", mean=100, std=4))
    assert (batch.array.shape, batch.infos) == ((2, 2, 3, 64), given.infos)
    assert np.array_equal(
        batch.array[..., :48], (given.array[:, :48].transpose(0, 2, 3, 1) - 100) / 4
    )
    assert not batch.array[..., 48:].any()


@pytest.mark.parametrize(
    ("item", "keywords", "message"),
    [
        (np.zeros((3, 4, 4), np.uint8), {}, "not uint8 of shape"),
        (np.zeros((4, 4)), {}, r"shape \(4, 4\)"),
        (7, {}, "not int"),
        (np.zeros((3, 4, 4)), {"color": "bgr"}, "apply to frames"),
        (np.zeros((5, 4, 4)), {"mean": (1, 2, 3)}, "3 values, for 5 channels"),
    ],
)
async def test_bad_items_are_refused(item, keywords, message):
    with pytest.raises(InputError, match=message):
        await only(item, Format(**keywords))


def test_the_fpga_scale_is_computed_on_first_read_without_the_padding():
    array = np.zeros((3, 1, 2, 4), np.float16)
    array[0, 0, 1, 0], array[1, 0, 0, 2], array[..., 3] = 2, -6, 99
    batch = tensors(array, channels=3)
    assert "fpga_scale" not in vars(batch)
    assert np.allclose(batch.fpga_scale, [[0.015748, 63.5], [0.047244, 21.1667], [0, 0]], rtol=1e-5)
    assert batch.fpga_scale is batch.fpga_scale
    assert tensors(np.full((1, 1, 1, 1), -128, np.int8)).fpga_scale[0, 0] == np.float32(128 / 127)


def test_batches_slice_and_iterate_with_their_infos():
    batch = tensors(np.zeros((5, 2, 2, 4)), channels=3)
    assert (len(batch[1:3]), batch[1:3].channels, batch[1:3].infos) == (2, 3, batch.infos[1:3])
    assert [row.infos[0].index for row in batch] == [0, 1, 2, 3, 4]
    with pytest.raises(TypeError, match="takes slices"):
        batch[0]
    with pytest.raises(InputError, match="a row for each of the 2 infos"):
        TensorBatch(batch.array, batch.infos[:2])


def test_a_frame_checks_its_planes():
    with pytest.raises(InputError, match=r"uv must be a uint8 array of shape \(3, 6\)"):
        Frame(np.zeros((5, 5), np.uint8), np.zeros((2, 4), np.uint8))


@pytest.mark.parametrize(
    "bad",
    [
        {"color": "yuv"},
        {"layout": "chw"},
        {"dtype": "int8"},
        {"mean": (1, 2)},
        {"mean": "abc"},
        {"mean": float("nan")},
        {"std": (1, 0, 1)},
        {"align": 0},
        {"batch_size": 0},
        {"batch_timeout": -1},
        {"align": "FPGA"},
        {"mean": 0.5, "dtype": "uint8"},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ArgumentError, match=rf"^Format: {next(iter(bad))} "):
        Format(**bad)


@pytest.mark.parametrize("profile", ["host", "mlu"])
async def test_frames_are_batched_without_a_resize(profile):
    frames = [
        noise_frame(16, 8, seed, color_range=("limited", "full")[seed % 2]) for seed in range(7)
    ]
    batches = await (Source(frames) | Format(batch_size=3)).collect(Device(profile))
    assert list(map(len, batches)) == [3, 3, 1]
    assert [info for batch in batches for info in batch.infos] == [f.info for f in frames]
    for row, frame in zip(np.concatenate(batches), frames, strict=True):
        expected = reference.to_rgb(frame.y, frame.uv, "bt601", frame.color_range)
        assert largest_error(row * 255, expected) < 1e-3


async def test_a_short_batch_goes_out_after_the_timeout():
    async def one_frame_and_then_silence():
        yield noise_frame(4, 4)
        await anyio.sleep_forever()

    stage = Format(batch_size=8, batch_timeout=0.001)
    async with (Source(one_frame_and_then_silence()) | stage).open() as run:
        assert len(await anext(aiter(run))) == 1


async def test_frames_of_different_sizes_never_share_a_batch():
    frames = Source([noise_frame(4, 4), noise_frame(4, 4), noise_frame(6, 4)])
    assert [b.width for b in await (frames | Format(batch_size=2)).collect()] == [4, 6]
    with pytest.raises(InputError, match=r"^Format: frames of 4x4 .* and 6x4 .* put a Resize"):
        await (frames | Format(batch_size=3)).run()
    singly = await (frames | Format(batch_size=3).configure(on_error="skip")).collect()
    assert [batch.width for batch in singly] == [4, 4, 6]


async def test_only_single_frames_are_batched():
    with pytest.raises(InputError, match="gathers single Frames, not FrameBatch"):
        await only(noise_frame(4, 4), Resize(4, 4) | Format(batch_size=2))
