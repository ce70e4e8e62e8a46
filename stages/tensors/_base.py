"""What the tensor stages share: the output is described and allocated, and a kernel fills it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages._limits import check_size
from stages.items._any_array import describe_array
from stages.items._info import FrameInfo
from stages.items._tensor_batch import Layout, TensorBatch
from streamkit import Device, InputError, Stage, StageContext
from streamkit.tensor import Quant


@dataclass(frozen=True, kw_only=True)
class BatchPlan:
    """Describes a `TensorBatch` before it is allocated. `lanes` counts the channels and padding."""

    infos: Sequence[FrameInfo]
    layout: Layout
    height: int
    width: int
    channels: int
    lanes: int
    dtype: np.dtype[Any]
    quant: Quant | None

    @staticmethod
    def like(batch: TensorBatch, **changes: Any) -> "BatchPlan":
        same = BatchPlan(
            infos=batch.infos,
            layout=batch.layout,
            height=batch.height,
            width=batch.width,
            channels=batch.channels,
            lanes=batch._as_nchw().shape[1],
            dtype=batch.array.dtype,
            quant=batch.quant,
        )
        return replace(same, **changes)

    async def allocate(self, owner: str, device: Device) -> TensorBatch:
        sizes = {"n": len(self.infos), "h": self.height, "w": self.width, "c": self.lanes}
        shape = [sizes[axis] for axis in self.layout]
        dtype = self.dtype if self.quant is None else self.quant.storage
        if device.uses_host_memory:  # A card refuses what its own memory cannot hold.
            check_size(owner, shape[0], self.height * self.width * self.lanes * dtype.itemsize)
        (array,) = await device.empty((shape, dtype))
        return TensorBatch(
            array, self.infos, layout=self.layout, channels=self.channels, quant=self.quant
        )


def store(out: TensorBatch, values: NDArray[Any]) -> None:
    """Put NCHW `values`, as they are to be stored, into `out`, and zero its padding."""
    if out._as_nchw().shape[1] > out.channels:
        out.array.fill(0)
    out._data()[...] = values


def checked_batch(stage: str, item: object) -> TensorBatch:
    if not isinstance(item, TensorBatch):
        raise InputError(f"{stage} takes a TensorBatch, not {type(item).__name__}")
    check_array(stage, item.array)
    return item


def check_array(stage: str, array: object) -> None:
    """Refuse a back end's own array, which the run can neither copy nor keep in order."""
    if not isinstance(array, np.ndarray):
        raise InputError(
            f"{stage} takes arrays from numpy or from Device.empty, not {describe_array(array)}"
        )


class TensorStage(Stage[TensorBatch, TensorBatch]):
    """A stage that makes one new batch of each, in one launch."""

    input_memory = "device"

    @abstractmethod
    def _plan(self, batch: TensorBatch) -> BatchPlan:
        """Check `batch` and describe its result, reading no value."""

    @abstractmethod
    def _kernel(self, batch: TensorBatch, out: TensorBatch) -> None: ...

    async def work(self, context: StageContext[TensorBatch, TensorBatch]) -> None:
        async def apply(item: TensorBatch) -> TensorBatch:
            batch = checked_batch(type(self).__name__, item)
            out = await self._plan(batch).allocate(type(self).__name__, context.device)
            await context.queue.run(
                self._kernel, batch, out, writes=out, kernel=type(self).__name__, reformats=True
            )
            return out

        await context.map(apply)
