"""Live sources, pairing by time, and inputs that take turns."""

import threading
from types import SimpleNamespace

import anyio
import pytest

from stages import CallbackSink
from streamkit import (
    ArgumentError,
    Batcher,
    Buffer,
    ClosedError,
    Fork,
    Inlet,
    InputError,
    Map,
    Merge,
    Producer,
    Reduce,
    Sink,
    Source,
    Stage,
    Take,
    Tee,
    UsageError,
    Zip,
)
from tests.support.clocks import settle, virtual
from tests.support.parts import (
    Boom,
    assert_balanced,
    same,
    then_failing,
    then_silent,
    ticking,
    until,
)


class Counter(Producer):
    """Counts as far as the test lets it, and never waits for the pipeline."""

    def __init__(self):
        self.steps = threading.Semaphore(0)
        self.made = 0

    def count_to_100(self, context):
        context.report("hello", "from a thread")
        while self.made < 100 and self.steps.acquire(timeout=30):
            yield self.made
            self.made += 1

    async def work(self, context):
        await context.emit_from(self.count_to_100(context), backlog=3)

    async def run_through(self):
        for n in range(1, 101):
            self.steps.release()
            await until(lambda n=n: self.made == n)
            if n < 12:  # while the links fill
                await anyio.wait_all_tasks_blocked()


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (Map(same), [0, 1, 97, 98, 99]),
        (Map(same) | Map(same), [0, 1, 2, 97, 98, 99]),
        (Batcher(2, timeout=9), [[0, 1], [2, 3], [97, 98], [99]]),
    ],
)
async def test_a_live_source_keeps_its_newest_items_and_each_link_one(stage, expected):
    counter = Counter()
    async with (counter | stage).open() as run:
        await counter.run_through()
        assert [item async for item in run] == expected
        events = [(event.kind, event.source, event.message) async for event in run.events()]
    assert events[1] == ("hello", "Counter", "from a thread")
    account = run.stats()["Counter"]
    assert (account.entered, account.dropped) == (100, 100 - account.emitted)
    assert_balanced(run.stats(), "Counter")


async def test_a_fork_after_a_live_source_still_pairs_its_branches():
    counter = Counter()
    async with (counter | Fork(Buffer(1), Map(same) | Map(same))).open() as run:
        await counter.run_through()
        pairs = [pair async for pair in run]
    assert pairs[-1] == (99, 99)
    assert all(a == b for a, b in pairs)


class AsyncCamera(Producer):
    def __init__(self, error=None):
        self.error, self.closed = error, False

    async def count_to_100(self):
        try:
            for n in range(100):
                await anyio.sleep(1)
                yield n
            if self.error:
                raise self.error
        finally:
            self.closed = True

    async def work(self, context):
        await context.emit_from(self.count_to_100(), backlog=3)


@virtual
async def test_an_async_iterable_can_be_live_and_its_error_follows_its_items():
    seen = []
    async with (AsyncCamera(Boom()) | Map(same)).open() as run:
        await settle()
        with pytest.raises(Boom):  # noqa: PT012
            async for item in run:
                seen.append(item)
    assert (seen, run.stats()["AsyncCamera"].dropped) == ([0, 1, 97, 98, 99], 95)


@pytest.mark.parametrize("drains", [False, True])
@virtual
async def test_a_live_async_iterable_is_closed_and_its_backlog_is_counted(drains):
    camera = AsyncCamera()
    async with camera.open() as run:
        await anyio.sleep(10.5)
        if drains:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(run.drain)
                await anyio.sleep(0.1)
                assert [item async for item in run] == [0, 7, 8, 9]
    account = run.stats()["AsyncCamera"]
    assert (account.dropped, account.discarded, camera.closed) == (6, 0 if drains else 3, True)


async def test_only_a_source_can_be_live():
    class Wrong(Stage):
        async def work(self, context):
            await context.emit_from([], backlog=1)

    with pytest.raises(UsageError, match="backlog is for"):
        await (Source([1]) | Wrong()).run()


class Timed:
    def __init__(self, times):
        self.infos = [SimpleNamespace(time=time, arrived=-time) for time in times]

    def __len__(self):
        return len(self.infos)

    def __getitem__(self, rows):
        return Timed([info.time for info in self.infos[rows]])


@pytest.mark.parametrize("sizes", [(1, 1), (3, 2), (9, 9)])
async def test_zip_pairs_by_time_and_counts_what_has_no_partner(sizes):
    times = [0, 0.1, 0.2, 0.3, 0.4, 0.9, 1.0], [0.21, 0.28, 0.35, 0.7, 0.88, 1.0]
    inputs = [
        Source([Timed(each[n : n + size]) for n in range(0, len(each), size)])
        for each, size in zip(times, sizes, strict=True)
    ]
    async with Zip(*inputs, by="time").open() as run:
        pairs = [
            (a.time, b.time)
            async for left, right in run
            for a, b in zip(left.infos, right.infos, strict=True)
        ]
    assert pairs == [(0.2, 0.21), (0.3, 0.28), (0.9, 0.88), (1.0, 1.0)]
    assert run.stats()["Zip"].dropped == 5
    assert_balanced(run.stats(), "Source")


async def test_zip_by_time_needs_times():
    with pytest.raises(InputError, match=r"by='arrived' needs frames .* input 0 gives int"):
        await Zip(Source([1]), Source([2]), by="arrived").run()
    for bad in ({"by": "index"}, {"tolerance": -1}):
        with pytest.raises(ArgumentError, match=f"Zip: {next(iter(bad))} must"):
            Zip(Source([1]), **bad)


@virtual
async def test_a_merge_runs_a_few_inputs_at_a_time():
    inputs = [Source(ticking([n] * 2)) for n in range(200)]
    inputs[1] = Source(then_failing([]))
    started = anyio.current_time()
    async with Merge(*inputs, concurrency=4, on_error="skip").open() as run:
        items = [item async for item in run]
    assert sorted(items) == sorted([0, *range(2, 200)] * 2)
    assert anyio.current_time() - started == 100
    assert_balanced(run.stats(), ("Source", "earlier"))


@virtual
async def test_inputs_that_wait_their_turn_do_not_start_after_a_drain_or_a_failure():
    async with Merge(
        *(Source(lambda: ticking("ab")) for _ in range(9)), concurrency=2
    ).open() as run:
        await anext(run)
        await run.drain()
    assert len(run.stats().stages) == 4
    with pytest.raises(Boom):
        await Merge(Source(then_failing([])), Source([1]), concurrency=1).run()
    with pytest.raises(ArgumentError, match="concurrency must be"):
        Merge(concurrency=0)


async def test_a_closed_run_still_answers():
    async with Merge(Inlet(), Source([1])).open() as run:
        assert await anext(run) == 1
    await run.drain()
    run.cancel()
    assert [item async for item in run] == []
    for use in (run.send, run.call):
        with pytest.raises(ClosedError):
            await use(2)
    with pytest.raises(ClosedError):
        await run.add_source(Source([3]))
    assert run.stats()["consumer"].consumed == 1


@virtual
async def test_a_merge_inside_a_merge_may_start_its_inputs_later():
    failures = []
    files = [Source([n]).configure(name=name) for n, name in enumerate("abc")]
    files.append(Source(then_failing([3])).configure(name="d"))
    pipeline = Merge(Merge(*files, concurrency=1), on_error=failures.append) | Reduce(max, 0)
    assert [(r.source, r.value, type(r.error)) for r in await pipeline.collect()] == [
        *((name, n, type(None)) for n, name in enumerate("abc")),
        ("d", 3, Boom),
    ]
    assert [(failure.source, type(failure.error)) for failure in failures] == [("d", Boom)]


@virtual
async def test_added_sources_take_the_lowest_free_name_and_their_rows_come_before_the_merge():
    async with (Merge() | Map(same)).open() as run:

        async def add(name=None):
            return await run.add_source(Source(then_silent([])).configure(name=name))

        names = [await add(), await add("Source#3"), await add(), await add(), await add()]
        assert names == ["Source", "Source#3", "Source#2", "Source#4", "Source#5"]
        rows = [stage.name for stage in run.stats().stages]
        assert [row.split("(")[0].split("#")[0] for row in rows] == [
            *["Source"] * 5,
            "Merge",
            "Map",
            "consumer",
        ]
        for name in ("Source#5", "Source#2"):
            await run.remove_source(name)
        assert [await add(), await add(), await add()] == ["Source#2", "Source#5", "Source#6"]


@virtual
async def test_a_stage_knows_the_sources_whose_every_item_it_gets():
    class Asking(Sink):
        async def work(self, context):
            contexts.append(context)
            await context.map(same)

    def camera(name):
        return Source(then_silent([])).configure(name=name)

    contexts = []
    inputs = camera("a") | Tee(Asking()), camera("b") | Buffer(1), camera("c") | Map(same)
    async with (Merge(*inputs) | Asking()).open() as run:
        await run.add_source(camera("d"))
        await anyio.sleep(1)
        assert sorted(sorted(context.sources) for context in contexts) == [["a"], ["a", "b", "d"]]


@virtual
@pytest.mark.parametrize("latest", [False, True])
async def test_an_input_that_ends_in_a_sink_gives_nothing_and_is_waited_for(latest):
    async def store(item):
        await anyio.sleep(1)
        stored.append(item)

    stored = []
    merge = Merge(Source("abc") | CallbackSink(store), Source([1]), latest=latest)
    assert (await merge.collect(), stored) == ([1], [*"abc"])


async def test_an_input_that_ends_in_a_sink_fails_and_stops_with_the_merge():
    def fail(_):
        raise Boom

    with pytest.raises(Boom):
        await Merge(Source("a") | CallbackSink(fail), Source(then_silent([]))).collect()
    endless = Source(lambda: then_silent("a")) | CallbackSink(same)
    with pytest.raises(Boom):
        await (Merge(endless, Source([1])) | Map(fail)).collect()
    assert await (Merge(endless, Source([1, 2])) | Take(1)).collect() == [1]
