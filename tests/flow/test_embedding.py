import asyncio
import collections
import contextlib
import contextvars
import itertools
import threading

import anyio
import numpy as np
import pytest

from stages import CallbackSink, Format, Resize
from streamkit import (
    ArgumentError,
    Batcher,
    Buffer,
    ClosedError,
    Device,
    Filter,
    Fork,
    Inlet,
    InputError,
    Map,
    Merge,
    NoResultError,
    Reduce,
    Reduced,
    Source,
    Unbatch,
    UsageError,
    Window,
)
from streamkit.testing import assert_no_leaks
from tests.support.clocks import run_virtual, settle, virtual
from tests.support.media import flat_frame
from tests.support.parts import Boom, assert_balanced, delay, fails_on, same, then_silent, ticking


async def call_all(run, items):
    answers = {}

    async def ask(place, item):
        try:
            answers[place] = await run.call(item)
        except Exception as error:
            answers[place] = error

    async with anyio.create_task_group() as tasks:
        for place, item in enumerate(items):
            tasks.start_soon(ask, place, item)
    return [answers[place] for place in range(len(items))]


@virtual
async def test_send_waits_when_full_and_a_cancelled_send_sent_nothing():
    async with (Inlet() | Map(same)).open() as run:
        with anyio.move_on_after(5):
            for sent in itertools.count():
                await run.send(sent)
        assert 16 <= sent < 100
        await run.drain()
        assert [item async for item in run] == list(range(sent))
        with pytest.raises(ClosedError):
            await run.send(0)


@virtual
async def test_waiting_senders_are_served_in_turn():
    async with Inlet().open() as run, anyio.create_task_group() as tasks:
        for n in range(99):
            tasks.start_soon(run.send, n)
            await anyio.sleep(1)
        assert [await anext(run) for _ in range(99)] == list(range(99))


@virtual
async def test_a_waiting_send_gets_the_runs_error_once():
    async with (Inlet() | delay(1) | CallbackSink(fails_on(2))).open() as run:
        with pytest.raises(Boom):  # noqa: PT012
            for n in itertools.count():
                await run.send(n)
        with pytest.raises(ClosedError, match="has failed") as caught:
            await run.send(0)
        assert isinstance(caught.value.__cause__, Boom)


@virtual
async def test_callers_share_batches_and_a_bad_item_touches_no_other():
    sizes = []

    def model(batch):
        sizes.append(len(batch))
        return np.array([100 // n for n in batch])

    async with (Inlet() | Batcher(8, timeout=1) | Map(model) | Unbatch()).open() as run:
        assert await call_all(run, range(1, 41)) == [100 // n for n in range(1, 41)]
        assert sizes == [8] * 5
        a, bad, b = await call_all(run, [5, 0, 20])
        assert (a, type(bad), b) == (20, ZeroDivisionError, 5)
        assert await run.call(50) == 2
    assert run.stats()["Map(model)"].failed == 1
    assert_balanced(run.stats(), "Inlet")


async def test_a_caller_gets_its_slice_of_a_batch_of_frames():
    frames = [flat_frame(9 + n, 9, n, color_range="full") for n in range(11)]
    stages = Resize(4, 4, batch_size=4, batch_timeout=0) | Format(dtype="uint8")
    async with (Inlet() | stages).open() as run:
        *answers, bad = await call_all(run, [*frames, "no frame"])
    assert [(len(a), a.array.max(), a.infos[0].width) for a in answers] == [
        (1, n, 9 + n) for n in range(11)
    ]
    assert isinstance(bad, InputError)


@virtual
async def test_a_cancelled_caller_touches_no_other_and_sent_items_are_still_iterated():
    async with (Inlet() | Batcher(3) | delay(5)).open() as run:
        with anyio.move_on_after(1):
            await run.call("gone")
        await run.send("sent")
        assert await run.call("mine") == ["mine"]
        await run.drain()
        assert [item async for item in run] == [["sent"]]
    assert run.stats()["replies"].discarded == 1


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (Filter(lambda n: False), "'Filter' filtered the item"),
        (Reduce(max, 0), "'Reduce' consumed the item"),
        (Batcher(2) | Map(sum), "one int came out for 2 items"),
        (Batcher(2) | Map(lambda batch: batch[:1]), "one row for each row"),
        (Fork(Filter(lambda n: False), Map(same)), "'Filter' filtered the item"),
        (
            Fork(Batcher(2) | Map(lambda batch: [None] * 2) | Unbatch() | Filter(bool), Buffer(1)),
            "filtered",
        ),
    ],
)
@virtual
async def test_a_caller_with_no_result_of_its_own_is_told(stage, message):
    async with (Inlet() | stage).open() as run:
        for answer in await call_all(run, [1, 2]):
            assert isinstance(answer, NoResultError)
            assert message in str(answer)


@virtual
async def test_callers_learn_of_a_stop_and_of_its_cause():
    async with (Inlet() | delay(1) | Map(fails_on("sent"))).open() as run:
        await run.send("sent")
        for answer in await call_all(run, range(99)):
            assert (type(answer), type(answer.__cause__)) == (ClosedError, Boom)
        with pytest.raises(Boom):
            await run.wait()


@virtual
async def test_sources_come_and_go_while_running():
    async with (Merge() | Reduce(lambda count, _: count + 1, 0)).open() as run:
        camera = Source(lambda: ticking(itertools.count())).configure(name="cam")
        assert await run.add_source(camera) == "cam"
        assert await run.add_source(camera.configure(name="cam#2")) == "cam#2"
        for twin in (camera, camera | Map(int), Merge(camera)):
            with pytest.raises(ArgumentError, match="a source named 'cam' is running"):
                await run.add_source(twin)
        await anyio.sleep(3.5)
        await run.remove_source("cam")
        assert await anext(run) == Reduced("cam", 3)
        with pytest.raises(ArgumentError, match=r"no source is named 'cam'; there are \['cam#2'\]"):
            await run.remove_source("cam")
        assert await run.add_source(camera) == "cam"
        await anyio.sleep(2.2)
        await run.drain()
        assert {(r.source, r.value) async for r in run} == {("cam", 2), ("cam#2", 5)}
        with pytest.raises(ClosedError):
            await run.add_source(camera)
    assert_balanced(run.stats(), "Source")


@virtual
async def test_a_removed_sources_name_is_free_at_once_even_if_the_consumer_is_stalled():
    camera = Source(itertools.count).configure(name="cam")
    async with (Merge(camera, keep_open=True) | Window(2, step=2)).open() as run:
        await settle()
        await run.remove_source("cam")
        assert await run.add_source(Source("ab").configure(name="cam")) == "cam"
        await settle()
        await run.drain()
        windows = [window async for window in run]
    assert windows.pop() == ("a", "b")
    assert windows == [(n, n + 1) for n in range(0, 2 * len(windows), 2)]


@pytest.mark.parametrize("pipeline", [Inlet(), Merge()])
async def test_a_pipeline_that_needs_feeding_cannot_just_be_run(pipeline):
    for method in (pipeline.run, pipeline.collect):
        with pytest.raises(UsageError, match="would wait for ever"):
            await method()
    with pytest.raises(UsageError, match="would wait for ever"), pipeline.open_blocking():
        pass


async def test_methods_that_need_an_inlet_or_a_merge_say_so():
    async with Source([]).open() as run:
        for method, argument in ((run.send, 1), (run.call, 1), (run.add_source, Source([]))):
            with pytest.raises(UsageError, match="needs one"):
                await method(argument)


@pytest.mark.parametrize("state", ["not started", "stalled", "finished", "closed"])
@pytest.mark.parametrize("first", ["drain", "cancel"])
@pytest.mark.parametrize("second", ["drain", "cancel"])
@virtual
async def test_both_stops_work_in_every_state_twice_and_from_another_task(state, first, second):
    read = []

    def numbers():
        for n in range(5 if state == "finished" else 10**9):
            read.append(n)
            yield n

    async def stop(how):
        if how == "drain":
            await run.drain()
        else:
            run.cancel()
            await run.wait()

    async with contextlib.AsyncExitStack() as stack:
        run = await stack.enter_async_context((Source(numbers) | Batcher(3) | Unbatch()).open())
        if state != "not started":
            await settle()
        if state == "closed":
            await stack.aclose()
        await stop(first)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop, second)
        results = [item async for item in run]
    assert results == (read if first == second == "drain" and state != "closed" else [])
    assert run.stats()["Source"].entered == len(read)
    assert_balanced(run.stats(), "Source")


@virtual
async def test_a_runs_threads_outlast_its_stages_and_end_when_it_is_left():
    device, thread_of = Device(threads=1), lambda _: threading.current_thread()
    async with (Source([0]) | Map(thread_of)).open(device) as run:
        (thread,) = [each async for each in run]
        assert thread.is_alive()
    assert not thread.is_alive()


async def test_a_cancelled_read_or_wait_loses_nothing():
    async with Source(ticking(range(20))).open() as run:
        seen = []
        with anyio.move_on_after(0.5):
            await run.wait()
        while len(seen) < 20:
            with anyio.move_on_after(0.5):  # every other deadline falls exactly on an item
                seen.append(await anext(run))
    assert seen == list(range(20))


@pytest.mark.parametrize("steps", range(6))
def test_asyncios_own_cancel_between_hand_over_and_wake_up_loses_nothing(steps):
    async def main():
        async with Inlet().open() as run:
            reader = asyncio.ensure_future(anext(run))
            await settle()
            await run.send("item")
            for _ in range(steps):
                await asyncio.sleep(0)
            assert await (anext(run) if reader.cancel() else reader) == "item"

    run_virtual("asyncio", main)


async def test_a_run_held_by_a_generator_may_be_closed_by_another_task():
    async def stream():
        async with Source(then_silent([1])).open() as run:
            async for item in run:
                yield item

    async def close():
        await results.aclose()

    async with assert_no_leaks(), anyio.create_task_group() as tasks:
        results = stream()
        assert await anext(results) == 1
        tasks.start_soon(close)


def test_uvloop_and_a_timeout_with_several_pipelines():
    uvloop = pytest.importorskip("uvloop")

    async def main():
        async with assert_no_leaks():
            pipeline = (
                Source(lambda: iter(range(500))) | Map(abs) | Batcher(7, timeout=0.001) | Unbatch()
            )
            assert (
                await asyncio.gather(*(pipeline.collect() for _ in range(5)))
                == [list(range(500))] * 5
            )
            with pytest.raises(TimeoutError):
                await asyncio.wait_for((Source(itertools.count) | Map(abs)).run(), 0.01)

    uvloop.run(main())


async def test_the_blocking_iterator_works_even_where_a_loop_is_running():
    with (Source(itertools.count) | Map(str)).open_blocking() as run:
        assert list(itertools.islice(run, 3)) == ["0", "1", "2"]
        assert run.stats()["consumer"].consumed == 3
    assert list(run) == []
    assert_balanced(run.stats(), "Source")
    with pytest.raises(Boom), (Source([1]) | Map(fails_on(1))).open_blocking() as run:
        list(run)


Layers = collections.namedtuple("Layers", "boxes scores")


@pytest.mark.parametrize("size", [2, 3])
@virtual
async def test_layers_are_not_taken_for_rows_when_there_are_as_many_as_callers(size):
    def layers(batch):
        return np.array(batch), -np.array(batch)

    async with (Inlet() | Batcher(size) | Map(layers)).open() as run:
        answers = await call_all(run, range(size))
    assert [(a.tolist(), b.tolist()) for a, b in answers] == [([n], [-n]) for n in range(size)]
    async with (Inlet() | Batcher(size) | Map(lambda b: Layers(*layers(b)))).open() as run:
        answers = await call_all(run, range(size))
    assert [type(answer) for answer in answers] == [NoResultError] * size


async def test_the_blocking_forms_of_run_and_collect_work_where_a_loop_is_running():
    request = contextvars.ContextVar("request")
    request.set("r")
    pipeline = Source("ab") | Map(lambda item: item + request.get())
    assert pipeline.collect_blocking() == ["ar", "br"]
    assert pipeline.run_blocking(Device(clock=lambda: 7.0)).elapsed == 0
    assert pipeline.run_blocking()["consumer"].consumed == 2
    with pytest.raises(ArgumentError, match="progress must be"):
        pipeline.run_blocking(progress=-1)
    with pytest.raises(UsageError, match="would wait for ever"):
        Inlet().collect_blocking()


@pytest.mark.parametrize("error", [Boom, SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("form", ["run_blocking", "collect_blocking", "open_blocking"])
async def test_a_blocking_form_raises_a_stages_error_as_itself(form, error):
    def fail(item):
        raise error

    with pytest.raises(error), getattr(Source([1]) | Map(fail), form)() as run:
        list(run)
