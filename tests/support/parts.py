"""Small functions and checks that many tests use."""

import threading

import anyio

from streamkit import Map


class Boom(Exception):
    pass


async def same(item):
    return item


def delay(seconds):
    async def slow(item):
        await anyio.sleep(seconds)
        return item

    return Map(slow)


def fails_on(*bad, blocking=False):
    def check(item):
        if item in bad:
            raise Boom(item)
        return item

    async def check_async(item):
        return check(item)

    return check if blocking else check_async


async def ticking(items, interval=1.0):
    for item in items:
        await anyio.sleep(interval)
        yield item


async def then_silent(items):
    for item in items:
        yield item
    await anyio.sleep_forever()


async def then_failing(items):
    for item in items:
        yield item
    raise Boom("source")


async def until(condition):
    """Wait for what a thread does, which has no way to wake the test."""
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.001)


class Gate:
    """A blocking function that waits until the test opens it."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, item=None):
        self.reached.set()
        assert self.opened.wait(60)
        return item


def assert_balanced(stats, sources):
    """Every frame has an outcome, and the links between stages lost none."""
    assert {stage.name: stage.in_flight for stage in stats.stages if stage.in_flight} == {}
    read = sum(stage.entered for stage in stats.stages if stage.name.startswith(sources))
    assert sum(s.entered for s in stats.stages) - read == sum(s.emitted for s in stats.stages)
