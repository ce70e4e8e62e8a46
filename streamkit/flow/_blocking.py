"""A run for code that has no event loop of its own."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Generic, Self, TypeVar, final

from anyio.from_thread import BlockingPortal, start_blocking_portal

from streamkit.flow._run import Run
from streamkit.observe._stats import Stats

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
        results = [] if self._portal is None else self._portal.call(self._next)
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


@contextmanager
def open_blocking(opening: AbstractAsyncContextManager[Run[T_co]]) -> Iterator[BlockingRun[T_co]]:
    with (
        start_blocking_portal(name="streamkit-loop") as portal,
        portal.wrap_async_context_manager(opening) as run,
    ):
        run._require_no_feeding("open_blocking")
        blocking = BlockingRun(portal, run)
        try:
            yield blocking
        finally:
            blocking._portal = None
