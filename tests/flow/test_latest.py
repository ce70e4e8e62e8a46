import random
from collections import Counter

import anyio
import numpy as np
import pytest

from streamkit import (
    Batcher,
    Buffer,
    Filter,
    ForEach,
    Fork,
    Map,
    Merge,
    PerSource,
    Route,
    Tee,
    When,
)
from tests.flow.cameras import Diary, Shot, always, batched_model, camera, named
from tests.support.clocks import run_virtual, virtual, virtual_device
from tests.support.parts import assert_balanced, delay, same

MODEL, PERIOD = 0.21, 0.04
FRESH = 4 * MODEL + 2 * PERIOD


async def first(pair):
    return pair[0]


async def is_door(shot):
    return shot.source == "cam0"


def gated(test, model):
    tracker = PerSource(lambda name: delay(0.002))
    return delay(0.001) | When(test, delay(0.003) | delay(0.001) | model) | tracker | Map(first)


CHAINS = {
    "model": lambda: delay(MODEL),
    "long": lambda: Map(same) | Map(same) | Map(same) | Map(same) | Map(same) | delay(MODEL),
    "blocking filter": lambda: Filter(bool) | Filter(bool) | delay(MODEL),
    "all moving": lambda: gated(always, delay(MODEL)),
    "one moving": lambda: gated(is_door, delay(MODEL)),
    "all moving, in batches": lambda: gated(always, batched_model(4, MODEL)),
    "one moving, in batches": lambda: gated(is_door, batched_model(4, MODEL)),
    "batches of two": lambda: batched_model(2, MODEL),
    "fork": lambda: Fork(delay(MODEL), Map(same)) | Map(first),
    "tee": lambda: Tee(Diary([])) | delay(MODEL),
}


async def watch(pipeline, seconds, pause=0.0, skip=0):
    """Return each camera's number of results, the greatest age of one, and the statistics."""
    shares, oldest = Counter(), 0.0
    async with pipeline.open(virtual_device()) as run:
        with anyio.move_on_after(seconds):
            async for shot in run:
                await anyio.sleep(pause)
                shares[shot.source] += 1
                if shares.total() > skip:
                    oldest = max(oldest, anyio.current_time() - shot.taken)
    return shares, oldest, run.stats()


def cameras(count, **options):
    return Merge(*(camera(f"cam{n}", PERIOD) for n in range(count)), **options)


def assert_fair(shares, count):
    assert len(shares) == count
    assert min(shares.values()) >= 0.75 * max(shares.values())


@pytest.mark.parametrize(("backend", "count"), [("asyncio", 3), ("trio", 5)])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_slow_model_gets_fresh_frames_in_equal_shares_and_is_kept_busy(chain, backend, count):
    pipeline = cameras(count, latest=True) | CHAINS[chain]()
    shares, oldest, stats = run_virtual(backend, lambda: watch(pipeline, 6))
    assert_fair(shares, count)
    assert oldest <= FRESH
    assert stats[stats.bottleneck].inputs
    assert stats[stats.bottleneck].busy > 0.9 * stats.elapsed
    assert_balanced(stats, sources="Source")


@virtual
async def test_held_frames_do_not_pile_up_once_a_later_stage_is_the_slow_one():
    chain = When(is_door, delay(0.05)) | delay(MODEL) | Map(first)
    shares, oldest, _ = await watch(cameras(5, latest=True) | chain, 8, skip=8)
    assert_fair(shares, 5)
    assert oldest <= FRESH


@virtual
async def test_the_spare_place_in_a_batch_does_not_always_go_to_the_camera_that_ticks_first():
    merge = Merge(*(camera(f"cam{n}", phase=0.006 * n) for n in range(3)), latest=True)
    shares, oldest, stats = await watch(merge | gated(always, batched_model(4, 5 * PERIOD)), 6)
    assert_fair(shares, 3)
    assert oldest <= FRESH
    assert stats[stats.bottleneck].busy > 0.93 * stats.elapsed


@virtual
async def test_a_camera_that_goes_silent_or_is_slow_does_not_hold_the_others_to_its_pace():
    async def stalls():
        for index in range(30):
            await anyio.sleep(PERIOD)
            yield Shot("stalls", index, anyio.current_time())
        await anyio.sleep_forever()

    merge = Merge(camera("door"), camera("slow", 1.0), named("stalls", stalls), latest=True)
    shares, _, _ = await watch(merge | delay(0.01) | delay(MODEL), 6)
    assert shares.total() >= 6 / MODEL - 2


@virtual
async def test_without_latest_the_same_chain_is_stale():
    _, oldest, _ = await watch(cameras(3) | CHAINS["all moving"](), 3)
    assert oldest > 2 * FRESH


@virtual
async def test_the_apps_own_loop_may_be_the_slow_model():
    shares, oldest, stats = await watch(cameras(3, latest=True) | Map(same) | Map(same), 4, MODEL)
    assert_fair(shares, 3)
    assert oldest <= FRESH
    assert stats.bottleneck == "consumer"


@virtual
async def test_a_fast_camera_gets_no_more_turns_and_each_replaced_frame_is_counted():
    merge = Merge(camera("fast", 0.01, 400), camera("slow", 0.2, 20), latest=True)
    shares, _, stats = await watch(merge | delay(MODEL), 100)
    assert_fair(shares, 2)
    assert stats["Latest [fast]"].dropped == 400 - shares["fast"]
    assert stats["Latest [slow]"].dropped == 20 - shares["slow"]
    assert stats["Source(fast)"].blocked == 0


@virtual
async def test_nothing_is_dropped_while_the_model_keeps_up():
    merge = Merge(*(camera(name, count=20) for name in "abcdef"), latest=True)
    shares, _, stats = await watch(merge | gated(always, delay(0.003)), 100)
    assert set(shares.values()) == {20}
    assert stats.bottleneck.startswith("Source")


@virtual
async def test_concurrent_calls_and_lanes_are_all_used():
    async def model(shot):
        await anyio.sleep(MODEL)
        return shot

    for stage in (Map(model, concurrency=6), PerSource(lambda name: Map(model))):
        shares, oldest, _ = await watch(cameras(6, latest=True) | stage, 3)
        assert shares.total() > 0.85 * 6 * 3 / MODEL
        assert oldest <= FRESH


@virtual
async def test_a_batch_that_never_waits_still_takes_every_camera():
    sizes = []
    await watch(cameras(4, latest=True) | batched_model(4, MODEL, sizes, timeout=0), 2)
    assert set(sizes[3:]) == {4}


@virtual
async def test_a_fork_whose_branch_needs_more_frames_gets_them():
    fork = Fork(batched_model(12), Map(same) | Map(same) | Map(same)) | Map(first)
    shares, _, _ = await watch(cameras(2, latest=True) | fork, 2)
    assert shares.total() >= 84


@virtual
async def test_a_camera_that_is_added_takes_turns_and_its_last_frame_is_kept():
    async with (Merge(camera("old"), latest=True) | delay(MODEL)).open() as run:
        await anyio.sleep(1)
        await run.add_source(camera("new", count=50))
        shots = [await anext(run) for _ in range(20)]
    assert [shot.source for shot in shots[6:12]].count("new") == 3
    assert [shot.index for shot in shots if shot.source == "new"][-1] == 49


@virtual
async def test_a_blocking_stage_after_a_live_source_holds_no_frame_while_it_waits():
    async with (cameras(1, latest=True) | Filter(bool) | Filter(bool)).open() as run:
        for _ in range(30):
            await anext(run)
        await anyio.sleep(2)
        rows = [run.stats()[name] for name in ("Filter(bool)", "Filter(bool)#2")]
    assert [row.in_flight - row.queue_depth for row in rows] == [0, 0]


@pytest.mark.parametrize("overflow", ["drop_oldest", "drop_newest"])
@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_a_shared_dropping_buffer_is_fair_and_keeps_the_order(size, overflow):
    async def main():
        pipeline = cameras(3) | Buffer(size, overflow=overflow) | delay(MODEL)
        async with pipeline.open(virtual_device()) as run:
            return [await anext(run) for _ in range(36)], run.stats()

    shots, stats = run_virtual("asyncio", main)
    assert_fair(Counter(shot.source for shot in shots), 3)
    assert [shot.index for shot in shots] == sorted(shot.index for shot in shots)
    assert stats.bottleneck == "Map(slow)"


@virtual
async def test_a_camera_that_joins_a_dropping_buffer_late_does_not_shut_the_others_out():
    pipeline = cameras(1) | Buffer(2, overflow="drop_oldest")
    async with pipeline.open() as run:
        for _ in range(40):
            await anext(run)
        await run.add_source(camera("late"))
        sources = []
        for _ in range(16):
            await anyio.sleep(MODEL)
            sources.append((await anext(run)).source)
    assert 6 <= sources.count("late") <= 10


@virtual
async def test_a_silent_camera_is_not_the_bottleneck_of_a_merge_that_waits_for_the_model():
    async def silent():
        await anyio.sleep_forever()
        yield

    pipeline = Merge(named("dead", silent), camera("busy")) | Batcher(1) | delay(MODEL)
    async with pipeline.open(virtual_device()) as run:
        for _ in range(60):
            await anext(run)
    assert run.stats().bottleneck == "Map(slow)"


@pytest.mark.parametrize("lead", [0, 0.005, 0.06, 0.15])
@pytest.mark.parametrize("around", ["nothing", "When", "ForEach", "batches", "the app"])
def test_a_slow_model_starts_on_a_fresh_frame_and_is_kept_busy(lead, around):
    """Its time varies by a tenth, and `lead` is that of the stages before it."""
    ages, chance = [], random.Random(0)

    async def model(item):
        ages.append(anyio.current_time() - np.min([each.taken for each in np.ravel([item])]))
        await anyio.sleep(chance.uniform(0.45, 0.55))
        return item

    async def itself(shot):
        return [shot]

    chain = delay(lead / 2) | delay(lead / 2)
    if around == "batches":
        chain |= Batcher(4, timeout=0.03)
    chain = chain if around == "the app" else chain | Map(model)
    chain = {"When": When(always, chain), "ForEach": ForEach(itself, chain)}.get(around, chain)

    async def main():
        async with (cameras(3, latest=True) | chain).open(virtual_device()) as run:
            with anyio.move_on_after(20):
                async for item in run:
                    if around == "the app":
                        await model(item)

    run_virtual("asyncio", main)
    assert len(ages) >= 0.9 * 20 / 0.5
    assert np.percentile(ages, 90) < max(0.25, lead + 0.13)


@virtual
async def test_the_branches_of_a_route_still_work_side_by_side():
    async def by_camera(shot):
        return shot.source

    route = Route(by_camera, {"cam0": delay(MODEL), "cam1": delay(MODEL)})
    shares, _, _ = await watch(cameras(2, latest=True) | route, 6)
    assert shares.total() > 0.85 * 2 * 6 / MODEL
