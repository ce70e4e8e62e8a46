"""Cameras and stages for tests in virtual time."""

import itertools
from dataclasses import dataclass

import anyio

from streamkit import Batcher, Map, Sink, Source, Unbatch
from tests.support.parts import delay


@dataclass(frozen=True)
class Shot:
    source: str
    index: int
    taken: float


def camera(name, period=0.04, count=None, phase=0.0):
    """A shot's time is when it was due, so a camera that has to wait gives old shots."""

    async def shots():
        start = anyio.current_time() + phase
        for index in itertools.islice(itertools.count(), count):
            await anyio.sleep_until(start + index * period)
            yield Shot(name, index, start + index * period)

    return Source(shots).configure(name=name)


def named(name, items):
    return Source(items).configure(name=name)


def batched_model(size, seconds=0.0, sizes=None, timeout=None):
    async def note(batch):
        if sizes is not None:
            sizes.append(len(batch))
        return batch

    return Batcher(size, timeout=timeout) | Map(note) | delay(seconds) | Unbatch()


async def always(item):
    return True


class Diary(Sink):
    """Writes its items, its sources' ends and its own end into `lines`."""

    def __init__(self, lines, closing=0.0):
        self.lines, self.closing = lines, closing

    async def work(self, context):
        async def note(item):
            self.lines.append(item)

        async def ended(source, error):
            self.lines.append(f"{source} ended")

        await context.each(note, source_ended=ended)
        await anyio.sleep(self.closing)
        self.lines.append("closed")
