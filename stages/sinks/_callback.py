"""A function as the last step."""

from collections.abc import Callable
from typing import Any, TypeVar, final

from streamkit import ArgumentError, Sink, StageContext

T = TypeVar("T")


@final
class CallbackSink(Sink[T]):
    """Calls `fn(item)` for every item, in order.

    An `async def` runs on the event loop, and any other function on the sink's queue.
    """

    def __init__(self, fn: Callable[[T], object]) -> None:
        if not callable(fn):
            raise ArgumentError(f"CallbackSink: fn must be callable, not {fn!r}")
        self._fn = fn

    async def work(self, context: StageContext[T, Any]) -> None:
        await context.map(self._fn)
