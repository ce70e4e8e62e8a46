import asyncio
import collections

import anyio
import pytest

from stages import CallbackSink
from streamkit import (
    ArgumentError,
    Batcher,
    ClosedError,
    FlatMap,
    Map,
    Merge,
    Reduce,
    Source,
    Stage,
    StageTimeoutError,
    Transform,
    Zip,
)
from tests.support.clocks import settle, virtual, virtual_device
from tests.support.parts import (
    Boom,
    Gate,
    assert_balanced,
    delay,
    fails_on,
    then_failing,
    then_silent,
    ticking,
)


def each_kind_of(fn):
    """The same plain function, run in every way that a stage can run one."""

    async def awaited(item):
        return fn(item)

    async def generator(items):
        async for item in items:
            yield fn(item)

    return {
        "async": Map(awaited),
        "async concurrent": Map(awaited, concurrency=3),
        "blocking": Map(fn),
        "blocking concurrent": Map(fn, concurrency=3),
        "flat": FlatMap(lambda item: [fn(item)]),
        "generator": Transform(generator),
    }


every_kind = pytest.mark.parametrize("kind", each_kind_of(abs))


@every_kind
async def test_an_error_arrives_once_as_itself_after_the_results_before_it(kind):
    stage = each_kind_of(fails_on(40, blocking=True))[kind].configure(name="check")
    seen = []
    async with (Source(range(999)) | stage | Batcher(7)).open() as run:
        with pytest.raises(Boom) as caught:  # noqa: PT012
            async for batch in run:
                seen += batch
        assert [item async for item in run] == []
        await run.wait()
    assert seen == list(range(40))
    assert caught.value.__notes__ == ["in stage 'check', on item 40 of 'Source'"]
    assert run.stats()["check"].failed == 1
    assert_balanced(run.stats(), "Source")


@every_kind
async def test_skip_counts_and_a_handler_is_told(kind):
    stage, failures = each_kind_of(fails_on(3, 50, blocking=True))[kind].configure(name="s"), []

    async def handler(failure):
        failures.append(failure)

    for policy in ("skip", failures.append, handler):
        async with (Source(range(99)) | stage.configure(on_error=policy)).open() as run:
            assert [n async for n in run] == [n for n in range(99) if n not in (3, 50)]
        assert (run.stats()["s"].failed, run.stats()["s"].consumed) == (2, 97)
    assert [(f.stage, f.source, f.item, f.error.args) for f in failures] == [
        ("s", "Source", n, (n,)) for n in (3, 50)
    ] * 2


@every_kind
async def test_retries(kind):
    calls = []

    def flaky(item):
        calls.append(item)
        if calls.count(item) <= {20: 2, 60: 3}.get(item, 0):
            raise Boom
        return item

    stage = each_kind_of(flaky)[kind].configure(retries=2, on_error="skip")
    assert await (Source(range(99)) | stage).collect() == [n for n in range(99) if n != 60]
    assert collections.Counter(calls) == dict.fromkeys(range(99), 1) | {20: 3, 60: 3}
    assert "concurrent" in kind or calls == sorted(calls)


@every_kind
@virtual
async def test_each_retry_waits_twice_as_long_up_to_the_longest(kind):
    tries = []

    def flaky(item):
        tries.append(clock())
        if len(tries) < 5:
            raise Boom
        return item

    clock = virtual_device().now
    stage = each_kind_of(flaky)[kind].configure(retries=4, backoff=(1, 5), timeout=0.5)
    assert await (Source(["a"]) | stage).collect() == ["a"]
    assert [moment - tries[0] for moment in tries] == pytest.approx([0, 1, 3, 7, 12])


@every_kind
@virtual
async def test_leaving_cuts_a_back_off_short_and_counts_its_item(kind):
    stage = each_kind_of(fails_on(0, blocking=True))[kind]
    async with (Source([0]) | stage.configure(name="s", retries=1, backoff=(60, 60))).open() as run:
        await anyio.sleep(1)
    assert anyio.current_time() < 2
    assert (run.stats()["s"].discarded, run.stats()["s"].in_flight) == (1, 0)


@pytest.mark.parametrize("backoff", [1, (2, 1), (0, 1), (1, 2, 3), ("a", "b")])
def test_a_wrong_back_off_is_refused(backoff):
    with pytest.raises(ArgumentError, match="backoff must be"):
        Map(abs).configure(backoff=backoff)


async def test_an_item_that_has_emitted_is_not_tried_again():
    stage = FlatMap(lambda n: then_failing([n])).configure(retries=5, on_error="skip")
    assert await (Source([1, 2]) | stage).collect() == [1, 2]


async def test_a_failing_handler_ends_the_run():
    stage = Map(fails_on(1)).configure(on_error=lambda failure: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await (Source([1]) | stage).run()


async def sleep_for(seconds):
    await anyio.sleep(seconds)
    return seconds


async def sleep_for_each(items):
    async for seconds in items:
        yield await sleep_for(seconds)


@pytest.mark.parametrize(
    "stage", [Map(sleep_for), Map(sleep_for, concurrency=2), Transform(sleep_for_each)]
)
@virtual
async def test_a_timeout_counts_the_work_on_one_item_and_no_waiting(stage):
    source = Source(ticking([1, 9, *[1] * 40], 3))
    pipeline = source | stage.configure(timeout=2, on_error="skip") | delay(50)
    assert await pipeline.collect() == [1] * 41
    with pytest.raises(StageTimeoutError, match="took more than 2 s"):
        await (Source([9]) | stage.configure(timeout=2)).run()


@pytest.mark.parametrize("kind", ["blocking", "blocking concurrent", "flat"])
async def test_a_stuck_blocking_call_is_abandoned_and_later_items_pass_it(kind, caplog):
    gate = Gate()
    stage = each_kind_of(lambda n: gate(n) if n == 5 else n)[kind]
    async with (
        Source(range(30)) | stage.configure(name="s", timeout=0.5, on_error="skip")
    ).open() as run:
        assert [n async for n in run] == [n for n in range(30) if n != 5]
    assert (run.stats()["s"].abandoned, run.stats()["s"].failed) == (1, 1)
    assert "'s': a blocking call has not returned" in caplog.text
    gate.opened.set()


@virtual
async def test_a_source_can_time_out_or_be_skipped():
    with pytest.raises(StageTimeoutError):
        await Source(then_silent([1])).configure(timeout=3).run()
    assert anyio.current_time() == 3
    assert await Source(then_failing([1])).configure(on_error="skip").collect() == [1]


@pytest.mark.parametrize("fails_in", ["source", "stage"])
@virtual
async def test_one_bad_source_among_many_fails_alone(fails_in):
    failures = []
    bad = Source(then_failing([1, 2]) if fails_in == "source" else [1, 2, 3, 4])
    inputs = bad.configure(name="bad") | Map(fails_on(3)), Source(ticking([5, 6]))
    pipeline = Merge(*inputs, on_error=failures.append) | Reduce(lambda a, b: a + b, 0)
    assert [(r.source, r.value, type(r.error)) for r in await pipeline.collect()] == [
        ("bad", 3, Boom),
        ("Source", 11, type(None)),
    ]
    assert [(f.source, type(f.error)) for f in failures] == [("bad", Boom)]


@virtual
async def test_by_default_a_bad_source_ends_a_merge_and_no_reduction_is_taken_for_whole():
    pipeline = Merge(Source(then_failing([1])), Source(then_silent([2]))) | Reduce(max, 0)
    async with pipeline.open() as run:
        with pytest.raises(Boom):
            await anext(run)


@virtual
async def test_a_failure_never_cancels_the_body_and_is_raised_on_leaving():
    with pytest.raises(Boom):
        async with (Source([1]) | CallbackSink(fails_on(1))).open():
            await settle()
    assert anyio.current_time() == 1000


@virtual
async def test_the_bodys_own_error_keeps_its_type_and_the_runs_is_not_lost(caplog):
    with pytest.raises(KeyError) as caught:  # noqa: PT012
        async with Source(then_failing([])).open():
            await settle()
            raise KeyError
    assert caught.value.__notes__ == ["the pipeline also failed: Boom('source')"]
    assert "Boom" in caplog.text


@virtual
async def test_a_second_failure_is_a_note_on_the_first():
    with pytest.raises(Boom) as caught:
        await Zip(Source(then_failing([])), Source(then_failing([]))).run()
    assert "also failed: Boom('source')" in caught.value.__notes__[-1]


async def test_failures_in_set_up_and_clean_up_are_raised_under_any_policy():
    class Broken(Stage):
        def __init__(self, early):
            self.early = early

        async def work(self, context):
            context.queue.defer(lambda: 1 / self.early)
            if self.early:
                raise Boom
            await context.map(abs)

    for early, error in ((True, Boom), (False, ZeroDivisionError)):
        with pytest.raises(error, match="in stage 'Broken'"):
            await (Source([1]) | Broken(early).configure(on_error="skip")).run()


@every_kind
@pytest.mark.parametrize("stop", [StopIteration, StopAsyncIteration])
async def test_a_stray_stop_iteration_is_no_silent_end(kind, stop):
    def stray(item):
        raise stop

    with pytest.raises(RuntimeError, match=stop.__name__):
        await (Source([1]) | each_kind_of(stray)[kind]).run()


@every_kind
async def test_system_exit_is_never_skipped(kind):
    def leave(item):
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        await (Source([1]) | each_kind_of(leave)[kind].configure(on_error="skip", retries=1)).run()


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_stray_cancellation_in_a_stage_is_no_silent_end(concurrency):
    async def stray(item):
        raise asyncio.CancelledError

    with pytest.raises(ClosedError, match="cancelled from outside"):
        asyncio.run((Source([1]) | Map(stray, concurrency=concurrency)).run())
