import os

import pytest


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
