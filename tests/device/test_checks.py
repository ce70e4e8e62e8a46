"""Each check has a deliberately wrong stage, and the same stage mended."""

import dataclasses
import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from stages import Format, Resize
from streamkit import Device, DeviceCheckError, Merge, Profile, Source, Stage
from tests.support.media import noise_frame
from tests.support.parts import until

ALL, MAPPED, UNMAPPED = ["mlu", "ascend", "fpga", "npu"], ["fpga", "npu"], ["mlu", "ascend"]


class Scratch(Stage):
    """Runs `body(context, buffer, array, wrong)` on a fresh buffer of 16 floats."""

    input_memory = "device"

    def __init__(self, body, wrong):
        self.body, self.wrong = body, wrong

    async def work(self, context):
        async def use(item):
            buffer = await context.device.allocate(64, name="scratch")
            return await self.body(context, buffer, buffer.view((16,), "f4"), self.wrong)

        await context.map(use)


def ones(array):
    array[:] = 1


def total(array):
    return float(array.sum())


async def flush(context, buffer, array, wrong):
    array[:] = 1
    if not wrong:
        buffer.flush()
    return await context.queue.run(total, array)


async def invalidate(context, buffer, array, wrong):
    await context.queue.run(ones, array, writes=array)
    if not wrong:
        buffer.invalidate()
    return total(array)


async def host_access(context, buffer, array, wrong):
    await context.queue.run(ones, array, writes=array)
    return total(array if wrong else await context.queue.download(array))


async def use_after_free(context, buffer, array, wrong):
    await context.queue.run(ones, array, writes=array)
    if wrong:
        buffer.free()
    return await context.queue.run(total, array)


async def early_free(context, buffer, array, wrong):
    await context.queue.launch(ones, array, writes=array)
    event = await context.queue.launch(total, array)
    await until(lambda: event.done)  # lucky timing, which is no synchronisation
    if not wrong:
        await context.queue.synchronize()
    buffer.free()
    return await event


async def double_free(context, buffer, array, wrong):
    for _ in range(1 + wrong):
        buffer.free()
    return 16


def overrun(step):
    async def body(context, buffer, array, wrong):
        def spill(array):
            as_strided(array[::step], (16 + wrong,), (4 * step,))[:] = 1

        await context.queue.run(spill, array, writes=array)
        return await context.queue.run(total, array)

    return body


def overrun_into_neighbour(number, step):
    async def body(context, buffer, array, wrong):
        def spill(array):
            as_strided(array[::step], (16 + wrong,), (4 * step,))[:] = 1

        pair = await context.device.empty(((16,), "f4"), ((16,), "f4"))
        await context.queue.run(spill, pair[number], writes=pair[number])
        return await context.queue.run(total, pair[number])

    return body


async def unwritten(context, buffer, array, wrong):
    await context.queue.run(lambda a: ones(a[: 12 if wrong else 16]), array, writes=array)
    await context.queue.run(total, array[:12])
    await context.queue.launch(total, array)  # nobody looks at its result
    await context.queue.synchronize()
    return 16


async def race(context, buffer, array, wrong):
    written = await context.queue.launch(ones, array, writes=array)
    await until(lambda: written.done)
    async with context.device.queue("other") as other:
        return await (await other.launch(total, array, after=[] if wrong else [written]))


async def overlapping_writes(context, buffer, array, wrong):
    low, high = array[:8], array[8 - wrong :]
    await context.queue.launch(ones, low, writes=low)
    async with context.device.queue("other") as other:
        await other.run(ones, high, writes=high)
    return await context.queue.run(total, array)


async def host_race(context, buffer, array, wrong):
    array[:] = 1
    buffer.flush()
    event = await context.queue.launch(total, array)
    if not wrong:
        await event
    array[:] = 2
    return await event


async def offset(context, buffer, array, wrong):
    return 2 * len(buffer.view((8,), "f4", offset=4 * wrong))


async def rows(context, buffer, array, wrong):
    (plane,) = [buffer.view((2, 8), "u1")] if wrong else await context.device.empty(((2, 8), "u1"))
    await context.queue.run(ones, plane, writes=plane)
    return await context.queue.run(total, plane)


KEPT = []


async def leak(context, buffer, array, wrong):
    KEPT[:] = [array] * wrong
    return 16


CASES = [
    (flush, MAPPED, "missing flush", "the launch of total .* follows the host's write"),
    (invalidate, MAPPED, "missing invalidate", "the host's read .* follows the launch of ones"),
    (host_access, UNMAPPED, "host access", "the host's read .* the allocation"),
    (use_after_free, ALL, "use after free", "the launch of total .* follows the free"),
    (early_free, ALL, "use after free", "the free .* did not wait for the launch of ones"),
    (double_free, ALL, "double free", "the free .* follows the free"),
    (overrun(1), ALL, "out of bounds", "the launch of spill .* past the end of what the alloc"),
    (overrun(-1), ALL, "out of bounds", "the launch of spill .* before the start"),
    (unwritten, ALL, "unwritten read", r"the launch of total .* element \(12,\).* the allocation"),
    (race, ALL, "race", "total on queue 'other' .* after the launch of ones on queue 'Scratch'"),
    (overlapping_writes, ALL, "race", "ones on queue 'other' .* after the launch of ones"),
    (host_race, MAPPED, "race", "the host's write .* after the launch of total"),
    (offset, ALL, "alignment", "the view .* the allocation .* an offset of 4"),
    (rows, UNMAPPED, "alignment", "the launch of ones .* rows 8 bytes apart"),
    (leak, ALL, "leak", "the close of the run .* the allocation"),
]


@pytest.mark.parametrize(
    ("body", "profile", "check", "operations"),
    [(body, name, *rest) for body, names, *rest in CASES for name in names],
)
async def test_a_wrong_stage_is_caught_under_any_policy(body, profile, check, operations):
    right = Source([0]) | Scratch(body, wrong=False)
    assert await right.collect(Device(profile)) == await right.collect() == [16]
    wrong = Source([0]) | Scratch(body, wrong=True).configure(on_error="skip", retries=2)
    for pipeline in (wrong, Merge(wrong, on_error="skip")):
        with pytest.raises(DeviceCheckError, match=operations) as caught:
            await pipeline.run(Device(profile))
        assert caught.value.check == check
        assert "buffer 'scratch' (64 bytes)" in str(caught.value)
        assert "by 'Scratch'" in str(caught.value)
        places = re.findall(r"test_checks\.py:\d+", str(caught.value))
        assert len(places) == (1 if check == "leak" else 2)
        assert re.search(r"\. [A-Z][a-z]+ .*\.$", str(caught.value)), "it must end with a fix"


@pytest.mark.parametrize("profile", ALL)
@pytest.mark.parametrize(("number", "step"), [(0, 1), (1, -1)])
async def test_an_overrun_into_the_next_array_of_a_buffer_is_caught(profile, number, step):
    body = overrun_into_neighbour(number, step)
    assert await (Source([0]) | Scratch(body, wrong=False)).collect(Device(profile)) == [16]
    with pytest.raises(DeviceCheckError, match=r"spill .*py:\d+ wrote .* of array \d of .*py:\d+"):
        await (Source([0]) | Scratch(body, wrong=True)).run(Device(profile))


class Model(Stage):
    input_memory = "device"

    async def work(self, context):
        await context.map(lambda batch: batch.array.shape)


async def test_the_fpga_wants_its_channels_padded():
    small = Source([noise_frame(8, 8)]) | Resize(4, 4)
    assert await (small | Format(align="fpga") | Model()).collect(Device("fpga")) == [(1, 4, 4, 16)]
    with pytest.raises(DeviceCheckError, match=r"by 'Model'.* 3 channels .* padded to 16"):
        await (small | Format() | Model()).run(Device("fpga"))
    fours = dataclasses.replace(Profile.named("mlu"), channel_alignment=4)
    assert await (small | Format(align=4) | Model()).collect(Device(fours)) == [(1, 4, 4, 4)]


@pytest.mark.parametrize(
    "peek",
    [
        np.asarray,
        np.sum,
        list,
        bool,
        lambda a: a[0],
        lambda a: a + 1,
        lambda a: a.tobytes(),
        lambda a: a[[1]],
        lambda a: a.fill(0),
        lambda a: np.add(1, 1, out=a),
        lambda a: np.concatenate([a, a]),
    ],
)
async def test_no_way_of_looking_at_device_memory_goes_unseen(peek):
    async with Device("mlu").queue() as queue:
        array = await queue.upload(np.arange(4.0))
        assert (array[1:].reshape(3, 1).T.shape, array.dtype, array.nbytes) == ((1, 3), float, 32)
        with pytest.raises(DeviceCheckError, match="host access"):
            peek(array)


async def test_a_kernel_cannot_write_what_it_did_not_declare():
    async with Device("mlu").queue() as queue:
        with pytest.raises(ValueError, match="read-only"):
            await queue.run(ones, await queue.upload(np.zeros(4)))
