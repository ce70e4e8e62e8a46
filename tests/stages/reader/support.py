import collections
import contextlib
import random

import numpy as np
import pytest

from stages import Decode, Format, TruncatedError
from stages.media.codec._codec import Codec
from stages.media.demux._demuxer import Demuxer

RGB = Format(dtype="uint8")


def whole_read(source, stages=RGB, **options):
    """Return each frame's index, time and tensor, as a pipeline gives them."""
    rows = []
    pipeline = Decode(source, **options) | stages
    with contextlib.suppress(TruncatedError), pipeline.open_blocking() as run:
        for batch in run:
            rows += rows_of(batch)
    return rows


def rows_of(batch):
    return [(i.index, i.time, row) for i, row in zip(batch.infos, batch.array, strict=True)]


def assert_same(batch, expected):
    rows = rows_of(batch)
    assert [row[:2] for row in rows] == [row[:2] for row in expected]
    wrong = [a[0] for a, b in zip(rows, expected, strict=True) if not np.array_equal(a[2], b[2])]
    assert wrong == []


def assert_random_reads(video, whole, seed, rounds=8):
    """Read `video` in seeded ways, each of which must give the frames of `whole`."""
    chance, count = random.Random(seed), len(whole)
    for _ in range(rounds):
        start = chance.randrange(count)
        indices = chance.choice(
            [
                [start],
                [start, *chance.choices(range(count), k=4), start],
                range(start, min(count, start + 20), chance.choice([1, 3])),
            ]
        )
        assert_same(video.frames(indices), [whole[n] for n in indices])
        following = min(max(indices) + 1, count - 1)
        assert np.array_equal(video[following], whole[following][2])
        (row,) = rows_of(video.frames_at([whole[start][1]]))
        assert abs(row[1] - whole[start][1]) <= 0.002


@pytest.fixture
def work(monkeypatch):
    """Counts openings, seeks, packets that are read and pictures that are decoded."""
    counts = collections.Counter()

    def count(owner, method, name, amount=lambda result: 1):
        real = getattr(owner, method)

        def counted(*arguments, **keywords):
            result = real(*arguments, **keywords)
            counts[name] += amount(result)
            return result

        monkeypatch.setattr(owner, method, counted)

    count(Demuxer, "__init__", "opened")
    count(Demuxer, "_seek", "seeks")
    count(Demuxer, "read", "read")
    count(Codec, "_send", "decoded", lambda pictures: len(pictures or ()))
    decode_into = Codec.decode_into

    def decode_and_count(codec, ready, packets):
        before, sent = len(ready), decode_into(codec, ready, packets)
        counts["decoded"] += len(ready) - before
        return sent

    monkeypatch.setattr(Codec, "decode_into", decode_and_count)
    return counts
