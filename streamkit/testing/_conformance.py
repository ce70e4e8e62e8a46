"""Checks that a back end keeps the protocol, and gives the host's results."""

import gc
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import anyio
import numpy as np
from numpy.typing import NDArray

from streamkit._arguments import function, positive
from streamkit._errors import ArgumentError
from streamkit.device._arrays import arrays_in
from streamkit.device._device import Device
from streamkit.device.backends._protocol import Backend, Launch
from streamkit.flow._context import StageContext
from streamkit.flow._pipeline import Pipeline
from streamkit.flow._stage import Stage
from streamkit.flow.parts._source import Source
from streamkit.testing._backend_calls import CALL_CHECKS, noise, require, require_equal
from streamkit.testing._leaks import assert_no_leaks

_VIEWS: tuple[Callable[[Any], Any], ...] = (
    lambda array: array[1:3],
    lambda array: array[:, ::2, 1:4],
    lambda array: array[::-1, 2],
    lambda array: array.transpose(2, 0, 1),
)


async def strided_copies(device: Device) -> None:
    """Slices must be copied right. A back end that sets `copies_strided` must honour strides."""
    async with device.queue() as queue:
        for seed, cut in enumerate(_VIEWS):
            expected = noise((4, 5, 6), "i2", seed)
            array = await queue.upload(expected.copy())
            require_equal("a slice", await queue.download(cut(array)), cut(expected))
            values = cut(noise((4, 5, 6), "i2", seed + 10))
            await (await queue.copy(cut(array), values))
            cut(expected)[...] = values
            require_equal("an array after a copy to a slice", await queue.download(array), expected)


async def unknown_kernels(device: Device) -> None:
    """A launch that the back end has no kernel for must run its function, or be declined."""

    def add(step: NDArray[Any], total: NDArray[Any]) -> int:
        total += step
        return int(total.sum())

    async with device.queue() as queue:
        values, expected = noise((4, 6), "i4"), noise((4, 6), "i4", 1)
        step, total = await queue.upload((values, expected.copy()))
        ways: list[Any] = [{}, {"kernel": "a kernel that no back end has"}]
        for how in ways:
            part = total[:, 1::2]
            result = await queue.run(add, step[:, ::2], part, writes=part, **how)
            wanted = add(values[:, ::2], expected[:, 1::2])
            require(result == wanted, f"the function's result is {result!r}, not {wanted}")
            require_equal("the function's output", await queue.download(total), expected)


async def failing_functions(device: Device) -> None:
    """A function's error must reach the stage, and leave the queue usable."""

    def fail(array: NDArray[Any]) -> None:
        raise ZeroDivisionError

    async with device.queue() as queue:
        array = await queue.upload(values := noise((8,)))
        try:
            await queue.run(fail, array)
        except ZeroDivisionError:
            require_equal("a later copy", await queue.download(array), values)
        else:
            require(False, "the error was lost")


async def several_queues(device: Device) -> None:
    """Work that has been waited for on one queue must be visible on every other."""
    async with device.queue("first") as first, device.queue("second") as second:
        sources = [noise((4096,), "i4", seed) for seed in range(8)]
        results = [np.zeros_like(values) for values in sources]
        arrays = await device.empty(*((values.shape, values.dtype) for values in sources))
        events = []
        for array, values, result in zip(arrays, sources, results, strict=True):
            events.append(await second.copy(result, array, after=[await first.copy(array, values)]))
        for event in events:
            await event
        require_equal("the copies", np.stack(results), np.stack(sources))


class _Double(Stage[NDArray[Any], NDArray[Any]]):
    input_memory = "device"

    async def work(self, context: StageContext[NDArray[Any], NDArray[Any]]) -> None:
        async def double(array: NDArray[Any]) -> NDArray[Any]:
            (out,) = await context.device.empty((array.shape, array.dtype))
            await context.queue.run(np.multiply, array, 2, out, writes=out)
            return out

        await context.map(double)


async def whole_runs(device: Device) -> None:
    """A pipeline of a user's stages must give the host's results."""
    values = noise((12, 100), "f4")
    results = await (Source(list(values)) | _Double() | _Double()).collect(device)
    require_equal("the results", np.stack(results), 4 * values)


async def leave_early(device: Device) -> None:
    """Leaving a run early must leave no memory, thread or descriptor behind."""
    async with (Source([noise((100,), "f4")] * 100) | _Double() | _Double()).open(device) as run:
        await anext(run)


USE_CHECKS: tuple[Callable[[Device], Awaitable[None]], ...] = (
    strided_copies,
    unknown_kernels,
    failing_functions,
    several_queues,
    whole_runs,
)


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
