"""Stages made from the user's functions.

An `async def` runs on the event loop. Any other function runs on the stage's queue.
"""

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
)
from typing import Any, TypeVar, final, overload

from streamkit._arguments import function, whole
from streamkit._errors import ArgumentError
from streamkit.flow._context import StageContext
from streamkit.flow._joints import signature_types
from streamkit.flow._stage import Stage
from streamkit.flow.engine._mapping import FILTERED
from streamkit.flow.engine._node import is_async, not_awaitable
from streamkit.flow.parts._source import produce

In = TypeVar("In")
Out = TypeVar("Out")


def name_with_function(kind: str, fn: Callable[..., Any]) -> str:
    """Return a stage's name, such as "Map(track)". A lambda adds nothing to it."""
    name = getattr(fn, "__name__", "<unnamed>")
    return kind + ("" if name.startswith("<") else f"({name})")


class _FunctionStage(Stage[In, Out]):
    def __init__(self, fn: Callable[..., Any]) -> None:
        function(type(self).__name__, "fn", fn)
        self._fn = fn

    def default_name(self) -> str:
        return name_with_function(type(self).__name__, self._fn)


@final
class Map(_FunctionStage[In, Out]):
    """Emits `fn(item)` for every item. On a batch, `fn` should keep the rows in their order.

    Args:
        fn: An `async def`, or a blocking function, which runs on the stage's queue.
        concurrency: How many calls may be under way at once.
        ordered: If false, results come as they are completed.
    """

    @overload
    def __init__(
        self, fn: Callable[[In], Awaitable[Out]], *, concurrency: int = 1, ordered: bool = True
    ) -> None: ...
    @overload
    def __init__(
        self, fn: Callable[[In], Out], *, concurrency: int = 1, ordered: bool = True
    ) -> None: ...
    def __init__(
        self, fn: Callable[[In], Any], *, concurrency: int = 1, ordered: bool = True
    ) -> None:
        super().__init__(fn)
        self._concurrency = whole("Map", "concurrency", concurrency)
        self._ordered = ordered

    def _types(self) -> tuple[Any, ...]:
        return signature_types(self._fn)

    async def work(self, context: StageContext[In, Out]) -> None:
        await context.map(self._fn, concurrency=self._concurrency, ordered=self._ordered)


@final
class Filter(_FunctionStage[In, In]):
    """Emits the items for which `fn(item)` is true, and counts the others as filtered."""

    def __init__(self, fn: Callable[[In], object]) -> None:
        super().__init__(fn)

    async def work(self, context: StageContext[In, In]) -> None:
        fn = self._fn

        def test(item: In) -> Any:
            return item if not_awaitable(fn, fn(item)) else FILTERED

        async def test_async(item: In) -> Any:
            return item if await fn(item) else FILTERED

        await context.map(test_async if is_async(fn) else test)


@final
class FlatMap(_FunctionStage[In, Out]):
    """Emits each item of `fn(item)`. A generator, blocking or async, is read as there is room."""

    def __init__(
        self, fn: Callable[[In], Iterable[Out] | AsyncIterable[Out] | Awaitable[Iterable[Out]]]
    ) -> None:
        super().__init__(fn)

    async def work(self, context: StageContext[In, Out]) -> None:
        async def expand(item: In) -> None:
            await context.emit_from(await produce(context, self._fn, item))

        await context.each(expand)


@final
class Transform(_FunctionStage[In, Out]):
    """A stage made from an async generator function, which is given the input to iterate over.

    `Transform` works as a decorator. An exception ends a generator, so to skip or retry an item the
    run starts a new generator, with fresh state.
    """

    def __init__(self, fn: Callable[[AsyncIterator[In]], AsyncIterator[Out]]) -> None:
        super().__init__(fn)
        if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise ArgumentError(f"Transform: fn must be an `async def` that yields, not {fn!r}")

    async def work(self, context: StageContext[In, Out]) -> None:
        results = self._fn(context)
        try:
            async for result in results:
                await context.emit(result)
        finally:
            if isinstance(results, AsyncGenerator):
                await results.aclose()
