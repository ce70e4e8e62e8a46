"""The kinds of model. Every call blocks."""

import ctypes
import math
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages._errors import ModelError
from stages.infer._outputs import Outputs, named_outputs
from stages.items._any_array import describe_array
from stages.items._clip_batch import ClipBatch
from stages.items._info import NO_VALUES, Values
from stages.items._tensor_batch import TensorBatch
from stages.media.io._passwords import quoted
from streamkit import Device

Shape = tuple[int | None, ...]
_FORMAT_TYPES = "float32", "float16", "uint8", "uint16"
Provider = str | tuple[str, Mapping[str, Any]]
_BFLOAT16 = "tensor(bfloat16)"
_ONNX_TYPES = {"float": "float32", "double": "float64"}
_kept: weakref.WeakKeyDictionary[Device, dict[object, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ModelInput:
    """None stands for an axis of any length, or for what is not known."""

    shape: Shape | None = None
    dtype: str | None = None

    @property
    def batch_size(self) -> int | None:
        return self.shape[0] if self.shape else None

    def check(self, batch: TensorBatch | ClipBatch) -> None:
        array, shape = batch.array, self.shape or (None,) * batch.array.ndim
        is_same_rank = len(shape) == array.ndim
        sizes_fit = is_same_rank and all(
            wanted in (None, size) for wanted, size in zip(shape[1:], array.shape[1:], strict=True)
        )
        if len(shape) == 4:
            layout = _frame_layout(shape) or (batch.layout if is_same_rank else "nchw")
        else:
            layout = batch.layout if sizes_fit else _clip_layout(shape, batch)
        if sizes_fit and layout == batch.layout and self.dtype in (None, array.dtype.name):
            return
        advice = self._advice(dict(zip(layout, shape, strict=True)), batch)
        shown = ", ".join("any" if size is None else str(size) for size in shape)
        raise ModelError(
            f"the model takes {self.dtype or 'tensors'} of shape ({shown}), but it was given "
            f"{array.dtype} {batch.layout} of shape {array.shape}; {advice}"
        )

    def _advice(self, wanted: dict[str, int | None], batch: TensorBatch | ClipBatch) -> str:
        """`wanted` has the size of each of the model's axes, by its letter and in their order."""
        layout = "".join(wanted)
        arguments = [f'layout="{layout.replace("t", "")}"']
        if wanted["c"] == 1:
            arguments.insert(0, 'color="gray"')
        elif wanted["c"] is not None and wanted["c"] > 3:
            arguments.append(f"align={wanted['c']}")
        if (dtype := self.dtype or batch.array.dtype.name) in _FORMAT_TYPES:
            arguments.append(f'dtype="{dtype}"')
        elif dtype in ("int8", "int16"):
            arguments.append(f'quant=Quant.symmetric("{dtype}", scale)')
        if wanted["c"] == 2 or len(arguments) == 1 + (wanted["c"] not in (None, 3)):
            return "no Format gives that"
        advice = f"Format({', '.join(arguments)})"
        size = wanted["w"] or batch.width, wanted["h"] or batch.height
        if size != (batch.width, batch.height):
            advice = f"Resize{size} | {advice}"
        if "t" in wanted:
            given = dict(zip(batch.layout, batch.shape, strict=True))
            advice += f' | Clips({wanted["t"] or given.get("t", "size")}, layout="{layout}")'
        elif isinstance(batch, ClipBatch):
            advice += ", with no Clips,"
        return f"{advice} would fit"


def _frame_layout(shape: Shape) -> str | None:
    """Channels are the shorter end, or else the only one of a fixed, small length."""
    first, last = shape[1], shape[3]
    if first is not None and last is not None:
        return None if first == last else "nchw" if first < last else "nhwc"
    return "nchw" if (first or 99) <= 16 else "nhwc" if (last or 99) <= 16 else None


def _clip_layout(shape: Shape, batch: TensorBatch | ClipBatch) -> str:
    """Channels are an axis of three, or else one of one."""
    layouts = [batch.layout] if isinstance(batch, ClipBatch) else []
    layouts += ["ntchw", "ncthw", "nthwc"]
    fitting = (each for lanes in (3, 1) for each in layouts if shape[each.index("c")] == lanes)
    return next(fitting, layouts[0])


@dataclass(frozen=True)
class Model:
    """`stop` makes the calls that are running, and all later ones, fail soon, if that can be."""

    run: Callable[[NDArray[Any]], Outputs]
    takes: ModelInput
    threads: int
    metadata: Mapping[str, str] = NO_VALUES
    stop: Callable[[], None] = lambda: None


def is_model(model: object) -> bool:
    return is_onnx(model) or callable(model)


def is_onnx(model: object) -> bool:
    return isinstance(model, str | os.PathLike | bytes) or _is_session(model)


def keep_sessions(device: Device) -> None:
    """Have the runs on `device` load each ONNX file once. Its threads then outlive them."""
    _kept[device] = {}


def load(
    model: Any,
    threads: int | None,
    cores: int,
    providers: Sequence[Provider],
    device: Device,
    sessions: list[Any],
) -> Model:
    """`threads` is what the user says that it takes, and `cores` is what it may have.

    A session's threads live as long as it does, so the run holds it only in the list `sessions`.
    """
    if isinstance(model, str | os.PathLike | bytes):
        source = model if isinstance(model, bytes) else os.fsdecode(model)
        kept = _kept.get(device, {})
        if (key := (source, threads or cores, repr(providers))) not in kept:
            kept[key] = _open_session(source, threads or cores, providers)
        sessions.append(kept[key])
        return _of_session(sessions, threads or cores)
    if _is_session(model):
        sessions.append(model)
        own = model.get_session_options().intra_op_num_threads
        return _of_session(sessions, threads or own or cores)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return Model(lambda x: named_outputs(model(x), x.shape[0]), ModelInput(), threads or 1)

    def run(array: NDArray[Any]) -> Outputs:
        tensor = _to_torch(torch, array)
        with torch.inference_mode():
            return named_outputs(model(tensor.to(place)), len(tensor))

    weight = next(model.parameters(), None)
    place = "cpu" if weight is None else weight.device
    return Model(run, _torch_input(torch, model), threads or torch.get_num_threads())


def _to_torch(torch: Any, array: Any) -> Any:
    if isinstance(array, np.ndarray):
        # torch has no read-only tensors, and such an array is shared with another branch.
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    if not hasattr(array, "__dlpack__"):
        raise ModelError(
            f"torch cannot share the device's {describe_array(array)}, which has no DLPack; "
            "leave out Infer's input_memory, and the batch is copied to the host"
        )
    return torch.from_dlpack(array)


def _is_session(model: object) -> bool:
    runtime = sys.modules.get("onnxruntime")
    return runtime is not None and isinstance(model, runtime.InferenceSession)


def _open_session(source: str | bytes, threads: int, providers: Sequence[Provider]) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError(
            "Infer needs onnxruntime for ONNX models: install streamkit-video's extra 'onnx'"
        ) from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    # Between calls its threads would spin on the cores that decoders need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    shown = "the model's bytes" if isinstance(source, bytes) else quoted(source)
    if isinstance(source, str) and not os.path.isfile(source):
        raise ModelError(f"cannot load {shown}: there is no such file")
    try:
        return onnxruntime.InferenceSession(source, options, providers=list(providers))
    except Exception as error:  # its errors have no common base
        raise ModelError(f"cannot load {shown}: {error}") from error


def _of_session(sessions: list[Any], threads: int) -> Model:
    inputs = [(each.name, each.type, each.shape) for each in sessions[0].get_inputs()]
    if len(inputs) != 1 or len(inputs[0][2]) not in (0, 4, 5):
        has = ", ".join(f"{name} {shape}" for name, _, shape in inputs)
        raise ModelError(
            f"the model must have one input of four axes, and has {has}; "
            "a model of clips may have five, and for others "
            "give Infer a function that calls the session"
        )
    name, kind, sizes = inputs[0]
    kind = kind.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in sizes)
    names = [output.name for output in sessions[0].get_outputs()]
    has_bfloat16 = any(output.type == _BFLOAT16 for output in sessions[0].get_outputs())
    # A call that is left running when the program ends would abort the process.
    options = sys.modules["onnxruntime"].RunOptions()
    options.log_severity_level = 4  # It would log its stop, and any error that it raises.

    def run(array: NDArray[Any]) -> Outputs:
        array = np.ascontiguousarray(array)
        if has_bfloat16:
            given = sys.modules["onnxruntime"].OrtValue.ortvalue_from_numpy(array)
            found = sessions[0].run_with_ort_values(names, {name: given}, options)
            values = list(map(_from_ort, found))
        else:
            values = sessions[0].run(names, {name: array}, options)
        return named_outputs(dict(zip(names, values, strict=True)), len(array))

    takes = ModelInput(shape or None, _ONNX_TYPES.get(kind, kind))
    metadata = Values(sessions[0].get_modelmeta().custom_metadata_map)
    return Model(run, takes, threads, metadata, partial(setattr, options, "terminate", True))


def _from_ort(value: Any) -> Any:
    """ONNX Runtime cannot give numpy a bfloat16, which is the upper half of a float32."""
    if value.data_type() != _BFLOAT16:
        return value.numpy()
    if value.device_name() != "cpu":
        raise ModelError(f"cannot read a bfloat16 output on {value.device_name()}")
    data = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
    halves = np.frombuffer(data, np.uint16).reshape(value.shape())
    return (halves.astype(np.uint32) << 16).view(np.float32)


def _torch_input(torch: Any, model: Any) -> ModelInput:
    """A module declares no input. One that is a plain sequence is known by its first layer."""
    while isinstance(model, torch.nn.Sequential) and len(model):
        model = model[0]
    if not isinstance(model, torch.nn.Conv2d | torch.nn.Conv3d):
        return ModelInput()
    shape = (None, model.in_channels, *(None for _ in model.kernel_size))
    return ModelInput(shape, str(model.weight.dtype).split(".")[-1])
