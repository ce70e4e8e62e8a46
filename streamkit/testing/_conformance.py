"""Checks that a back end keeps the protocol, and gives the host's results."""

import gc
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import numpy as np

from streamkit._arguments import function, positive
from streamkit._errors import ArgumentError
from streamkit.device._arrays import arrays_in
from streamkit.device._device import Device
from streamkit.device.backends._protocol import Backend, Launch
from streamkit.flow._pipeline import Pipeline
from streamkit.testing._backend_calls import CALL_CHECKS, require, require_equal
from streamkit.testing._backend_uses import USE_CHECKS, leave_early
from streamkit.testing._leaks import assert_no_leaks


async def check_backend(
    backend: Backend,
    pipelines: Iterable[Pipeline[Any]] = (),
    *,
    tolerance: float = 0.0,
    memory_in_use: Callable[[], int] | None = None,
    timeout: float = 60.0,
) -> None:
    """Raise `AssertionError` at the first rule of the protocol that `backend` breaks.

    This makes each call directly, and then uses the back end as stages do. It needs a megabyte of
    device memory. It watches the process for leaks, so nothing else may start meanwhile.

    Args:
        pipelines: Each is run on the host and on the back end, and must give the same arrays.
            Together they must use every one of the back end's `kernels`.
        tolerance: How far floats may differ from the host's. Integers must be equal.
        memory_in_use: Returns the bytes that the driver holds. Without it, a `free` that frees
            nothing goes unseen.
        timeout: The seconds that each check gets.
    """
    if not isinstance(backend, Backend):
        raise ArgumentError(f"check_backend: needs a Backend, not {backend!r}")
    for pipeline in (pipelines := list(pipelines)):
        if not isinstance(pipeline, Pipeline) or pipeline._is_sink():
            raise ArgumentError(f"check_backend: needs pipelines without a sink, not {pipeline!r}")
    positive("check_backend", "tolerance", tolerance, or_zero=True)
    positive("check_backend", "timeout", timeout)
    if memory_in_use is not None:
        function("check_backend", "memory_in_use", memory_in_use)

    def rule(text: str | None) -> Any:
        return _rule(f"{type(backend).__name__} breaks a rule. {text}", timeout)

    held = None if memory_in_use is None else memory_in_use()
    if not Device(backend).uses_host_memory:
        for call_check in CALL_CHECKS:
            async with rule(call_check.__doc__), Device().queue(pinned=True) as thread:
                await thread.run(call_check, backend)
    for use_check in USE_CHECKS:
        async with rule(use_check.__doc__):
            await use_check(_quiet_device(backend))

    counted = _CountingKernels(backend)
    for number, pipeline in enumerate(pipelines):
        expected = await pipeline.collect(Device())
        async with rule(f"Pipeline {number} must give the host's results."):
            _require_same_results(await pipeline.collect(Device(counted)), expected, tolerance)
    if unused := sorted(backend.kernels.keys() - counted.launched):
        raise AssertionError(f"The kernels {unused} never ran. Give pipelines that launch them.")

    # A driver may start threads of its own at its first use, so leaks are looked for last.
    async with rule(leave_early.__doc__), assert_no_leaks(device := _quiet_device(backend)):
        await leave_early(device)
    if memory_in_use is not None and held is not None:
        gc.collect()
        async with rule("`free` must give the memory back."):
            require((more := memory_in_use() - held) <= 0, f"{more:,} more bytes are in use")


def _quiet_device(backend: Backend) -> Device:
    """Return a device for our own checks, which launch functions without kernels on purpose."""
    device = Device(backend)
    if device._driver is not None:
        device._driver.logs_fallbacks = False
    return device


@asynccontextmanager
async def _rule(message: str, timeout: float) -> AsyncIterator[None]:
    """Turn any failure of the block into an `AssertionError` that starts with `message`."""
    try:
        with anyio.move_on_after(timeout) as scope:
            yield
    except Exception as error:
        found = error if isinstance(error, AssertionError) else repr(error)
        raise AssertionError(f"{message} Found: {found}") from error
    if scope.cancelled_caught:
        raise AssertionError(f"{message} Found: no answer in {timeout} s")


class _CountingKernels(Backend):
    """Passes each call on to another back end, and notes the kernels that it takes on."""

    def __init__(self, backend: Backend) -> None:
        for name in ("profile", *vars(Backend)):
            if name != "launch" and not name.startswith("__"):
                setattr(self, name, getattr(backend, name))
        self._launch = backend.launch
        self.launched: set[str | None] = set()

    def launch(self, queue: Any, launch: Launch) -> Any:
        if (event := self._launch(queue, launch)) is not NotImplemented:
            self.launched.add(launch.kernel)
        return event


def _require_same_results(results: list[Any], expected: list[Any], tolerance: float) -> None:
    require(bool(expected), "the pipeline gives no results, so it checks nothing")
    require(len(results) == len(expected), f"{len(results)} results, not {len(expected)}")
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        arrays, wanted_arrays = (arrays_in(item) or [np.asarray(item)] for item in (result, wanted))
        for array, wanted_array in zip(arrays, wanted_arrays, strict=True):
            require_equal(f"result {number}", array, wanted_array, tolerance)
