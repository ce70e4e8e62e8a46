import anyio
import numpy as np
import pytest

from streamkit import (
    ArgumentError,
    FlatMap,
    ForEach,
    Inlet,
    InputError,
    JointError,
    Map,
    Merge,
    Source,
    UsageError,
    When,
)
from streamkit.flow.parts import _for_each
from tests.flow.cameras import Diary, batched_model, named
from tests.flow.test_when import STAGES, is_even
from tests.support.clocks import run_virtual, settle, virtual
from tests.support.parts import Boom, assert_balanced, fails_on, same, then_silent

LISTS = [[], [0, 2, 4], [], [], [6], [8, *range(10, 50, 2)], []]


async def below(n):
    return range(n)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("max_held", [1, 64])
@pytest.mark.parametrize("kind", STAGES)
def test_every_item_has_its_parts_results_though_the_source_goes_silent(kind, max_held, backend):
    stage, without = STAGES[kind]
    without = range(4, 50) if kind == "ends early" else without

    async def main():
        pipeline = Source(then_silent(LISTS)) | ForEach(same, stage(), max_held=max_held)
        async with pipeline.open() as run:
            for parts in LISTS:
                assert await anext(run) == (parts, [None if n in without else n for n in parts])
        assert_balanced(run.stats(), sources="Source")

    run_virtual(backend, main)


@virtual
async def test_batches_span_items_and_sources_and_an_item_with_no_parts_waits_for_none():
    sizes, both = [], Merge(named("a", then_silent([3] * 4)), named("b", then_silent([0, 1] * 2)))
    async with (both | ForEach(below, batched_model(7, 1, sizes))).open() as run:
        assert sorted([(await anext(run))[0] for _ in range(8)]) == [0, 0, 1, 1, 3, 3, 3, 3]
    assert sizes == [7, 7]
    async with (Source(then_silent([0])) | ForEach(below, batched_model(7, 1))).open() as run:
        start = anyio.current_time()
        assert (await anext(run), anyio.current_time()) == ((0, []), start)


@virtual
async def test_it_nests_in_itself_and_with_when():
    inner = ForEach(below, When(is_even, batched_model(4)))
    async with (Source(then_silent([3, 0, 2])) | ForEach(below, inner)).open() as run:
        assert await anext(run) == (3, [(0, []), (1, [(0, 0)]), (2, [(0, 0), (1, None)])])
        assert [await anext(run) for _ in "ab"] == [(0, []), (2, [(0, []), (1, [(0, 0)])])]


@virtual
async def test_what_is_held_is_bounded_whatever_the_consumer_or_the_stage_does():
    async def stuck(n):
        await anyio.sleep_forever()

    for stage, most in ((Map(stuck), 1), (Map(same), 16 + 8)):
        pipeline = Source(range(100, 10**6)) | ForEach(below, stage, max_held=8)
        async with pipeline.open() as run:
            await settle()
            assert 0 < run.stats()["ForEach(below)"].consumed <= most


async def test_errors_follow_the_policies_of_the_split_and_of_the_stage():
    def parts(n):
        yield n
        if n == 2:
            raise Boom

    skipping = ForEach(parts, Map(same)).configure(on_error="skip")
    assert await (Source(range(4)) | skipping).collect() == [(0, [0]), (1, [1]), (3, [3])]
    async with (Source(range(9)) | ForEach(below, Map(fails_on(2)))).open() as run:
        assert [await anext(run) for _ in range(3)] == [(0, []), (1, [0]), (2, [0, 1])]
        with pytest.raises(Boom):
            await anext(run)
    assert_balanced(run.stats(), sources="Source")


@virtual
async def test_a_caller_gets_its_own_pair_or_its_parts_error():
    async with (Inlet() | ForEach(below, Map(fails_on(3)) | batched_model(8))).open() as run:
        assert await run.call(2) == (2, [0, 1])
        with pytest.raises(Boom):
            await run.call(5)
        assert await run.call(1) == (1, [0])


async def test_bad_use():
    with pytest.raises(ValueError, match="read-only"):
        await (Source([np.zeros((2, 2))]) | ForEach(list, Map(lambda row: row.fill(1)))).run()
    for bad in (None, "text"):
        with pytest.raises(InputError, match="split must give a list of parts"):
            await (Source([bad]) | ForEach(same, Map(same))).run()
    with pytest.raises(UsageError, match="several results for one"):
        await (Source([3]) | ForEach(below, FlatMap(lambda n: [n, n]))).run()
    with pytest.raises(JointError, match=r"use Tee\(FlatMap\(split\)"):
        ForEach(below, Diary([]))
    with pytest.raises(ArgumentError, match="ForEach: split"):
        ForEach(3, Map(same))


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_quick_split_serves_waiting_items_in_one_trip_and_in_order(retries, monkeypatch):
    calls, trips, answer = [], [], _for_each._answer_for_a_moment

    def split(n):
        calls.append(n)
        if n == 7 and calls.count(7) == 1:
            raise Boom
        return [n]

    monkeypatch.setattr(_for_each, "QUEUE_AHEAD", 60)
    monkeypatch.setattr(_for_each, "_answer_for_a_moment", lambda *a: trips.append(1) or answer(*a))
    each = ForEach(split, Map(same)).configure(on_error=lambda failure: None, retries=retries)
    pairs = await (Source([range(12)]) | FlatMap(list) | each).collect()
    assert pairs == [(n, [n]) for n in range(12) if retries or n != 7]
    assert calls == sorted([*range(12), *[7] * retries])
    assert len(trips) < 6
