"""Work that a sink must do even while no item comes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

_SECONDS = 0.2


@asynccontextmanager
async def ticking(tick: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Await `tick()` now and then while the block runs. An error of either is raised as itself."""
    errors: list[BaseException] = []

    async def keep_ticking() -> None:
        while True:
            await anyio.sleep(_SECONDS)
            await tick()

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(keep_ticking)
            yield
            group.cancel_scope.cancel()
    except BaseExceptionGroup as caught:
        errors += caught.exceptions
    if errors:
        raise errors.pop(0)
