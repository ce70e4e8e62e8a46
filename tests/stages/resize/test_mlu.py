import anyio
import numpy as np
import pytest

from stages import MluResize, ResizeAttr
from streamkit import ArgumentError, ClosedError, Device, InputError, UsageError
from tests.support import reference
from tests.support.media import flat_frame, noise_frame
from tests.support.parts import Gate
from tests.support.reference import largest_error

SMALL = {"src_w": 16, "src_h": 8, "dst_w": 6, "dst_h": 4, "batch_size": 4}


async def add(op, *levels, **keywords):
    for level in levels:
        frame = flat_frame(16, 8, level)
        await op.batch_up(frame.y, frame.uv, **keywords)


def levels(output):
    return output[0][:, 0, 0].tolist()


async def test_whole_batches_come_out_oldest_first_and_a_short_one_is_flushed():
    async with MluResize(ResizeAttr(**SMALL)) as op:
        await add(op, *range(6))
        assert op.last_error is None
        assert levels(await op.sync_one_output()) == [0, 1, 2, 3]
        with pytest.raises(UsageError, match="needs 4 frames, and 2 are pending") as short:
            await op.sync_one_output()
        await add(op, 6, 7, 8)
        assert levels(await op.sync_one_output()) == [4, 5, 6, 7]
        assert levels(await op.flush()) == [8]
        assert [plane.shape for plane in await op.flush()] == [(0, 4, 6), (0, 2, 6)]
        assert (op.last_error, op.attr, op.pending) == (short.value, ResizeAttr(**SMALL), 0)


@pytest.mark.parametrize(("source", "target"), [((854, 480), (352, 288)), ((5, 5), (12, 9))])
@pytest.mark.parametrize("form", ["bytes", "padded rows", "views"])
async def test_the_default_filter_is_two_tap_at_any_stride(source, target, form):
    frame = noise_frame(*source)
    y, uv = (
        np.pad(plane, ((0, 0), (0, n - plane.shape[1])))
        for plane, n in ((frame.y, 864), (frame.uv, 896))
    )
    planes = {
        "bytes": (y.tobytes(), uv.tobytes()),
        "padded rows": (y, uv),
        "views": (frame.y, frame.uv),
    }
    sizes = dict(zip(["src_w", "src_h", "dst_w", "dst_h"], source + target, strict=True))
    async with MluResize(ResizeAttr(**sizes, src_stride_y=864, src_stride_uv=896)) as op:
        await op.batch_up(*planes[form])
        actual = await op.sync_one_output()
    expected = reference.resize(frame.y, frame.uv, *target, antialias=False)
    assert max(largest_error(a[0], e) for a, e in zip(actual, expected, strict=True)) < 1


async def test_output_goes_into_the_callers_flat_buffers():
    attr = ResizeAttr(src_w=16, src_h=8, dst_w=352, dst_h=288, batch_size=16)
    y, uv = np.zeros(1622016, np.uint8), np.zeros(811008 + 1, np.uint8)
    async with MluResize(attr) as op:
        await add(op, *range(1, 17))
        with pytest.raises(InputError, match="overlap"):
            await op.sync_one_output(y, y[101376:])
        with pytest.raises(InputError, match="at least 811008 bytes"):
            await op.sync_one_output(y, uv[2:])
        with pytest.raises(InputError, match="output uv"):
            await op.sync_one_output(y)
        assert np.shares_memory((await op.sync_one_output(y, uv))[0], y)
    assert np.array_equal(y, np.arange(1, 17).repeat(101376))
    assert ({*uv[:-1]}, uv[-1]) == ({128}, 0)


async def test_the_fifo_is_bounded_and_can_make_a_producer_wait():
    async with MluResize(ResizeAttr(**SMALL), max_pending=4) as op:
        await add(op, 0, 1, 2, 3)
        with pytest.raises(UsageError, match="full with 4 frames"):
            await add(op, 4)
        seen = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: add(op, *range(4, 20), wait=True))
            for _ in range(5):
                assert op.pending <= 4
                seen += levels(await op.sync_one_output(wait=True))
        assert seen == list(range(20))


async def test_a_cancelled_output_keeps_its_frames_and_follows_the_shared_queue():
    gate = Gate()
    async with Device().queue() as queue, MluResize(ResizeAttr(**SMALL), queue=queue) as op:
        await queue.launch(gate)
        await add(op, 1, 2, 3, 4)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(op.sync_one_output)
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
        assert op.pending == 4
        gate.opened.set()
        assert levels(await op.sync_one_output()) == [1, 2, 3, 4]


async def test_only_queues_that_it_owns_are_closed():
    shared, exclusive = Device().queue(), Device().queue()
    op = MluResize(ResizeAttr(**SMALL))
    own = op.queue
    await op.set_queue(own, exclusive=True)
    assert not own.closed
    await op.set_queue(shared)
    assert (own.closed, op.queue) == (True, shared)
    await op.set_queue(exclusive, exclusive=True)
    await add(op, 9)
    assert levels(await op.flush()) == [9]
    await op.destroy()
    assert (shared.closed, exclusive.closed) == (False, True)
    with pytest.raises(ClosedError):
        MluResize(ResizeAttr(**SMALL), queue=exclusive)


async def test_destroy_twice_drops_frames_and_wakes_waiters():
    op = MluResize(ResizeAttr(**SMALL))
    await add(op, 1)

    async def wait_for_a_batch():
        with pytest.raises(ClosedError, match="destroyed"):
            await op.sync_one_output(wait=True)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait_for_a_batch)
        await anyio.wait_all_tasks_blocked()
        await op.destroy()
        await op.destroy()
    assert op.pending == 0
    with pytest.raises(ClosedError):
        await add(op, 1)


@pytest.mark.parametrize("y", [bytes(127), np.zeros((8, 15), np.uint8), np.zeros((8, 16)), None])
async def test_a_plane_of_the_wrong_size_is_refused(y):
    async with MluResize(ResizeAttr(**SMALL)) as op:
        with pytest.raises(InputError, match="y must be uint8, with 8 rows of 16"):
            await op.batch_up(y, bytes(64))
        assert (op.pending, type(op.last_error)) == (0, InputError)


@pytest.mark.parametrize(
    "bad",
    [
        {"core": 2},
        {"dst_w": 0},
        {"src_h": -2},
        {"src_stride_y": 15},
        {"src_stride_uv": 8},
        {"batch_size": 0},
        {"channel_id": 4},
    ],
    ids=str,
)
def test_attributes_are_validated(bad):
    with pytest.raises(ArgumentError, match=rf"^ResizeAttr: {next(iter(bad))} must"):
        ResizeAttr(**SMALL | bad)
