import itertools
import random
from fractions import Fraction

import pytest

from stages.decode import _gop_backlog
from stages.decode._gop_backlog import GopBacklog
from stages.items._packet import Packet, StreamInfo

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
    backlog = GopBacklog(2, dropped.extend)
    for n in range(600):
        backlog.put(packet(n, 12))
        assert len(backlog) <= 12 + 21
        if chance.random() < 0.5 and (found := backlog.take()):
            taken.append(found)
    taken += iter(backlog.take, None)
    assert sorted(p.pts for p in taken + dropped) == list(range(600))
    assert dropped
    assert not {p.pts // 12 for p in taken} & {p.pts // 12 for p in dropped}
    for a, b in itertools.pairwise(taken):
        assert (b.pts > a.pts, b.follows_gap) == (True, b.pts != a.pts + 1)


def test_a_gop_that_never_ends_is_bounded_too(monkeypatch):
    monkeypatch.setattr(_gop_backlog, "MOST_BYTES", 50)
    dropped = []
    backlog = GopBacklog(2, dropped.extend)
    for n in range(602):
        backlog.put(packet(n, 600))
        assert backlog.nbytes <= 50
    assert [(p.pts, p.follows_gap) for p in iter(backlog.take, None)] == [(600, True), (601, False)]
    assert len(dropped) == 600
