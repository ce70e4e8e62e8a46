"""`context.source` and `context.count` belong to the item of the call that uses them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from streamkit import Device, Merge, Source, Stage, UsageError
from tests.support.parts import Boom, assert_balanced

CAMERAS = Merge(*(Source([(name, n) for n in range(20)]).configure(name=name) for name in "abc"))
every_way = pytest.mark.parametrize(
    "way",
    [
        *(
            {"blocking": blocking, "concurrency": concurrency, "ordered": ordered}
            for blocking in (True, False)
            for concurrency, ordered in ((1, True), (4, True), (4, False))
        ),
        {"blocking": True, "size": 2},
        {"blocking": False, "size": 2},
    ],
    ids=str,
)


class Mapped(Stage):
    """Calls `fn(context, item)` under `map`, or with a `size` on each list's last item."""

    def __init__(self, fn, blocking=True, size=None, **how):
        self.fn, self.blocking, self.size, self.how = fn, blocking, size, how

    async def work(self, context):
        def plain(item):
            return self.fn(context, item[-1] if self.size else item)

        async def awaited(item):
            await anyio.sleep(0)
            return plain(item)

        fn = plain if self.blocking else awaited
        await (context.map_batches(fn, self.size) if self.size else context.map(fn, **self.how))


class OnDevice(Mapped):
    input_memory = "device"


@every_way
@pytest.mark.parametrize(("stage", "profile"), [(Mapped, "host"), (OnDevice, "mlu")])
async def test_the_source_and_the_count_are_those_of_the_calls_own_item(way, stage, profile):
    def look(context, item):
        if item[0] == "b":
            context.count("filtered", 1)
        return item[0], context.source

    async with (CAMERAS | stage(look, **way)).open(Device(profile)) as run:
        pairs = [pair async for pair in run]
    assert {name for name, _ in pairs} == {"a", "b", "c"} or "size" in way
    assert [source for _, source in pairs] == [name for name, _ in pairs]
    stats, counted = run.stats()[stage.__name__], pairs.count(("b", "b"))
    assert (stats.filtered, stats.consumed) == (counted, 60 - counted)
    assert counted == 20 or "size" in way
    assert_balanced(run.stats(), "Source")


@every_way
async def test_an_item_that_was_counted_is_not_tried_again(way):
    calls = []

    def count_and_fail(context, item):
        calls.append(item)
        context.count("dropped")
        raise Boom

    stage = Mapped(count_and_fail, **way).configure(retries=2, on_error="skip")
    stats = await (CAMERAS | stage).run()
    assert len(calls) == len(set(calls))
    assert (stats["Mapped"].dropped, stats["Mapped"].failed) == (60, 0)


@every_way
async def test_a_call_cannot_count_more_than_its_item(way):
    with pytest.raises(UsageError, match="counted more frames as dropped"):
        await (CAMERAS | Mapped(lambda context, _: context.count("dropped", 3), **way)).run()


async def test_calls_that_overlap_each_see_their_own_source():
    barrier = threading.Barrier(3)

    def meet(context, item):
        barrier.wait(30)
        return item[0] == context.source

    assert await (CAMERAS | Mapped(meet, concurrency=3)).collect() == [True] * 60


async def test_a_thread_or_a_pipeline_that_a_call_starts_sees_the_right_source():
    inner = Source([0]).configure(name="inner") | Mapped(lambda c, _: c.source, blocking=False)

    def look(context, item):
        with ThreadPoolExecutor(1) as pool, inner.open_blocking() as run:
            return item[0] == pool.submit(lambda: context.source).result(), next(run)

    assert await (CAMERAS | Mapped(look)).collect() == [(True, "inner")] * 60
