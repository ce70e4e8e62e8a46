"""The scheduling policy, which is pure functions."""

import math

import pytest

from stages.media.plan import _cores
from stages.media.plan._cores import Division, divide

MB, VGA = 1_000_000, 640 * 480


@pytest.mark.parametrize(
    ("cores", "packets", "nbytes", "others", "existing", "expected"),
    [
        (4, 100, MB, 5000, 1, Division(4, 1, 16 * MB)),  # Many small GOPs get a decoder each.
        (4, 100, 50 * MB, 5000, 1, Division(3, 1, 100 * MB)),  # Memory allows only three.
        (4, 100, 300 * MB, 5000, 1, Division(1, 4, 0)),  # One that is too large gets threads.
        (4, 100, MB, 0, 1, Division(1, 4, 0)),  # So does the only one.
        (4, 100, MB, 100, 1, Division(2, 2, 16 * MB)),
        (2, 70, MB, 0, 2, Division(2, 1, 8 * MB)),  # A short last one does not.
        (4, 3, MB, 0, 1, Division(1, 1, 0)),  # Nor do a few packets.
        (64, 100, MB, math.inf, 1, Division(16, 4, 256 * MB)),
        (1, 100, MB, 5000, 1, Division(1, 1, 0)),
    ],
)
def test_dividing_cores(cores, packets, nbytes, others, existing, expected):
    assert divide(cores, packets, nbytes, others, existing, 640 * 360) == expected


def test_sources_share_the_budget_and_read_further_ahead_when_crowded():
    assert [_cores.share_of(8, sources, VGA) for sources in (0, 1, 3, 20)] == [8, 8, 2, 1]
    assert _cores.frames_ahead(4, 4, VGA) == 32
    assert _cores.frames_ahead(4, 5, VGA) == 128


def test_tiny_pictures_get_one_decoder_that_reads_far_ahead():
    assert [_cores.share_of(8, 1, pixels) for pixels in (32 * 32, 64 * 48, 0)] == [1, 8, 8]
    assert _cores.frames_ahead(8, 1, 32 * 32) == 512


def test_frame_threads():
    assert [_cores.frame_threads(cores) for cores in (1, 2, 64)] == [1, 3, 16]
    assert [_cores.frame_threads(cores, packets=240) for cores in (1, 2)] == [1, 4]


def test_the_last_gop_gets_every_core_if_its_pictures_are_large():
    cores = [divide(2, 30, 10**6, 0, 2, pixels).cores for pixels in (640 * 360, 1920 * 1080)]
    assert cores == [1, 2]
    assert [_cores.live_cores(3, pixels) for pixels in (1920 * 1080, 2560 * 1440, 10**8)] == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("cores", "pixels", "frame_bytes", "left", "expected"),
    [
        (1, VGA, MB, math.inf, 40),
        (1, VGA, 75_000, math.inf, 80),  # Small frames take little memory while they wait.
        (1, 1920 * 1080, 3 * MB, math.inf, 9),
        (1, VGA, 75_000, 100, 25),  # Near the end, the decoders should finish together.
        (2, 1920 * 1080, 3 * MB, 100, 240),
    ],
)
def test_the_length_of_a_task(cores, pixels, frame_bytes, left, expected):
    assert _cores.least_packets(cores, pixels, frame_bytes, left) == expected


def test_reading_ahead_is_bounded_in_frames_and_in_bytes():
    ahead = _cores.frames_ahead(1, 1, VGA)
    assert _cores.read_ahead_room(ahead, 10, 10_000, 1000, 1.0) == 22
    assert _cores.read_ahead_room(ahead, 10, 10_000, 1000, 0.5) == 6
    assert _cores.read_ahead_room(ahead, 3, 9 * MB, 3 * MB, 1.0) == 1
    assert _cores.read_ahead_room(ahead, 3, 9 * MB, 3 * MB, 0.5) < 0
