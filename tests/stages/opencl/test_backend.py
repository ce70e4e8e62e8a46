"""The back end's set-up, its failures and what it leaves behind."""

import os
import subprocess
import sys

import numpy as np
import pytest

from stages import Format, Resize, Synthetic
from stages.opencl import OpenCLBackend
from streamkit import (
    ArgumentError,
    Device,
    DeviceCopyError,
    DeviceError,
    DeviceLaunchError,
    DeviceMemoryError,
)
from tests.support import ROOT

JOB = Synthetic(64, 48, seconds=60) | Resize(16, 16, batch_size=4) | Format()


def run_python(program, **environment):
    command = [sys.executable, "-c", program]
    how = {"cwd": ROOT, "env": os.environ | environment, "timeout": 60}
    return subprocess.run(command, capture_output=True, text=True, **how)


def test_a_device_is_chosen_by_name_or_given(cl, backend):
    (chosen,) = backend.context.devices
    assert Device("opencl").backend.context.devices == [chosen]
    assert OpenCLBackend(chosen.name.upper()).context.devices[0].name == chosen.name
    assert OpenCLBackend(chosen).profile.memory == chosen.global_mem_size
    with pytest.raises(DeviceError, match="no OpenCL device has 'abacus' in its name; there are"):
        OpenCLBackend("abacus")
    for wrong in ({"device": 0}, {"memory": 0}, {"memory": 1 << 60}):
        with pytest.raises(ArgumentError, match=f"OpenCLBackend: {next(iter(wrong))} must be"):
            OpenCLBackend(**wrong)


def test_without_pyopencl_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(ImportError, match="extra 'opencl'"):
        Device("opencl")


def test_without_a_driver_the_error_says_where_to_get_one(cl, tmp_path):
    program = "import streamkit; streamkit.Device('opencl')"
    result = run_python(program, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert "DeviceError: no OpenCL driver with a device was found; install" in result.stderr


def test_a_forked_child_is_refused_where_it_would_hang(cl):
    program = """
import anyio, os, stages, streamkit
device = streamkit.Device("opencl")
job = stages.Synthetic(8, 8, seconds=0.1) | stages.Format()
if not os.fork():
    for attempt in (lambda: anyio.run(job.run, device), lambda: streamkit.Device("opencl")):
        try:
            attempt()
        except streamkit.DeviceError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(program).stdout.count("OpenCL cannot be used in a process that was fork") == 2


async def test_leaving_early_frees_everything(device):
    async with JOB.open(device) as run:
        await anext(run)
    assert device.stats().peak_memory > 0
    assert device.stats().memory == 0


async def test_a_small_memory_holds_the_source_back_and_a_smaller_one_is_an_error(backend):
    job = Synthetic(64, 48, seconds=2) | Resize(16, 16, batch_size=4) | Format()
    device = Device(OpenCLBackend(memory=40_000))
    assert sum(map(len, await job.collect(device))) == sum(map(len, await job.collect()))
    assert device.stats().peak_memory <= 40_000
    with pytest.raises(DeviceMemoryError, match=r"'Resize' can never fit.* has 40,000 bytes"):
        await (Synthetic(640, 480, seconds=1) | Resize(16, 16)).run(device)
    assert device.stats().memory == 0


async def test_a_buffer_larger_than_the_driver_allows_is_an_error(device, monkeypatch):
    monkeypatch.setattr(device.backend, "_largest_buffer", 1000)
    with pytest.raises(DeviceMemoryError, match=r"may have at most 1,000\. Use smaller batches"):
        await JOB.run(device)


@pytest.mark.parametrize(
    ("call", "status", "expected"),
    [
        ("Buffer", "OUT_OF_RESOURCES", DeviceMemoryError),
        ("CommandQueue", "OUT_OF_HOST_MEMORY", DeviceMemoryError),
        ("enqueue_copy", "MEM_OBJECT_ALLOCATION_FAILURE", DeviceMemoryError),
        ("enqueue_copy", "INVALID_VALUE", DeviceCopyError),
        ("enqueue_nd_range_kernel", "MEM_OBJECT_ALLOCATION_FAILURE", DeviceMemoryError),
        ("enqueue_nd_range_kernel", "OUT_OF_RESOURCES", DeviceLaunchError),
    ],
)
async def test_a_refusal_by_the_driver_is_a_device_error(
    cl, device, monkeypatch, call, status, expected
):
    module = cl if call == "enqueue_nd_range_kernel" else device.backend._cl
    real, calls = getattr(module, call), []

    def third_fails(*arguments, **keywords):
        calls.append(None)
        if len(calls) == 3:
            raise cl.RuntimeError(cl._cl._ErrorRecord(call, getattr(cl.status_code, status), ""))
        return real(*arguments, **keywords)

    monkeypatch.setattr(module, call, third_fails)
    with pytest.raises(expected, match=f"the OpenCL driver .*{status}"):
        await JOB.run(device)
    assert device.stats().memory == 0


async def test_a_kernel_that_fails_after_its_launch_is_an_error(cl, device, monkeypatch):
    def fails(queue, launch):
        event = cl.UserEvent(queue.context)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        return event

    monkeypatch.setitem(device.backend.kernels, "Format", fails)
    with pytest.raises(DeviceLaunchError, match="could not finish a launch"):
        await JOB.run(device)


async def test_an_array_that_outlives_its_buffer_is_still_safe_to_read(device):
    async with device.queue() as queue:
        array = await queue.upload(np.arange(1 << 16))
        kept = []
        await queue.run(lambda native: kept.append(native[:]), array, native=True)
    del array
    assert device.stats().memory == 0
    assert np.array_equal(kept.pop().get(), np.arange(1 << 16))
