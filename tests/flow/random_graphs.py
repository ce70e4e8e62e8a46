"""Builds a random pipeline from a seed, with a plain model of what it must give, and runs it."""

import asyncio
import contextlib
import random
from dataclasses import dataclass, replace

import anyio

from stages import CallbackSink
from streamkit import (
    Batcher,
    Buffer,
    ClosedError,
    Filter,
    FlatMap,
    Fork,
    Inlet,
    Map,
    Merge,
    NoResultError,
    PerSource,
    Route,
    Sink,
    Source,
    Take,
    Tee,
    Throttle,
    Transform,
    Unbatch,
    When,
    Window,
    Zip,
)
from tests.support.clocks import virtual_device
from tests.support.parts import Boom, assert_balanced

ENDINGS = ["end"] * 5 + ["break", "raise", "cancel", "drain", "scope", "native", "native twice"]


@dataclass(frozen=True)
class Item:
    source: int
    index: int
    nbytes: int


@dataclass(frozen=True)
class Model:
    """The results are among `items`: all if `exact`, and in each source's order if `ordered`."""

    items: tuple
    exact: bool = True
    ordered: bool = True
    doomed: bool = False  # an item that ends the run is sure to reach its stage

    def keep(self, test):
        return replace(self, items=tuple(filter(test, self.items)))

    def first(self, count):
        in_line = self.exact and self.ordered and len({item.source for item in self.items}) < 2
        items = self.items[:count] if in_line else self.items
        return replace(self, items=items, exact=in_line, doomed=False)


class LastSink(Sink):
    ends_last = True

    def __init__(self, fn):
        self.fn = fn

    async def work(self, context):
        await context.map(self.fn)


class Scenario:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sources = 0
        self.open_scopes = 0
        self.may_fail = self.calls = False
        self.inlet_items = None
        self.late_source = None
        self.pauses = [self.random.choice([0, 0, 0, 0.001, 0.05, 0.7]) for _ in range(13)]

    def pause(self, item):
        seconds = self.pauses[(item.index + item.source) % 13]
        return anyio.sleep(seconds) if seconds else _nothing()

    def items(self):
        self.sources += 1
        count = self.random.choice([0, 1, 5, 17, 40, 90])
        nbytes = self.random.choice([0, 0, 2_000_000])
        return tuple(Item(self.sources, index, nbytes) for index in range(count))

    @contextlib.contextmanager
    def scope(self):
        self.open_scopes += 1
        try:
            yield
        finally:
            self.open_scopes -= 1

    def source(self):
        items, kind = self.items(), self.random.choice(["list", "blocking", "async", "async"])
        fails = kind != "list" and self.random.random() < 0.06
        self.may_fail |= fails

        def blocking():
            yield from items
            if fails:
                raise Boom

        async def paced():
            with self.scope():
                for item in items:
                    await self.pause(item)
                    yield item
                if fails:
                    raise Boom

        given = {"list": items, "blocking": blocking, "async": paced}[kind]
        return Source(given), Model(items, doomed=fails)

    def head(self, depth):
        kind = self.random.choice(["source", "source", "merge", "zip", "inlet"][: 4 + (not depth)])
        if kind == "source" or depth > 1:
            return self.source()
        if kind == "inlet":
            self.inlet_items = self.items()
            # Callers are tasks of their own, so which items come first is not known.
            self.calls = self.random.random() < 0.6
            return Inlet(), Model(self.inlet_items, exact=not self.calls)
        pipelines, models = zip(
            *(self.pipeline(depth + 1) for _ in range(self.random.randint(1, 3))), strict=True
        )
        if kind == "zip":
            model = models[0].first(min(len(model.items) for model in models))
            model = (
                replace(model, items=models[0].items, exact=False)
                if any(not m.exact or m.doomed for m in models)
                else model
            )
            return Zip(*pipelines) | Map(_first), model
        isolates, dynamic = self.random.random() < 0.4, not depth and self.random.random() < 0.5
        if dynamic:
            self.late_source, late = self.pipeline(2)
            models += (replace(late, exact=False, doomed=False),)
        doomed = any(model.doomed for model in models)
        latest = self.random.random() < 0.3
        model = Model(
            sum((model.items for model in models), ()),
            exact=all(m.exact for m in models) and not (latest or (isolates and self.may_fail)),
            ordered=all(model.ordered for model in models),
            doomed=doomed and not isolates,
        )
        return Merge(*pipelines, on_error="skip" if isolates else "raise", latest=latest), model

    def pipeline(self, depth=0):
        pipeline, model = self.head(depth)
        for _ in range(self.random.randint(0, 2 if depth else 4)):
            stage, model = self.stage(model, depth, joined=False)
            pipeline |= stage
        return pipeline, model

    def chain(self, model, depth, joined):
        chain, model = self.stage(model, depth, joined)
        if self.random.random() < 0.4:
            stage, model = self.stage(model, depth, joined)
            chain |= stage
        return chain, model

    def stage(self, model, depth, joined):
        kinds = [
            "map",
            "map",
            "filter",
            "batch",
            "buffer",
            "generator",
            "flat",
            "throttle",
            "window",
        ]
        kinds += ["take"] * (self.random.random() < 0.4)
        if depth < 2:
            kinds += (
                ["fork", "fork"] + ["when", "when", "tee"] + ["route", "per_source"] * (not joined)
            )
        return getattr(self, "_" + self.random.choice(kinds))(model, depth, joined)

    def _map(self, model, depth, joined):
        rand = self.random
        trouble = rand.choice(["none", "none", "skip", "retry", "timeout", "fatal"])
        blocking = trouble != "timeout" and rand.random() < 0.4
        every, tried = rand.choice([3, 7, 29]), set()
        concurrency = rand.choice([1, 1, 3])
        ordered = joined or rand.random() < 0.7

        def bad(item):
            return trouble != "none" and item.index % every == every - 1

        def plain(item):
            if bad(item) and item not in tried:
                tried.add(item)
                raise Boom
            return item

        async def paced(item):
            with self.scope():
                await self.pause(item)
                if trouble == "timeout" and bad(item):
                    await anyio.sleep_forever()
                return plain(item)

        stage = Map(plain if blocking else paced, concurrency=concurrency, ordered=ordered)
        model = replace(model, ordered=model.ordered and (ordered or concurrency == 1))
        if trouble == "fatal":
            self.may_fail = True
            sure = model.exact and any(map(bad, model.items))
            return stage, replace(model, doomed=model.doomed or sure)
        if trouble == "retry":
            return stage.configure(retries=1), model
        timeout = 5 if trouble == "timeout" else None
        return stage.configure(on_error="skip", timeout=timeout), model.keep(lambda i: not bad(i))

    def _filter(self, model, depth, joined):
        every = self.random.choice([2, 5, 60])

        def wanted(item):
            return item.index % every == 0

        return Filter(wanted), model.keep(wanted)

    def _batch(self, model, depth, joined):
        async def copy(items):
            return list(items)

        # Callers of an inlet wait for their results, so a batch that never fills would be theirs.
        timeouts = [0, 0.1] + [None] * (self.inlet_items is None)
        batcher = Batcher(self.random.choice([1, 3, 8, 70]), timeout=self.random.choice(timeouts))
        return batcher | Map(copy) | Unbatch(), model

    def _buffer(self, model, depth, joined):
        overflow = self.random.choice(["block", "block", "drop_oldest", "drop_newest"])
        limit = self.random.choice([None, 5_000_000])
        stage = Buffer(self.random.choice([1, 4, 50]), overflow=overflow, max_bytes=limit)
        return stage, replace(model, exact=model.exact and overflow == "block")

    def _generator(self, model, depth, joined):
        async def stateful(items):
            with self.scope():
                try:
                    async for item in items:
                        await self.pause(item)
                        yield item
                finally:
                    await anyio.sleep(0.01)

        return Transform(stateful), model

    def _flat(self, model, depth, joined):
        def unless_fifth(item):
            if item.index % 5:
                yield item

        return FlatMap(unless_fifth), model.keep(lambda item: item.index % 5)

    def _throttle(self, model, depth, joined):
        return Throttle(self.random.choice([10, 1000])), model

    def _window(self, model, depth, joined):
        return Window(1) | Map(_first), model

    def _take(self, model, depth, joined):
        count = self.random.choice([0, 3, 30])
        return Take(count), model.first(count)

    def _fork(self, model, depth, joined):
        async def collapse(results):
            assert len(set(results)) == 1, "a fork paired the results of different items"
            return results[0]

        branches, models = zip(
            *(self.chain(model, depth + 1, True) for _ in range(self.random.randint(1, 3))),
            strict=True,
        )
        joint = model.keep(set.intersection(*(set(each.items) for each in models)).__contains__)
        exact = all(each.exact for each in models)
        doomed = all(each.doomed for each in models)
        return Fork(*branches) | Map(collapse), replace(joint, exact=exact, doomed=doomed)

    def _route(self, model, depth, joined):
        async def parity(item):
            return item.index % 2

        halves = [model.keep(lambda item, n=n: item.index % 2 == n) for n in (0, 1)]
        branches, models = zip(*(self.chain(h, depth + 1, False) for h in halves), strict=True)
        exact, doomed = all(m.exact for m in models), all(m.doomed for m in models)
        merged = Model(models[0].items + models[1].items, exact, ordered=False, doomed=doomed)
        return Route(parity, dict(enumerate(branches))), merged

    def _when(self, model, depth, joined):
        every = self.random.choice([1, 2, 9])

        def chosen(item):
            return item.index % every == 0

        stage, inner = self.chain(model.keep(chosen), depth + 1, False)
        possible, is_sure = set(inner.items), inner.exact and not self.calls

        async def check(pair):
            item, result = pair
            if result is None:
                assert not (is_sure and item in possible), "a result was lost"
            else:
                assert result in possible & {item}, "an item got another's result"
            return item

        held, timeout = self.random.choice([1, 5, 64]), self.random.choice([0, 0.05, 3])
        when = When(chosen, stage, max_held=held, timeout=timeout)
        return when | Map(check), replace(model, doomed=model.doomed and inner.doomed)

    def _tee(self, model, depth, joined):
        stage, inner = self.chain(model, depth + 1, False)
        possible = set(inner.items)

        async def check(item):
            assert item in possible

        sink = self.random.choice([CallbackSink, LastSink])(check)
        if self.random.random() < 0.4:
            return Tee(stage | PerSource(lambda name: sink)), model
        return Tee(stage | sink), model

    def _per_source(self, model, depth, joined):
        # Each lane is the same description, and what a Take leaves depends on the lanes.
        stage, inner = self.chain(replace(model, exact=False), depth + 1, False)
        lossless, _ = self._generator(model, depth, joined)
        if self.random.random() < 0.4:
            stage, inner = lossless, model
        return PerSource(lambda name: stage), inner


async def _nothing():
    pass


async def _first(items):
    return items[0]


class Leave(Exception):
    pass


async def check(seed, backend):
    scenario = Scenario(seed)
    rand = scenario.random
    pipeline, model = scenario.pipeline()
    ending = rand.choice(ENDINGS if backend == "asyncio" else ENDINGS[:-2])
    when, steps, limit = rand.choice([0, 0, 0.002, 0.3, 4]), rand.randrange(12), rand.randrange(20)
    results, answered, errors, runs, stopped_at = [], [], [], [], []
    sinks, patience = rand.random() < 0.2, rand.choice([None, None, 0, 0.1])
    if sinks:
        pipeline |= Fork(CallbackSink(results.append), CallbackSink(_nothing_with))

    @contextlib.contextmanager
    def noting_the_error():
        try:
            yield
        except Boom as error:
            errors.append(error)

    async def the_moment():
        await anyio.sleep(when)
        for _ in range(steps):
            await anyio.sleep(0)
        stopped_at.append(anyio.current_time())

    async def ask(run, item):
        with contextlib.suppress(Boom, TimeoutError, NoResultError, ClosedError):
            assert await run.call(item) == item, "a caller got another's result"
            answered.append(item)

    async def feed(run):
        with noting_the_error():
            async with anyio.create_task_group() as callers:  # all are answered before the drain
                with noting_the_error(), contextlib.suppress(ClosedError):
                    for item in scenario.inlet_items:
                        await scenario.pause(item)
                        if calls and item.index % 3 == 0:
                            callers.start_soon(ask, run, item)
                        else:
                            await run.send(item)
            await run.drain()

    async def come_and_go(run):
        with contextlib.suppress(ClosedError):
            name = await run.add_source(scenario.late_source)
            await anyio.sleep(0.06)
            with contextlib.suppress(ValueError):  # it has ended by itself
                await run.remove_source(name)

    async def stop(run):
        await the_moment()
        with noting_the_error():
            for _ in range(2):
                run.cancel() if ending == "cancel" else await run.drain(patience)

    async def host():
        with noting_the_error(), contextlib.suppress(Leave):
            async with pipeline.open(virtual_device()) as run:
                runs.append(run)
                async with anyio.create_task_group() as tasks:
                    if scenario.inlet_items is not None:
                        tasks.start_soon(feed, run)
                    if scenario.late_source is not None:
                        tasks.start_soon(come_and_go, run)
                    if ending in ("cancel", "drain"):
                        tasks.start_soon(stop, run)
                    with noting_the_error():
                        async for item in run:
                            results.append(item)
                            if ending in ("break", "raise") and len(results) > limit:
                                stopped_at.append(anyio.current_time())
                                tasks.cancel_scope.cancel()
                                break
                            await scenario.pause(item)
                if ending == "raise":
                    raise Leave

    calls = scenario.calls and not sinks
    if ending == "scope":
        async with anyio.create_task_group() as outer:
            outer.start_soon(host)
            await the_moment()
            outer.cancel_scope.cancel()
    elif ending.startswith("native"):
        task = asyncio.create_task(host())
        await the_moment()
        task.cancel()
        if ending == "native twice":
            for _ in range(rand.randrange(4)):
                await anyio.sleep(0)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.exception() is None
    else:
        await host()

    if ending in ("break", "raise", "scope", "native", "native twice") and stopped_at:
        assert anyio.current_time() - stopped_at[0] < 1, "leaving took too long"
    assert scenario.open_scopes == 0
    assert len(errors) <= scenario.may_fail, "an error was raised twice, or from nowhere"
    everything = results + answered
    assert len(set(everything)) == len(everything)
    assert set(everything) <= set(model.items)
    if model.ordered:
        by_source = sorted(results, key=lambda item: item.source)
        assert by_source == sorted(results, key=lambda item: (item.source, item.index))
    if ending == "end" and not calls:
        assert errors or not model.doomed
        if model.exact and not errors:
            assert set(results) == set(model.items)
    for run in runs:
        stats = run.stats()
        if stats.stages[0].name == "earlier sources":  # This row mixes sources with stages.
            assert not any(stage.in_flight for stage in stats.stages)
        else:
            assert_balanced(stats, sources=("Source", "Inlet"))
        assert sum(stage.abandoned for stage in stats.stages) == 0
        assert sinks or stats["consumer"].consumed == len(results)


async def _nothing_with(item):
    pass
