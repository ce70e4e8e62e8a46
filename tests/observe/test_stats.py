import anyio
import pytest

from streamkit import Batcher, Filter, Inlet, Map, Merge, Source
from tests.support.clocks import settle, virtual, virtual_device
from tests.support.parts import delay, fails_on, ticking


@pytest.mark.parametrize("slow", ["Source", "a", "b", "c", "consumer"])
@virtual
async def test_the_slow_stage_is_named_wherever_it_is(slow):
    def cost(name):
        return 1.0 if name == slow else 0.5

    pipeline = Source(ticking(range(100), cost("Source")))
    for name in "abc":
        pipeline |= delay(cost(name)).configure(name=name)
    async with pipeline.open(virtual_device()) as run:
        async for _ in run:
            await anyio.sleep(cost("consumer"))
    stats = run.stats()
    assert stats.bottleneck == slow
    assert stats[slow].busy == pytest.approx(100, abs=1)
    assert str(stats).endswith(f"bottleneck: {slow}")


@virtual
async def test_waits_say_which_side_is_slow():
    stats = await (Source(range(100)) | delay(1) | delay(0).configure(name="after")).run(
        virtual_device()
    )
    assert (stats["Source"].starved, stats["after"].blocked) == (0, 0)
    assert stats["Source"].blocked > 80
    assert (stats["after"].starved, stats["after"].rate, stats.elapsed) == (100, 1, 100)


@virtual
async def test_a_concurrent_stage_with_calls_to_spare_is_not_the_bottleneck():
    async def slow(item):
        await anyio.sleep(4)

    stats = await (Source(ticking(range(100))) | Map(slow, concurrency=8)).run(virtual_device())
    assert stats.bottleneck == "Source"
    assert stats["Map(slow)"].busy == pytest.approx(50, abs=2)


@virtual
async def test_a_snapshot_shows_what_is_in_flight():
    async with (Inlet() | Batcher(10)).open() as run:
        for n in range(3):
            await run.send(n)
        await settle()
        assert run.stats()["Batcher"].in_flight == 3
    assert (run.stats()["Batcher"].in_flight, run.stats()["Batcher"].discarded) == (0, 3)


async def test_the_table_shows_losses_and_keeps_names_as_text():
    source = Source(range(10)).configure(name="a\x1b[2J\nb")
    stats = await (source | Filter(lambda n: n < 4)).run()
    lines = str(stats).splitlines()
    assert lines[0].split()[:4] == ["stage", "in", "out", "filtered"]
    assert lines[1].startswith(r"Source(a\x1b[2J\nb) ")
    assert lines[2].split()[:4] == ["Filter", "10", "4", "6"]
    with pytest.raises(KeyError, match="no stage is named 'x'"):
        stats["x"]


@virtual
async def test_events_tell_the_story_to_each_watcher():
    skipping = Map(fails_on(1)).configure(name="check", on_error="skip")
    async with (Source(ticking(range(3))) | skipping).open(virtual_device()) as run:
        story = [(e.kind, e.stage, e.source, e.time) async for e in run.events()]
        assert len([event async for event in run.events()]) == 3
    assert story == [
        ("source_started", "Source", "Source", 0),
        ("failed", "check", "Source", 2),
        ("source_ended", "Source", "Source", 3),
    ]


@virtual
async def test_events_and_rows_stay_bounded_while_the_totals_hold():
    async with Merge().open() as run:
        for n in range(300):
            await run.add_source(Source([n]))
            assert await anext(run) == n
        await run.drain()
        events = [event async for event in run.events()]
    assert (len(events), events[0].kind, events[0].message) == (257, "missed", "344 events")
    assert len(run.stats().stages) < 70
    assert sum(stage.emitted for stage in run.stats().stages) == 600
