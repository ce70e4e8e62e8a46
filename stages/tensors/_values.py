"""Stages that change each value."""

from collections.abc import Callable
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import integer, one_of, quantisation
from stages.items._tensor_batch import TensorBatch
from stages.tensors._base import BatchPlan, TensorStage, checked_batch, store
from streamkit import InputError, Stage, StageContext
from streamkit.tensor import Quant

_ACTIVATIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "tanh": np.tanh,
    # In this form no exponent is positive, so none can overflow.
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
}


@final
class Quantize(TensorStage):
    """Quantises each batch by `quant`. A batch that is already quantised is requantised."""

    def __init__(self, quant: Quant) -> None:
        self._quant = quantisation("Quantize", quant)

    def _plan(self, batch: TensorBatch) -> BatchPlan:
        return BatchPlan.like(batch, quant=self._quant)

    def _kernel(self, batch: TensorBatch, out: TensorBatch) -> None:
        store(out, self._quant.quantize(batch._real(), axis=1))


@final
class Dequantize(TensorStage):
    """Gives each batch's real values as float32. Values that are not quantised are converted."""

    def _plan(self, batch: TensorBatch) -> BatchPlan:
        return BatchPlan.like(batch, dtype=np.dtype(np.float32), quant=None)

    def _kernel(self, batch: TensorBatch, out: TensorBatch) -> None:
        store(out, batch._real())


@final
class Activation(TensorStage):
    """Applies `function` to every value. "hard_sigmoid" is clamp(0.2x + 0.5, 0, 1).

    Floats keep their type, and quantised values keep their quantisation.
    """

    def __init__(
        self, function: Literal["none", "relu", "relu6", "tanh", "sigmoid", "hard_sigmoid"]
    ) -> None:
        self._function = one_of("Activation", "function", function, _ACTIVATIONS)

    def _plan(self, batch: TensorBatch) -> BatchPlan:
        if batch.quant is None and batch.array.dtype.kind != "f":
            raise InputError(
                f"Activation takes floats or quantised values, not {batch.array.dtype}"
            )
        return BatchPlan.like(batch)

    def _kernel(self, batch: TensorBatch, out: TensorBatch) -> None:
        real = batch._real()
        values = _ACTIVATIONS[self._function](real.astype(np.promote_types(real.dtype, "f4")))
        store(out, values if out.quant is None else out.quant.quantize(values, axis=1))


@final
class TopK(Stage[TensorBatch, tuple[TensorBatch, TensorBatch]]):
    """Emits (values, indices) of the `k` largest channels at each position, largest first.

    Ties go to the lower index, and NaN comes last. Quantised values come out as float32, and the
    indices are int32.
    """

    input_memory = "device"

    def __init__(self, k: int) -> None:
        self._k = integer("TopK", "k", k)

    async def work(
        self, context: StageContext[TensorBatch, tuple[TensorBatch, TensorBatch]]
    ) -> None:
        async def select(item: TensorBatch) -> tuple[TensorBatch, TensorBatch]:
            batch = checked_batch("TopK", item)
            if self._k > batch.channels:
                raise InputError(f"TopK: k is {self._k}, but there are {batch.channels} channels")
            real_type = batch.array.dtype if batch.quant is None else np.dtype(np.float32)
            values, indices = [
                await BatchPlan.like(
                    batch, channels=self._k, lanes=self._k, dtype=dtype, quant=None
                ).allocate("TopK", context.device)
                for dtype in (real_type, np.dtype(np.int32))
            ]
            await context.queue.run(
                self._kernel,
                batch,
                values,
                indices,
                writes=(values, indices),
                kernel="TopK",
                reformats=True,
            )
            return values, indices

        await context.map(select)

    def _kernel(self, batch: TensorBatch, values: TensorBatch, indices: TensorBatch) -> None:
        real = batch._real()
        # Negating the least integer would wrap. Inverting the bits also reverses the order.
        descending = -real if real.dtype.kind == "f" else ~real
        order = np.argsort(descending, axis=1, kind="stable")[:, : self._k]
        store(indices, order)
        store(values, np.take_along_axis(real, order, axis=1))
