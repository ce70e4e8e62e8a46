import gc
import weakref

import anyio
import pytest

from streamkit import (
    Batcher,
    Fork,
    InputError,
    JointError,
    Map,
    Merge,
    PerSource,
    Reduce,
    Take,
    Tee,
    Transform,
    Unbatch,
)
from tests.flow.cameras import Diary, camera, named
from tests.support.clocks import run_virtual, settle, virtual
from tests.support.parts import Boom, assert_balanced, fails_on, same, then_failing, then_silent


async def add(total, item):
    return total + item


def counting(name):
    @Transform
    async def count(items):
        seen = 0
        async for _ in items:
            seen += 1
        yield name, seen

    return count


@virtual
async def test_a_stage_lasts_from_its_sources_first_item_to_its_end():
    made = []

    async def make(name):
        made.append((name, round(anyio.current_time() - start)))
        return counting(name)

    async def late():
        await anyio.sleep(7)
        yield 0
        await anyio.sleep_forever()

    start = anyio.current_time()
    merge = Merge(camera("door", 1, 3), named("late", late), named("empty", []))
    async with (merge | PerSource(make)).open() as run:
        assert await anext(run) == ("door", 3)
        assert anyio.current_time() - start == pytest.approx(2)
        await settle()
        await run.drain()
        assert [item async for item in run] == [("late", 1)]
    assert made == [("door", 0), ("late", 7)]
    stats = run.stats()
    assert [stats[f"Transform(count) [{name}]"].consumed for name in ("door", "late")] == [3, 1]
    assert_balanced(stats, sources="Source")


@virtual
async def test_a_batch_that_mixes_sources_is_cut_and_a_sources_end_follows_its_results():
    merge = Merge(named("a", [1, 2, 3]), named("b", then_silent([10, 20, 30])))
    pipeline = merge | Batcher(6) | PerSource(lambda name: Unbatch()) | Reduce(add, 0)
    async with pipeline.open() as run:
        total = await anext(run)
    assert (total.source, total.value) == ("a", 6)


@virtual
async def test_one_result_of_several_sources_is_an_error():
    merge = Merge(named("a", [1, 2]), named("b", [3, 4]))
    with pytest.raises(InputError, match="several sources"):
        await (merge | Batcher(2) | Map(sum) | PerSource(counting)).run()


@virtual
async def test_a_failed_sources_stage_is_finished_and_told_why():
    merge = Merge(named("a", then_failing([1, 2])), on_error="skip")
    (total,) = await (merge | PerSource(lambda name: Reduce(add, 0))).collect()
    assert (total.value, type(total.error)) == (3, Boom)


@pytest.mark.parametrize(
    "place",
    [lambda sinks: sinks, Tee, lambda sinks: Fork(Map(same) | sinks, Diary([]))],
    ids=["last", "tee", "fork"],
)
def test_each_source_gets_its_own_sink(place):
    diaries = {}
    sinks = PerSource(lambda name: Diary(diaries.setdefault(name, [])))
    merge = Merge(*(named(f"cam{n}", [n, -n]) for n in range(20)))
    run_virtual("trio", (merge | place(sinks)).run)
    assert diaries == {f"cam{n}": [n, -n, f"cam{n} ended", "closed"] for n in range(20)}


@virtual
async def test_sinks_need_no_iteration():
    merge = Merge(*(named("cam", [n]) for n in range(40)), concurrency=2)
    async with (merge | PerSource(lambda name: Diary([]))).open() as run:
        await run.wait()
    assert run.stats()["PerSource"].consumed == 40


@virtual
async def test_a_camera_that_comes_back_waits_for_its_old_sink_to_close():
    lines = []
    pipeline = Merge(keep_open=True) | PerSource(lambda name: Diary(lines, closing=5))
    async with pipeline.open() as run:
        for n in range(2):
            await run.add_source(named("door", then_silent([n])))
            await anyio.sleep(1)
            await run.remove_source("door")
        await run.drain()
    assert lines == [0, "door ended", "closed", 1, "door ended", "closed"]


@virtual
async def test_sources_may_come_and_go_for_ever_though_their_sinks_close_slowly():
    alive, most = weakref.WeakSet(), 0

    async def make(name):
        nonlocal most
        alive.add(sink := Diary([], closing=50))
        most = max(most, len(alive))
        return sink

    merge = Merge(*(named(f"cam{n}", [n]) for n in range(150)), concurrency=1)
    gc.disable()
    try:
        stats = await (merge | PerSource(make)).run()
    finally:
        gc.enable()
    assert most <= 18
    assert len(stats.stages) < 75
    assert stats["PerSource(make)"].consumed == 150


@virtual
async def test_a_stage_that_has_had_enough_is_not_made_again():
    pipeline = Merge(camera("a", 1, 5), camera("b", 1, 5)) | PerSource(lambda name: Take(2))
    stats = await pipeline.run()
    assert (stats["consumer"].consumed, stats["PerSource"].filtered) == (4, 6)


@virtual
async def test_a_failure_in_one_lane_ends_the_run_and_names_the_camera():
    merge = Merge(named("a", then_silent([1])), named("b", then_silent([2])))
    with pytest.raises(Boom) as caught:
        await (merge | PerSource(lambda name: Map(fails_on(2)))).run()
    assert caught.value.__notes__ == ["in stage 'Map(check_async) [b]', on item 0 of 'b'"]


@virtual
async def test_a_failure_in_a_lane_is_contained_by_a_merge_around_it():
    failures = []
    broken = named("a", [1]) | PerSource(lambda name: Map(fails_on(1)))
    assert await Merge(broken, named("b", [2]), on_error=failures.append).collect() == [2]
    assert [failure.stage for failure in failures] == ["Map(check_async) [a]"]


@virtual
async def test_the_error_policy_applies_to_make():
    def make(name):
        return {"a": Map(same)}[name]

    pipeline = Merge(named("a", [1]), named("b", [2, 3])) | PerSource(make).configure(
        on_error="skip"
    )
    stats = await pipeline.run()
    assert (stats["consumer"].consumed, stats["PerSource(make)"].failed) == (1, 2)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (PerSource(lambda name: same), "must return a stage, .* wrap a function in Map"),
        (Tee(PerSource(lambda name: Map(same))), "must return a sink here"),
        (PerSource(lambda name: Diary([])) | Map(same), r"nothing would reach Map\(same\)"),
    ],
)
def test_make_must_return_what_fits(stage, message):
    with pytest.raises(JointError, match=message):
        run_virtual("asyncio", (named("a", [1]) | stage).run)


def test_a_stage_in_place_of_the_function_is_refused():
    with pytest.raises(JointError, match="lambda name"):
        PerSource(Map(same))
