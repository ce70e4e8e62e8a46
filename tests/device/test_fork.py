"""A forked child can use its parent's device, whatever that was doing. A hang is a timeout."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

PROGRAM = """
import contextlib, dataclasses, os, signal, sys, threading
import anyio
from streamkit import Device, Profile, Source, Stage
from tests.support.parts import Gate

profile, state, backend = sys.argv[1:]
if profile != "host":
    profile = dataclasses.replace(Profile.named(profile), cores=1, memory=10_000)
device, gate = Device(profile, threads=1), Gate()
queue = device.queue()

class Kernel(Stage):
    input_memory = "device"

    def __init__(self, fn):
        self.fn = fn

    async def work(self, context):
        async def apply(n):
            buffer = await context.device.allocate(6000)
            return await context.queue.run(self.fn, n)

        await context.map(apply)

def doubled():
    pipeline = Source([1, 2, 3]) | Kernel(lambda n: 2 * n).configure(queue=queue)
    return anyio.run(pipeline.collect, device, backend=backend)

def hold_every_lock():
    memory = device._memory
    with device._executor._lock, device._pool._lock, memory._lock if memory else threading.Lock():
        gate()

with contextlib.ExitStack() as stack:
    if state == "idle":
        anyio.run(queue.run, abs, 1)
    elif state == "busy":
        pipeline = Source([1]) | Kernel(gate).configure(queue=queue)
        stack.enter_context(pipeline.open_blocking(device))
        gate.reached.wait()
    else:
        threading.Thread(target=hold_every_lock).start()
        gate.reached.wait()
    if (child := os.fork()) == 0:
        signal.alarm(30)
        print("child", doubled(), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
    gate.opened.set()
print("parent", doubled())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("state", ["idle", "busy", "locked"])
@pytest.mark.parametrize(("profile", "backend"), [("host", "asyncio"), ("mlu", "trio")])
def test_a_child_runs_on_its_parents_device_and_queue(profile, state, backend):
    command = [sys.executable, "-c", PROGRAM, profile, state, backend]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.stdout == "child [2, 4, 6]\nparent [2, 4, 6]\n", result.stderr
