import anyio
import numpy as np
import pytest

from stages import CallbackSink
from streamkit import Inlet, JointError, Map, Merge, PerSource, Source, Take, Tee, When
from tests.flow.cameras import Diary, always, batched_model, camera, named
from tests.support.clocks import run_virtual, settle, virtual
from tests.support.parts import Boom, assert_balanced, delay, fails_on, same, then_failing


class LastDiary(Diary):
    ends_last = True


class FailsToClose(Diary):
    async def work(self, context):
        await super().work(context)
        raise Boom("closing")


@virtual
async def test_both_sides_get_everything_though_the_sink_is_slow():
    lines = []
    results = await (Source(range(50)) | Tee(delay(1) | Diary(lines))).collect()
    assert results == list(range(50))
    assert lines == [*range(50), "Source ended", "closed"]


@virtual
async def test_a_slow_model_and_a_drain_cost_the_recording_nothing():
    lines = []
    pipeline = Merge(camera("door") | Tee(Diary(lines)) | Map(same), latest=True) | delay(1)
    async with pipeline.open() as run:
        await anyio.sleep(4.02)
        await run.drain()
    assert [shot.index for shot in lines[:-2]] == list(range(101))
    assert lines[-1] == "closed"
    assert run.stats()["Latest [door]"].dropped > 90


@virtual
async def test_the_sink_ends_well_when_the_later_stages_have_had_enough():
    lines = []
    stats = await (camera("door") | Tee(Diary(lines)) | Take(3)).run()
    assert [shot.index for shot in lines[:3]] == [0, 1, 2]
    assert lines[-1] == "closed"
    assert_balanced(stats, sources="Source")


@virtual
async def test_the_stream_goes_on_when_the_sink_has_had_enough():
    assert len(await (Source(range(50)) | Tee(Take(2) | Diary([]))).collect()) == 50


@virtual
async def test_a_failure_on_either_side_stops_the_source():
    async def fail(item):
        raise Boom

    lines = []
    for stage in (Tee(CallbackSink(fail)), Tee(Diary(lines)) | Map(fail)):
        with pytest.raises(Boom):
            await (camera("door") | stage).run()
    assert "closed" not in lines


@virtual
async def test_the_sink_gets_all_that_came_before_a_sources_failure():
    lines = []
    with pytest.raises(Boom):
        await (Source(then_failing(range(40))) | Tee(delay(1) | Diary(lines))).run()
    assert lines == list(range(40))


@virtual
async def test_a_failure_to_close_is_that_inputs_and_a_slow_close_holds_up_no_other():
    failures = []
    broken = named("a", [1]) | Tee(FailsToClose([], closing=5))
    merge = Merge(broken, camera("b", 1, 4), on_error=failures.append)
    start = anyio.current_time()
    async with merge.open() as run:
        times = [anyio.current_time() - start async for _ in run]
    assert times == pytest.approx([0, 0, 1, 2, 3])
    assert [(each.source, each.error.args) for each in failures] == [("a", ("closing",))]


@virtual
async def test_neither_side_can_change_the_others_item():
    def spoil(array):
        array.fill(1)

    for stage in (Tee(CallbackSink(spoil)), Tee(Diary([])) | Map(spoil)):
        with pytest.raises(ValueError, match="read-only"):
            await (Source([np.zeros(2)]) | stage).run()


@virtual
async def test_a_caller_does_not_wait_for_the_sink():
    stage = Tee(delay(100) | Diary([])) | Map(fails_on(1))
    async with (Inlet() | stage).open() as run:
        assert await run.call(0) == 0
        with pytest.raises(Boom):
            await run.call(1)


def detector():
    return When(always, batched_model(4, 1.0)) | PerSource(lambda name: delay(0.3))


LAYOUTS = {
    "alone": lambda door, tee: door | tee | detector(),
    "before a merge": lambda door, tee: Merge(door | tee | delay(0.1), camera("yard")) | detector(),
    "before the latest": lambda door, tee: (
        Merge(door | tee, camera("yard"), latest=True) | detector()
    ),
    "after a merge": lambda door, tee: Merge(door, camera("yard")) | tee | detector(),
    "in a lane": lambda door, tee: (
        Merge(door, camera("yard")) | PerSource(lambda name: tee) | detector()
    ),
}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sink_that_ends_last_outlasts_the_later_stages_and_the_apps_loop(layout, backend):
    lines = []

    async def main():
        pipeline = LAYOUTS[layout](camera("door", count=6), Tee(LastDiary(lines)))
        async with pipeline.open() as run:
            async for shot, _ in run:
                await anyio.sleep(0.5)
                lines.append((shot.source, shot.index))
                if "door ended" in lines:
                    break

    run_virtual(backend, main)
    assert lines.index(("door", 5)) < lines.index("door ended")


@virtual
async def test_a_drain_does_not_wait_long_for_an_app_that_has_left_its_loop():
    lines = []
    async with (camera("door") | Tee(LastDiary(lines))).open() as run:
        await anext(run)
        assert await run.drain(timeout=3)
    assert lines[-1] == "closed"


@virtual
async def test_sinks_that_end_last_are_retired_with_their_cameras():
    async with (Merge() | CallbackSink(same)).open() as run:
        for _ in range(40):
            await run.add_source(named("door", [1]) | Tee(LastDiary([])))
            await settle()
        assert [node.name for node in run._graph.nodes] == ["Merge", "CallbackSink"]


def test_only_a_sink_will_do():
    with pytest.raises(JointError, match=r"Tee: Map\(same\) does not end in a sink"):
        Tee(Map(same))
    with pytest.raises(JointError, match="only a stage"):
        Tee(print)
