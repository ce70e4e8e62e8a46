"""What a stop throws away is counted exactly, against counts that the test keeps itself."""

import itertools

import anyio
import pytest

from streamkit import Batcher, Buffer, Map, Merge, Producer, Source, Unbatch, Zip
from tests.support.clocks import settle, virtual
from tests.support.parts import same, then_silent

HOLDERS = {
    "link": lambda source: source | Map(same),
    "blocking calls": lambda source: source | Map(abs, concurrency=3),
    "async calls": lambda source: source | Map(same, concurrency=3),
    "unfinished batch": lambda source: source | Batcher(7) | Buffer(2) | Unbatch(),
    "buffer": lambda source: source | Buffer(50),
    "merge": lambda source: Merge(source),
}


@pytest.mark.parametrize("holder", HOLDERS)
@virtual
async def test_every_frame_that_was_read_and_not_received_is_discarded(holder):
    read = []

    def numbers():
        for n in itertools.count():
            read.append(n)
            yield n

    async with HOLDERS[holder](Source(numbers)).open() as run:
        for _ in range(5):
            await anext(run)
        await settle()
    stats = run.stats()
    assert stats["Source"].discarded == len(read) - stats["Source"].emitted > 0
    assert sum(stage.discarded for stage in stats.stages) == len(read) - 5


@virtual
async def test_each_stage_counts_what_it_held():
    async def hold(item):
        await anyio.sleep_forever()

    waiting = Source(then_silent(range(10))) | Map(hold, concurrency=2)
    async with Zip(Source(then_silent(range(3))), waiting).open() as run:
        await settle()
    assert {s.name: s.discarded for s in run.stats().stages if s.discarded} == {
        "Map(hold)": 10,
        "Zip": 3,
    }


@virtual
async def test_a_source_can_count_its_own_read_ahead_as_it_stops():
    class ReadsAhead(Producer):
        async def work(self, context):
            try:
                await context.emit_from(then_silent([1]))
            finally:
                context.count("discarded", 12)

    async with ReadsAhead().open() as run:
        await anext(run)
    assert (run.stats()["ReadsAhead"].entered, run.stats()["ReadsAhead"].discarded) == (13, 12)
