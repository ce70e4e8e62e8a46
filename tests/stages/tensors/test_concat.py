import numpy as np
import pytest

from stages import Concat, Decode, Format, Resize
from streamkit import Fork, InputError, Source, Zip
from tests.support.media import noise_frame, tensors, write_clip
from tests.support.parts import assert_balanced


def joined(*batches, **keywords):
    return (Zip(*(Source([batch]) for batch in batches)) | Concat(**keywords)).collect()


@pytest.mark.parametrize(
    ("a", "b", "lanes"), [(3, 3, 16), (16, 3, 32), (24, 24, 64), (64, 65, 256)]
)
async def test_padding_is_dropped_and_zeroed_and_the_largest_scale_is_carried(a, b, lanes):
    left, right = np.full((2, 2, 3, 128), 50, np.float16), np.full((2, 2, 3, 128), 50, np.float16)
    left[..., :a], right[..., :b] = 2, -6
    (out,) = await joined(
        tensors(left, "l", channels=a), tensors(right, "r", channels=b), align="fpga"
    )
    assert (out.array.shape, out.channels) == ((2, 2, 3, lanes), a + b)
    assert (out.array == [2] * a + [-6] * b + [0] * (lanes - a - b)).all()
    assert np.allclose(out.fpga_scale, [0.047244, 21.1667], rtol=1e-5)
    assert [(i.source, i.others[0].source, i.others[0].index) for i in out.infos] == [
        ("l", "r", 0),
        ("l", "r", 1),
    ]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (tensors(np.zeros((1, 4, 5, 3), "f4")), "input 1 has size 5x4, but input 0 has size 4x4"),
        (
            tensors(np.zeros((1, 4, 4, 3), "f2")),
            "input 1 has dtype float16, but input 0 has dtype float32",
        ),
        (tensors(np.zeros((1, 3, 4, 4), "f4"), layout="nchw"), "input 1 has layout nchw"),
        (np.zeros((1, 4, 4, 3)), "input 1 is ndarray"),
    ],
)
async def test_mismatched_inputs_are_named(other, message):
    with pytest.raises(InputError, match=message) as caught:
        await joined(tensors(np.zeros((1, 4, 4, 3), "f4")), other)
    assert caught.value.__notes__[0].startswith("in stage 'Concat', on ")


async def test_videos_of_unequal_length_and_batch_size_end_with_the_shortest(tmp_path):
    short, long = write_clip(tmp_path / "a.mp4", 13), write_clip(tmp_path / "b.mp4", 400)
    left = Decode(short) | Resize(8, 8, batch_size=4) | Format(layout="nchw")
    right = Decode(long) | Resize(8, 8, batch_size=6) | Format(layout="nchw", color="gray")
    async with (Zip(left, right) | Concat()).open() as run:
        batches = [batch async for batch in run]
    assert [len(batch) for batch in batches] == [4, 2, 2, 4, 1]
    assert [(i.index, i.others[0].index) for b in batches for i in b.infos] == [
        (n, n) for n in range(13)
    ]
    assert all(np.allclose(b.array[:, 0], b.array[:, 3], atol=0.01) for b in batches)
    stats = run.stats()
    assert_balanced(stats, "Decode")
    assert sum(s.discarded for s in stats.stages) == stats[f"Decode({long})"].entered - 13 > 0


async def test_two_views_of_one_source_through_a_fork():
    frames = [noise_frame(20, 20, seed) for seed in range(7)]
    views = Resize(8, 8, batch_size=3) | Format(), Resize(8, 8, batch_size=2) | Format(color="bgr")
    array = np.concatenate(
        [b.array for b in await (Source(frames) | Fork(*views) | Concat()).collect()]
    )
    assert array.shape == (7, 8, 8, 6)
    assert np.array_equal(array, array[..., ::-1])
