"""Helper tasks for a stage."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio

Start = Callable[[Callable[[], Awaitable[None]]], None]


@asynccontextmanager
async def background() -> AsyncIterator[Start]:
    """Give a function that starts tasks. The end of the block cancels them.

    Unlike a task group, it raises a lone error as itself. And each task has a scope of its own,
    since on asyncio a task that its group cancels leaves a cycle for the garbage collector.
    """
    scopes: list[anyio.CancelScope] = []
    errors: list[BaseException] = []
    has_ended = False

    async def in_scope(scope: anyio.CancelScope, main: Callable[[], Awaitable[None]]) -> None:
        with scope:
            await main()

    def start(main: Callable[[], Awaitable[None]]) -> None:
        # A task that had been woken already takes one more step after the end, and may call this.
        if not has_ended:
            scopes.append(anyio.CancelScope())
            tasks.start_soon(in_scope, scopes[-1], main)

    try:
        async with anyio.create_task_group() as tasks:
            try:
                yield start
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                errors.append(error)
            has_ended = True
            for scope in scopes:
                scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        errors.append(group.exceptions[0])
    if errors:
        raise errors.pop()
