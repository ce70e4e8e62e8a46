"""The stage protocol, and stages made from functions."""

import asyncio
import contextvars
import functools
import itertools
import threading

import anyio
import anyio.to_thread
import pytest

from streamkit import (
    ArgumentError,
    Buffer,
    Device,
    Filter,
    FlatMap,
    Inlet,
    Map,
    Producer,
    Sink,
    Source,
    Stage,
    Take,
    Transform,
    UsageError,
)
from tests.support.clocks import settle, virtual
from tests.support.parts import Boom, fails_on, same, then_silent


class RunningSum(Stage[int, int]):
    async def work(self, context):
        total = 0
        async for item in context:
            total += item
            await context.emit(total)
        await context.emit(-1)


async def test_a_class_keeps_its_state_for_one_run():
    pipeline = Source([1, 2, 3]) | RunningSum()
    assert await pipeline.collect() == await pipeline.collect() == [1, 3, 6, -1]


@pytest.mark.parametrize("ending", ["end", "break", "error downstream", "error upstream"])
@virtual
async def test_a_generators_clean_up_can_await_however_the_run_ends(ending):
    log = []

    @Transform
    async def guarded(items):
        try:
            async for item in items:
                yield item
            log.append("good end")
        finally:
            await anyio.sleep(0.2)
            log.append("cleaned")

    before, after = (
        Map(fails_on(*[5] * (ending == f"error {w}"))) for w in ("upstream", "downstream")
    )
    try:
        async with (Source(range(500)) | before | guarded | after).open() as run:
            async for _ in run:
                if ending == "break":
                    break
    except Boom:
        log.append("raised")
    assert log == {"end": ["good end", "cleaned"], "break": ["cleaned"]}.get(
        ending, ["cleaned", "raised"]
    )


@virtual
async def test_a_stage_that_ignores_the_stop_is_cancelled_within_a_second():
    class Deaf(Stage):
        async def work(self, context):
            await anyio.sleep_forever()

    async with (Source([1]) | Deaf()).open():
        await anyio.sleep(5)
    assert 5 < anyio.current_time() < 6


async def test_a_stage_may_use_a_task_group():
    class Grouped(Stage):
        async def work(self, context):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(anyio.sleep_forever)
                await context.map(same)

    async with (Source(then_silent([1])) | Grouped()).open() as run:
        assert await anext(run) == 1


async def test_a_source_and_a_sink_of_ones_own_count_their_frames():
    class Sensor(Producer[int]):
        async def work(self, context):
            context.count("dropped", 2)
            await context.emit_from([1, 2, 3])

    class Odd(Sink[int]):
        async def work(self, context):
            async for item in context:
                if item % 2 == 0:
                    context.count("filtered")

    stats = await (Sensor() | Odd()).run()
    assert (stats["Sensor"].entered, stats["Sensor"].dropped, stats["Sensor"].emitted) == (5, 2, 3)
    assert (stats["Odd"].consumed, stats["Odd"].filtered, stats["Odd"].in_flight) == (2, 1, 0)


async def test_context_variables_reach_every_kind_of_stage():
    request = contextvars.ContextVar("request")
    request.set("r")

    def numbers():
        yield request.get()

    async def tag(item):
        return item + request.get()

    maps = Map(tag) | Map(tag, concurrency=2) | Map(lambda item: item + request.get())
    assert await (Source(numbers) | maps).collect() == ["rrrr"]


@pytest.mark.parametrize(("ordered", "expected"), [(True, [5, 1, 3, 1]), (False, [1, 1, 3, 5])])
@virtual
async def test_concurrent_async_calls_in_order_or_as_completed(ordered, expected):
    async def wait(seconds):
        await anyio.sleep(seconds)
        return seconds

    assert (
        await (Source([5, 1, 3, 1]) | Map(wait, concurrency=3, ordered=ordered)).collect()
        == expected
    )
    assert anyio.current_time() == 5


@virtual
async def test_concurrency_is_a_limit():
    running = []

    async def hold(item):
        running.append(item)
        await anyio.sleep_forever()

    async with (Source(range(100)) | Map(hold, concurrency=5)).open():
        await settle()
    assert sorted(running) == [0, 1, 2, 3, 4]


async def test_blocking_calls_overlap_whatever_the_budget():
    barrier = threading.Barrier(6)

    def meet(item):
        barrier.wait(30)
        return item

    pipeline = Source(range(60)) | Map(meet, concurrency=6)
    assert await pipeline.collect(Device(threads=1)) == list(range(60))


async def test_blocking_calls_as_completed():
    second_is_out = threading.Event()
    stage = Map(lambda n: n if n or second_is_out.wait(30) else None, concurrency=2, ordered=False)
    async with (Source([0, 1]) | stage).open() as run:
        assert await anext(run) == 1
        second_is_out.set()
        assert await anext(run) == 0


async def test_stages_on_a_shared_queue_never_overlap_and_leave_it_open():
    lock = threading.Lock()

    def alone(item):
        assert lock.acquire(blocking=False)
        threading.Event().wait(0.0002)
        lock.release()
        return item

    queue = Device().queue(kernels=False)
    stages = (Map(alone) | Map(alone) | Map(alone)).configure(queue=queue)
    assert await (Source(range(100)) | stages).collect() == list(range(100))
    assert not queue.closed
    with pytest.raises(ArgumentError, match="one call at a time"):
        await (Source([1]) | Map(alone, concurrency=2).configure(queue=queue)).run()


async def test_the_hosts_thread_pools_are_not_used(monkeypatch):
    monkeypatch.setattr(anyio.to_thread, "run_sync", None)
    monkeypatch.setattr(asyncio.BaseEventLoop, "run_in_executor", None)
    assert await (Source(iter([-1])) | Map(abs)).collect() == [1]


async def test_partials_and_callable_objects_may_be_async_but_a_lambda_cannot():
    class Twice:
        async def __call__(self, item):
            return 2 * item

    assert await (Source([1]) | Map(Twice()) | Map(functools.partial(same))).collect() == [2]
    for stage in (Map, Filter):
        with pytest.raises(UsageError, match="returned a coroutine"):
            await (Source([1]) | stage(lambda item: same(item))).run()


async def test_flat_map_takes_every_kind_of_function_and_reads_lazily():
    def generator(n):
        yield from range(n)

    async def async_generator(n):
        for item in range(n):
            yield item

    async def coroutine(n):
        return list(range(n))

    for fn in (range, generator, async_generator, coroutine):
        assert await (Source([2, 0, 3]) | FlatMap(fn)).collect() == [0, 1, 0, 1, 2]
    for fn in (range, generator, async_generator):
        assert await (Source([10**12]) | FlatMap(fn) | Take(3)).collect() == [0, 1, 2]


class InPairs(Stage):
    """Does up to two items in a call, and fails on a negative first one."""

    def __init__(self, pause=None):
        self.calls, self.pause = [], pause

    async def work(self, context):
        async def doubled(items):
            self.calls.append(items)
            await (anyio.lowlevel.checkpoint() if self.pause is None else self.pause.wait())
            if items[0] < 0:
                raise ValueError(items[0])
            return [2 * item for item in itertools.takewhile(lambda n: n >= 0, items[:2])]

        await context.map_waiting(doubled)


async def test_one_call_serves_the_items_that_wait():
    stage = InPairs()
    async with (Source([1, 2, 3, -4, 5]) | stage.configure(on_error="skip")).open() as run:
        assert [item async for item in run] == [2, 4, 6, 10]
    assert stage.calls == [[1, 2, 3, -4, 5], [3, -4, 5], [-4, 5], [5]]
    assert (run.stats()["InPairs"].consumed, run.stats()["InPairs"].failed) == (4, 1)


async def test_a_waiting_item_that_was_dropped_during_the_call_gives_no_result():
    stage = InPairs(pause := anyio.Event())
    async with (Inlet() | Buffer(2, overflow="drop_oldest") | stage).open() as run:
        for group in ([1, 2], [3, 4]):
            for item in group:
                await run.send(item)
            await anyio.wait_all_tasks_blocked()
        pause.set()
        await run.drain()
        assert ([item async for item in run], stage.calls[0]) == ([2, 6, 8], [1, 2])


async def test_a_stop_discards_the_items_that_a_call_was_shown():
    async with (Source([1, 2, 3]) | InPairs(anyio.Event())).open() as run:
        await anyio.wait_all_tasks_blocked()
    assert run.stats()["InPairs"].discarded == 3
