"""Stages that limit how many items pass, or how fast."""

import math
from typing import TypeVar, final

import anyio

from streamkit._arguments import positive, whole
from streamkit.flow._context import StageContext
from streamkit.flow._stage import Stage

T = TypeVar("T")


@final
class Take(Stage[T, T]):
    """Emits the first `count` items, then ends well and stops what feeds it.

    A batch is one item. An error in what was read beyond the last item is logged, not raised.
    """

    input_memory = "any"

    def __init__(self, count: int) -> None:
        self._count = whole("Take", "count", count, least=0)

    async def work(self, context: StageContext[T, T]) -> None:
        node = context._stage
        if not self._count:
            node.intake.link.close(unneeded=True)
        for left in reversed(range(self._count)):
            if (parcel := await node.receive()) is None:
                return
            if not left:
                # Stop the upstream nodes now, because `emit` may have to wait for room.
                node.inputs[0].close(unneeded=True)
            await context.emit(parcel.item)


@final
class Throttle(Stage[T, T]):
    """Emits at most `rate` items a second, evenly spaced, by making its input wait."""

    input_memory = "any"

    def __init__(self, rate: float) -> None:
        self._interval = 1 / positive("Throttle", "rate", rate)

    async def work(self, context: StageContext[T, T]) -> None:
        due = -math.inf

        async def pace(item: T) -> T:
            nonlocal due
            # Counting from the due time, not the waking time, keeps late timers from adding up.
            if (now := anyio.current_time()) < due:
                await anyio.sleep_until(due)
            due = max(due, now) + self._interval
            return item

        await context.map(pace)
