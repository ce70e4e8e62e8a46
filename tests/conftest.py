import functools
import inspect
import os
import platform
import sys
from pathlib import Path

import pytest

# OpenBLAS ends its threads at a fork, and starts them again in whichever test next multiplies
# matrices. The leak check would blame that test.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from stages import kernels
from stages.kernels import _library
from streamkit.testing import assert_no_leaks

pytest.register_assert_rewrite("tests.support", "tests.flow.random_graphs")


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, default=400, help="how many random graphs to run")
    parser.addoption("--full", action="store_true", help="run every case, on asyncio and trio")
    parser.addoption("--cases", type=int, help="run at most this many cases of each test")
    parser.addoption("--real-models", action="store_true", help="fetch and run real models")
    parser.addoption("--require-media", action="store_true", help="skip no test of a real video")
    parser.addoption("--kernel-library", type=Path, help="test this build of the C kernels")
    parser.addoption("--wheel", action="store_true", help="require an installed wheel's kernels")


def pytest_configure(config):
    if (path := config.getoption("--kernel-library")) is not None:
        _library.PATH = path.resolve()
        if not _library.natives():
            raise pytest.UsageError(f"{path} does not load")
    if config.getoption("--wheel"):
        if not _library.PATH.is_relative_to(sys.prefix):
            raise pytest.UsageError(f"{_library.PATH} does not come from an installed wheel")
        if "numpy" in kernels.implementations().values():
            raise pytest.UsageError(f"the kernels in {_library.PATH} did not all load")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    from tests.support import cases  # This must follow register_assert_rewrite.

    # Whoever picks tests with -k, or names a case, gets all that they asked for.
    chosen = items
    is_named = config.option.keyword or any("[" in argument for argument in config.args)
    if not (config.getoption("--full") or is_named):
        chosen = list(cases.few_of_each_sweep(cases.on_loops_in_turn(chosen)))
    if count := config.getoption("--cases"):
        chosen = cases.some_of_each(chosen, count)
    kept = set(chosen)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]

    # Every async test also proves that it leaves no task, thread or descriptor.
    for item in items:
        if inspect.iscoroutinefunction(getattr(item, "obj", None)):
            item.obj = _leak_checked(item.obj)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With --require-media, a test that asks for a real video and is then skipped fails."""
    from tests.support.media import ASKED_FOR  # This must follow register_assert_rewrite.

    report = yield
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if is_skipped and ASKED_FOR and item.config.getoption("--require-media"):
        report.outcome = "failed"
        report.longrepr = f"the test of {ASKED_FOR[-1]} must run. {report.longrepr[-1]}"
    if report.when == "teardown":
        ASKED_FOR.clear()
    return report


def _leak_checked(test):
    @functools.wraps(test)
    async def checked(**arguments):
        async with assert_no_leaks(timeout=5):
            await test(**arguments)

    return checked


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


VECTOR_SETS = ["neon"] if platform.machine() in ("aarch64", "arm64") else ["avx512", "avx2"]


@pytest.fixture(params=[*VECTOR_SETS, "portable", "numpy"])
def implementation(request):
    if request.param not in kernels.available():
        pytest.skip(f"the {request.param} kernels cannot run here")
    with kernels.force(request.param):
        yield request.param
