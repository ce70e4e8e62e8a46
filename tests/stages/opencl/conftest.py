import gc
import os
import types
import weakref

import pytest

from stages.opencl import OpenCLBackend
from streamkit import Device


@pytest.fixture(scope="session")
def cl():
    """pyopencl, where it has a driver."""
    stop = pytest.fail if os.environ.get("STREAMKIT_REQUIRE_OPENCL") == "1" else pytest.skip
    try:
        import pyopencl
    except ImportError:
        stop("pyopencl is not installed")
    try:
        pyopencl.create_some_context(interactive=False)
    except pyopencl.Error as error:
        stop(f"there is no OpenCL driver: {error}")
    return pyopencl


@pytest.fixture(scope="session")
def backend(cl):
    """The driver's threads start here, before any test's check for leaks."""
    return OpenCLBackend()


@pytest.fixture
def driver_objects(cl, backend, monkeypatch):
    """The buffers and command queues that the back end has made and that still exist."""
    alive = weakref.WeakSet()

    def tracked(base):
        class Tracked(base):
            def __init__(self, *arguments, **keywords):
                super().__init__(*arguments, **keywords)
                alive.add(self)

        return Tracked

    # The back end sees these classes, while pyopencl itself keeps its own.
    module = types.ModuleType("pyopencl")
    vars(module).update(vars(cl), Buffer=tracked(cl.Buffer), CommandQueue=tracked(cl.CommandQueue))
    monkeypatch.setattr(backend, "_cl", module)
    return alive


@pytest.fixture
def device(backend, driver_objects):
    """A device that must end the test with no buffer or command queue left in the driver."""
    device = Device(backend)
    yield device
    if driver_objects or device.stats().memory:
        gc.collect()  # A test's own exceptions hold its frames.
    assert not list(driver_objects)
    assert device.stats().memory == 0
