import anyio
import numpy as np
import pytest

from streamkit import (
    Batcher,
    Buffer,
    Inlet,
    InputError,
    Map,
    Merge,
    Reduce,
    Reduced,
    Source,
    Take,
    Throttle,
    Unbatch,
    Window,
    Zip,
)
from tests.support.clocks import settle, virtual
from tests.support.media import tensors
from tests.support.parts import (
    Boom,
    assert_balanced,
    delay,
    same,
    then_failing,
    then_silent,
    ticking,
)


def named(name, items):
    return Source(items).configure(name=name)


async def test_batcher_emits_the_short_last_batch_and_unbatch_undoes_it():
    assert await (Source(range(5)) | Batcher(2)).collect() == [[0, 1], [2, 3], [4]]
    stats = await (Source(range(50)) | Batcher(4) | Batcher(3) | Unbatch() | Unbatch()).run()
    assert stats["consumer"].consumed == 50
    assert_balanced(stats, "Source")
    with pytest.raises(InputError, match="needs a batch, not int"):
        await (Source([1]) | Unbatch()).run()


@virtual
async def test_the_batch_timeout_runs_while_the_stage_is_blocked():
    async with (Inlet() | Batcher(100, timeout=10) | Buffer(1)).open() as run:
        await run.send(0)
        await anyio.sleep(9)
        await run.send(1)
        assert (await anext(run), anyio.current_time()) == ([0, 1], 10)


async def test_zip_pairs_frames_and_carries_the_rest_forward():
    left, right = Source(range(7)) | Batcher(3), Source("abcdefghij") | Batcher(2)
    assert await Zip(left, right).collect() == [
        ([0, 1], ["a", "b"]),
        ([2], ["c"]),
        ([3], ["d"]),
        ([4, 5], ["e", "f"]),
        ([6], ["g"]),
    ]
    assert (await (Zip(left, right) | Unbatch()).collect())[4] == (4, "e")
    assert (await Zip(left, Source("xy")).collect()) == [([0], "x"), ([1], "y")]


@virtual
async def test_zip_ends_with_the_shortest_though_the_other_is_silent():
    assert await Zip(Source(then_silent([1, 2])), Source("a")).collect() == [(1, "a")]


@virtual
async def test_a_silent_input_of_a_zip_does_not_hide_anothers_error():
    with pytest.raises(Boom):
        await Zip(Source(then_failing([1, 2])), Source(then_silent([]))).run()
    assert anyio.current_time() < 1


@virtual
async def test_take_stops_its_source_and_an_error_beyond_it_is_only_logged(caplog):
    assert await (Source(range(10**12)) | Take(3)).collect() == [0, 1, 2]
    assert await (Source(then_silent([])) | Take(0)).collect() == []
    assert await (Source(then_failing(range(5))) | delay(1) | Take(2)).collect() == [0, 1]
    assert "Boom" in caplog.text
    with pytest.raises(Boom):
        await (Source(then_failing(range(5))) | Take(6)).run()


@virtual
async def test_throttle_spaces_items_and_saves_up_no_burst():
    async def bursts():
        for burst in ("ab", "cd"):
            for item in burst:
                yield item
            await anyio.sleep(10)

    async with (Source(bursts) | Throttle(4)).open() as run:
        assert [anyio.current_time() async for _ in run] == [0, 0.25, 10, 10.25]


@virtual
async def test_merge_is_fair_and_a_silent_source_holds_up_no_other():
    merged = Merge(Source(["a"] * 300), Source(then_silent([])), Source(["b"] * 300)) | delay(1)
    text = "".join(await (merged | Take(400)).collect())
    assert abs(text.count("a") - text.count("b")) <= 16
    assert text[100:110] in ("ababababab", "bababababa")


@virtual
async def test_a_reduction_emits_as_each_source_ends():
    merged = Merge(named("slow", ticking(range(9))), named("quick", ticking([10, 20])))
    pipeline = merged | Batcher(4) | Reduce(lambda seen, batch: seen + batch, [])
    async with pipeline.open() as run:
        assert [(r.source, r.value, r.error, anyio.current_time()) async for r in run] == [
            ("quick", [10, 20], None, 2),
            ("slow", list(range(9)), None, 9),
        ]


async def test_each_source_reduces_into_its_own_copy():
    def append(seen, item):
        seen.append(item)
        return seen

    results = await (Merge(Source([1]), Source([2])) | Reduce(append, [])).collect()
    assert {(r.source, *r.value) for r in results} == {("Source", 1), ("Source#2", 2)}
    assert await (Source([3, 4]) | Reduce(append, [])).collect() == [Reduced("Source", [3, 4])]


@pytest.mark.parametrize(
    ("size", "step", "expected", "filtered"),
    [
        (3, 1, ["abc", "bcd", "cde", "def"], 0),
        (3, 2, ["abc", "cde"], 1),
        (2, 3, ["ab", "de"], 2),
        (7, 1, [], 6),
    ],
)
async def test_windows_never_mix_sources(size, step, expected, filtered):
    async with (Merge(Source("abcdef"), Source("ABCDEF")) | Window(size, step=step)).open() as run:
        windows = ["".join(window) async for window in run]
    assert [w for w in windows if w.islower()] == expected
    assert [w.lower() for w in windows if not w.islower()] == expected
    assert (run.stats()["Window"].filtered, run.stats()["Window"].in_flight) == (2 * filtered, 0)


async def test_windows_slide_over_frames_not_batches():
    batch = tensors(np.zeros((5, 1, 1, 1)))
    windows = await (Source([batch[:3], batch[3:]]) | Window(4)).collect()
    assert [[row.infos[0].index for row in window] for window in windows] == [
        [0, 1, 2, 3],
        [1, 2, 3, 4],
    ]
    assert not windows[0][1].array.flags.writeable


@pytest.mark.parametrize(
    ("overflow", "kept"),
    [("drop_oldest", [97, 98, 99]), ("drop_newest", [0, 1, 2]), ("block", list(range(100)))],
)
@pytest.mark.parametrize("limits", [{"size": 3}, {"size": 50, "max_bytes": 3500}], ids=str)
@virtual
async def test_buffer_policies_by_items_and_bytes_never_drop_the_error(overflow, kept, limits):
    items = then_failing(np.full(1000, n, np.uint8) for n in range(100))
    seen = []
    async with (Source(items) | Buffer(**limits, overflow=overflow)).open() as run:
        await settle()
        assert run.stats()["Buffer"].in_flight <= (20 if overflow == "block" else 3)
        with pytest.raises(Boom):  # noqa: PT012
            async for item in run:
                seen.append(item[0])
    assert seen == kept
    assert run.stats()["Buffer"].dropped == 100 - len(kept)
    assert_balanced(run.stats(), "Source")


@virtual
async def test_a_dropping_buffer_keeps_the_ends_of_sources():
    merged = Merge(named("short", ticking([1], 0.5)), named("long", ticking([1] * 99)))
    pipeline = merged | Buffer(1, overflow="drop_oldest") | delay(10) | Reduce(max, 0)
    async with pipeline.open() as run:
        assert ((await anext(run)).source, anyio.current_time()) == ("short", 10.5)


@virtual
async def test_a_slow_stage_after_a_dropping_buffer_gets_the_newest_item():
    pipeline = Source(ticking(range(1, 51))) | Buffer(1, overflow="drop_oldest") | delay(10.1)
    assert await pipeline.collect() == [1, 11, 21, 31, 41, 50]


async def test_an_item_larger_than_the_buffer_still_passes():
    assert await (
        Source([bytes(99)] * 2) | Buffer(5, max_bytes=10) | Map(same) | Map(len)
    ).collect() == [99, 99]
