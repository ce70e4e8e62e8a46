import itertools
import random
from collections import Counter
from fractions import Fraction

import pytest

from stages.items._backlog import Backlog
from stages.items._packet import Packet, StreamInfo
from tests.support.media import noise_frame

VIDEO, SOUND = (
    StreamInfo(kind=kind, codec="any", time_base=Fraction(1), rate=Fraction(1))
    for kind in ("video", "audio")
)


def packet(n, gop):
    """Every third packet is sound, whose packets are all keyframes."""
    stream = SOUND if n % 3 == 1 else VIDEO
    is_key = stream is SOUND or n % gop == 0
    times = {"pts": n, "dts": n, "time": n / 10, "wall_time": 0}
    return Packet(source="a", stream=stream, streams=(), data=b"x", is_keyframe=is_key, **times)


@pytest.mark.parametrize("seed", range(5))
def test_only_whole_gops_go_and_the_next_packet_says_so(seed):
    chance, dropped, taken = random.Random(seed), [], []
    backlog = Backlog(dropped.append, seconds=2)
    for n in range(600):
        backlog.put(packet(n, 12))
        assert len(backlog) <= 12 + 21
        if chance.random() < 0.5 and (found := backlog.take()):
            taken.append(found)
    taken += iter(backlog.take, None)
    assert (len(taken) + sum(dropped), set(dropped)) == (600, {12})
    assert set(Counter(p.pts // 12 for p in taken).values()) == {12}
    for a, b in itertools.pairwise(taken):
        assert (b.pts > a.pts, b.follows_gap) == (True, b.pts != a.pts + 1)


def test_a_gop_that_never_ends_is_bounded_too():
    dropped = []
    backlog = Backlog(dropped.append, seconds=2, nbytes=50)
    for n in range(602):
        backlog.put(packet(n, 600))
        assert backlog.nbytes <= 50
    assert [(p.pts, p.follows_gap) for p in iter(backlog.take, None)] == [(600, True), (601, False)]
    assert sum(dropped) == 600


def test_the_oldest_frames_go_but_not_one_that_is_spared():
    frames, dropped = [noise_frame(2, 2) for _ in range(6)], []
    backlog = Backlog(dropped.append, items=3)
    for n, frame in enumerate(frames):
        backlog.put(frame, spare=n in (1, 2))
    assert (list(iter(backlog.take, None)), dropped) == ([frames[n] for n in (1, 4, 5)], [1] * 3)


@pytest.mark.parametrize(("gops", "first"), [(1, 24), (0, 36)])
def test_keeping_the_newest_gops_never_leaves_a_part_of_one(gops, first):
    dropped = []
    backlog = Backlog(dropped.append)
    for n in range(40):
        backlog.put(packet(n, 12))
        if n == 29:
            backlog.take()
            backlog.keep_newest(gops)
    assert [each.pts for each in iter(backlog.take, None)] == list(range(first, 40))
    assert sum(dropped) == first - 1
