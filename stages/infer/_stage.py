"""A model as a stage."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

from stages._arguments import integer, one_of
from stages._errors import ModelError
from stages.infer._models import Model, Provider, is_model, is_onnx, load
from stages.infer._outputs import Outputs
from stages.items._clip_batch import ClipBatch
from stages.items._results import ResultBatch
from stages.items._tensor_batch import TensorBatch
from stages.tensors._base import check_array, checked_batch
from streamkit import ArgumentError, Device, DeviceQueue, Stage, StageContext


@final
class Infer(Stage[TensorBatch | ClipBatch, ResultBatch]):
    """Runs a model on frames or clips, off the event loop and within the thread budget.

    The first batch is checked against the model's input before the model runs. A model with a
    fixed batch size gets longer batches in parts and shorter ones padded, and its results trimmed.

    An ONNX model's input is known from its file or session, and a torch module's from its first
    layer, if it is a `Sequential`. A module is called under `inference_mode`. A model with several
    inputs needs a function around it.

    Args:
        model: An ONNX file's path or bytes, which each run loads anew; an ONNX Runtime
            session; a torch module; or a function of a numpy array. It may return an array, which
            is named "output"; a list with an entry for each frame; or a tuple or dict of those,
            whose members may be tuples or dicts too.
        input_shape: What it takes, where it does not say so itself. None is an axis of any length.
        input_dtype: Likewise, such as "float32".
        concurrency: How many batches may be in the model at once.
        threads: The cores that each call keeps busy. An ONNX file is given that many, by default
            its part of the whole budget. For the others it only says what they take: by default
            what the session or torch is set to, and 1 for a function.
        providers: ONNX Runtime's execution providers for an ONNX file: each a name, or a pair of
            a name and its options.
        input_memory: With "device", batches stay in the device's memory. A function is given the
            back end's own array, and a torch module a tensor that shares it through DLPack.

    Outputs:
        A tuple's arrays are named "output_0" and so on, a dict's by its keys, and the members of an
        inner one as "hidden_states_0". An inner tuple with a number or a word for each frame is
        rows. One that looks like a dict or an array for each frame is a `ModelError`. A list is
        always rows, so a list of layers needs a function that makes it a tuple.

        The model must not reuse its output arrays. bfloat16, and torch's float8, become float32.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | Callable[[Any], Any] | Any,
        *,
        input_shape: Sequence[int | None] | None = None,
        input_dtype: str | None = None,
        concurrency: int = 1,
        threads: int | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] = ("CPUExecutionProvider",),
        input_memory: Literal["host", "device"] = "host",
    ) -> None:
        if not is_model(model):
            raise ArgumentError(
                f"Infer: model must be an ONNX file, a session or a callable, not {model!r:.80}"
            )
        if one_of("Infer", "input_memory", input_memory, ("host", "device")) == "device":
            if is_onnx(model):
                raise ArgumentError(
                    "Infer: an ONNX model is given host memory, so it cannot go with "
                    "input_memory='device'; give a function that binds the array to your session"
                )
            self.input_memory = input_memory  # type: ignore[misc]
        self._declared: dict[str, Any] = {}
        if input_shape is not None:
            if not isinstance(input_shape, Sequence) or len(input_shape) not in (4, 5):
                raise ArgumentError(
                    f"Infer: input_shape must have four axes (five for clips), not {input_shape!r}"
                )
            sizes = (n if n is None else integer("Infer", "input_shape", n) for n in input_shape)
            self._declared["shape"] = tuple(sizes)
        if input_dtype is not None:
            try:
                self._declared["dtype"] = np.dtype(input_dtype).name
            except TypeError:
                raise ArgumentError(f"Infer: input_dtype {input_dtype!r} is no dtype") from None
        self._model = model
        self._concurrency = integer("Infer", "concurrency", concurrency)
        self._threads = None if threads is None else integer("Infer", "threads", threads)
        self._providers = [
            _checked_provider(each)
            for each in ([providers] if isinstance(providers, str) else providers)
        ]

    async def work(self, context: StageContext[TensorBatch | ClipBatch, ResultBatch]) -> None:
        cores = max(1, context.device.threads // self._concurrency)
        on_device = self.input_memory == "device" and not context.device.uses_host_memory
        sessions: list[Any] = []
        context.queue.defer(sessions.clear)
        model = await context.queue.run(self._load, cores, context.device, sessions)
        async with AsyncExitStack() as stack:
            idle = [context.queue]
            for _ in range(self._concurrency - 1):
                queue = context.device.queue(context.name, kernels=on_device)
                idle.append(await stack.enter_async_context(queue))

            async def infer(item: TensorBatch | ClipBatch) -> ResultBatch:
                batch = item if isinstance(item, ClipBatch) else checked_batch("Infer", item)
                check_array("Infer", batch.array)
                model.takes.check(batch)
                queue = idle.pop()
                try:
                    array = batch.array
                    if on_device:
                        array = await _padded_on_device(queue, array, model.takes.batch_size)
                    outputs = await queue.run(
                        _infer,
                        model,
                        array,
                        len(batch),
                        threads=model.threads,
                        native=True,
                        reformats=True,
                    )
                finally:
                    idle.append(queue)
                size = batch.width, batch.height
                return ResultBatch(outputs, batch.infos, input_size=size, metadata=model.metadata)

            stack.callback(model.stop)
            await context.map(infer, concurrency=self._concurrency)

    def _load(self, cores: int, device: Device, sessions: list[Any]) -> Model:
        model = load(self._model, self._threads, cores, self._providers, device, sessions)
        return replace(model, takes=replace(model.takes, **self._declared))


def _checked_provider(provider: object) -> Provider:
    match provider:
        case str():
            return provider
        case (str(name), Mapping() as options):
            return name, dict(options)
    raise ArgumentError(
        f"Infer: providers must be a list of names or (name, options) pairs, but has {provider!r}"
    )


async def _padded_on_device(
    queue: DeviceQueue, array: NDArray[Any], batch_size: int | None
) -> NDArray[Any]:
    """Return `array` with enough rows of zeros after it to make whole batches."""
    rows, row_shape = len(array), array.shape[1:]
    if not (missing := -rows % (batch_size or 1)):
        return array
    (padded,) = await queue.device.empty(((rows + missing, *row_shape), array.dtype))
    await (await queue.copy(padded[:rows], array))
    await (await queue.copy(padded[rows:], np.zeros((missing, *row_shape), array.dtype)))
    return padded


def _infer(model: Model, array: NDArray[Any], rows: int) -> Outputs:
    """Run the model on the first `rows` of `array`. Any further rows are padding."""
    size, parts = model.takes.batch_size or rows, []
    for start in range(0, rows, size):
        part = array if array.shape[0] == size else array[start : start + size]
        count = min(size, rows - start)
        if part.shape[0] < size:
            part = np.concatenate([part, np.zeros((size - count, *part.shape[1:]), part.dtype)])
        outputs = model.run(part)
        for name, value in outputs.items():
            if value.shape[:1] != (size,):
                raise ModelError(
                    f"the model's output {name!r} has shape {value.shape} for a batch of {size}; "
                    "give Infer a function that returns a row, or a list entry, for each frame"
                )
        parts.append({name: value[:count] for name, value in outputs.items()})
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
