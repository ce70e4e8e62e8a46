import anyio
import numpy as np
import pytest

from stages import Format, Infer, Resize, Result, Synthetic
from streamkit import (
    ArgumentError,
    Batcher,
    Device,
    Filter,
    FlatMap,
    Fork,
    Inlet,
    JointError,
    Map,
    Merge,
    PerSource,
    Reduce,
    Route,
    Source,
    Take,
    UsageError,
    When,
)
from tests.flow.cameras import Diary, always, batched_model, camera, named
from tests.support.clocks import run_virtual, settle, virtual
from tests.support.parts import Boom, assert_balanced, delay, fails_on, same, then_silent


async def is_even(n):
    return n % 2 == 0


async def is_not_four(n):
    return n != 4


async def uneven_work(n):
    await anyio.sleep(n * 7 % 5)
    return n


async def by_thirds(n):
    return n % 3


def pairs(count, without=()):
    return [(n, None if n % 2 or n in without else n) for n in range(count)]


STAGES = {
    "plain": (lambda: Map(same), ()),
    "batches": (lambda: batched_model(4), ()),
    "filters": (lambda: Filter(is_not_four) | batched_model(3), (4,)),
    "filters its last": (lambda: batched_model(2) | Filter(lambda n: n != 8), (8,)),
    "skips": (lambda: Map(fails_on(2, 8)).configure(on_error="skip"), (2, 8)),
    "reorders": (lambda: Map(uneven_work, concurrency=4, ordered=False), ()),
    "ends early": (lambda: Take(2), (4, 6, 8)),
    "forks": (lambda: Fork(batched_model(3), Filter(is_not_four)) | Map(min), (4,)),
    "routes": (
        lambda: Route(by_thirds, {0: batched_model(4)}, default=Filter(is_not_four)),
        (4,),
    ),
    "has lanes": (lambda: PerSource(lambda name: Filter(is_not_four) | batched_model(3)), (4,)),
}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("max_held", [1, 64])
@pytest.mark.parametrize("kind", STAGES)
def test_every_item_comes_out_in_order_though_the_source_goes_silent(kind, max_held, backend):
    stage, without = STAGES[kind]

    async def main():
        pipeline = Source(then_silent(range(10))) | When(is_even, stage(), max_held=max_held)
        async with pipeline.open() as run:
            assert [await anext(run) for _ in range(10)] == pairs(10, without)
        assert_balanced(run.stats(), sources="Source")

    run_virtual(backend, main)


@virtual
async def test_still_frames_wait_for_a_part_filled_batch_only_until_the_timeout():
    async def moves(shot):
        return shot.source == "door" and shot.index == 3

    gate = When(moves, batched_model(4), timeout=0.1)
    async with (Merge(camera("door"), camera("yard")) | gate).open() as run:
        ages = []
        for _ in range(40):
            shot, _ = await anext(run)
            ages.append(anyio.current_time() - shot.taken)
    assert max(ages) == pytest.approx(0.1)


@virtual
async def test_an_item_that_the_stage_leaves_out_waits_for_no_timeout():
    async with (
        Source(then_silent([4])) | When(always, Filter(is_not_four), timeout=9)
    ).open() as run:
        with anyio.fail_after(1):
            assert await anext(run) == (4, None)


@virtual
async def test_a_batch_keeps_its_own_timeout():
    gate = When(always, batched_model(4, timeout=2))
    async with (Source(then_silent([1])) | gate).open() as run:
        start = anyio.current_time()
        assert await anext(run) == (1, 1)
        assert anyio.current_time() - start == pytest.approx(2)


@virtual
async def test_batches_stay_full_while_the_model_is_slow():
    sizes = []
    await (Source(range(200)) | When(is_even, batched_model(4, 1.0, sizes), max_held=16)).run()
    assert sizes == [4] * 25


@virtual
async def test_the_held_items_are_bounded_in_number_and_in_bytes():
    async def is_first(item):
        return item[0] == 0

    large = np.broadcast_to(np.uint8(0), 100_000_000)
    for payload, most in [(None, 20), (large, 3)]:
        items = [(n, payload) for n in range(100)]
        async with (Source(items) | When(is_first, delay(5000), max_held=20)).open() as run:
            await settle()
            assert run.stats()["When(is_first)"].consumed == most


@virtual
async def test_a_failure_arrives_as_itself_after_the_items_before_it():
    got = []
    with pytest.raises(Boom) as caught:  # noqa: PT012
        async with (Source(range(100)) | When(is_even, Map(fails_on(6)))).open() as run:
            async for pair in run:
                got.append(pair)
    assert got == pairs(6)
    assert caught.value.__notes__ == ["in stage 'Map(check_async)', on item 6 of 'Source'"]
    assert_balanced(run.stats(), sources="Source")


@virtual
async def test_the_error_policy_applies_to_the_test():
    gate = When(fails_on(1), Map(same)).configure(on_error="skip")
    assert await (Source(range(3)) | gate).collect() == [(0, None), (2, 2)]


@virtual
async def test_a_caller_gets_its_own_pair():
    async with (Inlet() | When(is_even, batched_model(4))).open() as run:
        assert [await run.call(n) for n in range(3)] == pairs(3)


@virtual
async def test_a_sources_end_follows_its_pairs():
    async def add(total, pair):
        return total + (pair[1] or 0)

    merge = Merge(named("a", [2, 3, 4]), named("b", then_silent([6])))
    async with (merge | When(is_even, batched_model(8)) | Reduce(add, 0)).open() as run:
        assert (await anext(run)).value == 6


@virtual
async def test_a_batch_is_one_item_and_gets_a_batch():
    gate = When(lambda batch: 0 in batch, Map(lambda batch: [-n for n in batch]))
    results = await (Source(range(4)) | Batcher(2) | gate).collect()
    assert results == [([0, 1], [0, -1]), ([2, 3], None)]


@pytest.mark.parametrize("profile", ["host", "mlu"])
@pytest.mark.anyio
async def test_each_frame_gets_its_own_row_of_a_models_batch(profile):
    sizes = []

    def model(array):
        sizes.append(len(array))
        return array.mean(axis=(1, 2, 3))

    detector = Resize(32, 32, batch_size=4) | Format() | Infer(model)
    gate = When(lambda frame: frame.info.index % 3 == 0, detector, timeout=60)
    results = await (Synthetic(64, 48, seconds=1) | gate).collect(Device(profile))
    assert [frame.info.index for frame, _ in results] == list(range(25))
    found = {frame.info.index: result for frame, result in results if result is not None}
    assert {type(result) for result in found.values()} == {Result}
    assert [result.info.index for result in found.values()] == [*found] == [*range(0, 25, 3)]
    assert sizes == [4, 4, 1]


@virtual
async def test_the_stage_cannot_change_the_item_that_is_kept():
    with pytest.raises(ValueError, match="read-only"):
        await (Source([np.zeros(2)]) | When(always, Map(lambda a: a.fill(1)))).run()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (FlatMap(lambda n: [n, n]), "'FlatMap' gave several results for one item"),
        (Batcher(2) | Map(sum), "gave one result for 2 items"),
        (Reduce(max, 0), "'Reduce' gave a result that is no item's"),
    ],
)
def test_results_that_cannot_be_paired_are_an_error(stage, message):
    with pytest.raises(UsageError, match=message):
        run_virtual("asyncio", (Source(range(4)) | When(always, stage)).run)


def test_bad_arguments():
    with pytest.raises(JointError, match=r"use Tee\(Filter"):
        When(always, Diary([]))
    with pytest.raises(JointError, match="wrap a function in Map"):
        When(always, same)
    with pytest.raises(ArgumentError, match="When: test must be callable"):
        When(True, Map(same))
    with pytest.raises(ArgumentError, match="When: max_held"):
        When(always, Map(same), max_held=0)
    with pytest.raises(ArgumentError, match="When: timeout"):
        When(always, Map(same), timeout=None)
    with pytest.raises(JointError, match="Infer takes TensorBatch"):
        Synthetic(8, 8, seconds=1) | When(always, Infer(same))
