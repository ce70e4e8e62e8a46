import anyio
import numpy as np
import pytest

from stages import CallbackSink, NpySink
from streamkit import (
    Batcher,
    Buffer,
    Filter,
    FlatMap,
    Fork,
    InputError,
    Map,
    Merge,
    Reduce,
    Route,
    Source,
    StallError,
    Take,
    Unbatch,
    UsageError,
)
from tests.support.clocks import virtual
from tests.support.media import tensors
from tests.support.parts import Boom, assert_balanced, delay, fails_on, same, ticking

negate = Map(lambda n: -n)


async def test_a_fork_joins_its_results_as_tuples():
    assert await (Source([1, 2]) | Fork(negate, Map(str), Buffer(1))).collect() == [
        (-1, "1", 1),
        (-2, "2", 2),
    ]


async def test_each_branch_may_end_in_its_own_sink_and_one_may_end_early():
    all_of_them, few = [], []
    await (
        Source(range(99))
        | Fork(CallbackSink(all_of_them.append), Take(2) | CallbackSink(few.append))
    ).run()
    assert (all_of_them, few) == (list(range(99)), [0, 1])


async def test_a_failing_branch_keeps_the_other_from_finishing_its_file(tmp_path):
    def refuse(item):
        raise Boom

    with pytest.raises(Boom):
        await (
            Source([np.zeros(1)] * 999) | Fork(NpySink(tmp_path / "a.npy"), CallbackSink(refuse))
        ).run()
    assert not (tmp_path / "a.npy").exists()


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: {"a": [a]}, tensors])
async def test_what_branches_share_is_read_only(wrap):
    def scribble(item):
        array = item["a"][0] if isinstance(item, dict) else getattr(item, "array", item)
        array[:] = 1

    array = np.zeros((1, 1, 1, 1))
    with pytest.raises(ValueError, match="read-only"):
        await (Source([wrap(array)]) | Fork(Map(scribble), Buffer(1))).run()
    assert array.flags.writeable


@pytest.mark.parametrize("sizes", [(3, 5), (1, 1000), (700, 2)])
@virtual
async def test_branches_may_batch_differently(sizes):
    pairs = await (Source(range(2000)) | Fork(*map(Batcher, sizes)) | Unbatch()).collect()
    assert pairs == [(n, n) for n in range(2000)]


@virtual
async def test_branches_too_far_apart_fail_and_are_named():
    fork = Fork(Batcher(10**6).configure(name="huge"), Map(same).configure(name="eager"))
    with pytest.raises(
        StallError, match=r"'Fork' cannot move: 40\d\d .* for 'eager', while .*'huge'"
    ):
        await (Source(range(10**7)) | fork).run()


@virtual
async def test_a_slow_branch_is_back_pressure_and_no_stall():
    async with (Source(range(10**7)) | Fork(delay(100), Map(same))).open() as run:
        assert await anext(run) == (0, 0)
    assert run.stats()["Source"].entered < 100


@virtual
async def test_a_frame_that_one_branch_leaves_out_is_filtered_from_all():
    async def rare(n):
        return n % 9000 == 1

    skipping = Map(fails_on(9001)).configure(on_error="skip")
    async with (Source(range(20000)) | Fork(Filter(rare), skipping)).open() as run:
        assert [pair async for pair in run] == [(1, 1), (18001, 18001)]
    assert run.stats()["Fork join"].filtered == 1 + 19997
    assert_balanced(run.stats(), "Source")


async def test_a_result_for_a_whole_batch_pairs_with_that_batch():
    pipeline = Source(range(5)) | Batcher(3) | Fork(Map(sum), Buffer(1))
    assert await pipeline.collect() == [(3, [0, 1, 2]), (7, [3, 4])]


async def test_reductions_in_branches_pair_up_for_each_source():
    fork = Fork(Reduce(max, 0), Filter(lambda n: n % 2) | Reduce(min, 99))
    results = await (Merge(Source(range(9)), Source(range(20, 70))) | fork).collect()
    assert {(a.source == b.source, a.value, b.value) for a, b in results} == {
        (True, 8, 1),
        (True, 69, 21),
    }


async def backwards(n):
    await anyio.sleep(9 - n)
    return n


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (FlatMap(lambda n: [n, n]), "'FlatMap': that branch changed the order, or gave several"),
        (Map(backwards, concurrency=4, ordered=False), r"'Map\(backwards\)': that branch changed"),
        (Batcher(4) | Map(sum), r"'Batcher \| Map\(sum\)' made from 4 frames .*\['Buffer'\]"),
    ],
)
@virtual
async def test_results_that_cannot_be_paired_are_an_error(branch, message):
    with pytest.raises(UsageError, match=message):
        await (Source(range(8)) | Fork(branch, Buffer(1))).run()


async def test_routing_by_key_with_a_default():
    route = Route(lambda n: n % 3, {0: Map(str), 1: negate}, default=Batcher(99))
    results = await (Source(range(1, 8)) | route).collect()
    by_kind = [[r for r in results if type(r) is kind] for kind in (str, int, list)]
    assert by_kind == [["3", "6"], [-1, -4, -7], [[2, 5]]]


async def test_an_unknown_key_follows_the_error_policy():
    seen = []
    route = Route(same, {1: CallbackSink(seen.append)})
    assert (await (Source([1, 2, 1]) | route.configure(on_error="skip")).run())["Route"].failed == 1
    assert seen == [1, 1]
    with pytest.raises(InputError, match=r"no branch has the key 2; there are \[1\]"):
        await (Source([2]) | route).run()


@virtual
async def test_a_sources_end_waits_for_its_items_in_every_branch():
    route = Route(lambda n: n % 2, {0: delay(5), 1: Map(same)})
    merged = Merge(Source([2, 1]), Source(ticking([1], 100)))
    async with (merged | route | Reduce(lambda a, b: a + b, 0)).open() as run:
        assert [(r.value, anyio.current_time()) async for r in run] == [(3, 5), (1, 100)]
