import pytest

from streamkit import ArgumentError
from streamkit.tensor import align_up, fpga_channels


def test_align_up_is_exact_for_large_numbers():
    assert [align_up(n, 16) for n in (0, 1, 16, 854, 2**53 + 1)] == [0, 16, 16, 864, 2**53 + 16]
    with pytest.raises(ArgumentError, match="alignment must be"):
        align_up(5, 0)


def test_fpga_channels():
    counts = [1, 16, 17, 32, 33, 48, 64, 65, 96, 128, 129, 257, 385]
    assert [*map(fpga_channels, counts)] == [
        16,
        16,
        32,
        32,
        64,
        64,
        64,
        128,
        128,
        128,
        256,
        384,
        512,
    ]
