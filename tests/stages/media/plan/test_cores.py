"""The scheduling policy, which is pure functions."""

import math

import pytest

from stages.media.plan import _cores
from stages.media.plan._cores import Division, divide

MB = 1_000_000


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
    assert divide(cores, packets, nbytes, others, existing) == expected


def test_sources_share_the_budget_and_take_longer_turns_when_crowded():
    assert [_cores.share_of(8, sources) for sources in (0, 1, 3, 20)] == [8, 8, 2, 1]
    assert _cores.pace_for(4, 4) == (0.016, 32)
    assert _cores.pace_for(4, 5) == (0.1, 128)


def test_frame_threads():
    assert [_cores.frame_threads(cores) for cores in (1, 2, 64)] == [1, 3, 16]
    assert [_cores.least_packets(cores, 768 * 432) for cores in (1, 2)] == [40, 240]
    assert [_cores.least_packets(cores, 1920 * 1080) for cores in (1, 2)] == [9, 240]
    assert [_cores.live_cores(3, pixels) for pixels in (1920 * 1080, 2560 * 1440, 10**8)] == [
        1,
        2,
        3,
    ]


def test_open_gops_are_joined_less_near_the_end_and_for_large_frames():
    assert [_cores.open_packets(2, left, 75_000) for left in (math.inf, 200, 0)] == [100, 50, 0]
    assert _cores.open_packets(2, math.inf, 3 * MB) == 4


def test_reading_ahead_is_bounded_in_frames_and_in_bytes():
    pace = _cores.pace_for(1, 1)
    assert _cores.read_ahead_room(pace, 10, 10_000, 1000, 1.0) == 22
    assert _cores.read_ahead_room(pace, 10, 10_000, 1000, 0.5) == 6
    assert _cores.read_ahead_room(pace, 3, 9 * MB, 3 * MB, 1.0) == 1
    assert _cores.read_ahead_room(pace, 3, 9 * MB, 3 * MB, 0.5) < 0
