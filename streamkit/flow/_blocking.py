"""A run for code that has no event loop of its own."""

import atexit
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from typing import Any, Generic, NoReturn, Self, TypeVar, final

from anyio.from_thread import BlockingPortal, start_blocking_portal

from streamkit.flow._run import Run
from streamkit.observe._stats import Stats

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@final
class BlockingRun(Generic[T_co]):
    """A plain iterator over a run's results. `Pipeline.open_blocking` makes one."""

    def __init__(self, portal: BlockingPortal, run: Run[T_co]) -> None:
        self._portal: BlockingPortal | None = portal
        self._run = run

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        results = [] if self._portal is None else _call(self._portal, self._next)
        if not results:
            raise StopIteration
        return results[0]

    def stats(self) -> Stats:
        """Return a snapshot. It works during the run and after it."""
        return self._run.stats() if self._portal is None else self._portal.call(self._run.stats)

    async def _next(self) -> list[T_co]:
        async for item in self._run:
            return [item]
        return []


def wait_blocking(main: Callable[[], Awaitable[T]]) -> T:
    """Await `main()` on a new loop's thread. Ctrl-C cancels it, and waits until it has ended."""
    with start_blocking_portal(name="streamkit-loop") as portal:
        return _call(portal, main)


def _call(portal: BlockingPortal, main: Callable[[], Awaitable[T]]) -> T:
    """Like `portal.call`, except that a stage's `SystemExit` does not also end the event loop."""
    exits: list[BaseException] = []

    async def catching_exits() -> list[T]:
        try:
            return [await main()]
        except (SystemExit, KeyboardInterrupt) as error:
            exits.append(error)
            return []

    results = portal.call(catching_exits)
    if exits:
        raise exits.pop()
    return results[0]


class BlockingContextManager(Generic[T_co]):
    """What `Pipeline.open_blocking` returns."""

    def __init__(self, opening: AbstractAsyncContextManager[Run[T_co]]) -> None:
        self._block = _opened(opening)

    def __enter__(self) -> BlockingRun[T_co]:
        return self._block.__enter__()

    def __exit__(self, *leaving: Any) -> bool | None:
        return self._block.__exit__(*leaving)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a run must be closed again, so write `with pipeline.open_blocking() as run: for item "
            "in run`"
        )


@contextmanager
def _opened(opening: AbstractAsyncContextManager[Run[T_co]]) -> Iterator[BlockingRun[T_co]]:
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal(name="streamkit-loop"))
        run = stack.enter_context(portal.wrap_async_context_manager(opening))
        owner = os.getpid()

        def close_at_exit() -> None:
            if os.getpid() == owner:  # A forked child does not have the loop's thread.
                stack.close()

        # A generator that was left inside this block is collected only after the interpreter has
        # frozen the loop's thread, and would then wait for that thread for ever.
        atexit.register(close_at_exit)
        stack.callback(atexit.unregister, close_at_exit)
        run._require_no_feeding("open_blocking")
        blocking = BlockingRun(portal, run)
        stack.callback(setattr, blocking, "_portal", None)
        yield blocking
