import itertools

import numpy as np
import pytest

from streamkit import ArgumentError
from streamkit.tensor import needs_broadcast, output_size, same_padding


@pytest.mark.parametrize(
    ("window", "padding", "expected"),
    [
        ((224, 3, 2, 1), (1, 1), [112, 113]),
        ((112, 3, 2, 1), (0, 0), [55, 56]),
        ((10, 3, 1, 2), (0, 0), [6, 6]),
        ((5, 2, 2, 1), (1, 1), [3, 4]),
    ],
)
def test_floor_and_ceiling(window, padding, expected):
    assert [output_size(*window, padding=padding, ceil=ceil) for ceil in (False, True)] == expected


@pytest.mark.parametrize(
    ("window", "same", "padding", "valid"),
    [
        ((224, 3, 2, 1), 112, (0, 1), 111),
        ((224, 7, 2, 1), 112, (2, 3), 109),
        ((5, 3, 2, 1), 3, (1, 1), 2),
        ((10, 3, 1, 2), 10, (2, 2), 6),
        ((7, 2, 3, 1), 3, (0, 1), 2),
    ],
)
def test_same_and_valid(window, same, padding, valid):
    assert (output_size(*window, padding="same"), same_padding(*window)) == (same, padding)
    assert output_size(*window) == valid


def test_several_axes_are_in_numpys_order():
    window = (7, 5, 224), (2, 3, 7), (3, 2, 2)
    assert same_padding(*window) == ((0, 1), (1, 1), (2, 3))
    assert output_size(*window, padding=same_padding(*window)) == (3, 3, 112)
    assert output_size((112, 10), 3, 2) == (55, 4)


def test_against_counting_the_windows():
    for size, kernel, stride, dilation in itertools.product(range(1, 14), *[range(1, 5)] * 3):
        window = size, kernel, stride, dilation
        padded = size + sum(same_padding(*window))
        fitting = [n for n in range(0, padded, stride) if n + (kernel - 1) * dilation < padded]
        assert len(fitting) == len(range(0, size, stride))
        assert {output_size(*window, padding="same", ceil=c) for c in (0, 1)} == {len(fitting)}


@pytest.mark.parametrize(
    ("arguments", "padding", "message"),
    [
        ((2, 5, 2), "valid", "a window of 5 does not fit in 2"),
        ((9, 3, 0), "valid", "stride must be"),
        ((9, 3, 1, 0), "valid", "dilation must be"),
        (((9,) * 4, 3), "valid", "one to three axes"),
        (((9, 9), (3, 3, 3)), "valid", "kernel must have 1 or 2 values"),
        ((9, 3), "full", "padding must be"),
        ((9, 3), (-1, 0), "padding must be"),
        (((9, 9), 3), (1, 1), "for each axis"),
    ],
)
def test_bad_arguments_are_named(arguments, padding, message):
    with pytest.raises(ArgumentError, match=message):
        output_size(*arguments, padding=padding)


def test_broadcasting_agrees_with_numpy():
    assert [needs_broadcast((3, 4), (3, 4), b) for b in ((3, 4), (1, 4), (4,))] == [
        False,
        True,
        True,
    ]
    shapes = [s for rank in range(4) for s in itertools.product((1, 2, 3), repeat=rank)]
    for output, shape in itertools.product(shapes, shapes):
        try:
            stretched = np.broadcast_to(np.zeros(shape), output).size > np.prod(shape)
        except ValueError:
            with pytest.raises(ArgumentError, match="cannot be broadcast"):
                needs_broadcast(output, shape)
        else:
            assert needs_broadcast(output, shape) == stretched
