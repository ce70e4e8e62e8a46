import tracemalloc

import anyio
import numpy as np
import pytest

from stages import Format, Resize
from streamkit import ArgumentError, Device, Map, Source, UsageError
from streamkit.testing import assert_no_leaks
from tests.support.media import flat_frame


async def test_memory_is_reused_only_when_its_last_view_is_gone():
    device = Device()

    async def fresh():
        return (await device.allocate(4096)).view((4096,), np.uint8)

    view = await fresh()
    place, corner = view.ctypes.data, memoryview(view.reshape(64, 64)[1:].T[2])
    del view
    other = await fresh()
    assert (place % 64, device.stats().memory) == (0, 8192)
    assert other.ctypes.data != place
    del corner
    assert device.stats().memory == 4096
    assert (await fresh()).ctypes.data == place


async def test_a_large_array_starts_on_a_huge_page():
    (array,) = await Device().empty(((8, 3, 224, 224), np.float32))
    assert array.ctypes.data % 2**21 == 0


async def test_a_buffer_checks_its_use():
    buffer = await Device().allocate(16)
    with pytest.raises(ArgumentError, match="does not fit in 16 bytes"):
        buffer.view((4,), np.float32, offset=4)
    buffer.flush()
    buffer.invalidate()
    buffer.free()
    with pytest.raises(UsageError, match="has been freed"):
        buffer.free()


async def test_keeping_every_result_corrupts_none_and_dropping_them_frees_all():
    device = Device()
    frames = [flat_frame(16, 16, level, color_range="full") for level in range(200)]
    pipeline = Source(frames) | Resize(8, 8, batch_size=2) | Format(dtype="uint8")
    async with assert_no_leaks(device):
        async with pipeline.open(device) as run:
            corners = [batch.array[:, 0, 0, 0] async for batch in run]
        assert np.concatenate(corners).tolist() == list(range(200))
        del corners
    async with assert_no_leaks(device), pipeline.open(device) as run:
        await anext(run)


@pytest.mark.parametrize(("spare", "kept"), [(0, 0), (2_500_000, 2), (100_000_000, 40)])
def test_spare_memory_outlasts_a_run_up_to_its_size(spare, kept):
    device = Device(spare_memory=spare)

    async def hold_and_drop(_):
        buffers = [await device.allocate(1_000_000) for _ in range(40)]
        return len(buffers)

    tracemalloc.start()
    try:
        for _ in range(2):
            anyio.run((Source([0]) | Map(hold_and_drop)).run, device)
        assert tracemalloc.get_traced_memory()[0] // 1_000_000 == kept
    finally:
        tracemalloc.stop()
