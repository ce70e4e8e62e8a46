"""Stages that move values without changing them."""

from collections.abc import Sequence
from typing import Any, Literal, final

import numpy as np

from stages._arguments import integer, is_number, one_of
from stages._limits import MAX_TENSOR_BYTES
from stages.items._info import Geometry, moved
from stages.items._tensor_batch import Layout, TensorBatch
from stages.tensors._base import BatchPlan, TensorStage, checked_batch, store
from streamkit import ArgumentError, InputError, Stage, StageContext
from streamkit.tensor import same_padding


@final
class Split(Stage[TensorBatch, tuple[TensorBatch, ...]]):
    """Cuts each batch into `groups` equal views, along the channels, "h" or "w".

    Channel padding is left out. Per-channel scales go with their channels.
    """

    input_memory = "any"

    def __init__(self, groups: int, *, axis: Literal["c", "h", "w"] = "c") -> None:
        self._groups = integer("Split", "groups", groups)
        self._axis = one_of("Split", "axis", axis, "chw")

    async def work(self, context: StageContext[TensorBatch, tuple[TensorBatch, ...]]) -> None:
        async def split(item: TensorBatch) -> tuple[TensorBatch, ...]:
            batch = checked_batch("Split", item)
            size = batch._data().shape["nchw".index(self._axis)]
            if not size or size % self._groups:
                raise InputError(
                    f"Split: axis {self._axis!r} has {size} entries, which do not make "
                    f"{self._groups} equal groups"
                )
            step = size // self._groups
            return tuple(self._view(batch, start, start + step) for start in range(0, size, step))

        await context.map(split)

    def _view(self, batch: TensorBatch, start: int, stop: int) -> TensorBatch:
        cuts: dict[str, slice] = {"c": slice(batch.channels), self._axis: slice(start, stop)}
        array = batch.array[tuple(cuts.get(axis, slice(None)) for axis in batch.layout)]
        shift = Geometry(
            offset_x=-start * (self._axis == "w"), offset_y=-start * (self._axis == "h")
        )
        quant = batch.quant and batch.quant.select(range(batch.channels)[cuts["c"]])
        infos = [moved(info, shift) for info in batch.infos]
        return TensorBatch(array, infos, layout=batch.layout, quant=quant)


@final
class Reorder(TensorStage):
    """Changes the layout, the channels, or both.

    Args:
        layout: "nhwc" or "nchw"; by default the input's.
        channels: The input channel for each output channel: (2, 1, 0) turns RGB into BGR. Unless
            the count changes, the padding is kept.
    """

    def __init__(
        self, layout: Layout | None = None, *, channels: Sequence[int] | None = None
    ) -> None:
        self._layout = one_of("Reorder", "layout", layout, (None, "nhwc", "nchw"))
        if channels is not None and not (isinstance(channels, Sequence) and channels):
            raise ArgumentError(f"Reorder: channels must list channel numbers, not {channels!r}")
        self._channels = [integer("Reorder", "channels", n, least=0) for n in channels or ()]

    def _plan(self, batch: TensorBatch) -> BatchPlan:
        changes: dict[str, Any] = {"layout": self._layout or batch.layout}
        if self._channels:
            if max(self._channels) >= batch.channels:
                raise InputError(
                    f"Reorder: there is no channel {max(self._channels)} among {batch.channels}"
                )
            changes["quant"] = batch.quant and batch.quant.select(self._channels)
            if len(self._channels) != batch.channels:
                changes["channels"] = changes["lanes"] = len(self._channels)
        return BatchPlan.like(batch, **changes)

    def _kernel(self, batch: TensorBatch, out: TensorBatch) -> None:
        store(out, batch._data()[:, self._channels] if self._channels else batch._data())


@final
class Pad(TensorStage):
    """Adds rows and columns of the real value `value` around each tensor."""

    def __init__(
        self, *, top: int = 0, bottom: int = 0, left: int = 0, right: int = 0, value: float = 0.0
    ) -> None:
        sides = {"top": top, "bottom": bottom, "left": left, "right": right}
        top, bottom, left, right = (
            integer("Pad", *side, least=0, most=MAX_TENSOR_BYTES) for side in sides.items()
        )
        if not is_number(value):
            raise ArgumentError(f"Pad: value must be a finite number, not {value!r}")
        self._fixed = (top, bottom), (left, right)
        self._window: tuple[Any, Any, Any] | None = None
        self._value = value

    @classmethod
    def same(
        cls,
        kernel: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        dilation: int | tuple[int, int] = 1,
        *,
        value: float = 0.0,
    ) -> "Pad":
        """Pad as a convolution with SAME padding would. A pair is (rows, columns)."""
        # A picture of one pixel needs the most padding, so bad arguments show now.
        for _, after in same_padding((1, 1), kernel, stride, dilation):
            integer("Pad.same", "the padding", after, least=0, most=MAX_TENSOR_BYTES)
        pad = cls(value=value)
        pad._window = kernel, stride, dilation
        return pad

    def _sides(self, batch: TensorBatch) -> tuple[tuple[int, int], ...]:
        if self._window is None:
            return self._fixed
        return same_padding((batch.height, batch.width), *self._window)

    def _plan(self, batch: TensorBatch) -> BatchPlan:
        if batch.quant is None and (dtype := batch.array.dtype).kind in "iu":
            limits = np.iinfo(dtype)
            if self._value % 1 or not limits.min <= self._value <= limits.max:
                raise InputError(f"Pad: {dtype} cannot hold the value {self._value}")
        rows, columns = self._sides(batch)
        shift = Geometry(offset_x=columns[0], offset_y=rows[0])
        return BatchPlan.like(
            batch,
            infos=[moved(info, shift) for info in batch.infos],
            height=batch.height + sum(rows),
            width=batch.width + sum(columns),
        )

    def _kernel(self, batch: TensorBatch, out: TensorBatch) -> None:
        (top, _), (left, _) = self._sides(batch)
        fill = np.full((out.channels, 1, 1), self._value)
        store(out, fill if out.quant is None else out.quant.quantize(fill, axis=0))
        out._data()[:, :, top : top + batch.height, left : left + batch.width] = batch._data()
