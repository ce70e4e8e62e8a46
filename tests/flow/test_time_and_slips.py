import time

import anyio
import pytest

from streamkit import ArgumentError, Merge, Sink, Source, Stage, Take, Tee, UsageError
from tests.flow.cameras import Diary, camera, named
from tests.support.clocks import settle, virtual
from tests.support.parts import assert_balanced, delay, then_silent


@virtual
async def test_a_drain_that_runs_out_of_time_stops_the_stages_and_keeps_the_results(caplog):
    async with (Source(then_silent(range(10))) | delay(1)).open() as run:
        await anyio.sleep(0.5)
        start = anyio.current_time()
        assert await run.drain(timeout=2) is False
        assert anyio.current_time() - start == pytest.approx(2)
        assert [item async for item in run] == [0, 1]
        events = [(event.kind, event.stage) async for event in run.events()]
    assert ("drain_timed_out", "Map(slow)") in events
    assert "the drain ran out of its 2 s" in caplog.text
    assert run.stats()["Map(slow)"].discarded == 8
    assert_balanced(run.stats(), sources="Source")


@virtual
async def test_a_drain_that_ends_in_time_is_an_ordinary_one():
    lines = []
    async with (camera("door") | delay(0.1) | Diary(lines)).open() as run:
        await anyio.sleep(0.1)
        with pytest.raises(ArgumentError, match="drain: timeout"):
            await run.drain(-1)
        assert await run.drain(timeout=2) is True
    assert lines[3:] == ["door ended", "closed"]


@virtual
async def test_a_sink_can_tell_a_drain_or_a_removal_from_an_empty_input():
    seen = {}

    class Asks(Sink):
        async def work(self, context):
            async for _ in context:
                pass
            seen[context.name] = context.draining

    inputs = {"empty": [], "removed": then_silent([]), "drained": then_silent([])}
    tees = (named(name, items) | Tee(Asks().configure(name=name)) for name, items in inputs.items())
    async with Merge(*tees).open() as run:
        await settle()
        await run.remove_source("removed")
        await settle()
        await run.drain()
    assert seen == {"empty": False, "removed": True, "drained": True}


@virtual
async def test_events_have_a_wall_time():
    before = time.time()
    async with Source([]).open() as run:
        times = [event.wall_time async for event in run.events()]
    assert before <= times[0] <= times[1] <= time.time()


class Returns(Stage):
    def __init__(self, from_item, from_end):
        self.values = from_item, from_end

    async def work(self, context):
        async def item(_):
            return self.values[0]

        async def end(source, error):
            return self.values[1]

        await context.each(item, source_ended=end)


class Deaf(Stage):
    async def work(self, context):
        await context.emit("hello")


@virtual
async def test_a_value_returned_under_each_is_an_error():
    for stage in (Returns(0, None), Returns(None, 0)):
        with pytest.raises(UsageError, match=r"'Returns' gave to `context\.each`"):
            await (Source(range(5)) | stage).collect()


@virtual
async def test_a_work_that_never_reads_is_an_error():
    with pytest.raises(UsageError, match="'Deaf' returned without reading its input"):
        await (Source(range(5)) | Deaf()).collect()
    assert await (Source(range(5)) | Take(0)).collect() == []
