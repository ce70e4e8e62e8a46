"""Tensors joined along their channels."""

import math
from dataclasses import replace
from typing import final

from stages._arguments import Align, aligned, alignment
from stages._tensor_batch import TensorBatch
from stages.kernels._concat import concat_channels
from streamkit import InputError, Stage, StageContext


@final
class Concat(Stage[tuple[TensorBatch, ...], TensorBatch]):
    """Joins the batches in each tuple, as `Zip` and `Fork` make them, along the channels.

    The inputs' padding is dropped and values are copied bit for bit, so the result's `fpga_scale`
    is the largest of theirs. A row's info is the first input's, with the others in `others`.

    Args:
        align: Pad the channels with zeros to a multiple of this, or by the FPGA's rule: "fpga".
    """

    input_memory = "device"

    def __init__(self, *, align: Align = 1) -> None:
        self._align = alignment("Concat", align)

    async def work(self, context: StageContext[tuple[TensorBatch, ...], TensorBatch]) -> None:
        async def concat(batches: tuple[TensorBatch, ...]) -> TensorBatch:
            _check(batches)
            first, channels = batches[0], sum(batch.channels for batch in batches)
            shape = list(first.array.shape)
            shape[first.layout.index("c")] = aligned(channels, self._align)
            buffer = await context.device.allocate(math.prod(shape) * first.array.itemsize)
            target = buffer.view(shape, first.array.dtype)

            def kernel() -> TensorBatch:
                sources = [(batch.array, batch.channels) for batch in batches]
                concat_channels(sources, target, planar=first.layout == "nchw")
                rows = zip(*(batch.infos for batch in batches), strict=True)
                infos = [replace(info, others=(*info.others, *rest)) for info, *rest in rows]
                return TensorBatch(target, infos, layout=first.layout, channels=channels)

            return await context.queue.run(kernel)

        await context.map(concat)


def _check(batches: object) -> None:
    if not isinstance(batches, tuple) or not batches:
        raise InputError(f"Concat takes a tuple of TensorBatch, not {type(batches).__name__}")
    for place, batch in enumerate(batches):
        if not isinstance(batch, TensorBatch):
            raise InputError(f"Concat: input {place} is {type(batch).__name__}, not TensorBatch")
        for (what, mine), firsts in zip(
            _facts(batch).items(), _facts(batches[0]).values(), strict=True
        ):
            if mine != firsts:
                raise InputError(
                    f"Concat: input {place} has {what} {mine}, but input 0 has {what} {firsts}"
                )


def _facts(batch: TensorBatch) -> dict[str, object]:
    return {
        "layout": batch.layout,
        "dtype": batch.array.dtype,
        "size": f"{batch.width}x{batch.height}",
        "length": len(batch),
    }
