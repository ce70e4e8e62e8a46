import threading

import anyio
import numpy as np
import pytest

from stages import CallbackSink, Concat, Decode, Format, NpySink, Resize
from streamkit import (
    ArgumentError,
    Batcher,
    Buffer,
    Filter,
    Fork,
    JointError,
    Map,
    Merge,
    Source,
    Take,
    Throttle,
    Transform,
    Unbatch,
    UsageError,
    Zip,
)
from tests.support.clocks import settle, virtual
from tests.support.parts import assert_balanced, same, ticking


async def test_a_pipeline_is_a_description_that_runs_many_times_and_at_once():
    double = Map(lambda n: 2 * n)
    pipeline = Source(range(100)) | (double | double)
    longer = pipeline | double
    async with pipeline.open() as first, pipeline.open() as second:
        assert [n async for n in second] == [n async for n in first] == list(range(0, 400, 4))
    assert (await longer.collect())[1] == 8
    assert [s.name for s in first.stats().stages] == ["Source", "Map", "Map#2", "consumer"]


@pytest.mark.parametrize(
    "make", [lambda: iter([1]), lambda: (n for n in [1]), lambda: ticking([1], 0)]
)
async def test_a_spent_iterator_is_an_error_but_its_maker_can_run_again(make):
    source = Source(make())
    assert await source.collect() == [1]
    for again in (source, source.configure(name="copy")):
        with pytest.raises(UsageError, match="is spent"):
            await again.collect()
    assert await Source(make).collect() == await Source(make).collect() == [1]


async def test_a_blocking_iterable_is_read_and_closed_off_the_loop():
    threads = []

    def endless():
        try:
            while True:
                yield threading.current_thread()
        finally:
            threads.append(threading.current_thread())

    threads.extend(await (Source(endless) | Take(40)).collect())
    assert len(threads) == 41
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("item", "most"), [(0, 100), (np.zeros(4_000_000, np.uint8), 10)], ids=["small", "large"]
)
@virtual
async def test_back_pressure_reaches_the_source_by_count_and_by_size(item, most):
    def endless():
        while True:
            yield item

    async with (Source(endless) | Map(same) | Map(lambda x: x)).open() as run:
        await settle()
    assert 3 <= run.stats()["Source"].entered <= most
    assert_balanced(run.stats(), "Source")


@virtual
async def test_a_pipeline_with_a_sink_moves_by_itself():
    seen = []
    async with (Source(range(500)) | CallbackSink(seen.append)).open():
        await settle()
        assert seen == list(range(500))


async def test_a_pipeline_that_never_waits_still_shares_the_loop():
    async with (Source(range(10**12)) | Filter(same) | CallbackSink(same)).open() as run:
        for _ in range(50):
            await anyio.sleep(0)
    assert 0 < run.stats()["Source"].emitted < 5000


def text(number: int) -> str:
    return str(number)


def half(number: float) -> float:
    return number / 2


@pytest.mark.parametrize(
    ("join", "message"),
    [
        (
            lambda: Decode("a") | Concat(),
            r"Concat takes tuple\[TensorBatch, ...\], but Decode\(a\) gives Frame",
        ),
        (lambda: Resize(2, 2) | Resize(2, 2), "Resize takes Frame, but Resize gives FrameBatch"),
        (
            lambda: Decode("a") | (Buffer(2) | NpySink("a")),
            "NpySink takes TensorBatch or .*ndarray, but Buffer gives Frame",
        ),
        (
            lambda: Zip(Decode("a"), Decode("a") | Format()) | Concat(),
            r"gives tuple\[Frame, TensorBatch\]",
        ),
        (lambda: Merge(Decode("a")) | Fork(Format(), Concat()), "Concat takes"),
        (lambda: Decode("a") | Batcher(2) | Format(), r"gives list\[Frame\]"),
        (lambda: Decode("a") | Filter(bool) | Unbatch(), "Unbatch takes Iterable"),
        (lambda: Map(text) | Map(half), r"Map\(half\) takes float, but Map\(text\) gives str"),
        (lambda: Source([]) | CallbackSink(print) | Map(text), "ends in a sink"),
        (lambda: (Map(text) | CallbackSink(print)) | Map(text), "ends in a sink"),
        (lambda: Source([]) | text, "wrap a function in Map"),
        (lambda: Decode("a") | Format, r"as in Format\(\)"),
        (lambda: Source([]) | Source([]), "only a stage can follow"),
        (lambda: Fork(Map(text), CallbackSink(print)), "every branch must end in a sink, or none"),
    ],
)
def test_a_wrong_joint_is_refused_at_once(join, message):
    with pytest.raises(JointError, match=message):
        join()


async def test_joints_that_may_fit_are_let_through():
    def whole(number: int | None) -> int:
        return number

    def unknown(item: "Missing") -> "Missing":  # noqa: F821
        return item

    assert await (Source([3]) | Map(whole) | Map(half) | Map(unknown) | Map(text)).collect() == [
        "1.5"
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Source(5), "Source: needs an iterable"),
        (lambda: Map(5), "Map: fn must be callable"),
        (lambda: Map(text, concurrency=0), "Map: concurrency must be"),
        (lambda: Batcher(2, timeout=-1), "Batcher: timeout must be"),
        (lambda: Buffer(1, overflow="drop"), "Buffer: overflow must be"),
        (lambda: Buffer(1).configure(retries=1), "takes no retries"),
        (lambda: Throttle(0), "Throttle: rate must be"),
        (lambda: Zip(Source([]), Map(text)), "Zip: needs pipelines"),
        (lambda: Zip(Source([]), Source([]) | CallbackSink(print)), "gives nothing"),
        (lambda: Map(text).configure(on_error="ignore"), "on_error must be"),
        (lambda: Map(text).configure(timeout=0), "timeout must be"),
        (lambda: Transform(same), "that yields"),
        (lambda: Source([]).open("fpga"), "device must be a Device"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
