"""Checks that use a back end as stages do. Each one's docstring is its rule."""

from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._device import Device
from streamkit.flow._context import StageContext
from streamkit.flow._stage import Stage
from streamkit.flow.parts._source import Source
from streamkit.testing._backend_calls import noise, require, require_equal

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
