import pytest

from streamkit import ArgumentError
from streamkit.tensor import align_up, fpga_channels, nv12_size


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


@pytest.mark.parametrize(
    ("width", "height", "sizes"),
    [
        (1920, 1080, [3110400, 3110400, 3133440]),
        (1280, 720, [1382400] * 3),
        (854, 480, [614880, 622080, 645120]),
        (300, 300, [135000, 136800, 175104]),
        (5, 5, [43, 144, 3072]),
    ],
)
def test_nv12_sizes_when_tight_and_with_the_strides_of_vpc_and_jpegd(width, height, sizes):
    padded = [
        nv12_size(width, height, width_stride=align_up(width, w), height_stride=align_up(height, h))
        for w, h in ((16, 2), (128, 16))
    ]
    assert [nv12_size(width, height), *padded] == sizes


def test_a_stride_must_hold_a_row_of_chroma():
    with pytest.raises(ArgumentError, match="width_stride must be an integer >= 6"):
        nv12_size(5, 5, width_stride=5)
