"""A stop is noticed wherever it lands, and only a call that is really stuck is abandoned."""

import anyio
import pytest

from streamkit import Producer, Source
from tests.support.clocks import virtual
from tests.support.parts import then_silent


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
