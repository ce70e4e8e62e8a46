"""The conformance check passes sound back ends, and names the rule that a faulty one breaks."""

import os
import threading

import numpy as np
import pytest

from streamkit import ArgumentError, Device, Map, Source, Stage
from streamkit.testing import check_backend
from tests.support.backends import (
    Card,
    CardArray,
    ExportingArray,
    MappedCard,
    ThreadBoundCard,
    data,
)


def variant(base=Card, **members):
    return type("Variant", (base,), members)


@pytest.mark.parametrize("name", ["host", "mlu", "ascend", "fpga", "npu"])
async def test_the_host_and_the_simulator_conform(name):
    await check_backend(Device(name).backend)


@pytest.mark.parametrize(
    "kind",
    [
        Card,
        ThreadBoundCard,
        MappedCard,
        variant(copies_strided=True),
        variant(array_type=ExportingArray),
    ],
)
async def test_sound_back_ends_conform(kind):
    card = kind()
    await check_backend(card, memory_in_use=card.in_use)
    assert not card.queues


class Faulty:
    """Each method replaces one call of a sound back end."""

    def flat_view(self, memory, shape, dtype, offset, strides):
        return CardArray(Card.view(self, memory, shape, dtype, offset, strides).data.ravel())

    def view_without_offset(self, memory, shape, dtype, offset, strides):
        return Card.view(self, memory, shape, dtype, 0, strides)

    def view_without_strides(self, memory, shape, dtype, offset, strides):
        return Card.view(self, memory, shape, dtype, offset, None)

    def copy_whole_words(self, queue, target, source):
        target, source = (data(a).reshape(-1).view("u1") for a in (target, source))
        return queue.add(np.copyto, target[: len(source) // 4 * 4], source[: len(source) // 4 * 4])

    def copy_only_to_and_from_the_host(self, queue, target, source):
        if isinstance(target, np.ndarray) or isinstance(source, np.ndarray):
            return Card.copy(self, queue, target, source)
        return None

    def allocate_one_block(self, nbytes):
        return vars(self).setdefault("block", np.zeros(100_000, "u1"))

    def allocate_with_a_driver_error(self, nbytes):
        if nbytes > self.profile.memory:
            raise RuntimeError("error -61")
        return Card.allocate(self, nbytes)

    def wait_for_nothing(self, queue, event):
        if event is None:
            Card.wait(self, queue, None)

    def wait_only_for_events(self, queue, event):
        if event is None:
            queue.pending.clear()
        Card.wait(self, queue, event)

    def wait_out_of_order(self, queue, event):
        while queue.pending:
            queue.pending.pop()()

    def launch_nothing(self, queue, launch):
        return None

    def launch_and_hide_errors(self, queue, launch):
        return None if launch.fn.__name__ == "fail" else NotImplemented


class WrongExport(ExportingArray):
    def __dlpack__(self, **options):
        return self.data[::-1].copy().__dlpack__(**options)


def nothing(self, *_):
    pass


FAULTS = {
    "shape, dtype and ndim": variant(view=Faulty.flat_view),
    "start at its offset": variant(view=Faulty.view_without_offset),
    "must honour strides": variant(view=Faulty.view_without_strides, copies_strided=True),
    r"copy back.*uint8 \(1,\)": variant(copy=Faulty.copy_whole_words),
    "between two device arrays": variant(copy=Faulty.copy_only_to_and_from_the_host),
    "must not overlap": variant(allocate=Faulty.allocate_one_block, free=nothing),
    "must raise `DeviceMemoryError`.*-61": variant(allocate=Faulty.allocate_with_a_driver_error),
    "once `wait` has returned": variant(wait=Faulty.wait_for_nothing),
    "must wait for all of it": variant(wait=Faulty.wait_only_for_events),
    "run its work in order": variant(wait=Faulty.wait_out_of_order),
    "unless `pins_queues`.*invalid context": variant(ThreadBoundCard, pins_queues=False),
    "what the host wrote": variant(MappedCard, flush=nothing),
    "what the device wrote": variant(MappedCard, invalidate=nothing),
    "export its own values": variant(array_type=WrongExport),
    "must run its function": variant(launch=Faulty.launch_nothing),
    "the error was lost": variant(launch=Faulty.launch_and_hide_errors),
    "must give the memory back": variant(free=nothing),
}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("rule", FAULTS)
async def test_a_planted_fault_is_found(rule):
    card = FAULTS[rule]()
    with pytest.raises(AssertionError, match=f"^Variant breaks a rule.*{rule}"):
        await check_backend(card, memory_in_use=card.in_use)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="descriptors cannot be listed here")
async def test_a_queue_that_is_not_destroyed_is_found():
    descriptors = []

    def open_queue(self, name):
        descriptors.extend(os.pipe())
        return Card.open_queue(self, name)

    with pytest.raises(AssertionError, match=r"Leaving a run early.*left behind: descriptor"):
        await check_backend(variant(open_queue=open_queue)())
    for descriptor in descriptors:
        os.close(descriptor)


async def test_a_call_that_hangs_is_found():
    released = threading.Event()
    with pytest.raises(AssertionError, match=r"no answer in 0\.01 s"):
        await check_backend(variant(wait=lambda *_: released.wait())(), timeout=0.01)
    released.set()


class Halve(Stage):
    input_memory = "device"

    async def work(self, context):
        async def halve(array):
            (out,) = await context.device.empty((array.shape, array.dtype))
            await context.queue.run(np.divide, array, 2, out, writes=out, kernel="Halve")
            return out

        await context.map(halve)


async def test_kernels_are_held_to_the_hosts_results():
    def card(factor):
        def halve(queue, launch):
            return queue.add(np.multiply, launch.args[0].data, factor, launch.writes[0].data)

        return variant(kernels={"Halve": halve})()

    pipeline = Source([np.arange(5.0)]) | Halve()
    await check_backend(card(0.5), [pipeline])
    await check_backend(card(0.501), [pipeline], tolerance=0.01)
    with pytest.raises(
        AssertionError, match=r"Pipeline 0 .* result 0 has 0.501 at \(1,\), not 0.5"
    ):
        await check_backend(card(0.501), [pipeline])
    with pytest.raises(AssertionError, match=r"The kernels \['Halve'\] never ran"):
        await check_backend(card(0.5), [Source([1]) | Map(abs)])


async def test_bad_arguments_are_refused():
    for arguments in [(Card,), (Card(), [3])]:
        with pytest.raises(ArgumentError, match=r"^check_backend: needs"):
            await check_backend(*arguments)
