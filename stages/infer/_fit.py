"""Checks tensors against a model's input, and says which stages would fit it."""

from dataclasses import dataclass

from stages._errors import ModelError
from stages.items._clip_batch import ClipBatch
from stages.items._tensor_batch import TensorBatch

Shape = tuple[int | None, ...]
_FORMAT_TYPES = "float32", "float16", "uint8", "uint16"


@dataclass(frozen=True)
class Input:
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
