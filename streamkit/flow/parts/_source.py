"""A source from any iterable."""

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Never, TypeVar, final

from streamkit._errors import ArgumentError, UsageError
from streamkit.flow._context import StageContext
from streamkit.flow._pipeline import Producer

T = TypeVar("T")


@final
class Source(Producer[T]):
    """Emits the items of an iterable, blocking or async.

    A blocking one is read on the source's queue, up to 16 items ahead. An iterator or generator
    serves one run; to run again, give the function that makes it.
    """

    def __init__(
        self,
        iterable: Iterable[T] | AsyncIterable[T] | Callable[[], Iterable[T] | AsyncIterable[T]],
    ) -> None:
        if not (isinstance(iterable, Iterable | AsyncIterable) or callable(iterable)):
            raise ArgumentError(
                f"Source: needs an iterable, or a function that makes one, not {iterable!r}"
            )
        self._iterable = iterable
        # This records that an iterator has been used. It is a list so that configured copies share
        # it.
        self._runs: list[None] = []

    async def work(self, context: StageContext[Never, T]) -> None:
        items = self._iterable
        if isinstance(items, Iterator | AsyncIterator):
            if self._runs or _is_finished_generator(items):
                raise UsageError(
                    f"Source: its {type(items).__name__} is spent; to run more than once, give a "
                    "collection or the function that makes the iterator"
                )
            self._runs.append(None)
        if not isinstance(items, Iterable | AsyncIterable):
            with context._node.interruptible():
                items = await produce(context, items)
        await context.emit_from(items)


async def produce(context: StageContext[Any, Any], fn: Callable[..., Any], *args: Any) -> Any:
    """Call a function that gives an iterable.

    Calling a generator function runs none of its code, so that needs no thread.
    """
    if inspect.isasyncgenfunction(fn) or inspect.isgeneratorfunction(fn):
        return fn(*args)
    return await context._node.call(fn, *args)


def _is_finished_generator(items: object) -> bool:
    if inspect.isasyncgen(items):
        return items.ag_frame is None
    return inspect.isgenerator(items) and items.gi_frame is None
