"""Tensors joined along their channels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import Align, aligned, alignment, quantisation
from stages.items._tensor_batch import TensorBatch
from stages.kernels._concat import concat_channels
from stages.tensors._base import BatchPlan, check_array
from streamkit import InputError, Stage, StageContext
from streamkit.tensor import Quant


@final
class Concat(Stage[tuple[TensorBatch, ...], TensorBatch]):
    """Joins the batches in each tuple, as `Zip` and `Fork` make them, along the channels.

    The inputs' padding is dropped. Floats are copied bit for bit, so the result's `fpga_scale` is
    the largest of theirs. A row's info is the first input's, with the others in `others`.

    The inputs must agree in size and layout, and in dtype unless `quant` is given. Requantising
    rounds half to even, and saturates.

    Args:
        align: Pad the channels with zeros to a multiple of this, or by the FPGA's rule: "fpga".
        quant: The result's quantisation; inputs that differ from it are requantised. By default
            it is the finest that holds every input's range, or per-channel if any input is.
    """

    input_memory = "device"

    def __init__(self, *, align: Align = 1, quant: Quant | None = None) -> None:
        self._align = alignment("Concat", align)
        self._quant = None if quant is None else quantisation("Concat", quant)

    async def work(self, context: StageContext[tuple[TensorBatch, ...], TensorBatch]) -> None:
        async def concat(batches: tuple[TensorBatch, ...]) -> TensorBatch:
            _check(batches, same_type=self._quant is None)
            channels = sum(batch.channels for batch in batches)
            rows = zip(*(batch.infos for batch in batches), strict=True)
            plan = BatchPlan.like(
                batches[0],
                infos=[replace(info, others=(*info.others, *rest)) for info, *rest in rows],
                channels=channels,
                lanes=aligned(channels, self._align),
                quant=self._quant or _common_quant(batches),
            )
            out = await plan.allocate("Concat", context.device)
            await context.queue.run(
                concat_batches, batches, out, writes=out, kernel="Concat", reformats=True
            )
            return out

        await context.map(concat)


def concat_batches(batches: Sequence[TensorBatch], out: TensorBatch) -> None:
    """The host's form of the kernel "Concat"."""
    sources, start = [], 0
    for batch in batches:
        array: NDArray[Any] = batch.array
        if out.quant is not None:
            wanted = out.quant.select(range(start, start + batch.channels))
            if wanted != batch.quant:
                array = wanted.quantize(batch._real(), axis=1)
                array = array if out.layout == "nchw" else array.transpose(0, 2, 3, 1)
        sources.append((array, batch.channels))
        start += batch.channels
    concat_channels(sources, out.array, planar=out.layout == "nchw")


def _common_quant(batches: Sequence[TensorBatch]) -> Quant | None:
    quants = [batch.quant for batch in batches if batch.quant is not None]
    if not quants:
        return None
    kinds, dtype = {quant.kind for quant in quants}, quants[0].dtype
    if any(quant.channels for quant in quants):
        scales: list[Any] = []
        zeros: list[Any] = []
        for quant, batch in zip(quants, batches, strict=True):
            scales += np.broadcast_to(quant.scale, batch.channels).tolist()
            zeros += np.broadcast_to(quant.zero_point, batch.channels).tolist()
        if kinds == {"symmetric"}:
            return Quant.symmetric(dtype, scales)
        return Quant.asymmetric(dtype, scales, zeros)

    ranges = [[float(np.multiply(steps, q.scale)) for steps in q.clamp_range] for q in quants]
    low, high = min(each[0] for each in ranges), max(each[1] for each in ranges)
    if [low, high] in ranges:
        return quants[ranges.index([low, high])]
    # The zero point is a whole number, so one step is kept spare for its rounding.
    least, most = Quant.asymmetric(dtype, 1, 0).limits
    scale = (high - low) / (most - least - 1)
    return Quant.asymmetric(dtype, scale, least + math.ceil(-low / scale))


def _check(batches: object, same_type: bool) -> None:
    if not isinstance(batches, tuple) or not batches:
        raise InputError(f"Concat takes a tuple of TensorBatch, not {type(batches).__name__}")
    for place, batch in enumerate(batches):
        if not isinstance(batch, TensorBatch):
            raise InputError(f"Concat: input {place} is {type(batch).__name__}, not TensorBatch")
        check_array("Concat", batch.array)
        firsts = _facts(batches[0])
        for what, mine in _facts(batch).items():
            if mine != firsts[what] and (same_type or what != "dtype"):
                raise InputError(
                    f"Concat: input {place} has {what} {mine}, "
                    f"but input 0 has {what} {firsts[what]}"
                )


def _facts(batch: TensorBatch) -> dict[str, object]:
    return {
        "layout": batch.layout,
        "dtype": str(batch.array.dtype)
        if batch.quant is None
        else f"quantised {batch.quant.dtype}",
        "size": f"{batch.width}x{batch.height}",
        "length": len(batch),
    }
