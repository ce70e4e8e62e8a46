import contextvars
import threading

import anyio
import pytest

from streamkit import ArgumentError, ClosedError, Device, Faults
from tests.support.parts import Boom, Gate, fails_on, until


async def test_work_runs_in_order_off_the_loop_with_the_callers_context():
    variable, seen = contextvars.ContextVar("variable"), []
    async with Device().queue(depth=4) as queue:
        for n in range(200):
            variable.set(n)
            await queue.launch(lambda: seen.append(variable.get()))
        await queue.synchronize()
        assert await queue.run(threading.get_ident) != threading.get_ident()
    assert seen == list(range(200))


async def test_an_error_stays_with_its_event():
    async with Device().queue() as queue:
        bad = await queue.launch(fails_on(1, blocking=True), 1)
        assert await queue.run(abs, -2) == 2
        assert bad.done
        with pytest.raises(Boom):
            await bad


async def test_a_full_queue_makes_launch_wait_and_a_cancelled_launch_queues_nothing():
    gate, seen = Gate(), []
    async with Device().queue(depth=2) as queue:
        await queue.launch(gate)
        await queue.launch(seen.append, 1)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(queue.launch, seen.append, 2)
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
        gate.opened.set()
        await queue.run(seen.append, 3)
    assert seen == [1, 3]


@pytest.mark.parametrize("one_device", [True, False])
async def test_events_order_one_queue_against_another(one_device):
    device, gate, seen = Device(threads=4), Gate(), []
    async with device.queue() as first, (device if one_device else Device()).queue() as second:
        event = await first.launch(lambda: seen.append(gate("first")))
        await second.run(seen.append, "free")
        await second.launch(seen.append, "held", after=[event])
        await second.launch(seen.append, "behind it")
        await until(gate.reached.is_set)
        gate.opened.set()
        await second.synchronize()
    assert seen == ["free", "first", "held", "behind it"]


async def test_the_budget_binds_only_kernel_queues():
    device, gate = Device(threads=1), Gate()
    async with device.queue() as a, device.queue() as b, device.queue(kernels=False) as free:
        await a.launch(gate)
        waiting = await b.launch(gate.opened.is_set)
        assert await free.run(abs, -1) == 1
        gate.opened.set()
        assert await waiting is True


async def test_many_queues_share_few_threads():
    device = Device(threads=2)
    queues = [device.queue() for _ in range(30)]
    events = [await queue.launch(threading.get_ident) for queue in queues]
    assert len({await event for event in events}) <= 2
    for queue in queues:
        await queue.aclose()


async def test_closing_withdraws_waiting_work_and_runs_deferred_calls_last():
    queue, gate, seen = Device().queue(), Gate(), []
    queue.defer(lambda: seen.append("outer"))
    queue.defer(lambda: seen.append("inner"))
    await queue.launch(lambda: seen.append(gate("running")))
    never = await queue.launch(seen.append, "waiting")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(queue.aclose)
        with pytest.raises(ClosedError, match="withdrawn"):
            await never
        gate.opened.set()
    await queue.aclose()
    assert seen == ["running", "inner", "outer"]
    with pytest.raises(ClosedError, match="is closed"):
        await queue.run(print)


async def test_a_stuck_call_cleans_up_after_itself_and_holds_up_no_later_work():
    gate, cleaned = Gate(), threading.Event()
    async with Device(threads=1).queue() as queue:
        handle = queue.share()
        handle.defer(cleaned.set)
        await handle.launch(gate)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await handle.aclose()
        assert await queue.run(abs, -1) == 1
        assert not cleaned.is_set()
        gate.opened.set()
        await until(cleaned.is_set)


async def test_a_process_out_of_threads_gets_an_error_and_can_go_on(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async with Device(threads=1).queue() as queue:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            with pytest.raises(RuntimeError, match="new thread"):
                await queue.run(abs, -1)
        assert await queue.run(abs, -1) == 1


@pytest.mark.parametrize("bad", [{"profile": "tpu"}, {"threads": 0}, {"clock": 5}], ids=str)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ArgumentError, match=rf"^Device: {next(iter(bad))} must"):
        Device(**bad)


async def test_a_wide_call_takes_its_threads_from_the_budget_and_is_not_overtaken():
    device, gate, order = Device(threads=3), Gate(), []
    async with device.queue() as first, device.queue(kernels=False) as wide, device.queue() as last:
        await first.launch(gate)
        await until(gate.reached.is_set)
        events = [await wide.launch(order.append, "wide", threads=64)]
        events.append(await last.launch(order.append, "narrow"))
        async with device.queue(kernels=False) as free:
            await free.run(order.append, "outside the budget")
        gate.opened.set()
        for event in events:
            await event
    assert order == ["outside the budget", "wide", "narrow"]


@pytest.mark.parametrize("how", [{}, {"threads": 1}], ids=str)
async def test_a_background_call_holds_up_no_other(how):
    device, gate = Device(threads=1), Gate()
    async with device.queue() as behind, device.queue() as urgent:
        await behind.launch(gate, background=True, **how)
        await until(gate.reached.is_set)
        try:
            with anyio.fail_after(10):
                assert await urgent.run(gate.opened.is_set) is False
        finally:
            gate.opened.set()


@pytest.mark.parametrize("how", [{}, {"threads": 0}, {"threads": 1}], ids=str)
async def test_a_background_call_waits_for_an_idle_thread(how):
    device, gate = Device(threads=1), Gate()
    async with device.queue() as urgent, device.queue(kernels=False) as behind:
        await urgent.launch(gate)
        waiting = await behind.launch(gate.opened.is_set, background=True, **how)
        with anyio.move_on_after(0.1):
            await waiting
        gate.opened.set()
        assert await waiting is True


async def test_a_host_devices_profile_makes_another_host_device():
    original = Device(threads=5)
    device = Device(original.profile)
    async with device.queue() as queue:
        await queue.run(abs, 1)
    assert (device.profile, device.threads) == (original.profile, 5)
    assert (repr(device), device.stats().launches) == ("<Device 'host'>", 0)
    assert repr(Device(faults=Faults())) == "<Device 'host', simulated>"
