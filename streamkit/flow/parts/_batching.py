"""Into batches and out of them."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, final

from streamkit._arguments import positive, whole
from streamkit._errors import InputError
from streamkit.flow._context import StageContext
from streamkit.flow._joints import check_joint
from streamkit.flow._stage import Stage
from streamkit.flow.engine._items import row_count
from streamkit.flow.engine._parcel import Parcel

T = TypeVar("T")


@final
class Batcher(Stage[T, list[T]]):
    """Emits lists of `size` items.

    A list goes out short when a source ends, and when `timeout` seconds have passed since its
    first item arrived. With `timeout=0` it takes what is waiting and never waits for more.
    """

    input_memory = "any"

    def __init__(self, size: int, *, timeout: float | None = None) -> None:
        self._size = whole("Batcher", "size", size)
        self._timeout = timeout
        if timeout is not None:
            positive("Batcher", "timeout", timeout, or_zero=True)

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        return list[given]

    async def work(self, context: StageContext[T, list[T]]) -> None:
        async def unchanged(items: list[T]) -> list[T]:
            return items

        await context.map_batches(unchanged, self._size, timeout=self._timeout)


@final
class Unbatch(Stage[Iterable[T], T]):
    """Emits the rows of each batch one by one. A tuple of batches gives tuples of rows."""

    input_memory = "any"

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        check_joint(upstream_name, given, self.name, Iterable)
        return Any

    async def work(self, context: StageContext[Iterable[T], T]) -> None:
        node = context._stage

        async def split(batch: Any) -> None:
            parcel = node.current
            assert parcel is not None
            if parcel.batched:
                for row, origin in zip(rows_of(batch), parcel.origins, strict=True):
                    await node.send(Parcel(None, (origin,), False).derive(row))
            elif isinstance(batch, Iterable):
                await context.emit_from(batch)
            else:
                raise InputError(f"Unbatch needs a batch, not {type(batch).__name__}")

        await context.each(split)


def rows_of(batch: Any) -> Iterator[Any]:
    if type(batch) is tuple:
        return zip(*map(rows_of, batch), strict=True)
    if isinstance(batch, Iterable):
        return iter(batch)
    return (batch[row : row + 1] for row in range(row_count(batch) or 0))
