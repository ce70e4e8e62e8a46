"""A stop is noticed wherever it lands, and only a call that is really stuck is abandoned."""

import threading
import time

import anyio
import pytest

from streamkit import ArgumentError, Producer, Sink, Source
from tests.support.clocks import virtual
from tests.support.parts import Gate, then_silent, until


class SlowToOpen(Producer):
    def __init__(self, make_items):
        self.make_items = make_items

    async def work(self, context):
        await anyio.sleep(0.2)
        await context.emit_from(self.make_items())


@pytest.mark.parametrize("stop", ["cancel", "drain"])
@virtual
async def test_a_stop_during_set_up_ends_the_wait_that_follows_at_once(stop):
    async with SlowToOpen(lambda: then_silent([])).open() as run:
        await anyio.sleep(0.1)
        if stop == "drain":
            await run.drain()
    assert anyio.current_time() == pytest.approx(0.2)


@virtual
async def test_no_blocking_read_starts_after_a_stop():
    reads = []

    def items():
        reads.append("started")
        yield 1

    async with SlowToOpen(items).open():
        await anyio.sleep(0.1)
    assert reads == []


@virtual
async def test_a_stop_cancels_the_function_that_makes_a_sources_items_at_once():
    async def connect():
        await anyio.sleep_forever()

    async with Source(connect).open():
        await anyio.sleep(1)
    assert anyio.current_time() == 1


class Custom(Sink):
    def __init__(self, body):
        self.body = body

    async def work(self, context):
        await self.body(context)


async def test_calls_that_report_progress_outlast_the_limit_and_others_do_not(caplog):
    log, busy, stuck = [], Gate(), Gate()

    async def working(context):
        def step(name):
            context.keep_alive(60)
            busy(None) if name == "running" else time.sleep(1)
            log.append(name)

        context.queue.defer(lambda: step("deferred"))
        await context.map(step)

    async def hanging(context):
        def hang(item):
            context.keep_alive(60)
            context.keep_alive(0.1)
            stuck()

        await context.map(hang)

    async with (
        (Source(["running"]) | Custom(working)).open() as kept,
        (Source([1]) | Custom(hanging)).open() as given_up,
    ):
        await until(lambda: busy.reached.is_set() and stuck.reached.is_set())
        kept.cancel()
        given_up.cancel()
        await given_up.wait()
        await anyio.sleep(0.1)
        busy.opened.set()
    assert log == ["running", "deferred"]
    assert [run.stats()["Custom"].abandoned for run in (kept, given_up)] == [0, 1]
    assert caplog.text.count("has not returned") == 1
    stuck.opened.set()


async def test_blocking_calls_get_their_time_after_a_long_shielded_clean_up(monkeypatch):
    monkeypatch.setattr("streamkit.flow.engine._node._ABANDON_AFTER", 0)
    monkeypatch.setattr("streamkit.flow.engine._node._AFTER_CLEAN_UP", 30)
    gate, log = Gate(), []

    async def body(context):
        context.queue.defer(lambda: log.append("deferred"))
        try:
            await context.map(lambda item: (gate(), time.sleep(0.05), log.append("running")))
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.05)
            gate.opened.set()

    async with (Source([1]) | Custom(body)).open() as run:
        await until(gate.reached.is_set)
    assert (log, run.stats()["Custom"].abandoned) == (["running", "deferred"], 0)


async def test_each_deferred_call_gets_time_from_its_own_start(monkeypatch):
    monkeypatch.setattr("streamkit.flow.engine._node._ABANDON_AFTER", 0)
    monkeypatch.setattr("streamkit.flow.engine._node._AFTER_CLEAN_UP", 0.01)
    monkeypatch.setattr("streamkit.device._queue._DEFERRED_SECONDS", 30)
    started, closed = anyio.Event(), threading.Event()

    async def body(context):
        context.queue.defer(lambda: (time.sleep(0.1), closed.set()))
        context.queue.defer(lambda: time.sleep(0.1))
        started.set()
        await context.map(print)

    async with (Source(then_silent([])) | Custom(body)).open() as run:
        await started.wait()
    assert (closed.is_set(), run.stats()["Custom"].abandoned) == (True, 0)


async def test_a_stuck_deferred_call_is_abandoned():
    gate, started = Gate(), anyio.Event()

    async def body(context):
        context.queue.defer(gate)
        with pytest.raises(ArgumentError, match="Custom: seconds must be a finite number"):
            context.keep_alive(float("inf"))
        started.set()
        await context.map(print)

    async with (Source(then_silent([])) | Custom(body)).open() as run:
        await started.wait()
    assert run.stats()["Custom"].abandoned == 1
    gate.opened.set()
