"""The checks and warnings on the host's arrays, and on work that nobody awaited."""

import inspect
import re
import types
from dataclasses import replace

import anyio
import numpy as np
import pytest

from stages import Concat, Format, Infer, Resize, Synthetic
from streamkit import Cost, Device, DeviceCheckError, Fork, Profile, Source, Stage
from tests.support.backends import Card
from tests.support.parts import Boom, Gate, until


class Copying(Stage):
    """Runs `body(queue, array, host)`, with four ones on the device and four zeros on the host."""

    input_memory = "device"

    def __init__(self, body, concurrency=1):
        self.body, self.concurrency = body, concurrency

    async def work(self, context):
        async def call(array):
            return await self.body(context.queue, array, np.zeros(4))

        await context.map(call, concurrency=self.concurrency)  # named


def pipeline(body, **options):
    return Source([np.ones(4)]) | Copying(body, **options).configure(on_error="skip")


def marked_lines(*functions):
    """Return the numbers of the lines that end in "# named"."""
    return {
        first + n
        for lines, first in map(inspect.getsourcelines, functions)
        for n, line in enumerate(lines)
        if line.endswith("# named\n")
    }


def named_lines(message):
    return {int(line) for line in re.findall(r"test_host_arrays\.py:(\d+)", message)}


async def passes_the_target_on(queue, array, host):
    await queue.copy(host, array)  # named
    return {"values": host[1:]}


async def refills_before_the_wait(queue, array, host):
    event = await queue.copy(array, host)  # named
    await queue.launch(np.sum, array)
    host[:] = 2
    await event  # named


async def refills_and_awaits_a_later_launch(queue, array, host):
    await queue.copy(array, host)  # named
    if host.size:
        host[:] = 2
    await queue.run(np.sum, array)  # named


async def writes_the_target(queue, array, host):
    event = await queue.copy(host, array)  # named
    host[0] = 2
    await event  # named


async def refills_in_the_next_round(queue, array, host):
    for n in range(3):
        host.fill(n)
        await queue.copy(array, host)  # named
    await queue.synchronize()


async def refills_out_of_sight(queue, array, host):
    event = await queue.copy(array, host)  # named
    np.random.default_rng(0).random(out=host)
    await event  # named


async def refills_and_never_waits(queue, array, host):
    async with queue.device.queue() as other:  # named
        await other.copy(array, host)  # named
        np.random.default_rng(0).random(out=host)


async def uploads_the_target_elsewhere(queue, array, host):
    await queue.copy(host, array)  # named
    async with queue.device.queue() as other:
        await other.upload(host)  # named


@pytest.mark.parametrize("profile", ["mlu", "fpga"])
@pytest.mark.parametrize(
    ("body", "action"),
    [
        (passes_the_target_on, "emit"),
        (refills_before_the_wait, "write"),
        (refills_and_awaits_a_later_launch, "write"),
        (writes_the_target, "write"),
        (refills_in_the_next_round, "write"),
        (refills_out_of_sight, "write"),
        (refills_and_never_waits, "write"),
        (uploads_the_target_elsewhere, "not ordered"),
    ],
)
async def test_a_host_array_that_is_used_too_early_is_caught(body, action, profile):
    message = rf"^race: on the host's float64 .*{action}.* the copy .* by 'Copying' .*\. Await "
    with pytest.raises(DeviceCheckError, match=message) as caught:
        await pipeline(body).run(Device(profile))
    helpers = [Copying] if body is passes_the_target_on else []
    assert named_lines(str(caught.value)) == marked_lines(body, *helpers)


@pytest.mark.parametrize(("dtype", "poison"), [("f4", np.nan), ("u1", 0xA5), ("u2", 0xA5A5)])
async def test_a_target_holds_poison_until_its_copy_is_awaited(dtype, poison):
    device, host = Device("mlu"), np.zeros(4, dtype)
    async with device.queue() as queue:
        event = await queue.copy(host, await queue.upload(np.ones(4, dtype)))
        await until(lambda: event._job.done)
        np.testing.assert_array_equal(host, poison)
        await event
    assert host.tolist() == [1] * 4


@pytest.mark.parametrize("how", ["launch", "copy", "host"])
async def test_a_result_that_is_written_again_is_caught_though_it_has_been_read(how):
    class Reusing(Stage):
        input_memory = "device"

        async def work(self, context):
            queue, buffer = context.queue, await context.device.allocate(64)
            out = buffer.view((4,), "f8")
            async for item in context:
                if how == "host":
                    out[:] = 1
                    buffer.flush()
                elif how == "copy":
                    await (await queue.copy(out, item))
                else:
                    await queue.run(np.copyto, out, item, writes=out)
                await context.emit(out[1:])
                await was_read.wait()

    was_read = anyio.Event()
    with pytest.raises(DeviceCheckError, match=r"race: .* writes what the emit by 'Reusing' at"):  # noqa: PT012
        async with (Source([np.ones(4)] * 2) | Reusing()).open(Device("fpga")) as run:
            async for _ in run:
                was_read.set()


async def test_a_stage_may_go_on_writing_the_parts_that_it_has_not_passed_on():
    class Filling(Stage):
        input_memory = "device"

        async def work(self, context):
            rows = iter((await context.device.empty(((3, 8), "f8")))[0])
            async for item in context:
                await context.queue.run(np.copyto, row := next(rows), item, writes=row)
                await context.emit(row)

    rows = await (Source([np.full(8, n) for n in range(3)]) | Filling()).collect(Device("mlu"))
    assert [row[0] for row in rows] == [0, 1, 2]


async def test_a_target_is_not_passed_on_in_any_way():
    class Emitting(Stage):
        async def work(self, context):
            async for item in context:
                await context.queue.copy(host := np.zeros(4), await context.queue.upload(item))
                await context.emit(host)

    for wrong in (pipeline(passes_the_target_on, concurrency=2), Source([np.ones(4)]) | Emitting()):
        with pytest.raises(DeviceCheckError, match=r"the emit .* did not wait for the copy"):
            await wrong.run(Device("mlu"))


async def waits_for_later_work(queue, array, host):
    await queue.copy(host, array)
    size, kept = host.shape[0] * host.itemsize, [host[1:]]
    await queue.run(np.sum, array)
    return host.sum() + size + kept[0][0] - 33


async def waits_in_a_method_of_its_own(queue, array, host):
    model = types.SimpleNamespace(launch=queue.synchronize)
    await queue.copy(host, array)
    await model.launch()
    return host.sum()


async def polls(queue, array, host):
    event = await queue.copy(array, host)
    await until(lambda: event.done)
    host[:] = 1
    await event
    return host.sum()


async def swaps_two_buffers(queue, array, host):
    spare, events = np.zeros(4), []
    for _ in range(3):
        events.append(await queue.copy(array, host))
        host, spare = spare, host
        if len(events) > 1:
            await events[-2]
        host[:] = 1
    await queue.synchronize()
    return host.sum()


async def swaps_by_a_call(queue, array, host):
    buffers = [host, np.ones(4)]
    event = await queue.copy(buffers[0], array)
    buffers.reverse()
    total = buffers[0].sum()
    await event
    return total


async def uses_the_other_half(queue, array, host):
    event = await queue.copy(host[:2], array[:2])
    host[2:] = 1
    await event
    return host.sum()


async def reads_the_source(queue, array, host):
    event = await queue.copy(array, host)
    total = host.sum() + 4
    await event
    return total


async def copies_there_and_back(queue, array, host):
    await queue.copy(host, array)
    await queue.copy(array[::-1], host)
    await (await queue.copy(host, array))
    return host.sum()


async def fills_on_another_queue(queue, array, host):
    gate = Gate()
    async with queue.device.queue(kernels=False) as other:
        filled = await other.launch(lambda: host.fill(gate(1)))
        copied = await queue.copy(array, host, after=[filled])
        gate.opened.set()
        await copied
        copied = await queue.copy(array, host)
        await (await other.launch(lambda: host.fill(2), after=[copied]))
    return await queue.run(np.sum, array)


async def passes_the_event_on_too(queue, array, host):
    return host, await queue.copy(host, array)


@pytest.mark.parametrize(
    "body",
    [
        waits_for_later_work,
        waits_in_a_method_of_its_own,
        polls,
        swaps_two_buffers,
        swaps_by_a_call,
        uses_the_other_half,
        reads_the_source,
        copies_there_and_back,
        fills_on_another_queue,
    ],
)
async def test_a_sound_use_of_a_host_array_passes(body):
    assert await pipeline(body).collect(Device("mlu")) == [4]


async def test_a_target_may_be_passed_on_with_its_event():
    ((host, _),) = await pipeline(passes_the_event_on_too).collect(Device("mlu"))
    assert host.shape == (4,)


async def test_an_awaited_copy_holds_on_to_no_memory():
    device, host = Device("mlu"), np.zeros(4)
    async with device.queue() as queue:
        array = await queue.upload(host)
        event = await queue.copy(host, array)
        await event
        del array
        assert device.stats().memory == 0


@pytest.mark.parametrize("card", ["mlu", "fpga", Card()], ids=["mlu", "fpga", "real"])
async def test_a_host_array_in_a_kernel_gets_one_warning(card, caplog):
    async def body(queue, array, host):
        for _ in range(2):
            await queue.run(np.add, array, host, array, writes=array)  # named

    await pipeline(body).run()
    assert not caplog.messages
    await pipeline(body).run(Device(card))
    (message,) = [text for text in caplog.messages if "host's memory" in text]
    assert re.match(r"A float64 \(4,\) array .* launch of add .* by 'Copying' .*upload", message)
    assert named_lines(message) == marked_lines(body)


async def test_the_built_in_stages_give_no_warning(caplog):
    card = replace(Profile.named("mlu"), kernels={"source": Cost()})
    branch = Resize(8, 8, batch_size=2) | Format()
    model = Infer(lambda x: x, input_shape=(4, 8, 8, 6), input_memory="device")
    job = Synthetic(16, 16, seconds=0.1) | Fork(branch, branch) | Concat() | model
    assert await job.collect(Device(card))
    assert not caplog.messages


def explode(array):
    raise Boom  # named


async def test_a_failed_launch_that_nobody_awaited_gets_a_warning(caplog):
    async def body(queue, array, host):
        await queue.launch(explode, array)  # named
        await queue.synchronize()

    await pipeline(body).run(Device("mlu"))
    (message,) = caplog.messages
    assert re.match(r"Nobody awaited the launch of explode .* by 'Copying' .*Boom.*Await", message)
    assert named_lines(message) == marked_lines(body, explode)


async def test_a_failure_that_is_awaited_late_gets_no_warning(caplog):
    async with Device("mlu").queue() as queue:
        array = await queue.upload(np.ones(4))
        event = await queue.launch(explode, array)
        with pytest.raises(Boom):
            await queue.run(explode, array)
    with pytest.raises(Boom):
        await event
    del event
    assert not caplog.messages
