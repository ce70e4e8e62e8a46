import numpy as np
import pytest

from stages.kernels._concat import concat_channels
from streamkit import InputError


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_random_shapes_are_copied_bit_for_bit(implementation, dtype, planar):
    """The values are random bytes, so they include NaNs with payloads."""
    random, axis = np.random.default_rng(1), 1 if planar else 3

    def garbage(size, lanes):
        shape = [*size[:axis], lanes, *size[axis:]]
        raw = random.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return np.frombuffer(raw, dtype).reshape(shape).copy()

    for _ in range(150):
        size = random.integers(1, 7, 3).tolist()
        counts = random.choice([1, 3, 3, 8, 17, 40], random.integers(1, 4)).tolist()
        sources = [(garbage(size, n + random.choice([0, 0, 13])), n) for n in counts]
        padding = random.choice([0, 0, 1, 10, 45])
        target = garbage(size, sum(counts) + padding)
        concat_channels(sources, target, planar=planar)
        parts = [array.take(range(n), axis) for array, n in sources]
        expected = np.concatenate([*parts, np.zeros_like(garbage(size, padding))], axis)
        assert target.tobytes() == expected.tobytes()


def test_strided_inputs(implementation):
    array = np.arange(2 * 4 * 6 * 3, dtype=np.float32).reshape(2, 4, 6, 3)
    target = np.empty((2, 4, 3, 6), np.float32)
    concat_channels([(array[:, :, ::2], 3), (array[:, :, 3:], 3)], target, planar=False)
    assert np.array_equal(target, np.concatenate([array[:, :, ::2], array[:, :, 3:]], 3))


@pytest.mark.parametrize(
    ("shape", "dtype", "channels"),
    [
        ((1, 2, 2, 3), "f4", 4),
        ((1, 2, 1, 3), "f4", 3),
        ((1, 2, 2, 3), "f2", 3),
        ((1, 2, 2, 9), "f4", 9),
    ],
)
def test_bad_arrays_never_reach_c(shape, dtype, channels):
    with pytest.raises(InputError, match="do not fit"):
        concat_channels(
            [(np.zeros(shape, dtype), channels)], np.zeros((1, 2, 2, 8), "f4"), planar=False
        )
