"""Ten times the size takes about ten times the work, counted in the runtime's executed lines."""

import os
import sys

import anyio
import numpy as np
import pytest

import streamkit
from streamkit import Buffer, Device, Fork, Map, Merge, PerSource, Source, Stage, Tee, When
from tests.flow.cameras import Diary
from tests.support.clocks import run_virtual, settle
from tests.support.parts import Gate, delay, same, then_failing, then_silent, ticking

RUNTIME = os.path.dirname(streamkit.__file__)


class Allocate(Stage):
    input_memory = "device"

    async def work(self, context):
        async def allocate(_):
            return (await context.device.empty(((4,), np.int32)))[0]

        await context.map(allocate)


async def keep_the_results(n):
    assert len(await (Source(range(n)) | Allocate()).collect()) == n


async def keep_the_results_on_a_card(n):
    async with (Source(range(n)) | Allocate()).open(Device("mlu"), keep_on_device=True) as run:
        assert len([array async for array in run]) == n


async def fill_a_buffer(n):
    async with (Source(range(n)) | Buffer(n)).open():
        await settle()


async def merge_at_once(n):
    assert len(await Merge(*[Source([1]) | Map(same)] * n).collect()) == n


async def merge_merges(n):
    assert len(await Merge(*[Merge(Source([1]))] * n).collect()) == n


async def merge_half_at_a_time(n):
    assert len(await Merge(*[Source([1])] * n, concurrency=n // 2).collect()) == n


def ending_one_by_one(n):
    return Merge(*(Source(ticking([1], k + 1)) | Map(same) for k in range(n)))


async def end_one_by_one(n):
    assert len(await ending_one_by_one(n).collect()) == n


async def end_one_by_one_before_a_fork(n):
    assert len(await (ending_one_by_one(n) | Fork(Map(same), Map(same))).collect()) == n


async def fail_and_be_skipped(n):
    await Merge(*(Source(then_failing([1])) for _ in range(n)), on_error="skip").run()


async def drain_without_a_consumer(n):
    async with Merge(*(Source(then_silent([1])) for _ in range(n))).open() as run:
        await settle()
        await run.drain()


async def add_and_remove_one_by_one(n):
    async with Merge().open() as run:
        names = []
        for _ in range(n):
            names.append(await run.add_source(Source(then_silent([1]))))
            await anext(run)
        for name in names:
            await run.remove_source(name)
            await anyio.sleep(1)


async def watch_cameras(n):
    cameras = [Source(ticking([1, 2, 3], 1 + k / n)) | Tee(Diary([])) for k in range(n)]

    async def tracker(name):
        return Map(same)

    trackers = PerSource(tracker)
    await (Merge(*cameras, latest=True) | When(same, Map(same)) | trackers).run()


async def hold_items_behind_a_slow_one(n):
    async def is_first(item):
        return not item

    await (Source(range(n)) | When(is_first, delay(1), max_held=n)).run()


async def drop_from_a_shared_buffer(n):
    sources = Merge(*[Source(range(n))] * 3)
    async with (sources | Buffer(n, overflow="drop_oldest")).open():
        await settle()


async def wait_for_the_thread_budget(n, background=False):
    device, gate = Device(threads=1), Gate()
    queues = [device.queue() for _ in range(n)]
    for queue in queues:
        await queue.launch(gate, background=background)
    for queue in queues[:0:-1]:
        await queue.aclose()
    gate.opened.set()
    await queues[0].aclose()


async def wait_in_the_background(n):
    await wait_for_the_thread_budget(n, background=True)


def lines_executed(backend, scenario, n):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    async def traced():
        previous = sys.gettrace()
        sys.settrace(lambda f, *_: count if f.f_code.co_filename.startswith(RUNTIME) else None)
        try:
            await scenario(n)
        finally:
            sys.settrace(previous)

    run_virtual(backend, traced)
    return lines


@pytest.mark.parametrize(
    "scenario",
    [
        keep_the_results,
        keep_the_results_on_a_card,
        fill_a_buffer,
        merge_at_once,
        merge_merges,
        merge_half_at_a_time,
        end_one_by_one,
        end_one_by_one_before_a_fork,
        fail_and_be_skipped,
        drain_without_a_consumer,
        add_and_remove_one_by_one,
        pytest.param(watch_cameras, marks=pytest.mark.slow),
        hold_items_behind_a_slow_one,
        drop_from_a_shared_buffer,
        wait_for_the_thread_budget,
        wait_in_the_background,
    ],
)
@pytest.mark.sweep
def test_work_grows_in_proportion(scenario, anyio_backend):
    small, large = (lines_executed(anyio_backend, scenario, n) for n in (40, 400))
    assert 5 < large / small < 11.5
