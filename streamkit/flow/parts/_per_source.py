"""Stages that keep a state for each source."""

import copy
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar, final

from streamkit._arguments import function, whole
from streamkit.flow._context import StageContext
from streamkit.flow._stage import Stage
from streamkit.flow.engine._items import read_only

T = TypeVar("T")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Reduced(Generic[Value]):
    """One source's result. If `error` is set, the source failed and `value` covers only a part."""

    source: str
    value: Value
    error: BaseException | None = None


@final
class Reduce(Stage[T, Reduced[Value]]):
    """Folds each source's items with `fn(value, item)`, and emits a `Reduced` when it ends.

    Each source starts from a deep copy of `initial`. A batch that mixes sources is cut first.
    A source that gave no item gives no result.
    """

    def __init__(
        self,
        fn: Callable[[Value, T], Awaitable[Value]] | Callable[[Value, T], Value],
        initial: Value,
    ) -> None:
        function("Reduce", "fn", fn)
        self._fn = fn
        self._initial = initial

    async def work(self, context: StageContext[T, Reduced[Value]]) -> None:
        values: dict[str, Value] = {}

        async def fold(item: T) -> None:
            source = context.source
            if source not in values:
                values[source] = copy.deepcopy(self._initial)
            values[source] = await context._node.call(self._fn, values[source], item)

        async def finish(source: str, error: BaseException | None) -> None:
            await context.emit(Reduced(source, values.pop(source), error))

        await context.each(fold, source_ended=finish)


@final
class Window(Stage[T, tuple[T, ...]]):
    """Emits tuples of `size` consecutive frames of one source, starting every `step` frames.

    A batch of frames is first cut into batches of one. Windows are never short, and frames
    that fall in none count as filtered. Windows that overlap share their frames, read-only.
    """

    input_memory = "any"

    def __init__(self, size: int, *, step: int = 1) -> None:
        self._size = whole("Window", "size", size)
        self._step = whole("Window", "step", step)

    async def work(self, context: StageContext[T, tuple[T, ...]]) -> None:
        node = context._stage
        recent: dict[str, deque[T]] = {}
        seen: dict[str, int] = {}
        # For each source, how many frames have come since its last window.
        unused: dict[str, int] = {}
        node.intake.cut = "frame"

        async def slide(item: T) -> None:
            source = context.source
            window = recent.setdefault(source, deque(maxlen=self._size))
            count = seen[source] = seen.get(source, 0) + 1
            if (count - 1) % self._step >= self._size:
                context.count("filtered")
                return
            window.append(read_only(item) if self._step < self._size else item)
            unused[source] = unused.get(source, 0) + node.keep_in_flight()
            if count >= self._size and (count - self._size) % self._step == 0:
                node.ledger.outcomes["consumed"] += unused.pop(source)
                await context.emit(tuple(window))

        async def forget(source: str, error: BaseException | None) -> None:
            del recent[source], seen[source]
            node.ledger.outcomes["filtered"] += unused.pop(source, 0)

        try:
            await context.each(slide, source_ended=forget)
        finally:
            node.ledger.outcomes["discarded"] += sum(unused.values())
